"""Turns a TensorDict into rows and back.

What an array cannot tell, such as bfloat16 or the agent axis of a nested TensorDict, is told by a *mark*: a
field that holds no bytes. So it goes wherever the fields go: into stores, copies and other processes.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

import replaydb as rdb
from replaydb._tensors import to_torch
from replaydb._values import from_tensor

Key = tuple[str, ...]

_MARK = "torch:"
_BATCH = "batch"  # A mark of this kind has the shape of the axes that a nested TensorDict adds.
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
# TorchRL's trainers raise `truncated` in rows whose episodes go on. Stored apart, it ends none of them.
_FALSE_TRUNCATIONS = "next/truncated_without_done"


class Rows:
    """The entries of a TensorDict with one axis.

    Attributes:
        values: By flat name: an array, or a list for non-tensor data.
        marks: By the flat name of the entry that each describes: its own name and values.
    """

    def __init__(self, data: TensorDictBase) -> None:
        self.count = len(data)
        self.values: dict[str, Any] = {}
        self.marks: dict[str, tuple[str, NDArray[Any]]] = {}
        self._take(data, ())
        truncated, done = (self.values.get(name, ()) for name in ("next/truncated", "next/done"))
        are_flags = getattr(truncated, "dtype", None) == np.bool_ and np.shape(done) == np.shape(truncated)
        if are_flags and (false := truncated & np.logical_not(done)).any():
            self.values |= {"next/truncated": truncated ^ false, _FALSE_TRUNCATIONS: false}

    def _take(self, data: TensorDictBase, parent: Key) -> None:
        for name in data.keys():  # noqa: SIM118 - iterating a TensorDict gives its rows.
            key = (*parent, name)
            if "/" in name or name.startswith(_MARK):
                raise rdb.SchemaError(f"the key {name!r} must not hold a '/' or start with {_MARK!r}")
            try:
                value: Any = data.get(name)
            except RuntimeError as error:
                raise rdb.SchemaError(f"the entry {key} has no one shape for all rows: {error}") from None
            if is_non_tensor(value):
                self.values["/".join(key)] = value.tolist()
            elif isinstance(value, TensorDictBase):
                if value.ndim > data.ndim or value.is_empty():
                    self._mark(_BATCH, key, value.shape[1:])
                self._take(value, key)
            elif is_tensor_collection(value) or value.is_nested or value.layout != torch.strided:
                raise rdb.SchemaError(
                    f"the entry {key} is a tensorclass, or a nested or sparse tensor. "
                    "Make it a TensorDict or a dense tensor."
                )
            else:
                if value.is_floating_point() and value.dtype not in _NUMPY_FLOATS:
                    self._mark(str(value.dtype).removeprefix("torch."), key, ())
                    value = value.float()
                self.values["/".join(key)] = from_tensor(value)

    def _mark(self, kind: str, key: Key, shape: tuple[int, ...]) -> None:
        self.marks["/".join(key)] = _MARK + json.dumps([kind, *key]), np.zeros((self.count, 0, *shape), bool)


def is_added(name: str) -> bool:
    """Whether that field is the adapter's, and no entry of the user's."""
    return name.startswith(_MARK) or name == _FALSE_TRUNCATIONS


def to_tensordict(batch: Mapping[str, Any], shape: tuple[int, ...], device: torch.device) -> TensorDict:
    marks = {}
    for name in batch:
        if name.startswith(_MARK):
            kind, *key = json.loads(name.removeprefix(_MARK))
            marks[tuple(key)] = kind, batch[name].shape[len(shape) + 1 :]

    def build(fields: Mapping[Any, Any], parent: Key, size: tuple[int, ...]) -> TensorDict:
        entries: dict[str, Any] = {}
        empty: dict[Any, Any] = {
            key[-1]: {} for key in marks if key[:-1] == parent and marks[key][0] == _BATCH
        }
        for name, value in (empty | dict(fields)).items():
            kind, axes = marks.get(key := (*parent, str(name)), (None, ()))
            if isinstance(value, Mapping):
                entries[key[-1]] = build(value, key, shape + axes if kind else size)
            elif isinstance(value, list):
                entries[key[-1]] = _non_tensor(value, size)
            elif not key[-1].startswith(_MARK):
                entries[key[-1]] = to_torch(value).to(getattr(torch, kind)) if kind else to_torch(value)
        if (
            parent == ("next",)
            and (false := entries.pop(_FALSE_TRUNCATIONS.removeprefix("next/"), None)) is not None
        ):
            entries["truncated"] |= false
        return TensorDict(entries, size, device=device)

    return build(batch, (), shape)


def _non_tensor(values: Any, size: tuple[int, ...]) -> Any:
    if not size or not size[0] or not isinstance(values, list):  # Padding is one None for all agents.
        return NonTensorData(values, batch_size=size)
    return NonTensorStack(*(_non_tensor(value, size[1:]) for value in values))
