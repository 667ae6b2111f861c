"""Sums up the episodes' attrs, and picks some episodes to list with theirs."""

from collections import Counter
from typing import Any

import numpy as np

from replaydb._engine.episodes import Episode
from replaydb.cli import _wording as words
from replaydb.cli._info import short
from replaydb.formats._columns import row_number

_MOST_ATTRS, _MOST_COLUMNS, _MOST_VALUES, _MOST_EPISODES = 60, 8, 5, 50


def section(episodes: list[Episode]) -> dict[str, Any] | None:
    annotated = [episode for episode in episodes if episode.attrs]
    values: dict[str, list[Any]] = {}
    for episode in annotated:
        for name, value in episode.attrs.items():
            values.setdefault(name, []).append(value)
    if not values:
        return None
    columns = list(values)[:_MOST_COLUMNS]
    return {
        "annotated": len(annotated),
        "summaries": [_summary(name, own) for name, own in list(values.items())[:_MOST_ATTRS]],
        "unlisted": max(len(values) - _MOST_ATTRS, 0),
        "columns": columns,
        "listed": [
            {
                "partition": episode.partition,
                "first_row": row_number(episode.ids[0]),
                "length": len(episode),
                "state": words.state(episode),
                "cells": [short(episode.attrs[name]) if name in episode.attrs else None for name in columns],
            }
            for episode in annotated[-_MOST_EPISODES:]
        ],
    }


def _summary(name: str, values: list[Any]) -> dict[str, Any]:
    """A range for many numbers, and else the commonest values."""
    counts = Counter(map(short, values))
    summary = {
        "name": name,
        "episodes": len(values),
        "range": None,
        "commonest": counts.most_common(_MOST_VALUES),
    }
    if len(counts) > _MOST_VALUES and all(
        isinstance(v, int | float | np.integer | np.floating) for v in values
    ):
        numbers = (value.item() if isinstance(value, np.generic) else value for value in values)
        finite = np.array([number for number in numbers if -1e300 < number < 1e300], np.float64)
        if len(finite):
            summary["range"] = finite.min(), finite.mean(), finite.max()
    return summary | {"others": max(len(counts) - _MOST_VALUES, 0)}
