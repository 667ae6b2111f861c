"""Writing, updating and capacity."""

import time

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed._ray import actors
from tests.distributed.sharded.support import copy_of, held, inside, kill, steps


def test_rows_of_every_kind_come_back_as_from_one_buffer(sharded):
    fields = {
        "cloud": rdb.Field(shape=(None, 2)),
        "info": rdb.Field(dtype=object),
        "obs/camera": rdb.Field(compress=True, stack_axis=0),
    }
    rows = {
        "obs": {"camera": np.arange(6 * 2 * 9, dtype=np.uint8).reshape(6, 2, 9), "joint": [1, 2, 3, 4, 5, 6]},
        "cloud": [np.full((n, 2), n, np.float32) for n in (1, 0, 3, 2, 5, 1)],
        "info": [{"a": 1}, None, "x", {}, [1, 2], {"b": {"c": b"d"}}],
    }
    one = {"obs": {"camera": np.ones((2, 9), np.uint8), "joint": 7}, "cloud": [[1, 2]], "info": {"k": 1}}
    batches = []
    for buf in (sharded(100, shards=3, fields=fields), rdb.Buffer(100, fields=fields)):
        ids = buf.extend(rows, stream=[0, 1, 2, "a", "b", 1], partition=["p", 0, 0, "p", 1, 1])
        ids = np.append(ids, buf.add(one, stream=5))
        assert len(set(ids.tolist())) == 7
        batches.append((buf.get(ids[[[6, 0, 3], [5, 5, 2]]]), buf.get(ids[4]), buf.get([]), buf.fields))
    (*ours, our_fields), (*theirs, their_fields) = batches
    assert our_fields == their_fields
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_equal(dict(got), dict(expected))
        np.testing.assert_equal(got.padded()["cloud"], expected.padded()["cloud"])
        np.testing.assert_equal(got.probabilities, expected.probabilities)
        assert np.asarray(got.padded().partitions).tolist() == np.asarray(expected.partitions).tolist()


def test_the_first_row_sets_the_fields_of_every_shard(sharded):
    buf = sharded(100, shards=2)
    with pytest.raises(rdb.SchemaError):
        buf.add(x="text")
    assert buf.extend(x=[]).size == 0
    assert buf.fields == {}
    buf.add(x=np.float32(1), stream=0)
    other = copy_of(buf)
    other.add(x=2)
    with pytest.raises(rdb.SchemaError, match="'y'"):
        other.add(y=1)
    assert buf.stats()["shards"] == [1, 1]
    assert buf.get(buf.ids())["x"].dtype == np.float32


BAD_CALLS = [
    lambda buf: buf.extend(n=[1, 2.5], score=[0.0, 0.0], stream=[0, 1]),
    lambda buf: buf.extend(n=[1, 2], score=[0.0, 0.0], stream=[0, 1], priority=[1, -1]),
    lambda buf: buf.extend(n=[1, 2], score=[0.0, 0.0], stream=[0, 1, 2]),
    lambda buf: buf.add(n=1, score=0.0, stream=1.5),
    lambda buf: buf.extend(n=[1, 2], score=[0.0, 0.0], partition={0, 1}),
    lambda buf: buf.end_episode(gap="yes"),
    lambda buf: buf.sample(1, replace="no"),
    lambda buf: buf.checkpoint(pin="no"),
    lambda buf: buf.close(save="no"),
    lambda buf: buf.add({"n": 1}, n=1, score=0.0),
    lambda buf: buf.add(n=1),
    lambda buf: buf.update(buf.ids(), n=3),
    lambda buf: buf.update(buf.ids(), score=[1.0, 2.0, 3.0]),
    lambda buf: buf.update_priorities(buf.ids(), [5, np.nan]),
    lambda buf: buf.update_priorities(buf.ids(), [1, 2, 3]),
    lambda buf: buf.get([1000]),
    lambda buf: buf.get(buf.ids(), fields=["nothing"]),
    lambda buf: buf.priorities([1000]),
    lambda buf: buf.sample(0),
    lambda buf: buf.sample(3, replace=False),
    lambda buf: buf.sample(1, partition="nothing"),
    lambda buf: buf.sample(1, partition=0, mix="equal"),
    lambda buf: buf.sample(1, mix={0: 0}),
    lambda buf: buf.sample(1, mix="other"),
    lambda buf: buf.sample(1, agent=0),
    lambda buf: buf.sample(1, view="window"),
    lambda buf: buf.sample(1, view=rdb.NStep(2, 0.9)),
    lambda buf: buf.sample(1, view=rdb.Window(2)),
    lambda buf: buf.sample(1, beta=-1),
    lambda buf: buf.checkpoint(),
]


