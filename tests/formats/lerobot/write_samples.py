"""Writes the samples beside it, with the real LeRobot: `python write_samples.py FOLDER`.

LeRobot 0.7.1 wrote `v3.zip`, and 0.3.3 wrote `v2.zip`.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from lerobot.datasets import lerobot_dataset
from pictures import SHAPE, picture

LENGTHS = 7, 4, 6
TASKS = "lift the cup", "öffne die Tür", "lift the cup"
AXES = ["height", "width", "channels"]
IS_V3 = lerobot_dataset.CODEBASE_VERSION.startswith("v3")


def frame_at(row, is_last):
    frame = {
        "observation.images.top": picture(row),
        "observation.images.wrist": picture(100 + row),
        "observation.images.still": picture(200 + row),
        "observation.state": np.full(3, row, np.float32),
        "observation.pose": np.full((2, 2), row, np.float64),
        "action": np.full(2, row + 0.5, np.float32),
        "next.reward": np.array([row], np.float32),
        "next.done": np.array([is_last]),
        "note": f"row {row}",
    }
    if IS_V3:
        frame["observation.images.depth"] = np.full((*SHAPE[:2], 1), 500 + 100 * row, np.uint16)
        frame["observation.images.range"] = np.full((4, 6, 1), 0.25 * row, np.float32)
    return frame


def feature(key, value):
    if isinstance(value, str):
        return {"dtype": "string", "shape": (1,), "names": None}
    if "images" not in key:
        return {"dtype": value.dtype.name, "shape": value.shape, "names": None}
    dtype = "image" if key.endswith(("still", "range")) else "video"
    depth = {"info": {"is_depth_map": True}} if value.shape[2] == 1 else {}
    return {"dtype": dtype, "shape": value.shape, "names": AXES, **depth}


def write(root):
    features = {key: feature(key, value) for key, value in frame_at(0, False).items()}
    features["action"]["names"] = ["left", "right"]
    dataset = lerobot_dataset.LeRobotDataset.create("local/sample", 10, features, root, robot_type="toy")
    row = 0
    for length, task in zip(LENGTHS, TASKS, strict=True):
        for step in range(length):
            frame = frame_at(row, step == length - 1)
            dataset.add_frame(frame | {"task": task}) if IS_V3 else dataset.add_frame(frame, task)
            row += 1
        dataset.save_episode()
    if IS_V3:
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch, "sample"))
        shutil.make_archive(f"{sys.argv[1]}/{'v3' if IS_V3 else 'v2'}", "zip", Path(scratch, "sample"))
