"""Calls and their answers in shared memory: arrays as raw bytes, and the rest as MessagePack. No pickle."""

import builtins
import dataclasses
from typing import Any

import msgspec
import numpy as np

from replaydb import errors
from replaydb._store.format import objects
from replaydb.batch import Batch
from replaydb.distributed._processes.area import Area

_START, _END = 0, 1  # Header words: where the MessagePack lies. The arrays come before it.
_ARRAY, _TUPLE, _LIST, _OTHER = range(4)
_KEPT_BYTES = 64 << 20

_VIEW_ATTRIBUTES = ("discount", "mask", "first", "step_ids", "lengths")


def write(area: Area, message: Any) -> None:
    end = 0

    def outline(value: Any) -> Any:
        nonlocal end
        kind = type(value)
        if kind is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
            start, end = end, end + value.nbytes
            area.write(start, np.ascontiguousarray(value))
            return [_ARRAY, value.dtype.char, value.shape, start]
        if value is None or kind in (bool, float, str) or (kind is int and abs(value) < 1 << 63):
            return value
        if kind is tuple:
            return [_TUPLE, *map(outline, value)]
        if kind is list and value and type(value[0]) in (np.ndarray, list):  # A ragged field.
            return [_LIST, *map(outline, value)]
        if kind is dict and all(type(key) is str for key in value):
            return {key: outline(item) for key, item in value.items()}
        return [_OTHER, objects.encode(value, "an argument")]

    text = msgspec.msgpack.encode(outline(message))
    area.write(end, text)
    area.store(_START, end)
    area.store(_END, end + len(text))


def read(area: Area) -> Any:
    def filled(node: Any) -> Any:
        if type(node) is dict:
            return {key: filled(item) for key, item in node.items()}
        if type(node) is not list:
            return node
        if node[0] == _ARRAY:
            return area.read_into(node[3], np.empty(node[2], node[1]))
        if node[0] == _OTHER:
            return objects.decode(node[1])
        return (tuple if node[0] == _TUPLE else list)(map(filled, node[1:]))

    start, end = area.load(_START), area.load(_END)
    message = filled(msgspec.msgpack.decode(area.read_into(start, bytearray(end - start))))
    if end > _KEPT_BYTES:
        area.discard_beyond(_KEPT_BYTES)
    return message


def batch_parts(batch: Batch) -> tuple[Any, ...]:
    """Without the partitions' names, which a connection is told only once."""
    ragged = {name: (shape, dtype.str) for name, (shape, dtype) in (batch._ragged or {}).items()}
    attributes = tuple(getattr(batch, name) for name in _VIEW_ATTRIBUTES)
    return batch._fields, batch.ids, batch._probabilities, batch._weights, ragged, attributes


def batch_of(parts: tuple[Any, ...], names: tuple[int | str, ...]) -> Batch:
    fields, ids, probabilities, weights, ragged, attributes = parts
    ragged = {name: (shape, np.dtype(dtype)) for name, (shape, dtype) in ragged.items()}
    batch = Batch(fields, ids, names, probabilities, weights, ragged)
    for name, value in zip(_VIEW_ATTRIBUTES, attributes, strict=True):
        setattr(batch, name, value)
    return batch


def view_parts(view: Any) -> tuple[str, dict[str, Any]]:
    """A function is sent as True: it stays in the caller's process, and is called there."""
    options = {field.name: getattr(view, field.name) for field in dataclasses.fields(view) if field.init}
    return type(view).__name__, {name: callable(value) or value for name, value in options.items()}


def error_parts(error: Exception) -> tuple[Any, ...]:
    """The nearest class that is replaydb's or Python's own, and its arguments."""
    kind = next(k for k in type(error).__mro__ if k.__module__ in (errors.__name__, "builtins"))
    if isinstance(error, OSError) and error.errno:
        return "OSError", error.errno, error.strerror, error.filename and str(error.filename)
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    name = "ValueError" if issubclass(kind, UnicodeError) else kind.__name__
    return name, str(text).encode(errors="backslashreplace").decode()


def error_of(parts: tuple[Any, ...]) -> Exception:
    kind: type[Exception] = getattr(errors, parts[0], None) or getattr(builtins, parts[0])
    return kind(*parts[1:])
