"""What is saved when a run ends: by `close`, by an exception, by the collector or by the program's end."""

import contextlib
import gc
import logging
import os
import shutil
import subprocess
import sys
import threading
from textwrap import dedent

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import column, run_python, steps
from tests.systems import needs_fork, removes_open_files


def held(path):
    with rdb.open(path, readonly=True) as buf:
        return column(buf, "x") if len(buf) else []


def train(buf, stop_at=None, error=KeyboardInterrupt, sample=True):
    for step in range(buf.meta.get("step", 0), 30):
        if step == stop_at:
            raise error
        buf.add(x=step)
        if sample:
            buf.sample(4)
        if step % 10 == 9:
            buf.checkpoint(meta={"step": step + 1})


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError, SystemExit])
@pytest.mark.parametrize("sample", [True, False])
@pytest.mark.parametrize("closer", [contextlib.closing, lambda buf: buf])
def test_a_loop_stopped_before_its_first_checkpoint_starts_afresh(error, sample, closer, tmp_path, caplog):
    with pytest.raises(error), closer(rdb.Buffer(100, tmp_path)) as buf:
        train(buf, 7, error, sample)
    assert "(7 new rows)" in caplog.text
    with rdb.Buffer(100, tmp_path) as buf:
        train(buf)
    assert held(tmp_path) == list(range(30))


def test_a_loop_that_catches_ctrl_c_goes_back_to_the_rows_it_began_with(tmp_path):
    with rdb.Buffer(100, tmp_path) as buf:
        buf.add(x=-1)
    with rdb.Buffer(100, tmp_path) as buf, contextlib.suppress(KeyboardInterrupt):
        train(buf, 7)
    assert held(tmp_path) == [-1]


def test_save_on_close_keeps_a_stopped_loops_rows(tmp_path):
    with pytest.raises(KeyboardInterrupt), rdb.Buffer(100, tmp_path, save_on_close=True) as buf:
        train(buf, 2)
    assert held(tmp_path) == [0, 1]


def test_a_recording_that_reads_meta_and_ends_well_keeps_its_rows_and_is_warned(tmp_path, caplog):
    with rdb.Buffer(100, tmp_path) as buf:
        buf.add(x=buf.meta.get("step", 0))
    assert held(tmp_path) == [0]
    assert "saved without meta" in caplog.text


def test_reading_meta_counts_only_before_changes_that_the_program_does_not_save_itself(tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt), rdb.Buffer(100, tmp_path) as buf:
        assert buf.meta == {}
        buf.add(x=0)
        buf.checkpoint()
        buf.add(x=1)
        assert buf.meta == {}
        raise KeyboardInterrupt
    assert (held(tmp_path), caplog.text) == ([0, 1], "")


def test_a_recording_that_exports_and_saves_is_still_a_recording(tmp_path):
    with pytest.raises(KeyboardInterrupt), rdb.Buffer(100, tmp_path / "a") as buf:
        buf.extend(steps(0, 2), x=[0, 1])
        rdb.export_to(buf, tmp_path / "rows.npz")
        buf.save(tmp_path / "copy")
        buf.extend(steps(2, 3), x=[2])
        raise KeyboardInterrupt
    assert held(tmp_path / "a") == [0, 1, 2]


