"""Pickles that name classes are read as records, and their large arrays stay in the file."""

import collections
import dataclasses
import enum
import os
import pickle
import tracemalloc

import cloudpickle
import numpy as np
import pytest

from replaydb.formats import FormatError
from replaydb.formats._pickles.inert import load_bytes, load_file, plain_data
from replaydb.formats._pickles.stored import StoredArray

Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


class Rows(list):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    x: int


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_instances_become_their_contents(protocol):
    counts = collections.defaultdict(list, a=[1])
    value = Holder(
        pair=Pair(1, 2), rows=Rows([3]), slotted=Slotted(4), counts=counts, kind=Holder, dtype=np.dtype("f4")
    )
    record = load_bytes(pickle.dumps([value, {Colour.RED: 1}, np.random.default_rng()], protocol), "it")[0]
    assert record.kind.endswith(".Holder")
    expected = {
        "pair": (1, 2),
        "rows": [3],
        "slotted": {"x": 4},
        "counts": {"a": [1]},
        "kind": None,
        "dtype": None,
    }
    assert plain_data(record) == expected


def test_nothing_is_run(tmp_path):
    record = load_bytes(pickle.dumps(Call(os.mkdir, str(tmp_path / "made"))), "it")
    assert plain_data(record) == (str(tmp_path / "made"),)
    assert list(tmp_path.iterdir()) == []


def test_functions_and_classes_that_were_pickled_by_value_are_passed_over():
    class Local:
        def method(self):
            return 1

    value = Holder(function=lambda: 1, local=Local(), x=5)
    assert load_bytes(cloudpickle.dumps(value), "it").attributes()["x"] == 5


def test_records_may_refer_to_each_other_but_not_expand_without_end():
    value = Holder(x=1)
    value.me = value
    assert plain_data(load_bytes(pickle.dumps(value), "it"))["me"]["me"]["x"] == 1
    value = Holder(data=bytes(10_000))
    for _ in range(8):
        value = Holder(parts=[value] * 10)
    with pytest.raises(FormatError, match="expands"):
        plain_data(load_bytes(pickle.dumps(value), "it"))


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_large_arrays_stay_in_the_file(tmp_path, protocol):
    big = np.arange(2_000_000, dtype=np.float32).reshape(-1, 4)
    frames = [np.full((80, 80, 3), i, np.uint8) for i in range(200)]
    (path := tmp_path / "big.pkl").write_bytes(pickle.dumps([big, Holder(again=big), frames], protocol))
    tracemalloc.start()
    stored, holder, stored_frames = load_file(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert isinstance(stored, StoredArray) and holder.attributes()["again"] is stored
    np.testing.assert_array_equal(stored[70_000:70_003], big[70_000:70_003])
    np.testing.assert_array_equal(np.array(stored_frames[199]), frames[199])


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_every_other_large_value_reads_as_it_was(tmp_path, protocol):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    big = np.arange(24_000, dtype=np.float32).reshape(20, 30, 40)
    arrays = [
        big.T,
        big.transpose(1, 0, 2),
        big.astype(">f4"),
        big.astype("U5"),
        torch.tensor(big),
        jnp.array(big),
    ]
    (path := tmp_path / "big.pkl").write_bytes(pickle.dumps([arrays, big.tobytes()], protocol))
    read, data = plain_data(load_file(path))
    assert data == big.tobytes()
    for own, array in zip(read, arrays, strict=True):
        np.testing.assert_array_equal(np.asarray(own), np.asarray(array))


def test_a_file_that_is_cut_short_inside_a_large_array_is_refused(tmp_path):
    (path := tmp_path / "cut.pkl").write_bytes(pickle.dumps(np.zeros(100_000))[:400_000])
    with pytest.raises(FormatError, match=r"cut\.pkl is damaged or only partly downloaded"):
        load_file(path)
