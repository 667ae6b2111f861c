"""Two 480x640 robot cameras: size, quality, recording, and training batches beside LeRobot's.

REPLAYDB_CAMERA_VIDEOS names two videos, separated by a colon; the first 500 frames of each are used, as
five episodes. REPLAYDB_LEROBOT_PYTHON is a Python that has LeRobot, which writes them with its defaults. A
batch is 32 shuffled steps, each with both cameras as uint8, the state and 16 actions. LeRobot tries its
two backends with 0, 2 and 4 workers. The three quickest go on to the timed rounds, and the best counts. "As
imported" reads LeRobot's own packets.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np

import replaydb as rdb
from benchmarks import sides
from benchmarks.harness import Bench, Unavailable, seconds
from benchmarks.probes import disk_bytes
from benchmarks.results import AtMost, Ratio, Result

EPISODE, CHUNK, BATCH = 100, 16, 32
CAMERAS = ("observation.images.first", "observation.images.second")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "SVT_LOG": "1"}


def frames_of(video: Path, count: int) -> np.ndarray:
    with av.open(video) as file:
        return np.stack([f.to_ndarray(format="rgb24") for f in itertools.islice(file.decode(video=0), count)])


def decibels(found: Iterator[np.ndarray], frames: np.ndarray) -> float:
    """PSNR over all frames, in RGB."""
    errors = [
        np.mean((own.astype(np.float32) - frame) ** 2) for own, frame in zip(found, frames, strict=True)
    ]
    return float(10 * np.log10(255**2 / np.mean(errors)))


def recorded(path: Path, steps: dict[str, np.ndarray], **options: object) -> tuple[rdb.Buffer, float]:
    """With a checkpoint after each episode; and the steps that it took a second."""
    fields = {name: rdb.Field(**options) for name, values in steps.items() if values.ndim == 4}
    buffer, count = rdb.Buffer(None, path, fields=fields, keep=1), len(next(iter(steps.values())))

    def record() -> None:
        for t in range(count):
            buffer.add({name: values[t] for name, values in steps.items()})
            if t % EPISODE == EPISODE - 1:
                buffer.end_episode()
                buffer.checkpoint()

    return buffer, count / seconds(record)


def lerobot(folder: Path, steps: dict[str, np.ndarray]) -> contextlib.AbstractContextManager[sides.Ask]:
    folder.mkdir()
    np.savez(folder / "steps.npz", **steps)
    command = [os.environ["REPLAYDB_LEROBOT_PYTHON"], Path(__file__).with_name("lerobot_side.py"), folder]
    environment = OFFLINE | {"HF_HOME": str(folder / "home"), "PYTHONPATH": ""}
    return sides.started(command, folder / "log", environment)


def run(bench: Bench) -> Iterator[Result]:
    if missing := {"REPLAYDB_CAMERA_VIDEOS", "REPLAYDB_LEROBOT_PYTHON"} - os.environ.keys():
        raise Unavailable(f"it needs {' and '.join(sorted(missing))} to be set")
    bench, count, rng = bench.for_all(), bench.size(5, 1) * EPISODE, np.random.default_rng(0)
    videos = [Path(name) for name in os.environ["REPLAYDB_CAMERA_VIDEOS"].split(os.pathsep)]
    steps = {name: frames_of(video, count) for name, video in zip(CAMERAS, videos, strict=True)}
    steps |= {name: rng.random((count, 14), np.float32) for name in ("observation.state", "action")}
    with lerobot(folder := bench.path(), steps) as ask, contextlib.ExitStack() as stack:
        for name, video in zip(CAMERAS, videos, strict=True):
            yield from sizes(bench, video.stem, steps[name], folder / "dataset" / "videos" / name)
        buffers = {
            "as imported": stack.enter_context(rdb.import_from(folder / "dataset", bench.path(), quiet=True))
        }
        for codec in ("video", "jpeg"):
            buffers[codec], rate = recorded(bench.path(), steps, compress=codec)
            stack.enter_context(buffers[codec])
            values = {"replaydb": 1 / rate}
            yield Result(f'Recording a step of both cameras: "{codec}"', "s", values, [AtMost(1 / 60)])
        for size in (None, (224, 224)):
            yield from batches(bench, buffers, ask, size)


def sizes(bench: Bench, title: str, frames: np.ndarray, theirs: Path) -> Iterator[Result]:
    files = sorted(theirs.rglob("*.mp4"))
    their_bytes = sum(file.stat().st_size for file in files) / len(frames)
    their_quality = decibels(itertools.chain(*(frames_of(file, len(frames)) for file in files)), frames)
    for codec in ("video", "jpeg"):
        with recorded(path := bench.path(), {"camera": frames}, compress=codec)[0] as buffer:
            quality = decibels((buffer.get(row)["camera"] for row in buffer.ids()), frames)
        values = {"replaydb": disk_bytes(path) / len(frames), "LeRobot": their_bytes}
        target = Ratio(["LeRobot"], round(1 / 1.3, 3) if codec == "video" else None)
        note = f"{quality:.1f} dB, and LeRobot's {their_quality:.1f}"
        yield Result(f'A frame of {title}: "{codec}"', "B", values, [target], note=note)


def batches(
    bench: Bench, buffers: dict[str, rdb.Buffer], ask: Callable[..., float], size: tuple[int, int] | None
) -> Iterator[Result]:
    count, view = bench.size(24, 4), rdb.Offsets({"action": range(CHUNK)})

    def timed(buffer: rdb.Buffer) -> float:
        cameras = [name for name, field in buffer.fields.items() if len(field.shape) == 3]
        options = {"view": view, "replace": False, "resize": size and dict.fromkeys(cameras, size)}
        return seconds(lambda: buffer.sample(BATCH, **options), count) / count

    theirs = {
        (backend, workers): functools.partial(ask, backend=backend, workers=workers, size=size, batches=count)
        for backend in ("torchcodec", "pyav")
        for workers in (0, 2, 4)
    }
    quickest = sorted(theirs, key=lambda settings: theirs[settings](batches=count // 3))[:3]
    trials = {name: functools.partial(timed, buffer) for name, buffer in buffers.items()}
    times = bench.medians(trials | {settings: theirs[settings] for settings in quickest}, rounds=3)
    best = min(quickest, key=times.__getitem__)
    for name in buffers:
        floor = None if size else {"video": 3, "jpeg": 4}.get(name)
        values = {"replaydb": times[name], "LeRobot": times[best]}
        note = "LeRobot with {} and {} workers".format(*best) * (name == "as imported")
        title = f"A batch{' at 224x224' if size else ''}: {name}"
        yield Result(title, "s", values, [Ratio(["LeRobot"], floor)], note=note)
