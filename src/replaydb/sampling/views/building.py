"""Reads rows in a shape: by its plan, and then through the functions and views that are the user's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from replaydb._engine.plans.plan import NO_FIELD, ReadPlan
from replaydb._engine.source import Ids, Shares, Source
from replaydb._values import as_count, as_ids, as_offsets
from replaydb.batch import Batch, Parts, Ragged, flattened, nested
from replaydb.errors import SchemaError
from replaydb.sampling.views.combining import Shape
from replaydb.sampling.views.view import Names, View, Views

Rng = np.random.Generator


def first_plan(shape: Shape) -> ReadPlan:
    """What to read before `finish`. A user's view does its own reading."""
    return NO_FIELD if shape.own else shape.plan


def checked_plan(shape: Shape) -> ReadPlan:
    """What must suit the buffer's fields. A user's view may add fields, and `fields=` may name those."""
    return replace(shape.plan, fields=None) if shape.own else shape.plan


def finish(source: Source, shape: Shape, batch: Batch, rng: Any) -> Batch:
    if shape.own:
        return _build(source, shape, batch, rng)
    if shape.hindsight is None:
        return batch
    return source.prepare(shape.plan).finish(batch, shape.hindsight.reward_fn, shape.hindsight.terminated_fn)


def read(source: Source, shape: Shape, ids: Ids, rng: Rng | None) -> Batch:
    """For ids of any shape."""
    plan = shape.plan
    if not (shape.own or shape.planned) or not source.has_fields():
        return source.read(ids, plan, None)
    source.prepare(checked_plan(shape))
    batch = finish(source, shape, source.read(ids.reshape(-1), first_plan(shape), rng), rng)
    return batch if ids.ndim == 1 else _reshaped(batch, ids)


def steps(source: Source, ids: ArrayLike, offsets: ArrayLike) -> Ids:
    row_ids, wanted = as_ids(ids, source.id_ends), as_offsets(offsets, "offsets")
    if wanted.ndim != 1 and wanted.shape[:-1] != row_ids.shape:
        raise ValueError(
            f"offsets is one list of steps for all the ids, or one for each. The ids have shape "
            f"{row_ids.shape}, and the offsets {wanted.shape}"
        )
    width = wanted.shape[-1]
    if wanted.ndim > 1:
        return source.steps(row_ids.reshape(-1), wanted.reshape(-1, width)).reshape(*row_ids.shape, width)
    order = np.argsort(wanted)  # So that each episode is walked once.
    found = source.steps(row_ids.reshape(-1), wanted[order])
    return found.take(np.argsort(order), axis=1).reshape(*row_ids.shape, width)


def places(source: Source, ids: ArrayLike) -> tuple[Ids, Ids]:
    row_ids = as_ids(ids, source.id_ends)
    numbers, left = source.places(row_ids.reshape(-1))
    return numbers.reshape(row_ids.shape), left.reshape(row_ids.shape)


def _reshaped(batch: Batch, ids: Ids) -> Batch:
    def reshape(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: reshape(child) for key, child in value.items()}
        if isinstance(value, list):
            return nested(value, ids.shape)
        return value.reshape(ids.shape + value.shape[1:]) if hasattr(value, "shape") else value

    parts = Parts.of(batch)
    return Parts(*map(reshape, parts[:5]), parts.ragged, reshape(parts.attributes)).batch()  # type: ignore[call-arg]


class _Reading(NamedTuple):
    batch: Batch
    is_of_drawn_rows: bool
    has_own_view: bool


class _ViewSource:
    def __init__(self, source: Source, shape: Shape, ids: Ids, rng: Rng) -> None:
        self._source, self._agent, self._ids, self._rng = source, shape.plan.agent, ids, rng
        self._resize = dict(shape.plan.resize)
        self.given_ids, self._building = ids.copy(), shape.own[-1]
        self._earlier: list[View] = [
            *(view for view in shape.planned if not any(view is own for own in shape.own[:-1])),
            *shape.own[:-1],
        ]
        self._earlier_are_random = shape.hindsight is not None or len(shape.own) > 1
        self._seed: int | None = None
        self.readings: list[_Reading] = []

    def get(self, ids: ArrayLike, *, fields: Names = None, view: Views = None) -> Batch:
        if view is None or view is self._building:
            view = []
        more = view if isinstance(view, list | tuple) else [view]
        shape = Shape([*self._earlier, *more], fields, self._agent, self._resize, self._building)
        row_ids, rng = as_ids(ids, self._source.id_ends), self._rng
        # With a view of its own, other rows that happen to be the same must not lend their attributes.
        is_of_drawn_rows = (ids is self.given_ids or not more) and np.array_equal(row_ids, self._ids)
        if is_of_drawn_rows and self._earlier_are_random:
            # So that these rows have the same goals, however many calls read them.
            self._seed = int(rng.integers(1 << 63)) if self._seed is None else self._seed
            rng = np.random.default_rng(self._seed)
        batch = read(self._source, shape, row_ids, rng)
        self.readings.append(_Reading(batch, is_of_drawn_rows, bool(more)))
        return batch

    def steps(self, ids: ArrayLike, offsets: ArrayLike) -> Ids:
        return steps(self._source, ids, offsets)

    def step_numbers(self, ids: ArrayLike) -> Ids:
        return places(self._source, ids)[0]

    def steps_left(self, ids: ArrayLike) -> Ids:
        return places(self._source, ids)[1]

    def random_ids(self, size: int) -> Ids:
        if as_count(size, "size", 0) == 0:
            return np.empty(0, np.int64)
        rule = self._source.prepare(ReadPlan((), self._agent)).even_rule
        return self._source.draw(rule, Shares(), int(size), True, None, NO_FIELD, self._rng).ids


