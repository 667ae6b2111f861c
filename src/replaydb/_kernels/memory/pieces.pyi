from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.arena import Mapping
from replaydb._kernels.memory.log import Log

_Ints: TypeAlias = NDArray[np.int64]

def block_bytes(size: int) -> int: ...
def block_count(size: int) -> int: ...
def lay_out(entries: bytes, sums_offset: int) -> tuple[_Ints, int] | None: ...
def tally(table: _Ints, spans: _Ints, held: _Ints) -> tuple[int, int, int]: ...
def live_blocks(table: _Ints, spans: _Ints | None, file_size: int) -> _Ints: ...
def place_pieces(
    table: _Ints,
    mapping: Mapping,
    logs: dict[int, Log],
    check_block: Callable[[int, int], None] | None = None,
) -> None: ...
