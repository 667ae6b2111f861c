"""Lines between processes on one machine, which carry a greeting, descriptors and wake-up calls.

No socket here blocks, and all waiting is in `poll`: on macOS, `send` waits for room despite MSG_DONTWAIT.
"""

import errno
import os
import secrets
import select
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from replaydb._platform import socket_files
from replaydb._platform.peers import ProcessEnd, peer_of
from replaydb._platform.processes import private

HAS_ABSTRACT_ADDRESSES = sys.platform == "linux"

_NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)  # Without it, Python still ignores SIGPIPE by default.
_CLOSE_ON_EXEC: int = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_QUEUE_SECONDS, _QUEUE_PAUSE_SECONDS = 60, 0.01


def why_unavailable() -> str | None:
    """What lines and shared pages need, if this system lacks it."""
    return (
        None if sys.platform in ("linux", "darwin") else f"needs Linux or macOS, and this is {sys.platform}"
    )


def _prepared(end: socket.socket) -> socket.socket:
    private(end).setblocking(False)
    return end


def _new_socket() -> socket.socket:
    return _prepared(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))


def _shut_down(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _translated(error: OSError) -> OSError:
    """macOS has an error of its own for an end that has closed."""
    return ConnectionResetError("the other end has closed") if error.errno == errno.ENOTCONN else error


class Line:
    """One end. Its calls raise `ConnectionError` once the other end has closed, or its process has died.

    Attributes:
        pid: The other end's process, as the kernel knows it.
        user: That process's user.
    """

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        try:
            self.pid, self.user = peer_of(end)
        except OSError as error:
            raise _translated(error) from None
        self._events = select.poll()
        self._events.register(end, select.POLLIN)
        # A child forked by C code keeps the socket open after its parent dies, so watch the process too.
        self._process, self._dead = None, False
        try:
            self._process = ProcessEnd(self.pid)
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
        """A few bytes, which arrive together."""
        try:
            self._socket.send(message, _NO_SIGNAL)
        except OSError as error:
            raise _translated(error) from None

    def receive(self, most: int) -> bytes:
        """Up to `most` of the bytes that have arrived, without waiting."""
        try:
            if message := self._socket.recv(most):
                return message
        except BlockingIOError:
            return b""
        except OSError as error:
            raise _translated(error) from None
        raise ConnectionResetError(f"process {self.pid} has closed the line")

    def wake(self) -> None:
        """Sends a wake-up call, without waiting."""
        with suppress(ConnectionError, BlockingIOError):  # `wait` reports the first; the second is as good.
            self.send(b"!")

    def send_descriptors(self, descriptors: Sequence[int]) -> None:
        try:
            socket.send_fds(self._socket, [b"!"], descriptors, _NO_SIGNAL)
        except OSError as error:
            raise _translated(error) from None

    def receive_descriptors(self, most: int) -> list[int]:
        """After `wait`. The caller closes them. There are none if the other end has closed."""
        try:
            _, descriptors, flags, _ = socket.recv_fds(self._socket, 1, most, _CLOSE_ON_EXEC)
        except OSError as error:
            if error.errno != errno.EMSGSIZE:
                raise _translated(error) from None
            descriptors, flags = [], socket.MSG_CTRUNC  # macOS gives all or none.
        if flags & socket.MSG_CTRUNC:
            for descriptor in descriptors:
                os.close(descriptor)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)  # macOS lacks the flag above, and some Pythons drop it.
        return descriptors

    def hang_up(self) -> None:
        """Wakes both ends' waiting threads. Safe from any thread."""
        _shut_down(self._socket)

    def close(self) -> None:
        self._socket.close()
        if self._process is not None:
            self._process.close()


def connect(address: str) -> Line:
    """To the `Listener` with that address. If its queue of callers is full, this waits for a place."""
    is_file, deadline = not address.startswith("\0"), time.monotonic() + _QUEUE_SECONDS
    while True:
        with ExitStack() as undo:
            end = undo.enter_context(_new_socket())
            try:
                end.connect(address)
            except FileNotFoundError:
                raise ConnectionRefusedError(f"{address} has gone") from None
            except PermissionError:
                raise PermissionError(f"only the user who made {address} may connect to it") from None
            except BlockingIOError:
                pass
            except ConnectionRefusedError:  # macOS also says this of a full queue.
                if not is_file or socket_files.is_abandoned(Path(address)):
                    raise
            else:
                line = Line(end)
                undo.pop_all()
                return line
        if time.monotonic() > deadline:
            raise ConnectionRefusedError(f"no caller has been accepted for {_QUEUE_SECONDS} s")
        time.sleep(_QUEUE_PAUSE_SECONDS)


class Listener:
    """Takes lines from this user's processes, at a new address. On Linux that is no file."""

    def __init__(self) -> None:
        with ExitStack() as held:
            self._socket, self._file = held.enter_context(_new_socket()), None
            if HAS_ABSTRACT_ADDRESSES:
                self.address = f"\0replaydb-{secrets.token_hex(16)}"
                self._socket.bind(self.address)
            else:
                self._file = socket_files.SocketFile(self._socket)
                held.callback(self._file.remove)
                self.address = str(self._file.path)
            self._socket.listen(socket.SOMAXCONN)
            # Shutting a listener down wakes nobody on macOS, so `wait` hears of that through a pair.
            self._bell, heard = (held.enter_context(_prepared(end)) for end in socket.socketpair())
            self._events = select.poll()
            self._events.register(self._socket, select.POLLIN)
            self._events.register(heard, select.POLLIN)
            self._held = held.pop_all()

    def wait(self, milliseconds: int | None = None) -> bool:
        """Returns whether a process is calling, or the listener has hung up. It may return early."""
        if self._file is not None:
            self._file.refresh()
            if milliseconds is None:
                milliseconds = 1000 * socket_files.REFRESH_SECONDS
        return bool(self._events.poll(milliseconds))

    def accept(self) -> Line | None:
        """None where the caller has gone again, or is another user's process."""
        with suppress(BlockingIOError, ConnectionError), ExitStack() as undo:
            line = Line(_prepared(undo.enter_context(self._socket.accept()[0])))
            undo.callback(line.close)
            if line.is_same_user:
                undo.pop_all()
                return line
        return None

    def hang_up(self) -> None:
        """Refuses callers from here on, and wakes the waiting thread. Safe from any thread."""
        if self._file is None:
            _shut_down(self._socket)
        else:
            self._file.remove()
        _shut_down(self._bell)

    def close(self) -> None:
        self._held.close()
