"""Reads `replay-memory`: numbered snapshots, each a pickled deque of rows."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaydb.formats._legacy.files import load_pickle, matching
from replaydb.formats._legacy.inference import SeenValues, declare, pack_blocks
from replaydb.formats._pickles.unpickle import DamagedFileError
from replaydb.formats._source import FormatError, Importer, Source, warn, warn_skipped

FIELDS = ("init_state", "state", "action", "reward", "next_state", "done", "info")
FILE = re.compile(r"replay_memory-(.*)\.pkl-([0-9]+)", re.DOTALL)


@contextmanager
def open_source(folder: Path, *, name: str | None = None) -> Iterator[Source]:
    queue = _newest_readable(folder, name)
    names, rows = _align(list(queue))
    columns = {field: SeenValues(opaque=field in ("info", "row")) for field in names}
    for index, column in enumerate(columns.values()):
        column.observe(row[index] for row in rows)
    yield Source(
        pack_blocks(columns, rows),
        rows=len(rows),
        capacity=None if queue.maxlen is None else max(queue.maxlen, len(rows), 1),
        fields=declare(columns) if rows else {},
    )


def _newest_readable(folder: Path, name: str | None) -> deque[Any]:
    files = matching(folder, FILE)
    names = sorted({match[1] for _, match in files})
    if name is None and len(names) == 1:
        name = names[0]
    if name not in names:
        problem = "holds several memories" if name is None else f"holds no memory named {name!r}"
        choices = ", ".join(map(repr, names))
        raise FormatError(f"{folder} {problem}. Choose one with name= (--name): {choices}.")
    for _, path in sorted(((int(m[2]), path) for path, m in files if m[1] == name), reverse=True):
        try:
            queue = load_pickle(path)
            if isinstance(queue, deque):
                return queue
            warn_skipped(path, "it does not hold a deque")
        except (DamagedFileError, OSError) as error:
            warn_skipped(path, error)
    raise FormatError(f"None of the checkpoints of {name!r} in {folder} can be read.")


def _align(rows: Sequence[Any]) -> tuple[Sequence[str], Sequence[Any]]:
    """The field names, and the rows with a value for each. A row that lacks an init state gets None."""
    lengths = {len(row) if isinstance(row, list | tuple) else 0 for row in rows}
    if lengths <= {6}:
        return FIELDS[1:], rows
    if lengths <= {6, 7}:
        return FIELDS, [row if len(row) == 7 else (None, *row) for row in rows]
    if lengths & {6, 7}:
        warn("Only some of the rows are transitions, so every row is kept whole, in the field 'row'.")
    return ("row",), [(row,) for row in rows]


IMPORTER = Importer(
    "replay-memory",
    "files named replay_memory-<name>.pkl-<n>",
    lambda path: bool(matching(path, FILE)),
    open_source,
)
