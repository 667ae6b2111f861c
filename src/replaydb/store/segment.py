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
from xxhash import xxh3_64_intdigest as checksum

from replaydb._kernels import memory
from replaydb._kernels.checksums import block_sums
from replaydb._kernels.inflate import usable_threads
from replaydb.errors import CorruptionError
from replaydb.store import files

SUFFIX = ".seg"

_MAGIC = b"RDBSEG01"
_HEADER = struct.Struct("<8sQQ")  # Magic, checksum of the file's name, number of pieces.
_ENTRY = struct.Struct("<QQQ")  # Log, start, size.
_SUM = struct.Struct("<Q")
_END_BYTES = _HEADER.size + _SUM.size
_VERIFY_BYTES = 32 << 20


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


def block_bytes(size: int) -> int:
    """How much of a piece each checksum covers: little enough that damage costs a small part of it."""
    return min(max(1 << (size // 128).bit_length(), 512), 64 << 10)


def _blocks(size: int) -> int:
    return -(-size // block_bytes(size))


def run_bytes(contents: Sequence[Content]) -> int:
    """What writing these adds to a file, with room to end it."""
    sizes = [content.size for content in contents]
    return 2 * _END_BYTES + sum(_ENTRY.size + 8 * _blocks(size) + _padded(size) for size in sizes)


class Segment:
    def __init__(self, path: Path, room: int = 0) -> None:
        """A new segment, of at most `room` bytes. The file appears with the first `append`."""
        self.path, self.name, self.room = path, path.name.removesuffix(SUFFIX), room
        self.pieces: list[Piece] = []
        self.size = 0
        self.finished = self.synced = False
        self.trusted = True
        self.mapped_pieces = 0  # How many of its pieces the live logs read from the file.
        self.problem: str | None = None
        self._mapping: memory.Mapping | None = None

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
            entries = list(_ENTRY.iter_unpack(data[at + _HEADER.size : table_end]))
            at = self._add_pieces(entries, table_end + _SUM.size)
            if count == 0:
                break
        if at != len(data):
            raise self._damaged("it has bytes after its end")

    def _add_pieces(self, entries: Sequence[tuple[int, ...]], sums_offset: int) -> int:
        """Returns where the run ends."""
        offset = sums_offset + 8 * sum(_blocks(size) for _, _, size in entries)
        for log, start, size in entries:
            self.pieces.append(Piece(log, start, start + size, offset, sums_offset))
            offset, sums_offset = offset + _padded(size), sums_offset + 8 * _blocks(size)
        return offset

    def append(self, contents: Sequence[Content]) -> None:
        entries = [(content.log, content.start, content.size) for content in contents]
        table = _HEADER.pack(_MAGIC, checksum(self.name.encode()), len(entries))
        table += b"".join(_ENTRY.pack(*entry) for entry in entries)
        parts: list[files.Bytes] = [table, _SUM.pack(checksum(table))]
        parts += [block_sums(content.views, block_bytes(content.size)).tobytes() for content in contents]
        for content, (_, _, size) in zip(contents, entries, strict=True):
            parts += [*content.views, bytes(-size % 8)]
        try:
            files.write_at(self.path, self.size, parts)
        except OSError:
            with suppress(OSError):  # Give the space back. If this fails too, `finish` does it.
                files.truncate(self.path, self.size)
            raise
        self.size = self._add_pieces(entries, self.size + len(table) + _SUM.size)

    def finish(self) -> None:
        if not self.finished:
            files.truncate(self.path, self.size)
            self.append([])
            self.finished = True

    def sync(self) -> None:
        self.finish()
        if not self.synced:
            # After a failed fsync the kernel calls the pages clean, so a second would prove nothing.
            self.trusted = False
            files.sync(self.path)
            self.trusted = self.synced = True

    def mapping(self) -> memory.Mapping:
        if self._mapping is None:
            self._mapping = files.map_file(self.path, self.size if self.finished else self.room)
        if self._mapping is None:
            raise self._damaged("it is empty")
        return self._mapping

    def region(self, piece: Piece, *, check_on_use: bool = False) -> memory.Piece:
        """The piece's bytes, or as many as a file that was cut short has."""
        mapping = self.mapping()
        offset = min(piece.offset, mapping.size)
        size = min(piece.end - piece.start, mapping.size - offset)
        check = partial(_check_blocks, self.path, mapping, piece) if check_on_use else None
        return memory.Piece(mapping, offset, size, block_bytes(piece.end - piece.start), check)

    def verify(self, piece: Piece, start: int = 0) -> None:
        """Checks the piece's blocks from log offset `start` on."""
        mapping, unit = self.mapping(), block_bytes(piece.end - piece.start)
        blocks, step = _blocks(piece.end - piece.start), _VERIFY_BYTES // unit
        for first in range(max(start - piece.start, 0) // unit, blocks, step):
            offset = min(piece.offset + first * unit, mapping.size)
            end = min(offset + _VERIFY_BYTES, piece.offset + piece.end - piece.start, mapping.size)
            try:
                mapping.load(offset, end - offset, True)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self.path)) from None
            _check_blocks(self.path, mapping, piece, first, min(step, blocks - first))

    def block_is_intact(self, piece: Piece, block: int) -> bool:
        mapping = self.mapping()
        unit = block_bytes(piece.end - piece.start)
        offset = min(piece.offset + block * unit, mapping.size)
        try:
            mapping.load(offset, min(unit, mapping.size - offset), False)
            _check_blocks(self.path, mapping, piece, block)
        except (CorruptionError, OSError):
            return False
        return True

    def _damaged(self, how: str) -> CorruptionError:
        return CorruptionError(f"{self.path} is damaged: {how}")


def _check_blocks(path: Path, mapping: memory.Mapping, piece: Piece, first: int, count: int = 1) -> None:
    """The last block's check includes the padding after it."""
    data, size = memoryview(mapping), piece.end - piece.start
    unit = block_bytes(size)
    start = piece.offset + first * unit
    end = min(start + count * unit, piece.offset + size)
    padded_end = piece.offset + _padded(end - piece.offset)
    if padded_end > len(data):
        raise CorruptionError(f"{path} is damaged: it is cut short")
    saved = np.frombuffer(data, "<u8", count, piece.sums_offset + 8 * first)
    wrong = block_sums([data[start:end]], unit, usable_threads()) != saved
    wrong[-1] |= any(data[end:padded_end])
    if wrong.any():
        at = start + int(wrong.argmax()) * unit
        raise CorruptionError(f"{path} is damaged: the block at byte {at:,} fails its checksum")
