"""Which saved files name each pinned checkpoint, so that overwriting the last of them releases it.

A checkpoint has a record only while it is known where all its pickles are. Any other stays pinned: the
user's own, one that was pickled to memory or into an archive, and one whose file was moved away.
"""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

import replaydb as rdb
from replaydb.store import files

# A checkpoint's number and time. Numbers alone start again in a store made anew at the same path.
Stamp = tuple[int, float]
# The inode of each file, by absolute path. It tells a file written again from a new one of the same name.
Inodes = dict[str, int]

FOLDER = "sb3"
_LABEL = re.compile(rb"pinned checkpoint \d+ of [\d.]+;")
_TAIL_BYTES = 1024
_UNKNOWN_PINS_TO_WARN_AT = 10


def label(checkpoint: Stamp) -> bytes:
    """Ends a pickle, so that a renamed or copied file can be recognised without unpickling anything."""
    return b"pinned checkpoint %d of %r;" % checkpoint


class Pins:
    def __init__(self, store: Path) -> None:
        self._folder = store / FOLDER

    def note(self, checkpoint: Stamp, file: BinaryIO | None, *, is_new: bool) -> None:
        """`checkpoint` is being pickled to `file`, or to somewhere unknown."""
        before = self._records()
        if file is None:
            after = {stamp: inodes for stamp, inodes in before.items() if stamp != checkpoint}
        else:
            path, inode = str(Path(file.name).resolve()), os.fstat(file.fileno()).st_ino
            after = _after_writing(before, path, inode)
            if is_new or checkpoint in after:
                after[checkpoint] = after.get(checkpoint, {}) | {path: inode}
        for stamp in before.keys() - after.keys():
            files.remove(self._path(stamp))
        for stamp, inodes in after.items():
            if inodes != before.get(stamp):
                files.make_directory(self._folder)
                files.publish(self._path(stamp), msgspec.json.encode([stamp, inodes]))

    def release_unneeded(self, writer: rdb.Buffer) -> None:
        records = self._records()
        pinned = {(kept.number, kept.time) for kept in writer.checkpoints if kept.pinned}
        for stamp, inodes in records.items():
            if stamp in pinned and not inodes:
                writer.unpin(stamp[0])
            if stamp not in pinned or not inodes:
                files.remove(self._path(stamp))
        if len(pinned - records.keys()) >= _UNKNOWN_PINS_TO_WARN_AT:
            warnings.warn(
                f"{writer.path} has {_UNKNOWN_PINS_TO_WARN_AT} or more pinned checkpoints whose files are "
                "not known, as after pickle.dumps, so they stay on disk. Save with save_replay_buffer, and "
                "release those that you no longer need with replay_buffer.open().unpin(number).",
                stacklevel=1,
            )

    def _path(self, checkpoint: Stamp) -> Path:
        return self._folder / f"pin-{checkpoint[0]}.json"

    def _records(self) -> dict[Stamp, Inodes]:
        records = []
        for path in self._folder.glob("pin-*.json"):
            with suppress(FileNotFoundError, msgspec.DecodeError):  # Without its record, a pin stays.
                records.append(msgspec.json.decode(path.read_bytes(), type=tuple[Stamp, Inodes]))
        return dict(records)


def _after_writing(records: dict[Stamp, Inodes], path: str, inode: int) -> dict[Stamp, Inodes]:
    """The records once the file at `path` has been emptied."""
    if not any(path in inodes for inodes in records.values()):
        return dict(records)
    found = _labelled_files(Path(path).parent)
    known = {name for stamp in records for name in found.get(label(stamp), ())}
    after = {}
    for stamp, inodes in records.items():
        copies = found.get(label(stamp), {})
        moved_away = inodes.get(path, inode) != inode and not copies
        if not moved_away:
            # A file that holds another save of this store was replaced, as by writing and then renaming.
            after[stamp] = {name: i for name, i in inodes.items() if name != path and name not in known}
            after[stamp] |= copies
    return after


def _labelled_files(folder: Path) -> dict[bytes, Inodes]:
    found: dict[bytes, Inodes] = {}
    for path in filter(os.path.isfile, folder.iterdir()):
        with suppress(OSError), path.open("rb") as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - _TAIL_BYTES, 0))
            for text in _LABEL.findall(file.read(_TAIL_BYTES)):
                found.setdefault(text, {})[str(path)] = status.st_ino
    return found
