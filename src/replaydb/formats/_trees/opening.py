"""Opens a file as a tree, by what it holds."""

from collections.abc import Callable
from pathlib import Path

from replaydb.formats._session import remembered
from replaydb.formats._source import FormatError
from replaydb.formats._trees import hdf5, npy, pickled, zarr
from replaydb.formats._trees.tree import Tree

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_KINDS: dict[str, tuple[Callable[[Path], object], Callable[[Path], Tree]]] = {
    "hdf5": (hdf5.is_hdf5, hdf5.open_hdf5),
    "npz": (npy.is_npz, npy.open_npz),
    "zarr": (zarr.is_zarr, zarr.open_zarr),
    "npy": (npy.npy_files, npy.open_npy),
    "pickle": (pickled.is_pickle, pickled.open_pickle),
}


def check_downloaded(path: Path) -> None:
    """Refuses what stands in for a file that was never fetched."""
    if path.is_symlink() and not path.exists():
        raise FormatError(f"{path} is a link to a file that is not there: the download is partial.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FormatError(
                    f"{path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull` in its "
                    "repository."
                )


def kind_of(path: Path) -> str | None:
    return next((kind for kind, (detect, _) in _KINDS.items() if detect(path)), None)


def open_tree(path: Path) -> Tree:
    """The file closes when nothing of it is in use any more, or else when the import ends."""

    def open_anew() -> Tree:
        check_downloaded(path)
        if (kind := kind_of(path)) is None:
            raise FormatError(f"{path} is not an HDF5, NumPy, zarr or pickle file.")
        return _KINDS[kind][1](path)

    return remembered(path, open_anew)


def tree_if(path: Path, *kinds: str) -> Tree | None:
    """For detectors: the tree, if `path` is of one of these kinds."""
    return open_tree(path) if any(_KINDS[kind][0](path) for kind in kinds) else None
