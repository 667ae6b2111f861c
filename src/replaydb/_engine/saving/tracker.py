"""The agent's side of a checkpoint: meta and tracked objects, to and from the bytes that a store keeps.

It knows nothing of buffers. Each call is given `saved`, the bytes of the loaded or latest checkpoint.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from replaydb._engine.saving import arrays
from replaydb._engine.saving.capture import Capture, capture_all, key_of
from replaydb._engine.saving.restoring import Mode, Restoration
from replaydb._engine.saving.stateful import stateful
from replaydb._store.format import objects, parcel
from replaydb._warnings import warn
from replaydb.errors import SchemaError


class Tracker:
    def __init__(self) -> None:
        # Replaced and never changed, since another thread may be writing a checkpoint.
        self._objects: dict[str, Any] = {}
        self._dropped: frozenset[str] = frozenset()
        self._warned_of: set[str] = set()
        self._knows_of_tensors = False

    @property
    def is_tracking(self) -> bool:
        return bool(self._objects)

    @property
    def names(self) -> list[str]:
        return list(self._objects)

    def track(self, given: Mapping[str, Any], saved: bytes | None) -> bool:
        """Restores those that `saved` has, all or none, and returns whether it had any."""
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            _check_trackable(name, value)
        tracked = self._objects | given
        trees, sharing = capture_all(tracked)
        for name in given:
            parcel.check_storable(trees[name], name)
        parts = self._entries(saved)
        found, restoration = [name for name in given if name in parts], Restoration(sharing)
        for name in found:
            restoration.tracked(name, given[name], parcel.tree_of(parts[name]))
        if found and (new := [name for name in given if name not in parts and name not in self._dropped]):
            warn(
                f"the checkpoint has {_listed(parts)}, but nothing for {_listed(new)}, which is left as it "
                "is. To start tracking a new object without this warning, give it a call of its own",
                UserWarning,
            )
        restoration.apply()
        self._objects, self._dropped = tracked, self._dropped - given.keys()
        return bool(found)

    def untrack(self, names: Iterable[str], saved: bytes | None) -> None:
        names, known = list(names), {*self._objects, *self._dropped, *self._entries(saved)}
        if wrong := [name for name in names if not isinstance(name, str)]:
            raise TypeError(f"untrack takes the names that track was given, not a {type(wrong[0]).__name__}")
        self._objects = {name: value for name, value in self._objects.items() if name not in names}
        self._dropped |= known.intersection(names)

    def _entries(self, saved: bytes | None) -> dict[str, memoryview]:
        return {
            name: part for name, part in parcel.parts_of(saved).tracked.items() if name not in self._dropped
        }

    def restore(self, template: Any, saved: bytes | None) -> Any:
        self._knows_of_tensors = True
        tree = parcel.meta_tree(saved)
        return template if tree is None else Restoration().value(template, tree, "meta", Mode.TEMPLATE)

    def encode(self, meta: Any, saved: bytes | None, *, rows_changed: bool = True) -> bytes | None:
        """`meta`, the tracked objects as they are now, and what `saved` has under other names."""
        if parcel.is_no_meta(meta):
            return self._pack(None, False, saved, rows_changed)
        capture = Capture()
        tree = capture.tree(meta, "meta")
        if not capture.libraries and not capture.has_pytrees:
            return self._pack(meta, False, saved, rows_changed)
        encoded = self._pack(tree, True, saved, rows_changed)
        if capture.libraries - {"numpy"} and not self._knows_of_tensors:
            warn(
                "meta holds tensors, which buf.meta gives back as NumPy arrays. To get them back as they "
                "are, use buf.track(net=net, optimizer=optimizer), or read them with buf.restore(template)",
                UserWarning,
            )
            self._knows_of_tensors = True
        return encoded

    def encode_again(self, saved: bytes | None, *, rows_changed: bool = True) -> bytes | None:
        """Like `encode`, with the meta that `saved` has."""
        parts = parcel.parts_of(saved)
        if not self._objects and not self._dropped and not (rows_changed and parts.tracked):
            return saved
        return self._pack(parcel.meta_tree(saved), parts.tensors, saved, rows_changed)

    def _pack(self, meta: Any, tensors: bool, saved: bytes | None, rows_changed: bool) -> bytes | None:
        tracked = self._objects
        carried = {name: part for name, part in self._entries(saved).items() if name not in tracked}
        if rows_changed and (stale := [name for name in carried if name not in self._warned_of]):
            warn(
                f"the store has the state of {_listed(stale)}, which this run does not track. It is kept as "
                f"it was, while the rows move on. Track it, or drop it with buf.untrack({_listed(stale)})",
                UserWarning,
            )
            self._warned_of.update(stale)
        if tensors or tracked or carried:
            return parcel.pack(meta, carried | capture_all(tracked)[0], tensors=tensors)
        return None if meta is None else objects.encode(meta, "meta")


def _check_trackable(name: str, value: Any) -> None:
    """Only what can be changed in place: nothing else of the program's could be restored."""
    if isinstance(value, dict | list | deque | set) or stateful(value) or arrays.can_overwrite(value):
        return
    if type(value) is tuple:
        for place, item in enumerate(value):
            _check_trackable(key_of(name, place), item)
        return
    raise SchemaError(
        f"{name} is a {type(value).__name__}, which cannot be restored in place. Track a dict that holds it, "
        "or an object with state_dict and load_state_dict; or use buf.restore(template)"
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
