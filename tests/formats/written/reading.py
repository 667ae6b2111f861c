"""What the tests of other libraries' files share."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb.formats import FormatError

WRITTEN = Path(__file__).parent
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def read(source, **options):
    return rdb.import_from(source, quiet=True, **options)


def rows_of(buf, **which):
    """Episode by episode."""
    return buf.get(np.concatenate([episode.ids for episode in buf.episodes(**which)]))


def endings(buf):
    return [
        (len(own), "terminated" if own.terminated else "truncated" if own.finished else "neither")
        for own in buf.episodes()
    ]


def copy_of(name, folder):
    copy = shutil.copytree if (WRITTEN / name).is_dir() else shutil.copyfile
    return Path(copy(WRITTEN / name, folder / name))


def check_refused(source, match, **options):
    """And that nothing is left beside the store that was asked for."""
    (out := source.parent / "out").mkdir(exist_ok=True)
    with pytest.raises(FormatError, match=match):
        read(source, path=out / "store", **options)
    assert list(out.iterdir()) == []


def check_partial_downloads(source, file):
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) * 2 // 3])
    check_refused(source, r"partly downloaded|is partial")
    file.write_bytes(LFS_POINTER)
    check_refused(source, "Git LFS pointer")
    file.write_bytes(whole)
