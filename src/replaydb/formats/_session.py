"""What one import keeps while it runs: open files, the files that it read last, and what it has warned of."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

_KEPT = 2


@dataclass
class _Session:
    reword: Callable[[str], str] = str
    closers: list[Callable[[], Any]] = field(default_factory=list)
    recent: dict[Hashable, Any] = field(default_factory=dict)
    said: set[str] = field(default_factory=set)


_current: ContextVar[_Session] = ContextVar("replaydb import")


@contextmanager
def import_session(reword: Callable[[str], str] = str) -> Iterator[None]:
    """Warnings pass through `reword`."""
    token = _current.set(session := _Session(reword))
    try:
        yield
    finally:
        _current.reset(token)
        for close in reversed(session.closers):
            close()


def close_with(owner: object, close: Callable[[], Any]) -> None:
    """Calls `close` when `owner` is dropped, or else when the import ends."""
    _current.get(_Session()).closers.append(weakref.finalize(owner, close))


def remembered(key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave for `key`, if that is among the last few. So every detector shares one opening."""
    recent = _current.get(_Session()).recent
    value: T = recent.pop(key) if key in recent else make()
    recent[key] = value
    while len(recent) > _KEPT:
        del recent[next(iter(recent))]
    return value


def as_news(message: str) -> str | None:
    """Files are read more than once, and each warning is given once."""
    session = _current.get(_Session())
    if message in session.said:
        return None
    session.said.add(message)
    return session.reword(message)
