"""Joins the shards' parts of a batch."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.selection import Selection, _nested
from replaydb.batch import Batch


class Part(NamedTuple):
    """One shard's rows. `attributes` holds `ids`, `partitions` and whatever the view gives."""

    fields: dict[str, Any]
    attributes: dict[str, NDArray[Any]]


class _JoinedBatch(Batch):
    """Shards number their partitions differently, so the ids do not tell them."""

    _partitions: NDArray[Any]

    @property
    def partitions(self) -> NDArray[Any]:
        return self._partitions

    def _copy(self, fields: dict[str, Any]) -> Batch:
        batch = copy.copy(self)
        batch._fields = fields
        return batch


def join(
    parts: Sequence[Part],
    order: NDArray[np.intp],
    selection: Selection,
    numbered: bool,
    probabilities: Any,
    weights: Any = None,
) -> Batch:
    """The parts' rows end to end, picked by `order`. `numbered`: every partition is named by an int."""
    attributes = _joined([part.attributes for part in parts], order)
    fields = _joined([part.fields for part in parts], order)
    batch = _JoinedBatch(fields, attributes.pop("ids"), (), probabilities, weights, selection.ragged)
    names = attributes.pop("partitions")
    batch._partitions = names if numbered else names.astype(object)
    for name, value in attributes.items():
        setattr(batch, name, value)
    return batch


def _joined(values: list[Any], order: NDArray[np.intp]) -> Any:
    """Always a copy: what Ray delivers is read-only."""
    if isinstance(values[0], dict):
        return {key: _joined([value[key] for value in values], order) for key in values[0]}
    if isinstance(values[0], list):
        items = [item for value in values for item in value]
        return _nested([copy.deepcopy(items[position]) for position in order.flat], order.shape)
    whole = values[0] if len(values) == 1 else np.concatenate(values)
    return whole.take(order.ravel(), axis=0).reshape(order.shape + whole.shape[1:])
