"""`mirror=` and `checkpoint=`, which both `Buffer` and `open` take."""

import pickle
import shutil
from functools import partial

import pytest

import replaydb as rdb
from tests.buffer.support import column, files

OPENERS = pytest.mark.parametrize("opener", [rdb.open, partial(rdb.Buffer, 10)], ids=["open", "Buffer"])


@pytest.fixture
def mirror(tmp_path):
    """It and the store `a` have checkpoints 1 to 3. The store `stale` has only the first."""
    for step in (1, 2, 3):
        with rdb.Buffer(10, tmp_path / "a", mirror=tmp_path / "mirror") as buf:
            buf.add(x=step)
            buf.checkpoint({"step": step})
        if step == 1:
            shutil.copytree(tmp_path / "a", tmp_path / "stale")
    return tmp_path / "mirror"


def test_buffer_goes_on_from_an_older_checkpoint_with_its_own_arguments(mirror, tmp_path):
    with rdb.Buffer(2, tmp_path / "a", checkpoint=2, sampler=rdb.Prioritized()) as buf:
        assert buf.meta == {"step": 2}
        buf.add(x=9, priority=2)
        assert (column(buf, "x"), buf.checkpoint().number) == ([2, 9], 4)


@OPENERS
@pytest.mark.parametrize("path", ["a", "stale", "empty"])
@pytest.mark.parametrize(("number", "rows"), [(None, [1, 2, 3]), (2, [1, 2])])
def test_a_writer_resumes_from_either_copy_and_uploads(opener, path, number, rows, mirror, tmp_path):
    with opener(tmp_path / path, mirror=mirror, checkpoint=number) as buf:
        assert (column(buf, "x"), buf.meta, buf.capacity) == (rows, {"step": rows[-1]}, 10)
        buf.add(x=9)
        buf.checkpoint()
    with rdb.open(mirror, readonly=True) as buf:
        assert column(buf, "x") == [*rows, 9]


@OPENERS
def test_an_older_checkpoint_that_only_the_mirror_keeps_is_fetched(opener, mirror, tmp_path):
    with rdb.Buffer(10, tmp_path / "a", keep=1) as buf:
        buf.clear()
        buf.checkpoint()
    with opener(tmp_path / "a", mirror=mirror, checkpoint=2) as buf:
        assert column(buf, "x") == [1, 2]


@pytest.mark.parametrize("path", ["a", "stale", "empty"])
@pytest.mark.parametrize(("number", "rows"), [(None, [1, 2, 3]), (1, [1]), (2, [1, 2])])
def test_a_reader_takes_either_copy_and_writes_nothing(path, number, rows, mirror, tmp_path):
    before = files(tmp_path)
    with rdb.open(tmp_path / path, mirror=mirror, checkpoint=number, readonly=True) as buf:
        assert column(buf, "x") == column(pickle.loads(pickle.dumps(buf)), "x") == rows
    assert files(tmp_path) == before


def test_a_reader_prefers_a_newer_local_store_and_refuses_anothers_mirror(mirror, tmp_path):
    with rdb.open(tmp_path / "a") as buf:
        buf.checkpoint({"step": 4})
    assert rdb.open(tmp_path / "a", mirror=mirror, readonly=True).meta == {"step": 4}
    rdb.Buffer(10).save(tmp_path / "other")
    with pytest.raises(rdb.StoreError, match="another buffer's store"):
        rdb.open(tmp_path / "other", mirror=mirror, readonly=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda path, mirror: rdb.Buffer(10, path, checkpoint=1),
        lambda path, mirror: rdb.Buffer(10, path, checkpoint=1, mirror=mirror),
        lambda path, mirror: rdb.open(path, mirror=mirror),
        lambda path, mirror: rdb.open(path, mirror=mirror, readonly=True),
    ],
)
def test_where_there_is_no_store_none_is_made(call, tmp_path):
    with pytest.raises(FileNotFoundError, match="no replaydb store"):
        call(tmp_path / "a", tmp_path / "mirror")
    assert not list(tmp_path.iterdir())


@OPENERS
def test_what_has_no_meaning_is_refused(opener, mirror, tmp_path):
    with pytest.raises(rdb.StoreError, match=r"no checkpoint 7; it keeps \[1, 2, 3\]"):
        opener(tmp_path / "a", mirror=mirror, checkpoint=7)
    with pytest.raises(ValueError, match="local directory"):
        opener("memory://store", mirror=mirror)
    with pytest.raises(ValueError, match="without a path"):
        rdb.Buffer(10, checkpoint=1)
    opener(tmp_path / "a").close()
