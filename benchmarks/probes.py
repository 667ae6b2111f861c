"""Floors to compare with, and what Linux reports about this process's memory and files."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import seconds


def plain_copy(size: int, times: int = 1) -> Callable[[], None]:
    """A call that copies `size` contiguous bytes, `times` times over."""
    source, target = memoryview(os.urandom(size)), memoryview(bytearray(size))

    def copy() -> None:
        for _ in range(times):
            target[:] = source

    return copy


def write_noise(file: Path, size: int) -> float:
    """Seconds to write `size` bytes to a new file and fsync it."""
    block = memoryview(os.urandom(min(size, 8 << 20)))

    def write() -> None:
        with open(file, "xb") as out:
            for start in range(0, size, len(block)):
                out.write(block[: size - start])
            out.flush()
            os.fsync(out.fileno())

    return seconds(write)


def files_under(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def disk_bytes(path: Path) -> int:
    """The space that a file or folder takes, in whole blocks."""
    return sum(file.stat().st_blocks * 512 for file in files_under(path))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    for file in files_under(path):
        with open(file, "rb") as handle:
            os.fsync(handle.fileno())


def evict(path: Path) -> None:
    """Drops a file or folder from the page cache. Pages that a process has mapped and touched stay."""
    sync(path)
    for file in files_under(path):
        with open(file, "rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _counters(file: str, *names: str) -> int:
    table = dict(line.split(":", 1) for line in Path(file).read_text().splitlines())
    return sum(int(table[name].split()[0]) for name in names)


def bytes_written() -> int:
    """All that this process's threads have passed to write calls."""
    return _counters("/proc/self/io", "wchar")


def bytes_read_from_disk() -> int:
    return _counters("/proc/self/io", "read_bytes")


def reserved_bytes() -> int:
    """Private address space, whether touched or not."""
    return _counters("/proc/self/status", "VmData") * 1024


def anonymous_bytes(pid: int | str = "self") -> int:
    """Resident memory that no file on disk backs, so that the kernel cannot take it back."""
    return _counters(f"/proc/{pid}/status", "RssAnon", "RssShmem") * 1024


def settled_anonymous_bytes() -> int:
    """The same, once the allocator has returned what was freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return anonymous_bytes()


class MemoryWatch:
    """`peak` is the most anonymous memory held within the `with`, and `extra` its rise over the start.

    Another process looks every millisecond, so native code that holds the GIL is watched too.
    """

    def __enter__(self) -> MemoryWatch:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._watcher = context.Process(target=_watch, args=(os.getpid(), theirs), daemon=True)
        self._watcher.start()
        self._start = settled_anonymous_bytes()
        self._pipe.send("start")
        self._pipe.recv()
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.send("stop")
        self.peak = max(self._pipe.recv(), anonymous_bytes(), self._start)
        self.extra = self.peak - self._start
        self._watcher.join()


def _watch(pid: int, pipe: Any) -> None:
    pipe.recv()
    pipe.send("watching")
    peak = 0
    while not pipe.poll(0.001):
        peak = max(peak, anonymous_bytes(pid))
    pipe.send(peak)
