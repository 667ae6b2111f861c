"""What is fixed about a ring: its size, its fields and their roles. Compilers treat all of it as constant."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaydb._roles import ENDING_ROLES
from replaydb._store.format.plan import Plan
from replaydb._store.format.teams import Flag
from replaydb.errors import SchemaError
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.schema import is_lossy, is_object, is_ragged, plain_key

Keys = tuple[int | str, ...]

_SMALL_BYTES = 1024


class Column(NamedTuple):
    keys: Keys
    shape: tuple[int, ...]
    dtype: str  # On the device. A store holds the floats that NumPy lacks as float32.

    @property
    def name(self) -> str:
        return name_of(self.keys)

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype("float32" if _is_foreign(self.dtype) else self.dtype)

    @property
    def row_bytes(self) -> int:
        narrow = 2 if self.dtype == "bfloat16" else 1
        return math.prod(self.shape) * (narrow if _is_foreign(self.dtype) else self.stored_dtype.itemsize)


class Layout(NamedTuple):
    """Fields are known by their positions in `columns`.

    Attributes:
        capacity: In rows: a whole number of steps.
        has_gaps: Some slots may hold no row, so that even a uniform draw has to look at which.
        blocks: The fields that each array holds. One alone keeps its shape; several lie side by side.
        places: For each field, its block's number; and its first column there, unless it is alone.
        flags: Those that end an episode.
        pairs: Each x, its next x, and the dtype in which the two are compared.
        from_last: The fields that `NStep` takes from its last step.
        agents_end_apart: The flags are by agent. The store then finds the episodes, and the ring does not.
        fits_numpy: NumPy has every field's dtype.
    """

    capacity: int
    num_envs: int
    sampler: Prioritized | None
    has_gaps: bool
    columns: tuple[Column, ...]
    blocks: tuple[tuple[int, ...], ...]
    places: tuple[tuple[int, int | None], ...]
    flags: tuple[Flag, ...]
    first_flags: tuple[Flag, ...]
    pairs: tuple[tuple[int, int, str], ...]
    episode: tuple[int, ...]
    rewards: tuple[int, ...]
    discounts: tuple[int, ...]
    from_last: tuple[int, ...]
    agents_end_apart: bool
    fits_numpy: bool

    @property
    def bytes_needed(self) -> int:
        own = 4 + (8 if self.sampler else 0)
        return self.capacity * (own + sum(column.row_bytes for column in self.columns))

    def block_shape(self, block: tuple[int, ...]) -> tuple[int, ...]:
        shapes = [self.columns[index].shape for index in block]
        return shapes[0] if len(block) == 1 else (sum([math.prod(shape) for shape in shapes]),)

    def parted(self, fields: Iterable[int], read: Callable[[int], Any]) -> dict[int, Any]:
        """These fields' values. `read` gives the rows of the block with a number."""
        found, blocks = {}, {}
        for index in fields:
            (number, start), shape = self.places[index], self.columns[index].shape
            if number not in blocks:
                blocks[number] = read(number)
            found[index] = rows = blocks[number]
            if start is not None:
                found[index] = rows[..., start : start + math.prod(shape)].reshape(*rows.shape[:-1], *shape)
        return found

    def ordered(self, given: Mapping[Keys, Any]) -> list[Any]:
        if len(given) != len(self.columns) or not all(column.keys in given for column in self.columns):
            raise SchemaError(
                f"the rows have the fields {[name_of(keys) for keys in given]}, but the buffer has "
                f"{[column.name for column in self.columns]}"
            )
        return [given[column.keys] for column in self.columns]


def nested(columns: Sequence[Column], values: Sequence[Any]) -> dict[Any, Any]:
    fields: dict[Any, Any] = {}
    for column, value in zip(columns, values, strict=True):
        node = fields
        for key in column.keys[:-1]:
            node = node.setdefault(key, {})
        node[column.keys[-1]] = value
    return fields


def name_of(keys: Keys) -> str:
    return "/".join([str(key) for key in keys])


def _is_foreign(dtype: str) -> bool:
    return dtype == "bfloat16" or dtype.startswith(("float8", "float4"))


