"""A live writer whose folder is moved, replaced or purged, or cannot be locked."""

import errno
import itertools
import os
import re
import shutil
import threading

import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.disk import files as store_files
from tests.buffer.support import TINY, files, tuned
from tests.store.disk import path_of
from tests.store.support import assert_tidy, assert_whole, grow, kept, meta_file, rows
from tests.systems import needs_links, removes_open_files

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STOPPED = r"has stopped writing there.*buf\.save"


def other_run(path):
    with rdb.Buffer(100, path) as other:
        for _ in range(3):
            grow(other, 7)


def move(path):
    return path.rename(path.with_name("moved"))


def empty(path):
    for entry in path.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def overwrite_with_another_store(path):
    other_run(path.with_name("other"))
    shutil.copytree(path.with_name("other"), path, dirs_exist_ok=True)


def restore_backup_but_for_the_lock(path):
    for name in ("checkpoints", "segments"):
        shutil.rmtree(path / name)
        shutil.copytree(path.with_name("backup") / name, path / name)


MISHAPS = {
    "moved": move,
    "deleted": shutil.rmtree,
    "moved, and a new run": lambda path: (move(path), other_run(path)),
    "deleted, and a new run": lambda path: (shutil.rmtree(path), other_run(path)),
    "replaced by a copy": lambda path: shutil.copytree(move(path), path),
    "emptied, and a new run": lambda path: (empty(path), other_run(path)),
    "emptied for other files": lambda path: (empty(path), (path / "notes.txt").write_text("mine")),
    "overwritten": overwrite_with_another_store,
    "restored from a backup": restore_backup_but_for_the_lock,
    "unlocked, and a second writer": lambda path: ((path / "lock").unlink(), other_run(path)),
}


@pytest.fixture
def path(ram):
    yield ram / "test" / "replay"
    shutil.rmtree(ram / "test")


def started(path, **options):
    """Its next checkpoint retires one, and so does unpinning the first."""
    buf = rdb.Buffer(100, path, keep=1, save_on_close=True, **options)
    grow(buf, 60, pin=True)
    shutil.copytree(path, path.with_name("backup"))
    grow(buf, 60)
    return buf


def spill(buf):
    for _ in range(1000):
        added = buf.stats()["added"]
        buf.extend(rows(added, added + 10))


CALLS = {
    "checkpoint": rdb.Buffer.checkpoint,
    "spill": spill,
    "unpin": lambda buf: buf.unpin(1),
    "close": rdb.Buffer.close,
}


@removes_open_files
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_writer_stops_harms_nothing_and_can_save_elsewhere(mishap, call, path):
    with tuned(TINY if call == "spill" else {}):
        buf = started(path)
        buf.extend(rows(120, 130))
        buf._engine.checkpoints.backing.wait()
        MISHAPS[mishap](path)
        before = path.exists() and files(path)
        with pytest.raises(rdb.StoreError, match=f"{re.escape(str(path))} .*{STOPPED}"):
            CALLS[call](buf)
        buf.save(path.with_name("rescued"), meta={"added": buf.stats()["added"]})
        buf.close(save=False)
    assert (path.exists() and files(path)) == before
    with rdb.open(path.with_name("rescued")) as rescued:
        assert len(rescued) == 100
        assert_whole(rescued)


@removes_open_files
def test_a_swap_just_before_any_system_call_harms_nothing(path, monkeypatch):
    """The folder is swapped after the writer has looked, so only its descriptor can protect the copy."""

    class Swapping:
        def __getattr__(self, name):
            if name in ("open", "replace", "unlink", "mkdir") and next(calls) == 0:
                copied.update(files(shutil.copytree(move(path), path)))
            return getattr(os, name)

    for at in itertools.count():
        buf, calls, copied = started(path), itertools.count(-at), {}
        buf.extend(rows(120, 220))
        with monkeypatch.context() as patch:
            patch.setattr("replaydb._platform.posix.files.os", Swapping())
            try:
                returned = buf.checkpoint({"added": 220})
            except rdb.StoreError:
                returned = None
        buf.close(save=False)
        if not copied:
            break
        assert files(path) == copied
        assert returned is None or returned.number in kept(path)
        empty(path.parent)
    assert at > 20


@removes_open_files
def test_closing_without_saving_says_that_the_folder_has_gone(path, caplog):
    buf = started(path)
    shutil.rmtree(path)
    buf.close(save=False)
    assert f"{path} has been moved or deleted" in caplog.text
    assert not path.exists()


@removes_open_files
@pytest.mark.parametrize("mishap", ["deleted", "deleted, and a new run", "restored from a backup"])
def test_with_nothing_left_to_save_closing_only_says_that_the_folder_has_gone(mishap, path, caplog):
    with started(path):
        MISHAPS[mishap](path)
        before = path.exists() and files(path)
    assert "checkpoints are no longer there" in caplog.text
    assert (path.exists() and files(path)) == before


@removes_open_files
def test_a_folder_that_is_moved_back_or_linked_to_goes_on(path):
    with started(path) as buf:
        moved = move(path)
        with pytest.raises(rdb.StoreError, match="moved or deleted"):
            grow(buf, 10)
        assert buf.checkpoints[0].meta == {"added": 60}
        path.symlink_to(moved)
        grow(buf, 10)
    with rdb.open(moved) as buf:
        assert buf.meta == {"added": 140}
        assert_whole(buf)


