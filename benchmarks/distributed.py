"""Actor processes and a learner

Two forked actors add single 165-byte rows as fast as they can to a buffer of 100,000, while a learner samples
batches of 256 without a pause, and with priorities updates them too. The figure is the rows that reached the
buffer, over the time from the start until both actors had flushed. cpprb's are its `MPReplayBuffer` and
`MPPrioritizedReplayBuffer`. The learner is the process that made the buffer, or a third child.
"""

from __future__ import annotations

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from benchmarks.data import fill, steps_of, transitions
from benchmarks.harness import Bench, in_new_process
from benchmarks.results import Ratio, Result

ACTORS, CAPACITY, BATCH, FIRST_ROWS = 2, 100_000, 256, 1_000
FORK = multiprocessing.get_context("fork")


class Ours:
    def __init__(self, prioritized: bool) -> None:
        import replaydb as rdb

        self.buffer = rdb.Buffer(CAPACITY, sampler=rdb.Prioritized() if prioritized else None)
        fill(self.buffer, FIRST_ROWS)
        self.connect = self.buffer.share().connect

    def ids(self, batch: Any) -> np.ndarray:
        return batch.ids

    def holds(self, added: int) -> bool:
        return self.buffer.stats()["added"] == added


class Cpprb:
    def __init__(self, prioritized: bool) -> None:
        import cpprb

        first = transitions(FIRST_ROWS)
        fields = {name: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for name, a in first.items()}
        kind = cpprb.MPPrioritizedReplayBuffer if prioritized else cpprb.MPReplayBuffer
        self.buffer = kind(CAPACITY, fields, ctx=FORK)
        self.buffer.add(**first)
        self.connect = partial(nullcontext, self.buffer)

    def ids(self, batch: Any) -> np.ndarray:
        return batch["indexes"]

    def holds(self, added: int) -> bool:
        return self.buffer.get_next_index() == added % CAPACITY


class Trial:
    def __init__(self, kind: Any, prioritized: bool, seconds: float) -> None:
        self.shared, self.prioritized, self.seconds = kind(prioritized), prioritized, seconds
        self.ready = FORK.Barrier(ACTORS + 1)
        self.added, self.took = FORK.RawArray("q", ACTORS), FORK.RawArray("d", ACTORS)
        self.batches = FORK.RawValue("q")

    def act(self, actor: int) -> None:
        steps = steps_of(transitions(250, seed=actor))
        with self.shared.connect() as buf:
            self.ready.wait(60)
            start = time.perf_counter()
            while time.perf_counter() - start < self.seconds:
                for obs, action, reward, next_obs, done in steps:
                    buf.add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)
                self.added[actor] += len(steps)
        self.took[actor] = time.perf_counter() - start

    def learn(self, in_owner: bool) -> None:
        priorities = itertools.cycle(np.random.default_rng(0).random((16, BATCH)) + 0.1)
        with nullcontext(self.shared.buffer) if in_owner else self.shared.connect() as buf:
            self.ready.wait(60)
            start = time.perf_counter()
            while not all(self.took) and time.perf_counter() - start < self.seconds + 60:
                batch = buf.sample(BATCH)
                if self.prioritized:
                    buf.update_priorities(self.shared.ids(batch), next(priorities))
                self.batches.value += 1


def rates(kind: Any, prioritized: bool, in_owner: bool, seconds: float) -> tuple[float, float]:
    """Rows added and batches sampled, a second."""
    trial = Trial(kind, prioritized, seconds)
    children = [FORK.Process(target=trial.act, args=(actor,)) for actor in range(ACTORS)]
    children += [] if in_owner else [FORK.Process(target=trial.learn, args=(False,))]
    for child in children:
        child.start()
    if in_owner:
        trial.learn(True)
    for child in children:
        child.join()
    if any(child.exitcode for child in children) or not trial.shared.holds(FIRST_ROWS + sum(trial.added)):
        raise RuntimeError(f"{kind.__name__}: a process failed, or rows went missing")
    return sum(trial.added) / max(trial.took), trial.batches.value / max(trial.took)


def compare(bench: Bench, prioritized: bool, in_owner: bool) -> Iterator[Result]:
    batches: dict[str, list[float]] = {}

    def trial(name: str, kind: Any) -> float:
        added, sampled = in_new_process(rates, kind, prioritized, in_owner, bench.size(1.0, 0.1))
        batches.setdefault(name, []).append(sampled)
        return added

    trials = {name: partial(trial, name, kind) for name, kind in {"replaydb": Ours, "cpprb": Cpprb}.items()}
    added = bench.medians(trials, rounds=3)
    sampled = {name: statistics.median(figures) for name, figures in batches.items()}
    learner = (
        f"{'prioritized' if prioritized else 'uniform'} learner in {'the owner' if in_owner else 'a child'}"
    )
    yield Result(f"2 actors, {learner}", "rows/s", added, [Ratio(["cpprb"], 5)], higher_is_better=True)
    yield Result(
        f"Meanwhile, the {learner}", "batches/s", sampled, [Ratio(["cpprb"], None)], higher_is_better=True
    )


def run(bench: Bench) -> Iterator[Result]:
    for prioritized, in_owner in itertools.product((False, True), (True, False)):
        yield from compare(bench, prioritized, in_owner)
