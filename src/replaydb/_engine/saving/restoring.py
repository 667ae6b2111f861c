"""Gives saved trees the types of a program's own values: as new values, or in place."""

import collections
import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from replaydb._engine.saving import arrays
from replaydb._engine.saving.capture import SCALARS, TrackedCapture, branch_of, key_of
from replaydb._engine.saving.stateful import Stateful, stateful
from replaydb._extras import require
from replaydb._store.format import parcel
from replaydb._store.format.parcel import Array, Marked
from replaydb._values import CONVERSION_ERRORS
from replaydb.errors import ReplayError, SchemaError

_VARIES = "If that changes during a run, start it as None, or empty"


class Mode(Enum):
    IN_PLACE = auto()  # A tracked value.
    COPY = auto()  # A tracked value that is replaced, since the others who hold it must not change.
    TEMPLATE = auto()  # The argument of `restore`.
    STATE = auto()  # What goes to `load_state_dict`, which judges it. The live value only lends its types.


def misfit(key: str, cause: str) -> SchemaError:
    return SchemaError(f"{key} does not fit its saved state: {cause}")


class Restoration:
    """`value` changes nothing, and notes what `apply` is to change."""

    def __init__(self, sharing: Mapping[str, list[str]] | None = None) -> None:
        """`sharing` is that of the live values."""
        self._sharing = sharing or {}
        self._loads: list[tuple[str, Stateful, Any, Any]] = []
        self._writes: list[Callable[[], None]] = []

    def tracked(self, name: str, live: Any, saved: Any) -> None:
        if self.value(live, saved, name, Mode.IN_PLACE, replaceable=False) is not live:
            raise misfit(name, f"it is {_words(live)}, and was {_words(saved)}")

    def value(self, live: Any, saved: Any, key: str, mode: Mode, *, replaceable: bool = True) -> Any:
        """What is to stand where `live` does, which may be `live` itself."""
        holders = [key]
        if _is(saved, "shared"):
            holders, saved = saved.label, saved.inner
        # As when a target network began as the online one: the run has parted them since.
        if mode is Mode.IN_PLACE and replaceable and not {*self._sharing.get(key, ())} <= {*holders}:
            mode = Mode.COPY
        if type(saved) is np.ndarray and arrays.library_of(saved):
            saved = arrays.describe(saved)

        if _is(saved, "unsaved"):
            return live
        if mode is not Mode.TEMPLATE and (found := stateful(live)):
            self._plan_load(found, saved, key)
            return live
        if arrays.library_of(live) and not arrays.is_unborn(live):
            return self._array(live, saved, key, mode, replaceable)
        if isinstance(live, Mapping) and type(saved) is dict:
            return self._mapping(live, saved, key, mode)
        if branch := None if type(live) in SCALARS else branch_of(live):
            # A registered class is a value: JAX programs replace it, and keep the old one unchanged.
            mode = Mode.COPY if branch.kind == "pytree" and mode is Mode.IN_PLACE else mode
            return branch.make(self._branch(live, branch.children, saved, key, mode))
        items = saved.inner if _is(saved, "deque") or _is(saved, "set") else saved
        if isinstance(live, list | tuple | deque | set) and type(items) in (list, tuple):
            return self._sequence(live, saved, items, key, mode, replaceable)
        is_container = isinstance(live, Mapping | list | tuple)
        if mode is not Mode.STATE and (_is_fixed(live) or (is_container and live and saved is not None)):
            raise misfit(key, f"it is {_words(live)}, and was {_words(saved)}")
        return self._as_it_was(saved, key)

    def _as_it_was(self, saved: Any, key: str) -> Any:
        if isinstance(saved, Array):
            return _remake(saved, None, key)
        if type(saved) is dict:
            return self._mapping({}, saved, key, Mode.STATE)
        if type(saved) in (list, tuple):
            return self._sequence((), saved, saved, key, Mode.STATE)
        if not isinstance(saved, Marked):
            return saved
        if saved.kind in ("deque", "set"):
            return self._sequence((), saved, saved.inner, key, Mode.STATE)
        if saved.kind == "namedtuple":
            fields = self._as_it_was(saved.inner, key)
            name = saved.label if saved.label.isidentifier() else "Saved"
            return collections.namedtuple(name, list(fields), rename=True)(*fields.values())
        if saved.kind == "torch":
            torch = require("torch", "torch")
            with suppress(RuntimeError):
                found = torch.device(saved.inner) if saved.label == "device" else vars(torch).get(saved.inner)
                if isinstance(found, torch.device | torch.dtype):
                    return found
        raise misfit(key, f"it was {_words(saved)}, which only the program can make. Put one there")

    def _array(self, live: Any, saved: Any, key: str, mode: Mode, replaceable: bool) -> Any:
        if mode is Mode.STATE:
            is_alike = isinstance(saved, Array) and saved.traits.library == arrays.library_of(live)
            return _remake(saved, live, key) if is_alike else self._as_it_was(saved, key)
        traits = arrays.describe(live).traits
        is_empty = 0 in traits.shape
        if isinstance(saved, np.generic) and saved.dtype.kind in "biufc" and traits.library != "numpy":
            saved = arrays.describe(np.asarray(saved))
        if not isinstance(saved, Array):
            is_number = isinstance(saved, int | float | complex | np.generic) and not traits.shape
            if traits.role == "parameter" or not (saved is None or is_number or is_empty):
                raise misfit(key, f"it is {traits}, and was {_words(saved)}")
            return self._as_it_was(saved, key)
        was = saved.traits
        if was.shape == traits.shape and was.library != traits.library and was.dtype != traits.dtype:
            saved = arrays.converted(saved, traits) or saved
        fits = str(saved.traits) == str(traits)
        if not (fits or arrays.may_become(traits, was) or (replaceable and is_empty)):
            raise misfit(key, f"it is {traits}, and was {was}" + f". {_VARIES}" * replaceable)
        keeps_identity = mode is Mode.IN_PLACE or (mode is Mode.COPY and traits.role == "parameter")
        if fits and keeps_identity and arrays.can_overwrite(live):
            self._writes.append(partial(arrays.overwrite, live, saved))
            return live
        return _remake(saved, live, key)

    def _mapping(self, live: Mapping[Any, Any], saved: dict[Any, Any], key: str, mode: Mode) -> Any:
        if mode is not Mode.STATE:
            for name in live:
                if name not in saved and (mode is Mode.TEMPLATE or _is_fixed(live[name])):
                    raise misfit(key_of(key, name), "the checkpoint has no such key")
        if mode is Mode.TEMPLATE and len(saved) > len(live) and _is_fixed(live):
            extra = next(name for name in saved if name not in live)
            raise misfit(key_of(key, extra), "the checkpoint has this key, and the template lacks it")
        items = {
            name: self.value(live.get(name), was, key_of(key, name), mode) for name, was in saved.items()
        }
        if mode is Mode.IN_PLACE and isinstance(live, dict):
            self._writes.append(partial(_refill, live, items))
            return live
        if not isinstance(live, dict):
            return type(live)(items)  # type: ignore[call-arg]
        made = copy.copy(live)  # With a default factory, or the versions that a module puts on its state.
        _refill(made, items)
        return made

    def _branch(self, live: Any, children: dict[Any, Any], saved: Any, key: str, mode: Mode) -> list[Any]:
        if type(saved) is tuple and isinstance(live, tuple) and len(saved) == len(children):
            found = dict(zip(children, saved, strict=True))  # Plain data keeps no names.
        elif _is(saved, "namedtuple") or _is(saved, "pytree"):
            found = saved.inner
        else:
            raise misfit(key, f"it is {_words(live)}, and was {_words(saved)}")
        if found.keys() != children.keys():
            raise misfit(key, f"it is {_words(live)} of {[*children]}, and was {_words(saved)} of {[*found]}")
        return [self.value(child, found[name], key_of(key, name), mode) for name, child in children.items()]

    def _sequence(
        self, live: Any, saved: Any, items: Any, key: str, mode: Mode, replaceable: bool = True
    ) -> Any:
        old = list(live) if len(live) == len(items) and not isinstance(live, set) else [None] * len(items)
        can_grow = mode is Mode.STATE or isinstance(live, deque)
        if len(live) != len(items) and not can_grow and _is_fixed(live):
            raise misfit(key, f"it has {len(live)} items, and had {len(items)}. {_VARIES}")
        if SCALARS.issuperset(map(type, items)) and SCALARS.issuperset(map(type, old)):
            new = list(items)
        else:
            # A deque's items are what has lately passed through it, and may well be in use elsewhere.
            old = [None] * len(items) if isinstance(live, deque) else old
            new = [
                self.value(old[at], was, key_of(key, at), mode, replaceable=replaceable or type(live) is list)
                for at, was in enumerate(items)
            ]
        kind = {"deque": deque, "set": set}[saved.kind] if isinstance(saved, Marked) else type(saved)
        if isinstance(live, deque) and live.maxlen is not None and len(new) > live.maxlen:
            raise misfit(key, f"it holds {live.maxlen} items at most, and had {len(new)}")
        if mode is Mode.IN_PLACE and isinstance(live, kind) and kind is not tuple:
            self._writes.append(partial(_refill, live, new))
            return live
        if kind is tuple and isinstance(live, tuple) and list(map(id, live)) == list(map(id, new)):
            return live
        if kind is deque:
            return deque(new, saved.label)
        if mode is Mode.TEMPLATE or arrays.is_a(live, "torch", "Size"):
            return type(live)(new)
        return kind(new)

    def _plan_load(self, found: Stateful, saved: Any, key: str) -> None:
        if not _is(saved, "object") or saved.label != found.label:
            raise misfit(key, f"it is {_object_words(found.label)}, and was {_words(saved)}")
        self._loads.append((key, found, saved.inner, self.value(found.get(), saved.inner, key, Mode.STATE)))

    def apply(self) -> None:
        """All or nothing. An object may refuse its state halfway, so each one's old state is copied first."""
        undo: list[tuple[str, Stateful, bytes]] = []
        is_loaded = False
        try:
            while self._loads:
                key, found, saved, state = self._loads.pop(0)
                undo.append((key, found, parcel.pack(None, {key: _state_of(found, key)}, tensors=False)))
                _load(found, state, saved, key)
            is_loaded = True
            self._write()
        except BaseException:
            if is_loaded:  # Only Ctrl-C stops a write, and each can be repeated.
                self._write()
                raise
            for key, found, old in reversed(undo):
                with suppress(Exception):
                    tree = parcel.tree_of(parcel.parts_of(old).tracked[key])
                    found.set(Restoration().value(found.get(), tree, key, Mode.STATE))
            raise

    def _write(self) -> None:
        for write in self._writes:
            write()


