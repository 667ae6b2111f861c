"""Memory use, and buffers larger than memory.

Each figure comes from a fresh process. Memory means anonymous memory, which the kernel cannot take back; the
page cache is left to the kernel. The limit of 512 MB is RLIMIT_DATA, which counts all private memory that a
process has reserved, the interpreter's too. Large rows are 48 KB of noise.

For a cold batch, the files are closed and dropped from the page cache, and then opened again. The bytes that
Linux then read from the disk are shown as proof. "NumPy" is np.memmap that first asks for all the batch's
pages with madvise. The floor reads as many bytes from one place.
"""

from __future__ import annotations

import functools
import gc
import mmap
import resource
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import replaydb as rdb
from benchmarks import probes
from benchmarks.data import ROW_BYTES, fill
from benchmarks.harness import Bench, in_new_process, seconds
from benchmarks.probes import MemoryWatch, remove
from benchmarks.results import AtMost, Ratio, Result

LARGE_ROW = 48_000


def run(bench: Bench) -> Iterator[Result]:
    if not bench.wants("replaydb"):
        return
    bench = bench.for_all()
    gigabyte = bench.size(10**9, 20 * 10**6)

    def result(title: str, value: float, limit: float, unit: str = "B") -> Result:
        return Result(title, unit, {"replaydb": value}, [AtMost(limit)])

    used, reserved = in_new_process(huge_capacity, bench.path())
    yield result("Buffer(10**9), prioritized, with one row: memory", used, 10e6)
    yield Result("The same: address space reserved", "B", {"replaydb": reserved})
    for large in (False, True):
        rows = f"{gigabyte / 1e9:.2g} GB of {'large' if large else 'small'} rows"
        path, copy = bench.path(), bench.path()
        yield result(
            f"{rows}: extra to checkpoint", in_new_process(to_save, gigabyte, large, path, None), 128e6
        )
        yield result(f"{rows}: extra to open", in_new_process(to_open, path), 128e6)
        remove(path)
        extra = in_new_process(to_save, gigabyte, large, None, copy)
        yield result(f"{rows}: extra to save from memory", extra, 128e6)
        remove(copy)
    off = in_new_process(under_a_limit, 2 * gigabyte, bench.path())
    title = f"{2 * gigabyte / 1e9:.2g} GB under a 512 MB limit: the worst tenth's distance from 10% of draws"
    yield result(title, off, 1, "%")

    size, store, raw = 4 * gigabyte // LARGE_ROW * LARGE_ROW, bench.path(), bench.path()
    spent, peak = in_new_process(write_and_sample, size, store)
    yield result(f"Writing and sampling {size / 1e9:.2g} GB of large rows: peak memory", peak, 512e6)
    rates = {"replaydb": size / 1e6 / spent, "floor": size / 1e6 / probes.write_noise(raw, size)}
    yield Result(
        "The same: rate of durable writing", "MB/s", rates, [Ratio(["floor"])], higher_is_better=True
    )
    yield from cold_batches(bench, store, raw)


def huge_capacity(path: Path) -> tuple[int, int]:
    with MemoryWatch() as watch:
        reserved = probes.reserved_bytes()
        buffer = rdb.Buffer(10**9, path, sampler=rdb.Prioritized())
        fill(buffer, 1)
        buffer.sample(1)
    with buffer:
        return watch.extra, probes.reserved_bytes() - reserved


def fill_with_noise(buffer: rdb.Buffer, size: int, row_bytes: int) -> None:
    """Each row's number is in `step` and in the first word of `data`."""
    rows, count = size // row_bytes, 10**7 // row_bytes
    data = np.random.default_rng(0).bit_generator.random_raw((count, row_bytes // 8))
    for start in range(0, rows, count):
        steps = np.arange(start, min(start + count, rows))
        data[: len(steps), 0] = steps
        buffer.extend(step=steps, data=data[: len(steps)].view(np.uint8))


def draw_steps(buffer: rdb.Buffer, count: int) -> np.ndarray:
    batch = buffer.sample(count)
    if not np.array_equal(batch["data"].view(np.int64)[:, 0], batch["step"]):
        raise AssertionError("A sampled row holds another row's data")
    return batch["step"]


def to_save(size: int, large: bool, path: Path | None, copy: Path | None) -> int:
    with rdb.Buffer(None, path) as buffer:
        if large:
            fill_with_noise(buffer, size, LARGE_ROW)
        else:
            fill(buffer, size // ROW_BYTES)
        with MemoryWatch() as watch:
            buffer.save(copy) if copy else buffer.checkpoint()
    return watch.extra


def to_open(path: Path) -> int:
    with MemoryWatch() as watch, rdb.open(path, readonly=True) as buffer:
        buffer.sample(32)
    return watch.extra


def under_a_limit(size: int, path: Path) -> float:
    resource.setrlimit(resource.RLIMIT_DATA, (512 * 10**6, 512 * 10**6))
    with rdb.Buffer(size // 1000, path, seed=0) as buffer:
        fill_with_noise(buffer, size, 1000)
        buffer.checkpoint()
        steps = np.concatenate([draw_steps(buffer, 1000) for _ in range(100)])
    remove(path)
    shares = 100 * np.bincount(steps * 10 // (size // 1000), minlength=10) / len(steps)
    return float(np.abs(shares - 10).max())


def write_and_sample(size: int, path: Path) -> tuple[float, int]:
    with MemoryWatch() as watch, rdb.Buffer(size // LARGE_ROW, path, seed=0) as buffer:
        spent = seconds(lambda: (fill_with_noise(buffer, size, LARGE_ROW), buffer.checkpoint()))
        for _ in range(len(buffer) // 256):
            draw_steps(buffer, 256)
    return spent, watch.peak


def cold_batches(bench: Bench, store: Path, raw: Path) -> Iterator[Result]:
    rng, rows = np.random.default_rng(0), raw.stat().st_size // LARGE_ROW
    read: dict[str, list[int]] = {}

    def cold(name: str, path: Path, call: Callable[[], object]) -> float:
        gc.collect()
        probes.evict(path)
        before = probes.bytes_read_from_disk()
        spent = seconds(call)
        read.setdefault(name, []).append(probes.bytes_read_from_disk() - before)
        return spent

    def ours() -> float:
        with rdb.open(store, readonly=True, verify=False) as buffer:
            buffer.reseed(int(rng.integers(2**32)))
            return cold("replaydb", store, lambda: buffer.sample(256))

    def mapped(name: str) -> float:
        array = np.memmap(raw, np.uint8, "r", shape=(rows, LARGE_ROW))

        def sample() -> np.ndarray:
            slots = rng.integers(rows, size=256)
            if name == "numpy":
                array.base.madvise(mmap.MADV_RANDOM)
                for start in (slots * LARGE_ROW).tolist():
                    slack = start % mmap.PAGESIZE
                    array.base.madvise(mmap.MADV_WILLNEED, start - slack, LARGE_ROW + slack)
            return array[slots]

        return cold(name, raw, sample)

    def floor() -> float:
        offset = int(rng.integers(rows - 256)) * LARGE_ROW
        return cold("floor", raw, lambda: np.fromfile(raw, np.uint8, 256 * LARGE_ROW, offset=offset))

    trials = {name: functools.partial(mapped, name) for name in ("numpy", "memmap")}
    values = bench.medians({"replaydb": ours, **trials, "floor": floor}, rounds=9)
    yield Result("Cold batch of 256 large rows", "s", values, [Ratio(["memmap"], 5), Ratio(["numpy"])])
    yield Result("The same: read from disk", "B", {name: statistics.median(b) for name, b in read.items()})
