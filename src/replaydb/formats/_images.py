"""Recognises images among an import's values, and decodes those that come as files or frames."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._images.coder import pixels_of
from replaydb._images.frame import Frame
from replaydb.errors import CorruptionError
from replaydb.formats._media import stills
from replaydb.formats._source import FormatError

_SIGNATURES = {b"\xff\xd8\xff": "jpeg", b"\x89PNG\r\n\x1a\n": "png"}


def is_image(shape: tuple[int | None, ...], dtype: np.dtype[Any]) -> bool:
    """Frames of bytes, perhaps stacked; or larger ones of other numbers, such as depth."""
    least = 16 if dtype == np.uint8 else 32
    sides = [axis for axis, length in enumerate(shape) if length is not None and length >= least]
    if None in shape or dtype.kind not in "uif" or len(sides) < 2:
        return False
    return sides[-1] - sides[-2] == 1


def encoding_of(values: Any) -> str | None:
    """`"jpeg"`, `"png"` or `"video"`, if these rows begin with an encoded image."""
    first = values[0] if isinstance(values, list) and values else None
    if isinstance(first, Frame):
        return first.codec
    return next(
        (name for start, name in _SIGNATURES.items() if isinstance(first, bytes) and first.startswith(start)),
        None,
    )


def decoded(values: list[Any], where: str) -> NDArray[Any]:
    """Grey pictures have no axis for channels."""
    try:
        if not all(encoding_of([own]) for own in values):
            raise ValueError("it is neither a JPEG nor a PNG file")
        if all(encoding_of([own]) != "png" for own in values):
            return pixels_of(values)
        pictures = np.stack([stills.decoded(own) for own in values])
    except (ValueError, CorruptionError) as error:
        raise FormatError(f"A frame of {where} cannot be decoded, or differs in size: {error}.") from error
    return pictures[..., 0] if pictures.shape[3:] == (1,) else pictures
