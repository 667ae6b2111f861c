"""`ShardedBuffer` on Ray, with 1 and 2 shards.

A local Ray instance runs in a network namespace with only loopback. The buffer is prioritized and full, with
100,000 rows of 165 bytes in memory. Each figure is the median of three turns of one second, from one client
or two. Clients, shards and Ray share the machine's cores, so the figures show what a call costs, and not how
a cluster scales.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import replaydb as rdb
from benchmarks import isolation
from benchmarks.data import transitions
from benchmarks.harness import Bench
from benchmarks.results import Result
from replaydb.distributed import ShardedBuffer

CAPACITY, BLOCK, BATCH, ENVS = 100_000, 1024, 512, 16


def run(bench: Bench) -> Iterator[Result]:
    if not bench.wants("replaydb"):
        return
    if reason := isolation.unavailable():
        print(f"Skipped. {reason}")
        return
    done = isolation.run([sys.executable, "-m", "benchmarks.sharded", str(bench.size(1.0, 0.1))], timeout=300)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    for title, values in json.loads(done.stdout.splitlines()[-1]).items():
        yield Result(title, "rows/s", values, higher_is_better=True)


def rate(call: Callable[[], int], duration: float) -> float:
    """Rows a second, of a call that returns how many it moved."""
    call()
    start, rows = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < duration:
        rows += call()
    return rows / spent


def add(buf: ShardedBuffer, duration: float) -> float:
    row = {name: values[0] for name, values in transitions(1).items()}
    return rate(lambda: np.size(buf.add(row, priority=1.0)), duration)


def extend(buf: ShardedBuffer, duration: float) -> float:
    rows, streams = transitions(BLOCK, ENVS), np.arange(BLOCK) % ENVS
    return rate(lambda: len(buf.extend(rows, stream=streams, priority=1.0)), duration)


def learn(buf: ShardedBuffer, duration: float) -> float:
    priorities = np.random.default_rng(0).random(BATCH)

    def step() -> int:
        buf.update_priorities(buf.sample(BATCH).ids, priorities)
        return BATCH

    return rate(step, duration)


def measure(duration: float) -> dict[str, dict[str, float]]:
    isolation.enter()
    import ray

    figures: dict[str, dict[str, float]] = {}
    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
    try:
        task = ray.remote(num_cpus=1)(lambda work, buf: work(buf, duration))
        cases: dict[str, list[Callable[..., Any]]] = {
            "add, 1 client": [add],
            f"extend({BLOCK:,}), 1 client": [extend],
            f"extend({BLOCK:,}), 2 clients": [extend, extend],
            f"sample({BATCH}) and update_priorities, 1 client": [learn],
        }
        for shards, column in ((1, "1 shard"), (2, "2 shards")):
            with ShardedBuffer(CAPACITY, shards=shards, sampler=rdb.Prioritized(), seed=0) as buf:
                buf.extend(transitions(CAPACITY, ENVS), stream=np.arange(CAPACITY) % ENVS)
                ray.get([task.remote(extend, buf) for _ in range(2)])  # Both workers are up from here on.
                for title, clients in cases.items():
                    turns = [sum(ray.get([task.remote(work, buf) for work in clients])) for _ in range(3)]
                    figures.setdefault(title, {})[column] = statistics.median(turns)
    finally:
        ray.shutdown()
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(float(sys.argv[1]))))
