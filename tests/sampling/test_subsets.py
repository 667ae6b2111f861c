"""A subset draws just its own valid starts, with the chances that it reports."""

import pickle
import threading
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

import replaydb as rdb
from replaydb._engine.reader import Reader
from replaydb.distributed import RateLimit
from tests.systems import needs_share

PRIORITIZED = rdb.Prioritized(0.7, 0.5)


def fill(buf, steps=60, seed=0):
    """Two partitions of two streams each, in turn, with episodes of a few steps."""
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        for partition in ("a", 1):
            buf.extend(
                obs=rng.random((2, 3)),
                reward=rng.random(2),
                terminated=rng.random(2) < 0.2,
                stream=[0, 1],
                partition=partition,
                priority=rng.uniform(0.5, 3, 2) if buf.sampler else None,
            )
    return buf


@pytest.fixture
def buf():
    return fill(rdb.Buffer(240, sampler=PRIORITIZED, seed=0))


@pytest.fixture
def subset(buf):
    return buf.select(np.random.default_rng(1).choice(buf.ids(), 110, replace=False))


class Oldest(rdb.Sampler):
    def draw(self, rows, size, rng):
        return rng.integers(min(3, len(rows)), size=size), 1 / min(3, len(rows))

    def chances(self, rows, positions):
        return (positions < 3) / min(3, len(rows))


def starts_of(buf, subset, view):
    valid = {i for batch in buf.epoch(1000, view=view, fields=[]) for i in batch.ids.tolist()}
    return [i for i in subset.ids().tolist() if i in valid]


def chances_in(buf, sampler, starts):
    """By the documented laws, for starts that are one pool."""
    priority = dict(zip(starts, buf.priorities(starts).tolist(), strict=True))
    home = dict(zip(starts, buf.get(starts).partitions.tolist(), strict=True))
    peers = {i: [j for j in starts if home[j] == home[i]] for i in starts}
    if isinstance(sampler, rdb.Mixture):
        parts = [(chances_in(buf, part, starts), share) for part, share in sampler.shares.items()]
        masses = {i: sum(chances[i] * share for chances, share in parts) for i in starts}
    elif isinstance(sampler, rdb.Prioritized):
        masses = {i: (priority[i] + sampler.eps) ** sampler.alpha for i in starts}
    elif isinstance(sampler, rdb.Ranked):
        ranked = sorted(starts, key=lambda i: (priority[i], i), reverse=True)
        masses = {i: (rank + 1) ** -sampler.alpha for rank, i in enumerate(ranked)}
    elif isinstance(sampler, rdb.Recent) and sampler.rows:
        masses = {i: i in peers[i][-sampler.rows :] for i in starts}
    elif isinstance(sampler, rdb.Recent):
        masses = {i: 0.5 ** (peers[i][::-1].index(i) / sampler.half_life) for i in starts}
    elif isinstance(sampler, rdb.ByEpisode):
        own = [set(episode.ids.tolist()) & set(starts) for episode in buf.episodes()]
        masses = {i: 1 / len(ids) for ids in own for i in ids}
    elif isinstance(sampler, Oldest):
        masses = {i: (i in peers[i][:3]) * len(peers[i]) / min(3, len(peers[i])) for i in starts}
    else:
        masses = dict.fromkeys(starts, 1)
    return {i: mass / sum(masses.values()) for i, mass in masses.items()}


def assert_true_chances(buf, subset, sampler=None, view=None, mix=None, size=4000):
    starts = starts_of(buf, subset, view)
    shares = dict.fromkeys(subset.partitions, 1) if mix == "equal" else mix or {None: 1}
    expected = {}
    for name, share in shares.items():
        pool = [i for i in starts if i in buf.ids(name)]
        within = chances_in(buf, sampler or buf.sampler, pool)
        expected |= {i: chance * share / sum(shares.values()) for i, chance in within.items() if chance}
    batch = subset.sample(size, sampler=sampler, view=view, mix=mix)
    assert_allclose(batch.probabilities, [expected[i] for i in batch.ids.tolist()], rtol=1e-6)
    assert_array_equal(batch["obs"], buf.get(batch.ids, view=view)["obs"])
    seen = Counter(batch.ids.tolist())
    assert chisquare([seen[i] for i in expected], [size * p for p in expected.values()]).pvalue > 1e-5
    assert subset.count(view) == len(starts)


