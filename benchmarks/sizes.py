"""Bytes for each step of real frames, with obs and next_obs, in memory and on disk.

Memory is the rise in a fresh process's anonymous memory on filling a buffer with no path. Disk is the blocks
of a store that was checkpointed eight times as it filled. For 64 streams, the recording is cut into 64
stretches that are added side by side. Every row of the reopened store is compared with what was written, and
a difference fails the run. "NumPy" is one uncompressed frame a step; whole stacks take 6 or 8 times that.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import replaydb as rdb
from benchmarks import frames
from benchmarks.harness import Bench, in_new_process
from benchmarks.pixel_contenders import declaration, in_blocks
from benchmarks.probes import disk_bytes, remove, settled_anonymous_bytes
from benchmarks.results import AtMost, Result

NOISE = "Noise"
GAME_LIMITS = {True: 1000, "small": 400}


def run(bench: Bench) -> Iterator[Result]:
    if not bench.wants("replaydb"):
        return
    games = frames.recorded_games(bench.size(None, 1))
    scenes = frames.renderable_scenes(bench)
    cases = [(game, streams, codec) for codec in GAME_LIMITS for game in games for streams in (1, 64)]
    cases += [(scene, 1, codec) for codec in GAME_LIMITS for scene in scenes]
    cases += [(NOISE, 1, False), (NOISE, 1, True)]
    # Nothing here is timed, so two cases can run at once.
    with ThreadPoolExecutor(2) as pool:
        jobs = {
            case: pool.submit(in_new_process, measure, *case, bench.size(None, 1024), bench.path())
            for case in cases
        }
        try:
            figures = {case: job.result() for case, job in jobs.items()}
        finally:
            pool.shutdown(cancel_futures=True)  # Or Ctrl-C would wait for every case.
    for (name, streams, codec), (memory, disk, frame) in figures.items():
        for place, (where, value) in enumerate((("memory", memory), ("disk", disk))):
            limits = [GAME_LIMITS[codec]] if name in games else []
            if name == NOISE:
                limits = [1.02 * figures[NOISE, 1, False][place] if codec else 1.05 * frame]
            title = f"{name}, {streams} stream{'s' * (streams > 1)}, compress={codec!r}: {where}"
            yield Result(title, "bytes", {"replaydb": value, "numpy": frame}, [*map(AtMost, limits)])


def noise(steps: int) -> frames.Recording:
    """Random RGB frames in episodes of 500 steps."""
    step = np.arange(steps)
    newest, first = step + step // 500, step // 500 * 501
    obs, next_obs = (
        np.maximum(newest[:, None] + np.arange(-2, 1) + ahead, first[:, None]) for ahead in (0, 1)
    )
    pictures = np.random.default_rng(0).integers(256, size=(newest[-1] + 2, 3, 84, 84), dtype=np.uint8)
    reward, terminated = np.zeros(steps, np.float32), np.zeros(steps, bool)
    return frames.Recording(pictures, obs, next_obs, step % 4, reward, terminated, step % 500 == 499)


def measure(name: str, streams: int, codec: bool | str, count: int | None, path: Path) -> tuple[float, ...]:
    """Bytes a step in memory and on disk, and the bytes of one frame."""
    recording = noise(count or 10_000) if name == NOISE else frames.load(name)
    steps = recording.vector_steps(streams, count or len(recording)).ravel()
    blocks = in_blocks(np.arange(len(steps)))
    fields = declaration(recording, codec)

    def extend(buffer: rdb.Buffer, block: np.ndarray) -> None:
        buffer.extend(recording.rows(steps[block]), stream=block % streams)

    def compare(buffer: rdb.Buffer, every: int) -> None:
        ids = buffer.ids()
        for block in blocks[::every]:
            found = buffer.get(ids[block])
            for field, written in recording.rows(steps[block]).items():
                if found[field].dtype != written.dtype or not np.array_equal(found[field], written):
                    raise AssertionError(f"{name}: {field} differs in rows {block[0]} to {block[-1]}")

    before = settled_anonymous_bytes()
    with rdb.Buffer(len(steps), fields=fields) as buffer:
        for block in blocks:
            extend(buffer, block)
        memory = settled_anonymous_bytes() - before
        compare(buffer, every=8)
    with rdb.Buffer(len(steps), path, fields=fields) as buffer:
        for part in np.array_split(np.arange(len(blocks)), 8):
            for index in part:
                extend(buffer, blocks[index])
            buffer.checkpoint()
    disk = disk_bytes(path)
    with rdb.open(path, readonly=True) as buffer:
        compare(buffer, every=1)
    remove(path)
    return memory / len(steps), disk / len(steps), recording.frames[0].nbytes
