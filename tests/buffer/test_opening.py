"""Creating, reopening, locking and closing a store."""

import json
import multiprocessing
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, column, contents, files, refused, run_python, steps, whole
from tests.systems import KILLED, WINDOWS, needs_fork, threads_after_fork

WRITES = {
    "add": lambda buf: buf.add(x=0),
    "extend": lambda buf: buf.extend(x=[0, 1]),
    "end_episode": lambda buf: buf.end_episode(),
    "update": lambda buf: buf.update([0], x=[5]),
    "update_priorities": lambda buf: buf.update_priorities([0], [5.0]),
    "merge": lambda buf: buf.merge(rdb.Buffer(5)),
    "clear": lambda buf: buf.clear(),
    "resize": lambda buf: buf.resize(1),
    "checkpoint": lambda buf: buf.checkpoint(),
    "checkpoint_async": lambda buf: buf.checkpoint_async(),
    "unpin": lambda buf: buf.unpin(1),
}
READS = {
    "sample": lambda buf: buf.sample(1),
    "get": lambda buf: buf.get([0]),
    "ids": lambda buf: buf.ids(),
    "episodes": lambda buf: buf.episodes(),
    "epoch": lambda buf: list(buf.epoch(1)),
    "priorities": lambda buf: buf.priorities([0]),
}


@pytest.fixture
def store(tmp_path):
    path = tmp_path / "store"
    with rdb.Buffer(10, path, fields={"x": rdb.Field(mutable=True)}, sampler=rdb.Prioritized()) as buf:
        buf.extend(x=np.arange(6))
        buf.checkpoint(pin=True)
    return path


