"""The restricted unpickler reads plain data, and no pickle can make it run code, crash or allocate much."""

import io
import pickle
import random
import struct
import tracemalloc
from collections import OrderedDict, deque

import numpy as np
import pytest

from replaydb.formats import _unpickle
from replaydb.formats._unpickle import DamagedFileError, RefusedPickleError

RECONSTRUCT, ARRAY_ARGUMENTS, _ = np.zeros(1).__reduce__()
SCALAR = np.float32(0).__reduce__()[0]
FROMBUFFER = np.zeros(1).__reduce_ex__(5)[0]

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


def loads(data):
    return _unpickle.load(io.BytesIO(data), len(data), "the file")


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


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_pickles_fail_in_little_memory(name, tmp_path):
    data = HOSTILE[name] if isinstance(HOSTILE[name], bytes) else pickle.dumps(HOSTILE[name], 4)
    (tmp_path / "pickle").write_bytes(data)
    tracemalloc.start()
    try:
        with (tmp_path / "pickle").open("rb") as file, pytest.raises((RefusedPickleError, DamagedFileError)):
            _unpickle.load(file, len(data), name)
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
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_random_damage_gives_data_or_one_of_the_two_errors(protocol):
    rng = random.Random(protocol)
    intact = pickle.dumps(PLAIN, protocol)
    outcomes = set()
    for _ in range(700):
        data = bytearray(intact)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            loads(bytes(data))
            outcomes.add("data")
        except (RefusedPickleError, DamagedFileError) as error:
            outcomes.add(type(error))
    assert outcomes == {"data", RefusedPickleError, DamagedFileError}
