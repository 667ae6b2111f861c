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
import random
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from benchmarks.contenders import SAVING, Contender, filled
from benchmarks.data import Rows, transitions
from benchmarks.harness import Bench, in_new_process, seconds
from benchmarks.probes import remove
from benchmarks.results import AtMost, Result

INTACT, UNREADABLE, WRONG = 0, 10, 11


def run(bench: Bench) -> Iterator[Result]:
    kills, rows = bench.size(20, 3), bench.size(50_000, 10_000)
    outcomes = {
        name: in_new_process(kill_saves, name, rows, kills, bench.path()) for name in bench.select(SAVING)
    }
    for outcome, title, targets in (
        (INTACT, "intact", []),
        (UNREADABLE, "cannot be loaded", [AtMost(0)]),
        (WRONG, "loads without an error, with wrong rows", [AtMost(0)]),
    ):
        values = {name: counts[outcome] for name, counts in outcomes.items()}
        yield Result(f"Of {kills} kills: {title}", "", values, targets, higher_is_better=outcome == INTACT)


def kill_saves(name: str, rows: int, kills: int, folder: Path) -> collections.Counter[int]:
    """This process only imports the library and forks, so that no child inherits its threads or locks."""
    context, rng = multiprocessing.get_context("fork"), random.Random(0)
    versions = [transitions(rows, seed=seed) for seed in (1, 2)]
    loader = SAVING[name](rows, folder / "buffer")
    outcomes: collections.Counter[int] = collections.Counter()
    while outcomes.total() < kills:
        folder.mkdir()
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=save_twice, args=(type(loader), versions, folder / "buffer", theirs))
        child.start()
        theirs.close()
        # The second save may be the slower, so the range goes beyond the first one's time.
        time.sleep(rng.uniform(0, 1.5 * ours.recv()))
        child.kill()
        child.join()
        try:
            ours.recv()
        except EOFError:
            checker = context.Process(target=check, args=(loader, versions))
            checker.start()
            checker.join()
            outcomes[checker.exitcode if checker.exitcode in (INTACT, WRONG) else UNREADABLE] += 1
        ours.close()
        remove(folder)
    return outcomes


def save_twice(kind: type[Contender], versions: list[Rows], path: Path, pipe: Connection) -> None:
    contender = filled(kind, versions[0], path)
    contender.save()  # Warms the code up, so that the timed save is like the one to be killed.
    contender.fill(versions[0])
    duration = seconds(contender.save)
    contender.fill(versions[1])
    pipe.send(duration)
    contender.save()
    pipe.send("saved")
    time.sleep(60)


def check(loader: Contender, versions: list[Rows]) -> None:
    try:
        loader.load()
        found = loader.contents()
    except Exception:
        raise SystemExit(UNREADABLE) from None
    same = (all(np.array_equal(found[n].ravel(), a.ravel()) for n, a in rows.items()) for rows in versions)
    raise SystemExit(INTACT if any(same) else WRONG)
