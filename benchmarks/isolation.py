"""Runs commands that start Ray or Reverb in namespaces of their own.

Ray asks cloud metadata addresses when it starts, even with usage statistics off, and Reverb listens on every
interface. So they get a network that has nothing but loopback. Their processes end with their PID namespace,
however the command ends.
"""

from __future__ import annotations

import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_IMPORT_WARNING": "1", "OMP_NUM_THREADS": "1"}


def unavailable(server: str = "Ray") -> str | None:
    """Why no namespace can be made here, if none can."""
    try:
        tried = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    except OSError as error:
        return f"{server} runs only in a network namespace, and unshare cannot be run: {error}"
    if tried.returncode:
        return f"{server} runs only in a network namespace, and none can be made: {tried.stderr.strip()}"
    return None


def isolated(command: Sequence[str]) -> list[str]:
    """A command line that runs this one in such a namespace."""
    settings = [f"{name}={value}" for name, value in _SETTINGS.items()]
    reaping_orphans = ["sh", "-c", '"$@"; exit $?', "sh"]
    return [*_UNSHARE, "env", *settings, *reaping_orphans, *command]


def run(command: Sequence[str], timeout: float, *, capture: bool = True) -> subprocess.CompletedProcess[str]:
    """Runs a command from the repository's root. It must call `enter` before it starts Ray."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as scratch:  # Socket paths must be short.
        return subprocess.run(
            isolated(command),
            cwd=Path(__file__).resolve().parent.parent,
            env={**os.environ, "RAY_TMPDIR": scratch},
            capture_output=capture,
            text=True,
            timeout=timeout,
        )


def enter() -> None:
    """Refuses to go on outside such a namespace, and brings its loopback up."""
    interfaces = [name for _, name in socket.if_nameindex()]
    is_alone = interfaces == ["loopback_1" if sys.platform == "win32" else "lo"]
    if not is_alone or any(os.environ.get(name) != value for name, value in _SETTINGS.items()):
        raise RuntimeError(f"start this through benchmarks.isolation.run; the network has {interfaces}")
    if sys.platform == "win32":  # Under Wine, whose caller has brought it up.
        return
    import fcntl

    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
