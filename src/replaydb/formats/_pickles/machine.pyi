from collections.abc import Callable
from typing import IO, Any

class StandIn:
    call: Callable[..., Any] | None
    new: Callable[..., Any] | None
    meaning: Any
    def __init__(
        self,
        call: Callable[..., Any] | None = ...,
        *,
        new: Callable[..., Any] | None = ...,
        meaning: Any = ...,
    ) -> None: ...

class Machine:
    def __init__(
        self, file: IO[bytes], size: int, builder: Any, lists: tuple[type, ...], large: int = ...
    ) -> None: ...
    def load(self) -> Any: ...
