"""SIGKILL in the middle of a save, with each library saving to one path.

A child fills a buffer and saves it, replaces every row, and saves again. It is killed at a random moment of
that second save; a kill that comes too late is not counted. Another process then loads the path. The buffer
is intact if it holds exactly the rows of the first save or of the second. The NumPy version writes a
temporary file and renames it, which any of the peers' users could also do. A kill is not a power cut: what
was written but not synced survives here.
"""

from __future__ import annotations

import collections
import multiprocessing
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.contenders import SAVING, Contender, filled
from benchmarks.data import Rows, transitions
from benchmarks.harness import Bench, in_new_process, seconds
from benchmarks.probes import remove
from benchmarks.results import AtMost, Result

ROWS = 20_000
INTACT, UNREADABLE, WRONG, INTACT_BETWEEN = 0, 10, 11, 12


def run(bench: Bench) -> Iterator[Result]:
    kills = bench.size(20, 3)
    outcomes = in_new_process(kill_each, list(bench.select(SAVING)), kills, bench.path())
    for outcome, title, targets in (
        (INTACT, "intact", []),
        (UNREADABLE, "cannot be loaded", [AtMost(0)]),
        (WRONG, "loads without an error, with wrong rows", [AtMost(0)]),
    ):
        values = {name: counts[outcome] for name, counts in outcomes.items()}
        yield Result(f"Of {kills} kills: {title}", "", values, targets, higher_is_better=outcome == INTACT)
    values = {name: counts[INTACT_BETWEEN] for name, counts in outcomes.items()}
    yield Result("Of 1 kill between saves, after adding rows: intact", "", values, higher_is_better=True)


def kill_each(names: list[str], kills: int, folder: Path) -> dict[str, collections.Counter[int]]:
    os.environ["OMP_NUM_THREADS"] = "1"  # PyTorch's thread pool does not survive a fork.
    versions = [transitions(ROWS, seed=seed) for seed in (1, 2)]
    return {name: kill_saves(SAVING[name], versions, kills, folder) for name in names}


def kill_saves(
    kind: type[Contender], versions: list[Rows], kills: int, folder: Path
) -> collections.Counter[int]:
    context, rng, path = multiprocessing.get_context("fork"), random.Random(0), folder / "buffer"

    def outcome() -> int:
        checker = context.Process(target=check, args=(kind(ROWS, path), versions))
        checker.start()
        checker.join()
        return checker.exitcode if checker.exitcode in (INTACT, WRONG) else UNREADABLE

    # A run with no kill times the save, and shows that the check passes when nothing went wrong.
    folder.mkdir()
    duration = save_twice(kind, versions, path, lambda event: None)
    if outcome() != INTACT:
        raise AssertionError(f"{kind.__name__} did not load what it saved")
    remove(folder)

    outcomes: collections.Counter[int] = collections.Counter()
    while outcomes.total() < kills:
        folder.mkdir()
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=save_twice, args=(kind, versions, path, theirs.send))
        child.start()
        theirs.close()
        ours.recv()
        time.sleep(rng.uniform(0, 1.2 * duration))
        child.kill()
        child.join()
        try:
            ours.recv()
        except EOFError:
            outcomes[outcome()] += 1
        ours.close()
        remove(folder)

    folder.mkdir()
    child = context.Process(target=save_add_and_die, args=(kind, versions[0], path))
    child.start()
    child.join()
    outcomes[INTACT_BETWEEN] = int(outcome() == INTACT)
    remove(folder)
    return outcomes


def save_twice(kind: type[Contender], versions: list[Rows], path: Path, tell: Callable[[str], None]) -> float:
    """Returns how long the second save took."""
    contender = filled(kind, versions[0], path)
    contender.save()
    contender.fill(versions[1])
    tell("saving")
    duration = seconds(contender.save)
    tell("saved")
    contender.close()
    return duration


def save_add_and_die(kind: type[Contender], rows: Rows, path: Path) -> None:
    contender = filled(kind, rows, path)
    contender.save()
    contender.adder(transitions(10, seed=3))()
    signal.raise_signal(signal.SIGKILL)


def check(loader: Contender, versions: list[Rows]) -> None:
    try:
        loader.load()
        found = loader.contents()
    except Exception:
        raise SystemExit(UNREADABLE) from None
    same = (all(np.array_equal(found[n].ravel(), a.ravel()) for n, a in rows.items()) for rows in versions)
    raise SystemExit(INTACT if any(same) else WRONG)
