"""A run in a process of its own, killed in a way that every platform has: SIGKILL, or TerminateProcess."""

import time

import replaydb as rdb
from replaydb import maintenance
from tests.store import curating
from tests.store.support import start_python


def play_until_killed(path):
    with curating.open_buffer(path, keep=2) as buf:
        run = curating.Run(buf).play()
        while True:
            future = buf.checkpoint_async({"rounds": run.progress["rounds"]})
            run.play()
            print(future.result().meta["rounds"], flush=True)


def kill_a_run(path, delay):
    """Returns the rounds in the last checkpoint that it reported."""
    code = "from tests.platforms import killing; killing.play_until_killed(sys.argv[1])"
    with start_python(code, path) as process:
        try:
            reports = [process.stdout.readline() for _ in range(3)]
            time.sleep(delay)
            assert process.poll() is None and all(reports), process.stderr.read()
        finally:
            process.kill()
        return max(map(int, [*reports, *process.stdout]))


def assert_goes_on_as_if_never_killed(path):
    """Returns the rounds that the store held."""
    assert maintenance.verify(path).ok
    with rdb.open(path) as buf:
        rounds = buf.meta["rounds"]
        resumed, twin = curating.Run(buf), curating.Run(curating.open_buffer())
        assert resumed.progress["rounds"] == rounds
        assert resumed.state() == twin.play_to(rounds).state()
        assert resumed.play_to(rounds + 3).state() == twin.play_to(rounds + 3).state()
    return rounds
