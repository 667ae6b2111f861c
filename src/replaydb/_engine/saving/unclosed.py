"""Does what `close` would for a buffer that is dropped, or is still open when the program ends."""

import _thread
import atexit
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from replaydb._engine.saving.unsaved import Unsaved
from replaydb._store import writer_thread
from replaydb.errors import StateError

_PATIENCE_SECONDS = 30.0

_watched: "weakref.WeakSet[Watch]" = weakref.WeakSet()


class Watch:
    """Keeps a store's parts alive beyond their buffer. Or the collector would finalize them in any order."""

    def __init__(self, owner: object, prepare: Callable[[Any], None], unsaved: Unsaved) -> None:
        """`owner` lasts as long as the buffer, and `prepare(owner)` is called before a snapshot."""
        # Not a WeakMethod, whose callback prints a traceback as Python 3.14 exits.
        self._owner, self._prepare, self._unsaved = weakref.ref(owner), prepare, unsaved
        self._backing, self._lock = unsaved.backing, unsaved.contents.table.lock
        self._process = os.getpid()
        weakref.finalize(owner, self._dropped).atexit = False
        _watched.add(self)

    def _is_open(self) -> bool:
        return self._process == os.getpid() and self._lock.refusal is None

    def save(self, *, for_upload: bool = False) -> None:
        """Leaves the buffer open, for the exit handlers that are still to run.

        `for_upload`: only if it has a mirror, and with no word of a loss, since threads may still save.
        """
        unsaved = self._unsaved
        if unsaved.save_on_close is False or (for_upload and not self._backing.mirror):
            return
        with suppress(StateError), self._lock:  # It may be closed, or a parent process's.
            try:
                if (owner := self._owner()) is not None:
                    self._prepare(owner)
                self._backing.wait()
                if not for_upload or unsaved.save_on_close or not unsaved.reason_not_to_save(stopped=True):
                    unsaved.settle(None, stopped=True)
            except Exception as error:
                unsaved.report_loss(f"it was never closed, and saving them failed: {error}")

    def _dropped(self) -> None:
        """The collector may run on any thread, under any lock. So another thread works, and waiting ends."""
        if not self._is_open():
            return
        finished = threading.Lock()
        finished.acquire()
        try:
            _thread.start_new_thread(self._close, (finished,))
        except RuntimeError:  # The interpreter is shutting down.
            self._close(finished)
        if not threading.current_thread().name.startswith("replaydb-"):  # The work may need these.
            finished.acquire(timeout=_PATIENCE_SECONDS)

    def _close(self, finished: threading.Lock) -> None:
        try:
            # Nobody is there to catch an error, and `save` has reported any loss.
            with suppress(Exception), self._lock:
                self.save()
                self._lock.refusal = "the buffer is closed"
                self._unsaved.contents.close()
                self._backing.close(writable=True)
        finally:
            finished.release()

    def __del__(self) -> None:
        try:  # By now the module's names may be gone.
            if self._is_open():
                self._unsaved.report_loss("they were made as the program ended. Call close() to keep them")
        except Exception:
            pass


def _save_all(for_upload: bool = False) -> None:
    for watch in list(_watched):
        watch.save(for_upload=for_upload)


# Exit handlers run last to first. A first finalizer registers the one that removes temporary directories,
# which must come after ours.
weakref.finalize(_save_all, int).detach()
atexit.register(_save_all)
writer_thread.when_main_returns(lambda: _save_all(for_upload=writer_thread.exit_handlers_will_run()))
