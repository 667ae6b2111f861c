"""Real kills, Ctrl-C, exits and full disks."""

import itertools
import shutil
import subprocess
import threading
from functools import partial

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from tests.buffer.support import TINY, tuned
from tests.interrupting import interrupted
from tests.store import curating
from tests.store.support import SCALE, assert_whole, fingerprint, finish, grow, rows, start_python
from tests.systems import QEMU, WINDOWS, needs_signals

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("killer", ["kill_writers", "kill_curators"])
def test_kills_at_random_moments(killer, tmp_path):
    """20 kills, times REPLAYDB_TEST_SCALE. A process without threads forks the writers, for speed."""
    code = f"from tests.store import kills; kills.{killer}(sys.argv[1], int(sys.argv[2]))"
    kills = (8 if WINDOWS or QEMU else 20) * SCALE  # There each takes seconds.
    out, _ = finish(start_python(code, tmp_path / "a", kills))
    print("\n" + out)
    assert out.startswith(f"{kills} kills")


def add_in_step(buf, count):
    added = buf.stats()["added"]
    step = np.arange(added, added + count)
    return lambda: buf.extend(rows(added, added + count), value=step, priority=step + 1.0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["extend", "checkpoint", "checkpoint_async", "save", "close"])
@pytest.mark.timeout(300 * SCALE)
def test_ctrl_c_at_any_point(call, ram):
    options = {"fields": {"value": rdb.Field(mutable=True)}, "sampler": rdb.Prioritized()}
    stride = 1 if SCALE > 1 else {"extend": 1, "save": 47}.get(call, 7)
    for count, at in enumerate(itertools.count(0, stride)):
        own, copy = ram / f"{call}-{at}", ram / f"{call}-{at}-copy"
        with tuned(TINY), rdb.Buffer(50, own, save_on_close=call == "close", **options) as buf:
            add_in_step(buf, 24)()
            meta = {"added": 24}
            action = {
                "extend": add_in_step(buf, 20),
                "checkpoint": lambda buf=buf, meta=meta: buf.checkpoint(meta),
                "checkpoint_async": lambda buf=buf, meta=meta: buf.checkpoint_async(meta).result(),
                "save": lambda buf=buf, meta=meta, copy=copy: buf.save(copy, meta=meta),
                "close": buf.close,
            }[call]
            hit = interrupted(action, at)
            if call != "close":
                assert len(buf) in (24, 44)
                add_in_step(buf, 5)()
                meta = {"added": len(buf)}
                buf.save(copy, meta=meta) if call == "save" else buf.checkpoint(meta)
        with rdb.open(path := copy if call == "save" else own) as buf:
            assert buf.meta == ({} if call == "close" else meta)
            assert buf.get(buf.ids())["value"].tolist() == list(range(meta["added"]))
            assert np.array_equal(buf.priorities(buf.ids()), buf.ids() + 1.0)
        assert maintenance.verify(path).ok
        for folder in {own, path}:  # Ctrl-C just as `open` returns leaves that file open.
            shutil.rmtree(folder, ignore_errors=WINDOWS)
        if not hit:
            print(f"\n{call}: {count} interruptions")
            assert count > 3
            break


