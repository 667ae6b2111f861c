"""The ring drop-ins, under their real callers' workloads

Each beside a plain class that keeps rows and files as the original does. "Loading old files" reads what the
plain class wrote, from the page cache.

- `hdf5_items`: rendered 10-channel images at a sixteenth of the caller's 480x640, with point clouds. An
  iteration adds 10 items, reads `scalar_data` and fetches 24 items 4 times, and dumps: an eighth of an epoch.
- `mtrl`: 10 tasks with observations of 12 floats, given as tensors. An iteration adds a row per task and
  samples 1,280 of 300,000 rows. A save writes 100,000 new rows.
- `multi_agent`: 2 agents with 10,056 features, of which 35 are not zero. An iteration adds a row and samples
  256 of 2,000 for a list of agents.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Bench, seconds
from benchmarks.plain_rings import PlainAgentRing, PlainItems, PlainTaskRing
from benchmarks.results import OURS, Ratio, Result

PLAIN = "plain"
AS_FAST, AS_SMALL = [Ratio([PLAIN], 1 / 1.25)], [Ratio([PLAIN], 1 / 3)]
TASKS, FEATURES = 10, 10_056


def disk_bytes(folder: Path) -> int:
    """A file with several links counts once."""
    stats = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def timed(
    bench: Bench, title: str, classes: dict[str, Any], prepare: Callable[[str], Callable[[], object]]
) -> Result:
    """`prepare`, which is not timed, makes the call for one contender and one round."""

    def trial(name: str) -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            return seconds(prepare(name))

    return Result(title, "s", bench.medians({name: partial(trial, name) for name in classes}, 3), AS_FAST)


def sized(title: str, folders: dict[str, Path]) -> Result:
    return Result(title, "B", {name: disk_bytes(folder) for name, folder in folders.items()}, AS_SMALL)


def scene(rng: np.random.Generator, height: int, width: int) -> tuple[Any, Any]:
    """A tilted panel over a chequered floor, as position, colour, normal and depth; and its points."""
    down, right = np.meshgrid(np.linspace(-0.5, 0.5, height), np.linspace(-0.7, 0.7, width), indexing="ij")
    rays = np.stack([right, 0.707 * (1 - down), -0.707 * (1 + down)], axis=2)
    camera, tilted = np.array([0.0, -2.0, 2.0]), np.array([0.0, -0.8, 0.6]) + rng.normal(0, 0.1, 3)
    on_panel = (np.abs(down - rng.normal(0, 0.05)) < 0.2) & (np.abs(right - rng.normal(0, 0.05)) < 0.25)
    normal = np.where(on_panel[..., None], tilted / np.linalg.norm(tilted), [0.0, 0.0, 1.0])
    depth = ((0.5 * on_panel - normal @ camera) / (rays * normal).sum(axis=2)).astype(np.float32)
    position = camera + depth[..., None] * rays
    chequer = np.floor(position[..., :2]).sum(axis=2, keepdims=True) % 2
    colour = np.where(on_panel[..., None], rng.integers(90, 100, rays.shape), 180 + 75 * chequer) / 255
    image = np.concatenate([position, colour, normal, depth[..., None]], axis=2).astype(np.float32)
    return image, rng.permutation(image[on_panel][:, :9])[: height * width // 30]


def hdf5_items(bench: Bench, plain: Any = PlainItems, side: tuple[int, int] = (120, 160)) -> Iterator[Result]:
    from replaydb.compat.hdf5_items import ReplayBuffer

    classes, rng = bench.select({OURS: ReplayBuffer, PLAIN: plain}), np.random.default_rng(0)
    length, adds, fetches = bench.size((100, 10, 4), (24, 2, 1))
    scenes = [scene(rng, *bench.size(side, (24, 32))) for _ in range(20)]

    def add(buffer: Any, count: int) -> None:
        for step in range(count):
            tensors = zip(PlainItems.TENSORS, (*scenes[step % 20], *scenes[(step + 7) % 20]), strict=True)
            kind, action = (1, rng.normal(size=3)) if step % 5 else (0, [step, 7])
            scalars = zip(PlainItems.SCALARS, (kind, action, 0.5, True, np.float32(step)), strict=True)
            buffer.save_data(dict([*tensors, *scalars]))

    def iteration(buffer: Any) -> None:
        add(buffer, adds)
        for _ in range(fetches):
            types, *_ = (np.array(buffer.scalar_data[key]) for key in ("type", "reward", "move_flag"))
            buffer.fetch_data(rng.choice(np.flatnonzero(types == 1), 24))
        buffer.dump()

    folders = {name: bench.path() for name in (*classes, PLAIN)}
    buffers = {
        name: (classes | {PLAIN: plain})[name](str(folder), length) for name, folder in folders.items()
    }
    for buffer in buffers.values():
        add(buffer, length)
        buffer.dump()
    yield timed(bench, "hdf5_items: an iteration", classes, lambda name: partial(iteration, buffers[name]))
    yield sized("hdf5_items: files", {name: folders[name] for name in classes})

    def load(name: str, source: Path) -> Callable[[], object]:
        return partial(classes[name](str(bench.path()), length).load, str(source))

    yield timed(bench, "hdf5_items: loading a save", classes, lambda name: load(name, folders[name]))
    yield timed(bench, "hdf5_items: loading old files", classes, lambda name: load(name, folders[PLAIN]))


def mtrl(bench: Bench, plain: Any = PlainTaskRing) -> Iterator[Result]:
    import torch

    from replaydb.compat.mtrl import ReplayBuffer

    classes, rng = bench.select({OURS: ReplayBuffer, PLAIN: plain}), np.random.default_rng(0)
    steps = bench.size(10_000, 50)
    observations = torch.from_numpy(rng.normal(size=(steps + 1, TASKS, 12)))
    actions, rewards = rng.random((steps, TASKS, 4), np.float32), rng.random((steps, TASKS))
    # Indexing a tensor is the caller's work, and costs as much as an add.
    columns = observations[:-1], actions, rewards, observations[1:], [[0.0] * TASKS] * steps
    rows = [list(zip(*step, torch.arange(TASKS), strict=True)) for step in zip(*columns, strict=True)]

    def make(name: str) -> Any:
        return (classes | {PLAIN: plain})[name]((12,), (1,), (4,), 100 * steps, 1280, torch.device("cpu"))

    def iteration(buffer: Any) -> None:
        for row in rows[0]:
            buffer.add(*row)
        buffer.sample()

    def save(name: str) -> Callable[[], object]:
        for row in itertools.chain.from_iterable(rows):
            buffers[name].add(*row)
        folders[name].mkdir(exist_ok=True)
        return partial(buffers[name].save, str(folders[name]), steps, -1)

    buffers = {name: make(name) for name in (*classes, PLAIN)}
    folders = {name: bench.path() for name in buffers}
    yield timed(bench.for_all(), "mtrl: a save", buffers, save)
    yield sized("mtrl: files", {name: folders[name] for name in classes})
    calls = {name: partial(iteration, buffers[name]) for name in classes}
    yield Result("mtrl: an iteration", "s", bench.per_call(calls), AS_FAST)

    def load(name: str, source: Path) -> Callable[[], object]:
        return partial(make(name).load, str(source))

    yield timed(bench, "mtrl: loading a save", classes, lambda name: load(name, folders[name]))
    yield timed(bench, "mtrl: loading old files", classes, lambda name: load(name, folders[PLAIN]))


def features(rng: np.random.Generator, count: int) -> Any:
    """Small whole numbers in a few places, of which some change on each step."""
    places, values = rng.choice(2 * FEATURES, 150, replace=False), np.zeros(150)
    observations = np.zeros((count, 2 * FEATURES))
    for observation in observations:
        values[rng.integers(150, size=22)] = rng.integers(1, 7, 22) * (rng.random(22) < 0.47)
        observation[places] = values
    return observations.reshape(count, 2, FEATURES)


def multi_agent(bench: Bench, plain: Any = PlainAgentRing, observations: Any = None) -> Iterator[Result]:
    from replaydb.compat.multi_agent import ReplayBuffer

    classes, rng = bench.select({OURS: ReplayBuffer, PLAIN: plain}), np.random.default_rng(0)
    observations = features(rng, bench.size(2_001, 41)) if observations is None else observations
    rows, steps = len(observations) - 1, itertools.cycle(itertools.pairwise(observations))
    actions, rewards = itertools.cycle(rng.integers(6, size=(rows, 2, 1))), np.zeros((2, 1), int)
    dones = np.zeros((2, 1), bool)

    def make(name: str, capacity: int) -> Any:
        return (classes | {PLAIN: plain})[name]([2, FEATURES], [2, 1], [2, 1], [2, 1], capacity, "cpu")

    def add(buffer: Any) -> None:
        obs, next_obs = next(steps)
        buffer.add(obs, next(actions), rewards, next_obs, dones)

    def save(name: str) -> Callable[[], object]:
        shutil.rmtree(folders[name], ignore_errors=True)
        folders[name].mkdir()
        return partial(buffers[name].save, str(folders[name]), rows)

    buffers = {name: make(name, rows) for name in (*classes, PLAIN)}
    folders = {name: bench.path() for name in buffers}
    for buffer in buffers.values():
        for _ in range(rows):
            add(buffer)
    yield timed(bench.for_all(), "multi_agent: a save", buffers, save)
    yield sized("multi_agent: files", {name: folders[name] for name in classes})

    def iteration(buffer: Any) -> None:
        buffer.sample(256, nth=[0, 1])
        add(buffer)

    calls = {name: partial(iteration, buffers[name]) for name in classes}
    yield Result("multi_agent: an iteration", "s", bench.per_call(calls, turn=0.2), AS_FAST)

    def load(name: str, source: Path) -> Callable[[], object]:
        return partial(make(name, 0).append_data, str(source / "buffer" / str(rows)))

    yield timed(bench, "multi_agent: loading a save", classes, lambda name: load(name, folders[name]))
    yield timed(bench, "multi_agent: loading old files", classes, lambda name: load(name, folders[PLAIN]))


def run(bench: Bench) -> Iterator[Result]:
    for section in (hdf5_items, mtrl, multi_agent):
        yield from section(bench)
