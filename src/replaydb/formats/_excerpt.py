"""What an exporter is given: a buffer's rows, one whole episode after another."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import Episode
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.rows import TableRows
from replaydb._roles import ENDING_ROLES, Declared
from replaydb._store.format.teams import PRESENT
from replaydb.buffer import Buffer, engine_of
from replaydb.errors import NotEnoughRows, SchemaError
from replaydb.formats._columns import find_roles, leaves, plan_of, read_flat, renamed, stored_endings, top
from replaydb.formats._source import rows_per_block, warn
from replaydb.sampling.readable import Subset, source_of
from replaydb.schema import Field, is_object, is_ragged


class Excerpt:
    """The rows and fields to export.

    Attributes:
        buf: What holds the rows, also for a subset.
        episodes: Each has consecutive steps.
        advance: Counts progress, as one for each field of each row.
    """

    def __init__(
        self,
        rows: Buffer | Subset,
        partition: int | str | None,
        fields: Sequence[str] | None,
        exclude: Sequence[str],
    ) -> None:
        self.buf: Buffer = rows.buffer if isinstance(rows, Subset) else rows
        buf = self.buf
        self.episodes = _stream_by_stream(list(_unbroken(buf, rows.episodes(partition))))
        if not self.episodes:
            where = "" if partition is None else f" in the partition {partition!r}"
            known = f" The partitions are: {', '.join(map(repr, rows.partitions))}." if len(rows) else ""
            raise NotEnoughRows(f"There are no rows to export{where}.{known}")
        wanted = buf.fields if fields is None else _named(buf.fields, fields, "fields")
        unwanted = _named(buf.fields, exclude, "exclude")
        self.fields = {name: field for name, field in wanted.items() if name not in unwanted}
        if not self.fields:
            raise SchemaError("No field is left to export. Choose at least one.")
        self.plan = plan_of(buf)
        self.declared_roles = _among(self.plan.roles.declared, self.fields)
        self.roles = find_roles(self.fields, self.declared_roles)
        self.ids = np.concatenate([episode.ids for episode in self.episodes])
        self.last_rows = np.cumsum([len(episode) for episode in self.episodes], dtype=np.int64) - 1
        self.flagged = np.logical_or(*stored_endings(buf, self.ids[self.last_rows]))
        self.advance: Callable[[int], object] = lambda _: None

    def presences(self) -> dict[str, NDArray[np.uint8]]:
        """For each exported agent that the buffer has seen come or go: its presence in each row."""
        teams, names = self.plan.teams, self.plan.schema.names
        owners = (teams.owner(index)[0] for index, name in enumerate(names) if name in self.fields)
        columns = {str(team.key[0]): names[team.presence] for team in owners if team and team.presence >= 0}
        plan = ReadPlan((), with_presence=True, with_attrs=False)
        with source_of(self.buf) as source:
            blocks = [source.read(ids, plan, None) for ids in (self.id_blocks() if columns else ())]
        return {agent: np.concatenate([block[name] for block in blocks]) for agent, name in columns.items()}

    def warn_of_missing_agents(self) -> None:
        if missing := [agent for agent, own in self.presences().items() if not (own & PRESENT).all()]:
            warn(
                f"The agents {', '.join(map(repr, missing))} are missing from some rows. The file has zeros "
                "for them there, and does not say where; 'npz' keeps that."
            )

    @property
    def has_every_flag(self) -> bool:
        """Whether the fields tell a reader which rows are `flagged`."""
        flags = self.plan.roles.names(*ENDING_ROLES)
        return self.fields.keys() >= set(flags) and not self.plan.teams.has_presence

    @property
    def meta(self) -> Mapping[str, Any]:
        """The checkpoint's, where that is a dict in this process."""
        meta = engine_of(self.buf).checkpoints.meta if isinstance(self.buf, Buffer) else None
        return meta if isinstance(meta, Mapping) else {}

    @property
    def lerobot_info(self) -> Mapping[str, Any]:
        """The `info.json` of the LeRobot dataset that was imported, with its `tasks`."""
        imported = self.meta.get("lerobot")
        return imported if isinstance(imported, Mapping) else {}

    def fps(self, given: Any) -> float | None:
        """The user's, or the imported dataset's, or what a `timestamp` in seconds tells."""
        if given is not None or (given := self.lerobot_info.get("fps")):
            return _as_fps(given)
        field = self.buf.fields.get("timestamp")
        if field is None or field.dtype.kind != "f" or field.shape not in ((), (1,)):
            return None
        times = read_flat(self.buf, max(self.episodes, key=len).ids[:1000], ["timestamp"])["timestamp"]
        step = float(np.median(np.diff(times.reshape(-1)))) if len(times) > 1 else 0
        return round(1 / step) if 0.001 <= step <= 1 else None

    def adjoining(self) -> NDArray[np.bool_]:
        """For each episode but the last: whether the next is known to follow it with no gap."""
        lasts, firsts = self.ids[self.last_rows[:-1]], self.ids[self.last_rows[:-1] + 1]
        if not isinstance(self.buf, Buffer):
            return np.zeros(len(lasts), bool)
        engine = engine_of(self.buf)
        lasts, firsts = map(engine.reader.places_or_padding, (lasts, firsts))
        following = TableRows(engine.table).walk(lasts, np.array([1], np.int64), True, False)[0]
        return np.asarray(following[:, 0] == firsts)

    def blocks(self, name: str, *, counted: bool = True) -> Iterator[Any]:
        """One field of all the rows."""
        for ids in self.blocks_of(self.ids, [name]):
            yield read_flat(self.buf, ids, [name])[name]
            self.advance(len(ids) * counted)

    def by_episode(self, name: str, episode: Episode) -> Iterator[Any]:
        """One field of one episode, in blocks."""
        for ids in self.blocks_of(episode.ids, [name]):
            yield read_flat(self.buf, ids, [name])[name]
            self.advance(len(ids))

    def blocks_of(self, ids: NDArray[np.int64], names: Iterable[str]) -> Iterator[NDArray[np.int64]]:
        """As many at a time as memory allows, for these fields."""
        size = _block_rows([self.fields[name] for name in names])
        return (ids[start : start + size] for start in range(0, len(ids), size))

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


