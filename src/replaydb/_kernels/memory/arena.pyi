from collections.abc import Callable
from pathlib import Path

class Region:
    @property
    def size(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Arena:
    alarm: int
    def __init__(
        self, max_block: int, log_limit: int = 0, side_limit: int = 0, scratch: Path | str | None = None
    ) -> None: ...
    @property
    def log_bytes(self) -> int: ...
    @property
    def side_bytes(self) -> int: ...

class Mapping(Region):
    def __init__(self, fd: int, size: int) -> None: ...
    def load(self, offset: int, size: int, read_ahead: bool) -> None: ...

class Piece(Region):
    def __init__(
        self,
        mapping: Mapping,
        offset: int,
        size: int,
        block_bytes: int = 1,
        check_block: Callable[[int, int], None] | None = None,
        number: int = 0,
    ) -> None: ...
