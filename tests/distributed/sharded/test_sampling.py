"""Batches from very unequal shards are those that one buffer would give."""

import itertools

import numpy as np
import pytest

import replaydb as rdb
from tests.distributed.sharded.support import assert_drawn_with, before_each, copy_of, steps

ROWS = 60
STREAMS = np.repeat([0, 1, 2], [50, 8, 2])
PARTITIONS = np.where(np.arange(ROWS) % 5 == 0, 4, 8)
PRIORITIES = np.concatenate([np.linspace(0.2, 2, 50), np.full(8, 0.1), [0, 30]])


@pytest.fixture(params=["uniform", "prioritized"])
def pair(request, sharded):
    """A sharded buffer with one empty shard, and a plain one with the same rows."""
    sampler = rdb.Prioritized(0.7, 0.5, 0) if request.param == "prioritized" else None
    buffers = sharded(100, shards=4, sampler=sampler, seed=1), rdb.Buffer(100, sampler=sampler, seed=1)
    for buf in buffers:
        # Streams take turns, so this puts both partitions of a stream on one shard.
        buf.extend(row=range(6), stream=[0, 1, 2, 3, 0, 1], partition=[4, 4, 8, 8, 8, 8])
        buf.clear()
        buf.extend(row=np.arange(ROWS), stream=STREAMS, partition=PARTITIONS, priority=sampler and PRIORITIES)
    assert buffers[0].stats()["shards"] == [50, 8, 2, 0]
    return buffers


def first_rows(batch):
    return batch["row"].reshape(len(batch.ids), -1)[:, 0]


def test_chances_and_weights_are_those_of_one_buffer(pair):
    buf, plain = pair
    for options in (
        {},
        {"partition": 4, "beta": 1},
        {"mix": "equal"},
        {"mix": {4: 3, 8: 1}},
        {"view": rdb.Window(3)},
        {"view": rdb.Window(2), "mix": "equal"},
        {"view": rdb.Window(4, pad=True)},
    ):
        batch, expected = buf.sample(40_000, **options), plain.sample(40_000, **options)
        chances, weights = np.zeros(ROWS), np.zeros(ROWS)
        chances[first_rows(expected)], weights[first_rows(expected)] = (
            expected.probabilities,
            expected.weights,
        )
        assert_drawn_with(first_rows(batch), chances)
        np.testing.assert_allclose(batch.probabilities, chances[first_rows(batch)], rtol=1e-12)
        np.testing.assert_allclose(batch.weights, weights[first_rows(batch)], rtol=1e-5)
        assert batch.weights.dtype == np.float32
        assert (batch.partitions == PARTITIONS[first_rows(batch)]).all()
        assert_drawn_with(first_rows(batch)[:8000], chances)  # The shards' rows are shuffled together.


def test_a_mix_gives_exact_shares_and_a_fair_remainder(pair):
    counts = [np.count_nonzero(pair[0].sample(7, mix={4: 0.25, 8: 0.75}).partitions == 4) for _ in range(150)]
    assert_drawn_with(counts, np.array([0, 0.25, 0.75]))


def test_without_replacement_every_row_can_be_had_once(pair):
    buf, _ = pair
    drawable = np.flatnonzero(PRIORITIES) if buf.sampler else np.arange(ROWS)
    assert sorted(buf.sample(len(drawable), replace=False)["row"]) == drawable.tolist()
    with pytest.raises(rdb.NotEnoughRows, match=f"has {len(drawable)} rows"):
        buf.sample(len(drawable) + 1, replace=False)
    batch = buf.sample(24, replace=False, mix="equal")
    assert len(set(batch.ids.tolist())) == 24
    assert sorted(batch["row"][batch.partitions == 4]) == list(range(0, ROWS, 5))
    masses = PRIORITIES**0.7 if buf.sampler else np.ones(ROWS)
    totals = np.bincount(PARTITIONS, masses)[batch.partitions]
    np.testing.assert_allclose(batch.probabilities, masses[batch["row"]] / totals / 2)


