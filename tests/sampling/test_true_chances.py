"""Seeded chi-square tests, on all three buffers: each sampler's reported probabilities are the true ones.

Calls to connections and shards are slow, so those get fewer unless REPLAYDB_TEST_SCALE is above 1.
"""

import contextlib
import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import settings
from scipy import stats

import replaydb as rdb
from tests.buffer.subjects import SUBJECTS
from tests.model import samplers, views
from tests.model.draws import Draw, Request
from tests.model.views import View

SAMPLERS = {
    "uniform": samplers.Uniform(),
    "prioritized": samplers.Prioritized(0.7, 0.5, 0.05),
    "another alpha": samplers.Prioritized(0.3, 0.5, 1.0),
    "newest": samplers.Newest(7),
    "half life": samplers.Fading(9.0),
    "by episode": samplers.ByEpisode(),
    "ranked": samplers.Ranked(0.9),
    "a user's": samplers.Oldest(5, reads_priorities=True),
    "a user's with masses": samplers.Oldest(5, tells_chances=True),
    "mixture": samplers.Mixture(((samplers.Newest(3), 2), (samplers.Ranked(), 1), (samplers.ByEpisode(), 4))),
}
VIEWS = {
    "rows": View(),
    "windows": View(views.Window(3, before=1)),
    "strides": View(views.Window(2, cross_episodes=True, stride=2)),
    "offsets": View(views.Offsets({"x": [-1, 1]}, pad=None)),
    "episodes": View(views.Episodes()),
}
PLACES = [{}, {"partition": "rare"}, {"mix": "equal"}, {"mix": {"common": 2, "rare": 5}}]


class Filled:
    """A buffer and its model, with the same rows."""

    def __init__(self, kind, cleanup):
        self.subject, self.cleanup = SUBJECTS[kind](cleanup, shards=3), cleanup
        self.many = (400 if kind == "buffer" else 100) * settings.default.max_examples // 100  # calls
        self.is_thorough = kind == "buffer" or settings.default.max_examples > 100

    def fill(self, capacity, rows):
        self.buf = self.subject.make(capacity, sampler=SAMPLERS["prioritized"].real(), seed=0)
        self.cleanup.callback(self.buf.close)
        self.model = self.subject.model(capacity, None, True)
        values, streams, partitions, priorities = map(list, zip(*rows, strict=True))
        columns = {name: [row[name] for row in values] for name in values[0]}
        ids = self.buf.extend(columns, stream=streams, partition=partitions, priority=priorities)
        expected = self.model.extend(rows)
        if self.model.chooses_ids:
            self.model.adopt(expected, ids.tolist())

    def fill_unevenly(self, capacity):
        """Three partitions, of streams that fill the shards unevenly. No two priorities are equal."""
        rng, count = np.random.default_rng(1), 110
        values = [{"x": x, "done": rng.random() < 0.2} for x in range(count)]
        streams = rng.choice(2, count, p=[0.8, 0.2]).tolist()
        partitions = rng.choice(["common", "rare", "other"], count, p=[0.55, 0.2, 0.25]).tolist()
        self.fill(capacity, list(zip(values, streams, partitions, rng.uniform(0.2, 5, count), strict=True)))

    def batches(self, request, count):
        options = {name: getattr(request, name) for name in ("replace", "partition", "mix")}
        options |= {"view": request.view.real(), "sampler": request.sampler.real()}
        return [self.buf.sample(request.size, fields=["x"], **options) for _ in range(count)]

    def assert_true_chances(self, request, count, places=slice(None)):
        chances, batches = Draw(self.model, request).chances(), self.batches(request, count)
        ids = np.concatenate([batch.ids[places] for batch in batches]).tolist()
        reported = np.concatenate([batch.probabilities[places] for batch in batches])
        np.testing.assert_allclose(reported, [chances[i] for i in ids], rtol=1e-9, err_msg=str(request))
        assert follows(ids, chances), request


@pytest.fixture(params=SUBJECTS)
def filled(request):
    with contextlib.ExitStack() as cleanup:
        yield Filled(request.param, cleanup)


def follows(outcomes, chances):
    """The rarest outcomes count as one. Some thousand checks use this, so the threshold is low."""
    counts = Counter(outcomes)
    assert set(counts) <= set(chances)
    assert sum(chances.values()) == pytest.approx(1)
    cells = [np.zeros(2)]
    for key in sorted(chances, key=chances.get):
        if cells[-1][1] >= 8:
            cells.append(np.zeros(2))
        cells[-1] += counts[key], chances[key] * counts.total()
    assert len(cells) > 1 or len(chances) == 1, "too few draws for a chi-square test"
    return len(chances) == 1 or stats.chisquare(*np.transpose(cells)).pvalue > 1e-6


def test_the_check_notices_a_small_bias():
    chances = np.r_[np.full(25, 1.1), np.full(25, 0.9)] / 50
    outcomes = np.random.default_rng(0).choice(50, size=14_000, p=chances).tolist()
    assert follows(outcomes, dict(enumerate(chances)))
    assert not follows(outcomes, dict.fromkeys(range(50), 1 / 50))


