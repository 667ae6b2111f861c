"""Saving and loading 1M transitions, of which 1% are new at each save.

Peers save to a fresh file, which is quicker than overwriting, and none calls fsync, so their time is a copy
into the page cache. replaydb's checkpoint is durable, and its floor writes and fsyncs the same bytes. While
`checkpoint_async` writes, a loop adds and samples with no rest; "idle" is that loop with no checkpoint. Loads
read from a warm page cache, and their floor is a copy in memory. Only replaydb's and cpprb's (a zip file)
verify checksums.

"TorchRL (mapped)" keeps its rows in the files that it saves to. Its save copies nothing, but is no snapshot:
the next add changes it. So it is shown, but is not the peer to beat for saving. Its load reads nothing, so it
is timed both as it is and with each byte then read once, and the latter does count.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import replaydb as rdb
from benchmarks.contenders import SAVING, Contender, filled, with_best_threads
from benchmarks.data import EPISODE, ROW_BYTES, Rows, steps_of, transitions
from benchmarks.harness import Bench, seconds
from benchmarks.probes import plain_copy, remove, sync, write_noise
from benchmarks.results import LIBRARIES, Ratio, Result

STALL = 200e-6


def run(bench: Bench) -> Iterator[Result]:
    rows = transitions(bench.size(1_000_000, 20_000))
    buffers = {name: filled(kind, rows, bench.path()) for name, kind in bench.select(SAVING).items()}
    if "torchrl" in buffers:
        with_best_threads(buffers["torchrl"].save)()  # The choice stays in force, for its loads too.
    yield from saves(bench, buffers, rows)
    for buffer in buffers.values():
        buffer.close()
    yield from loads(bench, buffers, len(rows["obs"]))


def disk_floor(bench: Bench, size: int) -> float:
    file = bench.path()
    spent = write_noise(file, size)
    remove(file)
    return spent


def saves(bench: Bench, buffers: dict[str, Contender], rows: Rows) -> Iterator[Result]:
    count = len(rows["obs"])
    new = transitions(count // 100, seed=1)

    def save(name: str) -> float:
        if name == "replaydb":
            buffers[name].buffer.extend(new)
        elif not buffers[name].lives_at_path:
            remove(buffers[name].path)
        spent = seconds(buffers[name].save)
        sync(buffers[name].path)  # Or the next contender's fsync would wait for this one's data.
        return spent

    if ours := buffers.get("replaydb"):
        ours.save()
    trials = {name: functools.partial(save, name) for name in buffers}
    trials["floor"] = lambda: disk_floor(bench, count // 100 * ROW_BYTES)
    blocking = bench.medians(trials, patience=3)
    yield Result("Save, blocking", "s", blocking, [Ratio(LIBRARIES)])
    if ours:
        peers = {name: value for name, value in blocking.items() if name not in ("replaydb", "floor")}
        yield from while_writing(bench, ours.buffer, new, peers)
        yield whole_copy(bench, rows, peers)
        ours.save()


def train_until(buffer: rdb.Buffer, steps: Iterator[Any], finished: Callable[[], bool]) -> np.ndarray:
    """Seconds for each step's add, its sample, and the whole step with the gap before it: [step, 3]."""
    clock, times = time.perf_counter, []
    previous = clock()
    while not times or not finished():
        obs, action, reward, next_obs, done = next(steps)
        start = clock()
        buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)
        added = clock()
        buffer.sample(256)
        sampled = clock()
        times += added - start, sampled - added, sampled - previous
        previous = sampled
    return np.reshape(times, (-1, 3))


def while_writing(bench: Bench, buffer: rdb.Buffer, new: Rows, peers: dict[str, float]) -> Iterator[Result]:
    steps = itertools.cycle(steps_of(transitions(EPISODE)))
    pauses, durations, busy, idle = [], [], [], []
    for _ in range(bench.size(21, 3)):
        buffer.extend(new)
        start = time.perf_counter()
        future = buffer.checkpoint_async()
        pauses.append(time.perf_counter() - start)
        busy.append(train_until(buffer, steps, future.done))
        future.result()
        durations.append(time.perf_counter() - start)
        stop = time.perf_counter() + durations[-1]
        idle.append(train_until(buffer, steps, lambda stop=stop: time.perf_counter() > stop))

    def stalls(times: np.ndarray) -> float:
        return float(times[times[:, 2] > STALL, 2].sum())

    targets = [Ratio(LIBRARIES, 50)]
    yield Result("checkpoint_async: the call", "s", {"replaydb": statistics.median(pauses), **peers}, targets)
    held_up = {
        "replaydb": statistics.median(pause + stalls(t) for pause, t in zip(pauses, busy, strict=True)),
        "idle": statistics.median(map(stalls, idle)),
    }
    note = f"a stall is a step (an add and a sample) of over {STALL * 1e6:.0f} µs, counted whole."
    yield Result("checkpoint_async: the call and all stalls", "s", {**held_up, **peers}, targets, note=note)
    yield Result("checkpoint_async: until durable", "s", {"replaydb": statistics.median(durations)})
    for column, call in enumerate(("add", "sample(256)")):
        loops = {"replaydb": np.concatenate(busy), "idle": np.concatenate(idle)}
        values = {name: float(np.percentile(times[:, column], 99)) for name, times in loops.items()}
        yield Result(f"99th-percentile {call} while it writes", "s", values)


def whole_copy(bench: Bench, rows: Rows, peers: dict[str, float]) -> Result:
    count = len(rows["obs"])
    with rdb.Buffer(count) as buffer:
        buffer.extend(rows)

        def save() -> float:
            path = bench.path()
            spent = seconds(lambda: buffer.save(path))
            remove(path)
            return spent

        values = bench.medians({"replaydb": save, "floor": lambda: disk_floor(bench, count * ROW_BYTES)}, 3)
    return Result("First save of all rows, from memory", "s", {**values, **peers}, [Ratio(["floor"])])


def loads(bench: Bench, buffers: dict[str, Contender], count: int) -> Iterator[Result]:
    def timed(name: str, load: Callable[[], object]) -> Callable[[], float]:
        def trial() -> float:
            spent = seconds(load)
            buffers[name].close()
            return spent

        return trial

    def load_and_read() -> None:
        buffers["mapped"].load()
        for array in buffers["mapped"].contents().values():
            array.view(np.uint8).max()

    whole = {name: timed(name, buffer.load) for name, buffer in buffers.items()}
    lazy = {"replaydb": timed("replaydb", lambda: buffers["replaydb"].load(verify=False))}
    if "mapped" in buffers:
        lazy["mapped"], whole["mapped"] = whole["mapped"], timed("mapped", load_and_read)
    whole["floor"] = functools.partial(seconds, plain_copy(count * ROW_BYTES))
    targets = [Ratio([*LIBRARIES, "mapped"], 2), Ratio(["numpy"])]
    yield Result("Load, reading every byte", "s", bench.medians(whole, rounds=7, patience=3), targets)
    yield Result("Load, reading no rows (verify=False)", "s", bench.medians(lazy), [Ratio(["mapped"])])