def _block_rows(fields: Sequence[Field]) -> int:
    size = rows_per_block(sum(math.prod(fixed_shape(own)) * np.dtype(own.dtype).itemsize for own in fields))
    return min(size, 256) if any(is_ragged(own) or is_object(own) for own in fields) else size


def _as_fps(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0.001 <= float(given) <= 100_000:
        raise ValueError(f"fps is a positive number of frames a second, and cannot be {given!r}")
    return int(float(given)) if float(given).is_integer() else float(given)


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


def _among(declared: Declared, names: Collection[str]) -> dict[str, Any]:
    """The roles whose fields are exported. Agents are found again by their flags."""

    def has(*given: str | None) -> bool:
        return all(name is None or leaves(names, name) for name in given)

    kept: dict[str, Any] = {}
    for role, given in declared.items():
        if isinstance(given, dict):
            kept |= {role: pairs} if (pairs := {a: b for a, b in given.items() if has(a, b)}) else {}
        elif role != "agents":
            kept[role] = given if has(*(given if isinstance(given, list) else [given])) else None
    return kept


def _unbroken(buf: Buffer, episodes: list[Episode]) -> Iterator[Episode]:
    """Parts each episode where rows were removed from it, or not selected."""
    for episode in episodes:
        ids = episode.ids
        if episode.complete or not len(breaks := np.flatnonzero(buf.steps(ids[:-1], [1])[:, 0] != ids[1:])):
            yield episode
            continue
        *earlier, last = np.split(ids, breaks + 1)
        yield from (replace(episode, ids=part, finished=False, terminated=False) for part in earlier)
        yield replace(episode, ids=last)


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