def test_a_bad_call_raises_what_a_buffer_does_and_changes_nothing(sharded):
    options = {"fields": {"score": rdb.Field(mutable=True)}, "sampler": rdb.Prioritized(), "seed": 0}
    buf, untouched, plain = (
        sharded(9, shards=2, **options),
        sharded(9, shards=2, **options),
        rdb.Buffer(9, **options),
    )
    with pytest.raises(rdb.NotEnoughRows):
        buf.sample(1)
    for each in (buf, untouched, plain):
        each.extend(n=[1, 2], score=[0.0, 0.0], stream=[0, 1])
    for call in BAD_CALLS:
        with pytest.raises((ValueError, TypeError, KeyError)) as expected:
            call(plain)
        with pytest.raises(expected.type) as raised:
            call(buf)
        assert raised.type is expected.type
    assert buf.priorities(buf.ids()).tolist() == [1, 1]
    np.testing.assert_equal(dict(buf.sample(50)), dict(untouched.sample(50)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": 0}, "shards"),
        ({"shards": 1, "mirror": "s3://b"}, "mirror"),
        ({"shards": 1, "seed": -1}, "seed"),
    ],
)
def test_bad_options_are_refused(sharded, options, message):
    with pytest.raises(ValueError, match=message):
        sharded(10, **options)


@pytest.mark.parametrize("option", ["verify", "save_on_close", "ray_options"])
def test_an_option_of_the_wrong_type_is_refused(sharded, option):
    with pytest.raises(TypeError, match=option):
        sharded(10, shards=1, **{option: "no"})


def test_ids_cut_to_32_bits_reach_their_own_rows_or_are_refused(sharded):
    buf = sharded(100, shards=2, sampler=rdb.Prioritized(), fields={"x": rdb.Field(mutable=True)})
    buf.extend(x=[0, 1], stream=[0, 1], partition="demo")
    cut = buf.extend(x=[2, 3, 4, 5], stream=[0, 1, 0, 1], partition="online").astype(np.int32)
    calls = (buf.get, buf.priorities, lambda i: buf.update(i, x=9), lambda i: buf.update_priorities(i, 9))
    for call in calls:
        with pytest.raises(ValueError, match="fewer than 64 bits"):
            call(cut)
    assert buf.update(cut[2:], x=[7, 8]) == buf.update_priorities(cut[2:], 6) == 2
    assert (buf.get(cut[2:])["x"].tolist(), buf.priorities(cut[2:]).tolist()) == ([7, 8], [6, 6])
    assert buf.get(buf.ids())["x"].tolist() == [0, 1, 2, 3, 7, 8]

    kill(buf._link.address.shards[0])  # The bits that tell its new rows from the lost ones are cut too.
    with pytest.raises(ValueError, match="fewer than 64 bits"):
        buf.update(cut[2:], x=9)


def test_updates_find_their_shards_and_skip_evicted_rows(sharded):
    buf = sharded(4, shards=3, fields={"score": rdb.Field(mutable=True)}, sampler=rdb.Prioritized())
    ids = buf.extend(score=np.zeros(6), stream=np.arange(6))
    assert buf.update(np.append(ids, -1), score=np.arange(7.0)) == 4
    assert buf.get(ids[2:])["score"].tolist() == [2, 3, 4, 5]
    buf.update_priorities(ids[[0, 2, 3, 2]], [9, 8, 7, 6])
    assert buf.priorities(ids[2:]).tolist() == [6, 7, 1, 1]
    assert buf.update_priorities(ids.reshape(2, 3), 2.0) == 4
    with pytest.raises(KeyError, match=f"id {ids[1]} "):
        buf.get(ids[1:])