SAMPLERS = [
    None,
    rdb.Uniform(),
    rdb.Prioritized(2.0),
    rdb.Ranked(),
    rdb.Recent(5),
    rdb.Recent(half_life=20),
    rdb.ByEpisode(),
    Oldest(),
    rdb.Mixture({rdb.Ranked(): 1, rdb.ByEpisode(): 2, Oldest(): 1, PRIORITIZED: 1, rdb.Recent(4): 1}),
]
VIEWS = [
    None,
    [rdb.Window(3), rdb.NStep(2, 0.9)],
    rdb.Window(4, cross_episodes=True, stride=2),
    rdb.Offsets({"obs": [-1, 1]}, pad=None),
    rdb.Episodes(),
]


@pytest.mark.parametrize("mix", [None, "equal", {"a": 3, 1: 1}], ids=str)
@pytest.mark.parametrize("view", VIEWS, ids=lambda view: type(view).__name__)
@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
def test_chances_are_true(buf, subset, sampler, view, mix):
    assert_true_chances(buf, subset, sampler, view, mix)


@pytest.mark.parametrize("sampler", [None, rdb.Ranked(), rdb.ByEpisode(), rdb.Recent(5)], ids=repr)
@pytest.mark.parametrize("view", [None, rdb.Window(3), rdb.Episodes()], ids=repr)
def test_it_follows_every_change(sampler, view):
    buf, rng = fill(rdb.Buffer(270, sampler=PRIORITIZED, seed=0)), np.random.default_rng(2)
    subset = buf.select(buf.ids()[rng.random(240) < 0.8])
    changes = [
        lambda: buf.update_priorities(rng.choice(buf.ids(), 4), rng.uniform(1, 9, 4)),
        lambda: buf.update_priorities(buf.ids(), rng.uniform(1, 9, len(buf))),
        lambda: [buf.end_episode(stream, "a") for stream in (0, 1)],
        lambda: fill(buf, 3, seed=3),
        lambda: buf.update_priorities(rng.choice(buf.ids(), 4), rng.uniform(1, 9, 4)),
        lambda: fill(buf, 15, seed=4),
        lambda: buf.remove(rng.choice(buf.ids(), 10)),
        lambda: buf.clear("a"),
    ]
    chosen = set(subset.ids().tolist())
    for change in [lambda: None, *changes]:
        change()
        assert subset.ids().tolist() == [i for i in buf.ids().tolist() if i in chosen]
        assert_true_chances(buf, subset, sampler, view, size=1000)
    assert subset.partitions == {1: len(subset)}
    buf.clear()
    with pytest.raises(rdb.NotEnoughRows, match="evicted or removed"):
        subset.sample(1, sampler=sampler, view=view)


@pytest.mark.parametrize("evict_by", ["row", "episode"])
@pytest.mark.parametrize("evict", ["oldest", "reservoir", "lowest_priority"])
def test_what_it_remembers_is_what_a_new_subset_finds(evict, evict_by):
    """Through holes and sweeps, after which a row's id is no longer its place."""
    buf = fill(rdb.Buffer(400, sampler=PRIORITIZED, evict=evict, evict_by=evict_by, seed=0), 95)
    rng = np.random.default_rng(0)
    changes = [
        lambda: buf.update_priorities(rng.choice(buf.ids(), 2), rng.uniform(1, 9, 2)),
        lambda: buf.update_priorities(rng.choice(subset.ids(), 2), rng.uniform(1, 9, 2)),
        lambda: fill(buf, 2, seed=rng.integers(1000)),
        lambda: buf.end_episode(int(rng.integers(2)), "a"),
        lambda: buf.remove(rng.choice(buf.ids(), 30)),
    ]
    for step in range(48):
        if step % 16 == 0:
            chosen = np.concatenate([buf.ids(name)[15:] for name in buf.partitions])
            subset = buf.select(chosen := chosen[rng.random(len(chosen)) < 0.8])
        changes[rng.integers(4 + (step > 16))]()
        new = buf.select(np.intersect1d(chosen, buf.ids()))
        assert_array_equal(subset.ids(), new.ids())
        for view in VIEWS:
            assert subset.count(view) == new.count(view)
            for sampler in (None, rdb.Ranked(), rdb.ByEpisode()) if new.count(view) else ():
                batches = [
                    buf.reseed(0) or each.sample(8, view=view, sampler=sampler) for each in (subset, new)
                ]
                assert_array_equal(batches[0].ids, batches[1].ids)
                assert_allclose(batches[0].probabilities, batches[1].probabilities)


