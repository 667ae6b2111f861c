"""What the processes in the tests of `share` do. Spawned ones import this, so it stays light."""

import itertools
import os
import signal
import time
from contextlib import contextmanager

import numpy as np

import replaydb as rdb
from replaydb.batch import VIEW_ATTRIBUTES
from replaydb.buffer import engine_of
from replaydb.distributed import RateLimitTimeout

FIELDS = {"cloud": rdb.Field(shape=(None,))}
WRITER = 1 << 32  # A step's number is its writer's times this, plus its place in the stream.


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def how_many(call):
    """How many calls go through before a rate limit holds one back."""
    for count in range(1000):
        try:
            call()
        except RateLimitTimeout:
            return count
    raise AssertionError("the limit never applied")


def sessions(buf):
    return engine_of(buf).checkpoints.publishers.owner.sessions


@contextmanager
def failing(buf, trouble):
    """Within it, the owner cannot make room for a connection's rows."""

    def make_room():
        raise trouble

    checkpoints, arena = engine_of(buf).checkpoints, engine_of(buf).table.arena
    alarm, checkpoints.make_room, arena.alarm = arena.alarm, make_room, -1
    try:
        yield
    finally:
        arena.alarm = alarm
        del checkpoints.make_room


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def row(step):
    """The step's number is in every field: small, large, paired and ragged."""
    return {
        "step": step,
        "obs": np.full(40, step),
        "next_obs": np.full(40, step + 1),
        "action": np.full(3, step),
        "cloud": np.full(1 + step % 5, step),
    }


def rows(steps):
    singles = [row(step) for step in steps]
    return {name: [single[name] for single in singles] for name in singles[0]}


def assert_whole(batch):
    step = batch["step"][:, None]
    assert (batch["obs"] == step).all() and (batch["next_obs"] == step + 1).all()
    assert (batch["action"] == step).all()
    assert np.array_equal(np.concatenate(batch["cloud"]), batch["step"].repeat(1 + batch["step"] % 5))


def assert_same(ours, theirs):
    np.testing.assert_equal(dict(ours), dict(theirs))
    assert repr(ours) == repr(theirs)
    for name in ("ids", "partitions", "weights", "probabilities", *VIEW_ATTRIBUTES):
        np.testing.assert_equal(getattr(ours, name), getattr(theirs, name), name)


def write(handle, writer, progress=None):
    """Until killed. `progress[writer]` is how many rows' calls have returned."""
    with handle.connect() as buf:
        step = writer * WRITER
        for turn in itertools.count():
            if turn % 4:
                buf.add(row(step))
                step += 1
            else:
                buf.extend(rows(range(step, step + 5)))
                step += 5
            if progress is not None:
                progress[writer] = step % WRITER


def learn(handle, worker=0, progress=None, batches=None):
    with handle.connect() as buf:
        for turn in itertools.islice(itertools.count(1), batches):
            batch = buf.sample(500)
            assert_whole(batch)
            buf.update_priorities(batch.ids, 1 + batch["step"] % 3)
            if progress is not None:
                progress[worker] = turn


def add_and_compare(handle, worker, barrier, results):
    with handle.connect() as buf:
        for step in range(worker * 1000, (worker + 1) * 1000):
            buf.add(step=step)
        barrier.wait()
        everything = buf.get(buf.ids())
        barrier.wait()
        if worker == 0:
            buf.update_priorities(everything.ids[everything["step"] == 1234], [3999.0])
        barrier.wait()
        batch = buf.sample(64)
        chances = set(batch.probabilities[batch["step"] == 1234].tolist())
        results.put((len(buf), sorted(everything["step"].tolist()), chances))
