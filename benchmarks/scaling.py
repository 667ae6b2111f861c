"""What a larger buffer costs, per call and per row.

Each row of the table sets a large buffer beside a small one, timed in turns. Both are full, checkpointed and
warm: they have been sampled enough to have touched their pages. Memory is the rise in anonymous memory of a
fresh process; with a path that leaves out rows in the page cache, so it is given without a path too.

The rows for more partitions, streams and checkpoints come from `growth.py`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import replaydb as rdb
from benchmarks import growth
from benchmarks.contenders import Contender, Replaydb
from benchmarks.data import EPISODE, fill, steps_of, transitions
from benchmarks.harness import Bench, in_new_process
from benchmarks.probes import remove, settled_anonymous_bytes
from benchmarks.results import AtMost, Result

SMALL = "small buffer"


def run(bench: Bench) -> Iterator[Result]:
    if not bench.wants("replaydb"):
        return
    bench = bench.for_all()
    yield from ten_times_the_rows(bench, bench.size(1_000_000, 10_000))
    yield from memory_per_row(bench, bench.size(1_000_000, 10_000))
    yield from windows(bench, bench.size(250_000, 2_000))
    yield from growth.run(bench)


def warm_buffer(bench: Bench, rows: int, capacity: int | None = None, **options: Any) -> Contender:
    ours = Replaydb(capacity or rows, bench.path()).create(**options)
    fill(ours.buffer, rows)
    ours.save()
    for _ in range(rows // 10_000):
        ours.buffer.sample(1024)
    return ours


def discard(*buffers: Contender) -> None:
    for ours in buffers:
        ours.close()
        remove(ours.path)


def compare(title: str, values: dict[str, float], factor: float, unit: str = "s") -> Result:
    growth = values["replaydb"] / values[SMALL]
    return Result(f"{title} ({growth:.2f}x)", unit, values, [AtMost(factor * values[SMALL])])


def ten_times_the_rows(bench: Bench, rows: int) -> Iterator[Result]:
    sizes, sizes_text = {SMALL: rows, "replaydb": 10 * rows}, f"{10 * rows:,} rows against {rows:,}"
    pair = {name: warm_buffer(bench, size) for name, size in sizes.items()}
    for title, count, view in (
        ("sample(256)", 256, None),
        ("3-step sample of 256", 256, rdb.NStep(3, 0.99)),
        ("16 windows of 64", 16, rdb.Window(64)),
    ):
        calls = {name: functools.partial(ours.buffer.sample, count, view=view) for name, ours in pair.items()}
        yield compare(f"{title}, {sizes_text}", bench.per_call(calls), 2)
    episode = transitions(EPISODE)
    values = bench.per_call({name: ours.adder(episode) for name, ours in pair.items()}, rounds=5, turn=0.25)
    yield compare(f"add, {sizes_text}", {name: value / EPISODE for name, value in values.items()}, 2)
    discard(*pair.values())

    pair = {name: warm_buffer(bench, size, sampler=rdb.Prioritized()) for name, size in sizes.items()}
    priorities = np.random.default_rng(0).exponential(size=256)

    def sample_and_update(buffer: rdb.Buffer) -> None:
        buffer.update_priorities(buffer.sample(256).ids, priorities)

    calls = {name: functools.partial(sample_and_update, ours.buffer) for name, ours in pair.items()}
    yield compare(f"Prioritized sample and update, {sizes_text}", bench.per_call(calls), 2)
    discard(*pair.values())


def bytes_per_row(rows: int, path: Path | None) -> float:
    before = settled_anonymous_bytes()
    with rdb.Buffer(rows, path, save_on_close=False) as buffer:
        fill(buffer, rows)
        buffer.sample(256)
        used = settled_anonymous_bytes() - before
    if path:
        remove(path)
    return used / rows


def memory_per_row(bench: Bench, rows: int) -> Iterator[Result]:
    for title, path in (("with a path", bench.path()), ("without a path", None)):
        sizes = {SMALL: rows, "replaydb": 10 * rows}
        values = {name: in_new_process(bytes_per_row, size, path) for name, size in sizes.items()}
        yield compare(f"Memory per row {title}, {10 * rows:,} rows against {rows:,}", values, 1, "B")


def add_then_sample(buffer: rdb.Buffer) -> Callable[[], None]:
    steps, view = itertools.cycle(steps_of(transitions(EPISODE))), rdb.Window(4)

    def call() -> None:
        obs, action, reward, next_obs, done = next(steps)
        buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)
        buffer.sample(256, view=view)

    return call


def windows(bench: Bench, rows: int) -> Iterator[Result]:
    """The small buffer, 41 MB, is itself larger than the cache of most CPUs."""
    small = warm_buffer(bench, rows)
    for title, size, capacity, factor in (
        (f"{100 * rows:,} rows against {rows:,}", 100 * rows, None, 3),
        ("the same rows in a capacity of a billion", rows, 10**9, 1.2),  # The fifth is room for noise.
    ):
        large = warm_buffer(bench, size, capacity)
        calls = {SMALL: add_then_sample(small.buffer), "replaydb": add_then_sample(large.buffer)}
        yield compare(f"An add and 256 windows of 4, {title}", bench.per_call(calls), factor)
        discard(large)
    discard(small)
