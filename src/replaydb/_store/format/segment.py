"""Segment files, which hold pieces of the logs. One that a manifest names never changes.

A segment is a series of runs, the last of them empty. A run is a header, a table of pieces, the checksum
of those two, a checksum for each block of each piece, and then the pieces, each padded to 8 bytes.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from replaydb._kernels.memory import arena
from replaydb._kernels.memory.checksums import block_sums, first_damaged
from replaydb._kernels.memory.log import Log
from replaydb._kernels.memory.pieces import block_bytes, block_count, lay_out, live_blocks, place_pieces
from replaydb._platform.processes import usable_threads
from replaydb._store.disk import files
from replaydb.errors import CorruptionError

SUFFIX = ".seg"

_MAGIC = b"RDBSEG01"
_HEADER = struct.Struct("<8sQQ")  # Magic, checksum of the file's name, number of pieces.
_ENTRY = struct.Struct("<QQQ")  # Log, start, size.
_SUM = struct.Struct("<Q")
_END_BYTES = _HEADER.size + _SUM.size
_VERIFY_BYTES = 32 << 20
_VERIFY_SKIP_BYTES = 64 << 10  # A longer stretch of dead bytes is not read.

Ints = NDArray[np.int64]


class Piece(NamedTuple):
    """Bytes `start` to `end` of a log, and where the file has them and their checksums."""

    log: int
    start: int
    end: int
    offset: int
    sums_offset: int


class Content(NamedTuple):
    """A piece that is yet to be written."""

    log: int
    start: int
    views: list[memoryview]

    @property
    def size(self) -> int:
        return sum(map(len, self.views))


def _padded(size: int) -> int:
    return size + -size % 8


def run_bytes(contents: Sequence[Content]) -> int:
    """What writing these adds to a file, with room to end it."""
    sizes = [content.size for content in contents]
    return 2 * _END_BYTES + sum(_ENTRY.size + 8 * block_count(size) + _padded(size) for size in sizes)


class Segment:
    def __init__(self, path: Path, room: int = 0) -> None:
        """A new segment, of at most `room` bytes. The file appears with the first `append`."""
        self.path, self.name, self.room = path, path.name.removesuffix(SUFFIX), room
        self.table: Ints = np.empty((0, len(Piece._fields)), np.int64)  # A row for each `Piece`.
        self.size = 0
        self.finished = self.synced = False
        self.trusted = True
        # How many of its first pieces the live logs read from the file; and the journals, if that is more.
        self.mapped_pieces = self.mapped_journal_pieces = 0
        self.problem: str | None = None
        self._mapping: arena.Mapping | None = None

    @property
    def pieces(self) -> list[Piece]:
        return list(map(Piece._make, self.table.tolist()))

    @classmethod
    def read(cls, path: Path, *, salvage: bool = False) -> "Segment":
        """Maps a file and reads its tables. With `salvage`, damage ends the reading instead of raising."""
        segment = cls(path)
        segment.finished = segment.synced = True
        try:
            try:
                segment._mapping = files.map_file(path)
            except FileNotFoundError:
                raise segment._damaged("it is missing") from None
            segment._read_tables()
        except CorruptionError as error:
            if not salvage:
                raise
            segment.problem = str(error)
        return segment

    def _read_tables(self) -> None:
        if self._mapping is None:
            raise self._damaged("it is empty")
        data, at = memoryview(self._mapping), 0
        self.size = len(data)
        while True:
            if at + _END_BYTES > len(data):
                raise self._damaged("it is cut short")
            self._mapping.load(at, _END_BYTES, False)
            magic, name, count = _HEADER.unpack_from(data, at)
            table_end = at + _HEADER.size + count * _ENTRY.size
            if (
                (magic, name) != (_MAGIC, checksum(self.name.encode()))
                or table_end + _SUM.size > len(data)
                or _SUM.unpack_from(data, table_end)[0] != checksum(data[at:table_end])
            ):
                raise self._damaged(f"the table at byte {at:,} fails its checksum")
            at = self._add_pieces(bytes(data[at + _HEADER.size : table_end]), table_end + _SUM.size)
            if count == 0:
                break
        if at != len(data):
            raise self._damaged("it has bytes after its end")

    def _add_pieces(self, entries: bytes, sums_offset: int) -> int:
        """Returns where the run ends."""
        run = lay_out(entries, sums_offset)
        if run is None:
            raise self._damaged("its table names pieces that no log could have")
        if entries:
            self.table = np.concatenate([self.table, run[0]]) if len(self.table) else run[0]
        return run[1]

    def append(self, contents: Sequence[Content]) -> None:
        sizes = [content.size for content in contents]
        entries = b"".join(_ENTRY.pack(c.log, c.start, size) for c, size in zip(contents, sizes, strict=True))
        table = _HEADER.pack(_MAGIC, checksum(self.name.encode()), len(contents)) + entries
        parts: list[files.Bytes] = [table, _SUM.pack(checksum(table))]
        parts += [block_sums(c.views, block_bytes(n)).tobytes() for c, n in zip(contents, sizes, strict=True)]
        for content, size in zip(contents, sizes, strict=True):
            parts += [*content.views, bytes(-size % 8)]
        try:
            files.write_at(self.path, self.size, parts)
        except OSError:
            with suppress(OSError):  # Give the space back. If this fails too, `finish` does it.
                self._drop_tail()
            raise
        self.size = self._add_pieces(entries, self.size + len(table) + _SUM.size)

    def _drop_tail(self) -> None:
        try:
            files.truncate(self.path, self.size)
        except files.InUseError:
            self.trusted = False  # It will stay mapped, so its pieces go to another file.
            raise

    def finish(self) -> None:
        if not self.finished:
            self._drop_tail()
            self.append([])
            self.finished = True

    def sync(self) -> None:
        self.finish()
        if not self.synced:
            # After a failed fsync the kernel calls the pages clean, so a second would prove nothing.
            self.trusted = False
            files.sync(self.path)
            self.trusted = self.synced = True

    def mapping(self) -> arena.Mapping:
        if self._mapping is None:
            return self._map()
        return self._mapping

    def _map(self) -> arena.Mapping:
        self._mapping = mapping = files.map_file(self.path, self.size, 0 if self.finished else self.room)
        if mapping is None:
            raise self._damaged("it is empty")
        return mapping

    def load(self, start: int, end: int) -> None:
        """Maps these bytes in. Where a mapping cannot grow with its file, earlier pieces keep the old one."""
        mapping = self.mapping()
        (mapping if end <= mapping.size else self._map()).load(start, end - start, False)

    def region(self, piece: Piece) -> arena.Piece:
        """The piece's bytes, or as many as a file that was cut short has."""
        mapping = self.mapping()
        offset = min(piece.offset, mapping.size)
        return arena.Piece(mapping, offset, min(piece.end - piece.start, mapping.size - offset))

    def place(self, logs: dict[int, Log], table: Ints | None = None, *, check_on_use: bool = False) -> None:
        """Makes the logs read these pieces, or all, from the file."""
        mapping, table = self.mapping(), self.table if table is None else table
        check = partial(_check_block, self.path, mapping, table) if check_on_use else None
        place_pieces(table, mapping, logs, check)

    def verify(self, piece: Piece) -> None:
        self.verify_live(None, np.array([piece], np.int64))

    def verify_live(self, spans: Ints | None, table: Ints | None = None) -> None:
        """Checks the blocks of these pieces, or of all, that hold live bytes. Without spans, every block."""
        mapping = self.mapping()
        blocks = live_blocks(self.table if table is None else table, spans, mapping.size)
        for stretch in _stretches(blocks):
            start, end = min(int(stretch[0, 0]), mapping.size), min(int(stretch[-1, :2].sum()), mapping.size)
            try:
                mapping.load(start, end - start, True)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self.path)) from None
            _check(self.path, mapping, stretch)

    def block_is_intact(self, piece: Piece, block: int) -> bool:
        mapping = self.mapping()
        unit = block_bytes(piece.end - piece.start)
        offset = min(piece.offset + block * unit, mapping.size)
        try:
            mapping.load(offset, min(unit, mapping.size - offset), False)
            _check_block(self.path, mapping, np.array([piece], np.int64), 0, block)
        except (CorruptionError, OSError):
            return False
        return True

    def _damaged(self, how: str) -> CorruptionError:
        return CorruptionError(f"{self.path} is damaged: {how}")


