"""A checkpoint that returns can be opened, even if its rows' files were purged under the writer."""

import os

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import TINY, column, tuned


def segments(path):
    return sorted((path / "segments").glob("*.seg"))


def saved_rows(path):
    with rdb.open(path, readonly=True) as buf:
        return column(buf, "x")


@pytest.mark.parametrize("held", ["in memory", "mapped", "mapped and unverified", "spilled"])
@pytest.mark.parametrize("purged", [slice(0, 1), slice(None)])
def test_purged_rows_are_written_again(held, purged, tmp_path):
    with tuned(TINY if held == "spilled" else {}):
        buf = rdb.Buffer(None, tmp_path)
        for start in range(0, 3000, 500):
            buf.extend(x=np.arange(start, start + 500))
            if held != "spilled":
                buf.checkpoint()
        if "mapped" in held:
            buf.close()
            buf = rdb.open(tmp_path, verify=held == "mapped")
        with buf:
            buf._engine.checkpoints.backing.wait()
            for path in segments(tmp_path)[purged]:
                path.unlink()
            for start in range(3000, 5000, 500):
                buf.extend(x=np.arange(start, start + 500))
            buf.checkpoint()
            assert saved_rows(tmp_path) == column(buf, "x") == list(range(5000))


def test_a_file_that_was_emptied_is_written_again(tmp_path):
    with rdb.Buffer(None, tmp_path) as buf:
        buf.extend(x=np.arange(100))
        buf.checkpoint()
        os.truncate(segments(tmp_path)[0], 0)
        buf.checkpoint()
        assert saved_rows(tmp_path) == list(range(100))


@pytest.mark.parametrize("file", [0, 1])
def test_closing_mends_the_last_checkpoint(file, tmp_path):
    with rdb.Buffer(None, tmp_path) as buf:
        buf.extend(x=np.arange(100))
        buf.checkpoint({"step": 7})
        segments(tmp_path)[file].unlink()
    with rdb.open(tmp_path) as buf:
        assert (column(buf, "x"), buf.meta) == (list(range(100)), {"step": 7})


@pytest.mark.parametrize("save", [None, True])
@pytest.mark.parametrize("loss", ["unpinned", "purged"])
def test_closing_at_an_older_checkpoint_that_has_gone_does_not_roll_back(loss, save, tmp_path):
    with rdb.Buffer(1, tmp_path, keep=1) as buf:
        for step in range(3):
            buf.add(x=step)
            buf.checkpoint({"step": step}, pin=step == 0)
    buf = rdb.open(tmp_path, checkpoint=1)
    if loss == "unpinned":
        buf.unpin(1)
    else:
        buf._engine.checkpoints.backing.directory.segment_path(
            buf._engine.checkpoints.backing.directory.require(1).meta
        ).unlink()
    buf.close(save=save)
    assert saved_rows(tmp_path) == [2]
