"""The hand-written NumPy buffers that the benchmarks compare with give right answers."""

import numpy as np
import pytest

from benchmarks import baselines
from benchmarks.data import ROW_BYTES, steps_of, transitions
from benchmarks.results import AtMost, Ratio, Result, markdown, shortfalls

RINGS = pytest.mark.parametrize("kind", [baselines.Ring, baselines.PackedRing])


def numbered(start, stop, ends=()):
    """Rows in which every field tells the step."""
    step = np.arange(start, stop, dtype=np.float32)
    obs = step[:, None].repeat(3, axis=1)
    return {"obs": obs, "action": -obs, "reward": step, "next_obs": obs + 1, "done": np.isin(step, ends)}


def ring_of(capacity, steps, ends=(), kind=baselines.Ring):
    ring = kind(capacity, numbered(0, 1))
    for step in steps_of(numbered(0, steps, ends)):
        ring.add(*step)
    return ring


def assert_whole_rows(batch, ends=()):
    step = batch["reward"]
    assert (batch["obs"] == step[..., None]).all()
    assert (batch["action"] == -step[..., None]).all()
    assert (batch["next_obs"] == step[..., None] + 1).all()
    assert (batch["done"] == np.isin(step, ends)).all()


@RINGS
@pytest.mark.parametrize("steps", [3, 8, 21])
def test_a_ring_samples_its_newest_rows_evenly(kind, steps):
    batch = ring_of(8, steps, [2, 15], kind).sample(20_000)
    assert_whole_rows(batch, [2, 15])
    drawn, counts = np.unique(batch["reward"], return_counts=True)
    assert drawn.tolist() == list(range(steps))[-8:]
    assert counts == pytest.approx(counts.mean(), rel=0.1)


@RINGS
def test_extend_equals_adding_row_by_row(kind):
    ring = kind(8, numbered(0, 1))
    for start in range(0, 20, 5):
        ring.extend(numbered(start, start + 5, [13]))
        added = ring_of(8, start + 5, [13])
        assert (ring.head, ring.size) == (added.head, added.size)
        np.testing.assert_equal(ring.columns, added.columns)


@RINGS
def test_tasks_get_equal_shares_and_their_own_rows(kind):
    tasks = baselines.Tasks(ring_of(12, 12, kind=kind), np.array([1, 8, 3]))
    batches = [tasks.sample(7) for _ in range(600)]
    counts = np.array([np.bincount(batch["task"]) for batch in batches])
    assert (np.sort(counts) == [2, 2, 3]).all()
    assert counts.mean(axis=0) == pytest.approx(7 / 3, abs=0.08)
    drawn = {pair for batch in batches for pair in zip(batch["reward"], batch["task"], strict=True)}
    assert drawn == set(enumerate([0] + [1] * 8 + [2] * 3))


def test_priorities_set_the_chances_and_weights():
    tree = baselines.Priorities(ring_of(7, 4), alpha=1, beta=1, eps=0)
    tree.update(np.arange(4), np.full(4, 9.0))
    tree.update(np.arange(4), np.arange(1.0, 5.0))
    batch = tree.sample(40_000)
    assert_whole_rows(batch)
    assert np.bincount(batch["slots"]) / 40_000 == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)
    np.testing.assert_allclose(batch["weights"], 1 / (batch["reward"] + 1), rtol=1e-6)


def test_n_step_returns_stop_at_an_end_and_at_the_newest_row():
    batch = baselines.n_step_batch(ring_of(8, 11, [5]), 500, 3, 0.5)
    columns = batch["obs"][:, 0], batch["reward"], batch["discount"], batch["next_obs"][:, 0], batch["done"]
    assert set(zip(*columns, strict=True)) == {
        (3, 6.25, 0, 6, True),
        (4, 6.5, 0, 6, True),
        (5, 5, 0, 6, True),
        (6, 11.5, 0.125, 9, False),
        (7, 13.25, 0.125, 10, False),
        (8, 15, 0.125, 11, False),
        (9, 14, 0.25, 11, False),
        (10, 10, 0.5, 11, False),
    }


def test_windows_stay_within_an_episode():
    batch = baselines.window_batch(ring_of(10, 14, [6, 13]), 200, 4)
    assert batch["obs"].shape == (200, 4, 3)
    assert_whole_rows(batch, [6, 13])
    assert (np.diff(batch["reward"]) == 1).all()
    assert set(batch["reward"][:, 0]) == {7, 8, 9, 10}


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("chance_of_ending", [0, 0.3, 1])
def test_the_frame_ring_rebuilds_the_stacks_it_was_given(views, chance_of_ending):
    rng, ring, written, done = np.random.default_rng(0), baselines.FrameRing(6, (2, 2), 4), [], True
    for step in range(40):
        if done:
            next_obs = rng.integers(256, size=(1, 2, 2), dtype=np.uint8).repeat(4, axis=0)
        obs, done = next_obs, rng.random() < chance_of_ending
        next_obs = np.concatenate([obs[1:], rng.integers(256, size=(1, 2, 2), dtype=np.uint8)])
        written.append({"obs": obs, "action": step, "reward": -step, "next_obs": next_obs, "done": done})
        ring.add(**written[-1])
        batch = ring.sample(100, views)
        assert set(batch["action"]) == set(range(step + 1)[-6:])
        for name, values in batch.items():
            np.testing.assert_array_equal(values, [written[index][name] for index in batch["action"]])


def test_generated_steps_follow_each_other_until_an_episode_ends():
    rows = transitions(3000, envs=3)
    follows = (rows["next_obs"] == np.roll(rows["obs"], -3, axis=0)).all(axis=1)
    assert (follows == ~rows["done"]).all()
    assert rows["done"].sum() == 12
    assert sum(values.nbytes for values in rows.values()) == 3000 * ROW_BYTES


@pytest.mark.parametrize(
    ("target", "higher_is_better", "met"),
    [
        (Ratio(["slow"], 5), False, True),
        (Ratio(["slow", "quick"], 5), False, False),
        (Ratio(["slow", "absent"], 5), False, None),
        (Ratio(["quick"], 1), True, False),
        (AtMost(1), False, True),
        (AtMost(0.9), False, False),
    ],
)
def test_a_target_is_judged_against_the_best_rival(target, higher_is_better, met):
    result = Result("add", "s", {"replaydb": 1, "quick": 2, "slow": 10}, [target], higher_is_better)
    assert [verdict.met for verdict in result.verdicts()] == [met]
    assert ("missed" in markdown([result])) == (met is False)


@pytest.mark.parametrize(
    ("values", "higher_is_better", "lines"),
    [
        (
            {"replaydb": 4, "numpy": 2, "a new peer": 1, "sb3": 8},
            False,
            ["add: 0.25x a new peer, 0.5x NumPy"],
        ),
        ({"replaydb": 4, "numpy": 2, "sb3": 8}, True, ["add: 0.5x SB3"]),
        ({"replaydb": 1, "1 thread": 4, "numpy": 2}, False, ["add (1 thread): 0.5x NumPy"]),
        ({"replaydb": 4, "floor": 1, "small": 2}, False, []),
        ({"replaydb": 0, "numpy": 0, "sb3": 15}, False, []),
        ({"replaydb": 1, "numpy": 0}, False, ["add: 0x NumPy"]),
    ],
)
def test_a_row_is_behind_any_better_peer_though_it_has_no_target(values, higher_is_better, lines):
    assert list(shortfalls(Result("add", "s", values, higher_is_better=higher_is_better))) == lines
