"""The rate limit holds back whichever side is ahead. A timeout of 0 shows exactly where."""

import itertools
import multiprocessing
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import replaydb as rdb
from replaydb.buffer import engine_of
from replaydb.distributed import DisconnectedError, RateLimit, RateLimitTimeout
from tests.distributed.share_support import how_many


@pytest.fixture(params=itertools.product(["owner", "connection"], repeat=2), ids="-".join)
def sides(request):
    """Makes a buffer under a limit, and returns it, who inserts and who samples."""
    with ExitStack() as stack:

        def make(**limit):
            buf = stack.enter_context(rdb.Buffer(100))
            handle = buf.share(rate_limit=RateLimit(**limit))
            return buf, *(
                buf if who == "owner" else stack.enter_context(handle.connect()) for who in request.param
            )

        yield make


def test_each_side_stops_at_the_tolerance(sides):
    buf, actor, learner = sides(min_rows=10, samples_per_insert=4, tolerance=20, timeout=0)
    actor.extend(x=np.arange(9))
    assert how_many(lambda: learner.sample(1)) == 0
    actor.add(x=9)
    assert how_many(lambda: learner.sample(2)) == 20 // 2
    assert how_many(lambda: actor.add(x=0)) == 2 * 20 // 4
    assert how_many(lambda: learner.sample(8)) == 2 * 20 // 8
    assert buf.stats()["added"] == 20


def test_calls_larger_than_the_tolerance_take_turns(sides):
    buf, actor, learner = sides(min_rows=5, samples_per_insert=2, tolerance=0, timeout=0)
    sampled = 0
    for _ in range(20):
        assert how_many(lambda: actor.extend(x=np.arange(7))) > 0
        sampled += 32 * how_many(lambda: learner.sample(32))
    assert 0 <= sampled - 2 * (buf.stats()["added"] - 5) <= 32


def test_min_rows_alone_never_holds_inserts_back(sides):
    _, actor, learner = sides(min_rows=3, timeout=0.01)
    with pytest.raises(RateLimitTimeout, match=r"waited 0\.01 s for rows to be inserted") as raised:
        learner.sample(1)
    assert isinstance(raised.value, TimeoutError)
    for _ in range(200):
        actor.extend(x=np.arange(100))
    assert len(learner.sample(50_000).ids) == 50_000


def test_calls_that_fail_are_not_counted(sides):
    _, actor, learner = sides(min_rows=2, samples_per_insert=1, tolerance=3, timeout=0)
    for _ in range(2):
        with pytest.raises(rdb.SchemaError):
            actor.add(x="text")
        actor.add(x=1)
    with pytest.raises(rdb.NotEnoughRows):
        learner.sample(3, replace=False)
    assert how_many(lambda: learner.sample(1)) == 3
    assert how_many(lambda: actor.add(x=1)) == 6


def test_waiting_calls_go_on_when_the_other_side_catches_up(sides):
    _, actor, learner = sides(min_rows=10, samples_per_insert=2, tolerance=4)
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(lambda: [actor.add(x=t) for t in range(60)])
        newest = [learner.sample(2)["x"].max() for _ in range(50)]
        adding.result()
    assert all(row < 10 + 2 + batch for batch, row in enumerate(newest))


def test_a_cleared_buffer_fills_again(sides):
    buf, actor, learner = sides(min_rows=10, samples_per_insert=1, tolerance=0)
    actor.extend(x=np.zeros(10))
    learner.sample(1)
    actor.add(x=0)
    assert len(actor) == 11
    buf.clear()
    for _ in range(10):
        actor.add(x=1)
    assert learner.sample(1)["x"] == 1


def test_a_resumed_buffer_starts_level(tmp_path):
    with rdb.Buffer(100, tmp_path) as buf:
        buf.extend(x=np.arange(80))
    with rdb.Buffer(100, tmp_path) as buf:
        buf.share(rate_limit=RateLimit(min_rows=10, samples_per_insert=1, tolerance=5, timeout=0))
        assert how_many(lambda: buf.sample(1)) == 5
        assert how_many(lambda: buf.add(x=0)) == 10


