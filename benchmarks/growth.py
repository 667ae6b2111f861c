"""What more partitions, streams, window lengths and checkpoints cost: 1, 10 and 100 times as many.

Within a row of the table the buffers hold the same number of rows, unless it says otherwise, and are timed in
turns. A cost that grew with the count would be 100 times as high in the last column. Memory and disk are the
buffer's own counts at their highest, over the bytes of the live rows as they were given.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

import replaydb as rdb
from benchmarks.data import EPISODE, ROW_BYTES, fill, transitions
from benchmarks.harness import Bench, seconds
from benchmarks.probes import remove
from benchmarks.results import AtMost, Result

T = TypeVar("T")

FACTORS = {"1x": 1, "10x": 10, "100x": 100}


def run(bench: Bench) -> Iterator[Result]:
    rows = bench.size(1_000_000, 20_000)
    yield from partitions(bench, rows, bench.size(40, 1))
    yield from uneven_partitions(bench, rows, bench.size(5, 1))
    yield from streams(bench, rows, bench.size(100, 2))
    yield from window_lengths(bench, rows)
    yield from checkpoints(bench, bench.size(10, 1))


def scaled(base: int, make: Callable[[int], T]) -> dict[str, T]:
    return {name: make(base * factor) for name, factor in FACTORS.items()}


def counts(base: int, what: str) -> str:
    return f"{base:,} to {100 * base:,} {what}"


def timed(title: str, values: dict[str, float], factor: float | None) -> Result:
    return Result(title, "s", values, [AtMost(factor * values["1x"], "100x")] if factor else [])


def bounded(title: str, values: dict[str, float]) -> Result:
    return Result(title, "x the rows", values, [AtMost(2, max(values, key=values.__getitem__))])


def partitions(bench: Bench, rows: int, base: int) -> Iterator[Result]:
    def filled(count: int) -> rdb.Buffer:
        buffer = rdb.Buffer(rows, sampler=rdb.Prioritized(), seed=0)
        for partition in range(count):
            fill(buffer, rows // count, partition=partition)
        return buffer

    buffers, row = scaled(base, filled), {name: values[0] for name, values in transitions(1).items()}
    priorities, window = np.random.default_rng(0).exponential(size=256), rdb.Window(4)

    def train(buffer: rdb.Buffer, **options: object) -> None:
        buffer.add(row)
        buffer.update_priorities(buffer.sample(256, **options).ids, priorities)

    for title, call in {
        "add(priority=)": lambda buffer: buffer.add(row, priority=1.0),
        "sample(256)": lambda buffer: buffer.sample(256),
        'sample(256, mix="equal")': lambda buffer: buffer.sample(256, mix="equal"),
        "add, sample and update of 256": train,
        "the same with windows of 4": functools.partial(train, view=window),
    }.items():
        values = bench.per_call({name: functools.partial(call, buffer) for name, buffer in buffers.items()})
        yield timed(f"{counts(base, 'partitions')}: {title}", values, 4)


def uneven_partitions(bench: Bench, rows: int, base: int) -> Iterator[Result]:
    """Partition k gets episodes at a rate of 1 / k^2, for ten laps, with two checkpoints a lap."""

    def peaks(count: int) -> tuple[float, float]:
        rng, rates = np.random.default_rng(0), np.arange(1.0, count + 1) ** -2
        block, path, memory, disk = transitions(rows // 20), bench.path(), 0, 0
        with rdb.Buffer(rows, path, keep=1, save_on_close=False) as buffer:
            for turn in range(1, 201):
                names = rng.choice(count, rows // 20 // EPISODE, p=rates / rates.sum())
                buffer.extend(block, partition=np.repeat(names, EPISODE))
                if turn % 10 == 0:
                    buffer.checkpoint()
                    disk = max(disk, buffer.stats()["disk_bytes"])
                memory = max(memory, buffer.stats()["memory_bytes"])
        remove(path)
        return memory / rows / ROW_BYTES, disk / rows / ROW_BYTES

    values = scaled(base, peaks)
    for place, what in enumerate(("memory", "disk")):
        title = f"{counts(base, 'partitions at uneven rates')}: {what}"
        yield bounded(title, {name: pair[place] for name, pair in values.items()})


def streams(bench: Bench, rows: int, base: int) -> Iterator[Result]:
    def stepping(count: int) -> tuple[rdb.Buffer, Callable[[], object]]:
        buffer, block = rdb.Buffer(rows, seed=0), transitions(100 * base, count)
        add = functools.partial(buffer.extend, block, stream=np.arange(100 * base) % count)
        while len(buffer) < rows:
            add()
        return buffer, add

    pairs, text, view = scaled(base, stepping), counts(base, "streams"), rdb.NStep(3, 0.99)
    calls = {name: add for name, (_, add) in pairs.items()}
    yield timed(f"{text}: extend by {100 * base:,} rows", bench.per_call(calls), 4)
    calls = {name: functools.partial(buffer.sample, 256, view=view) for name, (buffer, _) in pairs.items()}
    yield timed(f"{text}: 3-step sample of 256", bench.per_call(calls), 4)
    del pairs, calls

    def constant_goals(count: int) -> float:
        buffer, rng, peak = rdb.Buffer(rows // 10), np.random.default_rng(0), 0
        goal, state = rng.random((2, count, 100), np.float32)
        for _ in range(5 * rows // 10 // count):
            obs, state = {"state": state, "goal": goal}, state + 1
            buffer.extend(obs=obs, next_obs={"state": state, "goal": goal}, stream=np.arange(count))
            peak = max(peak, buffer.stats()["memory_bytes"])
        return peak / len(buffer) / 1600

    def left_open(count: int) -> float:
        buffer, obs, peak = rdb.Buffer(rows // 50), np.random.default_rng(0).random((201, 100), np.float32), 0
        for stream in range(count):
            buffer.extend(obs=obs[:-1], next_obs=obs[1:], stream=stream)
            peak = max(peak, buffer.stats()["memory_bytes"])
        return peak / len(buffer) / 800

    yield bounded(f"{text}, each with a constant goal: memory", scaled(base, constant_goals))
    yield bounded(f"{text}, each left open: memory", scaled(base, left_open))


def window_lengths(bench: Bench, rows: int) -> Iterator[Result]:
    def in_turn(count: int) -> Callable[[], object]:
        buffer, views = rdb.Buffer(rows, seed=0), [rdb.Window(8 + k) for k in range(count)]
        fill(buffer, rows)
        turns = itertools.cycle(views)
        for view in views:
            buffer.sample(1, view=view)
        return lambda: buffer.sample(1, view=next(turns), fields="reward")

    yield timed(f"{counts(1, 'window lengths in turn')}: one window", bench.per_call(scaled(1, in_turn)), 4)


def checkpoints(bench: Bench, base: int) -> Iterator[Result]:
    """Each adds ten rows to each of 100 partitions, and nothing is evicted."""
    block, names = transitions(1000), np.arange(1000) % 100

    def save_more(buffer: rdb.Buffer) -> None:
        buffer.extend(block, partition=names)
        buffer.checkpoint()

    def saved(count: int, **options: object) -> rdb.Buffer:
        buffer = rdb.Buffer(None, bench.path(), **options)
        for _ in range(count):
            save_more(buffer)
        return buffer

    def next_one(buffers: dict[str, rdb.Buffer], call: Callable[[rdb.Buffer], None]) -> dict[str, float]:
        trials = {name: functools.partial(seconds, functools.partial(call, b)) for name, b in buffers.items()}
        return bench.medians(trials)

    def reopening(buffer: rdb.Buffer) -> Callable[[], float]:
        return lambda: seconds(lambda: rdb.open(buffer.path, readonly=True).close()) / len(buffer) * 10_000

    def mirror_more(buffer: rdb.Buffer) -> None:
        save_more(buffer)
        buffer.wait_for_mirror()

    buffers, text = scaled(base, saved), counts(base, "checkpoints")
    values = bench.medians({name: reopening(buffer) for name, buffer in buffers.items()})
    yield timed(f"{text}: reopening, per 10,000 rows", values, 1)
    yield timed(f"{text}: one more", next_one(buffers, save_more), 4)
    mirrored = scaled(max(base * 3 // 10, 1), lambda count: saved(count, keep=None, mirror=bench.path()))
    for buffer in mirrored.values():
        buffer.wait_for_mirror()
    text = counts(max(base * 3 // 10, 1), "checkpoints, all kept")
    yield timed(f"{text}: one more, and mirroring it", next_one(mirrored, mirror_more), 10)
    for buffer in (*buffers.values(), *mirrored.values()):
        buffer.close()
