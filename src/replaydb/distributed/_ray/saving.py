"""A `ShardedBuffer`'s calls that keep it, and the agent with it."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from replaydb._engine.saving.tracker import Tracker
from replaydb._store.format import parcel
from replaydb._store.local.checkpoint import Checkpoint, with_meta
from replaydb._values import as_count, as_flag
from replaydb.distributed._ray.link import Link

logger = logging.getLogger("replaydb")

_Template = TypeVar("_Template")


class ShardSaving:
    _link: Link
    _path: Path | None
    _save_on_close: bool | None
    _tracker: Tracker

    def track(self, /, **objects: Any) -> bool:
        """As `Buffer.track`. The objects belong to this handle: only its checkpoints save them afresh."""
        return self._tracker.track(objects, self._link.coordinate("meta", None))

    def untrack(self, *names: str) -> None:
        """As `Buffer.untrack`, for this handle's checkpoints."""
        self._tracker.untrack(names, self._link.coordinate("saved_state", ())[0])

    def restore(self, template: _Template) -> _Template:
        """As `Buffer.restore`."""
        restored: _Template = self._tracker.restore(template, self._link.coordinate("meta", None))
        return restored

    @property
    def meta(self) -> Any:
        """The meta of the checkpoint loaded or written last, by any handle; `{}` if there is none."""
        return parcel.plain_meta(self._link.coordinate("meta", None))

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The kept checkpoints, oldest first. Their meta is fetched on first use."""
        return [
            with_meta(found, partial(self._link.coordinate, "meta", found.number))
            for found in self._link.coordinate("checkpoints")[0]
        ]

    def checkpoint(self, meta: Any = None, *, pin: bool = False) -> Checkpoint:
        """Saves all shards, this handle's tracked objects and `meta` in one commit, durable on return.

        Other handles go on meanwhile. It holds every call that returned before this one began. If a shard
        dies before its part is written, this raises `ReplayError`, and the previous checkpoint stands.
        """
        pin = as_flag(pin, "pin")
        saved, rows_changed = self._link.coordinate("saved_state", self._tracker.names)
        encoded = self._tracker.encode(meta, saved, rows_changed=rows_changed)
        self._link.trim_own_writes()  # So that a resumed run trims when this one does.
        written: Checkpoint = self._link.coordinate("checkpoint", encoded, pin)
        return with_meta(written, encoded)

    def unpin(self, number: int) -> None:
        """Lets `keep` apply to a pinned checkpoint again."""
        self._link.coordinate("unpin", as_count(number, "a checkpoint's number"))

    def _save_unsaved(self, save: bool | None, *, stopped: bool) -> None:
        save, new_meta = self._save_on_close if save is None else save, None
        if save is False or self._path is None:
            return
        if save:
            saved, rows_changed = self._link.coordinate("saved_state", None)
            if (meta := self._tracker.encode_again(saved, rows_changed=rows_changed)) != saved:
                new_meta = meta or b""
        if warning := self._link.coordinate(
            "save_unsaved", save, stopped, self._tracker.is_tracking, new_meta
        ):
            logger.warning("%s", warning)
