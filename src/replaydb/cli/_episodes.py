"""`replaydb episodes`, and the conditions by which it and `export` choose episodes."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.episodes import Episode
from replaydb._kernels import ROW_BITS
from replaydb.buffer import Buffer, engine_of
from replaydb.cli import _wording as words
from replaydb.cli._info import outline, short
from replaydb.cli._terminal import say, table
from replaydb.sampling.episode_table import attr_column_names

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "~": operator.contains,
}
_CONDITION = re.compile(rf"\s*(\S.*?)\s*({'|'.join(_COMPARISONS)})\s*(.*?)\s*", re.DOTALL)
_TRUTHS = {"true": True, "false": False}
_NAMES_LISTED = 30


class Condition(NamedTuple):
    """The value stays text until it meets an episode's, whose type says how to read it."""

    name: str
    comparison: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (match := _CONDITION.fullmatch(text)):
            raise ValueError(f"{text!r} is not a condition, such as success=true, 'return>10' or task~cup.")
        return cls(*match.groups())

    @property
    def _asks_for_null(self) -> bool:
        return self.value == "null" and self.comparison in ("=", "==", "!=")

    def holds(self, value: Any) -> bool | None:
        """None if the two cannot be compared."""
        compare = _COMPARISONS[self.comparison]
        if isinstance(value, np.generic | np.ndarray) and value.size == 1:
            value = value.item()
        is_missing = value is None or (isinstance(value, float) and math.isnan(value))
        if self._asks_for_null:
            return bool(compare(is_missing, True))
        if isinstance(value, str):
            return bool(compare(value, self.value))
        if is_missing or not isinstance(value, int | float) or self.comparison == "~":
            return None
        number = _number(self.value)
        if number is None:
            return None
        return bool(compare(number if _is_in_32_bits(value, number) else value, number))


def _is_in_32_bits(value: float, number: float) -> bool:
    """Whether the value is what float32 makes of that number, such as 0.10000000149011612 of 0.1."""
    if not isinstance(value, float) or not abs(value) < 1e38 or value.is_integer():
        return False
    return float(np.float32(value)) == value and float(str(np.float32(value))) == number


def _number(text: str) -> float | None:
    for read in (int, float):
        try:
            return read(text)
        except ValueError:
            pass
    return _TRUTHS.get(text.lower())


class Listed(NamedTuple):
    episode: Episode
    columns: dict[str, Any]  # Those of `episode_table` that are no attrs.


def partition_named(buf: Buffer, text: str | None) -> int | str | None:
    """On a command line, the partition 7 is written as the partition "7" is."""
    if text is None or text in buf.partitions:
        return text
    return next((name for name in buf.partitions if str(name) == text), text)


def as_saved(buf: Buffer, partition: int | str | None = None) -> list[Episode]:
    """Opening a store may cut the episodes that its writer had not ended. Here they are still running."""
    engine, episodes = engine_of(buf), buf.episodes(partition)
    lasts = engine.reader.places_or_padding(np.array([episode.ids[-1] for episode in episodes], np.int64))
    cut = [
        each.index << ROW_BITS | last
        for each in engine.table.partitions
        for last in each.streams.interrupted()
    ]
    for k in np.flatnonzero(np.isin(lasts, cut)).tolist():
        episodes[k] = replace(episodes[k], ended=False, complete=False)
    return episodes


def chosen(buf: Buffer, partition: int | str | None, conditions: Sequence[Condition]) -> list[Listed]:
    """The episodes that meet every condition."""
    if partition is not None and partition not in buf.partitions:
        known = ", ".join(map(repr, list(buf.partitions)[:_NAMES_LISTED])) or "none"
        raise ValueError(f"There are no rows in the partition {partition!r}. The partitions are: {known}.")
    episodes, columns = as_saved(buf, partition), buf.episode_table(partition)
    columns["complete"] = np.array([episode.complete for episode in episodes], bool)
    attrs = list(dict.fromkeys(name for episode in episodes for name in episode.attrs))
    own = {name: values.tolist() for name, values in list(columns.items())[: len(columns) - len(attrs)]}
    attr_of = {column: name for name, column in attr_column_names(own, attrs).items()}
    kept = np.ones(len(episodes), bool)
    for condition in conditions if episodes else ():
        if condition.name not in columns:
            known = ", ".join(list(columns)[:_NAMES_LISTED])
            raise ValueError(f"No episode has {condition.name!r}. They have: {known}.")
        values = own.get(condition.name) or [each.attrs.get(attr_of[condition.name]) for each in episodes]
        outcomes = [condition.holds(value) for value in values]
        if all(outcome is None for outcome in outcomes):
            example = next((value for value in values if value is not None), None)
            raise ValueError(
                f"{''.join(condition)!r} cannot be checked: "
                f"{condition.name!r} has values such as {short(example)}."
            )
        kept &= np.array(outcomes, bool)
    return [
        Listed(episodes[k], {name: values[k] for name, values in own.items()})
        for k in np.flatnonzero(kept).tolist()
    ]


def as_json(listed: list[Listed]) -> list[dict[str, Any]]:
    return [
        {name: None if value != value else outline(value) for name, value in columns.items()}
        | {"ended": episode.ended, "attrs": outline(episode.attrs, in_full=True)}
        for episode, columns in listed
    ]


def show(listed: list[Listed]) -> None:
    attrs = list(dict.fromkeys(name for episode, _ in listed for name in episode.attrs))
    rows = [
        (
            str(columns["first_id"]),
            str(episode.partition),
            str(episode.stream),
            f"{len(episode):,}",
            "-" if math.isnan(columns["return"]) else words.number(columns["return"]),
            words.state(episode),
            *(short(episode.attrs[name]) if name in episode.attrs else "-" for name in attrs),
        )
        for episode, columns in listed
    ]
    if rows:
        table(
            [("first_id", "partition", "stream", "length", "return", "state", *attrs), *rows], right=(0, 3, 4)
        )
    held = sum(len(episode) for episode, _ in listed)
    say(f"{words.count(len(listed), 'episode')}, {words.count(held, 'row')}.")
