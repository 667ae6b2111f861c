"""Keeps new rows out for a while, so that a read that they overtook can be repeated in peace."""

import threading
import time


class Pause:
    """One connection holds it at a time. It runs out by itself, in case that process is stopped or slow.

    The buffer's lock guards `begin` and `end`.
    """

    def __init__(self) -> None:
        self.holder: object = None
        self._deadline, self._ended = 0.0, threading.Event()
        self._reading_thread: int | None = None

    @property
    def is_on(self) -> bool:
        return self.holder is not None and time.monotonic() < self._deadline

    @property
    def is_for_this_thread(self) -> bool:
        return self._reading_thread == threading.get_ident()

    def begin(self, holder: object, seconds: float, thread: int | None) -> None:
        """`thread` is the one that reads, if it is in the owner's own process."""
        self.end()
        self._deadline, self._ended = time.monotonic() + seconds, threading.Event()
        self.holder, self._reading_thread = holder, thread

    def end(self) -> None:
        self.holder = self._reading_thread = None
        self._ended.set()

    def wait(self, caller: object = None) -> None:
        """For the present one to end, unless it is the caller's. Do not hold the lock."""
        if self.holder is not None and self.holder is not caller:
            self._ended.wait(self._deadline - time.monotonic())
