"""Picture files to arrays and back, exactly."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._extras import require
from replaydb._images.coder import pixels_of
from replaydb._images.scaling import av
from replaydb.formats._media.packets import packet_of

_PNG = b"\x89PNG\r\n\x1a\n"
# By channels and bytes a value: the pixel format as PyAV's arrays have it, and as PNG has it.
_FORMATS = {
    (1, 1): ("gray", "gray"),
    (3, 1): ("rgb24", "rgb24"),
    (4, 1): ("rgba", "rgba"),
    (1, 2): ("gray16le", "gray16be"),
    (3, 2): ("rgb48le", "rgb48be"),
}
_FROM_PNG = {own: plain for plain, own in _FORMATS.values()} | {"monob": "gray", "ya8": "rgba"}


def is_jpeg(file: bytes) -> bool:
    return file.startswith(b"\xff\xd8")


def decoded(file: bytes) -> NDArray[Any]:
    """`[height, width, channels]`. Raises `ValueError` if it cannot."""
    try:
        if is_jpeg(file):
            pixels = pixels_of([file])[0]
        elif file.startswith(_PNG):
            decoder = av().CodecContext.create("png", "r")
            decoder.thread_count, decoder.options = 1, {"err_detect": "crccheck+explode"}
            [picture] = decoder.decode(packet_of(file))
            pixels = picture.to_ndarray(format=_FROM_PNG.get(picture.format.name, "rgb24"))
        else:  # Depth comes as TIFF, whose floats FFmpeg cannot read.
            opened = require("PIL.Image", "datasets").open(io.BytesIO(file), formats=("TIFF", "BMP", "WEBP"))
            pixels = np.asarray(opened.convert("RGB") if opened.mode == "P" else opened)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Each library has errors of its own.
        raise ValueError(str(error)) from None
    return np.asarray(pixels.reshape(*pixels.shape[:2], -1), pixels.dtype.newbyteorder("="))


def encoded(pixels: NDArray[Any]) -> bytes:
    """PNG for uint8 or uint16, and TIFF for one channel of float32."""
    if pixels.dtype.kind == "f":
        require("PIL.Image", "datasets").fromarray(pixels[..., 0]).save(file := io.BytesIO(), "TIFF")
        return file.getvalue()
    plain, own = _FORMATS[pixels.shape[2], pixels.itemsize]
    encoder = av().CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.thread_count = *pixels.shape[:2], own, 1
    encoder.options = {"compression_level": "3", "pred": "sub"}
    values = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return bytes(encoder.encode(av().VideoFrame.from_ndarray(values, format=plain))[0])
