"""Actor processes and a learner

Two forked actors make 165-byte rows one at a time for a buffer of 100,000, while a learner samples batches of
256 without a pause, and with priorities updates them too. The learner is the process that made the buffer, or
a third child. Then the owner is idle, or busy: it runs a loop of pure Python. The actors go as fast as they
can, or make 10,000 rows a second each, so that both libraries' learners work against the same writes. The
figures are over the time from the start until both actors had flushed.

replaydb's actors call `add` for each row. Its learner in a child uses `Connection.loader` with the `prefetch`
that the row names, and "plain calls" is that learner with `sample` and `update_priorities` instead. cpprb's
are its `MPReplayBuffer` and `MPPrioritizedReplayBuffer`. Its actors collect 100 rows for each `add`, as in
its Ape-X example, but in NumPy arrays, which is quicker than that example's local `ReplayBuffer`. It cannot
prefetch, so its priorities are never stale.
"""

from __future__ import annotations

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.data import fill, steps_of, transitions
from benchmarks.harness import Bench, in_new_process
from benchmarks.results import Ratio, Result

ACTORS, CAPACITY, BATCH, FIRST_ROWS, LOCAL_ROWS, PACE = 2, 100_000, 256, 1_000, 100, 10_000
FORK = multiprocessing.get_context("fork")

Steps = list[tuple[Any, ...]]
Learn = Callable[[np.ndarray], object]  # Samples a batch, and gives it these priorities if there are any.


@dataclass(frozen=True)
class Case:
    prioritized: bool
    in_owner: bool = False
    busy: bool = False
    paced: bool = False
    prefetch: int = 0

    @property
    def learner(self) -> str:
        place = "the owner" if self.in_owner else f"a child, {'busy' if self.busy else 'idle'} owner"
        return f"{'prioritized' if self.prioritized else 'uniform'} learner in {place}"


CASES = [
    Case(False, in_owner=True),
    Case(False, prefetch=16),
    Case(True, in_owner=True),
    Case(True, prefetch=16),
    Case(True, busy=True, prefetch=128),
    Case(True, paced=True, prefetch=16),
    Case(True, busy=True, paced=True, prefetch=128),
]


class Plain:
    def __init__(self, case: Case) -> None:
        import replaydb as rdb

        self.case, self.buffer = (
            case,
            rdb.Buffer(CAPACITY, sampler=rdb.Prioritized() if case.prioritized else None),
        )
        fill(self.buffer, FIRST_ROWS)
        self.connect = self.buffer.share().connect

    @contextmanager
    def actor(self) -> Iterator[Callable[[Steps], None]]:
        def write(steps: Steps) -> None:
            for obs, action, reward, next_obs, done in steps:
                buf.add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)

        with self.connect() as buf:
            yield write

    @contextmanager
    def learner(self) -> Iterator[Learn]:
        with nullcontext(self.buffer) if self.case.in_owner else self.connect() as buf:
            if self.case.prioritized:
                yield lambda priorities: buf.update_priorities(buf.sample(BATCH).ids, priorities)
            else:
                yield lambda _: buf.sample(BATCH)

    def holds(self, added: int) -> bool:
        return self.buffer.stats()["added"] == added


class Loading(Plain):
    @contextmanager
    def learner(self) -> Iterator[Learn]:
        with self.connect() as buf, buf.loader(BATCH, prefetch=self.case.prefetch) as loader:
            if self.case.prioritized:
                yield lambda priorities: loader.update_priorities(next(loader).ids, priorities)
            else:
                yield lambda _: next(loader)


class Cpprb:
    def __init__(self, case: Case) -> None:
        import cpprb

        first = transitions(FIRST_ROWS)
        fields = {name: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for name, a in first.items()}
        kind = cpprb.MPPrioritizedReplayBuffer if case.prioritized else cpprb.MPReplayBuffer
        self.case, self.buffer = case, kind(CAPACITY, fields, ctx=FORK)
        self.buffer.add(**first)

    def actor(self) -> AbstractContextManager[Callable[[Steps], None]]:
        local = transitions(LOCAL_ROWS)
        obs, action, reward, next_obs, done = local.values()

        def write(steps: Steps) -> None:
            for i, step in enumerate(steps):
                obs[i], action[i], reward[i], next_obs[i], done[i] = step
            self.buffer.add(**local)

        return nullcontext(write)

    def learner(self) -> AbstractContextManager[Learn]:
        buf = self.buffer
        if self.case.prioritized:
            return nullcontext(
                lambda priorities: buf.update_priorities(buf.sample(BATCH)["indexes"], priorities)
            )
        return nullcontext(lambda _: buf.sample(BATCH))

    def holds(self, added: int) -> bool:
        return self.buffer.get_next_index() == added % CAPACITY


