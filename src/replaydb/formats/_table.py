"""Reads a flat dataset: named arrays with a row for each step, and episodes laid end to end."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._names import ROLE_NAMES
from replaydb._roles import Declared, checked_roles, holds_flags
from replaydb.formats._columns import FLAGS, STANDARD_NAMES, find_roles, leaves, nest, raised, renamed, top
from replaydb.formats._source import Block, FormatError, Source, rows_per_block, warn
from replaydb.formats._steps import Steps, add_next_observations, mark_episodes, renamed_roles, role_names
from replaydb.formats._table_attrs import ATTR_PREFIXES, EPISODE_COLUMN, Attrs, attrs_by_run, read_attrs
from replaydb.schema import PRESENCE, Field

METADATA = "metadata/"
# What an export adds where the fields alone do not say it.
OWN = "replaydb/"
GAP_COLUMN = OWN + "gap"
PARTITION_COLUMN = OWN + "partition"
PARTITION_NAMES = OWN + "partition_names"
ROLES = OWN + "roles"
PRESENCE_COLUMN = OWN + "agents"
AGENT_NAMES = OWN + "agent_names"
SHAPES = OWN + "shapes/"

_METADATA_BYTES = 256 << 20
# Imports have always taken arrays of these names as they are, so they are neither reshaped nor refused.
_UNCHECKED = ("terminateds", "termination", "truncateds", "truncation", "is_last", "episode_terminals")


@dataclass(frozen=True)
class FileArray:
    """An array in a file. `take(n)` gives its next n rows, or its one value if it has no axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    take: Callable[[int], Any]
    declared: Field | None = None

    @classmethod
    def of(cls, array: Any, declared: Field | None = None) -> "FileArray":
        """Over anything that can be sliced."""
        position = 0

        def take(n: int) -> Any:
            nonlocal position
            position += n
            return array[position - n : position] if array.shape else array[()]

        return cls(tuple(array.shape), array.dtype, take, declared)

    def whole(self) -> Any:
        return self.take(self.shape[0] if self.shape else 1)


def read_table(
    path: Path,
    columns: Mapping[str, FileArray],
    *,
    standard_names: bool,
    max_episode_steps: int | None,
    add_next: bool,
    declared_roles: Declared,
) -> Source:
    if max_episode_steps is not None and (
        int(max_episode_steps) != max_episode_steps or max_episode_steps < 1
    ):
        raise ValueError(f"max_episode_steps must be a whole number above 0, not {max_episode_steps!r}.")
    columns = _with_ragged_joined(path, columns)
    partitions = _partition_names(path, columns)
    declared_roles = {**_exported_roles(path, columns.pop(ROLES, None)), **declared_roles}
    if presences := _presences(path, columns.pop(AGENT_NAMES, None), columns.pop(PRESENCE_COLUMN, None)):
        columns |= {f"{PRESENCE}/{agent}": FileArray.of(own) for agent, own in presences.items()}
        declared_roles = {**declared_roles, "agents": [*(declared_roles.get("agents") or ()), *presences]}
    attr_names = [name for name in columns if name.startswith(ATTR_PREFIXES)]
    attrs = read_attrs(path, {name: plain(columns.pop(name).whole()) for name in attr_names})
    count, per_step, metadata = _sort_columns(path, columns, declared_roles)
    roles = find_roles(per_step, declared_roles)
    if "/" in roles.get("next_obs", "") and not _are_alike(per_step, roles.get("obs"), roles["next_obs"]):
        del roles["next_obs"]
    declared = {name: field for name, column in per_step.items() if (field := _declaration(column))}
    one_more = [name for name, column in per_step.items() if column.shape[0] > count]
    steps = _read_steps(path, per_step, count, strict_roles(roles, declared_roles))
    first = list(itertools.islice(steps, 1))
    roles = _without_false_flags(roles, declared_roles, first[0].rows if first else {})
    steps = itertools.chain(first, steps)
    if add_next and "obs" not in roles:
        raise FormatError(f"{path} has no observations to take the next ones from. Leave out add_next.")
    derive = add_next and "next_obs" not in roles and not one_more
    if derive or one_more:
        roles["next_obs"] = "next_" + roles["obs"]
        declared |= {"next_" + name: declared[name] for name in leaves(declared, roles["obs"])}
    if max_episode_steps is None and _hides_time_limits(per_step, roles, derive):
        warn(
            f"{path} has no timeouts and no next observations, so an episode that reached a time limit is "
            "joined to the one after it. If the environment has a limit, pass max_episode_steps "
            "(--max-episode-steps)."
        )
    if (max_episode_steps or derive) and "truncated" not in roles:
        roles["truncated"] = "truncated" if roles.get("terminated") == "terminated" else "timeouts"
    steps = mark_episodes(steps, roles, max_episode_steps)
    if derive:
        steps = add_next_observations(steps, roles)
    names = role_names(roles, per_step) if standard_names else {}
    return Source(
        (_block(path, part, names, partitions, attrs) for part in steps if part.count),
        rows=count,
        fields={renamed(name, names): field for name, field in declared.items()},
        meta={"metadata": nest(metadata)} if metadata else None,
        roles=renamed_roles(declared_roles, names),
    )


