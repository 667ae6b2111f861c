"""Who loses a row when the buffer is full, and how a batch is shared out."""

from collections import Counter

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, column, contents, disk_bytes, refused


def fill(buf, **sizes):
    for name, size in sizes.items():
        buf.extend(x=np.arange(size), partition=name)
    return buf


def test_a_busy_task_cannot_push_out_a_rare_one():
    buf = fill(rdb.Buffer(10), rare=3, busy=1000)
    assert buf.partitions == {"rare": 3, "busy": 7}
    assert column(buf, "x", "busy") == list(range(993, 1000))


def test_a_new_task_grows_to_an_equal_share_and_then_loses_its_own_rows():
    buf = fill(rdb.Buffer(10), old=10, new=100)
    assert column(buf, "x", "old") == [5, 6, 7, 8, 9]
    assert column(buf, "x", "new") == [95, 96, 97, 98, 99]


def test_among_other_tied_partitions_the_first_used_loses():
    assert fill(rdb.Buffer(6), z=3, a=3, new=1).partitions == {"z": 2, "a": 3, "new": 1}


def test_one_limit_applies_to_each_partition():
    assert fill(rdb.Buffer(100, partition_capacity=4), a=9, b=2).partitions == {"a": 4, "b": 2}


def test_named_partitions_evict_only_at_their_own_limit():
    buf = fill(rdb.Buffer(10, partition_capacity={"demo": 8}), online=10, demo=9)
    assert buf.partitions == {"online": 2, "demo": 8}
    fill(buf, online=50)
    assert column(buf, "x", "demo") == list(range(1, 9))
    buf.resize(9)
    assert buf.partitions == {"online": 1, "demo": 8}
    with refused(buf, ValueError, "partition"):
        buf.resize(7)


def test_a_row_with_no_room_left_is_refused():
    buf = fill(rdb.Buffer(4, partition_capacity={"demo": 4}), demo=3)
    with refused(buf, rdb.CapacityError, "online"):
        buf.extend(x=[1, 2], partition=["demo", "online"])
    fill(buf, demo=1)
    with refused(buf, rdb.CapacityError, "online"):
        buf.add(x=1, partition="online")


@pytest.mark.parametrize("limits", [{"a": 6, "b": 5}, 0, -1, {"a": 0}, {"a": 1.5}, {1.5: 2}, "3"])
def test_bad_limits_are_refused(limits):
    with pytest.raises((ValueError, TypeError), match="partition"):
        rdb.Buffer(10, partition_capacity=limits)


def test_any_int_or_str_names_a_partition_or_a_stream(tmp_path):
    names = [1, "1", -3, 2**62, "", "../é <b>"]
    with rdb.Buffer(20, tmp_path) as buf:
        buf.extend(x=np.arange(6), partition=names, stream=names)
        buf.add(x=6, partition=np.int16(1), stream=np.int64(1))
        buf.add(x=7, partition=np.str_("1"), stream=np.str_("1"))
    with rdb.open(tmp_path) as buf:
        assert_same(dict(buf.partitions), dict(zip(names, [2, 2, 1, 1, 1, 1], strict=True)))
        assert [(e.partition, e.stream) for e in buf.episodes()] == [(name, name) for name in names]
        assert buf.get(buf.ids()).partitions.tolist() == [1, 1, "1", "1", *names[2:]]
        assert set(buf.sample(9, partition="1")["x"]) <= {1, 7}
        assert_same(buf.ids("missing"), np.zeros(0, np.int64))


def test_partition_zero_is_not_all_partitions():
    buf = fill(rdb.Buffer(100), other=90)
    buf.add(x=-1)
    assert (buf.sample(50, partition=0)["x"] == -1).all()
    assert (len(buf.ids(0)), len(buf.episodes(0))) == (1, 1)