@pytest.mark.parametrize("capacity", [None, 70], ids=["whole", "evicted"])
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_large_batches(filled, sampler, capacity):
    filled.fill_unevenly(capacity)
    pairs = list(itertools.product(VIEWS.values(), PLACES))
    for view, place in pairs if filled.is_thorough else pairs[bool(capacity) :: 3]:
        filled.assert_true_chances(Request(14_000, sampler, view, **place), count=1)


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_the_start_of_a_batch_is_like_the_rest(filled, sampler):
    filled.fill_unevenly(70)
    for place in PLACES:
        filled.assert_true_chances(Request(3000, sampler, View(), **place), count=4, places=slice(750))


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_small_batches_whose_shares_are_all_remainders(filled, sampler):
    filled.fill_unevenly(70)
    for place in (PLACES[3], {})[: 1 + filled.is_thorough]:
        filled.assert_true_chances(Request(2, sampler, VIEWS["windows"], **place), count=filled.many)


FEW = [
    ({"x": x, "done": x in (0, 4)}, stream, partition, priority)
    for x, (stream, partition, priority) in enumerate(
        [
            (0, "a", 9.0),
            (0, "a", 0.3),
            (1, "b", 4.0),
            (0, "a", 1.0),
            (0, "a", 14.0),
            (1, "a", 2.0),
            (1, "b", 0.7),
        ]
    )
]
SINGLE = {name: sampler for name, sampler in SAMPLERS.items() if name != "mixture"}
SINGLE |= {"newest": samplers.Newest(3), "half life": samplers.Fading(1.0), "ranked": samplers.Ranked(1.5)}


def successive(chances, size):
    """The chance of each set of rows, when each is drawn from those that are left."""
    sets = defaultdict(float)
    for order in itertools.permutations(chances, size):
        each = np.array([chances[i] for i in order])
        sets[frozenset(order)] += np.prod(each / (1 - np.cumsum(each) + each))
    return sets


@pytest.mark.parametrize("sampler", SINGLE.values(), ids=SINGLE)
def test_without_replacement_rows_are_drawn_in_turn_from_those_left(filled, sampler):
    filled.fill(6, FEW)
    for size, partition in [(3, None), (2, "a")][: 1 + filled.is_thorough]:
        assert_successive(filled, Request(size, sampler, View(), replace=False, partition=partition))


def assert_successive(filled, request):
    chances, batches = Draw(filled.model, request).chances(), filled.batches(request, filled.many)
    for batch in batches:
        np.testing.assert_allclose(batch.probabilities, [chances[i] for i in batch.ids.tolist()], rtol=1e-9)
    assert follows([frozenset(batch.ids.tolist()) for batch in batches], successive(chances, request.size))


def test_a_mixture_without_replacement_draws_in_turn_with_each_sampler(filled):
    """They have no row in common here, so it does not matter which goes first."""
    filled.fill(None, FEW)
    oldest, newest = samplers.Oldest(3, True, tells_chances=True), samplers.Newest(2)
    options = {"view": View(), "replace": False, "partition": "a"}
    old, new = (Draw(filled.model, Request(1, sampler, **options)).chances() for sampler in (oldest, newest))
    expected = {pair | {i}: chance * new[i] for pair, chance in successive(old, 2).items() for i in new}
    batches = filled.batches(Request(3, samplers.Mixture(((oldest, 2), (newest, 1))), **options), filled.many)
    assert follows([frozenset(batch.ids.tolist()) for batch in batches], expected)


def test_the_others_fill_in_for_a_queue_with_true_chances(filled):
    filled.fill_unevenly(70)
    parts = ((samplers.Newest(3), 1), (samplers.ByEpisode(), 2))
    chances = Draw(filled.model, Request(1, samplers.Mixture(parts), View())).chances()
    size, live = 12_000, [row.id for row in filled.model.live()]
    mixture = samplers.Mixture((*parts, (samplers.Queue(), 3)))
    for queued in (live, []):
        (batch,) = filled.batches(Request(size, mixture, View()), 1)
        ids = batch.ids.tolist()
        expected = [(chances[i] * (size - len(queued)) + bool(queued)) / size for i in ids]
        np.testing.assert_allclose(batch.probabilities, expected, rtol=1e-9)
        assert follows(list((Counter(ids) - Counter(queued)).elements()), chances)


def test_a_queue_splits_a_batch_between_partitions_without_bias(filled):
    filled.fill(None, FEW)
    columns, partitions, firsts = {"x": range(7), "done": [False] * 7}, [row[2] for row in FEW], []
    for _ in range(filled.many):
        firsts.append(np.count_nonzero(filled.buf.sample(2, sampler=rdb.Queue()).partitions == "a"))
        filled.buf.clear()
        filled.buf.extend(columns, partition=partitions, priority=1)
    assert follows(firsts, {1: 4 / 7, 2: 3 / 7})


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_hindsight_picks_its_goals_evenly_for_a_whole_window(filled, strategy):
    buf = filled.subject.make(None, seed=0)
    filled.cleanup.callback(buf.close)
    at, own = np.arange(5.0), np.full(5, -1.0)
    obs, following = ({"achieved_goal": at + k, "desired_goal": own} for k in (0, 1))
    buf.extend({"obs": obs, "next_obs": following, "reward": np.zeros(5)})
    view = [rdb.Window(2), rdb.Hindsight(np.subtract, strategy=strategy, ratio=0.75)]
    batch = buf.sample(8000, view=view)
    chances = {(start, -1): 0.25 / 4 for start in range(4)}
    for start in range(4):
        goals = range(start + 1 if strategy == "future" else 1, 6)
        chances |= {(start, goal): 0.75 / 4 / len(goals) for goal in goals}
    starts, goals = batch["obs/achieved_goal"][:, 0], batch["obs/desired_goal"]
    assert (goals[:, 0] == goals[:, 1]).all()
    assert follows(list(zip(starts, goals[:, 0], strict=True)), chances)
