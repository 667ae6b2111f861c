"""What a subclass of `Buffer` means for its connections."""

import inspect
import logging
from typing import Any

from replaydb.batch import Batch
from replaydb.buffer import Buffer

logger = logging.getLogger("replaydb")


class Subclass:
    """The buffer's own methods, as they were before a rate limit was put in front of them."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._sample = buffer, buffer.sample
        self.samples = _overrides(buffer, "sample")
        self._signature = inspect.signature(buffer.sample) if self.samples else None
        self.inserts = _overrides(buffer, "add") or _overrides(buffer, "extend")
        self._warned: set[str] = set()

    def sample(self, size: int, options: dict[str, Any]) -> Batch:
        """By the subclass's `sample`, if that takes the call and its result can be sent."""
        if self._signature is not None:
            try:
                self._signature.bind(size, **options)
            except TypeError:
                self._warn("sample", "it does not take their arguments. Give it batch_size and **options")
            else:
                batch: object = self._sample(size, **options)
                if isinstance(batch, Batch):
                    return batch
                self._signature = None
                self._warn("sample", "only a Batch can be sent to them. Convert it in their processes")
        return Buffer.sample(self._buffer, size, **options)

    def note_writer(self) -> None:
        if self.inserts:
            self._warn("add and extend", "their rows are stored as given. Do that work in their processes")

    def _warn(self, methods: str, why: str) -> None:
        if methods not in self._warned:
            self._warned.add(methods)
            logger.warning("connections go without %s's %s: %s", type(self._buffer).__name__, methods, why)


def _overrides(buffer: Buffer, name: str) -> bool:
    return name in vars(buffer) or getattr(type(buffer), name) is not getattr(Buffer, name)
