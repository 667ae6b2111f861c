"""Which of an import's fields are images, and how each is kept."""

from typing import Any

import numpy as np

from replaydb.schema import Field


def is_image(shape: tuple[int | None, ...], dtype: np.dtype[Any]) -> bool:
    """Frames of bytes, perhaps stacked; or larger ones of other numbers, such as depth."""
    least = 16 if dtype == np.uint8 else 32
    sides = [axis for axis, length in enumerate(shape) if length is not None and length >= least]
    if None in shape or dtype.kind not in "uif" or len(sides) < 2:
        return False
    return sides[-1] - sides[-2] == 1


def check_frames(values: Any, where: str, declared: Field | None) -> None:
    """Refuses encoded frames that cannot be decoded."""
