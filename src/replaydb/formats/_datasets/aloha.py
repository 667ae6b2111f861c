"""The episodes of ACT and ALOHA: an HDF5 file each, with `action` and `observations/`."""

from pathlib import Path
from typing import Any

import numpy as np

from replaydb._images.jpeg import with_colours_reversed
from replaydb.formats._columns import find_roles
from replaydb.formats._images import decoded, encoding_of
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Run
from replaydb.formats._source import Importer
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import tree_if
from replaydb.formats._trees.tree import Tree


def _detect(path: Path) -> bool:
    """A file with flags may hold several episodes, and is left to the reader of flat files."""
    tree = tree_if(path, "hdf5")
    if tree is None or "action" not in tree or "observations/qpos" not in tree:
        return False
    return find_roles(tree.names()).keys() <= {"obs", "action", "reward"}


def _describe(path: Path, *, opencv: bool = True) -> Dataset:
    """The recorder gives its frames to `cv2.imencode`, which swaps red and blue; `opencv` swaps them back."""

    def load(tree: Tree) -> Run:
        arrays = {
            name: (name.startswith("observations/") and _encoded(array, opencv, f"{name!r} in {path}"))
            or array
            for name, array in tree.arrays().items()
            if not name.endswith("compress_len")  # Its cameras are in no stated order. The padding tells too.
        }
        return layouts.episode(arrays, {key: own for key, own in tree.attrs.items() if key != "compress"})

    return Dataset(layouts.in_file(path, load), ended_by="the end of a file")


def _encoded(array: FileArray, opencv: bool, where: str) -> FileArray | None:
    """For an array with an image file in each row, padded with zeros."""
    is_padded = array.dtype == np.uint8 and len(array.shape) == 2
    if not (is_padded or array.dtype.kind in "SO") or not array.length:
        return None

    def files(rows: Any) -> list[bytes]:
        unpadded = [
            (row if isinstance(row, bytes) else np.asarray(row).tobytes()).rstrip(b"\0") for row in rows
        ]
        return [with_colours_reversed(file) for file in unpadded] if opencv else unpadded

    def pixels(rows: Any) -> Any:
        return decoded(files(rows), where)[..., ::-1]

    if not (encoding := encoding_of(first := files(array.read(0, 1)))):
        return None
    if encoding == "png" and opencv and (frame := decoded(first, where)[0]).shape[2:] == (3,):
        return array.mapped(pixels, shape=(array.length, *frame.shape), dtype=frame.dtype, declared=None)
    return array.mapped(files, shape=array.shape[:1], dtype=np.dtype(object), declared=None)


IMPORTER = Importer("aloha", "HDF5 files with action and observations/qpos", _detect, _describe)
