"""The channel between a connection and the owner.

The two take turns with one shared area, and a word in it says whose turn it is. A `Line` hands the areas
over, and after that only wakes the other side. No lock is shared, so a death can leave none held.
"""

from contextlib import suppress
from typing import Any

from replaydb._platform.lines import Line
from replaydb.distributed._processes import messages
from replaydb.distributed._processes.area import Area
from replaydb.errors import StateError

CONNECTION, OWNER = 0, 1
_TURN, _CLOSED, _DROPS, _AHEAD = 8, 9, 10, 11  # Header words.

_WAY_OUT = "Once the buffer is open again, connect with a handle from its share()"


class DisconnectedError(StateError, ConnectionError):
    """The process that shared the buffer has closed it, or has died."""


def owner_gone(pid: int, how: str) -> DisconnectedError:
    return DisconnectedError(f"the process that shared this buffer (pid {pid}) {how}. {_WAY_OUT}")


class Channel:
    def __init__(self, line: Line, side: int) -> None:
        self._line, self._side, self.pid = line, side, line.pid
        self.area: Area  # Set by the handshake.

    def _gone(self) -> DisconnectedError:
        closed = hasattr(self, "area") and self.area.load(_CLOSED)
        return owner_gone(self.pid, "has closed it" if closed else "has died")

    def _hear(self, milliseconds: int | None) -> bool:
        """Returns whether there was a wake-up call."""
        try:
            return self._line.wait(milliseconds) and bool(self._line.receive(1))
        except ConnectionError:
            raise self._gone() from None

    def check(self) -> None:
        """Raises if the other side has gone."""
        while self._hear(0):
            pass

    @property
    def has_turn(self) -> bool:
        return self.area.load(_TURN) == self._side

    @property
    def drops(self) -> int:
        """How often the owner has said that the batches drawn ahead must go."""
        return self.area.load(_DROPS)

    def count_drop(self) -> None:
        self.area.add(_DROPS, 1)

    @property
    def rows_ahead(self) -> int:
        """How many drawn rows the connection's loaders still held when it made its latest call."""
        return self.area.load(_AHEAD)

    def tell_rows_ahead(self, rows: int) -> None:
        self.area.store(_AHEAD, rows)

    def wake(self) -> None:
        self._line.wake()

    def send(self, message: Any) -> None:
        messages.write(self.area, message)
        self.area.store(_TURN, 1 - self._side)
        self._line.wake()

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
        self._line.hang_up()

    def close(self) -> None:
        self._line.close()
        if hasattr(self, "area"):
            self.area.close()