def strict_roles(roles: Mapping[str, str], declared: Declared) -> dict[str, str]:
    """Those whose arrays have to be as the role needs them."""

    def is_checked(role: str, name: str) -> bool:
        if role in declared or role not in ROLE_NAMES:
            return role in declared or "/" not in name
        return name in ROLE_NAMES[role] and name not in _UNCHECKED

    return {role: name for role, name in roles.items() if role in STANDARD_NAMES and is_checked(role, name)}


def _are_alike(columns: Mapping[str, FileArray], *heads: str | None) -> bool:
    first, second = (
        [(columns[n].shape, _declaration(columns[n])) for n in leaves(columns, h)] for h in heads
    )
    return first == second


def _without_false_flags(
    roles: dict[str, str], declared: Declared, rows: Mapping[str, Any]
) -> dict[str, str]:
    def are_flags(role: str) -> bool:
        values = (rows[name] for name in leaves(rows, roles[role]))
        return all(isinstance(own, np.ndarray) and holds_flags(own) for own in values)

    guessed = {*FLAGS, "first"} - declared.keys()
    return {role: name for role, name in roles.items() if role not in guessed or are_flags(role)}


def _hides_time_limits(
    columns: Mapping[str, FileArray], roles: Mapping[str, str], derived_next: bool
) -> bool:
    shown = roles.keys() & {"truncated", "done", "first", "episode"} or (
        "next_obs" in roles and not derived_next
    )
    return "terminated" in roles and not shown and GAP_COLUMN not in columns


def _sort_columns(
    path: Path, columns: Mapping[str, FileArray], declared: Declared
) -> tuple[int, dict[str, FileArray], dict[str, Any]]:
    """The number of steps, the columns with a row for each, and the values of the others."""
    arrays = {
        name: column for name, column in columns.items() if column.shape and not name.startswith(METADATA)
    }
    if not arrays:
        raise FormatError(f"{path} holds no array with a row for each step.")
    roles = find_roles(arrays, declared)
    needed = leaves(arrays, *strict_roles(roles, declared).values())
    counted = [name for role in ("reward", "action", "obs") for name in leaves(arrays, roles.get(role))]
    lengths = Counter(arrays[name].shape[0] for name in counted[:1] or arrays)
    count = max(lengths, key=lambda length: (lengths[length], length))
    per_step, metadata, room = {}, {}, _METADATA_BYTES
    for name, column in columns.items():
        length = column.shape[0] if name in arrays else None
        has_final = top(name) == roles.get("obs") and "next_obs" not in roles and length == count + 1
        if column.dtype.kind not in "biufcSUO":
            warn(f"{name!r} in {path} was left out: a field cannot hold its dtype, {column.dtype}.")
        elif length == count or has_final:
            per_step[name] = column
        elif length is not None and (name in needed or name.startswith((OWN, PRESENCE))):
            raise FormatError(
                f"{name!r} in {path} has {length:,} rows, but {(counted or ['the rest'])[0]!r} has "
                f"{count:,}. Each needs one row for each step."
            )
        elif (size := math.prod(column.shape) * column.dtype.itemsize) > room:
            warn(f"{name!r} in {path} was left out: it has no row for each step, and is too large for meta.")
        elif name != PARTITION_NAMES:
            room -= size
            metadata[name.removeprefix(METADATA)] = plain(column.whole())
            if length is not None:
                warn(
                    f"{name!r} in {path} has {length:,} rows, not {count:,}, so it went to the store's meta."
                )
    if len({per_step[name].shape[0] for name in leaves(per_step, roles.get("obs"))}) > 1:
        raise FormatError(f"The parts of {roles['obs']!r} in {path} differ in length.")
    return count, per_step, metadata


