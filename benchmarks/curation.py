"""Evicting in other orders, sampling after removals, and listing episodes.

The reservoir holds 100,000 transitions and is offered 10 million, from empty, beside a buffer that evicts its
oldest. Evenness is the chi-square test of the rows kept from each hundredth of those offered. Memory is the
highest rise in a fresh process, and disk the highest after a checkpoint, with `keep=1` and one every 100,000
rows. Both are held to twice the live rows as they were given, plus the constants that the guarantees name.
`episodes()` is timed as replaydb 1.0 has it.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

import numpy as np
from scipy import stats

import replaydb as rdb
from benchmarks.data import EPISODE, ROW_BYTES, fill, steps_of, transitions
from benchmarks.harness import Bench, in_new_process, seconds
from benchmarks.probes import MemoryWatch, disk_bytes, remove
from benchmarks.release import built_release
from benchmarks.results import AtMost, Ratio, Result

EVICTIONS = {
    "reservoir": {"evict": "reservoir"},
    "reservoir of episodes": {"evict": "reservoir", "evict_by": "episode"},
    "oldest episode": {"evict_by": "episode"},
    "lowest priority": {"evict": "lowest_priority", "sampler": rdb.Prioritized()},
}

SHORT_EPISODES = """
import numpy as np, replaydb as rdb
buffer = rdb.Buffer(None)
step = np.arange({count} * 4)
buffer.extend(reward=step.astype(np.float32), terminated=step % 4 == 3)
"""


def run(bench: Bench) -> Iterator[Result]:
    if bench.wants("replaydb"):
        bench = bench.for_all()
        capacity, offered = bench.size((100_000, 10_000_000), (2_000, 200_000))
        yield from adding(bench, capacity, offered)
        yield from reservoir(bench, capacity, offered)
        yield from half_removed(bench, bench.size(1_000_000, 20_000))
        yield from listing(bench, bench.size(1_000_000, 10_000))


def adding(bench: Bench, capacity: int, offered: int) -> Iterator[Result]:
    block, priorities = transitions(1000), np.random.default_rng(0).random(offered)
    steps, vector, envs = steps_of(block), transitions(1000, 1000), np.arange(1000)

    def one_by_one(buffer: rdb.Buffer, given: np.ndarray | None) -> None:
        add = buffer.add
        for (obs, action, reward, next_obs, done), priority in zip(
            steps, [None] * 1000 if given is None else given.tolist(), strict=True
        ):
            add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done, priority=priority)

    def timed(offer: Callable[..., object], options: dict[str, object]) -> float:
        buffer = rdb.Buffer(capacity, seed=0, **options)
        parts = iter(priorities.reshape(-1, 1000) if "sampler" in options else [None] * (offered // 1000))
        return seconds(lambda: offer(buffer, next(parts)), offered // 1000) / offered

    for how, offer in {
        "add": one_by_one,
        "extend by 1,000": lambda buffer, given: buffer.extend(block, priority=given),
        "extend by 1,000 environments": lambda buffer, given: buffer.extend(
            vector, stream=envs, priority=given
        ),
    }.items():
        for title, options in EVICTIONS.items():
            if "evict_by" in options and "environments" in how:  # These rows' episodes would never end.
                continue
            trials = {
                "replaydb": functools.partial(timed, offer, options),
                "oldest first": functools.partial(
                    timed, offer, {k: options[k] for k in options.keys() & {"sampler"}}
                ),
            }
            target = Ratio(["oldest first"], 0.5 if title == "reservoir" else None)
            yield Result(f"{how}, for each row: {title}", "s", bench.medians(trials, 3, 1e-6), [target])


def reservoir_memory(capacity: int, offered: int) -> int:
    block = transitions(1000)
    with MemoryWatch() as memory, rdb.Buffer(capacity, evict="reservoir", seed=0) as buffer:
        for _ in range(offered // 1000):
            buffer.extend(block)
    return memory.extra


def reservoir(bench: Bench, capacity: int, offered: int) -> Iterator[Result]:
    block, path, disk, live = transitions(1000), bench.path(), 0, capacity * ROW_BYTES
    memory = in_new_process(reservoir_memory, capacity, offered)
    with rdb.Buffer(capacity, path, evict="reservoir", seed=0, keep=1) as buffer:
        for _ in range(offered // capacity):
            for _ in range(capacity // 1000):
                buffer.extend(block)
            buffer.checkpoint()
            disk = max(disk, disk_bytes(path))
        kept = np.bincount(buffer.ids() * 100 // offered, minlength=100)
    remove(path)
    yield Result("Reservoir: evenness", "(p-value)", {"replaydb": stats.chisquare(kept).pvalue})
    for what, peak, constant in (("memory", memory, 6 << 20), ("disk", disk, 1 << 20)):
        values = {"replaydb": peak, "live rows": live}
        yield Result(f"Reservoir: {what}", "B", values, [AtMost(2 * live + constant)])


def half_removed(bench: Bench, rows: int) -> Iterator[Result]:
    """Removing half at once closes the holes. The last case leaves as many open as there can be."""
    rng = np.random.default_rng(0)
    scattered, by_episode = (
        rng.permutation(rows),
        rng.permutation(np.arange(rows).reshape(-1, EPISODE)).ravel(),
    )

    def filled(sampler: rdb.Sampler | None, *removals: np.ndarray) -> rdb.Buffer:
        buffer = rdb.Buffer(rows, sampler=sampler, seed=0)
        fill(buffer, rows)
        for ids in removals:
            buffer.remove(ids)
        return buffer

    first, half = rows * 38 // 100, rows // 2
    for title, removals in {
        "Half the rows removed": [scattered[:half]],
        "Half the episodes removed": [by_episode[:half]],
        "Half the rows removed, the last quarter of them not yet swept": [
            scattered[:first],
            scattered[first:half],
        ],
    }.items():
        for how, sampler, view in (
            ("sample(256)", None, None),
            ("prioritized", rdb.Prioritized(), None),
            ("3-step", None, rdb.NStep(3, 0.99)),
        ):
            buffers = {"replaydb": filled(sampler, *removals), "none removed": filled(sampler)}
            calls = {name: functools.partial(each.sample, 256, view=view) for name, each in buffers.items()}
            yield Result(f"{title}: {how}", "s", bench.per_call(calls), [Ratio(["none removed"], 0.5)])


def listing(bench: Bench, count: int) -> Iterator[Result]:
    def timed(call: str, folder: object = os.path.dirname(os.path.dirname(rdb.__file__))) -> float:
        program = f"{SHORT_EPISODES.format(count=count)}import timeit; print(timeit.timeit({call}, number=1))"
        environment = os.environ | {"PYTHONPATH": str(folder)}
        return float(subprocess.check_output([sys.executable, "-c", program], env=environment))

    trials = {
        "replaydb": functools.partial(timed, "buffer.episode_table"),
        "episodes()": functools.partial(timed, "buffer.episodes"),
        "the release's episodes()": functools.partial(timed, "buffer.episodes", built_release()),
    }
    title = f"episode_table of {count:,} episodes of 4 rows"
    yield Result(title, "s", bench.medians(trials), [Ratio(["the release's episodes()"], 10)])
