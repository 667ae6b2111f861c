"""Scratch folders: they go with their owner, and never before."""

import errno
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaydb as rdb
from replaydb._platform import locks
from replaydb._store.disk import scratch as scratch_module
from replaydb._store.disk.scratch import Scratch
from tests.systems import KILL, KILLED, needs_flock, needs_fork, needs_links

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

PRELUDE = "import os, sys, pathlib; from replaydb._store.disk.scratch import Scratch\n"


def run(code, *arguments, returns=0):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (returns, "")
    return done.stdout


@pytest.fixture(params=["in a parent", "in the temporary directory"])
def parent(request, temporary):
    """What `Scratch` is given. Either way its folders are in `temporary`."""
    return temporary if request.param == "in a parent" else None


def test_it_goes_when_it_is_closed_or_dropped(parent, temporary):
    with Scratch(parent) as scratch:
        assert os.listdir(scratch.path) == []
        (scratch.path / "file").touch()
        assert [name.startswith(".") for name in os.listdir(temporary)] == [parent is not None]
    assert os.listdir(temporary) == []
    scratch.close()
    Scratch(parent)
    assert os.listdir(temporary) == []


def test_it_can_outlive_its_user(parent, temporary):
    class User:
        pass

    Scratch(parent).outlive(user := User())
    gc.collect()
    assert len(os.listdir(temporary)) == 1
    del user
    assert os.listdir(temporary) == []


def test_the_next_one_sweeps_the_dead_and_leaves_the_living(parent, temporary):
    with Scratch(parent) as living:
        code = f"s = Scratch(*map(pathlib.Path, sys.argv[1:])); (s.path / 'file').touch(); {KILL}"
        run(PRELUDE + code, *filter(None, [parent]), returns=KILLED)
        assert len(os.listdir(temporary)) == 2
        Scratch(parent).close()
        assert list(temporary.iterdir()) == [living.path.parent]


def test_one_that_was_killed_half_made_or_half_removed_is_swept(tmp_path):
    for name, entry in {"a": "", "b": "store"}.items():
        (tmp_path / f".replaydb-temporary-{name}" / entry).mkdir(parents=True)
    Scratch(tmp_path).close()
    assert os.listdir(tmp_path) == []


@needs_links
def test_a_sweep_follows_no_link_and_takes_no_other_name(tmp_path):
    (tmp_path / "replaydb-runs" / "store").mkdir(parents=True)
    (tmp_path / ".replaydb-temporary-link").symlink_to(tmp_path / "replaydb-runs")
    (tmp_path / ".replaydb-temporary-file").touch()
    before = sorted(tmp_path.rglob("*"))
    Scratch(tmp_path).close()
    assert sorted(tmp_path.rglob("*")) == before


def test_one_that_is_swept_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    claim, swept = scratch_module._claim, []

    def sweep_first(root):
        monkeypatch.undo()
        Scratch(tmp_path).close()
        swept.append(not root.exists())
        return claim(root)

    monkeypatch.setattr(scratch_module, "_claim", sweep_first)
    with Scratch(tmp_path) as scratch:
        assert swept == [True] and scratch.path.is_dir()


def test_many_at_once_never_take_each_others(tmp_path):
    def use(number):
        with Scratch(tmp_path) as scratch:
            (scratch.path / "file").write_text(str(number))
            return int((scratch.path / "file").read_text())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, range(500))) == list(range(500))
    Scratch(tmp_path).close()
    assert os.listdir(tmp_path) == []


@needs_flock
@pytest.mark.parametrize(
    ("name", "locked"), [("replaydb-remote-x", "replaydb-remote-x/owner"), (".replaydb-scratch-x",) * 2]
)
def test_the_first_releases_folders_are_swept_once_their_owner_has_gone(name, locked, tmp_path):
    (tmp_path / name / "store").mkdir(parents=True)
    (tmp_path / locked).touch()
    owner = os.open(tmp_path / locked, os.O_RDONLY)
    locks.lock(owner)
    Scratch(tmp_path).close()
    assert (tmp_path / name / "store").is_dir()
    os.close(owner)
    Scratch(tmp_path).close()
    assert os.listdir(tmp_path) == []


@needs_fork
@pytest.mark.parametrize("ending", ["scratch.close(); os._exit(0)", "sys.exit()"])
def test_a_forked_child_neither_removes_nor_unlocks_it(ending, temporary):
    code = f"""
scratch = Scratch()
if os.fork() == 0:
    {ending}
os.wait()
Scratch().close()
print(scratch.path.is_dir())
"""
    assert run(PRELUDE + code) == "True\n"
    assert os.listdir(temporary) == []


@needs_fork
def test_it_stays_for_a_forked_child_whose_parent_was_killed(temporary):
    code = f"""
scratch, (parent_gone, held) = Scratch(), os.pipe()
if os.fork():
    {KILL}
os.close(held)
os.read(parent_gone, 1)
Scratch().close()
print(scratch.path.is_dir())
"""
    assert run(PRELUDE + code, returns=KILLED) == "True\n"


def test_it_serves_every_exit_handler_and_then_goes_though_it_is_still_held(temporary):
    code = f"""
import atexit, threading
atexit.register(lambda: print(path.is_dir()))
{PRELUDE}
scratch = Scratch()
path = scratch.path
threading.Thread(target=lambda held: threading.Event().wait(), args=(scratch,), daemon=True).start()
"""
    assert run(code) == "True\n"
    assert os.listdir(temporary) == []


@needs_flock
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EPERM], ids=errno.errorcode.get)
def test_without_flock_an_export_works_and_no_sweep_takes_its_folder(code, tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(code, os.strerror(code))

    buf = rdb.Buffer(10)
    buf.extend(reward=[1.0, 2.0])
    monkeypatch.setattr("fcntl.flock", no_flock)
    assert rdb.export_to(buf, tmp_path / "rows.npz") == 2
    with pytest.raises(OSError, match=str(tmp_path)):
        rdb.import_from(tmp_path / "rows.npz", tmp_path / "store")
    with Scratch(tmp_path, needs_lock=False) as unlocked:
        monkeypatch.undo()
        Scratch(tmp_path).close()
        assert unlocked.path.is_dir()
    assert os.listdir(tmp_path) == ["rows.npz"]


@pytest.mark.parametrize("target_exists", [False, True])
def test_what_a_killed_import_left_goes_with_the_next(target_exists, tmp_path):
    np.savez(source := tmp_path / "rows.npz", reward=np.arange(3.0), done=np.arange(3) == 2)
    (target := tmp_path / "stores" / "new").parent.mkdir()
    if target_exists:
        target.mkdir()
    code = f"""
import os, sys, replaydb as rdb
rdb.Buffer.checkpoint = lambda *_: {KILL}
rdb.import_from(*sys.argv[1:])
"""
    run(code, source, target, returns=KILLED)
    assert len(list(tmp_path.rglob(".replaydb-*"))) == 1
    with rdb.import_from(source, target) as buf:
        assert buf.get(buf.ids())["reward"].tolist() == [0, 1, 2]
    assert list(tmp_path.rglob(".replaydb-*")) == []
