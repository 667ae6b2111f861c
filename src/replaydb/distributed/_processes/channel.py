"""The line between a connection and the owner.

The two take turns with one shared area, and a word in it says whose turn it is. A Unix socket hands the areas
over, and after that only wakes the other side. No lock is shared, so a death can leave none held.
"""

import os
import select
import socket
import struct
import weakref
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from replaydb.distributed._processes import messages
from replaydb.distributed._processes.area import Area, process_descriptor
from replaydb.errors import StateError

CONNECTION, OWNER = 0, 1
_TURN, _CLOSED = 8, 9  # Header words.
_ASKED = 2  # Beside the turn: the owner is in the middle of a call, and needs something back.

_WAY_OUT = "Once the buffer is open again, connect with a handle from its share()"


class DisconnectedError(StateError, ConnectionError):
    """The process that shared the buffer has closed it, or has died."""


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)

_private: "weakref.WeakSet[Any]" = weakref.WeakSet()


def private(resource: _C) -> _C:
    """Has forked children close their copy, so that they keep neither a line nor its memory alive."""
    _private.add(resource)
    return resource


def _close_inherited() -> None:
    for resource in list(_private):
        resource.close()


os.register_at_fork(after_in_child=_close_inherited)


def new_socket() -> socket.socket:
    line = private(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    line.settimeout(None)  # Whatever socket.setdefaulttimeout says.
    return line


def peer_of(line: socket.socket) -> tuple[int, int]:
    """The other end's process and user, as the kernel knows them."""
    pid, uid, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def owner_gone(pid: int, how: str) -> DisconnectedError:
    return DisconnectedError(f"the process that shared this buffer (pid {pid}) {how}. {_WAY_OUT}")


class Channel:
    def __init__(self, line: socket.socket, side: int) -> None:
        self.socket, self._side = line, side
        self.area: Area  # Set by the handshake.
        self.pid, self.uid = peer_of(line)
        self._events = select.poll()
        self._events.register(line, select.POLLIN)
        # A child forked by C code keeps the socket open after its parent dies, so watch the process too.
        self._process, self._dead = None, False
        try:
            self._process = private(open(process_descriptor(self.pid), "rb", 0))  # noqa: SIM115
            self._events.register(self._process, select.POLLIN)
        except ProcessLookupError:
            self._dead = True
        except OSError:  # An old kernel, or a process in another container.
            pass

    def _gone(self) -> DisconnectedError:
        closed = hasattr(self, "area") and self.area.load(_CLOSED)
        return owner_gone(self.pid, "has closed it" if closed else "has died")

    def wait_readable(self, milliseconds: int | None = None) -> bool:
        if not self._dead:
            ready = [fd for fd, _ in self._events.poll(milliseconds)]
            if not ready or self.socket.fileno() in ready:
                return bool(ready)
        raise self._gone()

    def _hear(self, milliseconds: int | None) -> bool:
        """Returns whether there was a wake-up call."""
        if not self.wait_readable(milliseconds):
            return False
        with suppress(ConnectionError):
            if self.socket.recv(1):
                return True
        raise self._gone()

    def check(self) -> None:
        """Raises if the other side has gone."""
        while self._hear(0):
            pass

    @property
    def has_turn(self) -> bool:
        return self.area.load(_TURN) & ~_ASKED == self._side

    @property
    def is_asked(self) -> bool:
        return bool(self.area.load(_TURN) & _ASKED)

    def wake(self) -> None:
        with suppress(ConnectionError, BlockingIOError):  # Waiting reports the first; the second is as good.
            self.socket.send(b"!", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def send(self, message: Any, *, asks: bool = False) -> None:
        messages.write(self.area, message)
        self.area.store(_TURN, (1 - self._side) | _ASKED * asks)
        self.wake()

    def wait_for_turn(self) -> None:
        while not self.has_turn:
            try:
                self._hear(None)
            except DisconnectedError:
                if not self.has_turn:
                    raise

    def receive(self) -> Any:
        self.wait_for_turn()
        return messages.read(self.area)

    def hang_up(self) -> None:
        """Wakes both sides' waiting threads. Safe from any thread."""
        with suppress(StateError, AttributeError):
            self.area.store(_CLOSED, 1)
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for resource in (self.socket, self._process, getattr(self, "area", None)):
            if resource is not None:
                resource.close()
