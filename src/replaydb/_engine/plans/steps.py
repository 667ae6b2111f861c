"""Reads several steps around each row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.plans.plan import Consecutive, Picks, Returns, ToTheEnd
from replaydb._engine.plans.returns import Attributes, ReturnsReader
from replaydb._engine.plans.rows import Flags, Ids, RowAccess, Values
from replaydb._engine.selection import Lead, Selection
from replaydb.batch import nested
from replaydb.errors import SchemaError

Read = tuple[Values, Lead | Callable[[int], Lead], Attributes]


class MissingSteps(ValueError):
    """A row lacks a step that the view does not pad."""

    def __init__(self, row_id: int) -> None:
        super().__init__(row_id)
        self.row_id = row_id

    def __str__(self) -> str:
        return (
            f"row {self.row_id} lacks steps that the view needs: let the view pad them, or choose a row that "
            "has them"
        )


class ValueReader:
    """Some columns' values, plain or with their returns, at ids of any shape. Those of -1 give zeros."""

    def __init__(self, selection: Selection, indexes: Sequence[int], returns: Returns | None) -> None:
        self._selection, self._columns = selection, selection.columns_at(indexes)
        self._returns = None if returns is None else ReturnsReader(returns, selection, indexes)

    def read(self, stored: RowAccess, ids: Ids) -> tuple[Values, Attributes]:
        if self._returns is None:
            return stored.gather(self._columns, ids, True), {}
        real = ids >= 0
        values, attributes = self._returns.read(stored, ids[real])

        def spread(found: Any, index: int | None = None) -> Any:
            if isinstance(found, list):
                own = iter(found)
                if index is not None:
                    return [next(own) if is_real else self._selection.padding(index) for is_real in real.flat]
                blank = np.zeros(0, found[0].dtype if found else bool)
                return nested([next(own) if is_real else blank for is_real in real.flat], ids.shape)
            result = np.zeros(ids.shape + found.shape[1:], found.dtype)
            result[real] = found
            return result

        return (
            {index: spread(values[index], index) for index in self._columns},
            {name: spread(value) for name, value in attributes.items()},
        )


def require_steps(ids: Ids, real: Flags) -> None:
    if not real.all():
        raise MissingSteps(int(ids[~real.all(axis=1)][0]))


class ConsecutiveReader:
    def __init__(self, span: Consecutive, selection: Selection, returns: Returns | None) -> None:
        self._span, self._values = span, ValueReader(selection, selection.indexes, returns)

    def read(self, stored: RowAccess, for_values: RowAccess, ids: Ids, check: bool) -> Read:
        span = self._span
        if span.before or span.padding == "edge":
            offsets = np.arange(-span.before, span.length, dtype=np.int64)
            read_at, mask = stored.walk(ids, offsets, span.cross_episodes, span.padding == "edge")
            step_ids = np.where(mask, read_at, -1)
            first = stored.begins(step_ids)
        else:
            step_ids, _, _, first = stored.follow(ids, span.length, span.cross_episodes, True)
            read_at, mask = step_ids, step_ids >= 0
        if check and not span.padding:
            require_steps(ids, mask[:, span.before :])
        values, attributes = self._values.read(for_values, read_at)
        attributes["step_ids"], attributes["mask"], attributes["first"] = step_ids, mask, first
        return values, step_ids.shape, attributes


class ToTheEndReader:
    def __init__(self, steps: ToTheEnd, selection: Selection, returns: Returns | None) -> None:
        self._most, self._values = steps.most, ValueReader(selection, selection.indexes, returns)

    def read(self, stored: RowAccess, for_values: RowAccess, ids: Ids, check: bool) -> Read:
        longest = int(stored.count_steps(ids, self._most).max(initial=1))
        step_ids, _, _, first = stored.follow(ids, longest, False, True)
        values, attributes = self._values.read(for_values, step_ids)
        attributes["step_ids"], attributes["mask"], attributes["first"] = step_ids, step_ids >= 0, first
        return values, step_ids.shape, attributes


class _Group(NamedTuple):
    offsets: Ids | None
    masks: list[str]
    has_reward: bool
    reader: ValueReader


class PicksReader:
    """Columns with the same offsets are read together. Those with none are read at the row itself."""

    def __init__(self, picks: Picks, selection: Selection, returns: Returns | None) -> None:
        self._padding, offsets = picks.padding, dict(picks.offsets)
        known = {name for path in selection.schema.paths for name in _covering(path)}
        if unknown := [name for name in offsets if name not in known]:
            raise SchemaError(
                f"Offsets names the unknown field {unknown[0]!r}; "
                f"the buffer has {list(selection.schema.by_name())}"
            )

        def names_of(index: int) -> list[str]:
            return [name for name in _covering(selection.schema.paths[index]) if name in offsets]

        def name_of(index: int) -> str | None:
            return [None, *names_of(index)][-1]

        names = {index: name_of(index) for index in selection.indexes}
        # With returns, `discount` and `steps` go with the reward, even if that is not read.
        reward = None
        if returns:
            rewards = selection.rewards("NStep")
            reward = name_of(next((index for index in selection.indexes if index in rewards), rewards[0]))
        keys: dict[str | None, tuple[int, ...] | None] = dict([(None, None), *picks.offsets])
        read = {name for index in names for name in names_of(index)}
        used = [*names.values(), *read, *[reward] * bool(returns)]
        self._axes = {index: () if name is None else (len(offsets[name]),) for index, name in names.items()}
        self._groups = [
            _Group(
                None if key is None else np.array(key, np.int64),
                [name for name in offsets if name in read and offsets[name] == key],
                key == keys[reward],
                ValueReader(selection, [index for index in names if keys[names[index]] == key], returns),
            )
            for key in dict.fromkeys(keys[name] for name in keys if name in used)
        ]

    def read(self, stored: RowAccess, for_values: RowAccess, ids: Ids, check: bool) -> Read:
        values: Values = {}
        attributes: Attributes = {}
        masks, edge = {}, self._padding == "edge"
        for offsets, names, has_reward, reader in self._groups:
            read_at = ids
            if offsets is not None:
                read_at, real = stored.walk(ids, offsets, False, edge)
                if check and not self._padding:
                    require_steps(ids, real)
                for name in names:
                    masks[name] = real if name is names[0] else real.copy()
            found, of_returns = reader.read(for_values, read_at)
            values |= found
            if has_reward:
                attributes = of_returns
        attributes["masks"] = masks
        return values, lambda index: ids.shape + self._axes[index], attributes


def _covering(path: tuple[str, ...]) -> list[str]:
    """The names that stand for a leaf: its own, and its dicts'."""
    return ["/".join(path[:depth]) for depth in range(1, len(path) + 1)]
