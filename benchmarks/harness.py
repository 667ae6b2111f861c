"""How things are timed: contenders take turns, so that the machine's drift hits all alike."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

BUILD = Path(__file__).resolve().parent.parent / "build" / "benchmarks"
RESULTS = BUILD / "results.json"


class Unavailable(Exception):
    """This machine lacks what a contender or a section needs. The message says what."""


@dataclass(frozen=True)
class Timer:
    """A contender that times itself: `seconds(count)` is how long that many of its calls take."""

    seconds: Callable[[int], float]


@dataclass
class Bench:
    """What a section's `run(bench)` is given. `scratch` is on disk, and is removed after the section."""

    scratch: Path
    quick: bool = False
    only: frozenset[str] = frozenset()
    device: str = "cpu"
    skipped: list[str] = field(default_factory=list)
    _serial: itertools.count[int] = field(default_factory=itertools.count)

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def wants(self, name: str) -> bool:
        return not self.only or name in self.only or name == "floor"

    def select(self, contenders: Mapping[str, T]) -> dict[str, T]:
        """The entries that `--only` lets through."""
        return {name: value for name, value in contenders.items() if self.wants(name)}

    def for_all(self) -> Bench:
        """Without the `--only` filter, for columns that are variants of a contender already chosen."""
        return replace(self, only=frozenset())

    def skip(self, what: str, why: object) -> None:
        """Records something that was left out, for the report to say so."""
        self.skipped.append(f"{what}: {why}")

    def path(self) -> Path:
        """A path that does not exist yet."""
        return self.scratch / str(next(self._serial))

    def medians(
        self, trials: Mapping[str, Callable[[], float]], rounds: int = 5, patience: float = math.inf
    ) -> dict[str, float]:
        """The median of what each trial returns. Each round starts with a different contender.

        A contender whose figures add up to more than `patience` sits out the remaining rounds.
        """
        names = list(self.select(trials))
        figures: dict[str, list[float]] = {name: [] for name in names}
        for turn in range(self.size(rounds, min(rounds, 2))):
            for place in range(len(names)):
                name = names[(turn + place) % len(names)]
                if sum(figures[name]) <= patience:
                    figures[name].append(trials[name]())
        return {name: statistics.median(values) for name, values in figures.items()}

    def per_call(
        self, calls: Mapping[str, Callable[[], object] | Timer], rounds: int = 9, turn: float = 0.06
    ) -> dict[str, float]:
        """Median seconds per call, each round giving every contender about `turn` seconds."""
        time_slice = self.size(turn, 0.005)

        def trial(call: Callable[[], object] | Timer) -> Callable[[], float]:
            timed = call.seconds if isinstance(call, Timer) else functools.partial(seconds, call)
            timed(1)
            count = 1
            while (spent := timed(count)) < time_slice / 4:
                count *= 4
            count = max(1, round(count * time_slice / spent))
            return lambda: timed(count) / count

        return self.medians({name: trial(call) for name, call in self.select(calls).items()}, rounds)


def seconds(call: Callable[[], object], count: int = 1) -> float:
    """How long `count` calls take. As in `timeit`, the cycle collector is paused."""
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in itertools.repeat(None, count):
            call()
        return time.perf_counter() - start
    finally:
        gc.enable()


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Calls a module-level function in a fresh interpreter, where earlier work cannot colour its memory."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
