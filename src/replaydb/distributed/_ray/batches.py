"""Joins the shards' parts of a batch."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._attrs import RowAttrs
from replaydb._engine.plans.reading import Reading
from replaydb._store.attrs import NO_ATTRS
from replaydb.batch import Parts, nested
from replaydb.distributed._ray.ledger import Overview
from replaydb.schema import Path


def join(
    parts: Sequence[Parts],
    order: NDArray[np.intp],
    reading: Reading,
    shards: Sequence[Overview],
    with_attrs: bool,
) -> Parts:
    """The parts' rows end to end, picked by `order`, with no chances yet."""
    attrs = _taken_attrs(parts, order, shards) if with_attrs else {}
    widths = {part.attributes["step_ids"].shape[1] for part in parts if "step_ids" in part.attributes}
    if len(widths) > 1:  # Each shard has read as many steps as its own longest episode has.
        parts = [_widened(part, max(widths), reading) for part in parts]
    fields, ids, partitions, attributes = (
        _joined([getattr(part, name) for part in parts], order)
        for name in ("fields", "ids", "partitions", "attributes")
    )
    partitions = partitions if all(shard.numbered for shard in shards) else partitions.astype(object)
    return Parts(fields, ids, partitions, 1.0, None, reading.selection.ragged, attributes | attrs)


def alone(part: Parts, reading: Reading, shards: Sequence[Overview], with_attrs: bool) -> Parts:
    """As `join`, for one part in its own order. Its arrays are not copied, so they must be the caller's."""
    attrs = _taken_attrs([part], np.arange(len(part.ids), dtype=np.int64), shards) if with_attrs else {}
    names: Any = part.partitions
    names = names if all(shard.numbered for shard in shards) else names.astype(object)
    return Parts(part.fields, part.ids, names, 1.0, None, reading.selection.ragged, part.attributes | attrs)


def _taken_attrs(
    parts: Sequence[Parts], order: NDArray[np.intp], shards: Sequence[Overview]
) -> dict[str, RowAttrs]:
    """Takes them out of the parts. They have every shard's names, whichever shards gave the rows."""
    found: list[RowAttrs | None] = [part.attributes.pop("attrs", None) for part in parts]
    told = chain(*(shard.attr_names for shard in shards), *(own.names for own in found if own))
    if not (names := tuple(dict.fromkeys(told))):
        return {}
    each = [
        attrs
        for part, own in zip(parts, found, strict=True)
        for attrs in (own.each if own else [NO_ATTRS] * len(part.ids))
    ]
    return {"attrs": RowAttrs(names, [each[position] for position in order.flat], order.shape)}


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

    def attribute(name: str, value: Any) -> Any:
        if isinstance(value, list):  # A team's size varies.
            return [row + [row[0][:0]] * more for row in value]
        return array(value, -(name == "step_ids"))

    attributes = {name: attribute(name, value) for name, value in part.attributes.items()}
    return part._replace(fields=field(part.fields, ()), attributes=attributes)
