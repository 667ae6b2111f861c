"""Decompresses a batch's Zstandard frames together."""

from array import array

import zstandard

from replaydb._platform.processes import usable_threads
from replaydb.errors import CorruptionError

_BATCH_CALL = "multi_decompress_to_buffer"
_INFLATE_BYTES_PER_THREAD = 256 << 10
_MAX_ZSTD_RATIO = 1 << 15  # The format's limit: 4 bytes for a run of 128 KiB.


def inflate_all(frames: list[memoryview], sizes: list[int], largest: int, key: bytes | None) -> list[object]:
    """Decompresses Zstandard frames. A size of -1 is read from its frame."""
    try:
        for i, frame in enumerate(frames):
            if sizes[i] < 0:
                sizes[i] = zstandard.frame_content_size(frame)
            if not 0 < sizes[i] <= min(largest, _MAX_ZSTD_RATIO * len(frame)):
                raise zstandard.ZstdError(f"{len(frame)} bytes cannot hold {sizes[i]}")
        raw = zstandard.DICT_TYPE_RAWCONTENT
        dictionary = zstandard.ZstdCompressionDict(key, dict_type=raw) if key else None
        decompressor = zstandard.ZstdDecompressor(dict_data=dictionary)
        # A zstandard that is linked to the system's libzstd, as conda-forge's is, has no batch call.
        if _BATCH_CALL in zstandard.backend_features and hasattr(decompressor, _BATCH_CALL):
            return _together(decompressor, frames, sizes)
        return [_alone(decompressor, frame, size) for frame, size in zip(frames, sizes, strict=True)]
    except (zstandard.ZstdError, ValueError) as error:
        raise CorruptionError(
            f"the store is damaged: a compressed value cannot be decoded ({error}). "
            "`replaydb repair` copies what is intact"
        ) from error


def _together(
    decompressor: zstandard.ZstdDecompressor, frames: list[memoryview], sizes: list[int]
) -> list[object]:
    """In one release of the GIL, and on several threads if that pays."""
    threads = min(sum(sizes) // _INFLATE_BYTES_PER_THREAD, usable_threads())
    inflated = decompressor.multi_decompress_to_buffer(
        frames,  # type: ignore[arg-type]
        decompressed_sizes=array("Q", sizes).tobytes(),
        threads=threads if threads > 1 else 0,
    )
    return [inflated[i] for i in range(len(frames))]


def _alone(decompressor: zstandard.ZstdDecompressor, frame: memoryview, size: int) -> bytes:
    if (claimed := zstandard.frame_content_size(frame)) != size:  # `decompress` allocates what is claimed.
        raise zstandard.ZstdError(f"a frame of {size} bytes claims to have {claimed}")
    return decompressor.decompress(frame)