@pytest.mark.parametrize("online", ["online", "demo"])
def test_a_batch_does_not_visit_every_row(monkeypatch, online):
    buf = rdb.Buffer(4500, sampler=PRIORITIZED, partition_capacity={"demo": 4000})
    subset = buf.select(buf.extend(x=np.arange(4000), partition="demo")[np.r_[50, 3002:4000:2]])
    visited = []
    for name in ("are_starts", "priorities"):
        real = getattr(Reader, name)
        monkeypatch.setattr(
            Reader, name, lambda *given, real=real: visited.append(len(given[-1])) or real(*given)
        )
    for step in range(20):
        batch = subset.sample(8, view=rdb.Window(4))
        buf.update_priorities(batch.ids, np.arange(8.0) + step)
        buf.extend(x=np.arange(100), partition=online)
    assert [size for size in visited if size > 8] == [500, 499] + [500, 499] * (online == "demo")


def test_weights_use_the_rows_of_the_subset(subset):
    batch = subset.sample(64)
    assert_allclose(batch.weights, (batch.probabilities / batch.probabilities.min()) ** -0.5, rtol=1e-5)
    batch = subset.sample(64, mix={"a": 3, 1: 1}, beta=1)
    assert Counter(batch.partitions.tolist()) == {"a": 48, 1: 16}
    odds = batch.probabilities * [subset.partitions[p] / {"a": 3, 1: 1}[p] for p in batch.partitions]
    assert_allclose(batch.weights, odds.min() / odds, rtol=1e-5)
    assert (subset.sample(8, sampler=rdb.Uniform()).weights == 1).all()


@pytest.mark.parametrize("sampler", [None, rdb.Uniform(), rdb.Ranked(), rdb.ByEpisode()], ids=repr)
def test_without_replacement(buf, subset, sampler):
    assert sorted(subset.sample(110, replace=False, sampler=sampler).ids) == sorted(subset.ids())
    batch = subset.sample(subset.partitions[1], replace=False, partition=1, sampler=sampler)
    assert sorted(batch.ids) == sorted(subset.ids(1))
    with pytest.raises(rdb.NotEnoughRows, match=r"subset.*110"):
        subset.sample(111, replace=False, sampler=sampler)
    assert_true_chances(buf, subset, sampler)


def test_rows_without_a_chance_are_never_drawn():
    buf = rdb.Buffer(None, sampler=rdb.Prioritized(eps=0))
    subset = buf.select(buf.extend(x=np.arange(6), priority=[0, 1, 0, 2, 5, 5])[:4])
    assert set(subset.sample(100).ids.tolist()) == {1, 3}
    with pytest.raises(rdb.NotEnoughRows, match="2 rows with a priority above 0"):
        subset.sample(3, replace=False)


def test_an_epoch_and_get(buf, subset):
    view = rdb.Window(3)
    batches = list(subset.epoch(16, view=view))
    assert sorted(i for batch in batches for i in batch.ids) == sorted(starts_of(buf, subset, view))
    ids = subset.ids()[:6].reshape(2, 3)
    assert_array_equal(subset.get(ids)["obs"], buf.get(ids)["obs"])
    assert_array_equal(subset.priorities(ids), buf.priorities(ids))
    assert_array_equal(subset.steps(ids, [-1, 1]), buf.steps(ids, [-1, 1]))
    assert subset.get(ids).probabilities[0, 0] == batches[0].probabilities[0] == 1 / 110
    outside = np.setdiff1d(buf.ids(), subset.ids())[:1]
    for call in (subset.get, subset.priorities, subset.select):
        with pytest.raises(KeyError, match="the subset has no row"):
            call(outside)


def test_a_view_of_ones_own_reads_any_step_but_draws_from_the_subset(buf, subset):
    class Goals(rdb.View):
        def build(self, source, ids, rng):
            later = source.steps(ids, [1])[:, 0]
            return {
                "later": source.get(np.where(later < 0, ids, later)).ids,
                "any": source.random_ids(len(ids)),
            }

    batch = subset.sample(200, view=Goals())
    assert np.isin(batch["any"], subset.ids()).all() and not np.isin(batch["later"], subset.ids()).all()


def test_it_uses_the_default_sampler_and_refuses_the_queue():
    buf = fill(rdb.Buffer(None))
    for sampler in (rdb.Queue(), rdb.Mixture({rdb.Queue(): 1, rdb.Uniform(): 1})):
        with pytest.raises(ValueError, match="Queue cannot draw from a subset"):
            buf.select(buf.ids()).sample(4, sampler=sampler)
    subset = buf.select(buf.ids("a")[:10])
    assert subset.count(queued=True) == 10
    buf.sample(4, sampler=rdb.Queue(), partition="a")
    assert subset.count(queued=True) == 6
    with pytest.raises(ValueError, match="keeps none"):
        subset.sample(4, sampler=rdb.Ranked())
    recent = rdb.Buffer(None, sampler=rdb.Recent(2))
    assert set(recent.select(recent.extend(x=np.arange(10))[:5]).sample(50).ids.tolist()) == {3, 4}


