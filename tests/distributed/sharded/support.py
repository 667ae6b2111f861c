import os
import pickle
import signal
import threading
from contextlib import nullcontext, suppress

import numpy as np
from scipy import stats

from replaydb.distributed._ray import actors as _ray
from replaydb.errors import StateError


def steps(start, stop, end=False):
    """Rows of one stream in which every field tells the step."""
    step = np.arange(start, stop)
    return {
        "obs": step.astype(np.float32),
        "reward": np.ones(len(step), np.float32),
        "next_obs": step.astype(np.float32) + 1,
        "terminated": (step == stop - 1) & end,
    }


def held(buf, partition=None):
    return [int(step) for step in buf.get(buf.ids(partition)).get("obs", [])]


def copy_of(buf):
    return pickle.loads(pickle.dumps(buf))


def assert_drawn_with(drawn, chances):
    """`drawn` are indexes into `chances`."""
    counts = np.bincount(np.asarray(drawn, int).ravel(), minlength=len(chances))
    possible = chances > 0
    assert not counts[~possible].any()
    assert stats.chisquare(counts[possible], chances[possible] * counts.sum()).pvalue > 1e-3


def inside(actor, function):
    """Calls `function(instance)` in the actor's process."""
    return _ray.call(actor, "__ray_call__", function)


def kill(actor):
    if isinstance(actor, LocalActor):
        actor.restart()
    else:
        os.kill(inside(actor, lambda _: os.getpid()), signal.SIGKILL)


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
        from ray import cloudpickle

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


def run_actors_here(monkeypatch):
    monkeypatch.setattr(_ray, "start", LocalActor)
    monkeypatch.setattr(_ray, "named", _local_actor)
    monkeypatch.setattr(_ray, "stop", lambda actors: [actor.stop() for actor in actors])
    monkeypatch.setattr(_ray, "was_restarted", lambda: LocalActor.restarting)
    monkeypatch.setattr(_ray, "outcomes", lambda calls: [actor.outcome(*call) for actor, *call in calls])
