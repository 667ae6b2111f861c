"""Every sampler draws from the shards as it would from one buffer with all the rows."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed._ray import merging, times, writing
from tests.distributed.sharded.support import assert_drawn_with, before_each, copy_of, held, rounds_of, steps

ROWS = 90


class At(rdb.Sampler):
    """Gives these positions, and notes the positions of the rows that others drew."""

    def __init__(self, positions):
        self.positions, self.asked = positions, []

    def draw(self, rows, size, rng):
        return np.resize(self.positions, size), 0.5

    def chances(self, rows, positions):
        self.asked += zip(positions.tolist(), rows.ids(positions).tolist(), strict=True)
        return (positions + 1) / 1e6


class Older(rdb.Sampler):
    def draw(self, rows, size, rng):
        positions = rng.choice(len(rows), size, p=self.chances(rows, np.arange(len(rows))))
        return positions, self.chances(rows, positions)

    def chances(self, rows, positions):
        return (len(rows) - positions) / (len(rows) * (len(rows) + 1) / 2)


class Failing(rdb.Sampler):
    def draw(self, rows, size, rng):
        return np.full(size, len(rows) + int(rng.random())), 1.0


@pytest.fixture
def in_many_rounds(monkeypatch):
    for name, value in {
        "_WAYS": 1,
        "_FEWEST_WAYS": 1,
        "_FEWEST_PIVOTS": 2,
        "_ROWS_FETCHED_PER_PIVOT": 1,
    }.items():
        monkeypatch.setattr(merging, name, value)


@pytest.fixture
def pair(sharded):
    rng, options = np.random.default_rng(0), {"sampler": rdb.Prioritized(0.7, 0.5, 0), "seed": 1}
    streams = rng.choice(5, ROWS + 10, p=[0.55, 0.2, 0.1, 0.1, 0.05])
    rows = {"row": np.arange(-10, ROWS), "terminated": rng.random(ROWS + 10) < 0.15}
    where = {
        "stream": streams,
        "partition": np.where(streams % 2, "odd", "even"),
        "priority": 1 + rng.permutation(ROWS + 10) / 9,
    }
    buffers = sharded(None, shards=4, **options), rdb.Buffer(None, **options)
    for buf in buffers:
        buf.extend({key: value[:10] for key, value in rows.items()}, **{k: v[:10] for k, v in where.items()})
        buf.clear()
        buf.extend({key: value[10:] for key, value in rows.items()}, **{k: v[10:] for k, v in where.items()})
    return buffers


def first_rows(batch):
    return batch["row"].reshape(len(batch.ids), -1)[:, 0]


SAMPLERS = [
    rdb.Uniform(),
    rdb.Prioritized(1, 1, 0.5),
    rdb.Recent(12),
    rdb.Recent(half_life=15),
    rdb.ByEpisode(),
    rdb.Ranked(),
    Older(),
    rdb.Mixture({rdb.Recent(5): 1, rdb.Ranked(): 1, rdb.ByEpisode(): 1, rdb.Prioritized(): 2, Older(): 3}),
]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
@pytest.mark.parametrize(
    "options",
    [{}, {"view": rdb.Window(3), "mix": {"odd": 1, "even": 3}}, {"view": rdb.Episodes(), "mix": "equal"}],
)
def test_chances_are_those_of_one_buffer(pair, sampler, options):
    batch, expected = (buf.sample(16_000, sampler=sampler, fields="row", **options) for buf in pair)
    chances, weights = np.zeros(ROWS), np.zeros(ROWS)
    chances[first_rows(expected)], weights[first_rows(expected)] = expected.probabilities, expected.weights
    np.testing.assert_allclose(batch.probabilities, chances[first_rows(batch)], rtol=1e-9)
    assert_drawn_with(first_rows(batch), chances)
    if not isinstance(sampler, rdb.Mixture):  # There a row's weight is by the sampler that drew it.
        np.testing.assert_allclose(batch.weights, weights[first_rows(batch)], rtol=1e-5)
    distinct = pair[0].sample(4, sampler=sampler, replace=False, **options)
    assert len(set(distinct.ids.tolist())) == 4


def assert_positions_are_those_of(buf, ids, view=None):
    rng = np.random.default_rng(0)
    for size in (1, 2, 7, 40, len(ids)):
        for positions in (rng.integers(len(ids), size=size), np.arange(size), len(ids) - 1 - np.arange(size)):
            assert buf.sample(size, sampler=At(positions), view=view).ids.tolist() == ids[positions].tolist()
    batch = buf.sample(60, sampler=rdb.Mixture({(at := At([0])): 1, rdb.Uniform(): 9}), view=view)
    assert {row_id for _, row_id in at.asked} == set(batch.ids.tolist())
    assert all(ids[position] == row_id for position, row_id in at.asked)


@pytest.mark.usefixtures("in_many_rounds")
@pytest.mark.parametrize("odds", [[1, 1, 1, 1, 1], [90, 8, 1, 1, 0], [0, 0, 1, 0, 0]])
def test_positions_follow_the_order_of_writing(sharded, odds):
    buf, rng = sharded(700, shards=5, seed=0), np.random.default_rng(1)
    buf.extend(row=np.arange(1000), stream=rng.choice(5, 1000, p=np.divide(odds, sum(odds))))
    ids = buf.ids()
    assert buf.get(ids)["row"].tolist() == list(range(300, 1000))
    assert_positions_are_those_of(buf, ids)
    assert_positions_are_those_of(buf, ids[buf.steps_left(ids) >= 3], rdb.Window(4))


@pytest.mark.usefixtures("in_many_rounds")
@pytest.mark.parametrize("as_released", [False, True])
def test_each_row_has_one_position_though_clocks_disagree(sharded, tmp_path, monkeypatch, as_released):
    def write(buf, turns):
        for turn in turns:
            clock.time_ns = partial(int, 1000 + 3 * turn + rng.integers(40))
            copy_of(buf).extend(steps(3 * turn, 3 * turn + 3), stream=[0, 1, 0])

    rng, clock = np.random.default_rng(0), SimpleNamespace()
    monkeypatch.setattr(writing, "time", clock)
    monkeypatch.setattr(times, "_ROWS_AT_ONCE", 16)
    with monkeypatch.context() as patch, sharded(None, tmp_path, shards=3) as buf:
        if as_released:
            patch.setattr(times.WriteTimes, "stamp", lambda _, given: given)
            patch.setattr(times.WriteTimes, "to_save", lambda _: {})
        write(buf, range(60))
    for turns in (range(60, 70), range(70, 80)):
        with sharded(None, tmp_path, shards=3) as buf:
            write(buf, turns)
            assert np.abs(held(buf) - np.arange(3 * turns.stop)).max() < 45
            assert_positions_are_those_of(buf, buf.ids())


@pytest.mark.usefixtures("in_many_rounds")
def test_equal_priorities_have_one_rank_each(sharded):
    buf, rng = sharded(None, shards=3, sampler=rdb.Ranked(1), seed=0), np.random.default_rng(0)
    priorities = rng.integers(4, size=200).astype(float)
    buf.extend(row=np.arange(200), stream=rng.integers(3, size=200), priority=priorities)
    total, rank_of = np.sum(1 / np.arange(1, 201)), {}
    mixed = rdb.Mixture({rdb.Ranked(1): 1, rdb.Uniform(): 1})
    for size in (2, 4, 10, 30, 6000):
        alone, together = buf.sample(size), buf.sample(size, sampler=mixed)
        for batch, chances in (
            (alone, alone.probabilities),
            (together, 2 * together.probabilities - 1 / 200),
        ):
            for row, rank in zip(batch["row"], np.rint(1 / (chances * total)), strict=True):
                assert rank_of.setdefault(row, rank) == rank
    assert sorted(rank_of.values()) == list(range(1, 201))
    assert priorities[sorted(rank_of, key=rank_of.get)].tolist() == sorted(priorities, reverse=True)


def test_any_sampler_can_be_the_default_of_every_handle(sharded, tmp_path):
    with sharded(None, tmp_path, shards=2, sampler=rdb.Mixture({rdb.Recent(2): 1, rdb.Ranked(50): 1})) as buf:
        buf.extend(steps(0, 9), stream=np.arange(9) % 2, priority=9 - np.arange(9))
        assert set(copy_of(buf).sample(200)["obs"]) == {0, 7, 8}
        assert copy_of(buf).sampler == buf.sampler
    assert sharded(None, tmp_path, shards=2).sampler == rdb.Mixture({rdb.Recent(2): 1, rdb.Ranked(50): 1})
    plain = sharded(None, shards=2, sampler=rdb.Recent(2))
    plain.extend(steps(0, 9))
    with pytest.raises(ValueError, match="needs priorities"):
        plain.sample(1, sampler=rdb.Ranked())


def test_a_failing_sample_uses_no_random_numbers(sharded):
    buf, twin = (sharded(None, shards=2, sampler=rdb.Prioritized(), seed=0) for _ in range(2))
    for each in (buf, twin):
        each.extend(steps(0, 50), stream=np.arange(50) // 25, priority=np.arange(50.0) * 1e4)

    class Broken(rdb.View):
        def build(self, source, ids, rng):
            return {"x": rng.random(len(ids) + 1)}

    for options, message in (
        ({"sampler": Failing()}, "position 50"),
        ({"view": [rdb.Window(2), Broken()]}, "length of 9"),
        ({"view": Broken(), "sampler": rdb.Queue()}, "length of 9"),
        ({"sampler": rdb.Prioritized(100)}, "too large"),
        ({"sampler": rdb.Recent(3), "replace": False}, "different rows"),
    ):
        with pytest.raises(ValueError, match=message):
            buf.sample(8, **options)
    assert buf.count(queued=True) == 50
    for each in (buf, twin):  # Nor was a window the last draw, which would lower the default priority.
        each.update_priorities(each.ids()[[0, 25]], 1.0)
        assert each.priorities(each.add(obs=0, reward=0, next_obs=0, terminated=True)) == 49e4
    assert buf.sample(20).ids.tolist() == twin.sample(20).ids.tolist()


@pytest.mark.usefixtures("in_many_rounds")
@pytest.mark.parametrize("step", ["entries", "count_before", "locate", "read"])
def test_samplers_succeed_while_another_handle_writes_and_trims(sharded, monkeypatch, step):
    buf = sharded(600, shards=3, sampler=rdb.Prioritized(), seed=0)
    buf.extend(row=np.arange(600), stream=np.arange(600) % 3)
    other, rng, written = copy_of(buf), np.random.default_rng(0), [600]

    def write():
        rows = written[0] + np.arange(4)
        other.extend(row=rows, stream=rng.integers(3, size=4), priority=rng.random(4))
        written[0] += 4
        assert len(other) == 600

    before_each(monkeypatch, step, write)
    for sampler, _ in itertools.product(
        (rdb.Ranked(), rdb.Mixture({rdb.Recent(50): 1, Older(): 1})), range(4)
    ):
        batch = buf.sample(6, sampler=sampler, view=rdb.Window(2))
        assert (batch.probabilities > 0).all()
        assert (np.diff(batch["row"]) > 0).all()
    counted = written[0]
    newest = buf.sample(6, sampler=At([599, 598, 590, 400, 300, 200]))
    assert (counted - newest["row"]).tolist() == [1, 2, 10, 200, 300, 400]


def test_a_sampler_that_is_always_overtaken_gets_the_rows_that_are_left(sharded):
    buf = sharded(20, shards=2)
    buf.extend(steps(0, 20), stream=np.arange(20) % 2)

    class Slow(rdb.Sampler):
        def draw(self, rows, size, rng):
            copy_of(buf).extend(steps(20, 25))
            return np.arange(size), 1.0

    assert buf.sample(3, sampler=Slow())["obs"].tolist() == [5, 6, 7]


def test_a_mixture_copes_with_a_partition_that_begins_meanwhile(sharded, monkeypatch):
    buf = sharded(None, shards=1, seed=0)
    for partition in "ab":
        buf.extend(steps(0, 2), partition=partition)
    writers = [copy_of(buf)]
    before_each(monkeypatch, "draw", lambda: writers and writers.pop().extend(steps(0, 96), partition="c"))
    batch = buf.sample(20, sampler=rdb.Mixture({rdb.Recent(100): 1, rdb.Uniform(): 1}))
    np.testing.assert_allclose(batch.probabilities, 1 / 100)


def test_calls_and_bytes_hardly_grow_with_the_rows(sharded):
    def cost(rows):
        with sharded(None, shards=4, sampler=rdb.Prioritized(), seed=0) as buf:
            rng = np.random.default_rng(0)
            buf.extend(x=np.zeros(rows, bool), stream=rng.integers(4, size=rows), priority=rng.random(rows))
            return [rounds_of(lambda: buf.sample(32, sampler=sampler)) for sampler in samplers]  # noqa: B023

    samplers = [None, rdb.Uniform(), rdb.Queue(), rdb.Ranked(), rdb.Recent(half_life=1e9)]
    small, large = cost(30_000), cost(900_000)
    assert [name for name, _ in large[0]] == ["report_and_measure", "draw"]
    assert [name for name, _ in large[1]] == ["measure", "draw"]
    for few, many in zip(small, large, strict=True):
        assert len(many) <= len(few) + 2
        assert sum(size for _, size in many) < 5 * sum(size for _, size in few)
