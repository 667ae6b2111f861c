"""Plain classes that keep rows and files as the three ring originals do, to time the drop-ins against."""

from __future__ import annotations

import json
import pickle
import shutil
from pathlib import Path
from typing import Any

import numpy as np


class PlainItems:
    """A gzipped HDF5 file per slot, and lists of scalars that `dump` pickles."""

    TENSORS = ("image", "pcd", "image_init", "pcd_init")
    SCALARS = ("type", "action", "reward", "move_flag", "score")

    def __init__(self, root: str, max_length: int) -> None:
        import h5py

        self.open, self.root = h5py.File, Path(root)
        (self.root / "tensor_data").mkdir(parents=True)
        self.scalar_data: dict[str, Any] = {key: [] for key in self.SCALARS}
        self.scalar_data |= {"length": 0, "max_length": max_length, "point": 0}

    def path(self, slot: int) -> Path:
        return self.root / "tensor_data" / f"tensor_data-{slot}.hdf5"

    def save_data(self, item: dict[str, Any]) -> None:
        lists, slot = self.scalar_data, self.scalar_data["point"]
        with self.open(self.path(slot), "w") as file:
            for key in self.TENSORS:
                file.create_dataset(key, data=item[key], compression=4)
        for key in self.SCALARS:
            lists[key][slot : slot + 1] = [item[key]]
        lists.update(length=len(lists["type"]), point=(slot + 1) % lists["max_length"])

    def fetch_data(self, slots: Any) -> Any:
        tensors = []
        for slot in slots:
            with self.open(self.path(slot), "r") as file:
                tensors.append({key: file[key][()] for key in self.TENSORS})
        return tensors, {
            key: np.array([self.scalar_data[key][slot] for slot in slots]) for key in self.SCALARS
        }

    def dump(self) -> None:
        (self.root / "scalar_data.pkl").write_bytes(pickle.dumps(self.scalar_data))

    def load(self, other: str) -> None:
        self.scalar_data = pickle.loads(Path(other, "scalar_data.pkl").read_bytes())
        shutil.copytree(Path(other, "tensor_data"), self.root / "tensor_data", dirs_exist_ok=True)


class PlainArrays:
    """An array per field, written with `np.copyto`."""

    def __init__(self, capacity: int, layout: list[tuple[Any, Any]]) -> None:
        import torch

        self.torch, self.capacity, self.added = torch, capacity, 0
        self.arrays = [np.empty((capacity, *shape), dtype) for shape, dtype in layout]

    def put(self, *values: Any) -> None:
        slot = self.added % self.capacity
        for array, value in zip(self.arrays, values, strict=True):
            np.copyto(array[slot], value)
        self.added += 1

    def gather(self, count: int) -> list[Any]:
        slots = np.random.randint(0, min(self.added, self.capacity), count)
        return [array[slots] for array in self.arrays]


class PlainTaskRing(PlainArrays):
    """Saves the new rows in chunks, with `torch.save`. It must not wrap."""

    def __init__(self, obs: Any, task: Any, action: Any, capacity: int, batch_size: int, device: Any) -> None:
        floats = [(shape, np.float32) for shape in (obs, obs, action, (1,), (1,))]
        super().__init__(capacity, [*floats, (task, np.int64)])
        self.batch_size, self.device, self.saved = batch_size, device, 0

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, task: Any) -> None:
        self.put(obs, next_obs, action, reward, not done, task)

    def sample(self) -> list[Any]:
        return [self.torch.as_tensor(array, device=self.device) for array in self.gather(self.batch_size)]

    def save(self, folder: str, chunk: int, _: int) -> None:
        for start in range(self.saved, self.added, chunk):
            stop = min(start + chunk, self.added)
            self.torch.save([array[start:stop] for array in self.arrays], f"{folder}/{start}_{stop - 1}.pt")
        self.saved = self.added

    def load(self, folder: str) -> None:
        for path in Path(folder).iterdir():
            start = int(path.stem.partition("_")[0])
            for array, rows in zip(self.arrays, self.torch.load(path, weights_only=False), strict=True):
                array[start : start + len(rows)] = rows


class PlainAgentRing(PlainArrays):
    """Saves every slot, with `np.savez_compressed`."""

    FILES = ("state.npz", "action.npz", "reward.npz", "next_state.npz", "done.npz")

    def __init__(self, obs: Any, action: Any, reward: Any, done: Any, capacity: int, device: Any) -> None:
        super().__init__(capacity, [(shape, np.float32) for shape in (obs, action, reward, obs, done)])
        self.device = device

    add = PlainArrays.put

    def sample(self, batch_size: int, nth: Any) -> list[Any]:
        return [self.torch.as_tensor(array[:, nth], device=self.device) for array in self.gather(batch_size)]

    def save(self, root: str, step: int) -> None:
        folder = Path(root, "buffer", str(step))
        folder.mkdir(parents=True)
        for name, array in zip(self.FILES, self.arrays, strict=True):
            np.savez_compressed(folder / name, array)
        counts = {"idx": self.added % self.capacity, "size": min(self.added, self.capacity)}
        (folder / "info.txt").write_text(json.dumps(counts | {"capacity": self.capacity, "step": step}))

    def append_data(self, folder: str) -> None:
        for index, name in enumerate(self.FILES):
            with np.load(Path(folder, name)) as file:
                self.arrays[index] = np.concatenate([self.arrays[index], file["arr_0"]])