@needs_links
def test_a_retargeted_link_and_a_new_working_directory_do_not_move_the_writer(path, monkeypatch):
    other_run(other := path.with_name("other"))
    before, link = files(other), path.with_name("latest")
    path.mkdir()
    link.symlink_to(path)
    monkeypatch.chdir(path.parent)
    with rdb.Buffer(100, "latest", keep=1) as buf:
        link.unlink()
        link.symlink_to(other)
        monkeypatch.chdir(other)
        for _ in range(4):
            grow(buf, 60)
    assert (files(other), kept(path)) == (before, {4: False})


@removes_open_files
def test_the_uploads_of_a_replaced_folder_stop(flaky, path):
    stalled, go_on = threading.Event(), threading.Event()
    buf = started(path, mirror=flaky.url)
    buf.wait_for_mirror()
    flaky.hook(lambda *_: (stalled.set(), go_on.wait(120)))
    grow(buf, 60)
    assert stalled.wait(120)
    shutil.copytree(move(path), path)
    before = files(flaky.folder)
    go_on.set()
    with pytest.raises(rdb.StoreError, match="replaced by another folder"):
        buf.wait_for_mirror()
    with pytest.warns(RuntimeWarning, match="not up to date, since .* replaced by another folder$"):
        buf.close()
    assert files(flaky.folder) == before


def purge(path, pattern):
    found = list(path.glob(pattern))
    assert found
    for entry in found:
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param("lock", marks=removes_open_files),
        "replaydb.json",
        "checkpoints/latest-*",
        "checkpoints/*.json",
        "checkpoints",
    ],
)
def test_what_a_purge_takes_is_put_back(pattern, path):
    with started(path) as buf:
        purge(path, pattern)
        grow(buf, 10)
        with pytest.raises(rdb.LockedError):
            rdb.open(path)
    assert maintenance.verify(path).ok
    assert kept(path) == {1: True, 3: False}
    assert_tidy(files(path))


@removes_open_files
@pytest.mark.parametrize("pattern", ["segments", "*"])
def test_a_checkpoint_after_a_purge_of_whole_folders_opens(pattern, path):
    with started(path) as buf:
        purge(path, pattern)
        grow(buf, 100)
        assert [found.number for found in buf.checkpoints] == [3]
    with rdb.open(path) as buf:
        assert buf.meta == {"added": 220}
        assert_whole(buf)


def test_a_file_purged_during_a_checkpoint_fails_it(path, monkeypatch):
    def sync_and_purge(file, sync=store_files.sync):
        sync(file)
        if file.suffix == ".seg" and b"added" in file.read_bytes():  # The meta, which is written last.
            file.unlink()

    with started(path) as buf:
        with monkeypatch.context() as patch, pytest.raises(rdb.CorruptionError, match="checkpoint again"):
            patch.setattr(store_files, "sync", sync_and_purge)
            grow(buf, 10)
        assert kept(path) == {1: True, 2: False}
        grow(buf, 100)


@pytest.mark.parametrize("reopened", [False, True])
def test_a_checkpoint_that_has_lost_a_file_does_not_count_as_kept(reopened, path):
    buf = rdb.Buffer(100, path, keep=3)
    for _ in range(3):
        grow(buf, 10)
    meta_file(path, 2).unlink()
    if reopened:
        buf.close()
        buf = rdb.open(path)
    with buf:
        grow(buf, 10)
        assert [found.number for found in buf.checkpoints] == [1, 3, 4]
        grow(buf, 10)
    assert maintenance.verify(path).checkpoints == dict.fromkeys([3, 4, 5])
    assert_tidy(files(path))


def test_a_pinned_checkpoint_that_has_lost_a_file_can_be_let_go(path):
    with started(path) as buf:
        meta_file(path, 1).unlink()
        buf.unpin(1)
    assert maintenance.verify(path).checkpoints == {2: None}


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def lockless(request, path, monkeypatch):
    """A folder under which `flock` fails."""

    fcntl = pytest.importorskip("fcntl")

    def flock(fd, operation, real=fcntl.flock):
        if path_of(fd).startswith(str(folder)):
            raise OSError(request.param, os.strerror(request.param))
        real(fd, operation)

    (folder := path.with_name("lustre")).mkdir(parents=True)
    monkeypatch.setattr(fcntl, "flock", flock)
    return folder


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_without_flock_the_error_names_the_path_and_its_way_out_works(lockless, path):
    for call in (lambda target: rdb.Buffer(100, target), rdb.Buffer(100).save):
        with pytest.raises(rdb.StoreError, match=f"cannot lock files.*mirror='{lockless}/run'") as caught:
            call(lockless / "run")
        assert caught.value.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    for machine in ("first", "second"):
        with rdb.Buffer(100, path.with_name(machine), mirror=lockless / "run") as buf:
            grow(buf, 10)
    with rdb.open(lockless / "run", readonly=True) as buf:
        assert buf.meta == {"added": 20}
        assert_whole(buf)


def test_a_temporary_directory_without_flock_is_named(lockless, monkeypatch):
    pytest.importorskip("fsspec")
    monkeypatch.setattr("tempfile.tempdir", str(lockless))
    with pytest.raises(rdb.StoreError, match=f"{lockless} .*TMPDIR"):
        rdb.Buffer(100).save("memory://lockless/run")
    assert not list(lockless.iterdir())