def _stretches(blocks: Ints) -> list[Ints]:
    """Splits blocks into those that lie close enough to be read at once."""
    if not len(blocks):
        return []
    offsets = blocks[:, 0]
    if offsets[-1] - offsets[0] < _VERIFY_SKIP_BYTES:
        return [blocks]
    apart = offsets[1:] - offsets[:-1] - blocks[:-1, 1] > _VERIFY_SKIP_BYTES
    return np.split(blocks, np.flatnonzero(apart | (np.diff(offsets // _VERIFY_BYTES) != 0)) + 1)


def _check_block(path: Path, mapping: arena.Mapping, table: Ints, row: int, block: int) -> None:
    piece = Piece(*table[row].tolist())
    size = piece.end - piece.start
    skip = block * block_bytes(size)
    only = [piece.offset + skip, min(block_bytes(size), size - skip), piece.sums_offset + 8 * block]
    _check(path, mapping, np.array([only], np.int64))


def _check(path: Path, mapping: arena.Mapping, blocks: Ints) -> None:
    if (wrong := first_damaged(mapping, blocks, usable_threads())) >= 0:
        offset, size, _ = blocks[wrong].tolist()
        if offset + _padded(size) > mapping.size:
            raise CorruptionError(f"{path} is damaged: it is cut short")
        raise CorruptionError(f"{path} is damaged: the block at byte {offset:,} fails its checksum")
