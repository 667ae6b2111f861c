"""The restricted unpickler reads plain data, and no pickle can make it run code, crash or allocate much."""

import copy
import io
import pickle
import random
import ssl
import struct
import subprocess
import sys
import tracemalloc
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch

from replaydb._values import from_tensor
from replaydb.formats._pickles import unpickle
from replaydb.formats._pickles.unpickle import DamagedFileError, RefusedPickleError
from tests.formats.data_objects import OBJECTS, Called, Destroyed, Entries, Lenient, Point, Rebuilt, Stage
from tests.formats.legacy_writers import MakesFolder

RECONSTRUCT, ARRAY_ARGUMENTS, _ = np.zeros(1).__reduce__()
SCALAR = np.float32(0).__reduce__()[0]
FROMBUFFER = np.zeros(1).__reduce_ex__(5)[0]
REBUILD_TENSOR, (STORAGE, *_) = torch.ones(4).__reduce_ex__(4)

PLAIN = {
    "atoms": [None, True, 2**70, 1.5, 1j, "é", b"", b"\xff\x00", bytearray(b"ab")],
    "containers": [(), (1, (2,)), {1, 2}, frozenset({3}), OrderedDict(a=1), {(1, 2): 3}],
    "scalars": [np.float16(1.5), np.uint64(2**63), np.True_, np.complex64(1j), np.str_("ab"), np.str_("")],
    "times": [np.datetime64("2020-01-02"), np.array([3], "m8[10ms]"), np.timedelta64("NaT")],
    "arrays": [
        np.arange(6, dtype=np.int16).reshape(2, 3),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
        np.arange(10)[::3],
        np.zeros((0, 3), np.float32),
        np.array(7),
        np.array(["a", "bc"]),
        np.array([{"a": 1}, np.ones(2), None], object),
    ],
}


def loads(data, instances=False):
    return unpickle.load(io.BytesIO(data), len(data), "the file", instances=instances)