def test_a_loader_waits_without_keeping_actors_out():
    with rdb.Buffer(100) as buf, ThreadPoolExecutor(1) as pool:
        handle = buf.share(rate_limit=RateLimit(min_rows=2))
        with buf.loader(4) as loader:
            waiting = pool.submit(next, loader)
            with handle.connect() as conn:
                conn.extend(x=[1, 1])
            assert waiting.result()["x"].tolist() == [1] * 4
        assert list(loader) == []


def test_a_loaders_batches_count():
    with rdb.Buffer(100) as buf:
        buf.share(rate_limit=RateLimit(samples_per_insert=1, tolerance=12, timeout=0))
        buf.add(x=1)
        with buf.loader(4, prefetch=8) as loader:
            assert how_many(lambda: next(loader)) == 3


def test_a_loader_that_was_made_before_the_limit_is_under_it():
    with rdb.Buffer(100) as buf, buf.loader(4, prefetch=8) as loader:
        buf.add(x=1)
        next(loader)
        buf.share(rate_limit=RateLimit(samples_per_insert=1, tolerance=12, timeout=0))
        assert how_many(lambda: next(loader)) == 3


def test_a_loaders_batch_that_fails_does_not_count():
    with rdb.Buffer(100) as buf:
        buf.share(rate_limit=RateLimit(samples_per_insert=1, tolerance=12, timeout=0))
        buf.add(x=1)
        with buf.loader(4, replace=False) as loader, pytest.raises(rdb.NotEnoughRows):
            next(loader)
        assert how_many(lambda: buf.sample(1)) == 12


@pytest.mark.parametrize("call", [lambda b: b.sample(1), lambda b: [b.add(x=1) for _ in range(100)]])
def test_closing_ends_a_wait_with_no_timeout(call):
    with rdb.Buffer(100) as buf, ThreadPoolExecutor(1) as pool:
        handle = buf.share(rate_limit=RateLimit(min_rows=5, samples_per_insert=1, tolerance=0, timeout=None))
        with suppress(DisconnectedError), handle.connect() as conn:
            waiting = pool.submit(call, conn)
            with pytest.raises(futures.TimeoutError):
                waiting.result(0.05)
            buf.close()
            assert isinstance(waiting.exception(30), DisconnectedError)


def add_until_closed(handle):
    with suppress(DisconnectedError), handle.connect() as conn:
        while True:
            conn.add(x=0)


def test_the_ratio_holds_over_several_processes():
    with rdb.Buffer(None) as buf:
        handle = buf.share(rate_limit=RateLimit(min_rows=100, samples_per_insert=4, tolerance=200))
        actors = [
            multiprocessing.get_context("fork").Process(target=add_until_closed, args=(handle,))
            for _ in "abc"
        ]
        for actor in actors:
            actor.start()
        for sampled in range(32, 32 * 200, 32):
            buf.sample(32)
            engine_of(buf).checkpoints.take_in_published()
            # An actor may have been counted for one row that it has yet to publish.
            assert -200 - 4 * len(actors) <= 4 * (len(buf) - 100) - sampled <= 200
    for actor in actors:
        actor.join()
    assert [actor.exitcode for actor in actors] == [0] * 3


@pytest.mark.parametrize(
    "options",
    [{"min_rows": 0}, {"samples_per_insert": 0}, {"tolerance": -1}, {"timeout": np.nan}, {"timeout": "1"}],
)
def test_bad_limits(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        RateLimit(**options)


def test_a_limit_that_cannot_apply_is_refused():
    with rdb.Buffer(10) as buf:
        with pytest.raises(TypeError, match="RateLimit"):
            buf.share(rate_limit=4)
        with pytest.raises(ValueError, match="can hold only 10"):
            buf.share(rate_limit=RateLimit(min_rows=11))
        assert buf.share(rate_limit=RateLimit()) == buf.share() == buf.share(rate_limit=RateLimit())
        with pytest.raises(rdb.StateError, match="already shared"):
            buf.share(rate_limit=RateLimit(min_rows=2))