def test_what_select_takes(buf):
    episodes = buf.episodes()
    ids = np.sort(np.concatenate([episode.ids for episode in episodes[:3]]))
    for given in (episodes[:3], iter(episodes[:3]), ids[::-1].tolist(), np.stack([ids, ids])):
        assert_array_equal(buf.select(given).ids(), ids)
    assert_array_equal(buf.select(episodes[0]).ids(), episodes[0].ids)
    assert buf.select(7).ids().tolist() == [7] and "1 row of" in repr(buf.select(7))
    assert_array_equal(buf.select(ids).select(episodes[1]).ids(), episodes[1].ids)
    empty = buf.select([])
    assert (len(empty), empty.partitions, empty.episodes(), list(empty.epoch(2))) == (0, {}, [], [])
    with pytest.raises(rdb.NotEnoughRows, match="no row was selected"):
        empty.sample(1)
    assert len(rdb.Buffer(1).select([])) == 0
    buf.remove([5])
    for unknown in (5, -1, 10**6):
        with pytest.raises(KeyError, match=f"no row has id {unknown}"):
            buf.select([0, unknown])
    with pytest.raises(TypeError, match=r"made by buf\.select"):
        rdb.Subset(buf, [0, 1])
    with pytest.raises((TypeError, ValueError), match="bool"):
        buf.select(np.ones(len(buf), bool))


def test_a_subset_stands_for_its_ids_in_its_own_buffer(buf):
    first, second = buf.split(0.5)
    assert_array_equal(buf.select(second).ids(), second.ids())
    assert_array_equal(buf.select([second, first]).ids(), buf.ids())
    buf.annotate(second, held_out=True)
    assert [e.ids[0] for e in buf.episodes() if e.attrs] == second.episode_table()["first_id"].tolist()
    other = fill(rdb.Buffer(240))
    for call in (other.remove, other.select, other.annotate):
        with pytest.raises(ValueError, match="another buffer"):
            call(second)
    size = len(second)
    assert (buf.remove(second), len(second), len(other)) == (size, 0, 240)
    assert_array_equal(buf.ids(), first.ids())


def test_ids_may_stand_for_their_episodes(buf, subset):
    for rows in (buf, subset):
        table, episodes = rows.episode_table(), rows.episodes()
        chosen = rows.select(table["first_id"][table["return"] > 2], whole_episodes=True)
        expected = [e for e, total in zip(episodes, table["return"], strict=True) if total > 2]
        assert expected and chosen.ids().tolist() == sorted(i for e in expected for i in e.ids)
        assert_array_equal(rows.select(episodes[3].ids[-1], whole_episodes=True).ids(), episodes[3].ids)
    assert len(rdb.Buffer(1).select([], whole_episodes=True)) == 0


def test_merging_a_subset(buf):
    episodes = buf.episodes()[::4]
    buf.annotate(episodes[1], task="x")
    subset, target = buf.select(episodes), rdb.Buffer(None)
    target.merge(buf.select([]))
    target.merge(subset, partition="demo")
    assert target.partitions == {"demo": len(subset)}
    assert_array_equal(target.get(target.ids())["obs"], subset.get(subset.ids())["obs"])
    for name in ("length", "return", "terminated", "task"):
        assert_array_equal(target.episode_table()[name], subset.episode_table()[name])
    with pytest.raises(ValueError, match="into itself"):
        buf.merge(subset)


def test_episodes_of_a_subset_are_what_it_holds_of_them():
    buf = rdb.Buffer(None)
    buf.extend(reward=np.arange(12.0), terminated=np.arange(12) % 3 == 2)
    buf.annotate(6, task="x")
    subset = buf.select([0, 1, 2, 6, 7, 10, 11])
    assert [(e.ids.tolist(), e.terminated, e.complete, dict(e.attrs)) for e in subset.episodes()] == [
        ([0, 1, 2], True, True, {}),
        ([6, 7], False, False, {"task": "x"}),
        ([10, 11], True, False, {}),
    ]
    assert subset.episode_table()["return"].tolist() == [3, 13, 21]


