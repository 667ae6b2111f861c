"""Reservoirs, priorities and whole episodes are evicted over all shards together."""

import threading
import time

import numpy as np
import pytest
from scipy import stats

import replaydb as rdb
from replaydb.distributed import ShardedBuffer
from replaydb.distributed._ray import actors as _ray
from tests.distributed.sharded.fake_ray import run_actors_here
from tests.distributed.sharded.support import before_each, copy_of, kill
from tests.distributed.twins import Twins, held, resumable, steps


def test_a_reservoir_is_even_over_time_and_over_unequal_shards(sharded):
    buf, n = sharded(2000, shards=3, evict="reservoir", seed=0), np.arange(40_000)
    stream = np.where(n < 4000, 0, np.where(n % 10, 1, 2))  # One shard has only the earliest rows.
    for at in np.split(n, 40):
        buf.extend(n=at, stream=stream[at], partition=at % 3 // 2)
    kept = np.array(held(buf))
    assert len(kept) == 2000
    for group_of in (n // 2000, stream, n % 3):
        expected = np.bincount(group_of) / 20
        assert stats.chisquare(np.bincount(group_of[kept]), expected).pvalue > 1e-3


def test_shards_draw_different_lots(sharded):
    buf = sharded(200, shards=2, evict="reservoir", seed=0)
    buf.extend(n=np.arange(4000), stream=np.arange(4000) % 2)
    assert len({n // 2 for n in held(buf)}) > 180


def test_a_reservoir_of_episodes_is_even_and_keeps_them_whole(sharded):
    buf, n = sharded(2000, shards=3, evict="reservoir", evict_by="episode", seed=0), np.arange(20_000)
    for at in np.split(n, 20):
        buf.extend(n=at, terminated=at % 5 == 4, stream=at // 5 % 3)
    table = buf.episode_table()
    assert table["complete"].all() and table["length"].tolist() == [5] * 400
    assert stats.chisquare(np.bincount(buf.get(table["first_id"])["n"] // 2000)).pvalue > 1e-3


@pytest.mark.parametrize("limits", [None, 120, {"demos": 40, 2: 30}])
def test_the_lowest_priorities_go_whichever_shard_and_partition_has_them(sharded, limits):
    options = {"evict": "lowest_priority", "partition_capacity": limits}
    both, rng = Twins(sharded(300, shards=3, **options), rdb.Buffer(300, **options)), np.random.default_rng(0)
    assert both.each(lambda buf: repr(buf.sampler)) == "Uniform()"
    both.extend(steps(0, 50), partition="demos", priority=rng.random(50) / 100)
    both.extend(steps(50, 80), partition=2, priority=rng.random(30) / 100)
    for turn in range(1, 12):
        stream, partition = turn % 5, turn % 3
        priority = rng.random(100) * (1 + stream)
        both.extend(
            steps(100 * turn, 100 * turn + 100), stream=stream, partition=partition, priority=priority
        )
        both.each(lambda buf: sorted(held(buf)))
    both.resize(100)
    both.check({"view": rdb.NStep(2, 0.5)})


def test_of_equal_priorities_the_largest_partition_loses_its_oldest(sharded):
    both = Twins(sharded(40, shards=2, evict="lowest_priority"), rdb.Buffer(40, evict="lowest_priority"))
    both.extend(steps(0, 6), partition="rare", stream=[0, 1] * 3)
    both.extend(steps(6, 206), stream=[0, 0, 0, 1] * 50)
    assert both.each(lambda buf: sorted(held(buf))) == [*range(6), *range(172, 206)]


def test_episodes_that_go_on_lose_their_oldest_rows_only_when_none_has_ended(sharded):
    buf = sharded(10, shards=2, evict_by="episode")
    buf.extend(steps(0, 6), stream=0)
    buf.extend(steps(6, 9, True), stream=1)
    buf.extend(steps(9, 12), stream=1)
    assert held(buf) == [0, 1, 2, 3, 4, 5, 9, 10, 11]
    buf.extend(steps(12, 20), stream=0)
    assert held(buf) == [10, 11, *range(12, 20)]


@pytest.mark.parametrize("step", ["victims", "evict_victims"])
@pytest.mark.parametrize("evict_by", ["row", "episode"])
def test_trims_that_overlap_evict_no_row_too_many(sharded, monkeypatch, step, evict_by):
    buf = sharded(40, shards=3, evict="lowest_priority", evict_by=evict_by)
    other, n = copy_of(buf), np.arange(100)
    before_each(monkeypatch, step, lambda: len(other))
    buf.extend(n=n, terminated=n % 2 == 1, stream=n // 2 % 3, priority=n // 2 * 7 % 50 + 1.0)
    assert sorted(held(buf)) == n[n // 2 * 7 % 50 >= 30].tolist()


def test_writers_at_once_leave_the_highest_priorities(sharded):
    def write(handle, own):
        for at in np.split(own, 20):
            handle.extend(n=at, priority=at + 1.0)

    buf, order = sharded(200, shards=3, evict="lowest_priority"), np.random.default_rng(0).permutation(3000)
    writers = [threading.Thread(target=write, args=(copy_of(buf), own)) for own in np.split(order, 3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(held(buf)) == [*range(2800, 3000)]


@pytest.mark.parametrize(
    ("evict", "evict_by"), [("reservoir", "row"), ("reservoir", "episode"), ("lowest_priority", "episode")]
)
def test_a_resumed_run_keeps_the_same_rows(sharded, tmp_path, evict, evict_by):
    def go_on(buf, turns):
        for turn in turns:
            rows = resumable(7 * turn, 7 * turn + 7, turn % 3 == 0)
            buf.extend(rows, stream=turn % 4, priority=1.0 + turn * 13 % 17)

    options = {"shards": 2, "sampler": rdb.Prioritized(), "save_on_close": False}
    with sharded(640, tmp_path, evict=evict, evict_by=evict_by, **options) as buf:
        go_on(buf, range(131))
        buf.checkpoint()
        go_on(buf, range(131, 200))
        expected = held(buf), buf.sample(20)["n"].tolist()
    buf = sharded(640, tmp_path, **options)
    assert (buf.evict, buf.evict_by) == (evict, evict_by) and f"evict={evict}" in repr(buf)
    go_on(buf, range(131, 200))
    assert (held(buf), buf.sample(20)["n"].tolist()) == expected


def test_a_shard_that_dies_during_a_trim_loses_no_row_to_it(sharded, tmp_path, monkeypatch):
    buf = sharded(10, tmp_path, shards=2, evict="lowest_priority")
    buf.extend(steps(0, 10), stream=[0, 1] * 5, priority=np.arange(10.0))
    buf.checkpoint()
    deaths = iter([buf._link.address.shards[0]])
    before_each(monkeypatch, "evict_victims", lambda: [kill(shard) for shard in deaths])
    buf.extend(steps(10, 11), stream=0, priority=99.0)
    assert held(buf) == [*range(10)]


def test_a_trim_ends_though_rows_keep_coming(sharded, monkeypatch):
    buf, writes = sharded(6400, shards=1, evict="lowest_priority"), []
    buf.extend(n=range(6400), priority=1.0)

    def write():
        writes.append(buf.extend(n=[0], priority=1.0))
        assert len(writes) < 5

    buf.extend(n=[0], priority=1.0)
    before_each(monkeypatch, "victims", write)
    assert len(buf) == 6401


def test_closing_waits_for_the_coordinators_trim(monkeypatch):
    """Ray prints an error for a call that is under way when its actor is stopped."""
    run_actors_here(monkeypatch)
    began, outcomes, results = threading.Event(), _ray.outcomes, []

    def slow_trim(calls):
        if calls[0][1] != "report":
            return outcomes(calls)
        began.set()
        time.sleep(0.1)
        results.extend(found := outcomes(calls))
        return found

    with ShardedBuffer(10, shards=1):
        monkeypatch.setattr(_ray, "outcomes", slow_trim)
        assert began.wait(30)
    assert results and not any(isinstance(result, Exception) for result in results)
