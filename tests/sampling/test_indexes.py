"""The samplers' indexes at sizes that the model cannot reach: deep trees, long episodes, resized rings."""

import numpy as np
import pytest

import replaydb as rdb
from replaydb._kernels.rule import ANY_ROW, StartRule
from replaydb.buffer import engine_of


@pytest.mark.parametrize("seed", range(3))
def test_the_ranking_is_exact_through_growth_updates_and_eviction(seed):
    rng, buf = np.random.default_rng(seed), rdb.Buffer(40_000, sampler=rdb.Prioritized())
    reader, window = engine_of(buf).reader, rdb.Window(3)
    for turn in range(45):
        count = int(rng.choice([1, 70, 3000, 25_000]))
        priorities = [rng.random(count), rng.integers(3, size=count), turn + np.arange(count)][turn % 3]
        buf.extend(
            done=rng.random(count) < 0.1,
            partition=rng.choice(3, count, p=[0.8, 0.15, 0.05]),
            priority=priorities,
        )
        if turn % 4 == 0:
            ids = rng.choice(buf.ids(), rng.choice([5, 20_000]))
            buf.update_priorities(ids, rng.random(len(ids)))
        if turn % 11 == 10:
            buf.resize(int(rng.choice([30, 2000])))
            buf.resize(40_000)
        for view, rule, partition in [
            (None, ANY_ROW, None),
            (window, StartRule(2), None),
            (None, ANY_ROW, 0),
        ]:
            ids = np.concatenate(
                [[], *(b.ids for b in buf.epoch(10**6, view=view, partition=partition))]
            ).astype(int)
            expected = ids[np.lexsort((-ids, -buf.priorities(ids)))]
            assert np.array_equal(reader.highest(rule, partition, np.arange(len(ids))), expected)
            assert np.array_equal(reader.ranks(rule, partition, expected), np.arange(len(ids)))


@pytest.mark.parametrize("alpha", [0, 0.7, 1, 1 + 1e-9, 3, 100])
@pytest.mark.parametrize("rows", [1, 256, 257, 30_000])
def test_ranked_chances_follow_the_power_law(alpha, rows):
    buf = rdb.Buffer(None, sampler=rdb.Ranked(alpha), seed=0)
    buf.extend(rank=np.arange(1, rows + 1), priority=np.arange(rows)[::-1])
    chances = np.arange(1.0, rows + 1) ** -alpha
    chances /= chances.sum()
    batch = buf.sample(40_000)
    np.testing.assert_allclose(batch.probabilities, chances[batch["rank"] - 1], rtol=1e-11)
    drawn = np.bincount(batch["rank"] - 1, minlength=rows).cumsum() / 40_000
    assert abs(drawn - chances.cumsum()).max() < 0.011  # Kolmogorov's bound at 1 in 10,000.


@pytest.mark.parametrize("in_turn", [True, False])
def test_by_episode_reaches_every_step_of_long_episodes_that_lose_their_heads(in_turn):
    rng, buf, steps = np.random.default_rng(0), rdb.Buffer(6000, seed=0), np.zeros(4, int)
    view = rdb.Window(2, stride=3)
    for _ in range(12):
        streams = np.arange(1700) % 4 if in_turn else rng.choice(4, 1700, p=[0.6, 0.2, 0.15, 0.05])
        numbers = (
            steps[streams] + (streams[:, None] == np.arange(4)).cumsum(axis=0)[np.arange(1700), streams] - 1
        )
        steps += np.bincount(streams)
        buf.extend(step=numbers, env=streams, stream=streams)
        rows, batch = buf.get(buf.ids()), buf.sample(60_000, view=view, sampler=rdb.ByEpisode())
        assert np.array_equal(buf.step_numbers(rows.ids), rows["step"])
        assert np.array_equal(buf.steps_left(rows.ids), steps[rows["env"]] - 1 - rows["step"])
        valid = (rows["step"] % 3 == 0) & (rows["step"] < steps[rows["env"]] - 1)
        assert np.isin(batch.ids, rows.ids[valid]).all()
        assert len(np.unique(batch.ids)) > 0.999 * valid.sum()
        np.testing.assert_allclose(
            batch.probabilities, 0.25 / np.bincount(rows["env"][valid])[batch["env"][:, 0]]
        )


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("width", [1, 3, 5, 8, 9, 17, 33, 70])
def test_runs_of_steps_are_copied_right_across_blocks_and_padding(tiny_chunks, tmp_path, streams, width):
    rng = np.random.default_rng(width)
    values, stream = rng.random((900, width), np.float32), np.arange(900) // 50 % streams
    with rdb.Buffer(700, tmp_path, fields={"score": rdb.Field(mutable=True)}, seed=0) as buf:
        buf.extend(
            x=values,
            score=values,
            byte=np.arange(900).astype("u1"),
            done=rng.random(900) < 0.03,
            stream=stream,
        )
        for view in (
            rdb.Episodes(),
            rdb.Window(40, pad=True, before=5),
            rdb.Window(40, pad="edge", before=5),
        ):
            batch = buf.sample(200, view=view)
            ids, real = batch.step_ids, batch.mask
            if getattr(view, "pad", None) == "edge":
                first = ids[np.arange(200), real.argmax(axis=1)]
                ids, real = np.maximum(np.maximum.accumulate(ids, axis=1), first[:, None]), np.ones_like(real)
            assert np.array_equal(batch["x"], values[ids] * real[..., None])
            assert np.array_equal(batch["score"], batch["x"])
            assert np.array_equal(batch["byte"], ids.astype("u1") * real)


@pytest.mark.parametrize("gap_chance", [0, 0.2])
def test_all_views_share_the_queues_position(gap_chance):
    rng, buf = np.random.default_rng(0), rdb.Buffer(300)
    views, position = [None, rdb.Window(3), rdb.Window(2, stride=4), rdb.Episodes()], np.zeros(3, int)
    for _ in range(400):
        streams = rng.integers(3, size=rng.integers(1, 12))
        buf.extend(env=streams, done=rng.random(len(streams)) < 0.1, stream=streams)
        if rng.random() < gap_chance:
            buf.end_episode(rng.integers(3), gap=True)
        view = views[rng.integers(4)]
        valid = np.sort(np.concatenate([np.empty(0, int), *(b.ids for b in buf.epoch(999, view=view))]))
        waiting = valid[valid >= position[buf.get(valid)["env"]]]
        assert buf.count(view, queued=True) == len(waiting)
        if size := min(len(waiting), rng.integers(3)):
            ids = buf.sample(size, view=view, sampler=rdb.Queue()).ids
            assert ids.tolist() == waiting[:size].tolist()
            position[buf.get(ids)["env"]] = ids + 1


def test_only_the_latest_rankings_are_kept():
    buf = rdb.Buffer(None, sampler=rdb.Ranked(100))
    buf.extend(x=np.arange(50_000), priority=np.arange(50_000)[::-1])
    memory = []
    for length in [*range(1, 21), 1]:
        for options in ({}, {"partition": 0}):
            assert buf.sample(1, view=rdb.Window(length), **options).ids.tolist() == [0]
        memory.append(buf.stats()["memory_bytes"])
    assert memory[-1] - memory[4] < 16 * 50_000 * 8  # A ranking's own keys take over twice as much.
