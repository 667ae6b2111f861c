"""Spreads the decoding of a large batch over several cores."""

import os
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise

import zstandard

from replaydb.errors import CorruptionError

_MAX_THREADS = 8
_COPY_BYTES_PER_THREAD = 2 << 20  # Less is done before a sleeping thread has woken.
_INFLATE_BYTES_PER_THREAD = 256 << 10
_MAX_ZSTD_RATIO = 1 << 15  # The format's limit: 4 bytes for a run of 128 KiB.


@cache
def _cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MAX_THREADS)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS - 1, "replaydb-decode")


os.register_at_fork(after_in_child=_pool.cache_clear)


def in_parallel(work: Callable[[int, int], None], rows: int, size: int) -> None:
    """Calls `work(start, stop)` over all the rows, which together produce `size` bytes."""
    threads = min(size // _COPY_BYTES_PER_THREAD, rows, _cores())
    if threads < 2:
        return work(0, rows)
    cuts = [rows * i // threads for i in range(threads + 1)]
    others: list[Future[None]] = []
    try:
        for start, stop in pairwise(cuts[1:]):
            try:
                others.append(_pool().submit(work, start, stop))
            except RuntimeError:  # The interpreter is exiting.
                work(start, stop)
        work(0, cuts[1])
    finally:
        _wait_regardless(others)
    for other in others:
        other.result()


def _wait_regardless(futures: list[Future[None]]) -> None:
    """The threads use memory that the caller is about to free, so even Ctrl-C has to wait for them."""
    try:
        wait(futures)
    except BaseException:
        _wait_regardless(futures)
        raise


def inflate_all(frames: list[memoryview], sizes: list[int], largest: int) -> list[object]:
    """Decompresses Zstandard frames in one release of the GIL. A size of -1 is read from its frame."""
    try:
        for i, frame in enumerate(frames):
            if sizes[i] < 0:
                sizes[i] = zstandard.frame_content_size(frame)
            if not 0 < sizes[i] <= min(largest, _MAX_ZSTD_RATIO * len(frame)):
                raise zstandard.ZstdError(f"{len(frame)} bytes cannot hold {sizes[i]}")
        threads = min(sum(sizes) // _INFLATE_BYTES_PER_THREAD, _cores())
        inflated = zstandard.ZstdDecompressor().multi_decompress_to_buffer(
            frames,  # type: ignore[arg-type]
            decompressed_sizes=array("Q", sizes).tobytes(),
            threads=threads if threads > 1 else 0,
        )
    except (zstandard.ZstdError, ValueError) as error:
        raise CorruptionError(
            f"the store is damaged: a compressed value cannot be decoded ({error}). "
            "`replaydb repair` copies what is intact"
        ) from error
    return [inflated[i] for i in range(len(frames))]
