"""Windows does not remove, replace or shorten a mapped file. On Linux, these tests refuse in its place."""

import errno
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._platform import files as system
from replaydb._store.disk import files as store_files
from replaydb._store.format import manifest
from tests.buffer.support import TINY, disk_bytes, files, tuned
from tests.store.support import assert_tidy, assert_whole, grow, rows
from tests.systems import WINDOWS

MAPS = Path("/proc/self/maps")

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.skipif(not WINDOWS and not MAPS.exists(), reason="nothing here lists the mapped files"),
]


def mapped():
    return {line.split(maxsplit=5)[-1] for line in MAPS.read_text().splitlines()}


def refuse_if_mapped(place):
    folder = os.readlink(f"/proc/self/fd/{place.folder_fd}") if place.folder else ""
    if (path := os.path.join(folder, place.name)) in mapped():
        raise system.InUseError(errno.EACCES, "in use", path)


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch, caplog):
    def remove(place, *, wait=True, real=system.remove):
        refuse_if_mapped(place)
        real(place)

    def rename(source, target, real=system.rename):
        refuse_if_mapped(target)
        real(source, target)

    def truncate(place, size, real=system.truncate):
        if system.status(place).st_size != size:
            refuse_if_mapped(place)
        real(place, size)

    if not WINDOWS:
        monkeypatch.setattr(system, "MAPS_PAST_END", False)
        for function in (remove, rename, truncate):
            monkeypatch.setattr(system, function.__name__, function)
    with tuned(TINY | {"MIN_SEGMENT_BYTES": 1 << 15}), caplog.at_level(logging.WARNING, "replaydb"):
        yield


def assert_removable(path):
    assert WINDOWS or not [name for name in mapped() if name.startswith(f"{path}/")]
    shutil.rmtree(path)


def add_singly(buf, count):
    for added in range(buf.stats()["added"], buf.stats()["added"] + count):
        buf.extend(rows(added, added + 1))
    return added + 1


def test_retired_files_go_by_the_next_checkpoint_and_none_is_left_at_close(tmp_path, caplog):
    waiting = [set()]
    with rdb.Buffer(500, tmp_path / "a", keep=1, sampler=rdb.Prioritized()) as buf:
        for _ in range(30):
            newest = manifest.read(
                tmp_path / f"a/checkpoints/{grow(buf, 150).number:09d}.json", manifest.Manifest
            )
            waiting.append({path.stem for path in tmp_path.glob("a/segments/*.seg")} - {*newest.file_names()})
            assert not waiting[-1] & waiting[-2]
            batch = buf.sample(8)
        assert_whole(buf)
    assert any(waiting)
    assert_tidy(files(tmp_path / "a"))
    assert not caplog.records
    assert_removable(tmp_path / "a")
    assert np.array_equal(batch["step"], batch.ids)


@pytest.mark.parametrize("copied", [False, True])
def test_a_closed_buffer_lets_go_of_rows_that_were_only_spilled(copied, tmp_path):
    with rdb.Buffer(500, tmp_path / "a", sampler=rdb.Prioritized(), save_on_close=False) as buf:
        add_singly(buf, 400)
        if copied:
            buf.save(tmp_path / "copy")
        assert list(tmp_path.glob("a/segments/*.seg"))
    assert not list(tmp_path.glob("a/segments/*.seg"))
    assert_removable(tmp_path / "a")


def test_a_segment_grows_while_it_is_mapped(tmp_path):
    with rdb.Buffer(None, tmp_path / "a") as buf:
        for _ in range(10):
            added = add_singly(buf, 20)
            assert np.array_equal(buf.get(buf.ids())["obs"], rows(0, added)["obs"])
        assert len(list(tmp_path.glob("a/segments/*.seg"))) <= 2
        grow(buf, 1)
    with rdb.open(tmp_path / "a") as buf:
        assert_whole(buf)


def test_a_write_that_fails_in_a_mapped_segment_is_made_again_in_another(tmp_path, monkeypatch):
    def write_too_much_and_fail(path, offset, parts, real=store_files.write_at):
        real(path, offset, [*parts, bytes(5000)])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with rdb.Buffer(None, tmp_path / "a") as buf:
        add_singly(buf, 60)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="space"):
            patch.setattr(store_files, "write_at", write_too_much_and_fail)
            buf.checkpoint()
        grow(buf, 1)
    assert maintenance.verify(tmp_path / "a").ok
    with rdb.open(tmp_path / "a") as buf:
        assert_whole(buf)


@pytest.mark.parametrize("read", ["a", "mirror", "copy"])
def test_a_reader_stops_no_writer_and_the_next_removes_what_it_held(read, tmp_path, caplog):
    def go_on(buf):
        meta = grow(buf, 100).meta
        buf.wait_for_mirror()
        buf.save(tmp_path / "copy", meta=meta)

    with rdb.Buffer(100, tmp_path / "a", keep=1, mirror=tmp_path / "mirror") as buf:
        go_on(buf)
        reader, first = rdb.open(tmp_path / read, readonly=True), set(tmp_path.glob(f"{read}/segments/*.seg"))
        for _ in range(3):
            go_on(buf)
    with reader:
        assert_whole(reader)
        assert any(path.exists() for path in first)
    with rdb.open(tmp_path / "a", mirror=tmp_path / "mirror") as buf:
        go_on(buf)
    assert not caplog.records
    assert_tidy(files(tmp_path / read))
    assert_removable(tmp_path / read)


def test_a_damaged_segment_is_replaced_from_the_mirror(tmp_path):
    with rdb.Buffer(100, tmp_path / "a", mirror=tmp_path / "mirror") as buf:
        grow(buf, 100)
    largest = max(tmp_path.glob("a/segments/*.seg"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    with rdb.open(tmp_path / "a", mirror=tmp_path / "mirror") as buf:
        assert_whole(buf)
    assert maintenance.verify(tmp_path / "a").ok


@pytest.mark.filterwarnings("ignore:No episode boundary")
def test_tools_leave_nothing_mapped(tmp_path, temporary):
    with rdb.Buffer(None, tmp_path / "a", fields={"step": rdb.Field(mutable=True)}) as buf:
        grow(buf, 300)
        rdb.export_to(buf, tmp_path / "rows.npz")
    maintenance.verify(tmp_path / "a")
    maintenance.repair(tmp_path / "a", tmp_path / "repaired")
    rdb.import_from(tmp_path / "rows.npz", tmp_path / "imported").close()
    for name in ("a", "repaired", "imported"):
        assert disk_bytes(tmp_path / name) > 300 * 17 * 8
        assert_removable(tmp_path / name)
    assert {path.name for path in tmp_path.rglob("*")} == {"rows.npz", "temporary"}
