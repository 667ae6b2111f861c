"""This process: its forks and its cores."""

import os
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, TypeVar

_MAX_THREADS = 8


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)

_private: "weakref.WeakSet[Any]" = weakref.WeakSet()


@cache
def usable_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MAX_THREADS)


def after_fork(action: Callable[[], object]) -> None:
    """Runs it in each forked child."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=action)


def private(resource: _C) -> _C:
    """Has forked children close their copy, so that an orphan keeps no lock, line or memory alive."""
    _private.add(resource)
    return resource


def _close_inherited() -> None:
    for resource in list(_private):
        resource.close()


after_fork(_close_inherited)
