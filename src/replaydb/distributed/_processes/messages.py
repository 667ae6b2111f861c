"""Calls and their answers in shared memory: arrays as raw bytes, and the rest as MessagePack. No pickle."""

import builtins
from typing import Any

import msgspec
import numpy as np

from replaydb import errors
from replaydb._attrs import RowAttrs
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.steps import MissingSteps
from replaydb._engine.source import Name, Outdated
from replaydb._images.frame import Frame
from replaydb._store.format import objects
from replaydb.batch import Batch, Parts
from replaydb.distributed._processes.area import Area
from replaydb.distributed._processes.records import RECORDS, plan_bytes, plan_of, record_of, values_of

_START, _END = 0, 1  # Header words: where the MessagePack lies. The arrays come before it.
_ARRAY, _TUPLE, _LIST, _PLAN, _RECORD, _PAIRS, _OTHER, _OBJECTS, _ATTRS = range(9)
_PLAIN = frozenset((type(None), bool, float, str, bytes))
_STRINGS, _KEYS = frozenset((str,)), frozenset((str, int, *RECORDS))
_KEPT_BYTES = 64 << 20

_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (*vars(builtins).values(), *vars(errors).values(), MissingSteps, Outdated)
    if isinstance(kind, type) and issubclass(kind, Exception)
}

RandomState = tuple[bytes, int, int]


def write(area: Area, message: Any) -> None:
    end = 0

    def outline(value: Any) -> Any:
        nonlocal end
        kind = type(value)
        if kind in _PLAIN or (kind is int and abs(value) < 1 << 63):
            return value
        if kind is np.ndarray and (dtype := value.dtype).kind in "biufc" and dtype.isnative:
            start, end = end, end + value.nbytes
            area.write(start, np.ascontiguousarray(value))
            return [_ARRAY, dtype.char, value.shape, start]
        if kind is tuple:
            return [_TUPLE, *[None if item is None else outline(item) for item in value]]
        if kind is dict and _STRINGS.issuperset(map(type, value)):
            return {key: outline(item) for key, item in value.items()}
        if kind is ReadPlan:
            return [_PLAN, plan_bytes(value)]
        if kind in RECORDS:
            return [_RECORD, kind.__name__, *map(outline, values_of(value))]
        if kind is list and value and _has_parts(value[0]):
            return [_LIST, *map(outline, value)]  # A ragged field, say.
        if kind is dict and _KEYS.issuperset(map(type, value)):  # Agents, or a mixture's shares.
            return [_PAIRS, *map(outline, value.items())]
        if kind is np.ndarray and dtype.kind == "O":
            return [_OBJECTS, value.shape, objects.encode(value.ravel().tolist(), "an argument")]
        if kind is RowAttrs:  # An episode's rows share one dict, which is sent once.
            distinct = {id(attrs): attrs for attrs in value.each}
            indexes = {key: index for index, key in enumerate(distinct)}
            by_row = np.array([indexes[id(attrs)] for attrs in value.each], np.int64).reshape(value.shape)
            return [_ATTRS, outline((value.names, [*distinct.values()], by_row))]
        return [_OTHER, objects.encode(value, "an argument")]

    text = msgspec.msgpack.encode(outline(message))
    area.write(end, text)
    area.store(_START, end)
    area.store(_END, end + len(text))


def _has_parts(item: Any) -> bool:
    is_frames = type(item) is tuple and bool(item) and type(item[0]) is Frame
    return is_frames or type(item) in (np.ndarray, list) or type(item) in RECORDS


def read(area: Area) -> Any:
    def filled(node: Any) -> Any:
        if type(node) is not list:
            return {key: filled(item) for key, item in node.items()} if type(node) is dict else node
        tag = node[0]
        if tag == _ARRAY:
            return area.read_into(node[3], np.empty(node[2], node[1]))
        if tag == _TUPLE:
            return tuple([filled(item) if type(item) in (list, dict) else item for item in node[1:]])
        if tag == _PLAN:
            return plan_of(node[1])
        if tag == _OTHER:
            return objects.decode(node[1])
        if tag == _RECORD:
            return record_of(node[1], map(filled, node[2:]))
        if tag == _OBJECTS:
            return np.fromiter(objects.decode(node[2]), object).reshape(node[1])
        if tag == _ATTRS:
            names, distinct, by_row = filled(node[1])
            return RowAttrs(names, [distinct[index] for index in by_row.ravel().tolist()], by_row.shape)
        return (list if tag == _LIST else dict)(map(filled, node[1:]))

    start, end = area.load(_START), area.load(_END)
    message = filled(msgspec.msgpack.decode(area.read_into(start, bytearray(end - start))))
    if end > _KEPT_BYTES:
        area.discard_beyond(_KEPT_BYTES)
    return message


def batch_parts(batch: Batch) -> tuple[Any, ...]:
    """Without the partitions' names, which a connection is told only once."""
    fields, ids, partitions, probabilities, weights, ragged, attributes = Parts.of(batch)
    ragged = {name: (shape, dtype.str) for name, (shape, dtype) in ragged.items()} if ragged else None  # type: ignore[misc]
    by_row = None if isinstance(partitions, tuple) else partitions
    return fields, ids, by_row, probabilities, weights, ragged, attributes or None


def batch_of(parts: list[Any], names: tuple[Name, ...]) -> Batch:
    fields, ids, by_row, probabilities, weights, ragged, attributes = parts
    ragged = ragged and {name: (shape, np.dtype(dtype)) for name, (shape, dtype) in ragged.items()}
    partitions = names if by_row is None else by_row
    return Parts(fields, ids, partitions, probabilities, weights, ragged, attributes or {}).batch()


def random_state(rng: np.random.Generator) -> RandomState:
    state = rng.bit_generator.state
    words = state["state"]["state"] << 128 | state["state"]["inc"]
    return words.to_bytes(32, "big"), state["has_uint32"], state["uinteger"]


def set_random_state(rng: np.random.Generator, state: RandomState) -> None:
    words = {"state": int.from_bytes(state[0][:16], "big"), "inc": int.from_bytes(state[0][16:], "big")}
    rng.bit_generator.state = {
        "bit_generator": "PCG64", "state": words, "has_uint32": state[1], "uinteger": state[2]
    }  # fmt: skip


def error_parts(error: Exception) -> tuple[Any, ...]:
    """The nearest class that is replaydb's or Python's own, and its arguments."""
    kind = next(kind for kind in type(error).__mro__ if _ERRORS.get(kind.__name__) is kind)
    if isinstance(error, OSError) and error.errno:
        return "OSError", error.errno, error.strerror, error.filename and str(error.filename)
    if isinstance(error, MissingSteps):
        return kind.__name__, error.row_id
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    name = "ValueError" if issubclass(kind, UnicodeError) else kind.__name__
    return name, str(text).encode(errors="backslashreplace").decode()


def error_of(parts: tuple[Any, ...]) -> Exception:
    return _ERRORS[parts[0]](*parts[1:])
