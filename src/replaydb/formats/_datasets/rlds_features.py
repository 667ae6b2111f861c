"""The features that TensorFlow Datasets lists in `features.json`, and their values in an example."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb.formats._media import stills
from replaydb.formats._source import FormatError, warn
from replaydb.formats._trees.opening import check_downloaded

_MOST_BYTES = 1 << 30  # Of one compressed tensor whose shape is not given.
_Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Feature:
    """`nesting` has the length of each sequence around it, such as the episode's steps. None varies."""

    key: str
    nesting: _Shape
    shape: _Shape
    dtype: np.dtype[Any]
    encoding: str  # "none", "bytes", "zlib" or "image".

    @property
    def _stores_shapes(self) -> bool:
        return self.encoding in ("bytes", "zlib") and self.shape.count(None) > 1

    def items(self, example: Mapping[str, Any]) -> Any:
        """One for each place in the innermost sequence, not yet decoded."""
        if self._stores_shapes:
            shapes = np.reshape(self._stored(example, "/shape", "i"), (-1, len(self.shape)))
            return list(zip(self._stored(example, "/value", "O"), shapes.tolist(), strict=True))
        if self.encoding != "none":
            return [(data, self.shape) for data in self._stored(example, "", "O")]
        kind = "O" if self.dtype.kind == "O" else "f" if self.dtype.kind == "f" else "i"
        values = self._stored(example, "", kind).astype(self.dtype)
        return values.reshape(-1 if self.nesting else 1, *(-1 if n is None else n for n in self.shape))

    def _stored(self, example: Mapping[str, Any], suffix: str, kind: str) -> NDArray[Any]:
        values: NDArray[Any] = example[self.key + suffix + "/ragged_flat_values" * (len(self.nesting) > 1)]
        if len(values) and values.dtype.kind != kind:
            raise ValueError("its values are of another type than features.json says")
        return values

    def rows(self, example: Mapping[str, Any]) -> Any:
        """One for each place in the outermost sequence: an item, or a list of what it nests."""
        rows = self.items(example)
        prefix = self.key + "/value" * self._stores_shapes
        for depth in reversed(range(len(self.nesting) - 1)):
            bounds = np.cumsum(
                [0, *np.asarray(example[f"{prefix}/ragged_row_lengths_{depth}"], np.int64)], dtype=np.int64
            )
            if bounds[-1] != len(rows) or (np.diff(bounds) < 0).any():
                raise ValueError("its lengths do not add up")
            rows = [rows[start:stop] for start, stop in pairwise(bounds)]
        return rows

    def decoded(self, row: Any, depth: int) -> NDArray[Any]:
        """A row that has `depth` sequences within it."""
        if depth:
            empty = np.zeros(
                [0, *(n or 0 for n in (*self.nesting[len(self.nesting) - depth + 1 :], *self.shape))],
                self.dtype,
            )
            return np.stack([self.decoded(own, depth - 1) for own in row]) if len(row) else empty
        if self.encoding == "none":
            return np.asarray(row, self.dtype)
        data, shape = row
        if self.encoding == "image":
            return self._pixels(data)
        shape = [-1 if n is None else n for n in shape]
        if self.encoding == "zlib":
            most = _MOST_BYTES if -1 in shape else min(math.prod(shape) * self.dtype.itemsize, _MOST_BYTES)
            data = (stream := zlib.decompressobj()).decompress(data, most + 1)
            if not stream.eof:
                raise ValueError("it does not unpack to its shape")
        return np.frombuffer(data, self.dtype).reshape(shape)

    def _pixels(self, file: bytes) -> NDArray[Any]:
        """With the declared channels, as TensorFlow gives them. A float's four bytes are stored as RGBA."""
        pixels = stills.decoded(file)
        if self.dtype == np.float32 and pixels.dtype == np.uint8:
            pixels = np.ascontiguousarray(pixels).view("<f4")
        elif self.shape[-1] == 3 and pixels.shape[-1] != 3:
            pixels = pixels[..., :3] if pixels.shape[-1] == 4 else np.repeat(pixels, 3, -1)
        fits = all(n in (None, own) for n, own in zip(self.shape, pixels.shape, strict=True))
        if not fits or pixels.dtype != self.dtype:
            raise ValueError(f"a frame is {pixels.dtype}{list(pixels.shape)}, unlike in features.json")
        return pixels


def read_features(file: Path) -> list[Feature]:
    check_downloaded(file)
    if not file.is_file():
        raise FormatError(
            f"{file} is missing, and only it gives the arrays' shapes: the download is partial."
        )
    try:
        root = json.loads(file.read_bytes())
        if "content" in root:
            raise FormatError(
                f"{file} is from an early version of TensorFlow Datasets. Save the dataset with a later one."
            )
        return sorted(_within(root, "", (), file), key=lambda own: own.key)
    except FormatError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        RecursionError,
        OverflowError,
    ) as error:
        raise FormatError(f"{file} is damaged or only partly downloaded: {error!r}.") from None


def _within(node: Any, key: str, nesting: _Shape, file: Path) -> Iterator[Feature]:
    if "featuresDict" in node:
        for name, own in node["featuresDict"].get("features", {}).items():
            yield from _within(own, f"{key}/{name}".removeprefix("/"), nesting, file)
    elif "sequence" in node:
        length = _length(node["sequence"].get("length", -1))
        yield from _within(node["sequence"]["feature"], key, (*nesting, length), file)
    elif "text" in node or "classLabel" in node:
        yield Feature(key, nesting, (), np.dtype(object if "text" in node else np.int64), "none")
    elif (own := node.get("tensor") or node.get("image")) and own["dtype"] != "bfloat16":
        shape = tuple(map(_length, own.get("shape", {}).get("dimensions", ())))
        dtype = np.dtype(object if own["dtype"] in ("string", "str", "object") else str(own["dtype"]))
        encoding = "image" if "image" in node else str(own.get("encoding") or "none").lower()
        if dtype.kind not in "biufO" or encoding not in ("none", "bytes", "zlib", "image"):
            raise ValueError(f"{key} has an unknown dtype or encoding")
        if 0 not in shape:
            yield Feature(key, nesting, shape, dtype, encoding)
    else:
        kind = str(node.get("pythonClassName")).rpartition(".")[2]
        warn(f"{key!r} in {file} was left out: this kind of {kind} feature cannot be read.")


def _length(given: Any) -> int | None:
    if (length := int(given)) >= 1 << 31:
        raise ValueError(f"{length} is too long for an axis")
    return None if length < 0 else length
