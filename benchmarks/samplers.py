"""What each sampler costs, and how that grows with the rows.

A batch is 256 transitions from a full buffer. To show the upkeep of each sampler's index too, the later rows
add 256 rows and update 256 priorities for every batch, and read only the reward. From the smallest buffer to
the largest the logarithm of the rows grows 1.75 times, and the rows also leave the processor's cache:
`Prioritized`, a plain sum tree, shows what the two together cost.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

import replaydb as rdb
from benchmarks.data import fill, transitions
from benchmarks.harness import Bench
from benchmarks.results import Ratio, Result


def run(bench: Bench) -> Iterator[Result]:
    if bench.wants("replaydb"):
        yield from beside_uniform(bench.for_all())
        yield from growth(bench.for_all())


def beside_uniform(bench: Bench) -> Iterator[Result]:
    buffer = rdb.Buffer(None, seed=0)
    fill(buffer, bench.size(1_000_000, 20_000))
    for title, sampler in {
        "Recent(10,000)": rdb.Recent(10_000),
        "Recent(500,000)": rdb.Recent(500_000),
        "Recent(half_life=10,000)": rdb.Recent(half_life=10_000),
        "Recent(half_life=500,000)": rdb.Recent(half_life=500_000),
    }.items():
        calls = {
            "replaydb": functools.partial(buffer.sample, 256, sampler=sampler),
            "uniform": functools.partial(buffer.sample, 256),
        }
        yield Result(title, "s", bench.per_call(calls), [Ratio(["uniform"], round(1 / 1.5, 3))])


def training_step(rows: int, sampler: rdb.Sampler) -> Callable[[], object]:
    new = {name: values for name, values in transitions(256).items() if name in ("reward", "done")}
    buffer, rng = rdb.Buffer(rows, sampler=rdb.Prioritized(), seed=0), np.random.default_rng(0)
    buffer.extend(
        reward=np.zeros(rows, np.float32), done=np.arange(rows) % 250 == 0, priority=rng.random(rows)
    )

    def step() -> None:
        buffer.extend(new)
        batch = buffer.sample(256, sampler=sampler, fields="reward")
        buffer.update_priorities(batch.ids, rng.random(256))

    return step


def growth(bench: Bench) -> Iterator[Result]:
    sizes = bench.size((10_000, 100_000, 1_000_000, 10_000_000), (1_000, 10_000))
    for title, sampler in {
        "Uniform": rdb.Uniform(),
        "Prioritized": rdb.Prioritized(),
        "Recent(1,000)": rdb.Recent(1000),
        "Recent(half_life=1,000)": rdb.Recent(half_life=1000),
        "ByEpisode": rdb.ByEpisode(),
        "Ranked": rdb.Ranked(),
        "Queue": rdb.Queue(),
        "Mixture of Recent and Uniform": rdb.Mixture({rdb.Recent(1000): 1, rdb.Uniform(): 3}),
    }.items():
        values = bench.per_call({f"{rows:,} rows": training_step(rows, sampler) for rows in sizes})
        yield Result(f"Add, sample and update: {title}", "s", values)
