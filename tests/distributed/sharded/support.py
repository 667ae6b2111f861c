import os
import pickle
import threading

import numpy as np
import pytest
from scipy import stats

from replaydb.distributed._ray import actors as _ray
from tests.distributed.sharded.fake_ray import LocalActor
from tests.systems import SIGKILL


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


def before_each(monkeypatch, method, act):
    """Calls `act()` whenever this thread is about to call that method of an actor or a `ShardReader`."""
    deliver, thread, acting = _ray.outcomes, threading.current_thread(), []

    def intercepted(calls):
        _, name, arguments = calls[0]
        if (
            (arguments[0] if name == "read" else name) == method
            and threading.current_thread() is thread
            and not acting
        ):
            acting.append(True)
            try:
                act()
            finally:
                acting.clear()
        return deliver(calls)

    monkeypatch.setattr(_ray, "outcomes", intercepted)


def rounds_of(call):
    """What each round trip of this call asked for, and the bytes that went there and back."""
    deliver, thread, rounds = _ray.outcomes, threading.current_thread(), []

    def counted(calls):
        results, (_, name, arguments) = deliver(calls), calls[0]
        if threading.current_thread() is thread:  # Not the coordinator's trims.
            size = len(pickle.dumps(([each[1:] for each in calls], results)))
            rounds.append((arguments[0] if name == "read" else name, size))
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ray, "outcomes", counted)
        call()
    return rounds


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
        os.kill(inside(actor, lambda _: os.getpid()), SIGKILL)
