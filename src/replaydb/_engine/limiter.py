"""What may hold back a buffer's own `add`, `extend`, `sample` and loaders."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Limiter(Protocol):
    """It may wait, so only `exempt` is for use under the lock."""

    def insert(self, write: Callable[[], Any]) -> Any:
        """Calls `write` once that may go ahead, and counts and returns the id or ids that it gives."""

    def sampling(self, rows: int) -> AbstractContextManager[None]:
        """Waits until these rows may be sampled. The block is `exempt`, and counts unless it fails."""

    def exempt(self) -> AbstractContextManager[None]:
        """Within it, this thread's samples neither wait nor count."""
