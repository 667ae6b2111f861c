"""Objects that users put in rows: those that are only data, and some that are not."""

import datetime
import enum
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np


class Point(NamedTuple):
    x: Any
    y: Any


@dataclass
class Info:
    cost: Any


@dataclass(frozen=True, slots=True)
class Frozen:
    cost: Any


@dataclass(slots=True)
class Slotted:
    cost: Any


class Stage(enum.Enum):
    REACH = "reach"


class Contact(enum.Flag):
    LEFT, RIGHT = 1, 2


class Entries(dict):
    def __repr__(self):
        return f"Entries({dict(self)})"


class Rebuilt:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return Rebuilt, (self.value,)


class Destroyed:
    def __del__(self):
        pass


class Called:
    def __call__(self, *arguments):
        raise SystemExit("it ran")


class Lenient(enum.Enum):
    KNOWN = 1

    @classmethod
    def _missing_(cls, value):
        raise SystemExit("it ran")


RECORDS = np.array([([1, 2], 3)], [("position", "f4", (2,)), ("id", "u1")])
OBJECTS = [
    *(Point(np.ones(2), Point(1, {2})), Info([np.float32(1)]), Frozen(1), Slotted(2), {Stage.REACH: 1}),
    *(Entries(a=1), SimpleNamespace(a=[1]), Counter("aab"), defaultdict(list, a=[1]), deque([1], 3)),
    *(
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        datetime.timedelta(1),
        Decimal("0.1"),
        Path("a/b"),
    ),
    *(range(3), slice(2), frozenset({1}), bytearray(b"a"), np.array([{}, 1], object), np.longdouble(1)),
    *(RECORDS, RECORDS[0], RECORDS.view(np.recarray), np.ma.array([1.0, 2], mask=[0, 1]), np.bytes_(b"a")),
    *(Contact.LEFT | Contact.RIGHT, Contact(0)),
]