class Forged:
    """Pickles as any call, with any state."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def forged_array(shape, dtype, data):
    return Forged(RECONSTRUCT, ARRAY_ARGUMENTS, (1, shape, dtype, False, data))


def doubled(levels, container):
    value = container([0])
    for _ in range(levels):
        value = container([value, value])
    return value


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_reads_back(protocol):
    loaded = loads(pickle.dumps(deque([PLAIN], maxlen=3), protocol))
    assert (repr(loaded[0]), loaded.maxlen) == (repr(PLAIN), 3)


@pytest.mark.parametrize("protocol", [4, 5])
def test_big_endian_arrays_keep_their_values(protocol):
    assert loads(pickle.dumps(np.array([1, 258], ">i4"), protocol)).tolist() == [1, 258]


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"cbuiltins\neval\n(S'1'\ntR.", "builtins.eval"),
        (b"(S'x'\nios\ngetenv\n.", "os.getenv"),
        (pickle.dumps(np.load), "numpy.load"),
        (b"\x80\x04\x8c\x05numpy\x8c\x0endarray.tofile\x93.", "numpy.ndarray.tofile"),
        (b"cthis\ns\n.", "this.s"),
    ],
)
def test_other_globals_are_refused_by_name(data, name, capsys):
    with pytest.raises(RefusedPickleError, match=name):
        loads(data)
    assert capsys.readouterr().out == ""


HOSTILE = {
    "objects from bytes": forged_array((1,), np.dtype(object), b"A" * 8),
    "an object scalar": Forged(SCALAR, (np.dtype(object), b"A" * 8)),
    "objects from a buffer": Forged(FROMBUFFER, (b"A" * 8, np.dtype(object), (1,), "C")),
    "a direct call of ndarray": Forged(np.ndarray, ((1,), np.dtype(object), b"A" * 8)),
    "too few objects": forged_array((1000,), np.dtype(object), [1]),
    "a giant shape": forged_array((10**6, 10**6), np.dtype("f8"), b""),
    "a giant empty shape": forged_array((10**15, 0), np.dtype("f8"), b""),
    "a negative shape": forged_array((-1, -1), np.dtype("u1"), b"A"),
    "giant text": Forged(SCALAR, (Forged(np.dtype, ("U500000000", False, True)), b"")),
    "items of no size": forged_array((10**12,), Forged(np.dtype, ("S0", False, True)), b""),
    "a structured dtype": np.zeros(1, [("a", object)]),
    "fields on a plain dtype": forged_array(
        (1,),
        Forged(np.dtype, ("f8", False, True), (3, "<", None, ("a",), {"a": (0, 99)}, 8, 1, 63)),
        b"A" * 8,
    ),
    "a time unit of no length": pickle.dumps(np.array([1], "m8[7s]"), 4).replace(b"K\x07", b"K\x00"),
    "doubling lists as an enum's value": Forged(Stage, (doubled(22, list),)),
    "a range as a tensor's shape": Forged(REBUILD_TENSOR, (STORAGE, 0, range(10**6), (1,), False, None)),
    "a deep key as a factory": b"ccollections\ndefaultdict\nctypes\nSimpleNamespace\n)R}Vmeaning\n)"
    + b"2\x86" * 60
    + b"sb\x85R.",
    "a giant bytearray": Forged(bytearray, (10**11,)),
    "giant bytes": Forged(bytes, (10**11,)),
    "doubling lists": doubled(50, list),
    "a class as a value": [np.ndarray],
    "a giant bytes length": b"\x80\x04\x8e" + struct.pack("<Q", 10**11) + b"a.",
    "a giant bytearray length": b"\x80\x05\x96" + struct.pack("<Q", 10**11) + b"a.",
    "a giant frame": b"\x80\x04\x95" + struct.pack("<Q", 10**11) + b"N.",
    "a list inside itself": b"]q\x00h\x00a.",
    "deep lists": b"]" * 5000 + b"a" * 4999 + b".",
    "a deep key": b"})" + b"\x85" * 5000 + b"Ns.",
    "a doubling key": b"})" + b"2\x86" * 60 + b"Ns.",
    "another codec": b"c_codecs\nencode\n(Vabc\nVhex\ntR.",
    "one text encoded often": b"c_codecs\nencode\nq\x00(V"
    + b"a" * 9999
    + b"\nVlatin1\ntq\x01"
    + b"h\x00h\x01R" * 9999,
    "state on a global": b"cnumpy\ndtype\n}Vx\nNsb.",
    "a persistent id": b"NQ.",
    "an extension code": b"\x82\x01.",
}


@pytest.mark.parametrize("objects", [False, True])
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_pickles_fail_in_little_memory(name, objects, tmp_path):
    data = HOSTILE[name] if isinstance(HOSTILE[name], bytes) else pickle.dumps(HOSTILE[name], 4)
    (tmp_path / "pickle").write_bytes(data)
    tracemalloc.start()
    try:
        with (tmp_path / "pickle").open("rb") as file, pytest.raises((RefusedPickleError, DamagedFileError)):
            unpickle.load(file, len(data), name, instances=objects)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_arguments_that_only_claim_a_size_allocate_nothing():
    assert loads(b"Nr\xff\xff\xff\x7f.") is None
    assert loads(pickle.dumps(Forged(RECONSTRUCT, (np.ndarray, (10**12,), b"b")))).size == 0


def test_flags_in_a_dtypes_state_are_ignored():
    lying = Forged(np.dtype, ("u8", False, True), (3, "<", None, None, None, -1, -1, 63))
    array = loads(pickle.dumps(forged_array((1,), lying, b"A" * 8)))
    assert (array.dtype.hasobject, array.tolist()) == (False, [0x4141414141414141])


def test_deeply_nested_deques_and_object_arrays_do_not_overflow_the_stack():
    depth = 100_000
    with pytest.raises(RefusedPickleError, match="levels deep"):
        loads(b"ccollections\ndeque\nq\x00" + b"h\x00)R" * depth + b"a" * (depth - 1) + b".")
    outer = np.empty(1, object)
    outer[0] = np.empty(1, object)
    with pytest.raises(RefusedPickleError, match="nests object arrays"):
        loads(pickle.dumps(outer))


def test_every_truncation_is_damage():
    data = pickle.dumps(deque([(np.arange(3.0), np.float32(1), {"a": "b"})], 5), 2)
    for length in range(len(data)):
        with pytest.raises(DamagedFileError):
            loads(data[:length])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("protocol", "objects"), [(2, False), (4, False), (5, False), (4, True)])
def test_random_damage_gives_data_or_one_of_the_two_errors(protocol, objects):
    rng = random.Random(protocol)
    intact = pickle.dumps([PLAIN, OBJECTS if objects else None], protocol)
    outcomes = set()
    for _ in range(700):
        data = bytearray(intact)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            loads(bytes(data), objects)
            outcomes.add("data")
        except (RefusedPickleError, DamagedFileError) as error:
            outcomes.add(type(error))
    assert outcomes == {"data", RefusedPickleError, DamagedFileError}


@pytest.mark.parametrize("protocol", range(2, 6))
def test_many_arrays_and_scalars_read_back_with_their_sharing(protocol):
    rng = np.random.default_rng(protocol)
    shapes = [(), (1,), (3,), (300,), (0, 2), (2, 3), (2, 1, 2), (1, 2, 1, 2), (70_000,)]
    arrays = [(rng.random(s) * 9).astype(t) for _ in range(2) for t in "?BhlfdD" for s in shapes]
    values = [(np.asarray(array), array.T, array.sum()) for array in arrays]
    loaded = loads(pickle.dumps([values, values[::-1]], protocol))
    for pair, originals in zip(loaded[0], values, strict=True):
        for value, original in zip(pair, originals, strict=True):
            assert type(value) is type(original)
            np.testing.assert_array_equal(value, original, strict=True)
    assert all(a is b for a, b in zip(loaded[0], loaded[1][::-1], strict=True))


def test_an_arrays_bytes_may_be_used_again():
    data = b"abcdefgh"
    arrays = [np.ones(8, "u1"), forged_array((8,), np.dtype("u1"), data)]
    arrays[1].reduced = (RECONSTRUCT, np.zeros(1).__reduce__()[1], arrays[1].reduced[2])
    _, array, again = loads(pickle.dumps([*arrays, data], 4))
    assert array.tobytes() == again == data


def test_the_file_is_left_at_the_end_of_each_pickle():
    values = [1, "a" * 100_000, [2.5], b"b" * 200_000, None]
    file = io.BytesIO(b"".join(pickle.dumps(value, 2) for value in values))
    assert [unpickle.load(file, len(file.getvalue()), "the file") for _ in values] == values


TENSORS = [
    *(
        torch.arange(6).to(dtype)
        for dtype in (torch.bool, torch.int8, torch.uint16, torch.half, torch.double)
    ),
    torch.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1)[1:, :, ::2],
    torch.tensor(3),
    torch.zeros(0, 2),
    torch.ones(1).expand(3),
    torch.tensor([1.5, -2]).bfloat16(),
    torch.tensor([1 + 2j]).conj(),
    torch.tensor([1 + 2j]).conj().imag,
    torch.ones(2, requires_grad=True),
    torch.nn.Parameter(torch.ones(2)),
]


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_read_as_arrays_or_as_tensors(protocol):
    data = pickle.dumps(TENSORS, protocol)
    for tensor, array in zip(TENSORS, loads(data), strict=True):
        np.testing.assert_array_equal(array, from_tensor(tensor), strict=True)
    assert repr(loads(data, instances=True)) == repr(TENSORS)


def test_tensors_read_without_their_libraries(tmp_path):
    import jax.numpy as jnp

    data = pickle.dumps([torch.arange(3), jnp.arange(2)])
    assert repr(loads(data, instances=True)) == repr([torch.arange(3), jnp.arange(2)])
    code = f"""
