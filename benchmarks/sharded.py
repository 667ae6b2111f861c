"""`ShardedBuffer` with 1, 4 and 8 shards, beside a bare Ray actor around a `Buffer`, and TorchRL's.

A local Ray instance runs in a network namespace with only loopback. Each buffer is prioritized and full, with
100,000 rows of 165 bytes in memory, and has one client, which writes 16 streams. Each figure is the median of
three turns of one second, and a turn ends when its rows or updates have arrived. The client, the actors and
Ray share the machine's cores, so the figures show what a call costs, and not how a cluster scales.
"""

from __future__ import annotations

import json
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import replaydb as rdb
from benchmarks import environments, frames, isolation, ray_peers
from benchmarks.harness import Bench, Unavailable
from benchmarks.ray_peers import ADD, BATCH, BLOCK, CAPACITY, DEEP, ENVS, EXTEND, LEARN, Case, Workload
from benchmarks.results import AtMost, Ratio, Result
from replaydb.distributed import ShardedBuffer
from replaydb.distributed._ray import actors

ONE, FOUR, EIGHT = "1 shard", "4 shards", "8 shards"
IN_TURN, PIPELINED, EIGHT_BARE = "bare actor", "pipelined actor", "8 pipelined actors"
WAITING, WIRE = " on the buffer itself", "wire"
CALLER, SHARDS = ": processor time in the caller", ": processor time in the shards"
ATARI_STEPS = 4096

Figures = dict[str, float]


def run(bench: Bench) -> Iterator[Result]:
    if not bench.wants("replaydb"):
        return
    if reason := isolation.unavailable():
        raise Unavailable(reason)
    duration, games = bench.size(1.0, 0.1), frames.recorded_games(bench.size(None, 1))
    by_column = in_namespace(duration, [ONE, FOUR, EIGHT, IN_TURN, PIPELINED, EIGHT_BARE, *games])
    if bench.wants("torchrl"):
        try:
            by_column |= in_namespace(duration, ["torchrl"], str(environments.for_torchrl()))
        except Unavailable as error:
            bench.skip("TorchRL's Ray buffer", error)
    yield from results(by_column)


def in_namespace(duration: float, columns: list[str], python: str = sys.executable) -> dict[str, Figures]:
    done = isolation.run([python, "-m", "benchmarks.sharded", str(duration), *columns], timeout=600)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    figures: dict[str, Figures] = json.loads(done.stdout.splitlines()[-1])
    return figures


def results(by_column: dict[str, Figures]) -> Iterator[Result]:
    def row(title: str) -> Figures:
        return {column: figures[title] for column, figures in by_column.items() if title in figures}

    peers = [Ratio([PIPELINED], column=FOUR), Ratio(["torchrl"], column=FOUR)]
    eight = Ratio([ONE], 0.8, EIGHT)
    targets = {
        ADD: [eight, Ratio([PIPELINED], column=FOUR)],
        EXTEND: [Ratio([IN_TURN], 1, FOUR), eight, *peers],
        LEARN: [Ratio([IN_TURN], 0.8, FOUR), eight, *peers],
        DEEP: [eight, Ratio([PIPELINED], column=FOUR)],
    }
    for title, own in targets.items():
        yield Result(title, "rows/s", row(title), own, higher_is_better=True)
    for title in (ADD, EXTEND, LEARN):
        yield Result(title + WAITING, "rows/s", row(title + WAITING), higher_is_better=True)
    for game, size in row(WIRE).items():
        yield Result(f"A step of {game} on the wire", "B", {FOUR: size}, [AtMost(2000, FOUR)])
    for title in (EXTEND, LEARN):
        for cost in (CALLER, SHARDS):
            yield Result(title + cost, "s", row(title + cost))


def rate(case: Case, duration: float) -> tuple[float, int]:
    """Rows a second, and how many calls that took."""
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < duration:
        case.call()
        calls += 1
    case.finish()
    return calls * case.rows / (time.perf_counter() - start), calls


def rates(cases: dict[str, Case], duration: float) -> Figures:
    for case in cases.values():
        rate(case, duration / 5)
    turns = [{title: rate(case, duration)[0] for title, case in cases.items()} for _ in range(3)]
    return {title: statistics.median(turn[title] for turn in turns) for title in cases}


