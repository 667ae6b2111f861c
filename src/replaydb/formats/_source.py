"""What an importer is: it recognises a source, and reads it as a stream of blocks."""

import errno
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb import _warnings
from replaydb.errors import ReplayError
from replaydb.formats._session import as_news
from replaydb.schema import Field

# Importers aim for blocks of about this size, so that memory stays flat.
BLOCK_BYTES = 16 << 20

SKIP_BAD = "To leave out what is bad, pass skip_bad=True (--skip-bad)."


class FormatError(ReplayError, ValueError):
    """A source is in no known format, or breaks the rules of its format."""


class SourceWarning(UserWarning):
    """The import went on, but something about the source is doubtful or lost."""


class SkippedFileWarning(SourceWarning):
    """A file of the source could not be used. The message starts with its path."""


@dataclass(frozen=True)
class Block:
    """Consecutive rows, as `Buffer.extend` takes them.

    `marks` has a uint8 per row: 0, `BEGINS` where an episode starts, or `GAP` where the row does not
    follow the one before it in its stream.
    """

    rows: Mapping[str, Any]
    count: int
    partition: Any = 0
    stream: Any = 0
    marks: NDArray[np.uint8] | None = None
    attrs: Sequence[tuple[slice, Mapping[str, Any]]] = ()  # For the episodes that have these rows.
    ends_episode: bool = False  # After it, its one stream's episode is over, with or without a flag.
    origin: str | None = None  # For messages.


@dataclass(frozen=True)
class Source:
    """An opened source. `blocks` is read once, oldest first; `rows` only sizes the progress bar.

    `first_slot` is where a ring held its oldest row. `roles` are those that the reader knows or was given,
    under the buffer's names. `named` is `find_roles` of the fields, and `observations` those that together
    are the observation, from a reader that knows better than their names tell. `notes` and `ended_by`, which
    is what the blocks' `BEGINS` stand for, go to the summary. `meta` may fill as the blocks are read.
    """

    blocks: Iterable[Block]
    rows: int | None = None
    capacity: int | None = None
    partition_capacity: int | None = None
    fields: Mapping[str, Field] = field(default_factory=dict)
    meta: Mapping[str, Any] | None = None
    first_slot: int = 0
    roles: Mapping[str, Any] | None = None
    named: Mapping[str, str] | None = None
    observations: Sequence[str] | None = None
    notes: Sequence[str] = ()
    ended_by: str = "the file's own boundaries"
    is_inferred: bool = False  # Its episodes were worked out from its arrays, so a doubt is worth a warning.


@dataclass(frozen=True)
class Importer:
    """One format. `open(path, **options)` gives a `Dataset`, or else a context manager of a `Source`.

    Its keywords are the format's own options, such as `name` if a source can hold several buffers. It is also
    shown those of the common options that it names. A `general` importer is used only where no other fits.
    `together(paths, **options)` is tried first on several files; it gives None unless they are pieces of one.
    """

    name: str
    looks_for: str
    detect: Callable[[Path], bool]
    open: Callable[..., Any]
    general: bool = False
    together: Callable[..., Any] | None = None


def check_options(format: str, function: Callable[..., Any], positional: int, options: Iterable[str]) -> None:
    """Refuses an option that is not among the parameters of `function` after its `positional` ones."""
    known = list(inspect.signature(function).parameters)[positional:]
    for option in options:
        if option not in known:
            hint = f"Its options are: {', '.join(known)}." if known else "Leave it out."
            raise ValueError(f"The format {format!r} has no option {option!r}. {hint}")


def warn(message: str, category: type[SourceWarning] = SourceWarning) -> None:
    if news := as_news(message):
        _warnings.warn(news, category)


def warn_skipped(path: str | os.PathLike[str], reason: object) -> None:
    warn(f"{os.fspath(path)} was skipped: {reason}", SkippedFileWarning)


def is_the_disks_fault(error: Exception) -> bool:
    """Readers of archives raise `OSError` for damage too: with no number, or on seeking to a bad offset."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def rows_per_block(row_bytes: int) -> int:
    return max(1, BLOCK_BYTES // max(1, row_bytes))
