"""Published rows outlast every passing error, and wait in bounded memory."""

import errno
import resource
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import replaydb as rdb
from replaydb._store.format import objects
from replaydb.buffer import engine_of
from replaydb.distributed._processes import messages, owner, publisher
from tests.distributed.share_support import eventually, failing, sessions

FULL = OSError(errno.ENOSPC, "No space left on device")


def held(buf):
    return buf.get(buf.ids())["x"].tolist()


def test_a_checkpoint_in_the_middle_of_a_read_leaves_rows_waiting_and_says_so(tmp_path, monkeypatch, caplog):
    checkpoints, decode = [], objects._untagged

    def interrupted(*arguments):
        """What a signal handler could do, since decoding runs Python code."""
        if not checkpoints:
            conn.extend(x=[1, 2])
            checkpoints.append(buf.checkpoint())
        return decode(*arguments)

    with rdb.Buffer(None, tmp_path, fields={"x": rdb.Field(dtype=object)}) as buf:
        with buf.share().connect() as conn:
            conn.add(x=0)
            with monkeypatch.context() as patch:
                patch.setattr(objects, "_untagged", interrupted)
                buf.get([0])
        assert checkpoints[0].rows == 1
        assert "lacks the rows that were published during that call" in caplog.text
        assert buf.checkpoint().rows == 3
        assert [buf.get(episode.ids)["x"] for episode in buf.episodes()] == [[0, 1, 2]]


@pytest.mark.parametrize("trouble", [FULL, MemoryError(), KeyboardInterrupt(), rdb.StoreError("moved")])
def test_a_checkpoint_that_cannot_take_rows_in_raises_and_the_next_has_them(tmp_path, trouble):
    with rdb.Buffer(None, tmp_path) as buf, buf.share().connect() as conn:
        conn.add(x=0)
        with buf._lock, failing(buf, trouble), pytest.raises(type(trouble)):
            conn.extend(x=[1, 2])
            buf.checkpoint()
        assert buf.checkpoints == []
        assert buf.checkpoint().rows == 3


@pytest.mark.parametrize("trouble", [FULL, MemoryError(), rdb.StoreError("moved")])
def test_reading_goes_on_while_rows_wait(trouble):
    with rdb.Buffer(None) as buf, buf.share().connect() as conn:
        conn.add(x=0)
        with failing(buf, trouble):
            conn.add(x=1)
            assert held(conn) == [0]
        assert held(conn) == [0, 1]


def run_out_of_memory():
    """In a process of its own, whose address space is too small for the rows, and then is not."""
    with rdb.Buffer(None) as buf, buf.share().connect() as large, buf.share().connect() as small:
        rows = np.arange(1, 31, dtype=np.uint8).repeat(1 << 20).reshape(30, -1)
        buf.add(x=rows[0])
        small.add(x=rows[1])  # The rings grow, which needs the owner.
        small.flush()
        large.extend(x=rows)
        large.flush()
        with buf._lock:
            large.extend(x=rows)
            small.add(x=rows[2])
            with open("/proc/self/statm") as sizes:
                used = int(sizes.read().split()[0]) * resource.getpagesize()
            before = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 20), before[1]))
            with suppress(MemoryError):
                engine_of(buf).checkpoints.take_in_published()
            resource.setrlimit(resource.RLIMIT_AS, before)
            assert len(buf) == 33
        assert large.get(large.ids())["x"][:, 0].tolist() == [1, 2, *range(1, 31), 3, *range(1, 31)]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, and limits the address space")
def test_rows_wait_for_memory_and_do_not_hold_up_other_connections():
    code = f"from {__name__} import run_out_of_memory; run_out_of_memory()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


def test_a_call_that_the_owner_has_no_memory_to_read_leaves_the_connection_open(monkeypatch):
    read = messages.read

    def short_of_memory(area):
        if (message := read(area))[0] == "fetch":
            raise MemoryError
        return message

    with rdb.Buffer(None) as buf, buf.share().connect() as conn:
        conn.add(x=0)
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(messages, "read", short_of_memory)
            conn.get([0])
        conn.add(x=1)
        assert held(conn) == [0, 1]


@pytest.mark.parametrize("options", [{}, {"partition_capacity": {"demo": 1000}}], ids=["plain", "may-refuse"])
def test_while_the_disk_is_full_an_add_either_returns_and_is_kept_or_raises_and_is_not(monkeypatch, options):
    monkeypatch.setattr(publisher, "_RING_BYTES", 1024)
    with rdb.Buffer(1000, **options) as buf, buf.share().connect() as conn:
        conn.add(x=0)
        returned = [0]
        with failing(buf, FULL):
            for x in range(1, 100):
                with suppress(OSError):
                    conn.add(x=x)
                    returned.append(x)
        assert 1 < len(returned) <= 1024 // 32
        assert held(conn) == returned


def test_connections_that_come_and_go_cannot_leave_rows_waiting_without_bound(monkeypatch):
    monkeypatch.setattr(owner, "_MOST_LEFT_WAITING", 3)
    with rdb.Buffer(None) as buf:
        returned = [buf.add(x=0)]
        with failing(buf, FULL):
            for x in range(1, 8):
                with pytest.raises(OSError, match="No space"), buf.share().connect() as conn:
                    conn.add(x=x)
                    returned.append(x)
                eventually(lambda: all(session.ended for session in sessions(buf)))
            with buf.share().connect() as learner:
                assert learner.sample(1)["x"] == 0
        with buf.share().connect() as conn:
            conn.add(x=9)
        assert returned == [0, 1, 2, 3]
        assert held(buf) == [*returned, 9]
