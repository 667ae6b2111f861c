"""Recognises the files that name a pinned checkpoint, without unpickling anything."""

import os
import pickle
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from replaydb._platform.files import identity_of

# A checkpoint's number and time. Numbers alone start again in a store made anew at the same path.
Stamp = tuple[int, float]
Files = dict[str, int]  # The identity of each, by absolute path.

_LABEL = re.compile(rb"pinned checkpoint \d+ of [\d.]+;")
_TAIL_BYTES, _CHUNK_BYTES = 1024, 1 << 20
_CLOCK_SLACK_SECONDS = 60  # A file server has a clock of its own.


def label(checkpoint: Stamp) -> bytes:
    """Ends a buffer's pickle, so that a renamed or copied file can be found."""
    return b"pinned checkpoint %d of %r;" % checkpoint


def labelled_files(folder: Path, since: float) -> dict[bytes, Files]:
    """By label. Pickles written since that time are read whole, as other things may follow the buffer."""
    found: dict[bytes, Files] = {}
    for path in filter(os.path.isfile, folder.iterdir()):
        with suppress(OSError), path.open("rb") as file:
            status = os.fstat(file.fileno())
            is_whole = status.st_mtime > since - _CLOCK_SLACK_SECONDS and file.read(1) == pickle.PROTO
            file.seek(0 if is_whole else max(status.st_size - _TAIL_BYTES, 0))
            for text in _labels_in(file):
                found.setdefault(text, {})[str(path)] = identity_of(file)
    return found


def _labels_in(file: BinaryIO) -> set[bytes]:
    labels, tail = set(), b""
    while chunk := file.read(_CHUNK_BYTES):
        labels.update(_LABEL.findall(tail + chunk))
        tail = chunk[-_TAIL_BYTES:]
    return labels
