"""Runs commands that start Ray in namespaces of their own.

Ray asks cloud metadata addresses when it starts, even with usage statistics off, so it gets a network that
has nothing but loopback. Its processes end with their PID namespace, however the command ends.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_IMPORT_WARNING": "1", "OMP_NUM_THREADS": "1"}


def unavailable() -> str | None:
    """Why no namespace can be made here, if none can."""
    try:
        tried = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    except OSError as error:
        return f"Ray runs only in a network namespace, and unshare cannot be run: {error}"
    if tried.returncode:
        return f"Ray runs only in a network namespace, and none can be made: {tried.stderr.strip()}"
    return None


def run(command: Sequence[str], timeout: float, *, capture: bool = True) -> subprocess.CompletedProcess[str]:
    """Runs a command from the repository's root. It must call `enter` before it starts Ray."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as scratch:  # Socket paths must be short.
        return subprocess.run(
            [*_UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", *command],  # The shell reaps orphans.
            cwd=Path(__file__).resolve().parent.parent,
            env={**os.environ, **_SETTINGS, "RAY_TMPDIR": scratch},
            capture_output=capture,
            text=True,
            timeout=timeout,
        )


def enter() -> None:
    """Refuses to go on outside such a namespace, and brings its loopback up."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or any(os.environ.get(name) != value for name, value in _SETTINGS.items()):
        raise RuntimeError(f"start this through benchmarks.isolation.run; the network has {interfaces}")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
