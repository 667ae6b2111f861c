"""Reads `multi-env-pickle`: a pickled deque of transitions per environment id."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaydb.formats._legacy.files import TwoPasses, load_pickle, matching, scanning
from replaydb.formats._legacy.inference import SeenValues, declare, pack_blocks
from replaydb.formats._pickles.unpickle import DamagedFileError
from replaydb.formats._source import FormatError, Importer, Source, warn_skipped

FIELDS = ("state", "action", "reward", "next_state", "done")

# The writer puts a 0 before every id under 10, so -1 is "0-1".
_FILE = re.compile(r"buffer_env(?:0(-[1-9][0-9]{0,18}|[0-9])|([1-9][0-9]{1,18}))\.pkl")


def find_files(folder: Path) -> dict[int, Path]:
    return dict(sorted((int(match[1] or match[2]), path) for path, match in matching(folder, _FILE)))


def checked_queue(queue: Any) -> deque[Any]:
    if not (
        isinstance(queue, deque)
        and set(map(type, queue)) <= {tuple, list}
        and set(map(len, queue)) <= {len(FIELDS)}
    ):
        raise DamagedFileError(f"it is not a deque of ({', '.join(FIELDS)})")
    return queue


@contextmanager
def open_source(folder: Path) -> Iterator[Source]:
    files = find_files(folder)
    passes = TwoPasses(lambda path: checked_queue(load_pickle(path)))
    columns = {name: SeenValues() for name in FIELDS}
    rows = 0
    limits: dict[int, int | None] = {}
    for env_id, path in scanning(files.items()):
        try:
            queue = passes.first(path)
        except (DamagedFileError, OSError) as error:
            warn_skipped(path, error)
            continue
        for index, column in enumerate(columns.values()):
            column.observe(row[index] for row in queue)
        rows += len(queue)
        limits[env_id] = None if queue.maxlen is None else max(queue.maxlen, len(queue), 1)
        del queue
    if not limits:
        raise FormatError(f"None of the buffer_env<id>.pkl files in {folder} can be read.")
    yield Source(
        (block for env in limits for block in pack_blocks(columns, list(passes.second(files[env])), env)),
        rows=rows,
        partition_capacity=None if None in limits.values() else max(filter(None, limits.values())),
        fields=declare(columns) if rows else {},
    )


IMPORTER = Importer(
    "multi-env-pickle", "files named buffer_env<id>.pkl", lambda path: bool(find_files(path)), open_source
)
