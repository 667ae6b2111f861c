"""The large values of a pickle, which stay in its file until they are needed."""

import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from replaydb.formats._pickles.unpickle import DamagedFileError


@dataclass(frozen=True, eq=False)
class Span:
    """A string of bytes."""

    file: IO[bytes]
    position: int
    size: int

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        count = (self.size if stop is None else stop) - start
        before = self.file.tell()  # The pickle may still be being read.
        self.file.seek(self.position + start)
        data = self.file.read(count)
        self.file.seek(before)
        if len(data) != count:
            raise DamagedFileError(f"{self.file.name} was cut short while it was being read.")
        return data


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An array of numbers in C order, with at least one axis."""

    span: Span
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        stop, row_bytes = max(start, stop), math.prod(self.shape[1:]) * self.dtype.itemsize
        data = self.span.read(start * row_bytes, stop * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype) if copy else np.asarray(self[:], dtype)