CURATIONS = {
    "extend": lambda buf: buf.extend(curating.rows_at(np.arange(900, 940))),
    "remove": lambda buf: buf.remove(buf.ids()[1:-3]),
    "clear": lambda buf: buf.clear(0),
    "annotate": lambda buf: buf.annotate(buf.ids(), task="lift"),
    "add_field": lambda buf: buf.add_field("cost", 2.0),
    "make_mutable": lambda buf: buf.make_mutable("frames"),
    "resize": lambda buf: buf.resize(9),
    "resize partitions": lambda buf: buf.resize(70, partition_capacity=5),
    "end_episode": lambda buf: buf.end_episode(gap=True, attrs={"task": "lift"}),
    "update": lambda buf: buf.update(buf.ids(), score=3.0, reward=4.0),
    "update_priorities": lambda buf: buf.update_priorities(buf.ids(), 5.0),
    "checkpoint": lambda buf: buf.path and buf.checkpoint(),
}
QUICK_STRIDES = {"remove": 11, "annotate": 7, "clear": 29, "resize": 1, "end_episode": 1}
QUICK_STRIDES |= dict.fromkeys(["resize partitions", "update", "update_priorities"], 13)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", CURATIONS)
@pytest.mark.timeout(300 * SCALE)
def test_ctrl_c_at_any_point_of_curation(call, ram):
    """The call has happened or has not, and the run goes on alike either way once it has been repeated."""

    def seen(buf):
        return fingerprint(buf), [episode.ended for episode in buf.episodes()]

    start, path = ram / f"before {call}", ram / call
    with curating.open_buffer(start) as buf:
        curating.Run(buf).play(), buf.checkpoint()
    twin = curating.Run(curating.open_buffer()).play_to(2)
    before = seen(twin.buf)
    CURATIONS[call](twin.buf)
    after = seen(twin.buf)
    twin.play()
    for at in itertools.count(0, 1 if SCALE > 1 else QUICK_STRIDES.get(call, 199)):
        with curating.open_buffer(shutil.copytree(start, path)) as buf:
            run = curating.Run(buf).play()
            hit = interrupted(partial(CURATIONS[call], buf), at)
            assert seen(buf) in (before, after), at
            if seen(buf) == before:
                CURATIONS[call](buf)
            run.play(), buf.checkpoint()
        with rdb.open(path) as buf:
            assert curating.Run(buf).state() == twin.state(), at
        shutil.rmtree(path)
        if not hit:
            break
    shutil.rmtree(start)
    print(f"\n{call}: {at} points")
    assert at


@needs_signals
def test_real_ctrl_c_in_a_training_loop(tmp_path):
    code = """
        import random, signal
        from replaydb._store import tuning
        tuning.MAX_BLOCK_BYTES, tuning.SPILL_BYTES = 1 << 14, 1 << 17
        chance, armed = random.Random(0), False

        def ctrl_c(*_):
            if armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, ctrl_c)
        with rdb.Buffer(3000, sys.argv[1]) as buf:
            for _ in range(int(sys.argv[2])):
                before = buf.stats()["added"]
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 4e-3), 0.05)
                    while True:
                        grow(buf, 500)
                except KeyboardInterrupt:
                    armed = False
                assert (buf.stats()["added"] - before) % 500 == 0
            signal.setitimer(signal.ITIMER_REAL, 0)
            grow(buf, 1)
            assert_whole(buf)
    """
    finish(start_python(code, tmp_path / "a", 50 * SCALE))
    assert maintenance.verify(tmp_path / "a").ok
    with rdb.open(tmp_path / "a") as buf:
        assert_whole(buf)


@pytest.mark.parametrize(
    "ending",
    [
        "save(); sys.exit()",
        "save(); del buf",
        "save(); sys.excepthook = lambda *_: None; raise KeyboardInterrupt",
        "import atexit; atexit.register(save)",
        "import threading; threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()",
    ],
    ids=["exit", "dropped", "uncaught", "atexit", "thread"],
)
def test_a_checkpoint_in_flight_at_exit_is_finished(ending, tmp_path):
    code = f"""
        import time
        from replaydb._store.disk import files
        sync = files.sync
        buf = rdb.Buffer(100, sys.argv[1])
        buf.extend(rows(0, 50))
        files.sync = lambda path: (time.sleep(0.02), sync(path))
        save = lambda: buf.checkpoint_async({{"added": 50}})
        {ending}
    """
    assert start_python(code, tmp_path / "a").communicate(timeout=120) == ("", "")
    with rdb.open(tmp_path / "a") as buf:
        assert_whole(buf)


def test_a_callback_may_use_the_buffer_while_it_waits_for_the_writer(tmp_path):
    called = threading.Event()
    with rdb.Buffer(100, tmp_path / "a") as buf:
        with buf._lock:
            buf.checkpoint_async().add_done_callback(lambda _: (buf.stats(), called.set()))
            grow(buf, 1)
        assert called.wait(60)


def test_a_really_full_disk(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("`unshare -rm` cannot mount a small file system here")
    code = "from tests.store.full_disk import *; fill_and_free(sys.argv[1]); fill_while_curating(sys.argv[1])"
    out, _ = finish(start_python(code, tmp_path, prefix=mount))
    print("\n" + out)
    assert "refused" in out and "curated" in out