class Trial:
    def __init__(self, kind: Any, case: Case, seconds: float) -> None:
        self.shared, self.case, self.seconds = kind(case), case, seconds
        self.ready = FORK.Barrier(ACTORS + 1)
        self.added, self.took = FORK.RawArray("q", ACTORS), FORK.RawArray("d", ACTORS)
        self.batches, self.finished = FORK.RawValue("q"), FORK.RawValue("b")

    def act(self, actor: int) -> None:
        steps = steps_of(transitions(5 * LOCAL_ROWS, seed=actor))
        pieces = itertools.cycle([steps[at : at + LOCAL_ROWS] for at in range(0, len(steps), LOCAL_ROWS)])
        with self.shared.actor() as write:
            self.ready.wait(60)
            start = time.perf_counter()
            while (spent := time.perf_counter() - start) < self.seconds:
                if self.case.paced and (early := self.added[actor] / PACE - spent) > 0:
                    time.sleep(early)
                write(next(pieces))
                self.added[actor] += LOCAL_ROWS
        self.took[actor] = time.perf_counter() - start

    def learn(self) -> None:
        priorities = itertools.cycle(np.random.default_rng(0).random((16, BATCH)) + 0.1)
        try:
            with self.shared.learner() as learn:
                self.ready.wait(60)
                start, batches = time.perf_counter(), 0
                while not all(self.took[:]) and time.perf_counter() - start < self.seconds + 60:
                    learn(next(priorities))
                    batches += 1
                self.batches.value = batches
        finally:
            self.finished.value = True

    def spin(self) -> None:
        """Nothing here lets go of the interpreter lock."""
        deadline = time.perf_counter() + self.seconds + 120
        while not self.finished.value and time.perf_counter() < deadline:
            sum(number * number for number in range(1_000))


def rates(kind: Any, case: Case, seconds: float) -> tuple[float, float]:
    """Rows added and batches sampled, a second."""
    trial = Trial(kind, case, seconds)
    children = [FORK.Process(target=trial.act, args=(actor,)) for actor in range(ACTORS)]
    children += [] if case.in_owner else [FORK.Process(target=trial.learn)]
    for child in children:
        child.start()
    if case.in_owner:
        trial.learn()
    elif case.busy:
        trial.spin()
    for child in children:
        child.join()
    if any(child.exitcode for child in children) or not trial.shared.holds(FIRST_ROWS + sum(trial.added)):
        raise RuntimeError(f"{kind.__name__}: a process failed, or rows went missing")
    return sum(trial.added) / max(trial.took), trial.batches.value / max(trial.took)


def compare(bench: Bench, case: Case) -> Iterator[Result]:
    batches: dict[str, list[float]] = {}

    def trial(name: str, kind: Any) -> float:
        added, sampled = in_new_process(rates, kind, case, bench.size(1.0, 0.1))
        batches.setdefault(name, []).append(sampled)
        return added

    ours = {"replaydb": Plain} if case.in_owner else {"replaydb": Loading, "plain calls": Plain}
    trials = {name: partial(trial, name, kind) for name, kind in (ours | {"cpprb": Cpprb}).items()}
    added = bench.medians(trials, rounds=3)
    sampled = {name: statistics.median(figures) for name, figures in batches.items()}
    if case.paced:
        title = f"{ACTORS * PACE:,} rows a second, {case.learner}"
    else:
        yield Result(
            f"2 actors, {case.learner}", "rows/s", added, [Ratio(["cpprb"], 5)], higher_is_better=True
        )
        title = f"Meanwhile, the {case.learner}"
    title += f", prefetch={case.prefetch}" if case.prefetch else ""
    target = Ratio(["cpprb"], 2 if case.prioritized and not case.in_owner else None)
    yield Result(title, "batches/s", sampled, [target], higher_is_better=True)


def run(bench: Bench) -> Iterator[Result]:
    for case in CASES:
        yield from compare(bench, case)
