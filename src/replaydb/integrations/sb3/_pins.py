"""Which saved files name each pinned checkpoint, so that overwriting the last of them releases it.

A checkpoint has a record only while it is known where all its pickles are. Any other stays pinned: the
user's own, one that was pickled to memory or into an archive, and one whose file was moved away.
"""

import warnings
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

import replaydb as rdb
from replaydb._platform.files import identity_of
from replaydb._store.disk import files
from replaydb.integrations.sb3._saved_files import Files, Stamp, label, labelled_files

FOLDER = "sb3"
_UNKNOWN_PINS_TO_WARN_AT = 10

# The stores that each open file has been noted in, since one pickle may hold several buffers.
_noted: weakref.WeakKeyDictionary[BinaryIO, set[Path]] = weakref.WeakKeyDictionary()


class Pins:
    def __init__(self, store: Path) -> None:
        self._folder = store / FOLDER

    def note(self, checkpoint: Stamp, file: BinaryIO | None, *, is_new: bool) -> None:
        """`checkpoint` is being pickled to `file`, or to somewhere unknown."""
        before = self._records()
        if file is None:
            after = {stamp: named for stamp, named in before.items() if stamp != checkpoint}
        else:
            path, identity = str(Path(file.name).resolve()), identity_of(file)
            stores = _noted.setdefault(file, set())
            after = dict(before) if self._folder in stores else _after_writing(before, path, identity)
            stores.add(self._folder)
            if is_new or checkpoint in after:
                after[checkpoint] = after.get(checkpoint, {}) | {path: identity}
        for stamp in before.keys() - after.keys():
            files.remove(self._path(stamp))
        for stamp, named in after.items():
            if named != before.get(stamp):
                files.make_directory(self._folder)
                files.publish(self._path(stamp), msgspec.json.encode([stamp, named]))

    def release_unneeded(self, writer: rdb.Buffer, in_use: Collection[Stamp | None]) -> None:
        records = self._records()
        pinned = {(kept.number, kept.time) for kept in writer.checkpoints if kept.pinned}
        for stamp, named in records.items():
            is_needed = named or stamp in in_use
            if stamp in pinned and not is_needed:
                writer.unpin(stamp[0])
            if stamp not in pinned or not is_needed:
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

    def _records(self) -> dict[Stamp, Files]:
        records = []
        for path in self._folder.glob("pin-*.json"):
            with suppress(FileNotFoundError, msgspec.DecodeError):  # Without its record, a pin stays.
                records.append(msgspec.json.decode(path.read_bytes(), type=tuple[Stamp, Files]))
        return dict(records)


def _after_writing(records: dict[Stamp, Files], path: str, identity: int) -> dict[Stamp, Files]:
    """The records once the file at `path` has been emptied."""
    times = [time for (_, time), named in records.items() if path in named]
    if not times:
        return dict(records)
    found = labelled_files(Path(path).parent, since=min(times))
    known = {name for stamp in records for name in found.get(label(stamp), ())}
    after = {}
    for stamp, named in records.items():
        copies = found.get(label(stamp), {})
        moved_away = named.get(path, identity) != identity and not copies
        if not moved_away:
            # A file that holds another save of this store was replaced, as by writing and then renaming.
            after[stamp] = {name: i for name, i in named.items() if name != path and name not in known}
            after[stamp] |= copies
    return after
