"""Real processes around one buffer, and what is left when they are killed."""

import ctypes
import dataclasses
import errno
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed import DisconnectedError, RateLimit
from tests.distributed.share_support import (
    FIELDS,
    WRITER,
    add_and_compare,
    assert_whole,
    die,
    eventually,
    how_many,
    learn,
    row,
    rows,
    write,
)
from tests.systems import threads_after_fork

FORK = multiprocessing.get_context("fork")
KILLS = 20 * int(os.environ.get("REPLAYDB_TEST_SCALE", "1"))
HAS_PROC = sys.platform == "linux"
BOTH_WAYS = pytest.mark.parametrize("method", [pytest.param("fork", marks=threads_after_fork), "spawn"])


@pytest.fixture
def start():
    """Starts a process that will not outlive the test."""
    processes = []

    def start(target, *args, method="fork"):
        processes.append(multiprocessing.get_context(method).Process(target=target, args=args))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def exit_code(process):
    eventually(lambda: process.exitcode is not None)
    return process.exitcode


def kill(process):
    process.kill()
    assert exit_code(process) == -signal.SIGKILL  # So it had not failed a check before.


def received(pipe):
    assert pipe.poll(60)
    return pipe.recv()


def shared_memory(pid="self"):
    """The process's descriptors and mappings of replaydb's areas. Only Linux lists them."""
    found = Path(f"/proc/{pid}/maps").read_text().splitlines()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(descriptor))
    return [line for line in found if "memfd:replaydb" in line or "/shm/replaydb-" in line]


def holds_areas(count, pid="self"):
    return not HAS_PROC or len(shared_memory(pid)) == count


@BOTH_WAYS
def test_four_processes_see_all_rows_and_each_others_priorities(start, method):
    context = multiprocessing.get_context(method)
    barrier, results = context.Barrier(4), context.Queue()
    with rdb.Buffer(10_000, sampler=rdb.Prioritized(alpha=1, eps=0)) as buf:
        workers = [start(add_and_compare, buf.share(), n, barrier, results, method=method) for n in range(4)]
        for _ in workers:
            assert results.get(timeout=60) == (4000, list(range(4000)), {0.5})
        assert [exit_code(worker) for worker in workers] == [0] * 4
        episodes = sorted(buf.get(episode.ids)["step"].tolist() for episode in buf.episodes())
        assert episodes == np.arange(4000).reshape(4, 1000).tolist()


def test_no_row_mixes_two_steps_while_a_writer_laps_the_capacity(start):
    with rdb.Buffer(64, fields=FIELDS, sampler=rdb.Prioritized()) as buf:
        writer = start(write, buf.share(), 0)
        eventually(lambda: len(buf) == 64)
        reader = start(learn, buf.share(), 0, None, 200)
        for _ in range(200):
            assert_whole(buf.sample(500))
        assert exit_code(reader) == 0
        kill(writer)
        assert buf.stats()["added"] > 10 * 64


def add_and_die(handle):
    buf = handle.connect()
    for step in range(1000):
        buf.add(step=step)
    die()


def test_a_checkpoint_has_the_rows_of_a_process_that_died_without_flushing(start, tmp_path):
    with rdb.Buffer(10_000, tmp_path) as buf:
        assert exit_code(start(add_and_die, buf.share())) == -signal.SIGKILL
        assert buf.checkpoint().rows == 1000


