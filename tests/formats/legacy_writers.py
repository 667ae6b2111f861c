"""Writes the originals' files, for histories that no stored case has."""

import json
import os
import pickle
import zipfile
from collections import deque

import h5py
import numpy as np


class Clock:
    """Stamps each file a second later than the last, or each save if `coarse`."""

    def __init__(self, coarse=False):
        self.now = 1_700_000_000
        self.coarse = coarse

    def stamp(self, path):
        self.now += not self.coarse
        os.utime(path, (self.now, self.now))


def mtrl_arrays(counters, tasks=1):
    """Rows in which `tasks` environments take turns, so that a row's successor is `tasks` later."""
    column = np.array(counters, np.float32).reshape(-1, 1)
    task = column.astype(np.int64) % tasks
    obs = column.repeat(2, axis=1)
    return [obs, obs + tasks, column, column + 0.25, np.ones_like(column), task]


def write_chunk(path, arrays):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(arrays, 2))


class MtrlWriter:
    """The original's ring and its incremental save."""

    def __init__(self, folder, capacity, chunk=0, coarse=False):
        self.folder, self.capacity, self.chunk, self.clock = folder, capacity, chunk, Clock(coarse)
        self.ring = [None] * capacity
        self.idx = self.last_save = self.counter = 0
        self.on_disk = {}
        folder.mkdir(exist_ok=True)

    def add_and_save(self, count):
        for _ in range(count):
            self.ring[self.idx] = self.counter
            self.counter += 1
            self.idx = (self.idx + 1) % self.capacity
        self.clock.now += 1
        if self.idx > self.last_save:
            self._write(self.last_save, self.idx)
        elif self.idx < self.last_save:
            self._write(self.last_save, self.capacity)
            self._write(0, self.idx)
        self.last_save = self.idx

    def _write(self, start, stop):
        step = self.chunk or self.capacity
        for first in range(start, max(stop, 1), step):
            end = min(first + step, stop)
            write_chunk(self.folder / f"{first}_{end - 1}.pt", mtrl_arrays(self.ring[first:end]))
            self.clock.stamp(self.folder / f"{first}_{end - 1}.pt")
            self.on_disk.update({slot: self.ring[slot] for slot in range(first, end)})


def item(counter, **changes):
    """An `hdf5-items` item."""
    return {
        "image": np.full((4, 4), counter, np.float32),
        "pcd": np.full((counter % 4, 3), counter, np.float32),
        "image_init": np.full((2, 2, 3), counter % 256, np.uint8),
        "pcd_init": np.full((5, 3), counter, np.float64),
        "type": counter % 3,
        "action": np.array([counter, 0.5]),
        "reward": counter + 0.25,
        "move_flag": counter % 2 == 0,
        "score": float(counter),
    } | changes


class ItemsWriter:
    """The original's ring of HDF5 files."""

    def __init__(self, folder, capacity):
        self.folder, self.clock = folder, Clock()
        self.scalars = {key: [] for key in list(item(0))[4:]} | {
            "length": 0,
            "max_length": capacity,
            "point": 0,
        }
        (folder / "tensor_data").mkdir(parents=True, exist_ok=True)

    def add(self, *items):
        for values in items:
            slot, capacity = self.scalars["point"], self.scalars["max_length"]
            path = self.folder / "tensor_data" / f"tensor_data-{slot}.hdf5"
            with h5py.File(path, "w") as file:
                for key, value in values.items():
                    if key in self.scalars:
                        self.scalars[key][slot : slot + 1] = [value]
                    else:
                        file.create_dataset(key, data=value, compression="gzip")
            self.clock.stamp(path)
            self.scalars.update(point=(slot + 1) % capacity, length=min(self.scalars["length"] + 1, capacity))

    def dump(self):
        (self.folder / "scalar_data.pkl").write_bytes(pickle.dumps(self.scalars))
        self.clock.stamp(self.folder / "scalar_data.pkl")


def write_snapshot(folder, counters, reward_shape=(2, 1), **info):
    """A `multi-agent-npz` snapshot of two agents, with a slot per counter."""
    folder.mkdir(parents=True)
    shapes = {"state": (2, 3), "next_state": (2, 3), "action": (2, 2), "reward": reward_shape, "done": (2, 1)}
    for name, shape in shapes.items():
        values = {"next_state": np.add(counters, 1), "done": np.zeros(len(counters))}.get(name, counters)
        np.savez_compressed(folder / f"{name}.npz", np.array([np.full(shape, v) for v in values], np.float32))
    (folder / "info.txt").write_text(json.dumps({"step": 1} | info))


def write_deque(path, rows, maxlen=None, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(deque(rows, maxlen), protocol))


def transition(counter, **changes):
    """A `multi-env-pickle` row."""
    state = np.full(3, counter, np.float64)
    row = {
        "state": state,
        "action": counter % 3,
        "reward": counter + 0.25,
        "next_state": state + 1,
        "done": False,
    }
    return tuple((row | changes).values())


class MakesFolder:
    """Unpickling this creates `path`, which shows that code ran."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
