"""`share()` with a socket file and POSIX shared memory, as on macOS. Linux runs the same code here."""

import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb._platform import lines, shared_objects, socket_files
from replaydb.distributed import DisconnectedError
from replaydb.distributed._processes import messages, publisher
from tests.distributed.share_support import die, eventually
from tests.distributed.test_share_processes import (  # noqa: F401 (they run again here)
    FORK,
    exit_code,
    received,
    start,
    test_a_checkpoint_has_the_rows_of_a_process_that_died_without_flushing,
    test_a_forked_child_is_told_to_connect_and_cannot_disturb_its_parent,
    test_a_process_that_is_short_of_descriptors_is_told_so_or_gets_the_whole_connection,
    test_another_user_is_refused_even_with_the_handle,
    test_every_process_is_killed_at_once,
    test_four_processes_see_all_rows_and_each_others_priorities,
    test_the_address_alone_does_not_let_a_process_in,
    test_the_owners_death_is_a_clear_error_even_if_its_child_lives_on,
)

# ruff: noqa: F811 (the fixture `start`)


@pytest.fixture(autouse=True)
def folder(as_on_macos, monkeypatch, tmp_path_factory):
    """The temporary directory. pytest's own are too long for a socket."""
    tmp_path_factory.getbasetemp()  # Or those would be made inside it.
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        monkeypatch.setattr(tempfile, "tempdir", path)
        monkeypatch.setattr(socket_files, "_SHORT_FOLDER", path)
        yield Path(path)


def share_threads():
    return {thread for thread in threading.enumerate() if thread.name == "replaydb-share"}


def test_the_file_is_private_and_goes_at_close_with_the_thread(folder):
    before = share_threads()
    with rdb.Buffer(10) as buf:
        handle = buf.share()
        (file,) = folder.iterdir()
        assert file.is_socket() and stat.S_IMODE(file.stat().st_mode) == 0o600
    assert not file.exists()
    eventually(lambda: share_threads() <= before)
    with pytest.raises(DisconnectedError, match="has closed it"):
        handle.connect()


def test_the_file_goes_at_the_end_of_a_program_that_never_closed(folder):
    code = (
        "import replaydb; from replaydb._platform import lines; lines.HAS_ABSTRACT_ADDRESSES = False; "
        "print(replaydb.Buffer(1).share()._address)"
    )
    made = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(folder)})
    assert Path(made.decode()).parent == folder and [*folder.iterdir()] == []


def share_and_die(pipe):
    pipe.send(rdb.Buffer(10).share())
    die()


def test_a_killed_owners_file_is_removed_by_the_next_and_nothing_else_is(folder, start):
    ours, theirs = FORK.Pipe()
    with rdb.Buffer(10) as living:
        living.share()
        for _ in range(3):
            exit_code(start(share_and_die, theirs))
            handle = received(ours)
            assert len([*folder.iterdir()]) == 2
            with pytest.raises(DisconnectedError, match="has died"):
                handle.connect()
        no_socket = folder / f"replaydb-{handle.pid}-{'0' * 16}.socket"
        no_socket.touch()
        with rdb.Buffer(10) as buf, living.share().connect():
            kept = {Path(each.share()._address) for each in (buf, living)}
            assert {*folder.iterdir()} == {*kept, no_socket}


def test_a_temporary_directory_that_is_too_long_for_a_socket_is_passed_over(folder, monkeypatch):
    (long := folder / ("é" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with rdb.Buffer(10) as buf, buf.share().connect() as conn:
        assert len(conn) == 0 and Path(buf.share()._address).parent == folder


def test_a_temporary_directory_that_takes_no_socket_is_named(folder, monkeypatch):
    with rdb.Buffer(10) as buf:
        monkeypatch.setattr(tempfile, "tempdir", str(folder / "gone"))
        with pytest.raises(OSError, match=r"cannot make a socket in .*gone.*TMPDIR"):
            buf.share()
        (folder / "gone").mkdir()
        buf.share().connect().close()


def test_the_file_of_a_long_run_does_not_look_unused(monkeypatch):
    monkeypatch.setattr(socket_files, "REFRESH_SECONDS", 0.01)
    with rdb.Buffer(10) as buf:
        os.utime(address := buf.share()._address, (1, 1))
        eventually(lambda: os.stat(address).st_atime > 1)


@pytest.mark.parametrize("refusal", [BlockingIOError, ConnectionRefusedError], ids=["Linux's", "macOS's"])
def test_callers_wait_for_a_place_in_a_full_queue(refusal, monkeypatch):
    class Socket(socket.socket):
        def connect(self, address):
            try:
                super().connect(address)
            except (BlockingIOError, ConnectionRefusedError):
                was_full.set()
                raise refusal from None

    was_full = threading.Event()
    monkeypatch.setattr(socket, "socket", Socket)
    monkeypatch.setattr(socket, "SOMAXCONN", 1)
    listener = lines.Listener()
    with ThreadPoolExecutor(5) as pool:
        callers = [pool.submit(lines.connect, listener.address) for _ in range(5)]
        assert was_full.wait(30)
        accepted = [listener.wait(30_000) and listener.accept() for _ in callers]
    for line in [*accepted, *(caller.result() for caller in callers)]:
        assert line.pid == os.getpid()
        line.close()
    listener.close()


def test_waking_never_waits_for_room():
    listener = lines.Listener()
    ours, theirs = lines.connect(listener.address), listener.accept()
    for _ in range(10_000):  # macOS holds 8 KiB.
        ours.wake()
    assert not ours.wait(0) and ours.receive(1) == b""
    assert theirs.wait(0) and theirs.receive(1) == b"!"
    ours.close(), theirs.close(), listener.close()


def test_memory_is_sized_once_however_calls_grow_and_shrink(monkeypatch):
    def create():
        made.append(os.dup(descriptor := original()))
        return descriptor

    made, original = [], shared_objects.create
    monkeypatch.setattr(shared_objects, "create", create)
    monkeypatch.setattr(publisher, "_LARGEST_KEPT_RING_BYTES", 4 << 20)
    monkeypatch.setattr(messages, "_KEPT_BYTES", 1 << 20)
    with rdb.Buffer(100) as buf, buf.share().connect() as conn:
        for count in (1, 40, 2, 40):
            rows = np.random.default_rng(count).random((count, 10_000))
            conn.extend(x=rows)
            assert np.array_equal(conn.get(conn.ids()[-count:])["x"], rows)
    assert [os.fstat(descriptor).st_size for descriptor in made] == [shared_objects._BYTES] * 2
    for descriptor in made:
        os.close(descriptor)