def layout_of(
    plan: Plan, dtypes: Mapping[str, str], capacity: int, num_envs: int, sampler: Prioritized | None,
    has_gaps: bool, packs: bool,
) -> Layout:  # fmt: skip
    """`dtypes` are those on the device, by flat name, where they may differ from the plan's."""
    columns = tuple(_columns_of(plan, dtypes))
    blocks = _blocks_of(columns) if packs else tuple((index,) for index in range(len(columns)))
    roles, teams = plan.roles, plan.teams
    pairs = {(each.current, each.following): each.dtype.name for each in plan.comparisons}
    pairs |= {(c.index, c.partner): c.dtype.name for c in plan.columns if c.is_compared and not c.is_next}
    pairs |= {(a, b): columns[a].dtype for a, b in pairs if columns[a].dtype == columns[b].dtype}
    has_rewards = len(roles.reward) == len(roles.under("reward"))
    return Layout(
        capacity,
        num_envs,
        sampler,
        has_gaps,
        columns,
        blocks,
        _places_in(blocks, columns),
        tuple(teams.row_flags),
        tuple(teams.first_flags),
        tuple((*pair, dtype) for pair, dtype in pairs.items()),
        tuple(roles.columns["episode"]),
        tuple(roles.reward if has_rewards else ()),
        tuple(roles.columns["discount"]),
        tuple(sorted((roles.following.keys() | roles.under(*ENDING_ROLES)) - set(roles.reward))),
        teams.end_apart,
        not any(_is_foreign(column.dtype) for column in columns),
    )


def _blocks_of(columns: Sequence[Column]) -> tuple[tuple[int, ...], ...]:
    """Small fields of one dtype share an array, so that a sampled row is one visit to memory."""
    blocks: dict[int | str, list[int]] = {}
    for index, column in enumerate(columns):
        blocks.setdefault(column.dtype if 0 < column.row_bytes <= _SMALL_BYTES else index, []).append(index)
    return tuple(map(tuple, blocks.values()))


def _places_in(
    blocks: Sequence[tuple[int, ...]], columns: Sequence[Column]
) -> tuple[tuple[int, int | None], ...]:
    places: dict[int, tuple[int, int | None]] = {}
    for number, block in enumerate(blocks):
        start = 0
        for index in block:
            places[index] = number, start if len(block) > 1 else None
            start += math.prod(columns[index].shape)
    return tuple(places[index] for index in range(len(columns)))


def _columns_of(plan: Plan, dtypes: Mapping[str, str]) -> Iterator[Column]:
    if plan.teams.has_presence:
        raise SchemaError("the store has agents that come and go, which a DeviceBuffer cannot hold")
    for path, name, field in zip(plan.schema.paths, plan.schema.names, plan.schema.fields, strict=True):
        if is_object(field) or is_ragged(field):
            raise not_an_array(name, "holds objects" if is_object(field) else "varies in length")
        if is_lossy(field):
            raise SchemaError(
                f"the store compresses {name!r} with loss, so a DeviceBuffer could not resume from it exactly"
            )
        keys: Any = tuple(map(plain_key, path))
        yield Column(keys, tuple(n or 0 for n in field.shape or ()), dtypes.get(name, field.dtype.name))


def not_an_array(name: str, why: str) -> SchemaError:
    return SchemaError(
        f"field {name!r} {why}, and a DeviceBuffer holds only arrays of numbers with fixed shapes. Pad it, "
        "or use rdb.Buffer"
    )


def check_dtype(column: Column) -> None:
    if column.dtype != "bool" and column.dtype not in _NUMBERS and not _is_foreign(column.dtype):
        raise SchemaError(f"field {column.name!r} is {column.dtype}, which a store cannot hold. Cast it")


def check_shape(name: str, found: tuple[int, ...], num_envs: int, own: tuple[int, ...] | None = None) -> None:
    if found[:1] != (num_envs,):
        raise SchemaError(
            f"{name} has shape {found}, but its first axis must be the buffer's num_envs, which is {num_envs}"
        )
    if own is not None and found[1:] != own:
        raise SchemaError(f"{name} has shape {found}, but the buffer holds {(num_envs, *own)} for each step")


def check_cast(column: Column, dtype: str) -> None:
    """Values cannot be looked at on a device, so only their dtype can show that a cast keeps them."""
    if dtype == "bool" or ("float" in column.dtype and "complex" not in dtype):
        return
    if _is_foreign(dtype) or (dtype, column.dtype) not in _SAFE_CASTS:
        raise SchemaError(
            f"field {column.name!r} holds {column.dtype}, and a cast from {dtype} could change its values. "
            "Cast it yourself"
        )


_NUMBERS = [np.dtype(code).name for code in "bhiqBHIQefdFD"]
_SAFE_CASTS = frozenset((a, b) for a in _NUMBERS for b in _NUMBERS if np.can_cast(a, b))
