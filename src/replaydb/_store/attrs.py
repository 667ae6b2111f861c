"""Values that are stored once for an episode, and their journal.

An entry is a u64 size and one object: all the names so far, the keys of some episodes, and each one's attrs.
"""

import struct
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.log import Log
from replaydb._kernels.read.attrs import look_up
from replaydb._store.format import objects
from replaydb.errors import CorruptionError, SchemaError

_SIZE = struct.Struct("<Q")
_EPISODES_AN_ENTRY = 4096
_SLACK_BYTES, _SLACK_EPISODES = 64 << 10, 64

NO_ATTRS: Mapping[str, Any] = {}


def checked_attrs(attrs: Any) -> dict[str, Any]:
    """A copy, as it would be read back from a store. Single numbers become Python's own."""
    if not isinstance(attrs, Mapping):
        raise TypeError(f"attrs is a dict of values by name, not {attrs!r}")
    checked = {}
    for name, value in attrs.items():
        if not isinstance(name, str):
            raise SchemaError(f"an attr is named by a str, not by {name!r}")
        name, value = objects.decode(objects.encode((str(name), value), f"attr {name!r}"))
        is_single = isinstance(value, np.ndarray | np.generic) and value.ndim == 0
        checked[name] = value.item() if is_single and value.dtype.kind in "biufcSU" else value
    return checked


class EpisodeAttrs:
    """By each episode's key, as an id. A dict is replaced and never changed, so batches can share it."""

    def __init__(self, held_keys: Callable[[], NDArray[np.int64]]) -> None:
        """`held_keys()` are those of the episodes that have rows, or may get more."""
        self.by_episode: dict[int, Mapping[str, Any]] = {}
        self.names: tuple[str, ...] = ()  # They outlast their episodes, so that batches keep their keys.
        self._saved_names: tuple[str, ...] = ()
        self._held_keys = held_keys
        self._unsaved: dict[int, None] = {}
        self._prune_at = _SLACK_EPISODES
        self._restart_at = _SLACK_BYTES  # The size of the journal at which it is written afresh.
        self._journalled = 0  # How many episodes it had then, and has had since.

    def of(self, keys: NDArray[np.int64]) -> list[Mapping[str, Any]]:
        return look_up(self.by_episode, keys.ravel(), NO_ATTRS)

    def set(self, by_episode: Mapping[int, Mapping[str, Any]]) -> None:
        """For checked attrs. Those of other names stay."""
        find = self.by_episode.get
        changed = {key: {**find(key, NO_ATTRS), **attrs} for key, attrs in by_episode.items()}
        names, unsaved = tuple(dict.fromkeys(chain(self.names, *by_episode.values()))), dict.fromkeys(changed)
        # No call comes between these, so no Ctrl-C can.
        self.by_episode |= changed
        self._unsaved |= unsaved
        self.names = names

    def prune_if_due(self, rows: int) -> None:
        """Looking costs a visit to every row, so it waits until the episodes have grown by half."""
        if len(self.by_episode) > min(self._prune_at, 2 * rows + _SLACK_EPISODES):
            self.prune()

    def prune(self) -> None:
        """Forgets the episodes that have gone."""
        if self.by_episode:
            keys = np.fromiter(self.by_episode, np.int64, len(self.by_episode))
            for key in keys[~np.isin(keys, self._held_keys())].tolist():
                del self.by_episode[key]
                self._unsaved.pop(key, None)
        self._prune_at = len(self.by_episode) * 3 // 2 + _SLACK_EPISODES

    def record(self, log: Log) -> None:
        """Appends what has changed. Being interrupted does no harm: an entry may be repeated."""
        start, is_sparse = log.end, self._journalled > 2 * len(self.by_episode) + _SLACK_EPISODES
        restart = log.end - log.start > self._restart_at or is_sparse
        keys = list(self.by_episode if restart else self._unsaved)
        for at in range(0, max(len(keys), restart or self._saved_names != self.names), _EPISODES_AN_ENTRY):
            part = keys[at : at + _EPISODES_AN_ENTRY]
            entry = self.names, np.array(part, np.int64), [self.by_episode[key] for key in part]
            data = objects.encode(entry, "an attr")
            log.write(_SIZE.pack(len(data)), data)
        self._saved_names = self.names
        self._unsaved, self._journalled = {}, len(keys) + (0 if restart else self._journalled)
        if restart:
            log.drop_before(start)
            self._restart_at = 2 * (log.end - start) + _SLACK_BYTES

    def replay(self, log: Log) -> None:
        for view in log.read(log.start, log.end):
            self.replay_entries(view)
        self._restart_at += (log.end - log.start) * 2 * len(self.by_episode) // max(self._journalled, 1)

    def replay_entries(self, view: memoryview) -> None:
        while len(view):
            end = _SIZE.size + int.from_bytes(view[: _SIZE.size], "little")
            match objects.decode(view[_SIZE.size : end]) if end <= len(view) else None:
                case (tuple(names), np.ndarray() as keys, list(each)) if _fit(names, keys, each):
                    self.names = self._saved_names = names
                    self.by_episode.update(zip(keys.tolist(), each, strict=True))
                    self._journalled += len(each)
                case _:
                    raise CorruptionError("the journal of attrs is damaged: an entry is malformed")
            view = view[end:]


def _fit(names: tuple[Any, ...], keys: NDArray[Any], each: list[Any]) -> bool:
    return (
        set(map(type, names)) <= {str}
        and keys.dtype == np.int64
        and keys.shape == (len(each),)
        and set(map(type, each)) <= {dict}
    )