def _build(source: Source, shape: Shape, drawn: Batch, rng: Rng) -> Batch:
    """The batch has what the view's reading of the drawn rows had, such as `discount`."""
    view, reading = shape.own[-1], _ViewSource(source, shape, drawn.ids, rng)
    built = view.build(reading, reading.given_ids, rng)
    if not isinstance(built, Mapping):
        raise TypeError(
            f"{type(view).__name__}.build must return a dict of fields, not {type(built).__name__}"
        )
    fields = _checked(view, built, len(drawn.ids), "")
    if shape.plan.fields is not None:
        fields = _chosen(view, fields, shape.plan.fields)
    if isinstance(built, Batch):
        reading.readings.append(_Reading(built, True, False))
    ragged, attributes = _inherited(dict(flattened(fields)), reading.readings)
    if "masks" in attributes and shape.plan.fields is not None:
        attributes["masks"] = _masks_of(attributes["masks"], shape.plan.fields)
    return Parts.of(drawn).with_view(fields, ragged, attributes)


def _inherited(fields: dict[str, Any], readings: list[_Reading]) -> tuple[Ragged, dict[str, Any]]:
    """Which fields are ragged ones as they were read, and what the readings of the drawn rows had."""
    ragged: dict[str, Any] = {}
    attributes: dict[str, Any] = {}
    for batch, is_of_drawn_rows, has_own_view in readings:
        parts = Parts.of(batch)
        read_as = {id(value): name for name, value in flattened(parts.fields)}
        kept = {name: read_as[id(value)] for name, value in fields.items() if id(value) in read_as}
        ragged |= {
            name: parts.ragged[was] for name, was in kept.items() if parts.ragged and was in parts.ragged
        }
        if is_of_drawn_rows and (kept or not has_own_view):
            masks = attributes.get("masks", {}) | (batch.masks or {})
            attributes |= parts.attributes | ({} if batch.masks is None else {"masks": masks})
    return ragged, attributes


def _masks_of(masks: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    def overlap(a: str, b: str) -> bool:
        return f"{a}/".startswith(f"{b}/") or f"{b}/".startswith(f"{a}/")

    return {name: mask for name, mask in masks.items() if any(overlap(name, field) for field in fields)}


def _checked(view: View, fields: Mapping[Any, Any], rows: int, prefix: str) -> dict[str, Any]:
    checked: dict[Any, Any] = {}
    for key, value in fields.items():
        name = f"{prefix}{key}"
        if not (isinstance(key, str) or (prefix and type(key) is int)):
            raise TypeError(f"{type(view).__name__}.build must name its fields by strings, not {key!r}")
        if isinstance(value, Mapping):
            value = _checked(view, value, rows, f"{name}/")
        elif not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
            raise SchemaError(
                f"{type(view).__name__}.build gave a single {type(value).__name__} for field {name!r}, which "
                f"needs an array or a list of length {rows}: one entry for each id"
            )
        elif len(value) != rows:
            raise SchemaError(
                f"{type(view).__name__}.build gave field {name!r} a length of {len(value)}, "
                f"but there are {rows} ids"
            )
        checked[key] = list(value) if isinstance(value, tuple) else value
    return checked


def _chosen(view: View, fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    found = set()

    def prune(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for key, value in tree.items():
            found.add(name := f"{prefix}{key}")
            below = prune(value, f"{prefix}{key}/") if isinstance(value, dict) else None
            if name in names or below:
                kept[key] = value if name in names else below
        return kept

    chosen = prune(fields, "")
    if unknown := [name for name in names if name not in found]:
        raise SchemaError(f"unknown field {unknown[0]!r}; {type(view).__name__} gives {list(fields)}")
    return chosen
