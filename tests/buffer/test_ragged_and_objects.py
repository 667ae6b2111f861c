"""Fields whose size varies by row."""

import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import replaydb as rdb
from tests.buffer.support import assert_same, examples, refused

CLOUDS = [np.arange(3 * n, dtype=np.float32).reshape(n, 3) + n for n in (3, 0, 7)]

arrays = hnp.arrays(st.sampled_from(["?", "u1", "i8", "f2", "c8"]), hnp.array_shapes(min_dims=0, min_side=0))
objects = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | arrays,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=6,
)


def clouds(capacity=10, path=None, **declared):
    buf = rdb.Buffer(capacity, path, fields={"points": rdb.Field(shape=(None, 3), **declared)}, seed=0)
    buf.extend(points=CLOUDS, label=[0, 1, 2])
    return buf


@pytest.mark.parametrize("declared", [{}, {"compress": True}, {"mutable": True}])
def test_point_sets_keep_their_lengths_after_eviction_and_reopening(declared, tmp_path, any_chunks):
    with clouds(3, tmp_path, **declared) as buf:
        for label in list(range(3)) * 20:
            buf.add(points=CLOUDS[label], label=label)
    with rdb.open(tmp_path) as buf:
        assert_same(buf.get(buf.ids())["points"], CLOUDS)


def test_padded_gives_zeros_and_lengths():
    padded = clouds().get([0, 1, 2]).padded()
    assert_same(
        padded["points"], np.stack([np.pad(cloud, [(0, 7 - len(cloud)), (0, 0)]) for cloud in CLOUDS])
    )
    assert_same(padded.lengths, {"points": np.array([3, 0, 7])})
    assert padded["label"].tolist() == padded.ids.tolist() == [0, 1, 2]
    assert clouds().get([1, 1]).padded()["points"].shape == (2, 0, 3)


def test_padded_windows_have_a_time_axis():
    batch = clouds().sample(3, replace=False, view=rdb.Window(2, pad=True))
    order, padded = np.argsort(batch.ids), batch.padded()
    assert padded["points"].shape == (3, 2, 7, 3)
    assert padded.lengths["points"][order].tolist() == [[3, 0], [0, 7], [7, 0]]
    assert_same(padded["points"][order[1], 1], CLOUDS[2])
    assert_same(padded.mask, batch.mask)


def test_any_axes_may_vary():
    values = [np.ones((2, 3, 1)), np.ones((2, 0, 4)), np.arange(12.0).reshape(2, 2, 3)]
    buf = rdb.Buffer(5, fields={"obs/grid": rdb.Field(shape=(2, None, None))})
    buf.extend(obs={"grid": values})
    batch = buf.get(buf.ids())
    assert_same(batch["obs"]["grid"], values)
    assert_same(batch.padded()["obs"]["grid"][2], np.pad(values[2], [(0, 0), (0, 1), (0, 1)]))


@pytest.mark.parametrize("points", [np.zeros((2, 4)), np.zeros(3), np.zeros((1, 2, 3)), "text"])
def test_the_fixed_axes_are_still_checked(points):
    buf = clouds(3)
    with refused(buf, rdb.SchemaError, "points"):
        buf.add(points=points, label=0)
    with refused(buf, rdb.SchemaError, "points"):
        buf.extend(points=[CLOUDS[0], points], label=[0, 1])


def test_the_caller_owns_ragged_values():
    buf = clouds()
    first, second = buf.get([0, 0])["points"]
    first[:] = -1
    assert_same([second, *buf.get([0])["points"]], [CLOUDS[0]] * 2)


@examples(40)
@given(values=st.lists(objects, min_size=1, max_size=4))
def test_any_plain_object_reads_back_with_its_types(values):
    with tempfile.TemporaryDirectory() as path:
        with rdb.Buffer(None, path, fields={"info": rdb.Field(dtype=object)}) as buf:
            buf.add(info=values[0])
            buf.extend(info=values)
            buf.checkpoint({"values": values})
        with rdb.open(path) as buf:
            assert_same(buf.get(buf.ids())["info"], [values[0], *values])
            assert_same(buf.meta, {"values": values})


def test_objects_are_copied_in_and_out():
    buf, info = rdb.Buffer(5, fields={"info": rdb.Field(dtype=object)}), {"seen": [np.zeros(2)]}
    buf.add(info=info)
    info["seen"][0][:] = 1
    buf.get([0])["info"][0]["seen"][0][:] = 2
    assert_same(buf.get([0])["info"], [{"seen": [np.zeros(2)]}])


@pytest.mark.parametrize("value", [object(), len, [{"deep": range(3)}], np.array([object()])])
def test_an_object_that_would_need_pickle_is_refused(value):
    buf = rdb.Buffer(1, fields={"info": rdb.Field(dtype=object)})
    buf.add(info=None)
    with refused(buf, rdb.SchemaError, "info"):
        buf.extend(info=["fine", value])


def test_an_object_that_contains_itself_is_refused():
    buf, loop = rdb.Buffer(1, fields={"info": rdb.Field(dtype=object)}), []
    loop.append(loop)
    with refused(buf, rdb.SchemaError, "info"):
        buf.add(info=loop)