def test_the_default_priority_is_the_highest_of_all_shards(sharded):
    buf = sharded(3, shards=3, sampler=rdb.Prioritized())
    buf.add(x=0, stream=0, priority=0.25)
    assert buf.priorities(buf.add(x=1, stream=1)) == 0.25
    top = buf.add(x=2, stream=2, priority=40)
    assert buf.priorities(buf.add(x=3, stream=0)) == 40
    buf.update_priorities(buf.ids(), [1, 2, 3])
    assert buf.priorities([top, buf.add(x=4, stream=1)]).tolist() == [2, 3]


@pytest.mark.parametrize("scale", [1, 400])
def test_the_oldest_rows_go_however_unevenly_the_shards_fill(sharded, scale):
    buf, rng, written = sharded(100 * scale, shards=3), np.random.default_rng(0), 0
    for odds in ([1, 0, 0], [0.9, 0.1, 0], [0, 0, 1], [0.3, 0.3, 0.4], [0, 0.99, 0.01]):
        for count in rng.integers(1, 130 * scale, size=2):
            buf.extend(steps(written, written + count), stream=rng.choice(3, count, p=odds))
            written += count
            assert held(buf) == list(range(written)[-100 * scale :])


def test_a_busy_partition_cannot_push_out_others(sharded):
    buf = sharded(30, shards=2, partition_capacity={"demo": 12})
    for partition, count in (("demo", 15), ("rare", 4), ("busy", 90)):
        buf.extend(steps(0, count), stream=np.arange(count) % 2, partition=partition)
    assert buf.partitions == {"demo": 12, "rare": 4, "busy": 14}
    assert held(buf, "demo") == list(range(3, 15))
    buf.resize(12)
    assert (buf.capacity, buf.partitions) == (12, {"demo": 12})
    with pytest.raises(rdb.CapacityError, match="no room"):
        buf.extend(steps(0, 1), partition="busy")
    buf.clear()
    assert len(buf) == 0


def test_an_overshoot_ends_with_no_further_call(sharded):
    buf = sharded(1000, shards=2)
    buf.extend(steps(0, 1000))
    buf.extend(steps(0, 20), stream=1)
    deadline = time.monotonic() + 60
    while (sizes := [inside(shard, lambda s: len(s._engine)) for shard in buf._link.address.shards]) != [
        980,
        20,
    ]:
        assert time.monotonic() < deadline, sizes
        time.sleep(0.02)


def test_a_write_that_is_delivered_twice_is_stored_once(sharded, monkeypatch):
    buf, deliver = sharded(100, shards=2), actors.outcomes
    monkeypatch.setattr(actors, "outcomes", lambda calls: deliver(calls) and deliver(calls))
    first = buf.extend(steps(0, 4), stream=[0, 0, 1, 1])
    second = buf.extend(steps(4, 12), partition=["c", "b", "c", 0, "a", 0, "c", "a"])
    assert (len(buf), buf.get([*first, *second])["obs"].tolist()) == (12, list(range(12)))


def test_each_handle_has_streams_of_its_own(sharded):
    buf = sharded(None, shards=2, seed=0)
    handles = [buf, copy_of(buf), copy_of(buf), copy_of(buf)]
    for step in range(6):
        for writer, handle in enumerate(handles):
            handle.add(writer=writer, step=step)
        if step == 2:
            handles[1].end_episode()
    assert buf.stats()["shards"] == [12, 12]
    batch = buf.sample(500, view=rdb.Window(3))
    assert (np.diff(batch["writer"]) == 0).all()
    assert (np.diff(batch["step"]) == 1).all()
    starts = set(zip(batch["writer"][:, 0], batch["step"][:, 0], strict=True))
    assert starts == {(writer, step) for writer in range(4) for step in range(4)} - {(1, 1), (1, 2)}


def test_only_the_first_handle_closes_the_buffer(sharded):
    buf = sharded(10, shards=1)
    with copy_of(buf) as other:
        other.add(x=1)
    with pytest.raises(rdb.StateError, match="closed"):
        other.add(x=2)
    other = copy_of(buf)
    assert len(other) == 1
    buf.close()
    for handle in (buf, other):
        with pytest.raises(rdb.StateError):
            len(handle)
