"""`ShardedBuffer(rate_limit=)` lets through what a shared buffer's does."""

import threading
import time

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed import RateLimit, RateLimitTimeout
from replaydb.distributed._ray import gate, pacing
from tests.distributed.sharded.support import copy_of, kill

LIMIT = RateLimit(min_rows=10, samples_per_insert=2, tolerance=8, timeout=0)


def until_held_back(call):
    for count in range(1000):
        try:
            call()
        except RateLimitTimeout:
            return count
    raise AssertionError("it was never held back")


def turns(add, sample, flush, clear):
    counts = []
    for turn in range(4):
        counts += [until_held_back(sample), until_held_back(add)]
        flush()
        if turn == 1:
            clear()
    return counts


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", ["buffer", "subset", "writer and loader"])
def test_each_side_is_held_back_where_one_buffer_holds_it(sharded, kind, rows):
    x = np.zeros(rows)
    with rdb.Buffer(100) as twin:
        twin.share(rate_limit=LIMIT)
        expected = turns(lambda: twin.extend(x=x), lambda: twin.sample(4), lambda: None, twin.clear)
    buf = sharded(100, shards=2, rate_limit=LIMIT)
    other = copy_of(buf)
    if kind == "writer and loader":
        writer, loader = other.writer(), buf.loader(4, prefetch=0)
        calls = lambda: writer.extend(x=x), lambda: next(loader), writer.flush
    else:
        source = (lambda: buf.select(buf.ids()) if len(buf) else buf) if kind == "subset" else lambda: buf
        calls = lambda: other.extend(x=x), lambda: source().sample(4), lambda: None
    assert turns(*calls, buf.clear) == expected


def test_a_call_that_fails_is_not_counted(sharded):
    buf = sharded(100, shards=2, rate_limit=LIMIT)
    buf.extend(x=np.zeros(10))
    for _ in range(5):
        with pytest.raises(rdb.SchemaError):
            buf.sample(4, fields=["y"])
        with pytest.raises(rdb.SchemaError):
            buf.add(y=1)
    assert until_held_back(lambda: buf.sample(4)) == 2


def test_resumed_rows_count_towards_min_rows_and_so_after_the_coordinator_dies(sharded, tmp_path):
    with sharded(100, tmp_path, shards=2) as buf:
        buf.extend(x=np.zeros(50))
    buf = sharded(100, tmp_path, shards=2, rate_limit=LIMIT)
    for _ in range(2):
        assert until_held_back(lambda: buf.add(x=1.0)) == 4
        kill(buf._link.address.coordinator)


def test_writers_and_a_loader_keep_the_ratio(sharded):
    limit = RateLimit(min_rows=50, samples_per_insert=4, tolerance=200, timeout=20)
    buf = sharded(None, shards=2, rate_limit=limit)

    def act():
        with copy_of(buf).writer() as writer:
            for _ in range(300):
                writer.add(x=1)

    actors, loader = [threading.Thread(target=act) for _ in range(2)], buf.loader(20)
    for actor in actors:
        actor.start()
    for batches in range(1, 111):
        next(loader)
        assert len(buf) <= 50 + (20 * batches + 200) / 4 + 2
    for actor in actors:
        actor.join()
    assert len(buf) == 600


def test_rows_that_a_writer_has_yet_to_send_are_not_taken_for_lost(sharded, monkeypatch):
    monkeypatch.setattr("replaydb.distributed.ShardedWriter._start_timer", lambda self: None)
    buf = sharded(None, shards=1, rate_limit=LIMIT)
    writer = buf.writer()
    for _ in range(14):
        writer.add(x=1)
    assert until_held_back(lambda: buf.add(x=1)) == 0


def test_a_writer_that_died_with_its_rows_does_not_stop_the_others(monkeypatch):
    limited = gate.Gate(LIMIT, lambda: (0, 0))
    assert [limited.insert(0, 100, True).rows for _ in range(2)] == [14, 0]
    monkeypatch.setattr(gate, "_ARRIVAL_SECONDS", -1)
    assert limited.insert(0, 100, True).rows == 10


def test_an_idle_writer_gives_back_the_leave_that_it_has_not_used(sharded, monkeypatch):
    monkeypatch.setattr(pacing, "_GRANT_SECONDS", 0.1)
    buf = sharded(None, shards=1, rate_limit=RateLimit(samples_per_insert=1, tolerance=100, timeout=0))
    writer, deadline = buf.writer(), time.monotonic() + 10
    for _ in range(40):
        writer.add(x=1)
    while writer._has_timer:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert until_held_back(lambda: buf.add(x=1)) == 101 - 40


def test_a_limit_that_cannot_work_is_refused(sharded):
    with pytest.raises(ValueError, match="min_rows is 10"):
        sharded(5, shards=1, rate_limit=LIMIT)
    with pytest.raises(TypeError, match="rate_limit is None or"):
        sharded(5, shards=1, rate_limit=4)
