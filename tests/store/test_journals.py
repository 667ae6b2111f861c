"""Journals give up their dead entries and their memory, and lose no value by it."""

import shutil
import threading

import numpy as np
import pytest

import replaydb as rdb
from replaydb._store.contents import Contents
from replaydb._store.disk import files
from tests.buffer.support import assert_same, contents, disk_bytes, tuned
from tests.systems import FOLDER_SLACK

MB = 1 << 20


def filled(path=None, rows=8000, **options):
    fields = {"hidden": rdb.Field(mutable=True)}
    buf = rdb.Buffer(rows, path, fields=fields, sampler=rdb.Prioritized(), seed=0, **options)
    hidden = np.random.default_rng(0).random((rows, 128))
    buf.extend(hidden=hidden, partition=np.arange(rows) % 3)
    return buf


def change(buf, count, rng):
    ids = rng.choice(buf.ids(), count, replace=False)
    buf.update(ids, hidden=rng.random((count, 128)))
    buf.update_priorities(ids, rng.random(count))


def assert_holds(path, buf):
    with rdb.open(path, readonly=True) as saved:
        assert_same(contents(saved), contents(buf))


@pytest.mark.parametrize("verify", [True, False])
def test_trimming_keeps_every_value(verify, tmp_path):
    rng = np.random.default_rng(0)
    buf = filled(tmp_path / "a", 1500, keep=1)
    for turn in range(24):
        buf.extend(hidden=rng.random((turn % 3 * 40, 128)), partition=turn % 4)
        change(buf, rng.choice([5, 200, 900]), rng)
        buf.checkpoint()
        assert_holds(tmp_path / "a", buf)
        assert buf.stats()["disk_bytes"] < FOLDER_SLACK * (2 * buf.stats()["data_bytes"] + MB // 2)
        if turn % 7 == 6:
            buf.close()
            buf = rdb.open(tmp_path / "a", verify=verify)
    buf.close()


def test_values_that_leave_with_their_rows_are_seldom_written_again(tmp_path, monkeypatch):
    written, write_at = [], files.write_at
    with filled(tmp_path / "a") as buf:
        buf.checkpoint()
        monkeypatch.setattr(files, "write_at", lambda *a: written.append(sum(map(len, a[2]))) or write_at(*a))
        for _ in range(30):
            buf.extend(hidden=np.ones((900, 128)), partition=np.arange(900) % 3)
            buf.checkpoint()
    assert sum(written) < 1.3 * 30 * 900 * 1024


@pytest.mark.parametrize("how", ["save without a path", "save with a path", "checkpoint"])
def test_saved_journals_take_no_memory(how, tmp_path):
    rng = np.random.default_rng(0)
    with filled(None if "without" in how else tmp_path / "own") as buf:
        before, target = buf.stats()["memory_bytes"], tmp_path / ("own" if how == "checkpoint" else "copy")
        for _ in range(4):
            buf.checkpoint() if how == "checkpoint" else buf.save(target)
            assert buf.stats()["memory_bytes"] < before + MB
            assert_holds(target, buf)
            change(buf, 3000, rng)


def test_a_second_save_is_still_incremental(tmp_path):
    buf = filled()
    buf.save(tmp_path / "a")
    first = disk_bytes(tmp_path / "a")
    change(buf, 100, np.random.default_rng(0))
    buf.save(tmp_path / "a")
    assert disk_bytes(tmp_path / "a") - first < first / 20
    assert_holds(tmp_path / "a", buf)


@pytest.mark.parametrize("fate", ["kept", "removed", "damaged"])
def test_a_save_elsewhere_is_whole_whatever_became_of_the_last(fate, tmp_path):
    buf = filled()
    buf.save(tmp_path / "a")
    if fate == "removed":
        shutil.rmtree(tmp_path / "a")
    elif fate == "damaged":
        with max((tmp_path / "a" / "segments").iterdir(), key=lambda path: path.stat().st_size).open(
            "r+b"
        ) as file:
            file.seek(MB)
            file.write(b"damage")
    change(buf, 100, np.random.default_rng(0))
    buf.save(tmp_path / "b")
    assert_holds(tmp_path / "b", buf)


def test_queued_checkpoints_hold_little_meta(tmp_path, monkeypatch):
    disk_is_free, publish, asked = threading.Event(), files.publish, []
    with tuned({"QUEUED_META_BYTES": MB}), rdb.Buffer(10, tmp_path / "a") as buf:
        monkeypatch.setattr(files, "publish", lambda *args: disk_is_free.wait(30) and publish(*args))

        def ask():
            for _ in range(5):
                asked.append(buf.checkpoint_async({"weights": np.zeros(600_000, np.uint8)}))

        asking = threading.Thread(target=ask)
        asking.start()
        asking.join(0.5)
        queued = len(asked)
        disk_is_free.set()
        asking.join()
        assert queued <= 2
        assert [future.result().number for future in asked] == [1, 2, 3, 4, 5]


def test_saving_elsewhere_does_not_fill_the_buffers_own_folder(tmp_path):
    rng = np.random.default_rng(0)
    with filled(tmp_path / "own", 2000, save_on_close=False) as buf:
        for _ in range(12):
            change(buf, 1500, rng)
            buf.save(tmp_path / "copy")
            assert buf.stats()["disk_bytes"] < 3 * buf.stats()["data_bytes"]
        buf.checkpoint()
        assert_holds(tmp_path / "own", buf)


def test_a_save_from_a_signal_handler_inside_a_save(tmp_path, monkeypatch):
    buf = filled()
    frozen_logs = Contents.frozen_logs

    def interrupted(contents):
        monkeypatch.undo()
        buf.save(tmp_path / "inner")
        return frozen_logs(contents)

    monkeypatch.setattr(Contents, "frozen_logs", interrupted)
    buf.save(tmp_path / "outer")
    assert_holds(tmp_path / "inner", buf)
    assert_holds(tmp_path / "outer", buf)
