"""The hot paths beside those of replaydb 1.0, on 1M transitions.

The release is built from this repository's history. Each version runs in a process of its own, and they take
short turns on one core. Where memory happens to lie moves a process's times by a few percent, so nine pairs
of processes are run, and each row shows the pair with the median ratio.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import replaydb as rdb
from benchmarks.data import steps_of, transitions
from benchmarks.harness import BUILD, Bench, seconds
from benchmarks.results import Ratio, Result

COMMIT = "c3d44ab"
ROOT = Path(__file__).resolve().parent.parent
ALLOWED_SLOWDOWN = 1.05


def calls(count: int) -> dict[str, tuple[Callable[[], object], int]]:
    """Each with the number of calls that it makes. They use only what the release has."""
    rows = transitions(count)
    steps, streams = steps_of(transitions(1000)), np.arange(1024)
    step = transitions(1024, 1024)

    def filled(partition: object = 0, **options: object) -> rdb.Buffer:
        buffer = rdb.Buffer(count, seed=0, **options)
        buffer.extend(rows, partition=partition)
        return buffer

    def add_all(buffer: rdb.Buffer) -> None:
        add = buffer.add
        for obs, action, reward, next_obs, done in steps:
            add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)

    plain, prioritized = filled(), filled(sampler=rdb.Prioritized())
    tasks, new = filled(np.arange(count) * 50 // count), np.random.default_rng(0).exponential(size=256)
    goals = rdb.Buffer(count, seed=0)
    goals.extend(
        {
            name: {"achieved_goal": rows[name][:, :3], "desired_goal": rows[name][:, 3:6]}
            for name in ("obs", "next_obs")
        },
        reward=rows["reward"],
        done=rows["done"],
    )
    hindsight = rdb.Hindsight(lambda achieved, desired: -np.abs(achieved - desired).sum(-1))
    partial = functools.partial
    single = {
        "extend by 1,024 environments": partial(filled().extend, step, stream=streams),
        "sample(32)": partial(plain.sample, 32),
        "sample(256)": partial(plain.sample, 256),
        "sample(256, replace=False)": partial(plain.sample, 256, replace=False),
        "sample(256, fields=...)": partial(plain.sample, 256, fields=["obs", "action"]),
        "Prioritized sample and update of 256": lambda: prioritized.update_priorities(
            prioritized.sample(256).ids, new
        ),
        "3-step sample of 256": partial(plain.sample, 256, view=rdb.NStep(3, 0.99)),
        "16 windows of 64": partial(plain.sample, 16, view=rdb.Window(64)),
        "Prioritized windows, 64 of 8": partial(prioritized.sample, 64, view=rdb.Window(8), beta=0.7),
        "Hindsight sample of 256": partial(goals.sample, 256, view=hindsight),
        "sample(256, partition=...)": partial(tasks.sample, 256, partition=7),
        'sample(256, mix="equal"), 50 tasks': partial(tasks.sample, 256, mix="equal"),
        "sample(256, mix={...})": partial(tasks.sample, 256, mix={1: 1, 2: 3}),
    }
    return {
        "add": (partial(add_all, filled()), len(steps)),
        "add, prioritized": (partial(add_all, filled(sampler=rdb.Prioritized())), len(steps)),
        **{title: (call, 1) for title, call in single.items()},
    }


def serve(count: int, turn: float) -> None:
    """Prints the titles; then, for each title that it is sent, the seconds that one call takes."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    timed, repeats = calls(count), {}
    for title, (call, _) in timed.items():
        call()
        repeats[title] = max(3, round(turn * 20 / seconds(call, 20)))
    print("\t".join(timed), flush=True)
    for line in sys.stdin:
        (call, each), repeat = timed[line.strip()], repeats[line.strip()]
        print(seconds(call, repeat) / repeat / each, flush=True)


def built_release() -> Path:
    target = BUILD / f"release-{COMMIT}"
    if not (target / "replaydb").is_dir():
        source = f"git+{ROOT.as_uri()}@{COMMIT}"
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", target, source], check=True
        )
    return target


@contextlib.contextmanager
def server(
    package_folder: Path, count: int, turn: float
) -> Iterator[tuple[list[str], Callable[[str], float]]]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package_folder), str(ROOT)])}
    command = [sys.executable, "-m", __name__, str(count), str(turn), str(package_folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as child:

        def ask(title: str) -> float:
            print(title, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield child.stdout.readline().strip().split("\t"), ask


def run(bench: Bench) -> Iterator[Result]:
    folders = bench.select({"replaydb": Path(rdb.__file__).parent.parent, "release": built_release()})
    pairs: dict[str, list[dict[str, float]]] = {}
    for _ in range(bench.size(9, 1)):
        with contextlib.ExitStack() as stack:
            size, turn = bench.size(1_000_000, 20_000), bench.size(0.004, 0.001)
            servers = {
                name: stack.enter_context(server(folder, size, turn)) for name, folder in folders.items()
            }
            for title in next(iter(servers.values()))[0]:
                trials = {name: functools.partial(ask, title) for name, (_, ask) in servers.items()}
                pairs.setdefault(title, []).append(bench.medians(trials, rounds=31))
        folders = dict(reversed(folders.items()))
    for title, each in pairs.items():
        each.sort(key=lambda pair: pair.get("replaydb", 1) / pair.get("release", 1))
        yield Result(title, "s", each[len(each) // 2], [Ratio(["release"], round(1 / ALLOWED_SLOWDOWN, 3))])


if __name__ == "__main__":
    assert Path(rdb.__file__).is_relative_to(sys.argv[3]), f"{rdb.__file__} was imported instead"
    serve(int(sys.argv[1]), float(sys.argv[2]))
