from collections.abc import Callable
from typing import Any

class Column:
    name: str
    quick: bool
    def __init__(
        self, spec: object, convert: Callable[[Any, bool], Any], decode: Callable[[bytes], Any]
    ) -> None: ...

class Layout:
    plan: Any
    columns: list[Column]
    width: int
    mutable_width: int
    has_pairs: bool
    def __init__(self, plan: object, columns: list[Column]) -> None: ...
