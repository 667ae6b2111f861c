"""Stand-ins for pickled objects that are only data, such as named tuples, dataclasses and dates.

A class is looked up among the modules that are already imported. Its instances are filled in directly, so a
class that has its own way of being rebuilt or destroyed is not admitted.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import inspect
import pathlib
import re
import sys
import types
from collections import Counter, defaultdict
from functools import partial
from typing import Any

import numpy as np

from replaydb.formats._pickles.machine import StandIn
from replaydb.formats._pickles.values import Builder, Dtype, RecordDtype, Refusal

_TIMES = (datetime.timedelta, datetime.timezone)
# Immutable classes, and the types that their arguments may have.
_VALUES: dict[type, tuple[type, ...]] = {
    **dict.fromkeys([datetime.date, datetime.time, datetime.datetime], (bytes, datetime.timezone)),
    **dict.fromkeys(_TIMES, (int, str, datetime.timedelta)),
    **dict.fromkeys([pathlib.PosixPath, pathlib.PurePosixPath, decimal.Decimal], (str,)),
    **dict.fromkeys([fractions.Fraction, range, slice], (int, type(None))),
}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)}
_HOOKS = (
    *("__del__", "__reduce__", "__reduce_ex__", "__setstate__", "__deepcopy__", "__getattr__"),
    *("__setitem__", "extend"),
    "__call__",  # Such an instance, as another's attribute, could take the place of any of these.
)
_HEAP_TYPE = 1 << 9


class _DefaultDict(defaultdict[Any, Any]):
    """Freeing deeply nested defaultdicts overflows the C stack. Python guards a subclass against that."""

    def __reduce__(self) -> Any:
        return defaultdict, (self.default_factory,), None, None, iter(self.items())


def find_numpy(builder: Builder, module: str, name: str) -> StandIn | None:
    """Adds structured and masked arrays and matrices to the NumPy data that any pickle may hold."""
    match module, name:
        case "numpy", "dtype":
            return StandIn(_dtype)
        case "numpy._core.multiarray", "_reconstruct":
            return StandIn(partial(_blank_array, builder), meaning=name)
        case "numpy.ma.core", "_mareconstruct":
            return StandIn(partial(_blank_masked_array, builder))
        case (("numpy" | "numpy.rec"), ("recarray" | "record" | "matrix")):
            return StandIn(meaning=getattr(np, name))
        case (("numpy.ma" | "numpy.ma.core"), "MaskedArray"):
            return StandIn(meaning=np.ma.MaskedArray)
    return None


def _dtype(code: Any, align: Any = False, copy: Any = True) -> Dtype:
    if type(code) is StandIn and code.meaning is np.record:
        return RecordDtype(np.record)
    return RecordDtype(np.void) if type(code) is str and code.startswith("V") else Dtype(code)


def _blank_array(builder: Builder, kind: StandIn, shape: Any, code: Any) -> Any:
    if kind.meaning is np.ndarray:
        return builder.blank_array(kind, shape, code)
    if kind.meaning not in (np.recarray, np.matrix):
        raise Refusal("holds an array of a class of its own")
    return builder.to_be_filled(np.empty(0, np.int8).view(kind.meaning))


def _blank_masked_array(builder: Builder, kind: StandIn, base: StandIn, shape: Any, code: Any) -> Any:
    if (kind.meaning, base.meaning) != (np.ma.MaskedArray, np.ndarray):
        raise Refusal("holds an array of a class of its own")
    return builder.to_be_filled(np.ma.MaskedArray(np.empty(0, np.int8), np.empty(0, bool)))


def find(builder: Builder, module: str, name: str) -> StandIn | None:
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = inspect.getattr_static(kind, part, None)
    if not isinstance(kind, type):
        return None
    if kind is fractions.Fraction:
        return StandIn(partial(_fraction, builder))
    if kind in _VALUES:
        return StandIn(partial(_value, builder, kind))
    if kind in _FACTORIES.values():
        return StandIn(meaning=name)
    if kind is defaultdict:
        return StandIn(_default_dict)
    if kind is Counter:
        return StandIn(lambda counts: Counter(builder.spend(counts, dict)))
    if kind is types.SimpleNamespace:
        return StandIn(lambda: _made(builder, kind(), []))
    if issubclass(kind, enum.Enum):
        return StandIn(lambda value: _made(builder, _member(kind, value), None))
    return StandIn(new=partial(_instance, builder, kind)) if _is_only_data(kind) else None


def set_state(builder: Builder, target: Any, state: Any) -> None:
    _, _, parts = builder.made.get(id(target), (None, 0, None))
    if not isinstance(parts, list):
        raise Refusal(f"sets attributes of a {type(target).__name__}")
    if type(state) is list and dataclasses.is_dataclass(target):  # A frozen one with slots.
        state = None, dict(zip([field.name for field in dataclasses.fields(target)], state, strict=True))
    attributes, slots = state if type(state) is tuple else (state, None)
    for name, value in builder.spend(attributes or {}, dict).items():
        vars(target)[name] = value
        parts += name, value
    for name, value in builder.spend(slots or {}, dict).items():
        slot = inspect.getattr_static(type(target), name)
        if not inspect.ismemberdescriptor(slot):
            raise ValueError("it sets a slot that is not one")
        slot.__set__(target, value)
        parts.append(value)


def _is_only_data(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    bases = [base for base in kind.__mro__ if base not in (object, tuple, list, dict)]
    hooks = [vars(base)[name] for base in bases for name in _HOOKS if name in vars(base)]
    return (
        (is_named_tuple or kind.__new__ in (object.__new__, list.__new__, dict.__new__))
        and not any(map(_has_native_state, bases))
        and all(getattr(hook, "__module__", None) == "dataclasses" for hook in hooks)
    )


def _has_native_state(kind: type) -> bool:
    """A blank instance of such a class may crash the process when it is used."""
    like_a_python_class = kind.__dictoffset__ or "__slots__" in vars(kind)
    is_bare = kind.__basicsize__ == object.__basicsize__
    return not (kind.__flags__ & _HEAP_TYPE and (like_a_python_class or is_bare))


def _instance(builder: Builder, kind: Any, *items: Any) -> Any:
    if issubclass(kind, tuple):
        return _made(builder, tuple.__new__(kind, items), list(builder.spend(items, tuple)))
    return _made(builder, kind.__new__(kind), [])


def _member(kind: type[enum.Enum], value: Any) -> enum.Enum:
    """Calling the class would run its `_missing_`, or spell all of an unknown value out in an error."""
    if issubclass(kind, enum.Flag) and type(value) is int:
        return kind(value)
    for member in kind:
        if member.value == value:
            return member
    raise Refusal(f"holds a value that is no member of {kind.__name__}")


def _default_dict(factory: Any = None) -> Any:
    if factory is None:
        return _DefaultDict()
    if type(factory) is not StandIn or factory.meaning not in _FACTORIES:
        raise Refusal("holds a defaultdict whose factory is not a built-in type")
    return _DefaultDict(_FACTORIES[factory.meaning])


def _value(builder: Builder, kind: type, *arguments: Any) -> Any:
    for argument in builder.spend(arguments, tuple):
        if type(argument) not in _VALUES[kind]:
            raise Refusal(f"makes a {kind.__name__} from a {type(argument).__name__}")
        if type(argument) is str:
            builder.spend(argument, str)
    return _made(builder, kind(*arguments), None)


def _fraction(builder: Builder, *arguments: Any) -> Any:
    """Python 3.10 pickles one as text. Other text, such as "1e999999999", could take for ever to read."""
    match arguments:
        case [str(text)] if re.fullmatch(r"-?[0-9]{1,4000}(/[0-9]{1,4000})?", text):
            arguments = tuple(map(int, builder.spend(text, str).split("/")))
    return _value(builder, fractions.Fraction, *arguments)


def _made(builder: Builder, value: Any, parts: Any) -> Any:
    builder.made[id(value)] = value, 0, parts
    return value