import io, sys
sys.modules["torch"] = sys.modules["jax"] = None
from replaydb.formats._pickles.unpickle import load
print([array.tolist() for array in load(io.BytesIO({data!r}), {len(data)}, "it", instances=True)])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[[0, 1, 2], [0, 1]]"


@pytest.mark.parametrize("objects", [False, True])
@pytest.mark.parametrize(
    "layout", [(1, (4,), (1,)), (0, (3,), (2,)), (0, (2,), (-1,)), (0, (10**6, 10**6), (0, 0)), (0, (2,), ())]
)
def test_a_tensor_cannot_reach_past_its_storage_or_expand(layout, objects):
    with pytest.raises((RefusedPickleError, DamagedFileError)):
        loads(pickle.dumps(Forged(REBUILD_TENSOR, (STORAGE, *layout, False, None))), objects)


def test_a_tensors_storage_cannot_name_other_globals(tmp_path):
    load_from_bytes = torch.ones(1).untyped_storage().__reduce__()[0]
    with pytest.raises(RefusedPickleError, match="mkdir"):
        loads(pickle.dumps(Forged(load_from_bytes, (pickle.dumps(MakesFolder(tmp_path / "ran")),))), True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_objects_that_are_only_data_read_back_when_asked_for(protocol):
    loaded = loads(pickle.dumps(OBJECTS, protocol), instances=True)
    assert repr(copy.deepcopy(loaded)) == repr(OBJECTS)
    with pytest.raises(RefusedPickleError, match="Point"):
        loads(pickle.dumps(Point(1, 2), protocol))


@pytest.mark.parametrize(
    "value",
    [Rebuilt(1), Destroyed(), Forged(Point, (1, 2)), defaultdict(Point), [Point], Forged(np.matrix, ("1",))],
)
def test_objects_with_code_of_their_own_are_refused(value):
    with pytest.raises(RefusedPickleError):
        loads(pickle.dumps(value), instances=True)


def test_no_method_that_a_file_chooses_is_called():
    entries = Entries()
    entries.__deepcopy__ = Called()
    for value in (entries, Forged(Lenient, (2,))):
        with pytest.raises(RefusedPickleError):
            copy.deepcopy(loads(pickle.dumps(value), instances=True))


def test_no_blank_instance_of_a_native_class_is_made():
    assert ssl._ssl._SSLSocket
    with pytest.raises(RefusedPickleError, match="_SSLSocket"):
        loads(b"c_ssl\n_SSLSocket\n)\x81.", instances=True)


def test_no_module_is_imported_for_an_object():
    with pytest.raises(RefusedPickleError, match=r"this\.s"):
        loads(b"cthis\ns\n.", instances=True)
    assert "this" not in sys.modules
