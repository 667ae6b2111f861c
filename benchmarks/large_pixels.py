"""Sampling frames from buffers far larger than the processor's cache, on every core and on one.

replaydb holds a million Atari steps, or 200,000 RGB ones, with compress=True and a path. A recording is added
lap after lap. A frame is shared only with its own stream's latest step, so each lap takes new bytes, which
the "held" rows show. The peers keep raw frames, so their speed does not depend on the picture. They hold 500
MB, which is fewer steps and can only help them. They sample on one thread. cpprb is the quickest library in
`pixels`, which has the others, and the same NumPy rings.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import replaydb as rdb
from benchmarks import frames
from benchmarks.harness import Bench
from benchmarks.pixel_contenders import declaration, for_cpprb, for_numpy, for_replaydb, on_one_thread
from benchmarks.probes import disk_bytes, plain_copy, remove
from benchmarks.results import ONE_THREAD, Ratio, Result

NO_STEPS = np.arange(0)


def run(bench: Bench) -> Iterator[Result]:
    yield from measure(bench, frames.recorded_games(bench.size(None, 1)), bench.size(10**6, 2000), 32, 1.5)
    yield from measure(bench, frames.renderable_scenes(bench), bench.size(200_000, 400), 256, None)


def laps(recording: frames.Recording, count: int) -> np.ndarray:
    return np.arange(count) % len(recording)


def filled(recording: frames.Recording, count: int, path: Path) -> rdb.Buffer:
    """Checkpointed, so that no writing goes on while it is timed."""
    buffer = rdb.Buffer(count, path, fields=declaration(recording, True), seed=0, save_on_close=False)
    for_replaydb(recording, laps(recording, count), NO_STEPS, buffer)
    buffer.checkpoint()
    return buffer


def peers(bench: Bench, recording: frames.Recording, batch: int) -> dict[str, Callable[[], object]]:
    steps = laps(recording, bench.size(500 * 10**6, 10**7) // recording.frames[0].nbytes)
    calls = {
        name: functools.partial(make(recording, steps, NO_STEPS).sample, batch)
        for name, make in bench.select({"numpy": for_numpy, "cpprb": for_cpprb}).items()
    }
    if "numpy" in calls:
        calls["views"] = functools.partial(calls["numpy"], views=True)
    return calls | {"floor": plain_copy(2 * batch * recording.rows(0)["obs"].nbytes)}


def measure(
    bench: Bench, names: Sequence[str], count: int, batch: int, goal: float | None
) -> Iterator[Result]:
    if not names or not bench.wants("replaydb"):
        return
    others, held = peers(bench, frames.load(names[0]), batch), {}
    targets = [Ratio(["numpy"], goal), Ratio(["cpprb"], goal), Ratio(["numpy"], column=ONE_THREAD)]
    for name in names:
        with contextlib.closing(filled(frames.load(name), count, path := bench.path())) as buffer:
            sample = functools.partial(buffer.sample, batch)
            for _ in range(count // batch // 4):  # The first read of a page also maps it.
                sample()
            values = bench.for_all().per_call(
                {"replaydb": sample, ONE_THREAD: on_one_thread(sample), **others}
            )
        held[name] = disk_bytes(path)
        remove(path)
        yield Result(f"{name}: sample({batch}) of {count:,}", "s", values, targets)
    for name, size in held.items():
        yield Result(f"{name}: held", "B", {"replaydb": size})
