"""Seeded chi-square tests: what is drawn follows the probabilities that are reported."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import replaydb as rdb
from tests.buffer.support import steps

SAMPLERS = {"uniform": None, "prioritized": rdb.Prioritized(alpha=0.7, eps=0.05)}


@pytest.fixture(params=SAMPLERS)
def sampler(request):
    return SAMPLERS[request.param]


def assert_follows(outcomes, chances):
    counts, total = Counter(outcomes), sum(chances.values())
    assert set(counts) <= set(chances)
    expected = [counts.total() * chance / total for chance in chances.values()]
    assert min(expected) >= 5, "too few draws for a chi-square test"
    assert stats.chisquare([counts[key] for key in chances], expected).pvalue > 1e-4


def assert_draws(buf, chances, size, batches, **options):
    """The draws follow the chances, and each batch reports them."""
    drawn = [buf.sample(size, **options) for _ in range(batches)]
    ids = np.concatenate([batch.ids for batch in drawn]).tolist()
    assert_follows(ids, chances)
    reported = np.concatenate([batch.probabilities for batch in drawn])
    np.testing.assert_allclose(reported * sum(chances.values()), [chances[i] for i in ids], rtol=1e-9)


def masses(buf, ids):
    """Gives the rows unequal priorities, if the buffer has any, and returns id -> mass."""
    ids = np.asarray(ids)
    if buf.sampler is None:
        return dict.fromkeys(ids.tolist(), 1.0)
    priorities = ids * 7 % 5 + 0.5
    buf.update_priorities(ids, priorities)
    return dict(zip(ids.tolist(), (priorities + buf.sampler.eps) ** buf.sampler.alpha, strict=True))


def tasks(sampler, capacity=None, **sizes):
    buf = rdb.Buffer(capacity, sampler=sampler, seed=0)
    for name, size in sizes.items():
        buf.extend(steps(0, size), partition=name)
    return buf


def test_the_check_notices_a_small_bias():
    outcomes = np.random.default_rng(0).choice(2, size=20_000, p=[0.475, 0.525]).tolist()
    with pytest.raises(AssertionError):
        assert_follows(outcomes, {0: 1, 1: 1})


@pytest.mark.parametrize(("size", "batches"), [(1, 6000), (257, 200)])
def test_rows_across_partitions_after_eviction(sampler, size, batches, any_chunks):
    buf = tasks(sampler, 90, rare=1, common=333, other=20)
    assert_draws(buf, masses(buf, buf.ids()), size, batches)


def test_rows_of_one_partition(sampler):
    buf = tasks(sampler, common=1000, rare=13)
    assert_draws(buf, masses(buf, buf.ids("rare")), 64, 300, partition="rare")


def test_a_large_buffer_has_no_favoured_region(sampler):
    buf = tasks(sampler, 70_001, only=123_456)
    chances = Counter()
    for row_id, mass in masses(buf, buf.ids()).items():
        chances[row_id // 1000, row_id % 5] += mass
    ids = buf.sample(200_000, fields=["obs"]).ids
    assert_follows(zip((ids // 1000).tolist(), (ids % 5).tolist(), strict=True), chances)


def test_each_place_in_a_batch_is_an_independent_draw(sampler):
    buf = tasks(sampler, a=2, b=2)
    mass = masses(buf, buf.ids())
    pairs = [tuple(buf.sample(2).ids.tolist()) for _ in range(5000)]
    assert_follows(pairs, {(i, j): mass[i] * mass[j] for i in mass for j in mass})


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("view", [None, rdb.Window(2)])
def test_without_replacement_each_draw_is_from_the_rows_left(sampler, size, view):
    extra = view is not None
    buf = tasks(sampler, a=2 + extra, b=3 + extra)
    mass = masses(buf, [i for name in "ab" for i in buf.ids(name)[: -1 if extra else None]])
    chances = Counter()
    for order in itertools.permutations(mass, size):
        left = sum(mass.values()) - np.cumsum([0, *(mass[i] for i in order[:-1])])
        chances[order[0], frozenset(order)] += np.prod([mass[i] for i in order] / left)
    drawn = [buf.sample(size, replace=False, view=view).ids.tolist() for _ in range(5000)]
    assert_follows([(ids[0], frozenset(ids)) for ids in drawn], chances)


def test_without_replacement_one_huge_priority_does_not_skew_the_rest():
    buf = rdb.Buffer(10, sampler=rdb.Prioritized(alpha=1, eps=0), seed=0)
    buf.extend(x=np.arange(4), priority=[1e-9, 1e18, 2e-9, 3e-9])
    others = [sum(buf.sample(2, replace=False).ids.tolist()) - 1 for _ in range(3000)]
    assert_follows(others, {0: 1, 2: 2, 3: 3})


@pytest.mark.parametrize("mix", ["equal", {"a": 0.07, "b": 0.6, "c": 0.33}])
@pytest.mark.parametrize("size", [1, 2, 8])
def test_the_remainder_of_a_mix_is_unbiased(sampler, mix, size):
    buf = tasks(sampler, a=2, b=9, c=4)
    chances = {}
    for name, share in (dict.fromkeys("abc", 1) if mix == "equal" else mix).items():
        mass = masses(buf, buf.ids(name))
        chances |= {i: share * m / sum(mass.values()) for i, m in mass.items()}
    assert_draws(buf, chances, size, 4000, mix=mix)


def test_an_epoch_is_evenly_shuffled():
    buf = tasks(None, a=1, b=3)
    orders = [tuple(i for batch in buf.epoch(3) for i in batch.ids.tolist()) for _ in range(2000)]
    assert_follows(orders, dict.fromkeys(itertools.permutations(buf.ids().tolist()), 1))


def add_episodes(buf, lengths, streams=1, partition=0):
    """Adds episodes of these lengths to each stream, interleaved."""
    ends = np.isin(np.arange(1, sum(lengths) + 1), np.cumsum(lengths))
    buf.extend(
        done=np.repeat(ends, streams), stream=np.tile(np.arange(streams), len(ends)), partition=partition
    )


def valid_starts(buf, length, partition=None):
    return [
        i for episode in buf.episodes(partition) for i in episode.ids[: max(len(episode) - length + 1, 0)]
    ]


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize(
    "lengths", [[9, 3, 4, 12, 1, 5, 20], [3] * 2000 + [5] + [2] * 2000 + [7]], ids=["many", "few"]
)
def test_windows_are_drawn_over_the_valid_starts(sampler, streams, lengths):
    buf = rdb.Buffer(streams * sum(lengths) - 2, sampler=sampler, seed=0)
    add_episodes(buf, lengths, streams)
    assert_draws(buf, masses(buf, valid_starts(buf, 4)), 100, 200, view=rdb.Window(4))


def test_partitions_count_by_their_valid_starts_and_not_their_rows(sampler):
    buf = rdb.Buffer(None, sampler=sampler, seed=0)
    for partition, lengths in enumerate([[2] * 100 + [4], [12], [3] * 10]):
        add_episodes(buf, lengths, partition=partition)
    assert_draws(buf, masses(buf, valid_starts(buf, 4)), 100, 100, view=rdb.Window(4))


def test_any_row_starts_a_padded_window(sampler):
    buf = rdb.Buffer(None, sampler=sampler, seed=0)
    add_episodes(buf, [1, 6, 2])
    assert_draws(buf, masses(buf, buf.ids()), 100, 100, view=rdb.Window(4, pad=True))


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("ratio", [0.8, 0.3])
def test_hindsight_goals(strategy, ratio):
    buf = rdb.Buffer(9, seed=0)
    for step, stream in itertools.product(range(6), range(2)):
        obs, next_obs = ({"achieved_goal": 100 * stream + t, "desired_goal": -1} for t in (step, step + 1))
        buf.add(obs=obs, next_obs=next_obs, reward=0, truncated=step == 5, stream=stream)
    chances = {}
    for episode in buf.episodes():
        goals = buf.get(episode.ids)["next_obs"]["achieved_goal"].tolist()
        for t, row_id in enumerate(episode.ids.tolist()):
            options = {"future": goals[t:], "final": goals[-1:], "episode": goals}[strategy]
            chances |= {(row_id, -1): 1 - ratio} | {(row_id, goal): ratio / len(options) for goal in options}
    view = rdb.Hindsight(lambda achieved, desired: achieved == desired, strategy=strategy, ratio=ratio)
    outcomes = []
    for size in [3] * 1000 + [1000] * 10:
        batch = buf.sample(size, view=view)
        outcomes += zip(batch.ids.tolist(), batch["obs"]["desired_goal"].tolist(), strict=True)
    assert_follows(outcomes, chances)
