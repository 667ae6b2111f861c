"""What a write accepts can be read back. Anything else is refused then, and nothing changes."""

import collections
import contextlib
import warnings
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import replaydb as rdb
from tests.buffer.support import column, examples, refused

MASKED = np.ma.array([1, 2], mask=[False, True])
Pair = collections.namedtuple("Pair", "a b")


class ByIdentity(tuple):
    __hash__, __eq__ = object.__hash__, object.__eq__


class HashableList(list):
    __hash__ = object.__hash__


def holding_itself(container):
    container.extend([container, container])  # Twice, so that a blind walk never ends.
    return container


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    NO_ARRAYS = {
        "masked": MASKED,
        "masked in a list": [[1, 2], MASKED],
        "masked in a deque": collections.deque([MASKED]),
        "the masked constant": [1, np.ma.masked],
        "masked deep among numbers": [([1.0, 2.0], [3.0, 4.0]), ([5.0, 6.0], (7.0, np.ma.masked))],
        "a list in itself": holding_itself([]),
        "a deque in itself": [torch.ones(2), holding_itself(collections.deque())],
        "sparse": torch.ones(2).to_sparse(),
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "without data": torch.ones(2, device="meta"),
        "int4": np.ones(2, ml_dtypes.int4),
    }
NO_OBJECTS = {
    "a tensor key": {torch.ones(1): 1},
    "a tensor in a key": {(0, torch.ones(())): 1},
    "a list as a key": {HashableList(): 1},
    "keys that collide": {ByIdentity([1]): 1, ByIdentity([1]): 2},
    "a surrogate": {"\ud800": 1},
    "a last NUL": np.bytes_(b"a\0"),
    "strings of no width": np.ndarray(2, "U0"),
    "records": np.zeros(1, "i4,f4"),
}
FIELDS = {
    "fixed": rdb.Field(mutable=True),
    "ragged": rdb.Field(shape=(None,), mutable=True),
    "object": rdb.Field(dtype=object, mutable=True),
}


@pytest.mark.parametrize("kind", FIELDS)
@pytest.mark.parametrize("bad", NO_ARRAYS)
def test_what_is_no_plain_array_is_refused_by_every_write(kind, bad):
    buf, value = rdb.Buffer(9, fields={"reward": FIELDS[kind]}), NO_ARRAYS[bad]
    for _ in ("as the first row", "as a later one"):
        for write in (lambda: buf.add(reward=value), lambda: buf.extend(reward=[value, value])):
            with refused(buf, rdb.SchemaError, "reward"):
                write()
        row = buf.add(reward=[1, 2])
    with refused(buf, rdb.SchemaError, "reward"):
        buf.update(row, reward=value)


@pytest.mark.parametrize("bad", NO_ARRAYS | NO_OBJECTS)
def test_meta_and_objects_that_could_not_be_read_are_refused(bad, tmp_path):
    value = (NO_ARRAYS | NO_OBJECTS)[bad]
    with rdb.Buffer(9, tmp_path, fields={"x": FIELDS["object"]}, save_on_close=False) as buf:
        for write in (buf.checkpoint, lambda x: buf.add(x=x), lambda x: buf.save(tmp_path / "b", meta=x)):
            with refused(buf, rdb.SchemaError, r"meta|'x'"):
                write({"inside": value})


def test_masked_ids_and_a_dict_in_itself_are_refused():
    buf, values = rdb.Buffer(9, fields={"x": FIELDS["fixed"]}), {}
    buf.extend(x=[1, 2, 3])
    values["x"] = values
    with refused(buf, ValueError, "masked"):
        buf.update(MASKED, x=0)
    with refused(buf, rdb.SchemaError, "'x'"):
        buf.update([0], **values)


def test_a_mask_that_hides_nothing_is_no_obstacle():
    buf = rdb.Buffer(9)
    buf.add(x=np.ma.array([1, 2], mask=False))
    assert column(buf, "x") == [[1, 2]]


def test_a_float_that_numpy_lacks_is_stored_as_float32(tmp_path):
    value = np.array([1.5], ml_dtypes.float8_e5m2)
    with rdb.Buffer(9, tmp_path) as buf:
        buf.add(x=value)
        buf.checkpoint(value)
    with rdb.open(tmp_path) as buf:
        assert (buf.meta.tolist(), column(buf, "x"), buf.fields["x"].dtype) == ([1.5], [[1.5]], np.float32)
    with pytest.raises(rdb.SchemaError, match="float8_e5m2"):
        rdb.Field(dtype=value.dtype)


