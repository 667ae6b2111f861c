"""Episodes' attrs as arrays of a flat dataset, each with an entry for an episode."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from replaydb import _attrs
from replaydb.formats._source import FormatError, warn

EPISODE_COLUMN = "replaydb/episode"  # For each row: the number of its episode.
_PLAIN, _JSON = "replaydb/attrs/", "replaydb/json_attrs/"
_OWNERS = "replaydb/attr_episodes/"  # For an attr that some episodes lack: those that have it.
ATTR_PREFIXES = _PLAIN, _JSON, _OWNERS

Attrs = Mapping[str, Any]


def attr_arrays(each: Sequence[Attrs]) -> Iterator[tuple[str, NDArray[Any]]]:
    left_out = []
    for name in dict.fromkeys(name for attrs in each for name in attrs):
        owners = [k for k, attrs in enumerate(each) if name in attrs]
        found = _as_array([each[k][name] for k in owners])
        if found is None or not _is_text(name.replace("\0", "")) or not name:
            left_out.append(name)
            continue
        key = re.sub(r"[%/\\\0]|^\.", lambda match: f"%{ord(match[0]):02X}", name)  # It is part of a path.
        yield found[0] + key, found[1]
        if len(owners) < len(each):
            yield _OWNERS + key, np.array(owners, np.int64)
    if left_out:
        warn(f"Left out the attrs {', '.join(map(repr, left_out))}: neither an array nor JSON can hold them.")


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value)


def _as_array(values: list[Any]) -> tuple[str, NDArray[Any]] | None:
    """With the prefix of its name."""
    if all(map(_is_text, values)):
        return _PLAIN, np.array(values)
    if all(value is not None for value in values) and (array := _attrs.column(values)).dtype.kind != "O":
        return _PLAIN, array
    try:
        return _JSON, np.array([json.dumps(value, default=_listed) for value in values])
    except (TypeError, ValueError):
        return None


def _listed(value: Any) -> Any:
    if (
        isinstance(value, np.ndarray | np.generic)
        and value.dtype.kind in "biufU"
        and value.dtype != np.longdouble
    ):
        return value.tolist()
    raise TypeError


def read_attrs(path: Path, arrays: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """By episode, from the arrays under `ATTR_PREFIXES`. Text comes as lists."""
    by_episode: dict[int, dict[str, Any]] = {}
    for name, values in arrays.items():
        prefix = next(filter(name.startswith, ATTR_PREFIXES))
        if prefix == _OWNERS:
            continue
        key = name.removeprefix(prefix)
        try:
            owners = np.asarray(arrays.get(_OWNERS + key, np.arange(len(values), dtype=np.int64)))
            for owner, value in zip(owners.astype(np.int64, casting="safe"), values, strict=True):
                own = by_episode.setdefault(int(owner), {})
                own[unquote(key)] = json.loads(value) if prefix == _JSON else value
        except (TypeError, ValueError, RecursionError) as error:
            raise FormatError(
                f"{name!r} in {path} does not hold an attr for each episode: {error}."
            ) from None
    return by_episode


def attrs_by_run(path: str, numbers: Any, by_episode: Mapping[int, Attrs]) -> list[tuple[slice, Attrs]]:
    """For a block of `EPISODE_COLUMN`."""
    numbers = np.asarray(numbers)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise FormatError(f"{EPISODE_COLUMN!r} in {path} must hold a whole number for each row.")
    firsts = np.flatnonzero(np.r_[True, numbers[1:] != numbers[:-1]]).tolist()
    runs = zip(map(slice, firsts, [*firsts[1:], None]), numbers[firsts].tolist(), strict=True)
    return [(rows, by_episode[number]) for rows, number in runs if number in by_episode]
