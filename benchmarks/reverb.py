"""Beside Reverb, with 100,000 transitions in each, since Reverb would take minutes to fill with a million.

Reverb runs in an environment of its own, in a network namespace with only loopback, and takes turns with
replaydb. Its server is in its client's process, where samples bypass gRPC. A row is an item, with a tensor
for each field; "packed" has one tensor for the whole row, which the caller would have to pack and split.

Rows go through `Client.writer`, which is two to three times as quick as `TrajectoryWriter` and
`StructuredWriter`, with no limit on the items in flight and one flush a turn. Chunks hold one row, since
longer ones were no quicker to write, and slower to sample. No writer makes many items from one batch, so a
vector step is 1,024 items, or else one item whose rows cannot be sampled apart. Batches come from
`TimestepDataset`, and stay TensorFlow tensors. The figure is the best of one worker, a worker for each core,
and a dataset for each core. Those draw ahead, so Reverb's batches miss the latest priorities. Its checkpoint
compresses every row each time, and is not synced.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator

import numpy as np

import replaydb as rdb
from benchmarks import environments, isolation, sides
from benchmarks.contenders import Replaydb, filled
from benchmarks.data import EPISODE, priorities, transitions
from benchmarks.harness import Bench, Unavailable, seconds
from benchmarks.probes import sync
from benchmarks.results import Ratio, Result
from benchmarks.vector_steps import ENVS

PACKED = {"reverb": False, "reverb_packed": True}
TARGETS = [Ratio([name]) for name in PACKED]


def run(bench: Bench) -> Iterator[Result]:
    if not (bench.wants("replaydb") and bench.wants("reverb")):
        return
    if reason := isolation.unavailable("Reverb"):
        raise Unavailable(reason)
    bench, count, folder = bench.for_all(), bench.size(100_000, 2000), bench.path()
    command = [str(environments.for_reverb()), "-m", "benchmarks.reverb_side", str(count), str(folder)]
    rows = transitions(count)
    with (
        sides.started(isolation.isolated(command), bench.path(), {"PYTHONPATH": ""}) as ask,
        contextlib.closing(filled(Replaydb, rows, bench.path())) as ours,
        contextlib.closing(filled(Replaydb, rows, bench.path(), sampler=rdb.Prioritized())) as prioritized,
    ):
        yield read(bench, ask, "sample(256)", "uniform", ours.sampler(256))
        buffer, new = prioritized.buffer, priorities(256)
        update = lambda: buffer.update_priorities(buffer.sample(256).ids, new)  # noqa: E731
        yield read(bench, ask, "Prioritized sample and update of 256", "prioritized", update)

        def their_save(packed: bool) -> float:
            spent = ask(call="save", packed=packed)
            sync(folder)  # Or replaydb's fsync would wait for this data.
            return spent

        yield from saves(bench, ours.buffer, their_save)
        yield from writes(bench, ask, ours)


def read(bench: Bench, ask: sides.Ask, title: str, kind: str, ours: Callable[[], object]) -> Result:
    cores = len(os.sched_getaffinity(0))
    theirs = {
        f"{name} {workers} {datasets}": sides.timer(
            ask, call="read", kind=kind, packed=packed, workers=workers, datasets=datasets
        )
        for name, packed in PACKED.items()
        for workers, datasets in ((1, 1), (cores, 1), (1, cores))
    }
    times = bench.per_call({"replaydb": ours, **theirs}, rounds=5, turn=0.2)
    best = {
        name: min(times[key] for key in times if key.split()[0] == name) for name in ("replaydb", *PACKED)
    }
    return Result(title, "s", best, TARGETS)


def writes(bench: Bench, ask: sides.Ask, ours: Replaydb) -> Iterator[Result]:
    def measure(title: str, what: str, call: Callable[[], object], divisor: int = 1) -> Result:
        theirs = {
            name: sides.timer(ask, call="write", what=what, packed=packed) for name, packed in PACKED.items()
        }
        values = bench.per_call({"replaydb": call, **theirs}, rounds=5, turn=0.25)
        return Result(title, "s", {name: value / divisor for name, value in values.items()}, TARGETS)

    yield measure("add", "episode", ours.adder(transitions(EPISODE, seed=1)), EPISODE)
    block = transitions(4 * ENVS, ENVS)
    steps = itertools.cycle(
        [{name: a[t : t + ENVS] for name, a in block.items()} for t in range(0, 4 * ENVS, ENVS)]
    )
    extend = functools.partial(ours.buffer.extend, stream=np.arange(ENVS))
    yield measure("One step of 1,024 environments", "step", lambda: extend(next(steps)))
    yield measure("The same, as one item in Reverb", "whole step", lambda: extend(next(steps)))


def saves(bench: Bench, buffer: rdb.Buffer, their_save: Callable[[bool], float]) -> Iterator[Result]:
    new = transitions(len(buffer) // 100, seed=1)

    def checkpoint() -> float:
        buffer.extend(new)
        return seconds(buffer.checkpoint)

    buffer.checkpoint()
    trials = {name: functools.partial(their_save, packed) for name, packed in PACKED.items()}
    with rdb.Buffer(len(buffer)) as in_memory:
        in_memory.extend(transitions(len(buffer)))
        trials["whole"] = lambda: seconds(functools.partial(in_memory.save, bench.path()))
        values = bench.medians({"replaydb": checkpoint, **trials}, rounds=3)
    whole = values.pop("whole")
    yield Result("First save of all rows, from memory", "s", {**values, "replaydb": whole}, TARGETS)
    yield Result("Save with 1% new rows", "s", values, TARGETS)