def test_kills_at_random_moments_tear_and_lose_nothing(start, tmp_path):
    rng, progress = random.Random(0), FORK.RawArray("q", KILLS + 4)
    with rdb.Buffer(None, tmp_path, fields=FIELDS, sampler=rdb.Prioritized(), save_on_close=False) as buf:
        handle = buf.share(rate_limit=RateLimit(samples_per_insert=2, tolerance=2000))
        roles = [write, write, learn, learn]
        running = [(n, start(role, handle, n, progress)) for n, role in enumerate(roles)]
        writers = [0, 1]
        for worker in range(4, KILLS + 4):
            slot = rng.randrange(4)
            victim, process = running[slot]
            if worker % 4:  # The others may be killed while they connect.
                eventually(lambda: progress[victim])  # noqa: B023
            time.sleep(rng.uniform(0, 0.02))
            kill(process)
            running[slot] = worker, start(roles[slot], handle, worker, progress)
            writers += [worker] * (roles[slot] is write)
            if worker % 10 == 0:
                buf.checkpoint()
        for worker, _ in running:  # The survivors are still getting on.
            eventually(lambda worker=worker, seen=progress[worker]: progress[worker] > seen)
        for _, process in running:
            kill(process)
        buf.checkpoint()
        eventually(lambda: holds_areas(2))  # The rate limit's counts.

    with rdb.open(tmp_path) as buf:
        for batch in buf.epoch(10_000):
            assert_whole(batch)
        steps = buf.get(buf.ids(), fields="step")["step"]
        for writer in writers:
            own = steps[steps // WRITER == writer] % WRITER
            assert np.array_equal(own, np.arange(len(own)))
            assert len(own) - progress[writer] in (0, 1, 5)  # The call that was cut off is whole or absent.
        assert len(buf.episodes()) == len(set(steps // WRITER))


def wait_to_be_killed(handle, pipe):
    def reward(achieved, desired):
        pipe.send("called")
        time.sleep(300)

    handle.connect().sample(1, view=rdb.Hindsight(reward, ratio=1))


def test_a_sampler_killed_inside_its_hindsight_function_frees_the_buffer(start):
    ours, theirs = FORK.Pipe()
    goals = {"achieved_goal": [1.0], "desired_goal": [2.0]}
    with rdb.Buffer(10) as buf:
        buf.add(obs=goals, next_obs=goals, reward=5.0)
        sampler = start(wait_to_be_killed, buf.share(), theirs)
        received(ours)
        kill(sampler)
        assert buf.sample(1)["reward"] == 5


def run_with_two_loader_workers(path, pipe):
    os.setpgid(0, 0)
    buf, progress = rdb.Buffer(None, path, fields=FIELDS, sampler=rdb.Prioritized()), FORK.RawArray("q", 3)
    buf.extend(rows(range(100)))
    for worker, role in enumerate([learn, write, learn]):
        FORK.Process(target=role, args=(buf.share(), worker, progress)).start()
    eventually(lambda: all(progress))
    pipe.send((buf.checkpoint().rows, buf.share()))
    time.sleep(300)


@pytest.mark.skipif(not HAS_PROC, reason="it reads /proc")
@threads_after_fork
def test_every_process_is_killed_at_once(start, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    ours, theirs = FORK.Pipe()
    owner = start(run_with_two_loader_workers, tmp_path / "store", theirs)
    try:
        checkpointed, handle = received(ours)
        areas = shared_memory(owner.pid)
        shared = [
            line for line in Path(f"/proc/{owner.pid}/maps").read_text().splitlines() if " rw-s " in line
        ]
    finally:
        os.killpg(owner.pid, signal.SIGKILL)
    exit_code(owner)

    assert areas
    assert all(line.endswith("(deleted)") for line in areas + shared)  # So the kernel has freed them.
    assert [path for path in (tmp_path / "tmp").iterdir() if str(path) != handle._address] == []
    eventually(lambda: handle._address[1:] not in Path("/proc/net/unix").read_text())
    with rdb.Buffer(None, tmp_path / "store") as buf:
        assert len(buf) == checkpointed > 100
        assert_whole(buf.get(buf.ids()))
        assert exit_code(start(learn, buf.share(), 0, None, 1)) == 0


@threads_after_fork
def test_a_resumed_run_does_not_continue_a_dead_runs_streams(start, tmp_path):
    def run(first):
        buf = rdb.Buffer(100, tmp_path, fields=FIELDS)
        conn = buf.share().connect()
        conn.extend(rows(range(first, first + 3)))
        buf.checkpoint()
        die()

    for first in (0, 3):
        assert exit_code(start(run, first)) == -signal.SIGKILL
    with rdb.open(tmp_path) as buf:
        assert [len(episode) for episode in buf.episodes()] == [3, 3]


def own(pipe, fork):
    buf = rdb.Buffer(100, fields=FIELDS)
    pipe.send(buf.share(rate_limit=RateLimit(min_rows=50, timeout=None)))
    pipe.recv()
    if (child := fork()) != 0:
        pipe.send(child)
    time.sleep(300)


def fork_as_c_code_does():
    """Python's fork handlers do not run, so the child keeps every descriptor."""
    return ctypes.PyDLL(None).fork()


@pytest.mark.parametrize("fork", [os.fork, fork_as_c_code_does])
@threads_after_fork
def test_the_owners_death_is_a_clear_error_even_if_its_child_lives_on(start, fork):
    ours, theirs = FORK.Pipe()
    owner = start(own, theirs, fork)
    handle = received(ours)
    actor, learner = handle.connect(), handle.connect()
    actor.add(row(0))
    ours.send("fork")
    orphan = received(ours)

    def sample_for_ever():
        with pytest.raises(DisconnectedError, match="has died"), handle.connect() as conn:
            theirs.send("waiting")
            conn.sample(1)

    try:
        waiting = start(sample_for_ever)
        received(ours)
        kill(owner)
        time.sleep(0.005)
        for call in (lambda: actor.add(row(1)), actor.flush, lambda: learner.sample(1), handle.connect):
            with pytest.raises(DisconnectedError, match=rf"\(pid {owner.pid}\).* has died"):
                call()
        assert exit_code(waiting) == 0
        if fork is os.fork:
            eventually(lambda: holds_areas(0, orphan))
    finally:
        os.kill(orphan, signal.SIGKILL)
        actor.close()
        learner.close()


@threads_after_fork
def test_a_forked_child_is_told_to_connect_and_cannot_disturb_its_parent(start):
    def child():
        with pytest.raises(rdb.StateError, match=r"share\(\)"):
            buf.add(x=1)
        for call in (lambda: conn.add(x=1), lambda: len(conn)):
            with pytest.raises(rdb.StateError, match=r"handle\.connect\(\)"):
                call()
        conn.close()
        buf.close()
        assert holds_areas(0)
        with handle.connect() as own:
            own.add(x=2)

    with rdb.Buffer(10) as buf, (handle := buf.share(rate_limit=RateLimit())).connect() as conn:
        conn.add(x=0)
        assert exit_code(start(child)) == 0
        conn.add(x=3)
        assert conn.get(conn.ids())["x"].tolist() == [0, 2, 3]
    eventually(lambda: holds_areas(0))


def test_the_address_alone_does_not_let_a_process_in():
    with rdb.Buffer(10) as buf, pytest.raises(DisconnectedError):
        dataclasses.replace(buf.share(), _secret=bytes(16)).connect()


def test_a_process_that_is_short_of_descriptors_is_told_so_or_gets_the_whole_connection(start):
    def child(handle):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        taken = []
        with suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        while True:
            try:
                conn = handle.connect()
                break
            except OSError as error:
                assert error.errno == errno.EMFILE
                os.close(taken.pop())
        assert how_many(lambda: conn.add(x=0)) == 3

    limit = RateLimit(samples_per_insert=1, tolerance=3, timeout=0.01)
    with rdb.Buffer(10) as buf:
        buf.add(x=0)
        assert exit_code(start(child, buf.share(rate_limit=limit))) == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused_even_with_the_handle(start):
    def connect_as_nobody(handle):
        try:
            os.setuid(65534)
        except OSError:
            os._exit(77)
        if not handle._address.startswith("\0"):
            with pytest.raises(PermissionError, match="only the user who made"):
                handle.connect()
            return
        with pytest.raises(PermissionError, match="shared by user 0"):
            handle.connect()
        os.geteuid = lambda: 0  # The owner makes its own check.
        with pytest.raises(DisconnectedError):
            handle.connect()

    with rdb.Buffer(10) as buf:
        code = exit_code(start(connect_as_nobody, buf.share()))
    if code == 77:
        pytest.skip("this user namespace has no other user")
    assert code == 0