def sharded(shards: int, work: Workload, duration: float) -> Figures:
    with ShardedBuffer(CAPACITY, shards=shards, sampler=rdb.Prioritized(), seed=0) as buf:
        buf.extend(work.filling, stream=np.arange(CAPACITY) % ENVS)
        writer = buf.writer()

        def learning(prefetch: int) -> Case:
            loader = buf.loader(BATCH, prefetch=prefetch)
            return Case(lambda: loader.update_priorities(next(loader).ids, work.errors), BATCH, loader.flush)

        def writing(target: Any, finish: Callable[[], object]) -> dict[str, Case]:
            add = lambda: target.add(work.row, stream=next(work.turns), priority=1.0)  # noqa: E731
            extend = partial(target.extend, work.block, stream=work.streams, priority=1.0)
            return {ADD: Case(add, 1, finish), EXTEND: Case(extend, BLOCK, finish)}

        cases = writing(writer, writer.flush) | {LEARN: learning(2), DEEP: learning(ray_peers.DEPTH)}
        waiting = writing(buf, lambda: None)
        waiting[LEARN] = Case(lambda: buf.update_priorities(buf.sample(BATCH).ids, work.errors), BATCH)
        figures = rates(cases, duration)
        for title in (EXTEND, LEARN):
            figures |= processor_times(buf, title, cases[title], duration)
        figures |= rates({title + WAITING: case for title, case in waiting.items()}, duration / 3)
    return figures


def processor_times(buf: ShardedBuffer, title: str, case: Case, duration: float) -> Figures:
    """For each call, with Ray's own threads in those processes."""

    def clocks() -> np.ndarray:
        calls = [
            (shard, "__ray_call__", (lambda _: time.process_time(),)) for shard in buf._link.address.shards
        ]
        return np.array([time.process_time(), sum(actors.outcomes(calls))])

    before, calls = clocks(), rate(case, duration)[1]
    return dict(zip((title + CALLER, title + SHARDS), (clocks() - before) / calls, strict=True))


def wire_bytes(game: str) -> Figures:
    """The pickled arguments of a writer's calls, for each step of 16 environments."""
    recording, stacked, sent, submit = frames.load(game), rdb.Field(stack_axis=0), [], actors.submit

    def counted(actor: Any, *call: Any) -> Any:
        sent.append(len(pickle.dumps(call)))
        return submit(actor, *call)

    with (
        ShardedBuffer(None, shards=4, fields={"obs": stacked, "next_obs": stacked}) as buf,
        mock.patch.object(actors, "submit", counted),
        buf.writer() as writer,
    ):
        for steps in recording.vector_steps(ENVS, ATARI_STEPS):
            writer.extend(recording.rows(steps), stream=np.arange(ENVS))
    return {WIRE: sum(sent) / ATARI_STEPS}


def best_of(settings: Iterator[dict[str, Case]], duration: float) -> Figures:
    each = [rates(cases, duration) for cases in settings]
    return {title: max(figures[title] for figures in each) for title in each[0]}


def measure(duration: float, columns: list[str]) -> dict[str, Figures]:
    isolation.enter()
    import ray

    work = Workload()
    contenders: dict[str, Callable[[], Figures]] = {
        ONE: partial(sharded, 1, work, duration),
        FOUR: partial(sharded, 4, work, duration),
        EIGHT: partial(sharded, 8, work, duration),
        IN_TURN: lambda: best_of(ray_peers.bare_actor(work, is_pipelined=False), duration),
        PIPELINED: lambda: best_of(ray_peers.bare_actor(work, is_pipelined=True), duration),
        EIGHT_BARE: lambda: best_of(ray_peers.eight_bare_actors(work), duration),
        "torchrl": lambda: best_of(ray_peers.torchrl(work), duration),
    } | {game: partial(wire_bytes, game) for game in frames.GAMES}
    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=500 << 20)
    try:
        return {column: contenders[column]() for column in columns}
    finally:
        ray.shutdown()


if __name__ == "__main__":
    print(json.dumps(measure(float(sys.argv[1]), sys.argv[2:])))
