"""What a subclass of `Buffer` means for its connections."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from replaydb.batch import Batch

logger = logging.getLogger("replaydb")

# Those of a connection's calls that a subclass may have replaced.
CALLS = (
    "add", "extend", "end_episode", "sample", "get", "ids", "priorities", "update", "update_priorities",
    "annotate", "remove", "clear", "add_field", "make_mutable",
)  # fmt: skip


class Subclass:
    def __init__(self, name: str, methods: Mapping[str, Callable[..., Any]]) -> None:
        """`methods` are those of `CALLS` that it has replaced, bound to the buffer."""
        self._name, self.methods = name, dict(methods)
        self._signatures = {name: inspect.signature(methods[name]) for name in {"sample", "get"} & {*methods}}
        self._warned: set[tuple[str, str]] = set()

    def read(self, name: str, first: Any, options: dict[str, Any] | None) -> Batch | None:
        """By its `sample` or `get`. None if that cannot take the call, or its result cannot be sent."""
        method = self.methods.get(name)
        if method is None:
            return None
        if options is None:
            self._warn(name, "Hindsight, and their own views and samplers, run in their processes")
            return None
        try:
            self._signatures[name].bind(first, **options)
        except TypeError:
            self._warn(name, "it does not take their arguments. Give it Buffer's first one and **options")
            return None
        batch: object = method(first, **options)
        if isinstance(batch, Batch):
            return batch
        self.methods.pop(name, None)
        self._warn(
            name, "only a Batch can be sent to them, so this result is dropped. Convert it in their processes"
        )
        return None

    def note_writer(self) -> None:
        if "add" in self.methods or "extend" in self.methods:
            self._warn("add and extend", "their rows are stored as given. Do that work in their processes")

    def _warn(self, methods: str, why: str) -> None:
        if (methods, why) not in self._warned:
            self._warned.add((methods, why))
            logger.warning("connections go without %s's %s: %s", self._name, methods, why)