def test_large_integers_in_a_list_are_exact_or_refused():
    buf = rdb.Buffer(9, fields={"x": rdb.Field(dtype=np.uint64)})
    buf.extend(x=[2**63 + 1, 1])
    assert column(buf, "x") == [2**63 + 1, 1]
    with refused(buf, rdb.SchemaError, str(2**53 + 1)):
        buf.extend(x=[2**53 + 1, 1.0])
    for nested in ([[0.5, np.inf], (1.0, 2**53 + 1)], [np.ones(1), np.array([2**53 + 1])]):
        with pytest.raises(rdb.SchemaError, match=str(2**53 + 1)):
            rdb.Buffer(9).extend(x=nested)


def plain(value):
    """What a value says, whatever its containers' and numbers' types."""
    if isinstance(value, Mapping):
        return {"items": [[plain(key), plain(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | collections.deque):
        return [plain(item) for item in value]
    if isinstance(value, str | bytes):
        return [type(value.lower()).__name__, len(value), *value]
    return plain(value.tolist()) if hasattr(value, "tolist") else value  # A masked entry becomes None.


DTYPES = ["?", "u1", ">i4", "f2", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
bits = st.lists(st.integers(0, 1), min_size=2, max_size=2)
# A float may be rounded to its field's dtype. These fit every one.
numbers = st.sampled_from([True, 0, -1, 300, 0.5, -2.0, float("inf")])
large = st.sampled_from([1, -1, 0.5, 2**53 + 1, 2**63 + 1, -(2**70)])
arrays = st.one_of(
    st.builds(np.array, bits, st.sampled_from(DTYPES)),
    st.builds(lambda data, mask: np.ma.array(data, mask=mask), bits, bits),
    st.builds(torch.tensor, bits),
    st.lists(numbers, min_size=2, max_size=2),
    st.lists(large, min_size=2, max_size=2),
)
texts = st.text("a\0\ud800", max_size=2)
keys = st.recursive(
    st.one_of(st.integers(0, 1), texts, texts.map(np.str_), st.builds(torch.tensor, st.integers(0, 1))),
    lambda inner: st.tuples(inner) | st.tuples(inner).map(ByIdentity) | st.tuples(inner).map(HashableList),
    max_leaves=2,
)
objects = st.recursive(
    st.one_of(st.none(), numbers, arrays, keys),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.builds(Pair, inner, inner),
        st.lists(st.tuples(keys, inner), max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=4,
)


@examples(150)
@given(st.data(), st.sampled_from(list(FIELDS)))
def test_any_write_is_read_back_or_refused(data, kind):
    values = objects if kind == "object" else arrays | st.lists(arrays, min_size=2, max_size=2)
    buf, expected = rdb.Buffer(9, fields={"x": FIELDS[kind]}), []
    for write in data.draw(st.lists(st.sampled_from(["add", "extend", "update"]), min_size=1, max_size=4)):
        value = data.draw(values)
        with contextlib.suppress(rdb.SchemaError):
            if write == "update" and expected:
                buf.update([0], x=[value])
                expected[0] = value
            else:
                buf.add(x=value) if write == "add" else buf.extend(x=[value])
                expected.append(value)
        assert plain(buf.get(buf.ids())["x"] if len(buf) else []) == plain(expected)


@pytest.mark.parametrize("bad", ["masked", "the masked constant", "a list in itself", "sparse"])
def test_priorities_that_are_no_plain_array_are_refused(bad):
    buf, value = rdb.Buffer(9, sampler=rdb.Prioritized()), NO_ARRAYS[bad]
    ids = buf.extend(x=[1, 2])
    for write in (lambda: buf.extend(x=[3, 4], priority=value), lambda: buf.update_priorities(ids, value)):
        with refused(buf, ValueError, "priorities"):
            write()


@pytest.mark.parametrize("role", ["stream", "partition"])
def test_masked_names_are_refused(role):
    buf = rdb.Buffer(9)
    with refused(buf, ValueError, f"{role}.*masked"):
        buf.extend(x=[1, 2], **{role: MASKED})