@pytest.mark.parametrize("masses", [[1, 1, 1, 1], [1, 2, 3, 14]])
def test_without_replacement_rows_are_drawn_in_turn_from_those_left(sharded, masses):
    sampler = rdb.Prioritized(1, 1, 0) if len(set(masses)) > 1 else None
    buf = sharded(10, shards=2, sampler=sampler, seed=2)
    buf.extend(row=np.arange(4), stream=[0, 0, 0, 1], priority=sampler and masses)
    chance, expected = np.divide(masses, sum(masses)), np.zeros(16)
    for a, b in itertools.permutations(range(4), 2):
        expected[1 << a | 1 << b] += chance[a] * chance[b] / (1 - chance[a])
    assert_drawn_with([sum(1 << buf.sample(2, replace=False)["row"]) for _ in range(400)], expected)


def test_views_follow_their_stream(sharded):
    buf = sharded(100, shards=2, seed=0)
    for stream in range(3):
        buf.extend(steps(10 * stream, 10 * stream + 5, end=True), stream=stream)
    batch = buf.sample(200, view=rdb.NStep(3, 0.5))
    left = 5 - batch["obs"] % 10
    assert (batch["next_obs"] == batch["obs"] + np.minimum(left, 3)).all()
    assert (batch["reward"] == 2 - 0.5 ** (np.minimum(left, 3) - 1)).all()
    assert (batch.discount == np.where(left > 3, 0.125, 0)).all()

    batch = buf.sample(15, view=rdb.Window(3, pad=True), replace=False, fields="obs")
    assert list(batch) == ["obs"]
    assert (batch.mask == (batch["obs"][:, :1] % 10 + np.arange(3) < 5)).all()
    assert (batch.step_ids[~batch.mask] == -1).all()
    assert (buf.get(batch.step_ids[batch.mask])["obs"] == batch["obs"][batch.mask]).all()
    assert (batch.first == (batch.mask & (batch["obs"] % 10 == 0))).all()


def test_hindsight_runs_the_users_function_in_the_caller(sharded):
    buf = sharded(100, shards=2, seed=0)
    at, goal = np.arange(8.0), np.full(8, -1.0)
    buf.extend(
        obs={"achieved_goal": at, "desired_goal": goal},
        next_obs={"achieved_goal": at + 1, "desired_goal": goal},
        reward=np.zeros(8),
        stream=np.arange(8) // 4,
    )
    batch = buf.sample(50, view=rdb.Hindsight(lambda got, wanted: got - wanted, strategy="final", ratio=1))
    assert (batch["obs/desired_goal"] == batch["obs/achieved_goal"] // 4 * 4 + 4).all()
    assert (batch["reward"] == batch["next_obs/achieved_goal"] - batch["obs/desired_goal"]).all()
    with pytest.raises(ZeroDivisionError):
        buf.sample(50, view=rdb.Hindsight(lambda got, wanted: 1 / 0))


def test_one_agent_can_be_sampled(sharded):
    buf, values = sharded(100, shards=2), np.arange(8).reshape(4, 2)
    buf.extend(obs={"red": values, "blue": -values}, stream=np.arange(4))
    assert sorted(buf.sample(4, agent=1, replace=False)["obs/red"]) == [1, 3, 5, 7]
    assert sorted(buf.sample(4, agent="blue", replace=False)["obs"][:, 0]) == [-6, -4, -2, 0]


def test_handles_share_one_random_state(sharded):
    buf, twin = sharded(100, shards=2, seed=5), sharded(100, shards=2, seed=5)
    for each in (buf, twin):
        each.extend(steps(0, 80), stream=np.arange(80) % 2)
    batches = [copy_of(buf).sample(20).ids.tolist() for _ in range(2)]
    assert batches[0] != batches[1]
    assert batches == [twin.sample(20).ids.tolist() for _ in range(2)]


@pytest.mark.parametrize(("step", "replace"), [("draw", True), ("race", False), ("read", False)])
def test_rows_evicted_in_the_middle_of_a_draw_are_not_returned(sharded, monkeypatch, step, replace):
    buf = sharded(10, shards=2, seed=0)
    buf.extend(steps(0, 10))
    writers = [copy_of(buf)]
    before_each(monkeypatch, step, lambda: writers and writers.pop().extend(steps(10, 20)))
    assert buf.sample(10, replace=replace)["obs"].min() >= 10
