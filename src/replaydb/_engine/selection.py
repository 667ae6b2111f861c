"""Which columns a read needs, given `fields=` and `agent=`, and how their values nest in the batch."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from replaydb._kernels.memory.layout import Column, Layout
from replaydb.batch import nested
from replaydb.errors import SchemaError
from replaydb.schema import Path, Schema, Tree, is_object, is_ragged, leaves, padding_of, value_bytes

Agent = int | str | None
Lead = tuple[int, ...]


def checked_selection(fields: Any, agent: Any) -> tuple[tuple[str, ...] | None, Agent]:
    """`fields=` and `agent=` in a form that can be a dict key."""
    if fields is not None:
        if not isinstance(fields, Iterable):
            raise TypeError(f"fields is a list of names, not {fields!r}")
        fields = (fields,) if isinstance(fields, str) else tuple(fields)
        if not all(isinstance(name, str) for name in fields):
            raise TypeError(f"fields is a list of names, not {fields!r}")
    if agent is not None and not isinstance(agent, str):
        if isinstance(agent, bool) or not hasattr(agent, "__index__"):
            raise TypeError(f"agent is an index or a name, not {agent!r}")
        agent = operator.index(agent)
    return fields, agent


class Selection:
    def __init__(self, layout: Layout, fields: tuple[str, ...] | None, agent: Agent) -> None:
        self.layout, self.plan, self.agent = layout, layout.plan, agent
        self.schema = schema = layout.plan.schema
        tree = schema.tree if fields is None else _pruned(schema, fields)
        if isinstance(agent, str):
            tree = _of_named_agent(schema, tree, agent)
        self.tree = tree
        found = list(leaves(tree))
        self.indexes: list[int] = [index for _, index in found]
        self.paths = {index: path for path, index in found}  # In the batch.
        self.columns = self.columns_at(self.indexes)
        self._sliced = _with_agent_axis(schema, self.indexes, agent) if isinstance(agent, int) else []
        self._lists = [index for index in self.indexes if _is_list(schema, index)]
        # For the common batch, of whole arrays and no dicts, which needs no assembling.
        is_flat = all(isinstance(child, int) for child in tree.values()) and not self._sliced + self._lists
        self.flat = dict(zip(tree, self.columns.values(), strict=True)) if is_flat else None
        self.ragged = {
            "/".join(path): ((field.shape or ())[index in self._sliced :], field.dtype)
            for path, index in found
            if is_ragged(field := schema.fields[index])
        }

    def columns_at(self, indexes: Iterable[int]) -> dict[int, Column]:
        return {index: self.layout.columns[index] for index in indexes}

    def assemble(self, values: dict[int, Any], lead: Lead | Callable[[int], Lead]) -> dict[str, Any]:
        """`values` has each column's by index. They are for ids of shape `lead`, or each of its own."""
        for index in self._sliced:
            if index in self._lists:
                values[index] = [item[self.agent] for item in values[index]]
            else:
                axis = len(lead(index) if callable(lead) else lead)
                values[index] = values[index].take(self.agent, axis=axis)
        for index in self._lists:
            values[index] = nested(values[index], lead(index) if callable(lead) else lead)
        if self.flat is not None:
            return dict(zip(self.flat, map(values.__getitem__, self.indexes)))  # noqa: B905 (a keyword costs as much as the rest)
        return _filled(self.tree, values)

    def paddings(self) -> dict[Path, Any]:
        """What each field of the batch holds at a step that does not exist."""
        whole = {index: padding_of(self.schema.fields[index]) for index in self.indexes}
        return {
            self.paths[i]: value[self.agent] if i in self._sliced else value for i, value in whole.items()
        }

    def require(self, view: str, name: str) -> list[int]:
        """The columns of a top-level field that a view cannot do without."""
        indexes: list[int] = self.schema.under(name)
        if not indexes or not all(value_bytes(self.schema.fields[index]) for index in indexes):
            raise SchemaError(
                f"{view} needs a field {name!r} of numbers with a fixed shape; "
                f"the buffer has {self.schema.names}"
            )
        return indexes


def _filled(tree: dict[str, Any], values: dict[int, Any]) -> dict[str, Any]:
    return {
        key: values[child] if type(child) is int else _filled(child, values) for key, child in tree.items()
    }


def _is_list(schema: Schema, index: int) -> bool:
    return is_object(schema.fields[index]) or is_ragged(schema.fields[index])


def _pruned(schema: Schema, fields: tuple[str, ...]) -> Tree:
    found: set[str] = set()

    def prune(tree: Tree, prefix: Path, wanted: bool) -> Tree:
        kept: Tree = {}
        for key, child in tree.items():
            name = "/".join((*prefix, key))
            found.add(name)
            whole = wanted or name in fields
            if isinstance(child, dict):
                child = prune(child, (*prefix, key), whole)
            if whole or (isinstance(child, dict) and child):
                kept[key] = child
        return kept

    tree = prune(schema.tree, (), False)
    if unknown := [name for name in fields if name not in found]:
        raise SchemaError(f"unknown field {unknown[0]!r}; the buffer has {schema.names}")
    return tree


def _of_named_agent(schema: Schema, tree: Tree, agent: str) -> Tree:
    by_agent = {
        key: child
        for key, child in schema.tree.items()
        if isinstance(child, dict) and not all(schema.fields[index].shared for index in schema.under(key))
    }
    if not by_agent:
        raise SchemaError(
            f"unknown agent {agent!r}: no field is a dict by agent name. For arrays, pass an index"
        )
    chosen: Tree = {}
    for key, child in tree.items():
        if key in by_agent and agent not in by_agent[key]:
            raise SchemaError(
                f"unknown agent {agent!r}: field {key!r} has {list(by_agent[key])}. "
                "If that field is not by agent, declare it with Field(shared=True)"
            )
        if key not in by_agent:
            chosen[key] = child
        elif isinstance(child, dict) and agent in child:
            chosen[key] = child[agent]
    return chosen


def _with_agent_axis(schema: Schema, indexes: list[int], agent: int) -> list[int]:
    if not any(field.shape and not field.shared for field in schema.fields):
        raise SchemaError(f"unknown agent {agent}: no field has an agent axis")
    sliced = []
    for index in indexes:
        field = schema.fields[index]
        if field.shape and not field.shared:
            if field.shape[0] is None or not -field.shape[0] <= agent < field.shape[0]:
                raise SchemaError(
                    f"unknown agent {agent}: field {schema.names[index]!r} has shape {field.shape}. "
                    "If that field has no agent axis, declare it with Field(shared=True)"
                )
            sliced.append(index)
    return sliced
