"""A file in a zip archive, whose checksum is compared however it is read."""

import io
import zipfile
import zlib
from typing import IO, cast

_STEP = 1 << 20


def open_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    file = archive.open(entry)
    return cast("IO[bytes]", _Checked(file, entry)) if entry.compress_type == zipfile.ZIP_STORED else file


class _Checked(io.BufferedIOBase):
    """Since Python 3.12, `zipfile` forgets an uncompressed member's checksum at the first seek."""

    def __init__(self, file: IO[bytes], entry: zipfile.ZipInfo) -> None:
        self._file, self._entry = file, entry
        self._summed, self._sum = 0, 0  # How many bytes from the start, and their CRC.

    def read(self, size: int | None = -1) -> bytes:
        seen = self._summed - self.tell()
        content = self._file.read(-1 if size is None else size)
        if len(content) > seen:
            self._sum = zlib.crc32(memoryview(content)[seen:], self._sum)
            self._summed += len(content) - seen
            if self._summed == self._entry.file_size and self._sum != self._entry.CRC:
                raise zipfile.BadZipFile(f"Bad CRC-32 for file {self._entry.filename!r}")
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        place = offset + (0, self.tell(), self._entry.file_size)[whence]
        self._file.seek(min(place, self._summed))
        while self.tell() < place and self.read(min(place - self.tell(), _STEP)):
            pass
        return self.tell()

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
        super().close()
