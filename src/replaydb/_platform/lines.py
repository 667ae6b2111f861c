"""Lines between processes on one machine, which carry short messages and descriptors."""

import os
import secrets
import select
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

from replaydb._platform.process_end import process_descriptor
from replaydb._platform.processes import private


def why_unavailable() -> str | None:
    """What lines and shared pages need, if this system lacks it."""
    return None if sys.platform.startswith("linux") else f"needs Linux, and this is {sys.platform}"


def _prepared(end: socket.socket) -> socket.socket:
    private(end).settimeout(None)  # Whatever socket.setdefaulttimeout says.
    return end


def _new_socket() -> socket.socket:
    return _prepared(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))


def _shut_down(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


class Line:
    """One end. Its calls raise `ConnectionError` once the other end has closed, or its process has died.

    Attributes:
        pid: The other end's process, as the kernel knows it.
        user: That process's user.
    """

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        credentials = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        peer: tuple[int, ...] = struct.unpack("iII", credentials)
        self.pid, self.user, _ = peer
        self._events = select.poll()
        self._events.register(end, select.POLLIN)
        # A child forked by C code keeps the socket open after its parent dies, so watch the process too.
        self._process, self._dead = None, False
        try:
            self._process = private(open(process_descriptor(self.pid), "rb", 0))  # noqa: SIM115
            self._events.register(self._process, select.POLLIN)
        except ProcessLookupError:
            self._dead = True
        except OSError:  # An old kernel, or a process in another container.
            pass

    @property
    def is_same_user(self) -> bool:
        return self.user == os.geteuid()

    def wait(self, milliseconds: int | None = None) -> bool:
        """Returns whether there is something to receive."""
        if not self._dead:
            ready = [fd for fd, _ in self._events.poll(milliseconds)]
            if not ready or self._socket.fileno() in ready:
                return bool(ready)
        raise ConnectionResetError(f"process {self.pid} has ended")

    def send(self, message: bytes) -> None:
        self._socket.send(message, socket.MSG_NOSIGNAL)

    def receive(self, most: int) -> bytes:
        """The next message, cut to `most` bytes."""
        if message := self._socket.recv(most):
            return message
        raise ConnectionResetError(f"process {self.pid} has closed the line")

    def wake(self) -> None:
        """Sends one byte, without waiting."""
        with suppress(ConnectionError, BlockingIOError):  # `wait` reports the first; the second is as good.
            self._socket.send(b"!", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def send_descriptors(self, descriptors: Sequence[int]) -> None:
        socket.send_fds(self._socket, [b"!"], descriptors, socket.MSG_NOSIGNAL)

    def receive_descriptors(self, most: int) -> list[int]:
        """The caller closes them. There are none if the other end has closed."""
        descriptors = socket.recv_fds(self._socket, 1, most, socket.MSG_CMSG_CLOEXEC)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)  # Some Pythons drop the flag above.
        return descriptors

    def hang_up(self) -> None:
        """Wakes both ends' waiting threads. Safe from any thread."""
        _shut_down(self._socket)

    def close(self) -> None:
        self._socket.close()
        if self._process is not None:
            self._process.close()


def connect(address: str) -> Line:
    """To the `Listener` with that address."""
    end = _new_socket()
    try:
        end.connect(address)
        return Line(end)
    except BaseException:
        end.close()
        raise


class Listener:
    """Takes lines from this user's processes, at a new address that leaves no file behind."""

    def __init__(self) -> None:
        self.address = f"\0replaydb-{secrets.token_hex(16)}"
        self._socket = _new_socket()
        self._socket.bind(self.address)
        self._socket.listen(socket.SOMAXCONN)
        self._events = select.poll()
        self._events.register(self._socket, select.POLLIN)

    def wait(self, milliseconds: int | None = None) -> bool:
        """Returns whether a process is calling, or the listener has hung up."""
        return bool(self._events.poll(milliseconds))

    def accept(self) -> Line | None:
        """None where the caller is another user's process."""
        end = self._socket.accept()[0]
        try:
            line = Line(_prepared(end))
        except BaseException:
            end.close()
            raise
        if line.is_same_user:
            return line
        line.close()
        return None

    def hang_up(self) -> None:
        """Refuses callers from here on, and wakes the waiting thread. Safe from any thread."""
        _shut_down(self._socket)

    def close(self) -> None:
        self._socket.close()
