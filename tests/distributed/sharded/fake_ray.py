"""Runs the actor classes in this process. It neither imports Ray nor opens a socket."""

import pickle
import sys
import threading
from contextlib import nullcontext, suppress

import cloudpickle

from replaydb.distributed._ray import actors as _ray
from replaydb.errors import StateError


class LocalActor:
    """An actor in this process. What goes in and out is pickled, as with Ray."""

    live = {}  # noqa: RUF012
    restarting = False

    def __init__(self, kind, options, *args):
        self.kind, self.args = kind, args
        self.lock = nullcontext() if "max_concurrency" in options else threading.Lock()
        self.instance = kind(*args)
        self.name = options.get("name", id(self))
        self.live[self.name] = self

    def __reduce__(self):
        return _local_actor, (self.name,)

    def stop(self):
        instance, self.instance = self.instance, None
        if hasattr(instance, "_commits"):  # A dead coordinator lets go of its own store, not the shards'.
            instance._closed.set()
            with suppress(AttributeError):
                instance._commits.close()
        elif instance is not None:
            instance.close()

    def restart(self):
        with self.lock:
            self.stop()
            LocalActor.restarting = True
            self.instance = self.kind(*self.args)
            LocalActor.restarting = False

    def outcome(self, method, args):
        profile = sys.getprofile()
        sys.setprofile(None)  # Tests raise Ctrl-C from there, which reaches no real actor.
        try:
            return self._outcome(method, args)
        finally:
            sys.setprofile(profile)

    def _outcome(self, method, args):
        args = pickle.loads(cloudpickle.dumps(args))
        with self.lock:
            if self.instance is None:
                return StateError("the sharded buffer is gone")
            try:
                result = (
                    args[0](self.instance)
                    if method == "__ray_call__"
                    else getattr(self.instance, method)(*args)
                )
            except Exception as error:
                result = error
            return pickle.loads(cloudpickle.dumps(result))


def _local_actor(key):
    return LocalActor.live[key]


def _submit(actor, method, *args, results=1):
    (outcome,) = pending = _ray.outcomes([(actor, method, args)])
    assert results == 1 or isinstance(outcome, Exception) or len(outcome) == results
    return pending


def run_actors_here(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # A use of Ray that is not faked fails, and starts nothing.
    monkeypatch.setattr(_ray, "start", LocalActor)
    monkeypatch.setattr(_ray, "on_this_node", dict)
    monkeypatch.setattr(_ray, "named", _local_actor)
    monkeypatch.setattr(_ray, "stop", lambda actors: [actor.stop() for actor in actors])
    monkeypatch.setattr(_ray, "was_restarted", lambda: LocalActor.restarting)
    monkeypatch.setattr(_ray, "submit", _submit)
    monkeypatch.setattr(_ray, "outcome", lambda pending, seconds: pending[0])
    monkeypatch.setattr(_ray, "outcomes", lambda calls: [actor.outcome(*call) for actor, *call in calls])