def test_split(buf):
    count, before = len(buf.episodes()), pickle.loads(pickle.dumps(buf))
    first, second = buf.split(0.25)
    assert len(second.episodes()) == round(count / 4) == count - len(first.episodes())
    assert sorted([*first.ids(), *second.ids()]) == sorted(buf.ids())
    assert_array_equal(buf.split(0.25)[1].ids(), second.ids())
    assert set(buf.split(0.25, seed=1)[1].ids()) != set(second.ids())
    assert_array_equal(buf.sample(8).ids, before.sample(8).ids)
    assert sorted(i for part in second.split(0.5) for i in part.ids()) == sorted(second.ids())
    assert [len(buf.split(f)[1].episodes()) for f in (0, 1e-9, 1 - 1e-9, 1)] == [0, 1, count - 1, count]
    with pytest.raises(ValueError, match="fraction"):
        buf.split(20)
    with pytest.raises(rdb.NotEnoughRows, match="only 1"):
        buf.select(buf.episodes()[0]).split(0.5)


@pytest.mark.parametrize("sampler", [None, rdb.Ranked(), rdb.ByEpisode()], ids=repr)
def test_resuming_is_exact(tmp_path, sampler):
    def train(buf, loader):
        drawn = []
        for _ in range(5):
            drawn.append(next(loader).ids)
            buf.update_priorities(drawn[-1], drawn[-1] % 7 + 1.0)
        return drawn

    options = {"view": rdb.Window(2), "sampler": sampler}
    with fill(rdb.Buffer(240, tmp_path, sampler=PRIORITIZED, save_on_close=False)) as buf:
        subset = buf.split(0.3)[0]
        with subset.loader(16, **options) as loader:
            assert np.isin(train(buf, loader), subset.ids()).all()
            buf.checkpoint()
            with pytest.raises(rdb.NotEnoughRows):
                subset.sample(1000, replace=False)
            expected = train(buf, loader)
    with rdb.open(tmp_path) as buf, buf.split(0.3)[0].loader(16, **options) as loader:
        assert_array_equal(train(buf, loader), expected)


def test_save(buf, tmp_path):
    episodes = buf.episodes()[::3]
    buf.annotate(episodes[2], task="x")
    subset = buf.select(episodes)
    assert subset.save(tmp_path / "all", meta={"note": 1}).rows == len(subset)
    with rdb.open(tmp_path / "all") as saved:
        assert_array_equal(saved.get(saved.ids())["obs"], buf.get(subset.ids())["obs"])
        assert_array_equal(saved.priorities(saved.ids()), subset.priorities(subset.ids()))
        for name in ("length", "return", "terminated", "task"):
            assert_array_equal(saved.episode_table()[name], subset.episode_table()[name])
        assert saved.meta == {"note": 1}
    subset.save(tmp_path / "some", rows=10)
    with rdb.open(tmp_path / "some") as saved:
        assert len(saved) == 10
        assert np.isin(saved.get(saved.ids())["reward"], buf.get(subset.ids())["reward"]).all()


def test_pickling_and_closing(buf, tmp_path):
    buf.save(tmp_path)
    with rdb.open(tmp_path, readonly=True) as stored:
        subset = stored.split(0.5)[1]
        copy = pickle.loads(pickle.dumps(subset))
        assert_array_equal(copy.sample(32).ids, subset.sample(32).ids)
        copy.buffer.close()
    assert "closed" in repr(subset)
    with pytest.raises(rdb.StateError):
        subset.sample(1)


@needs_share
def test_its_samples_count_under_a_rate_limit():
    with rdb.Buffer(None) as buf:
        subset = buf.select(buf.extend(x=np.arange(10)))
        buf.share(rate_limit=RateLimit(samples_per_insert=1, min_rows=1, tolerance=8, timeout=0.01))
        with pytest.raises(TimeoutError):
            for _ in range(100):
                subset.sample(4)


def test_threads_share_a_subset_while_rows_go():
    buf = rdb.Buffer(4000, sampler=PRIORITIZED)
    subset, wrong = buf.select(buf.extend(x=np.arange(4000))[::2]), []

    def learn():
        for _ in range(100):
            batch = subset.sample(16, view=rdb.Window(2))
            buf.update_priorities(batch.ids, 2.0)
            wrong.append((batch["x"] % 2 != [0, 1]).sum())

    threads = [threading.Thread(target=learn) for _ in range(2)]
    for thread in threads:
        thread.start()
    for x in range(4000, 6000):
        buf.add(x=x)
    for thread in threads:
        thread.join()
    assert wrong == [0] * 200 and len(subset) == 1000