ENDINGS = {
    "checkpoint": lambda buf: buf.checkpoint(buf.meta),
    "close": lambda buf: buf.close(save=True),
    "save": lambda buf: buf.save(buf.path),
    "save_on_close": lambda buf: None,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("meta", [{}, {"step": 1}])
def test_a_run_that_only_samples_can_save_its_random_state(ending, meta, tmp_path):
    twin = rdb.Buffer(100, seed=0)
    with rdb.Buffer(100, tmp_path, seed=0) as buf:
        for each in (buf, twin):
            each.extend(x=np.arange(100))
        buf.checkpoint(meta)
    for _ in range(3):
        with rdb.Buffer(100, tmp_path, save_on_close=ending == "save_on_close") as buf:
            loader = buf.loader(8)
            assert (next(loader).ids.tolist(), buf.meta) == (twin.sample(8).ids.tolist(), meta)
            ENDINGS[ending](buf)


def test_sampling_alone_makes_no_checkpoint_unless_asked_and_neither_does_nothing(tmp_path, caplog):
    with rdb.Buffer(100, tmp_path) as buf:
        buf.extend(x=np.arange(100))
    with rdb.open(tmp_path) as buf:
        buf.sample(8)
    rdb.open(tmp_path).close(save=True)
    with rdb.open(tmp_path) as buf:
        assert (len(buf.checkpoints), caplog.text) == (1, "")


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_buffer_is_closed(in_a_cycle, tmp_path, caplog):
    buf = rdb.Buffer(100, tmp_path / "a", mirror=tmp_path / "mirror")
    buf.add(x=1)
    buf.owner = buf if in_a_cycle else None
    del buf
    if in_a_cycle:
        gc.collect()
    rdb.open(tmp_path / "a").close()
    assert (held(tmp_path / "a"), held(tmp_path / "mirror")) == ([1], [1])
    assert str(tmp_path) not in caplog.text


@pytest.mark.parametrize("save_on_close", [None, False])
def test_a_dropped_buffer_says_what_it_leaves_out_unless_told_to(save_on_close, tmp_path, caplog):
    buf = rdb.Buffer(100, tmp_path, save_on_close=save_on_close)
    buf.checkpoint({"step": 0})
    buf.extend(x=[1, 2, 3])
    del buf
    assert held(tmp_path) == []
    assert caplog.text.count("(3 new rows)") == (save_on_close is None)


@pytest.mark.filterwarnings("error")
@removes_open_files
def test_a_dropped_buffer_that_cannot_save_says_so(tmp_path, caplog):
    buf = rdb.Buffer(100, tmp_path / "a")
    buf.extend(x=[1, 2, 3])
    shutil.rmtree(tmp_path / "a")
    del buf
    assert "(3 new rows): it was never closed, and saving them failed" in caplog.text
    assert not (tmp_path / "a").exists()


def test_a_buffer_may_be_dropped_on_its_own_writer_thread(tmp_path):
    owners, said = [rdb.Buffer(100, tmp_path)], threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: "(1 new rows)" in record.getMessage() and said.set()
    logging.getLogger("replaydb").addHandler(handler)
    try:
        owners[0].checkpoint({"step": 0})
        owners[0].add(x=1)
        thread = owners[0]._engine.checkpoints.backing._thread
        thread.submit(owners.clear)
        assert said.wait(20)
    finally:
        logging.getLogger("replaydb").removeHandler(handler)


def test_the_end_of_a_program_does_what_close_would(tmp_path):
    code = """
        import atexit, multiprocessing, os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.

        def new(name, **options):
            buf = rdb.Buffer(100, os.path.join(sys.argv[1], name), **options)
            buf.add(x=1)
            return buf

        def in_a_child():
            global own
            own = new("child")

        plain, scratch = new("plain"), new("scratch", save_on_close=False)
        mirrored = new("mirrored", mirror=os.path.join(sys.argv[1], "mirror"))
        if hasattr(os, "fork"):
            child = multiprocessing.get_context("fork").Process(target=in_a_child)
            child.start()
            child.join()
        else:
            in_a_child()

        handled, threaded, loop = new("handled"), new("threaded"), new("loop")
        atexit.register(handled.close, save=False)
        threading.Thread(target=lambda: (threading.main_thread().join(), threaded.add(x=2))).start()
        loop.add(x=loop.meta.get("step", 0))
    """
    result = run_python(code, tmp_path)
    found = {name: held(tmp_path / name) for name in os.listdir(tmp_path)}
    kept = {name: [1] for name in ("plain", "mirrored", "mirror", "child")}
    assert found == kept | {"threaded": [1, 2], "scratch": [], "handled": [], "loop": []}
    (line,) = result.stderr.splitlines()
    assert f"{tmp_path / 'loop'} without the changes since its last checkpoint (2 new rows)" in line


@needs_fork
def test_a_forked_child_leaves_its_parents_buffers_alone(tmp_path):
    code = """
        import os, warnings
        warnings.simplefilter("ignore")  # Of forking beside threads.
        buffers = [rdb.Buffer(100, os.path.join(sys.argv[1], name)) for name in "ab"]
        for buf in buffers:
            buf.add(x=1)
        if os.fork() == 0:
            del buffers[0]
            sys.exit()
        os.wait()
        for buf in buffers:
            buf.close(save=False)
    """
    result = run_python(code, tmp_path)
    assert (result.returncode, result.stderr, held(tmp_path / "a"), held(tmp_path / "b")) == (0, "", [], [])


def test_rows_added_by_the_very_last_exit_handler_are_reported(tmp_path):
    code = """
        import atexit, sys
        atexit.register(lambda: buf.add(x=2))
        import replaydb as rdb
        buf = rdb.Buffer(100, sys.argv[1])
        buf.add(x=1)
    """
    result = subprocess.run([sys.executable, "-c", dedent(code), tmp_path], capture_output=True, text=True)
    assert held(tmp_path) == [1]
    assert "(1 new rows)" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_buffer_that_outlives_the_modules_ends_quietly(tmp_path):
    result = run_python("import os; os.buf = rdb.Buffer(100, sys.argv[1]); os.buf.add(x=1)", tmp_path)
    assert (held(tmp_path), result.stderr) == ([1], "")
