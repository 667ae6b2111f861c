"""Every view and every call by id gives what one buffer with the same rows does."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from tests.distributed.sharded.support import before_each, copy_of, steps

LENGTHS = [2, 9, 5, 1, 4, 7]  # So each of three shards has another longest episode.
FIELDS = {"cloud": rdb.Field(shape=(2, None)), "note": rdb.Field(dtype=object)}


def reward(achieved, desired, *info):
    return achieved - desired + sum(np.array([len(note) for note in notes]) for notes in info)


def hindsight(**options):
    return rdb.Hindsight(reward, strategy="final", ratio=1, **options)


class Later(rdb.View):
    def build(self, source, ids, rng):
        later = source.steps(ids, [2])[:, 0]
        goal = source.get(np.where(later < 0, ids, later), fields="row")["row"]
        return {**source.get(ids), "goal": goal, "left": source.steps_left(ids)}


VIEWS = [
    None,
    rdb.NStep(3, 0.5),
    rdb.Window(3, pad="edge", before=2),
    rdb.Window(2, stride=2),
    rdb.Offsets({"obs": [-1, 0], "cloud": [0, 3], "note": [1]}, pad="zero"),
    rdb.Offsets({"row": [-1, 2]}, pad=None),
    rdb.Episodes(),
    [rdb.Episodes(6), rdb.NStep(2, 0.9)],
    hindsight(info="note"),
    [hindsight(terminated_fn=np.equal), rdb.NStep(8, 0.9)],
    [hindsight(), rdb.Episodes()],
    [hindsight(), rdb.Window(8, pad=True, before=1)],
    [hindsight(), rdb.Offsets({"note": [-1, 7]})],
    Later(),
    [rdb.Episodes(), Later()],
]


@pytest.fixture
def pair(sharded):
    """Field `row` is the id in the plain buffer."""
    buffers = sharded(None, shards=3, fields=FIELDS, seed=0), rdb.Buffer(None, fields=FIELDS, seed=0)
    for buf in buffers:
        for stream, (length, end) in enumerate(zip(LENGTHS, np.cumsum(LENGTHS), strict=True)):
            row = np.arange(end - length, end)
            buf.extend(
                row=row,
                obs={"achieved_goal": row * 1.0, "desired_goal": -np.ones(length)},
                next_obs={"achieved_goal": row + 1.0, "desired_goal": -np.ones(length)},
                reward=row / 4,
                terminated=row == end - 1,
                cloud=[np.full((2, k % 3), k, np.float32) for k in row],
                note=["x" * k for k in row],
                stream=stream,
            )
    return buffers


def as_plain(buf, ids):
    rows = {-1: -1} | {row_id: row for row, row_id in enumerate(buf.ids().tolist())}
    return np.vectorize(rows.__getitem__, otypes=[np.int64])(ids)


def assert_same(buf, got, expected):
    np.testing.assert_equal(dict(got), dict(expected))
    np.testing.assert_equal(dict(got.padded()), dict(expected.padded()))
    for name in ("discount", "steps", "mask", "masks", "first", "partitions"):
        np.testing.assert_equal(getattr(got, name), getattr(expected, name))
    assert (got.step_ids is None) == (expected.step_ids is None)
    if got.step_ids is not None:
        np.testing.assert_array_equal(as_plain(buf, got.step_ids), expected.step_ids, strict=True)


@pytest.mark.parametrize("view", VIEWS, ids=range(len(VIEWS)))
def test_a_view_is_that_of_one_buffer(pair, view):
    buf, plain = pair
    starts = sorted(row for batch in plain.epoch(5, view=view) for row in batch.ids.tolist())
    epoch = list(buf.epoch(5, view=view))
    assert sorted(as_plain(buf, np.concatenate([batch.ids for batch in epoch]))) == starts
    assert buf.count(view) == len(starts)
    for batch in (
        *epoch,
        buf.sample(40, view=view),
        buf.sample(len(starts), view=view, replace=False),
        buf.sample(40, view=view, sampler=rdb.Recent(5)),
        buf.get(buf.ids()[starts[:6]].reshape(2, 3), view=view),
        buf.get([], view=view),
    ):
        assert_same(buf, batch, plain.get(as_plain(buf, batch.ids), view=view))


def test_one_agents_ragged_steps_are_padded_in_its_own_shape(pair):
    buf, plain = pair
    options = {"view": rdb.Episodes(), "agent": 1, "fields": ["cloud", "note"]}
    batch = buf.sample(6, replace=False, **options)
    assert_same(buf, batch, plain.get(as_plain(buf, batch.ids), **options))


def test_steps_are_found_by_public_id(pair):
    buf, plain = pair
    ids = np.append(buf.ids(), [-1, -1]).reshape(5, 6)
    rows = as_plain(buf, ids)
    for offsets in ([3, -1, 0], np.random.default_rng(0).integers(-3, 4, (5, 6, 2))):
        np.testing.assert_array_equal(as_plain(buf, buf.steps(ids, offsets)), plain.steps(rows, offsets))
    np.testing.assert_array_equal(buf.step_numbers(ids), plain.step_numbers(rows), strict=True)
    np.testing.assert_array_equal(buf.steps_left(ids), plain.steps_left(rows), strict=True)
    assert buf.steps([], [0, 1]).shape == (0, 2)


def test_errors_name_public_ids(pair):
    buf, _ = pair
    last = buf.ids()[10]
    with pytest.raises(ValueError, match=f"row {last} lacks steps"):
        buf.get([last], view=rdb.Window(2))
    for call in (
        buf.get,
        buf.step_numbers,
        lambda ids: buf.steps(ids, [0]),
        lambda ids: buf.get(ids, view=Later()),
    ):
        with pytest.raises(KeyError, match="id 3001 "):
            call([last, 3001])
    with pytest.raises(KeyError, match="id -1"):
        buf.get([last, -1])


def test_the_time_field_cannot_be_asked_for(pair):
    name = "replaydb:time"
    for options in ({"fields": name}, {"view": rdb.Offsets({name: [0]})}, {"view": hindsight(info=name)}):
        with pytest.raises(rdb.SchemaError, match="unknown field") as raised:
            pair[0].sample(1, **options)
        assert str(raised.value).count(name) == 1


def test_a_buffer_without_rows_has_nothing_to_count(sharded):
    buf = sharded(10, shards=2)
    assert (buf.count(), buf.count(rdb.Window(2)), list(buf.epoch(3))) == (0, 0, [])
    assert buf.steps([-1], [0]).tolist() == [[-1]]
    buf.extend(steps(0, 3))
    assert (buf.count(partition="other"), list(buf.epoch(3, partition="other"))) == (0, [])


def test_an_epoch_leaves_out_what_another_handle_evicts(sharded):
    buf = sharded(20, shards=2, seed=0)
    buf.extend(steps(0, 20), stream=np.arange(20) % 2)
    epoch = buf.epoch(4)
    first = next(epoch)["obs"].tolist()
    copy_of(buf).extend(steps(20, 30))
    assert sorted(step for batch in epoch for step in batch["obs"]) == sorted(set(range(10, 20)) - set(first))


def test_a_view_succeeds_though_rows_are_evicted_whenever_it_runs(sharded):
    buf = sharded(200, shards=3, seed=0)
    buf.extend(steps(0, 200), stream=np.arange(200) % 3)
    other, builds = copy_of(buf), []

    class Overtaken(rdb.View):
        def build(self, source, ids, rng):
            builds.append(other.extend(steps(0, 9), stream=np.arange(9) % 3))
            return {**source.get(ids), "other": source.get(source.random_ids(len(ids)))["obs"]}

    for _ in range(20):
        batch = buf.sample(16, view=Overtaken())
        assert (batch["obs"] == buf.get(batch.ids)["obs"]).all()
    assert len(builds) > 20

    class Mistaken(Overtaken):
        def build(self, source, ids, rng):
            return super().build(source, ids, rng)["nothing"]

    with pytest.raises(KeyError, match="nothing"):
        buf.sample(1, view=Mistaken())


def test_a_batch_pickled_by_release_1_0_0_loads():
    batch = pickle.loads(Path(__file__).with_name("batch-1.0.0.pickle").read_bytes())
    assert type(batch) is rdb.Batch
    assert (batch["x"].tolist(), batch.padded().partitions.tolist()) == ([0, 1, 2], ["a", "b", 7])


def test_a_row_that_had_gone_already_is_not_waited_for_while_others_go(sharded, monkeypatch):
    class Plain(rdb.View):
        def build(self, source, ids, rng):
            return source.get(ids)

    buf = sharded(100, shards=2, seed=0)
    ids = buf.extend(x=np.arange(2), partition="old")
    buf.extend(x=np.arange(2))
    batches = buf.epoch(2, view=Plain(), partition="old")
    writer = copy_of(buf)

    def evict():
        if len(writer) == 4:
            writer.resize(100, partition_capacity=1)
        writer.add(x=9)
        len(writer)

    before_each(monkeypatch, "read", evict)
    assert next(batches)["x"].tolist() == [1]
    with pytest.raises(KeyError, match=f"id {ids[0]} is not in the buffer"):
        buf.get(ids, view=Plain())
