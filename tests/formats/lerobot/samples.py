"""The datasets that the real LeRobot wrote, and ways to change them."""

import json
import zipfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import replaydb as rdb
from replaydb.formats._columns import flatten
from tests.formats.lerobot.pictures import SHAPE, picture

LENGTHS = [7, 4, 6]
TASKS = ["lift the cup", "öffne die Tür", "lift the cup"]
ROWS = list(range(sum(LENGTHS)))
TOP, WRIST, STILL = (f"observation/images/{name}" for name in ("top", "wrist", "still"))


def unpacked(version, folder):
    with zipfile.ZipFile(Path(__file__).with_name(f"{version}.zip")) as archive:
        archive.extractall(folder / version)
    return folder / version


def rows_of(rows, fields=None):
    """By flat name, an episode after another."""
    return flatten(rows.get(np.concatenate([episode.ids for episode in rows.episodes()]), fields=fields))


def videos_of(root, camera="top"):
    return sorted(path for path in root.rglob("*.mp4") if f"images.{camera}" in str(path))


def packets_of(*paths):
    found = []
    for path in paths:
        with av.open(path) as box:
            found += [bytes(packet) for packet in box.demux(video=0) if packet.size]
    return found


def frames_of(*paths):
    found = []
    for path in paths:
        with av.open(path) as box:
            found += [frame.to_ndarray(format="rgb24") for frame in box.decode(video=0)]
    return np.array(found)


def write_video(path, numbers, codec="libx264", **options):
    with av.open(path, "w", options={"movflags": "faststart"}) as box:
        stream = box.add_stream(codec, rate=10, options=options or {"g": "2"})
        stream.height, stream.width = SHAPE[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for number in numbers:
            box.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number), format="rgb24")))
        box.mux(stream.encode(None))


def change_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_column(path, name, change):
    table = pq.read_table(path)
    values = pa.array(change(table[name].to_pylist()), table[name].type)
    pq.write_table(table.set_column(table.column_names.index(name), name, values), path)


def recorded(path=None, compress="video", lengths=LENGTHS, shape=SHAPE):
    """Demonstrations as a user records them: two cameras, and no reward or flag."""
    buf, row = rdb.Buffer(None, path, fields={"obs/images": rdb.Field(compress=compress)}), 0
    for number, length in enumerate(lengths):
        for _ in range(length):
            images = {"top": picture(row, shape), "wrist": picture(100 + row, shape)}
            obs = {"images": images, "state": np.full(3, row, np.float32)}
            buf.add(obs=obs, action=np.full(2, row + 0.5, np.float32))
            row += 1
        buf.end_episode(attrs={"task": TASKS[number % 3], "success": number != 1})
    return buf


def stuttering(seed):
    """From a camera that is slower than the control loop, and once stands still for long."""
    rng, buf = (
        np.random.default_rng(seed),
        rdb.Buffer(None, fields={"obs/images": rdb.Field(compress="video")}),
    )
    noise = rng.integers(0, 40, (24, *SHAPE), np.uint8)
    for number in np.repeat(range(24), [1, 40, *rng.integers(1, 4, 22)]):
        buf.add(obs={"images": {"top": picture(number) + noise[number]}}, action=number)
        if rng.random() < 0.05:
            buf.end_episode(attrs={"task": "wait"})
    buf.annotate(buf.episodes()[-1], task="wait")
    return buf