def test_a_thousand_partitions_cost_little(tmp_path):
    with rdb.Buffer(3000, tmp_path, sampler=rdb.Prioritized(), seed=0) as buf:
        for _ in range(5):
            buf.extend(x=np.arange(1000), partition=np.arange(1000))
        batch = buf.sample(2000, mix="equal")
        assert_same(batch["x"], batch.partitions)
        assert set(Counter(batch.partitions).values()) == {2}
        assert buf.stats()["memory_bytes"] < 16 << 20
        expected = contents(buf)
    assert len(list(tmp_path.rglob("*"))) < 20
    assert disk_bytes(tmp_path) < 2 << 20
    with rdb.open(tmp_path) as buf:
        assert_same(contents(buf), expected)


@pytest.mark.parametrize("sampler", [None, rdb.Prioritized()])
def test_a_task_with_one_percent_of_the_rows_fills_a_batch(sampler):
    buf = fill(rdb.Buffer(None, sampler=sampler), common=19_800, rare=200)
    for replace in (True, False):
        assert buf.sample(128, partition="rare", replace=replace).partitions.tolist() == ["rare"] * 128


@pytest.mark.parametrize("sampler", [None, rdb.Prioritized()])
@pytest.mark.parametrize("mix", [{"demo": 0.25, "online": 0.75}, {"online": 3, "demo": 1, "other": 0}])
def test_a_mix_gives_exact_shares_and_weights_do_not_undo_it(mix, sampler):
    batch = fill(rdb.Buffer(None, sampler=sampler), demo=5, other=9, online=300).sample(64, mix=mix)
    assert Counter(batch.partitions) == {"demo": 16, "online": 48}
    np.testing.assert_allclose(
        batch.probabilities, np.where(batch.partitions == "demo", 0.25 / 5, 0.75 / 300)
    )
    np.testing.assert_allclose(batch.weights, 1, rtol=1e-6)


def test_shares_that_are_whole_but_for_rounding_are_exact():
    buf = fill(rdb.Buffer(None, seed=0), a=5, b=5, c=5)
    for _ in range(20):
        batch = buf.sample(100, mix={"a": 0.29, "b": 0.57, "c": 0.14})
        assert Counter(batch.partitions) == {"a": 29, "b": 57, "c": 14}


def test_an_equal_mix_passes_over_an_empty_partition_and_a_named_one_does_not():
    buf = fill(rdb.Buffer(10), gone=3)
    buf.clear()
    fill(buf, a=1, b=4)
    assert Counter(buf.sample(8, mix="equal").partitions) == {"a": 4, "b": 4}
    for name in ("gone", "unknown"):
        with refused(buf, rdb.NotEnoughRows, name):
            buf.sample(8, mix={"a": 0.99, name: 0.01})
        with refused(buf, rdb.NotEnoughRows, name):
            buf.sample(8, partition=name)


@pytest.mark.parametrize(
    "mix", [{"a": -1, "b": 2}, {"a": 0, "b": 0}, {"a": np.nan}, {"a": np.inf}, {}, "fair", [0.5, 0.5]]
)
def test_a_bad_mix_is_refused(mix):
    buf = fill(rdb.Buffer(10), a=2, b=2)
    with refused(buf, (ValueError, TypeError), "mix|share"):
        buf.sample(4, mix=mix)


def test_partition_and_mix_exclude_each_other():
    with pytest.raises(ValueError, match=r"partition.*mix|mix.*partition"):
        fill(rdb.Buffer(10), a=2).sample(4, partition="a", mix="equal")


def test_names_that_are_unordered_or_repeated_are_refused():
    class Named:
        ndim, item = 0, lambda self: 0

    buf = rdb.Buffer(10)
    buf.add(x=1)
    with pytest.raises(TypeError, match="partition"):
        buf.extend(x=[1, 2], partition={5, 3})
    with pytest.raises(ValueError, match="twice"):
        buf.sample(2, mix={0: 1, Named(): 1})
    assert buf.partitions == {0: 1}
