"""`replaydb info`: what a store holds, from its manifest alone."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaydb.buffer import Buffer, engine_of
from replaydb.cli import _wording as words
from replaydb.cli._terminal import say, table
from replaydb.sampling.samplers.mixture import Mixture
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.schema import has_default

_LISTED = 20
_LONGEST_VALUE = 60


def loaded_number(buf: Buffer) -> int | None:
    """The checkpoint that `buf` shows, which is not the newest if that is damaged."""
    loaded = engine_of(buf).checkpoints.latest
    return loaded.number if loaded else None


def _described(sampler: Sampler) -> dict[str, Any]:
    if isinstance(sampler, Mixture):
        parts = [_described(part) | {"share": share} for part, share in sampler.shares.items()]
        return {"type": "Mixture", "parts": parts}
    return {"type": type(sampler).__name__, **vars(sampler)}


def as_json(buf: Buffer, store: str) -> dict[str, Any]:
    stats = buf.stats()
    limits = buf.partition_capacity
    return {
        "store": store,
        "checkpoint": loaded_number(buf),
        **stats,
        "sampler": buf.sampler and _described(buf.sampler),
        "evict": buf.evict,
        "evict_by": buf.evict_by,
        "roles": buf.roles,
        "attrs": _attr_names(buf),
        "fields": {
            name: {
                "shape": list(field.shape or ()),
                "dtype": str(np.dtype(field.dtype)),
                "mutable": field.mutable,
                "stack_axis": field.stack_axis,
                "stack_size": field.stack_size,
                "compress": field.compress,
                "shared": field.shared,
            }
            | ({"default": outline(field.default)} if has_default(field) else {})
            for name, field in buf.fields.items()
        },
        # A list, because the names 1 and "1" would be the same key.
        "partitions": [
            {
                "name": name,
                "rows": rows,
                "capacity": limits.get(name) if isinstance(limits, Mapping) else limits,
            }
            for name, rows in buf.partitions.items()
        ],
        "checkpoints": [
            {"number": kept.number, "time": kept.time, "rows": kept.rows, "pinned": kept.pinned}
            for kept in buf.checkpoints
        ],
        "meta": outline(buf.meta),
    }


def show(buf: Buffer, store: str) -> None:
    stats = buf.stats()
    rows = len(buf)
    limit = "no limit" if buf.capacity is None else f"capacity {buf.capacity:,}"
    per_row = f", {words.size(stats['data_bytes'] / rows)} a row" if rows else ""
    number, attrs = loaded_number(buf), _attr_names(buf)
    say(f"{store}, " + (f"checkpoint {number}" if number else "no checkpoint yet"))
    table(
        [
            (
                "Rows",
                f"{rows:,} ({limit}; {stats['added']:,} added, {stats['evicted']:,} {how_rows_went(buf)})",
            ),
            ("Episodes", f"{stats['episodes']:,} begun in {words.count(stats['streams'], 'stream')}"),
            ("Size", f"{words.size(stats['disk_bytes'])} on disk{per_row}"),
            ("Sampler", "uniform" if buf.sampler is None else repr(buf.sampler)),
            ("Eviction", f"{buf.evict.replace('_', ' ')}, by {buf.evict_by}"),
            *[("Attrs", _clipped_list(attrs))] * bool(attrs),
        ]
    )
    _section(
        "Fields",
        [
            (name, str(np.dtype(field.dtype)), words.shape(field), ", ".join(words.traits(field)))
            for name, field in buf.fields.items()
        ],
        listed=len(buf.fields),
    )
    _section("Roles", _role_lines(buf.roles), listed=len(buf.fields))
    largest_first = sorted(buf.partitions.items(), key=lambda item: -item[1])
    _section(
        "Partitions",
        [(str(name), words.count(n, "row"), f"{n / rows:.1%}") for name, n in largest_first],
        right=(1, 2),
    )
    _section(
        "Checkpoints",
        [
            (str(kept.number), words.moment(kept.time), words.count(kept.rows, "row"), "pinned" * kept.pinned)
            for kept in reversed(buf.checkpoints)
        ],
        right=(0, 2),
    )
    _section("Meta", meta_lines(buf.meta))


def how_rows_went(buf: Buffer) -> str:
    """One count holds both."""
    return "evicted or removed" if engine_of(buf).table.is_curated else "evicted"


def _attr_names(buf: Buffer) -> list[str]:
    return list(engine_of(buf).contents.journals.attrs.names)


def _clipped_list(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)


def _role_lines(roles: Mapping[str, Any]) -> list[tuple[str, str]]:
    def text(fields: Any) -> str:
        if isinstance(fields, Mapping):
            return _clipped_list([f"{current} -> {following}" for current, following in fields.items()])
        return fields if isinstance(fields, str) else _clipped_list(list(map(str, fields)))

    return [(role, text(fields)) for role, fields in roles.items() if fields]


def _section(title: str, rows: list[Any], *, listed: int = _LISTED, right: tuple[int, ...] = ()) -> None:
    if not rows:
        return
    say()
    say(title)
    table(rows[:listed], right=right)
    if len(rows) > listed:
        say(f"  and {len(rows) - listed:,} more; --json lists them all")


def outline(value: Any, *, in_full: bool = False) -> Any:
    """`value` as strict JSON. Bytes are only described, as are arrays and long lists unless `in_full`."""
    if in_full and isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 and value.dtype.kind in "biuf":
        value = float(value) if value.dtype.kind == "f" else value.item()
    if isinstance(value, Mapping):
        return {str(key): outline(item, in_full=in_full) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if len(value) > _LISTED and not in_full:
            return f"<{len(value):,} items>"
        return [outline(item, in_full=in_full) for item in value]
    if isinstance(value, np.ndarray):
        return f"<{value.dtype} array of shape {value.shape}>"
    if isinstance(value, bytes):
        return f"<{words.count(len(value), 'byte')}>"
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def meta_lines(meta: Any) -> list[tuple[str, str]]:
    """A key and a short value for each entry of a checkpoint's meta."""
    entries = outline(meta)
    if not isinstance(entries, dict):
        entries = {"meta": entries}
    return [(key, _clipped(str(value))) for key, value in entries.items()]


def short(value: Any) -> str:
    """An attr's value, for a table's cell."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and len(value) <= _LISTED:
        return _clipped(f"[{', '.join(map(short, value))}]")
    value = outline(value)
    return words.number(value) if isinstance(value, float) else _clipped(str(value))


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
