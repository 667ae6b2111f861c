"""An array in a file, which is read a few rows at a time, and views of such arrays."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replaydb.schema import Field


@dataclasses.dataclass(frozen=True)
class FileArray:
    """`read(start, stop)` gives those rows, as an array or a list; or the one value, if there is no axis.

    `declared` is what the rows cannot tell. Encoded frames come as a list, under the decoded shape and dtype.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Any]
    declared: Field | None = None

    @classmethod
    def of(cls, array: Any, declared: Field | None = None) -> "FileArray":
        """Over anything that has a shape and a dtype, and can be sliced."""
        shape = tuple(array.shape)
        return cls(
            shape, array.dtype, lambda start, stop: array[start:stop] if shape else array[()], declared
        )

    @property
    def length(self) -> int | None:
        return self.shape[0] if self.shape else None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> Any:
        return plain(self.read(0, self.length or 0))

    def rows(self, start: int | None, stop: int | None = None) -> "FileArray":
        """A view of `[start:stop]`."""
        span = range(self.shape[0])[start:stop]
        return dataclasses.replace(
            self,
            shape=(len(span), *self.shape[1:]),
            read=lambda start, stop: self.read(span.start + start, span.start + stop),
        )

    def mapped(self, convert: Callable[[Any], Any], **changes: Any) -> "FileArray":
        """A view that passes each block through `convert`, with another `shape`, `dtype` or `declared`."""
        return dataclasses.replace(self, read=lambda start, stop: convert(self.read(start, stop)), **changes)

    def merged(self) -> "FileArray":
        """A view with the first two axes as one."""
        outer, inner, *rest = self.shape

        def read(start: int, stop: int) -> Any:
            first, last = (start // inner, -(-stop // inner)) if inner else (0, 0)
            values = np.asarray(self.read(first, last)).reshape((last - first) * inner, *rest)
            return values[start - first * inner : stop - first * inner]

        return dataclasses.replace(self, shape=(outer * inner, *rest), read=read)


def joined(arrays: Sequence[FileArray]) -> FileArray:
    """A view of them end to end. A wrapped ring is `joined([array.rows(head), array.rows(0, head)])`."""
    bounds = np.cumsum([0, *(array.shape[0] for array in arrays)], dtype=np.int64).tolist()

    def read(start: int, stop: int) -> Any:
        parts = [
            array.read(max(start - first, 0), min(stop, last) - first)
            for array, first, last in zip(arrays, bounds, bounds[1:], strict=False)
            if max(start, first) < min(stop, last)
        ] or [arrays[0].read(0, 0)]
        if isinstance(parts[0], list):
            return [row for part in parts for row in part]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return dataclasses.replace(arrays[0], shape=(bounds[-1], *arrays[0].shape[1:]), read=read)


def plain(value: Any) -> Any:
    """Text as `str` and arrays of text or objects as lists, which object fields and meta can hold."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "SUTO":
        value = value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value
