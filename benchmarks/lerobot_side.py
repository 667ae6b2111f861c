"""LeRobot's half of the `cameras` section. It runs in LeRobot's own environment, without replaydb.

python lerobot_side.py FOLDER writes FOLDER/dataset from the arrays in FOLDER/steps.npz, with LeRobot's
defaults. Then, for each line of settings that it is sent, it prints the seconds that a batch takes.
"""

import itertools
import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets import video_utils
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2

FPS, EPISODE, CHUNK, BATCH = 30, 100, 16, 32


def write(folder: Path) -> None:
    steps = dict(np.load(folder / "steps.npz"))
    features = {
        name: {"dtype": "video" if own.ndim == 4 else "float32", "shape": own.shape[1:], "names": None}
        for name, own in steps.items()
    }
    dataset = LeRobotDataset.create("local/cameras", FPS, features, root=folder / "dataset")
    for t in range(len(steps["action"])):
        dataset.add_frame({name: own[t] for name, own in steps.items()} | {"task": "move"})
        if t % EPISODE == EPISODE - 1:
            dataset.save_episode()
    dataset.finalize()


def seconds_a_batch(folder: Path, backend: str, workers: int, size: list[int] | None, batches: int) -> float:
    video_utils._default_decoder_cache.clear()  # Forked workers would share its open files.
    dataset = LeRobotDataset(
        "local/cameras",
        root=folder / "dataset",
        video_backend=backend,
        return_uint8=True,
        delta_timestamps={"action": [k / FPS for k in range(CHUNK)]},
        image_transforms=size and v2.Resize(size),
    )
    warm_up = 3 * max(workers, 1)  # Which also empties what the workers have prefetched.
    order = torch.utils.data.RandomSampler(dataset, num_samples=BATCH * (2 * warm_up + batches))
    loader = iter(torch.utils.data.DataLoader(dataset, BATCH, sampler=order, num_workers=workers))
    for _ in itertools.islice(loader, warm_up):
        pass
    start = time.perf_counter()
    for batch in itertools.islice(loader, batches):
        assert batch["action"].shape[:2] == (BATCH, CHUNK)
    return (time.perf_counter() - start) / batches


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        write(Path(sys.argv[1]))
    print("ready", flush=True)
    for line in sys.stdin:
        print(seconds_a_batch(Path(sys.argv[1]), **json.loads(line)), flush=True)
