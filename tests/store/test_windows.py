"""What only Windows does to a store: files held by other programs, drive letters and long paths."""

import shutil
import threading
from pathlib import Path

import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.disk import files as store_files
from tests.buffer.support import files
from tests.store.support import assert_tidy, assert_whole, grow, kept
from tests.systems import WINDOWS

pytestmark = pytest.mark.skipif(not WINDOWS, reason="needs Windows")


def test_a_scanner_that_opens_each_new_file_for_a_moment_fails_nothing(tmp_path, monkeypatch, caplog):
    def write_and_scan(path, offset, parts, real=store_files.write_at):
        real(path, offset, parts)
        scans.append(threading.Timer(0.03, path.open("rb").close))
        scans[-1].start()

    scans = []
    monkeypatch.setattr(store_files, "write_at", write_and_scan)
    with rdb.Buffer(100, tmp_path, keep=1) as buf:
        for _ in range(4):
            grow(buf, 60)
        for scan in scans:
            scan.join()
    assert not caplog.records
    assert_tidy(files(tmp_path))


def test_a_manifest_that_is_kept_open_keeps_its_files_and_the_error_says_why(tmp_path):
    with rdb.Buffer(100, tmp_path, keep=1) as buf:
        grow(buf, 100, pin=True), grow(buf, 100)
        with open(tmp_path / "checkpoints/000000002.json"), open(tmp_path / "checkpoints/000000001.json"):
            grow(buf, 100)
            assert maintenance.verify(tmp_path).checkpoints == dict.fromkeys([1, 2, 3])
            with pytest.raises(PermissionError, match=r"open in this program or another.*000000001\.json"):
                buf.unpin(1)
        buf.unpin(1)
    assert kept(tmp_path) == {3: False}
    assert_tidy(files(tmp_path))


def test_a_live_store_keeps_its_lock_and_can_be_copied(tmp_path):
    with rdb.Buffer(100, tmp_path / "a") as buf:
        grow(buf, 10)
        with pytest.raises(PermissionError):
            (tmp_path / "a/lock").unlink()
        with pytest.raises(rdb.LockedError):
            rdb.open(str(tmp_path / "a").upper())
        shutil.copytree(tmp_path / "a", tmp_path / "copy")
    with rdb.open(tmp_path / "copy") as buf:
        assert_whole(buf)


def test_a_drive_letter_is_no_url(tmp_path):
    with rdb.Buffer(100, tmp_path) as buf:
        grow(buf, 10)
    for spelling in (tmp_path.as_posix().replace(":/", "://"), tmp_path.as_uri(), f"file://{tmp_path}"):
        with rdb.open(spelling) as buf:
            assert buf.path == tmp_path


def test_files_whose_paths_are_longer_than_260_characters(tmp_path, monkeypatch):
    monkeypatch.setattr("replaydb._platform.windows.api.has_long_paths", lambda: False)
    deep = tmp_path / "données ".ljust(240 - len(str(tmp_path)), "x")
    monkeypatch.setattr("replaydb._store.tuning.SIDE_BYTES", 0)
    with rdb.Buffer(100, deep / "a", mirror=deep / "mirror", sampler=rdb.Prioritized(), keep=1) as buf:
        grow(buf, 100), grow(buf, 100)
        assert str(buf.path) == f"\\\\?\\{deep}\\a"
    maintenance.repair(deep / "mirror", deep / "repaired")
    with rdb.open(deep / "repaired") as buf:
        assert buf.get(buf.ids())["step"].tolist() == list(range(100, 200))
    shutil.rmtree(Path(f"\\\\?\\{tmp_path}"))


def test_sharing_is_refused_by_name():
    with pytest.raises(rdb.StateError, match="needs Linux or macOS"):
        rdb.Buffer(10).share()
