"""What an exporter is given: a buffer's rows, one whole episode after another."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import Episode
from replaydb.buffer import Buffer
from replaydb.errors import NotEnoughRows, SchemaError
from replaydb.formats._columns import find_roles, read_flat, renamed, stored_endings, top
from replaydb.formats._source import rows_per_block
from replaydb.schema import Field, is_object, is_ragged


class Excerpt:
    """The rows and fields to export. `advance` counts progress, as one for each field of each row."""

    def __init__(
        self, buf: Buffer, partition: int | str | None, fields: Sequence[str] | None, exclude: Sequence[str]
    ) -> None:
        self.buf = buf
        self.episodes = _stream_by_stream(buf.episodes(partition))
        if not self.episodes:
            where = "" if partition is None else f" in the partition {partition!r}"
            known = f" The partitions are: {', '.join(map(repr, buf.partitions))}." if len(buf) else ""
            raise NotEnoughRows(f"There are no rows to export{where}.{known}")
        wanted = buf.fields if fields is None else _named(buf.fields, fields, "fields")
        unwanted = _named(buf.fields, exclude, "exclude")
        self.fields = {name: field for name, field in wanted.items() if name not in unwanted}
        if not self.fields:
            raise SchemaError("No field is left to export. Choose at least one.")
        self.roles = find_roles(self.fields)
        self.ids = np.concatenate([episode.ids for episode in self.episodes])
        self.last_rows = np.cumsum([len(episode) for episode in self.episodes]) - 1
        self.flagged = np.logical_or(*stored_endings(buf, self.ids[self.last_rows]))
        self.advance: Callable[[int], object] = lambda _: None

    def blocks(self, name: str, *, counted: bool = True) -> Iterator[Any]:
        """One field of all the rows."""
        field = self.fields[name]
        size = 256
        if not is_ragged(field) and not is_object(field):
            size = rows_per_block(math.prod(fixed_shape(field)) * np.dtype(field.dtype).itemsize)
        for ids in self.id_blocks(size):
            yield read_flat(self.buf, ids, [name])[name]
            self.advance(len(ids) * counted)

    def id_blocks(self, size: int = 65_536) -> Iterator[NDArray[np.int64]]:
        return (self.ids[start : start + size] for start in range(0, len(self.ids), size))

    def need(self, format: str, *roles: str) -> None:
        missing = [role for role in roles if role not in self.roles]
        if missing:
            raise SchemaError(
                f"The format {format!r} needs the fields {', '.join(roles)}, but there is no "
                f"{' and no '.join(missing)} among: {', '.join(self.fields)}. 'npz' takes any fields."
            )


@dataclass(frozen=True)
class Exporter:
    """One format. `write(excerpt, target, dest, **options)` fills `target`, which then becomes `dest`."""

    name: str
    claims: Callable[[Path], bool]
    write: Callable[..., None]
    is_folder: bool = False


def fixed_shape(field: Field) -> tuple[int, ...]:
    return tuple(length for length in field.shape or () if length is not None)


def unfit(field: str, reason: str) -> SchemaError:
    return SchemaError(f"Cannot export the field {field!r}: {reason}. Leave it out with exclude (--exclude).")


def check_text(name: str, values: list[Any]) -> list[str]:
    for value in values:
        if not isinstance(value, str) or "\0" in value:
            what = "a NUL" if isinstance(value, str) else f"a value of type {type(value).__name__}"
            raise unfit(name, f"it holds {what}, and an object field is exported only as plain text")
    return values


def dataset_name(name: str, tops: Mapping[str, str]) -> str:
    """Where D4RL and Minari keep a field: under its name in `tops`, or else among the infos."""
    if top(name) in tops:
        return renamed(name, tops)
    return "infos/" + re.sub("^infos?/", "", name)


def file_names(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Checks (field, name in the file) pairs: in a zip or HDF5 file, a name is a path."""
    owners = {name: field for field, name in pairs}
    for field, name in pairs:
        parts = name.split("/")
        paths = ("/".join(parts[: depth + 1]) for depth in range(len(parts)))
        rival = next((owners[path] for path in paths if owners.get(path, field) != field), None)
        if any(part in ("", ".", "..") for part in parts) or "\0" in name or "\\" in name:
            raise unfit(field, "its name cannot be a path inside a file")
        if rival is not None:
            raise unfit(field, f"as {name!r}, it would clash with the field {rival!r}")
    return dict(pairs)


def _stream_by_stream(episodes: list[Episode]) -> list[Episode]:
    streams: dict[tuple[int | str, int | str], list[Episode]] = {}
    for episode in episodes:
        streams.setdefault((episode.partition, episode.stream), []).append(episode)
    return [episode for stream in streams.values() for episode in stream]


def _named(fields: Mapping[str, Field], choices: Any, option: str) -> dict[str, Field]:
    if not isinstance(choices, Iterable):
        raise TypeError(f"{option} is a list of names, not {choices!r}")
    chosen = {}
    for choice in [choices] if isinstance(choices, str) else choices:
        found = {name: field for name, field in fields.items() if f"{name}/".startswith(f"{choice}/")}
        if not found:
            raise SchemaError(f"There is no field {choice!r}. The fields are: {', '.join(fields)}.")
        chosen.update(found)
    return chosen
