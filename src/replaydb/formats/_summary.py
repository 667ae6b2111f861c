"""What an import understood, and what looks wrong about it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import EpisodeColumns
from replaydb._kernels import BEGINS
from replaydb._names import DOUBTFUL_NAMES
from replaydb._wording import count, printable
from replaydb.buffer import Buffer
from replaydb.formats._columns import find_roles, flatten, leaves
from replaydb.formats._opening import Opened
from replaydb.formats._shapes.common import is_by_row
from replaydb.formats._shapes.options import listed
from replaydb.formats._source import Block, warn
from replaydb.sampling.readable import source_of
from replaydb.schema import Field

CUT, OPEN = "cut where a row does not follow on", "not ended"
_FEWEST_BLANK = 3


@dataclasses.dataclass(frozen=True, eq=False)
class ImportSummary:
    """What an import understood, as `preview_import` returns it. `str()` of it is what `import_from` prints.

    Attributes:
        format: The format's name.
        files: How many files were read.
        rows: How many rows they gave.
        lengths: The length of each episode.
        endings: How many episodes ended in each way, such as `"terminated"`, `"truncated"` or `"not ended"`.
        roles: The field that took each role, as in `Buffer.roles`; also `obs` and `action`.
        fields: Each `Field`, by flat name.
        partitions: How many rows each partition has.
        streams: How many streams there are.
        attrs: The names of the episodes' attrs.
        notes: Sentences on what else is worth knowing, or looks wrong.
    """

    format: str
    files: int
    rows: int
    lengths: NDArray[np.int64]
    endings: dict[str, int]
    roles: dict[str, Any]
    fields: dict[str, Field]
    partitions: dict[int | str, int]
    streams: int
    attrs: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        files = f" from {self.files:,} files" * (self.files > 1)
        read = f"{count(self.rows, 'row')} in {count(len(self.lengths), 'episode')}"
        head = f"Read {read}{files}, as {self.format}."
        return "\n".join(
            [head, *(f"  {title:<11}{printable(text)}" for title, text in self._lines() if text)]
        )

    def _lines(self) -> Iterator[tuple[str, str]]:
        if len(self.lengths):
            least, most = int(self.lengths.min()), int(self.lengths.max())
            median = f" to {most:,} steps, median {int(np.median(self.lengths)):,}"
            yield "Lengths", f"{least:,}{median}" if least < most else count(least, "step")
        yield "Endings", ", ".join(f"{number:,} {how}" for how, number in self.endings.items())
        yield "Roles", ", ".join(_role_pairs(self.roles)) or "none"
        yield "Fields", listed(f"{name} {_described(field)}" for name, field in self.fields.items())
        if list(self.partitions) != [0]:
            yield (
                "Partitions",
                listed(f"{name} ({count(rows, 'row')})" for name, rows in self.partitions.items()),
            )
        yield "Streams", f"{self.streams:,}" * (self.streams > 1)
        yield "Attrs", listed(self.attrs)
        yield from (("Note", note) for note in self.notes)


def _role_pairs(roles: Mapping[str, Any]) -> Iterator[str]:
    for role, given in roles.items():
        if isinstance(given, dict):
            yield from (f"next.{name}={after}" for name, after in given.items() if after)
        elif given:
            yield f"{role}={given if isinstance(given, str) else '+'.join(map(str, given))}"


def _described(field: Field) -> str:
    shape = ", ".join("varies" if length is None else str(length) for length in field.shape or ())
    kept = field.compress if field.compress in ("jpeg", "video") else field.compress and "lossless"
    return f"{field.dtype}" + f"[{shape}]" * bool(shape) + (f" ({kept})" if kept else "")


class Tally:
    """Watches the blocks go by, for what the buffer will not know afterwards."""

    def __init__(self) -> None:
        self._begun: list[NDArray[np.int64]] = [np.empty(0, np.int64)]
        self._closed: list[int] = []
        self._last: dict[Any, int] = {}
        self._blank: Counter[Any] = Counter()  # By stream: how many of its latest rows are all zeros.

    def see(self, block: Block, ids: NDArray[np.int64]) -> None:
        key = None if is_by_row(block.stream) else block.stream
        if block.count:
            if block.marks is not None:
                self._begun.append(ids[block.marks == BEGINS])
            names = block.partition if is_by_row(block.partition) else [block.partition]
            self._last |= {(name, key): row for name, row in zip(names, ids[-len(names) :], strict=True)}
            blank = _blank_tail(block)
            self._blank[key] = blank + self._blank[key] * (blank == block.count)
        if block.ends_episode and (block.partition, key) in self._last:
            self._closed.append(self._last[block.partition, key])

    def summary(self, opened: Opened, buffer: Buffer, model: Buffer) -> ImportSummary:
        """`buffer` has the rows, and `model` the fields. Gives the warnings too."""
        with source_of(buffer) as source:
            episodes = source.episodes(None)
        fields, roles = dict(model.fields), dict(model.roles)
        if (named := opened.source.named) is None:
            named = find_roles(fields, roles if fields else None)
        observed = named.get("obs") or [h for h in opened.source.observations or () if leaves(fields, h)]
        partitions: Counter[Any] = Counter()
        for name, length in zip(episodes.partitions.tolist(), episodes.lengths.tolist(), strict=True):
            partitions[name] += length
        summary = ImportSummary(
            opened.format,
            opened.files,
            len(buffer),
            episodes.lengths,
            self._endings(episodes, opened.source.ended_by, bool(roles.get("first") or roles.get("episode"))),
            {
                role: own
                for role, own in ({"obs": observed, "action": named.get("action")} | roles).items()
                if own
            },
            fields,
            dict(partitions),
            len(set(episodes.streams.tolist())),
            episodes.attr_names,
            tuple(opened.source.notes),
        )
        doubts = tuple(self._doubts(summary, opened))
        if not opened.source.is_inferred:
            return dataclasses.replace(
                summary, notes=(*summary.notes, *(own.partition(". ")[0] for own in doubts))
            )
        for doubt in doubts:
            warn(doubt)
        return summary

    def _endings(self, episodes: EpisodeColumns, ended_by: str, has_starts: bool) -> dict[str, int]:
        ends = np.cumsum(episodes.lengths)
        is_begun = np.isin(episodes.ids[ends - episodes.lengths], np.concatenate(self._begun))
        is_told = np.isin(episodes.ids[ends - 1], self._closed) | (has_starts and len(self._begun) == 1)
        latest: dict[Any, int] = {}
        for k, key in enumerate(zip(episodes.partitions.tolist(), episodes.streams.tolist(), strict=True)):
            if key in latest and is_begun[k]:
                is_told[latest[key]] = True
            latest[key] = k
        unflagged = episodes.ended & ~episodes.finished
        found = {
            "terminated": episodes.terminated,
            "truncated": episodes.finished & ~episodes.terminated,
            f"by {ended_by}": unflagged & is_told,
            CUT: unflagged & ~is_told,
            OPEN: ~episodes.ended & ~episodes.finished,
        }
        return {how: int(which.sum()) for how, which in found.items() if which.any()}

    def _doubts(self, summary: ImportSummary, opened: Opened) -> Iterator[str]:
        rows, cuts, blank = summary.rows, summary.endings.get(CUT, 0), self._blank.total()
        if list(summary.endings) == [OPEN] and summary.lengths.max() > 1:
            fallback = (
                " If there should be more, name the flags with roles= (--role), or pass max_episode_steps "
                "(--max-episode-steps)."
            )
            yield (
                f"No episode boundary was found: {count(rows, 'row')} make "
                f"{count(len(summary.lengths), 'episode')} with no end.{opened.advice() or fallback}"
            )
        if cuts >= max(3, rows // 3):
            fallback = (
                " If environments take turns, pass num_envs (--num-envs). Shuffled rows look like this too."
            )
            yield (
                f"Most rows are cut off: {cuts:,} of {rows:,} are not followed by a row that starts from "
                f"their next observation, so views of several steps stop there.{opened.advice() or fallback}"
            )
        declared = opened.source.roles or {}
        for name, role in DOUBTFUL_NAMES.items():
            if name in summary.fields and role not in declared and name not in declared.values():
                yield (
                    f"{name!r} has no role, since its meaning varies between libraries. If 0 in it marks a "
                    f'termination, pass roles={{"{role}": "{name}"}} (--role {role}={name}); if not, '
                    f'roles={{"{role}": None}}.'
                )
        if _FEWEST_BLANK * len(self._blank) <= blank < rows:
            filled = (rows - blank) // (len(self._blank) if opened.counts_turns else 1)
            yield (
                f"The last {blank:,} of {rows:,} rows are all zeros or NaN, as in arrays that were never "
                f"filled. To leave them out, pass rows={filled} (--rows)."
            )


def _blank_tail(block: Block) -> int:
    """Flags are passed over, since the import may have raised some."""
    arrays = [
        own for own in flatten(block.rows).values() if isinstance(own, np.ndarray) and own.dtype.kind in "iuf"
    ]
    if not arrays or not all(_are_blank(own[-1:]).all() for own in arrays):
        return 0
    filled = np.flatnonzero(~np.logical_and.reduce([_are_blank(own) for own in arrays]))
    return block.count - (int(filled[-1]) + 1 if len(filled) else 0)


def _are_blank(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(((values == 0) | (values != values)).all(axis=tuple(range(1, values.ndim))))
