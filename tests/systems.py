"""What differs between operating systems, for the tests."""

import os
import sys

import pytest

WINDOWS = sys.platform == "win32"
QEMU = "REPLAYDB_TEST_QEMU" in os.environ

SIGKILL = 9  # On Windows, `os.kill` makes it TerminateProcess.
KILL = f"os.kill(os.getpid(), {SIGKILL})"
KILLED = SIGKILL if WINDOWS else -SIGKILL

FOLDER_SLACK = 2 if WINDOWS else 1  # There, the files of the checkpoint before are still mapped, and stay.


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows {reason}")


needs_fork = not_on_windows("has no fork")
threads_after_fork = pytest.mark.skipif(QEMU, reason="QEMU 7 aborts if a forked child of threads starts one")
needs_signals = not_on_windows("has no timer or user signals")
needs_share = not_on_windows("has no share()")
needs_flock = not_on_windows("has no flock")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
needs_links = not_on_windows("lets only administrators make symbolic links")
removes_open_files = not_on_windows("does not let a file that is open or mapped be removed or cut")
