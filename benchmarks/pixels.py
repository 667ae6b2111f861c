"""Speed on real frames: Atari (84x84, stacks of 4) and rendered RGB (84x84x3, stacks of 3).

Every library is handed whole stacks, obs and next_obs, and returns them. Only replaydb's speed depends on
what the frames show, so the others are filled once for Atari and once for RGB, and take turns with a
replaydb buffer for each recording. "NumPy" keeps single frames, uncompressed. "NumPy (views)" is the same
ring returning obs and next_obs as overlapping views of one array, which copies fewer bytes. `replaydb` is
compress=True, "1 thread" is that held to one core, and "small" is compress="small". Its rows fit in the
processor's cache here, and do not in `large_pixels`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

import replaydb as rdb
from benchmarks import frames
from benchmarks.contenders import with_best_threads
from benchmarks.harness import Bench
from benchmarks.pixel_contenders import OTHERS, Calls, declaration, for_replaydb, on_one_thread
from benchmarks.probes import plain_copy
from benchmarks.results import LIBRARIES, ONE_THREAD, Ratio, Result


def run(bench: Bench) -> Iterator[Result]:
    one_thread = Ratio(["numpy"], column=ONE_THREAD)
    games = frames.recorded_games(bench.size(None, 1))
    targets = [Ratio(["numpy"], 1.5), Ratio(LIBRARIES, 1.5), one_thread], [Ratio(["sb3"], 1)]
    yield from measure(bench, games, bench.size(frames.GAME_STEPS, 1000), 32, *targets)
    scenes = frames.renderable_scenes(bench)
    targets = [Ratio(["numpy"]), Ratio(LIBRARIES), one_thread], [Ratio(["sb3"])]
    yield from measure(bench, scenes, bench.size(4 * frames.SCENE_STEPS, 400), 256, *targets)


def measure(
    bench: Bench,
    names: Sequence[str],
    count: int,
    batch: int,
    sample_targets: list[Ratio],
    add_targets: list[Ratio],
) -> Iterator[Result]:
    calls: dict[str, Calls] = {}
    again = np.arange(100, 350)
    with contextlib.ExitStack() as stack:
        for name in names:
            recording = frames.load(name)
            steps = np.arange(count) % len(recording)
            if name == names[0]:
                calls |= {key: make(recording, steps, again) for key, make in bench.select(OTHERS).items()}
            for column, compress in (("replaydb", True), ("small", "small")) * bench.wants("replaydb"):
                fields = declaration(recording, compress)
                buffer = rdb.Buffer(count, bench.path(), fields=fields, seed=0, save_on_close=False)
                calls[f"{name}/{column}"] = for_replaydb(recording, steps, again, stack.enter_context(buffer))

        step_bytes = 2 * recording.rows(0)["obs"].nbytes
        samples = {key: functools.partial(call.sample, batch) for key, call in calls.items()}
        for key in samples.keys() & {"sb3", "torchrl"}:
            samples[key] = with_best_threads(samples[key])
        for name in names if bench.wants("replaydb") else ():
            samples[f"{name}/{ONE_THREAD}"] = on_one_thread(samples[f"{name}/replaydb"])
        if "numpy" in samples:
            samples["views"] = functools.partial(samples["numpy"], views=True)
        sample = bench.for_all().per_call({**samples, "floor": plain_copy(batch * step_bytes)}, rounds=7)
        adds = {key: call.add for key, call in calls.items()}
        add = bench.for_all().per_call({**adds, "floor": plain_copy(step_bytes, len(again))}, 5, turn=0.1)

    for title, values, divisor, targets in (
        (f"sample({batch})", sample, 1, sample_targets),
        ("add", add, len(again), add_targets),
    ):
        for name in names:
            row = {key.removeprefix(f"{name}/"): value / divisor for key, value in values.items()}
            yield Result(f"{name}: {title}", "s", {k: v for k, v in row.items() if "/" not in k}, targets)
