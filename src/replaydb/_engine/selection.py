"""Which columns a read needs, given `fields=` and `agent=`, and how their values nest in the batch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from replaydb._engine.members import Agent, Members, checked_agent
from replaydb._kernels.memory.layout import Column, Layout
from replaydb.batch import nested
from replaydb.errors import SchemaError
from replaydb.schema import (
    PRESENCE,
    Field,
    Path,
    Schema,
    Tree,
    is_object,
    is_ragged,
    leaves,
    padding_of,
    plain_key,
)

Lead = tuple[int, ...]


def checked_selection(fields: Any, agent: Any) -> tuple[tuple[str, ...] | None, Agent]:
    """`fields=` and `agent=` in a form that can be a dict key."""
    if fields is not None:
        if not isinstance(fields, Iterable):
            raise TypeError(f"fields is a list of names, not {fields!r}")
        fields = (fields,) if isinstance(fields, str) else tuple(fields)
        if not all(isinstance(name, str) for name in fields):
            raise TypeError(f"fields is a list of names, not {fields!r}")
    return fields, None if agent is None else checked_agent(agent)


class Selection:
    def __init__(
        self, layout: Layout, fields: tuple[str, ...] | None, agent: Agent, with_presence: bool = False,
        pictures: Mapping[int, Column] | None = None,
    ) -> None:  # fmt: skip
        """`with_presence` is for rows that will be added to another buffer. `pictures` replace columns."""
        self._pictures = pictures or {}
        self.layout, self.plan, self.agent = layout, layout.plan, agent
        self.schema = schema = layout.plan.schema
        self.members = members = Members(self.plan, agent)
        tree = {key: child for key, child in schema.tree.items() if key != PRESENCE}
        tree = members.tree(tree if fields is None else _pruned(schema, tree, fields))
        if with_presence and PRESENCE in schema.tree:
            tree[PRESENCE] = schema.tree[PRESENCE]
        self.tree = _with_plain_keys(tree)
        found = list(leaves(tree))
        self.indexes: list[int] = [index for _, index in found]
        self.paths: dict[int, Any] = {k: tuple(map(plain_key, path)) for path, k in found}  # In the batch.
        self.columns = self.columns_at(self.indexes)
        self._sliced = members.sliced(self.indexes)
        self._picks = members.indexes if members.is_list else next(iter(members.indexes), 0)
        self._fields: dict[int, Field] = {k: schema.fields[k] for k in self.indexes}  # As they are read.
        for index in self._pictures.keys() & self._fields.keys():
            shown = self._pictures[index].form.shown
            self._fields[index] = Field(shape=shown.shape, dtype=np.uint8) if shown else Field(dtype=object)
        self._describe()

    def _describe(self) -> None:
        shown = {index: self._as_shown(index) for index in self.indexes}
        self._lists = [index for index, field in shown.items() if is_object(field) or is_ragged(field)]
        # For the common batch, of whole arrays and no dicts, which needs no assembling.
        is_flat = (
            all(isinstance(child, int) for child in self.tree.values()) and not self._sliced + self._lists
        )
        self.flat = dict(zip(self.tree, self.columns.values(), strict=True)) if is_flat else None
        self.ragged = {
            "/".join(map(str, self.paths[index])): (field.shape or (), field.dtype)
            for index, field in shown.items()
            if is_ragged(field)
        }

    def _as_shown(self, index: int) -> Field:
        field = self._fields[index]
        if index not in self._sliced:
            return field
        return Field(shape=(*np.shape(self._picks), *(field.shape or ())[1:]), dtype=field.dtype)

    def read_as(self, index: int, shape: tuple[int | None, ...], dtype: Any) -> None:
        """For a view that gives a column other values than it has stored."""
        if index in self._fields:
            self._fields[index] = Field(shape=shape, dtype=dtype)
            self._describe()

    def padding(self, index: int) -> Any:
        """What is read for a step that does not exist."""
        return padding_of(self._fields[index])

    def columns_at(self, indexes: Iterable[int]) -> dict[int, Column]:
        return {index: self._pictures.get(index) or self.layout.columns[index] for index in indexes}

    def assemble(self, values: dict[int, Any], lead: Lead | Callable[[int], Lead]) -> dict[str, Any]:
        """`values` has each column's by index. They are for ids of shape `lead`, or each of its own."""
        for index in self._sliced:
            own = lead(index) if callable(lead) else lead
            if not isinstance(values[index], list):
                values[index] = values[index].take(self._picks, axis=len(own))
                continue
            values[index] = [self._picked(item) for item in values[index]]
            if index not in self._lists:
                field = self._as_shown(index)
                values[index] = np.array(values[index], field.dtype).reshape(*own, *field.shape or ())
        for index in self._lists:
            values[index] = nested(values[index], lead(index) if callable(lead) else lead)
        if self.flat is not None:
            return dict(zip(self.flat, map(values.__getitem__, self.indexes)))  # noqa: B905 (a keyword costs as much as the rest)
        return _filled(self.tree, values)

    def _picked(self, item: Any) -> Any:
        """Zeros stand for an agent that a smaller team lacks."""
        if (lacking := self.members.least - len(item)) > 0:
            item = np.concatenate([item, np.zeros((lacking, *item.shape[1:]), item.dtype)])
        return item[self._picks]

    def paddings(self) -> dict[Path, Any]:
        """What each field of the batch holds at a step that does not exist."""
        return {self.paths[index]: padding_of(self._as_shown(index)) for index in self.indexes}

    def rewards(self, view: str) -> list[int]:
        """The reward's columns, which the view cannot do without."""
        indexes: list[int] = self.plan.roles.reward
        if not indexes or len(indexes) < len(self.plan.roles.under("reward")):
            raise SchemaError(
                f"{view} needs a field 'reward' of numbers; the buffer has {list(self.schema.by_name())}. If "
                "it has another name, declare that: roles={'reward': name}"
            )
        return indexes


def _with_plain_keys(tree: Tree) -> dict[Any, Any]:
    return {
        plain_key(key): _with_plain_keys(child) if isinstance(child, dict) else child
        for key, child in tree.items()
    }


def _filled(tree: dict[str, Any], values: dict[int, Any]) -> dict[str, Any]:
    return {
        key: values[child] if type(child) is int else _filled(child, values) for key, child in tree.items()
    }


def _pruned(schema: Schema, whole: Tree, fields: tuple[str, ...]) -> Tree:
    found: set[str] = set()

    def prune(tree: Tree, prefix: Path, wanted: bool) -> Tree:
        kept: Tree = {}
        for key, child in tree.items():
            name = "/".join((*prefix, key))
            found.add(name)
            is_whole = wanted or name in fields
            if isinstance(child, dict):
                child = prune(child, (*prefix, key), is_whole)
            if is_whole or (isinstance(child, dict) and child):
                kept[key] = child
        return kept

    tree = prune(whole, (), False)
    if unknown := [name for name in fields if name not in found]:
        raise SchemaError(f"unknown field {unknown[0]!r}; the buffer has {list(schema.by_name())}")
    return tree
