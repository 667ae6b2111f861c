"""What macOS's file calls refuse or allow, played by stand-ins."""

import errno
import os

import pytest

from replaydb._platform.files import Place
from replaydb._store.remote.mirror import check_apart

fcntl = pytest.importorskip("fcntl")
posix_files = pytest.importorskip("replaydb._platform.posix.files")


@pytest.mark.parametrize("sizes", [(25,), (10, 10), (3, 0, 4, 3, 9, 1, 21)])
def test_no_write_is_larger_than_the_system_takes(sizes, tmp_path, monkeypatch):
    def refusing(fd, views, offset):
        if sum(map(len, views)) > 10:
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwritev(fd, views, offset)

    pwritev, parts = os.pwritev, [bytes(range(k, k + size)) for k, size in enumerate(sizes)]
    monkeypatch.setattr(os, "pwritev", refusing)
    monkeypatch.setattr(posix_files, "_MAX_WRITE_BYTES", 10)
    posix_files.write_at(Place(tmp_path / "file"), 2, parts, create=True)
    assert (tmp_path / "file").read_bytes() == bytes(2) + b"".join(parts)


@pytest.mark.parametrize("code", [None, errno.ENOTSUP, errno.EIO, errno.ENOSPC])
def test_fsync_stands_in_only_where_there_is_no_full_sync(code, tmp_path, monkeypatch):
    def full_sync(fd, command):
        calls.append(command)
        if code:
            raise OSError(code, os.strerror(code))

    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append("plain"))
    try:
        posix_files.make_durable(Place(tmp_path))
    except OSError as error:
        calls.append(error.errno)
    assert calls == {None: ["full"], errno.ENOTSUP: ["full", "plain"]}.get(code, ["full", code])


def test_a_mirror_is_kept_out_of_the_store_under_any_of_its_names(tmp_path):
    """The link stands for a name in another case, which resolving a path leaves as it is."""
    (store := tmp_path / "store").mkdir()
    (alias := tmp_path / "alias").symlink_to(store)
    for path, mirror in [(store, alias), (store, alias / "new"), (alias / "new", store)]:
        with pytest.raises(ValueError, match="overlap"):
            check_apart(path, mirror)
    check_apart(store, tmp_path / "new")
