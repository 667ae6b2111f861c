"""What Python 3.11 has built in, and 3.10 lacks."""

import sys
from types import MemberDescriptorType
from typing import Any


def add_note(error: BaseException, note: str) -> None:
    """Python 3.10 would not print a note, so there it joins the message."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f"\n{note}"
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{note}",)
    else:
        error.args += (note,)


def state_of(instance: Any) -> Any:
    """`instance.__getstate__()`, which on Python 3.10 only a class that defines it has."""
    if hasattr(instance, "__getstate__"):
        return instance.__getstate__()
    slots = {
        name: getattr(instance, name)
        for kind in type(instance).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(instance, name)
    }
    attributes = dict(getattr(instance, "__dict__", {})) or None
    return (attributes, slots) if slots else attributes
