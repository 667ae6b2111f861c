"""Joins the shards' parts of a batch."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.reading import Reading
from replaydb.batch import Parts, nested
from replaydb.schema import Path


def join(parts: Sequence[Parts], order: NDArray[np.intp], reading: Reading, numbered: bool) -> Parts:
    """The parts' rows end to end, picked by `order`, with no chances yet.

    `numbered`: every partition is named by an int.
    """
    widths = {part.attributes["step_ids"].shape[1] for part in parts if "step_ids" in part.attributes}
    if len(widths) > 1:  # Each shard has read as many steps as its own longest episode has.
        parts = [_widened(part, max(widths), reading) for part in parts]
    fields, ids, partitions, attributes = (
        _joined([getattr(part, name) for part in parts], order)
        for name in ("fields", "ids", "partitions", "attributes")
    )
    partitions = partitions if numbered else partitions.astype(object)
    return Parts(fields, ids, partitions, 1.0, None, reading.selection.ragged, attributes)


def _joined(values: list[Any], order: NDArray[np.intp]) -> Any:
    """Always a copy: what Ray delivers is read-only."""
    if isinstance(values[0], dict):
        return {key: _joined([value[key] for value in values], order) for key in values[0]}
    if isinstance(values[0], list):
        items = [item for value in values for item in value]
        return nested([copy.deepcopy(items[position]) for position in order.flat], order.shape)
    whole = values[0] if len(values) == 1 else np.concatenate(values)
    return whole.take(order.ravel(), axis=0).reshape(order.shape + whole.shape[1:])


def _widened(part: Parts, width: int, reading: Reading) -> Parts:
    more = width - part.attributes["step_ids"].shape[1]
    paddings = reading.step_paddings()

    def array(values: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        padding = np.zeros((len(values), more, *values.shape[2:]), values.dtype)
        return np.concatenate([values, padding + fill if fill else padding], axis=1)

    def field(value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return {key: field(child, (*path, key)) for key, child in value.items()}
        if path not in paddings:
            return value
        return [row + [paddings[path]] * more for row in value] if isinstance(value, list) else array(value)

    attributes = {name: array(value, -(name == "step_ids")) for name, value in part.attributes.items()}
    return part._replace(fields=field(part.fields, ()), attributes=attributes)
