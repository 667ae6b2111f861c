"""Bytes written for each checkpoint, beside what changed.

Linux counts every byte that the process writes during a round, so early writes, manifests and compaction are
all in the figure, which is the mean over the rounds. The floor is what changed: the bytes of the new rows and
of meta, and for each updated row its 8-byte id and its new value. The limit is 1.5 times that, plus 256 KB.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import replaydb as rdb
from benchmarks.data import ROW_BYTES, fill, transitions
from benchmarks.harness import Bench
from benchmarks.probes import bytes_written, disk_bytes, remove
from benchmarks.results import AtMost, Result


def run(bench: Bench) -> Iterator[Result]:
    if not bench.wants("replaydb"):
        return
    rng = np.random.default_rng(0)
    rows = bench.size(1_000_000, 20_000)
    many, updates = rows // 100, rows // 40

    def some_ids(buffer: rdb.Buffer) -> np.ndarray:
        return buffer.sample(updates, replace=False, fields=["done"]).ids

    def new_priorities(buffer: rdb.Buffer) -> int:
        return 16 * buffer.update_priorities(some_ids(buffer), rng.exponential(size=updates))

    def new_rewards(buffer: rdb.Buffer) -> int:
        return 12 * buffer.update(some_ids(buffer), reward=rng.random(updates, np.float32))

    prioritized = {"sampler": rdb.Prioritized(), "update": new_priorities}
    mutable = {"fields": {"reward": rdb.Field(mutable=True)}, "update": new_rewards}
    for title, options in {
        f"{many:,} new rows": {"new": many},
        "250 new rows": {"new": 250},
        "250 new rows and 1 MB of meta": {"new": 250, "meta_bytes": 10**6},
        f"250 new rows and {updates:,} priorities": {"new": 250, **prioritized},
        f"250 new rows and {updates:,} mutable values": {"new": 250, **mutable},
        "1,000 partitions, 10 new rows in each": {"new": 10_000, "partitions": 1000},
        "1,000 partitions, 1 new row in each": {"new": 1000, "partitions": 1000},
        f"The same with {updates:,} priorities": {"new": 1000, "partitions": 1000, **prioritized},
    }.items():
        written, changed, _ = rounds(bench, rows, **options)
        values = {"replaydb": written.mean(), "floor": changed.mean()}
        yield Result(title, "B", values, [AtMost(1.5 * changed.mean() + 256e3)])

    rows = bench.size(10**9, 10**7) // ROW_BYTES
    written, changed, on_disk = rounds(bench, rows, new=10**6 // ROW_BYTES)
    title = f"{rows * ROW_BYTES / 1e9:.2g} GB, 1 MB new"
    for name, value in (("mean", written.mean()), ("largest round", written.max())):
        yield Result(f"{title}: {name}", "B", {"replaydb": value, "floor": changed.mean()}, [AtMost(2e6)])
    values = {"replaydb": on_disk.max(), "floor": rows * ROW_BYTES}
    yield Result(f"{title}: most disk used", "B", values, [AtMost(1.1 * rows * ROW_BYTES)])

    # A hundred small rounds replace only a tenth of those rows, too few to show whether old files go.
    rows = bench.size(1_000_000, 20_000)
    _, _, on_disk = rounds(bench, rows, new=rows // 20)
    first, second = (half.max() for half in np.array_split(on_disk, 2))
    title = "5 laps of a buffer: most disk used in the second half"
    values = {"replaydb": second, "first half": first, "floor": rows * ROW_BYTES}
    yield Result(title, "B", values, [AtMost(1.1 * first)])


def rounds(
    bench: Bench,
    rows: int,
    new: int,
    partitions: int = 1,
    meta_bytes: int = 0,
    update: Callable[[rdb.Buffer], int] = lambda buffer: 0,
    **options: Any,
) -> np.ndarray:
    """Bytes written, bytes changed and bytes on disk, for each round on a full buffer: [3, round]."""
    path, rng, figures = bench.path(), np.random.default_rng(0), []
    block, partition = transitions(new, partitions), np.arange(new) % partitions
    with rdb.Buffer(rows, path, seed=0, **options) as buffer:
        if partitions == 1:
            fill(buffer, rows)
        else:
            buffer.extend(transitions(rows, partitions), partition=np.arange(rows) % partitions)
        buffer.checkpoint()
        for _ in range(bench.size(100, 5)):
            before = bytes_written()
            buffer.extend(block, partition=partition)
            changed = new * ROW_BYTES + update(buffer) + meta_bytes
            buffer.checkpoint({"weights": rng.bytes(meta_bytes)} if meta_bytes else None)
            figures.append((bytes_written() - before, changed, disk_bytes(path)))
    remove(path)
    return np.array(figures, float).T