def plain(value: Any) -> Any:
    """Text as `str` and arrays of text or objects as lists, which object fields and meta can hold."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "SUO":
        value = value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def _declaration(column: FileArray) -> Field | None:
    return column.declared or (Field(dtype=object) if column.dtype.kind in "SUO" else None)


def _read_steps(
    path: Path, columns: Mapping[str, FileArray], count: int, roles: Mapping[str, str]
) -> Iterator[Steps]:
    row_bytes = sum(math.prod(column.shape[1:]) * column.dtype.itemsize for column in columns.values())
    size = rows_per_block(row_bytes)
    if any(column.dtype.kind == "O" for column in columns.values()):
        size = min(size, 256)  # the size of such rows is unknown
    flags = leaves(columns, *(roles.get(role) for role in FLAGS))
    scalars = flags + leaves(columns, roles.get("reward"))
    following = {name: plain(column.take(1)) for name, column in columns.items() if column.shape[0] > count}
    for start in range(0, count, size):
        n = min(size, count - start)
        rows = {name: plain(column.take(n)) for name, column in columns.items()}
        for name, previous in following.items():
            after = rows["next_" + name] = rows[name]
            rows[name] = (
                previous + after[:-1] if isinstance(after, list) else np.concatenate([previous, after[:-1]])
            )
            following[name] = after[-1:]
        for name in scalars:
            if columns[name].shape[1:] == (1,) and isinstance(rows[name], np.ndarray):
                rows[name] = rows[name][:, 0]
        for name in flags:
            rows[name] = _as_flags(path, name, rows[name], start)
        gaps = np.array(rows.pop(GAP_COLUMN, np.zeros(n)), np.bool_)
        yield Steps(rows, n, gaps, np.zeros(n, np.bool_))


def _as_flags(path: Path, name: str, values: Any, start: int) -> Any:
    if isinstance(values, list) and all(isinstance(own, np.ndarray) and own.dtype == bool for own in values):
        return values  # Of a team whose size varies.
    if isinstance(values, list) or not values.size:
        raise FormatError(f"{name!r} in {path} must hold flags: booleans, or the numbers 0 and 1.")
    wrong = np.argwhere((values != 0) & (values != 1) & (values == values))
    if len(wrong):
        raise FormatError(
            f"{name!r} in {path} holds {values[tuple(wrong[0])]} in row {start + wrong[0][0]}. "
            "A flag must be 0 or 1; if this is a discount or a mask, give it another name, or say so with "
            "roles=."
        )
    return raised(values, len(values)).reshape(values.shape)


def _with_ragged_joined(path: Path, columns: Mapping[str, FileArray]) -> dict[str, FileArray]:
    joined = dict(columns)
    for key in columns:
        name = key.removeprefix(SHAPES)
        if name != key and name in joined:
            joined[name] = _ragged(path, name, joined[name], np.asarray(joined.pop(key).whole()))
    return joined


def _ragged(path: Path, name: str, values: FileArray, shapes: NDArray[Any]) -> FileArray:
    usable = shapes.ndim == 2 and shapes.dtype.kind in "iu" and shapes.size and (shapes >= 0).all()
    if not usable or values.shape != (float(shapes.prod(axis=1, dtype=np.float64).sum()),):
        raise FormatError(f"{SHAPES + name!r} in {path} does not match the values in {name!r}.")
    remaining = FileArray.of(shapes)

    def take(n: int) -> list[NDArray[Any]]:
        block = remaining.take(n)
        ends = np.cumsum(block.prod(axis=1))
        parts = np.split(plain(values.take(int(ends[-1]))), ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, block, strict=True)]

    varies = (shapes != shapes[0]).any(axis=0)
    varies[0] |= not varies.any()
    shape = tuple(None if free else int(length) for free, length in zip(varies, shapes[0], strict=True))
    return FileArray((len(shapes),), np.dtype(object), take, Field(shape=shape, dtype=values.dtype.name))


def _partition_names(path: Path, columns: Mapping[str, FileArray]) -> list[int | str] | None:
    if PARTITION_COLUMN not in columns:
        return None
    try:
        names = json.loads(plain(columns[PARTITION_NAMES].whole()))
    except (KeyError, TypeError, ValueError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, int | str) for name in names):
        raise FormatError(f"{PARTITION_NAMES!r} in {path} must be a JSON list of the partitions' names.")
    return names


def _exported_roles(path: Path, column: FileArray | None) -> Declared:
    try:
        return {} if column is None else checked_roles(json.loads(plain(column.whole())))
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{ROLES!r} in {path} must be a JSON object of roles: {error}.") from None


def _presences(path: Path, names: FileArray | None, column: FileArray | None) -> dict[str, NDArray[np.uint8]]:
    if column is None:
        return {}
    try:
        agents = json.loads(plain(names.whole())) if names else None
    except (TypeError, ValueError, RecursionError):
        agents = None
    is_list = isinstance(agents, list) and all(isinstance(agent, str) for agent in agents)
    if not agents or not is_list or column.shape[1:] != (len(agents),) or column.dtype != np.uint8:
        raise FormatError(
            f"{PRESENCE_COLUMN!r} in {path} must have a column of uint8 for each of {AGENT_NAMES!r}."
        )
    return dict(zip(agents, column.whole().T, strict=True))


def _block(
    path: Path,
    steps: Steps,
    names: Mapping[str, str],
    partitions: list[int | str] | None,
    attrs: Mapping[int, Attrs],
) -> Block:
    rows = {renamed(name, names): values for name, values in steps.rows.items()}
    partition: Any = 0
    if partitions is not None:
        codes = np.asarray(rows.pop(PARTITION_COLUMN))
        if (
            codes.ndim != 1
            or codes.dtype.kind not in "iu"
            or codes.min() < 0
            or codes.max() >= len(partitions)
        ):
            raise FormatError(f"{PARTITION_COLUMN!r} in {path} must hold indices into {PARTITION_NAMES!r}.")
        partition = [partitions[code] for code in codes.tolist()]
    runs = attrs_by_run(path, rows.pop(EPISODE_COLUMN), attrs) if attrs and EPISODE_COLUMN in rows else []
    return Block(nest(rows), steps.count, partition=partition, marks=steps.marks(), attrs=runs)
