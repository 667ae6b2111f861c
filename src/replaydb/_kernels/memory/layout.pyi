from collections.abc import Callable
from typing import Any

class Column:
    name: str
    quick: bool
    group: int
    coder: Any
    form: Any
    def read_as(self, shown: object, stored: object = None) -> Column: ...
    def __init__(
        self,
        spec: object,
        convert: Callable[[Any, bool], Any],
        decode: Callable[[bytes], Any],
        defaults: Callable[[int | None], Any] | None,
    ) -> None: ...

class Layout:
    plan: Any
    columns: list[Column]
    width: int
    mutable_width: int
    carried_bytes: int
    group_widths: list[int]
    has_pairs: bool
    boundaries: Any
    recorder: Any
    def __init__(self, plan: object, columns: list[Column]) -> None: ...
