"""Action chunks and whole episodes.

The vectors are 1M transitions in episodes of 20 to 120 steps. NumPy has an array per field, and has worked
out every row's episode beforehand; for episodes it is the quicker of `take` and copying slices.

REPLAYDB_PUSHT names Diffusion Policy's `pusht.zarr`, as a folder or a zip. Without it, its rows are skipped.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

import numpy as np

import replaydb as rdb
from benchmarks.data import Rows, transitions
from benchmarks.harness import Bench
from benchmarks.results import Ratio, Result
from benchmarks.step_baselines import Steps


def run(bench: Bench) -> Iterator[Result]:
    rows = uneven_episodes(bench.size(1_000_000, 20_000))
    yield from vectors(bench, rows, "165-byte rows")
    if path := os.environ.get("REPLAYDB_PUSHT"):
        rows = read_push_t(bench, path)
        yield from vectors(
            bench, {"obs": rows["state"], "action": rows["action"], "done": rows["done"]}, "Push-T's vectors"
        )
        yield from images(bench, rows)


def uneven_episodes(count: int) -> Rows:
    rows, rng = transitions(count), np.random.default_rng(0)
    ends = np.cumsum(rng.integers(20, 121, count // 20)) - 1
    rows["done"] = np.isin(np.arange(count), ends)
    rows["next_obs"] = np.roll(rows["obs"], -1, axis=0)
    return rows


def vectors(bench: Bench, rows: Rows, name: str) -> Iterator[Result]:
    numpy, partial = Steps(rows), functools.partial
    offsets = {"obs": np.array([-1, 0]), "action": np.arange(16)}
    with rdb.Buffer(None, bench.path(), save_on_close=False) as ours:
        ours.extend(rows)
        for count in (64, 256):
            calls = {
                "replaydb": partial(ours.sample, count, view=rdb.Offsets(offsets)),
                "numpy": partial(numpy.offsets, count, offsets),
            }
            title = f"{name}: {count} with 2 observations and 16 actions"
            yield Result(title, "s", bench.per_call(calls), [Ratio(["numpy"], 2)])
        for count in (32, 128):
            calls = {
                "replaydb": partial(ours.sample, count, view=rdb.Episodes()),
                "take": partial(numpy.episodes_by_take, count),
                "slices": partial(numpy.episodes_by_slices, count),
            }
            values = bench.for_all().per_call(calls)
            values["numpy"] = min(values.pop("take"), values.pop("slices"))
            yield Result(f"{name}: {count} episodes", "s", values, [Ratio(["numpy"], 2)])


def read_push_t(bench: Bench, path: str) -> Rows:
    import zarr

    group = zarr.open_group(path if os.path.isdir(path) else zarr.storage.ZipStore(path, mode="r"), mode="r")
    ends = group["meta/episode_ends"][:][: bench.size(None, 5)]
    rows = {name: group[f"data/{name}"][: ends[-1]] for name in ("img", "state", "action")}
    rows["done"] = np.isin(np.arange(ends[-1]), ends - 1)
    return rows


def images(bench: Bench, rows: Rows) -> Iterator[Result]:
    chunks = rdb.Offsets({"img": [-1, 0], "state": [-1, 0], "action": range(16)})
    for kind, compress in (("raw", False), ("compressed", True)):
        with rdb.Buffer(None, fields={"img": rdb.Field(compress=compress)}) as ours:
            ours.extend(rows)
            calls = {
                "replaydb": functools.partial(ours.sample, 64, view=chunks),
                "Window(16)": functools.partial(ours.sample, 64, view=rdb.Window(16)),
            }
            values = bench.for_all().per_call(calls, turn=0.15)
            yield Result(
                f"Push-T, {kind}: 64 rows with 2 images and 16 actions",
                "s",
                values,
                [Ratio(["Window(16)"], 6)],
            )
