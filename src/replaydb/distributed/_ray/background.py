"""The coordinator's checkpoints that go on after the call that began them has returned."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.remote.location import in_background
from replaydb.errors import ReplayError

_REMEMBERED = 1024


class Background:
    """Each has a ticket, since Ray sends a call again if its reply was lost."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._begun: dict[str, tuple[threading.Event, Future[Checkpoint]]] = {}

    def begin(self, ticket: str, write: Callable[[Callable[[], None]], Checkpoint]) -> None:
        """Returns once `write` has called its argument, to say that the snapshot is taken, or has failed."""
        with self._lock:
            if ticket not in self._begun:
                taken = threading.Event()
                written = in_background(lambda: write(taken.set))
                written.add_done_callback(lambda _: taken.set())
                self._begun[ticket] = taken, written
                for stale in list(self._begun)[:-_REMEMBERED]:
                    del self._begun[stale]
            taken = self._begun[ticket][0]
        taken.wait()

    def result(self, ticket: str) -> Checkpoint:
        if ticket not in self._begun:
            raise ReplayError(
                "the coordinating actor died during the checkpoint, which may not have been made. No rows "
                "are lost: call checkpoint() again"
            )
        return self._begun[ticket][1].result()
