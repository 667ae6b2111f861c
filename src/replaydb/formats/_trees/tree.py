"""A group of named arrays and groups. Nothing is opened until it is asked for."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from replaydb.formats._source import FormatError, warn
from replaydb.formats._trees.array import FileArray


def natural(name: object) -> list[tuple[int, str]]:
    """A sort key that puts `demo_2` before `demo_10`."""
    parts = re.split(r"([0-9]+)", str(name))
    return [(len(own := part.lstrip("0")), own) if i % 2 else (0, part) for i, part in enumerate(parts)]


class UnusableError(FormatError):
    """A member of a group holds nothing that can be imported. `Tree.arrays` leaves it out, with a warning."""


class Tree(ABC):
    """Names may have several parts, as in `data/demo_0/actions`. `file` and `prefix` are for messages."""

    def __init__(self, file: object, prefix: str = "") -> None:
        self.file, self.prefix = file, prefix

    def __str__(self) -> str:
        return f"{self.prefix.rstrip('/')!r} in {self.file}" if self.prefix else str(self.file)

    @abstractmethod
    def names(self) -> list[str]:
        """Of its own members, in the file's order."""

    @abstractmethod
    def child(self, key: str) -> "Node | None":
        """One of its own members; None if it has no such one."""

    @property
    def attrs(self) -> dict[str, Any]:
        return {}

    def attrs_of(self, name: str) -> dict[str, Any]:
        """Those of one of its arrays."""
        return {}

    def get(self, name: str) -> "Node | None":
        head, _, rest = name.strip("/").partition("/")
        try:
            node = self.child(head) if head else self
            if rest and isinstance(node, Tree):
                return node.get(rest)
            return self.child(name) if rest else node
        except UnusableError:
            return None

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def group(self, name: str) -> "Tree":
        if not isinstance(node := self.get(name), Tree):
            raise FormatError(f"{self} has no group {name!r}.")
        return node

    def array(self, name: str) -> FileArray:
        if not isinstance(node := self.get(name), FileArray):
            raise FormatError(f"{self} has no array {name!r}.")
        return node

    def value(self, name: str) -> Any:
        """An array's whole contents."""
        return self.array(name).whole()

    def arrays(self) -> dict[str, FileArray]:
        """All that lie below it, by flat name."""
        found: dict[str, FileArray] = {}
        for key in self.names():
            try:
                node = self.child(key)
            except UnusableError as reason:
                warn(f"{self.prefix + key!r} in {self.file} was left out: {reason}")
                continue
            if isinstance(node, Tree):
                found |= {f"{key}/{name}": array for name, array in node.arrays().items()}
            elif node is not None:
                found[key] = node
        return found

    def matching(self, pattern: str) -> list[str]:
        """The names that fit a pattern such as `data/demo_*`, in natural order."""
        head, _, rest = pattern.strip("/").partition("/")
        keys = sorted((k for k in self.names() if k == head or fnmatch.fnmatchcase(k, head)), key=natural)
        if not rest:
            return keys
        groups: Iterator[tuple[str, Any]] = ((key, self.get(key)) for key in keys)
        return [
            f"{key}/{name}" for key, own in groups if isinstance(own, Tree) for name in own.matching(rest)
        ]


Node: TypeAlias = Tree | FileArray


class DictTree(Tree):
    """Over members that are known. One that is a function is called when it is first needed."""

    def __init__(
        self, members: Mapping[str, "Node | Callable[[], Node]"], file: object, prefix: str = ""
    ) -> None:
        super().__init__(file, prefix)
        self._members = dict(members)

    @classmethod
    def nested(cls, members: Mapping[str, Any], file: object, prefix: str = "") -> "DictTree":
        own = {
            key: cls.nested(member, file, f"{prefix}{key}/") if isinstance(member, dict) else member
            for key, member in members.items()
        }
        return cls(own, file, prefix)

    def names(self) -> list[str]:
        return list(self._members)

    def child(self, key: str) -> "Node | None":
        member = self._members.get(key)
        if callable(member):
            member = self._members[key] = member()
        return member
