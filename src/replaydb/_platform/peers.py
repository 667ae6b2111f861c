"""The process at the other end of a Unix socket: whose it is, and whether it has ended."""

import os
import select
import socket
import struct
import sys

from replaydb._platform.process_end import process_descriptor
from replaydb._platform.processes import private

if sys.platform == "darwin":
    _SOL_LOCAL, _LOCAL_PEERCRED, _LOCAL_PEERPID = 0, 1, 2  # From <sys/un.h>.

    def peer_of(end: socket.socket) -> tuple[int, int]:
        """Its process id and its user. It raises ENOTCONN if that end has closed."""
        _, user = struct.unpack_from("II", end.getsockopt(_SOL_LOCAL, _LOCAL_PEERCRED, 76))  # An xucred.
        return end.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID), user

else:

    def peer_of(end: socket.socket) -> tuple[int, int]:
        """Its process id and its user."""
        pid, user, _ = struct.unpack("iII", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return pid, user


class ProcessEnd:
    """Readable once the process has ended. It may raise `ProcessLookupError` if it has already."""

    _close, _this_process = staticmethod(os.close), staticmethod(os.getpid)  # Late in an exit, `os` is gone.

    def __init__(self, pid: int) -> None:
        self._maker, self._descriptor = os.getpid(), -1
        self._descriptor = process_descriptor(pid)
        self._is_inherited = sys.platform != "darwin"  # In a forked child, a kqueue's number is free again.
        private(self)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0 and (self._is_inherited or self._maker == self._this_process()):
            self._close(descriptor)

    __del__ = close


def has_ended(pid: int) -> bool:
    """False where the system cannot tell."""
    try:
        end = ProcessEnd(pid)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    try:
        events = select.poll()
        events.register(end, select.POLLIN)
        return bool(events.poll(0))
    finally:
        end.close()
