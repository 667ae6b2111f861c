"""A full buffer as a reservoir, by lowest priority, and by whole episodes."""

import numpy as np
import pytest
from scipy import stats

import replaydb as rdb
from tests.buffer.support import assert_same, column, contents, disk_bytes, episode_ids, steps
from tests.systems import FOLDER_SLACK

POLICIES = [
    {"evict": evict, "evict_by": by}
    for evict in ("oldest", "reservoir", "lowest_priority")
    for by in ("row", "episode")
]


def test_a_reservoir_of_ten_million_rows_is_even_and_bounded(tmp_path):
    block, memory, disk = np.zeros((10_000, 16), np.int64), 0, 0
    live = 100_000 * (128 + 4 + 24)  # With each row's step word and origin.
    with rdb.Buffer(100_000, tmp_path, evict="reservoir", seed=0, keep=1) as buf:
        for start in range(0, 10_000_000, 10_000):
            block[:, 0] = np.arange(start, start + 10_000)
            buf.extend(x=block)
            memory = max(memory, buf.stats()["memory_bytes"])
            if start % 250_000 == 0:
                buf.checkpoint()
                disk = max(disk, disk_bytes(tmp_path))
        kept = buf.ids()
        assert buf.stats()["data_bytes"] == live
        assert len(kept) == 100_000 and np.array_equal(buf.get(kept)["x"][:, 0], kept)
    for bins in (kept // 100_000, kept % 100):
        assert stats.chisquare(np.bincount(bins, minlength=100)).pvalue > 0.001
    assert memory < 2 * live + (6 << 20) and disk < FOLDER_SLACK * (2 * live + (1 << 20))


def test_each_row_is_equally_likely_to_be_held_whatever_its_partition():
    held = np.zeros(30)
    for seed in range(1500):
        buf = rdb.Buffer(5, evict="reservoir", seed=seed)
        buf.extend(i=np.arange(10), partition="early")
        for i in range(10, 30):
            buf.add(i=i, partition="rare" if i % 10 == 0 else "late")
        held[column(buf, "i")] += 1
    assert held.sum() == 5 * 1500 and stats.chisquare(held).pvalue > 0.001


def test_what_a_reservoir_keeps_depends_on_neither_batching_nor_sampling():
    together, apart = (rdb.Buffer(50, evict="reservoir", seed=3) for _ in range(2))
    rows, streams = steps(0, 3000), np.arange(3000) // 500 % 2
    together.extend(rows, stream=streams)
    for i in range(3000):
        apart.add({name: values[i] for name, values in rows.items()}, stream=streams[i])
        apart.sample(1)
    assert_same(contents(apart), contents(together))


def test_a_view_of_a_reservoir_joins_only_consecutive_steps():
    buf = rdb.Buffer(300, evict="reservoir", seed=0)
    buf.extend(steps(0, 1000))
    kept = set(buf.ids().tolist())
    windows = next(iter(buf.epoch(1000, view=rdb.Window(2))))["obs"]
    assert sorted(windows.tolist()) == [[i, i + 1] for i in sorted(kept) if i + 1 in kept]


def test_the_lowest_priority_goes_even_if_it_is_the_new_row():
    buf = rdb.Buffer(3, evict="lowest_priority", sampler=rdb.Prioritized())
    buf.extend(i=[0, 1, 2], priority=[5, 2, 7])
    assert buf.add(i=3, priority=1) == 3 and column(buf, "i") == [0, 1, 2]
    buf.add(i=4, priority=6, partition="other")
    assert column(buf, "i") == [0, 2, 4]
    buf.update_priorities([2], [5])
    buf.add(i=5, priority=5)  # Of equals, the oldest goes.
    assert column(buf, "i") == [2, 5, 4]
    buf.resize(1)
    assert column(buf, "i") == [4]


def test_priorities_may_decide_what_is_kept_while_draws_stay_even():
    buf, priorities = rdb.Buffer(10, evict="lowest_priority", seed=0), np.random.default_rng(0).random(500)
    buf.extend(i=np.arange(500), priority=priorities)
    assert column(buf, "i") == sorted(np.argsort(priorities)[-10:])
    assert buf.sample(50).probabilities == pytest.approx(0.1)


def test_the_oldest_ended_episode_goes_whole():
    buf = rdb.Buffer(10, evict_by="episode")
    buf.extend(steps(0, 2), stream="slow")
    buf.extend(steps(2, 6, terminated=True))
    buf.extend(steps(6, 10, truncated=True))
    buf.extend(steps(10, 11))
    assert episode_ids(buf) == [[0, 1], [6, 7, 8, 9], [10]]


def test_an_episode_longer_than_the_buffer_loses_its_oldest_rows():
    buf = rdb.Buffer(4, evict_by="episode")
    buf.extend(steps(0, 9, terminated=True))
    assert [(e.ids.tolist(), e.complete) for e in buf.episodes()] == [([5, 6, 7, 8], False)]


def test_an_episode_is_worth_its_highest_priority():
    buf = rdb.Buffer(6, evict="lowest_priority", evict_by="episode")
    for start, priorities in ((0, [1, 9]), (2, [5, 5]), (4, [6, 2]), (6, [7, 7])):
        buf.extend(steps(start, start + 2, terminated=True), priority=priorities)
    assert episode_ids(buf) == [[0, 1], [4, 5], [6, 7]]


def test_a_reservoir_of_episodes_is_even_and_keeps_them_whole():
    held = np.zeros(20)
    for seed in range(1000):
        buf = rdb.Buffer(15, evict="reservoir", evict_by="episode", seed=seed)
        buf.extend(i=np.arange(60), done=np.arange(60) % 3 == 2)
        assert all(len(episode) == 3 and episode.complete for episode in buf.episodes())
        held[[episode.ids[0] // 3 for episode in buf.episodes()]] += 1
    assert stats.chisquare(held[:-1]).pvalue > 0.001  # The newest has not yet had to make room.


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_a_resumed_run_keeps_and_draws_the_same_rows(tmp_path, policy):
    def go_on(buf, start):
        rng, drawn = np.random.default_rng(start), []
        for at in range(start, start + 600, 6):
            buf.extend(steps(at, at + 6, terminated=at % 4 == 0), priority=rng.random(6), stream=at % 5)
            drawn.append(buf.sample(4, view=rdb.NStep(2, 0.5)).ids)
        return drawn, contents(buf)

    with rdb.Buffer(80, tmp_path, sampler=rdb.Prioritized(), seed=1, **policy) as buf:
        go_on(buf, 0)
        buf.checkpoint()
        expected = go_on(buf, 600)
    with rdb.Buffer(80, tmp_path, checkpoint=1) as buf:
        assert {"evict": buf.evict, "evict_by": buf.evict_by} == policy
        assert_same(go_on(buf, 600), expected)


def test_a_store_may_change_its_eviction(tmp_path):
    with rdb.Buffer(20, tmp_path, evict="reservoir", seed=0) as buf:
        buf.extend(i=np.arange(500))
        kept = column(buf, "i")
    with rdb.Buffer(20, tmp_path, evict="oldest") as buf:
        buf.extend(i=[500, 501])
        assert column(buf, "i") == [*kept[2:], 500, 501]


@pytest.mark.parametrize("option", ["evict", "evict_by"])
def test_an_unknown_eviction_makes_no_store(tmp_path, option):
    with pytest.raises(ValueError, match=f"{option} is one of .*, not 'random'"):
        rdb.Buffer(5, tmp_path / "store", **{option: "random"})
    assert not (tmp_path / "store").exists()