@pytest.mark.parametrize("capacity", [0, -1, 2.5, float("nan"), float("inf"), "100", True])
def test_a_bad_capacity_is_refused_and_creates_nothing(capacity, tmp_path):
    with pytest.raises((ValueError, TypeError), match="capacity"):
        rdb.Buffer(capacity, tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("keep", [0, -2, 1.5, "all"])
def test_a_bad_keep_is_refused_and_creates_nothing(keep, tmp_path):
    with pytest.raises((ValueError, TypeError), match="keep"):
        rdb.Buffer(10, tmp_path / "store", keep=keep)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("capacity", [1e6, np.int64(10**6), np.float32(1e6)])
def test_any_whole_number_is_a_capacity(capacity):
    assert_same(rdb.Buffer(capacity).capacity, 10**6)


def test_no_capacity_keeps_everything():
    buf = rdb.Buffer(None)
    buf.extend(x=np.arange(100_000))
    assert (buf.capacity, len(buf), buf.stats()["evicted"]) == (None, 100_000, 0)


def test_memory_follows_the_rows_and_not_the_capacity():
    tracemalloc.start()
    try:
        buf = rdb.Buffer(10**9, sampler=rdb.Prioritized())
        buf.extend(steps(0, 10))
        buf.sample(4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(peak, buf.stats()["memory_bytes"]) < 4 << 20


def test_a_new_process_finds_the_same_rows(tmp_path):
    with rdb.Buffer(1000, tmp_path / "store") as buf:
        buf.extend(steps(0, 1000))
        buf.checkpoint()
    code = "buf = rdb.open(sys.argv[1]); np.savez(sys.argv[2], **buf.get(buf.ids()))"
    result = run_python(code, tmp_path / "store", tmp_path / "rows.npz")
    assert result.returncode == 0, result.stderr
    with np.load(tmp_path / "rows.npz") as rows:
        assert_same(rows, steps(0, 1000))


def test_a_killed_writer_leaves_its_checkpoint_and_no_lock(tmp_path):
    code = """
        import os
        buf = rdb.Buffer(100, sys.argv[1])
        buf.extend(x=np.arange(30))
        buf.checkpoint()
        buf.extend(x=np.arange(30, 34))
        os.kill(os.getpid(), 9)
    """
    assert run_python(code, tmp_path).returncode == KILLED
    with rdb.Buffer(100, tmp_path) as buf:
        assert buf.add(x=99) == 30
        assert column(buf, "x") == [*range(30), 99]


@pytest.mark.parametrize("spelling", ["a/b/replay", "replay/", "my replay", "søren/重放", "./a/../replay"])
def test_relative_and_unusual_paths_survive_a_change_of_directory(spelling, tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    monkeypatch.chdir(tmp_path)
    with rdb.Buffer(5, spelling) as buf:
        buf.add(x=1)
        monkeypatch.chdir(tmp_path / "a")
    with rdb.open(tmp_path / spelling) as buf:
        assert column(buf, "x") == [1]


def test_a_file_is_not_a_store(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for opener in (lambda path: rdb.Buffer(5, path), rdb.open):
        with pytest.raises(rdb.StoreError, match=r"notes\.txt.*file"):
            opener(tmp_path / "notes.txt")
    assert files(tmp_path) == {"notes.txt": b"mine"}


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(rdb.StoreError, match=tmp_path.name):
        rdb.Buffer(5, tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_strays_do_not_make_a_folder_foreign(tmp_path):
    (tmp_path / ".DS_Store").write_text("stray")
    with rdb.Buffer(5, tmp_path) as buf:
        buf.add(x=1)
    assert (tmp_path / ".DS_Store").read_text() == "stray"


def test_a_newer_format_is_refused(store):
    marker = store / "replaydb.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 99}))
    before = files(store)
    for opener in (lambda path: rdb.Buffer(10, path), rdb.open):
        with pytest.raises(rdb.StoreError, match=r"(?is)99.*upgrade"):
            opener(store)
    assert files(store) == before


@pytest.mark.parametrize("readonly", [False, True])
def test_open_creates_nothing(readonly, tmp_path):
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(FileNotFoundError, match=path.name):
            rdb.open(path, readonly=readonly)
    assert os.listdir(tmp_path) == []


def test_a_store_without_a_checkpoint_reopens_empty(tmp_path):
    rdb.Buffer(5, tmp_path).close()
    with rdb.Buffer(5, tmp_path) as buf:
        assert (len(buf), buf.meta, buf.checkpoints) == (0, {}, [])


def test_an_unknown_checkpoint_is_refused_and_leaves_no_lock(store):
    with pytest.raises((ValueError, FileNotFoundError), match="41"):
        rdb.open(store, checkpoint=41)
    with rdb.open(store) as buf:
        assert len(buf) == 6


def test_what_is_left_out_comes_from_the_store(tmp_path):
    sampler = rdb.Prioritized(alpha=0.3, beta=0.9, eps=0.01)
    options = {"fields": {"x": rdb.Field(mutable=True)}, "partition_capacity": {"demo": 2, 4: 1}, "keep": 1}
    with rdb.Buffer(10, tmp_path, sampler=sampler, **options) as buf:
        buf.add(x=1.0)
    with rdb.Buffer(10, tmp_path) as buf:
        assert (buf.sampler, buf.partition_capacity) == (sampler, {"demo": 2, 4: 1})
        assert buf.update([0], x=[2.0]) == 1
        buf.checkpoint()
        assert [checkpoint.number for checkpoint in buf.checkpoints] == [2]


def test_declarations_survive_a_checkpoint_before_the_first_row(tmp_path):
    with rdb.Buffer(10, tmp_path, fields={"x": rdb.Field(dtype=np.int8)}) as buf:
        buf.checkpoint()
    with rdb.open(tmp_path) as buf:
        buf.add(x=1)
        assert buf.sample(1)["x"].dtype == np.int8


def test_a_declaration_that_contradicts_the_store_is_refused(store):
    with pytest.raises(rdb.SchemaError, match="x"):
        rdb.Buffer(10, store, fields={"x": rdb.Field(dtype=np.float32, mutable=True)})
    with rdb.Buffer(10, store, fields={"x": rdb.Field(mutable=True)}) as buf:
        assert len(buf) == 6


def test_the_stored_random_state_wins_over_the_seed(tmp_path):
    with rdb.Buffer(100, tmp_path, seed=1) as buf:
        buf.extend(x=np.arange(100))
        buf.checkpoint({"step": 1})
        expected = buf.sample(32).ids
    with rdb.Buffer(100, tmp_path, seed=2) as buf:
        assert_same(buf.sample(32).ids, expected)


@pytest.mark.parametrize("capacity", [6, 50, None])
def test_a_capacity_that_holds_the_rows_is_accepted(capacity, store):
    with rdb.Buffer(capacity, store) as buf:
        buf.extend(x=np.arange(60))
        assert len(buf) == (capacity or 66)


def test_a_capacity_that_would_drop_rows_points_to_resize(store):
    with pytest.raises(rdb.CapacityError, match="resize"):
        rdb.Buffer(5, store)
    with pytest.raises(rdb.CapacityError, match="partition"):
        rdb.Buffer(10, store, partition_capacity=5)
    with rdb.open(store) as buf:
        assert (buf.capacity, len(buf)) == (10, 6)


def test_one_writer_at_a_time(store):
    with rdb.open(store):
        for opener in (lambda path: rdb.Buffer(10, path), rdb.open):
            with pytest.raises(rdb.LockedError, match=r"(?s)store.*readonly"):
                opener(store)
        rdb.open(store, readonly=True).close()
        assert "LockedError" in run_python("rdb.open(sys.argv[1])", store).stderr
    rdb.open(store).close()


def test_a_reader_sees_the_last_checkpoint_and_outlives_its_files(tmp_path, tiny_chunks):
    with rdb.Buffer(200, tmp_path, keep=1) as writer:
        writer.extend(steps(0, 200))
        writer.checkpoint()
        expected = contents(writer)
        writer.extend(steps(200, 210))
        with rdb.open(tmp_path, readonly=True, verify=False) as reader:
            for lap in range(1, 4):
                writer.extend(steps(1000 * lap, 1000 * lap + 200))
                writer.checkpoint()
            assert_same(contents(reader), expected)


def test_a_reader_writes_nothing_to_the_store(store, tiny_chunks):
    (store / "lock").unlink(missing_ok=True)
    before = {path: path.stat().st_mtime_ns for path in (store, *store.rglob("*"))}
    with rdb.open(store, readonly=True) as buf:
        assert buf.readonly
        buf.sample(4)
    assert {path: path.stat().st_mtime_ns for path in (store, *store.rglob("*"))} == before


def test_a_store_can_be_moved(store):
    with rdb.open(shutil.move(store, store.with_name("moved"))) as buf:
        assert column(buf, "x") == list(range(6))


@pytest.mark.parametrize("call", WRITES)
def test_a_reader_refuses_to_write(call, store):
    with rdb.open(store, readonly=True) as buf, refused(buf, rdb.StateError, "read-only"):
        WRITES[call](buf)


@pytest.mark.parametrize("call", WRITES | READS)
def test_a_closed_buffer_refuses_calls(call, store):
    with rdb.open(store) as buf:
        pass
    buf.close()
    assert buf.closed
    assert "closed" in repr(buf)
    with pytest.raises(rdb.StateError, match="closed"):
        (WRITES | READS)[call](buf)


def in_a_forked_child(work):
    if WINDOWS:
        pytest.skip("Windows has no fork")
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def run():
        try:
            answers.put(work())
        except Exception as error:
            answers.put(error)

    child = context.Process(target=run)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    return answers.get()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_use_or_harm_a_writable_buffer(store):
    with rdb.open(store) as buf:
        buf.add(x=6)
        for call in ("add", "extend", "checkpoint", "sample"):
            error = in_a_forked_child(lambda call=call: (WRITES | READS)[call](buf))
            assert isinstance(error, rdb.StateError)
            assert "share()" in str(error)
        before = files(store)
        in_a_forked_child(buf.close)
        assert files(store) == before
        with pytest.raises(rdb.LockedError):
            rdb.open(store)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_keep_the_lock(store):
    context = multiprocessing.get_context("fork")
    started, finish = context.Event(), context.Event()
    child = context.Process(target=lambda: (started.set(), finish.wait(60)))
    with rdb.open(store):
        child.start()
        assert started.wait(60)
    try:
        with rdb.open(store) as buf:
            assert len(buf) == 6
    finally:
        finish.set()
        child.join()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reader_works_in_a_forked_child(store):
    with rdb.open(store, readonly=True) as buf:
        assert_same(in_a_forked_child(lambda: whole(buf.sample(8))), whole(buf.sample(8)))


@pytest.mark.filterwarnings("ignore:.*fork")
@threads_after_fork
def test_a_readers_loader_goes_on_in_a_forked_child(store):
    def five_batches():
        return [next(loader).ids for _ in range(5)]

    with rdb.open(store, readonly=True) as buf, buf.loader(8) as loader:
        next(loader)
        buf.ids()  # Waits for the batches ahead.
        assert_same(in_a_forked_child(five_batches), five_batches())


def test_only_a_reader_pickles_and_it_keeps_its_checkpoint(store):
    with rdb.open(store, readonly=True) as reader:
        pickled = pickle.dumps(reader)
    with rdb.open(store) as writer:
        writer.add(x=6)
        with pytest.raises((TypeError, ValueError), match="share"):
            pickle.dumps(writer)
    with pickle.loads(pickled) as copy:
        assert (copy.readonly, len(copy)) == (True, 6)