def _state_of(found: Stateful, key: str) -> Any:
    return TrackedCapture().state_of(found, key, 0)


def _load(found: Stateful, state: Any, saved: Any, key: str) -> None:
    try:
        found.set(state)
    except (ReplayError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise misfit(key, f"it has no {cause}" if isinstance(error, KeyError) else cause) from error
    # Loading may cast or broadcast without a word.
    for inner, now, was in _paired_arrays(_state_of(found, key), saved, key):
        if (now.traits.dtype, now.traits.shape) != (was.traits.dtype, was.traits.shape):
            raise misfit(inner, f"it is {now.traits}, and was {was.traits}")


def _paired_arrays(now: Any, was: Any, key: str) -> Iterator[tuple[str, Array, Array]]:
    if isinstance(now, Array) and isinstance(was, Array):
        yield key, now, was
    elif isinstance(now, Marked) and isinstance(was, Marked) and now.kind != "object":
        yield from _paired_arrays(now.inner, was.inner, key)
    elif type(now) is type(was) is dict:
        for name in (name for name in now if name in was):
            yield from _paired_arrays(now[name], was[name], key_of(key, name))
    elif type(now) in (list, tuple) and type(was) in (list, tuple):
        for at, (item, old) in enumerate(zip(now, was, strict=False)):
            if type(item) not in SCALARS:
                yield from _paired_arrays(item, old, key_of(key, at))


def _remake(saved: Array, like: Any, key: str) -> Any:
    try:
        return arrays.remake(saved, like)
    except ReplayError:  # From a signal handler.
        raise
    except CONVERSION_ERRORS as error:
        raise misfit(key, str(error)) from error


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for name, item in items.items():  # A Counter's `update` would add.
            container[name] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is(saved: Any, kind: str) -> bool:
    return isinstance(saved, Marked) and saved.kind == kind


def _is_fixed(live: Any) -> bool:
    """Whether it holds an array or an object, which says what its saved state must be. A number does not."""
    if type(live) in SCALARS:
        return False
    if arrays.library_of(live) or stateful(live):
        return True
    if isinstance(live, Mapping):
        return any(map(_is_fixed, live.values()))
    if branch := branch_of(live):
        return any(map(_is_fixed, branch.children.values()))
    return isinstance(live, list | tuple | deque) and any(map(_is_fixed, live))


def _object_words(label: str) -> str:
    return "an object with a state_dict" if label == "state_dict" else f"the state of a {label}"


def _words(value: Any) -> str:
    if isinstance(value, Array):
        return str(value.traits)
    if _is(value, "shared"):
        return _words(value.inner)
    if _is(value, "object"):
        return _object_words(value.label)
    if isinstance(value, Marked):
        return f"a {value.label if value.kind in ('namedtuple', 'pytree') else value.kind}"
    return "None" if value is None else f"a {type(value).__name__}"
