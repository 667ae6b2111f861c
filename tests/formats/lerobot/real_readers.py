"""Run by the Python that has LeRobot and robomimic: `real_readers.py READER PATH OUT JSON_OPTIONS`.

Pickles the items that their dataset classes give, as plain Python values and arrays.
"""

import json
import pickle
import sys
from pathlib import Path


def lerobot(path, every=1, **options):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/export", path, return_uint8=True, **options)
    return [dataset[k] for k in range(len(dataset) - 1, -1, -every)][::-1]


def robomimic(path, low_dim, rgb, dataset_keys=("actions", "rewards", "dones"), **options):
    from robomimic.utils import obs_utils
    from robomimic.utils.dataset import SequenceDataset

    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": low_dim, "rgb": rgb}})
    dataset = SequenceDataset(path, low_dim + rgb, dataset_keys, **options)
    return [dataset[k] for k in range(len(dataset))]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(own) for key, own in value.items()}
    return value.numpy() if hasattr(value, "numpy") else value


if __name__ == "__main__":
    reader, path, out, options = sys.argv[1:]
    items = {"lerobot": lerobot, "robomimic": robomimic}[reader](path, **json.loads(options))
    Path(out).write_bytes(pickle.dumps(list(map(plain, items))))
