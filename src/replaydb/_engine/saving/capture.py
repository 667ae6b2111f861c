"""Describes a program's values as trees that a checkpoint can hold. The arrays are not copied yet."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.saving import arrays
from replaydb._engine.saving.stateful import Stateful, stateful
from replaydb._store.format.objects import MAX_DEPTH
from replaydb._store.format.parcel import Marked
from replaydb._values import CONVERSION_ERRORS, is_foreign
from replaydb.errors import ReplayError, SchemaError

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def key_of(parent: str, name: Any) -> str:
    return f"{parent}[{name!r}]"


class Branch(NamedTuple):
    """A named tuple, or a class that is registered with JAX."""

    kind: Any
    children: dict[Any, Any]
    make: Callable[[list[Any]], Any]


def branch_of(value: Any) -> Branch | None:
    if isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_make"):
        return Branch("namedtuple", dict(zip(value._fields, value, strict=True)), value._make)
    jax = sys.modules.get("jax")
    if jax is None or value is None or isinstance(value, list | tuple | Mapping):
        return None
    found, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda part: part is not value)
    if found and not found[0][0]:
        return None
    return Branch("pytree", {_name_of(path[0]): child for path, child in found}, structure.unflatten)


def _name_of(entry: Any) -> int | str:
    name = next((getattr(entry, a) for a in ("name", "key", "idx") if hasattr(entry, a)), entry)
    return name if type(name) in (int, str) else str(name)


def identity_of(value: Any) -> Hashable | None:
    """Equal for two values of which a change to one would change the other."""
    return id(value) if isinstance(value, dict | list | deque | set) else arrays.memory_of(value)


class Capture:
    """Of plain meta, in which it marks only what `restore` needs."""

    def __init__(self) -> None:
        self.libraries: set[str] = set()  # Of the arrays that plain data would not hold as they are.
        self.has_pytrees = False

    def tree(self, value: Any, key: str, depth: int = 0) -> Any:
        if type(value) in SCALARS:
            return value
        if depth >= MAX_DEPTH:
            raise SchemaError(f"{key.partition('[')[0]} nests more than {MAX_DEPTH} deep, or contains itself")
        return self._container_or_leaf(value, key, depth + 1)

    def _container_or_leaf(self, value: Any, key: str, depth: int) -> Any:
        if library := arrays.library_of(value):
            if library != "numpy" or is_foreign(value.dtype):
                self.libraries.add(library)
            try:
                return arrays.describe(value)
            except ReplayError:  # From a signal handler.
                raise
            except CONVERSION_ERRORS as error:
                raise SchemaError(
                    f"{key} is a {type(value).__name__} that cannot be stored: {error}"
                ) from None
        if isinstance(value, Mapping):
            children = self._children(value, key, depth)
            if len(children) < len(value):
                raise SchemaError(f"{key} has keys that would be equal when read back: rename one")
            return children
        if branch := branch_of(value):
            self.has_pytrees |= branch.kind == "pytree"
            return Marked(branch.kind, type(value).__name__, self._children(branch.children, key, depth))
        if isinstance(value, list | tuple):
            items = self._items(value, key, depth)
            return items if isinstance(value, list) else tuple(items)
        return value

    def _children(self, children: Mapping[Any, Any], key: str, depth: int) -> dict[Any, Any]:
        return {name: self.tree(child, key_of(key, name), depth) for name, child in children.items()}

    def _items(self, items: Any, key: str, depth: int) -> list[Any]:
        if SCALARS.issuperset(map(type, items)):
            return list(items)
        return [self.tree(item, key_of(key, place), depth) for place, item in enumerate(items)]


class TrackedCapture(Capture):
    """Of tracked objects. It notes which keys hold one and the same value."""

    def __init__(self, sharing: Mapping[str, list[str]] | None = None) -> None:
        """`sharing` is an earlier capture's, of the same objects. Those values are marked."""
        super().__init__()
        self._sharing = sharing or {}
        self._holders: dict[Hashable, list[str]] = {}
        self._alive: list[Any] = []  # Or a temporary's address could be used again.
        self._in_state = False

    def sharing(self) -> dict[str, list[str]]:
        """For each key whose value other keys hold too, all of those keys."""
        return {key: keys for keys in self._holders.values() if len(keys) > 1 for key in keys}

    def state_of(self, found: Stateful, key: str, depth: int) -> Any:
        outer, self._in_state = self._in_state, True
        state = self.tree(found.get(), key, depth)
        self._in_state = outer
        return state

    def _container_or_leaf(self, value: Any, key: str, depth: int) -> Any:
        if arrays.is_unborn(value):
            return Marked("unsaved", None)
        tree = self._unshared(value, key, depth)
        if (identity := identity_of(value)) is not None:
            self._holders.setdefault(identity, []).append(key)
            self._alive.append(value)
        if key in self._sharing and not self._in_state:
            return Marked("shared", self._sharing[key], tree)
        return tree

    def _unshared(self, value: Any, key: str, depth: int) -> Any:
        if found := stateful(value):
            return Marked("object", found.label, self.state_of(found, key, depth))
        if isinstance(value, deque):
            return Marked("deque", value.maxlen, self._items(value, key, depth))
        if isinstance(value, set):
            return Marked("set", None, list(value))
        if arrays.is_a(value, "torch", "dtype") or arrays.is_a(value, "torch", "device"):
            return Marked("torch", type(value).__name__, str(value).removeprefix("torch."))
        if self._in_state and inspect.isroutine(value):
            return Marked("unsaved", None)  # Some schedulers list their own methods.
        tree = super()._container_or_leaf(value, key, depth)
        if tree is value and not isinstance(value, tuple | np.ndarray | np.generic):
            raise SchemaError(
                f"{key} is a {type(value).__name__}, which cannot be stored without pickle. Use numbers, "
                "strings, arrays, generators, objects with state_dict and load_state_dict, and lists and "
                "dicts of them"
            )
        return tree


def capture_all(objects: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Each object's tree, and `TrackedCapture.sharing`."""
    first = TrackedCapture()
    trees = {name: first.tree(value, name) for name, value in objects.items()}
    if sharing := first.sharing():
        second = TrackedCapture(sharing)
        trees = {name: second.tree(value, name) for name, value in objects.items()}
    return trees, sharing
