"""What an importer is: it recognises a source, and reads it as a stream of blocks."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb import _warnings
from replaydb.errors import ReplayError
from replaydb.schema import Field

# Importers aim for blocks of about this size, so that memory stays flat.
BLOCK_BYTES = 16 << 20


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


@dataclass(frozen=True)
class Source:
    """An opened source. `blocks` is read once, oldest first; `rows` only sizes the progress bar.

    `first_slot` is where a ring held its oldest row. `roles` are those that the reader knows or was given,
    under the buffer's names.
    """

    blocks: Iterable[Block]
    rows: int | None = None
    capacity: int | None = None
    partition_capacity: int | None = None
    fields: Mapping[str, Field] = field(default_factory=dict)
    meta: Mapping[str, Any] | None = None
    first_slot: int = 0
    roles: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Importer:
    """One format. `open(path, **options)` takes `name` too, if a source can hold several buffers."""

    name: str
    looks_for: str
    detect: Callable[[Path], bool]
    open: Callable[..., AbstractContextManager[Source]]


def check_options(format: str, function: Callable[..., Any], positional: int, options: Iterable[str]) -> None:
    """Refuses an option that is not among the parameters of `function` after its `positional` ones."""
    known = list(inspect.signature(function).parameters)[positional:]
    for option in options:
        if option not in known:
            hint = f"Its options are: {', '.join(known)}." if known else "Leave it out."
            raise ValueError(f"The format {format!r} has no option {option!r}. {hint}")


def warn(message: str, category: type[SourceWarning] = SourceWarning) -> None:
    _warnings.warn(message, category)


def warn_skipped(path: str | os.PathLike[str], reason: object) -> None:
    warn(f"{os.fspath(path)} was skipped: {reason}", SkippedFileWarning)


def rows_per_block(row_bytes: int) -> int:
    return max(1, BLOCK_BYTES // max(1, row_bytes))
