"""Each library behind the same few calls, set up in the quickest way found for it.

`adder` converts its rows to the library's own input type beforehand, so that conversion is never timed.
"""

from __future__ import annotations

import logging
import os
import pickle
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import replaydb as rdb
from benchmarks.baselines import PackedRing, Ring
from benchmarks.data import Rows, steps_of, transitions
from benchmarks.harness import seconds


class Contender:
    """A buffer of `capacity` transitions that saves to `path`."""

    buffer: Any
    # The file or folder is the buffer's working storage, not only a copy of it.
    lives_at_path = False

    def __init__(self, capacity: int, path: Path) -> None:
        self.capacity, self.path = capacity, path

    def create(self, **options: Any) -> Contender:
        """Makes the empty buffer, and returns self."""
        raise NotImplementedError

    def fill(self, rows: Rows) -> None:
        """Replaces all that the buffer holds with `capacity` rows."""
        self.buffer.extend(rows)

    def adder(self, rows: Rows) -> Callable[[], None]:
        """A call that adds the rows one at a time."""
        buffer, steps = self.buffer, steps_of(rows)

        def add() -> None:
            for obs, action, reward, next_obs, done in steps:
                buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)

        return add

    def sampler(self, count: int) -> Callable[[], object]:
        buffer = self.buffer
        return lambda: buffer.sample(count)

    def save(self) -> None:
        raise NotImplementedError

    def load(self) -> None:
        raise NotImplementedError

    def contents(self) -> Rows:
        """All rows, oldest first."""
        raise NotImplementedError

    def close(self) -> None:
        self.buffer = None


class Replaydb(Contender):
    lives_at_path = True

    def create(self, **options: Any) -> Contender:
        self.buffer = rdb.Buffer(self.capacity, self.path, seed=0, save_on_close=False, **options)
        return self

    def save(self) -> None:
        self.buffer.checkpoint()

    def load(self, verify: bool = True) -> None:
        self.buffer = rdb.open(self.path, verify=verify)

    def contents(self) -> Rows:
        return dict(self.buffer.get(self.buffer.ids()))

    def close(self) -> None:
        self.buffer.close()


class Numpy(Contender):
    """Saves with `np.save` to a temporary file, which it then renames."""

    ring = Ring

    def create(self, **options: Any) -> Contender:
        self.buffer = self.ring(self.capacity, transitions(1))
        return self

    def save(self) -> None:
        with open(f"{self.path}.tmp", "wb") as file:
            for column in self.buffer.columns.values():
                np.save(file, column)
        os.replace(file.name, self.path)

    def load(self) -> None:
        self.create()
        with open(self.path, "rb") as file:
            self.buffer.columns = {name: np.load(file) for name in self.buffer.columns}

    def contents(self) -> Rows:
        return self.buffer.columns


class NumpyViews(Numpy):
    ring = PackedRing


class Sb3(Contender):
    """Saves and loads as `save_replay_buffer` and `load_replay_buffer` do."""

    def __init__(self, capacity: int, path: Path) -> None:
        from stable_baselines3.common import buffers, save_util

        super().__init__(capacity, path.with_suffix(".pkl"))
        self.buffers, self.save_util = buffers, save_util

    def create(self, kind: Any = None, **options: Any) -> Contender:
        from gymnasium.spaces import Box

        spaces = Box(0, 1, (17,), np.float32), Box(0, 1, (6,), np.float32)
        self.buffer = (kind or self.buffers.ReplayBuffer)(self.capacity, *spaces, device="cpu", **options)
        return self

    def contents(self) -> Rows:
        names = {"obs": "observations", "action": "actions", "reward": "rewards", "done": "dones"}
        names["next_obs"] = "next_observations"
        arrays = {name: getattr(self.buffer, theirs) for name, theirs in names.items()}
        return {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}

    def fill(self, rows: Rows) -> None:
        for name, array in self.contents().items():
            array[:] = rows[name][: len(array)]
        self.buffer.timeouts[:] = 0
        self.buffer.full = True

    def adder(self, rows: Rows) -> Callable[[], None]:
        buffer, envs = self.buffer, self.buffer.n_envs
        names = ("obs", "next_obs", "action", "reward", "done")
        columns = (rows[name].reshape(-1, envs, *rows[name].shape[1:]) for name in names)
        steps, infos = list(zip(*columns, strict=True)), [{"TimeLimit.truncated": False}] * envs

        def add() -> None:
            for obs, next_obs, action, reward, done in steps:
                buffer.add(obs, next_obs, action, reward, done, infos)

        return add

    def save(self) -> None:
        self.save_util.save_to_pkl(self.path, self.buffer)

    def load(self) -> None:
        self.buffer = self.save_util.load_from_pkl(self.path)


class Cpprb(Contender):
    def __init__(self, capacity: int, path: Path) -> None:
        import cpprb

        super().__init__(capacity, path.with_suffix(".npz"))
        self.cpprb = cpprb

    def create(self, kind: Any = None, **options: Any) -> Contender:
        fields = {name: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for name, a in transitions(1).items()}
        self.buffer = (kind or self.cpprb.ReplayBuffer)(self.capacity, fields, **options)
        return self

    def fill(self, rows: Rows) -> None:
        self.buffer.add(**rows)

    def save(self) -> None:
        self.buffer.save_transitions(str(self.path))

    def load(self) -> None:
        self.create().buffer.load_transitions(str(self.path))

    def contents(self) -> Rows:
        return self.buffer.get_all_transitions()


class Tianshou(Contender):
    """Saves with pickle, which its manual offers beside `save_hdf5`."""

    def __init__(self, capacity: int, path: Path) -> None:
        from tianshou import data

        super().__init__(capacity, path)
        self.data = data

    def create(self, kind: Any = None, **options: Any) -> Contender:
        self.buffer = (kind or self.data.ReplayBuffer)(self.capacity, **options)
        return self

    def batch(self, rows: Rows) -> Any:
        renamed = {"obs": rows["obs"], "act": rows["action"], "rew": rows["reward"]}
        flags = {"terminated": rows["done"], "truncated": np.zeros_like(rows["done"]), "done": rows["done"]}
        return self.data.Batch(**renamed, **flags, obs_next=rows["next_obs"], copy=True)

    def fill(self, rows: Rows) -> None:
        self.buffer.set_batch(self.batch(rows))
        self.buffer._size = self.capacity  # As its own `from_data` does.

    def adder(self, rows: Rows) -> Callable[[], None]:
        return call_on_each(self.buffer.add, list(self.batch(rows)))

    def save(self) -> None:
        with open(self.path, "wb") as file:
            pickle.dump(self.buffer, file, pickle.HIGHEST_PROTOCOL)

    def load(self) -> None:
        with open(self.path, "rb") as file:
            self.buffer = pickle.load(file)

    def contents(self) -> Rows:
        rows = self.buffer[np.arange(len(self.buffer))]
        return {
            "obs": rows.obs,
            "action": rows.act,
            "reward": rows.rew,
            "next_obs": rows.obs_next,
            "done": rows.done,
        }


class Torchrl(Contender):
    """The plain ReplayBuffer over TensorDicts, which is quicker than TensorDictReplayBuffer or dicts."""

    def __init__(self, capacity: int, path: Path) -> None:
        import tensordict
        from torchrl import data

        logging.getLogger("torchrl").setLevel(logging.ERROR)
        super().__init__(capacity, path)
        self.data, self.tensordict = data, tensordict

    def storage(self) -> Any:
        return self.data.LazyTensorStorage(self.capacity)

    def create(self, **options: Any) -> Contender:
        self.buffer = self.data.ReplayBuffer(storage=self.storage(), **options)
        return self

    def batch(self, rows: Rows) -> Any:
        return self.tensordict.TensorDict(rows, [len(rows["obs"])])

    def fill(self, rows: Rows) -> None:
        self.buffer.extend(self.batch(rows))

    def adder(self, rows: Rows) -> Callable[[], None]:
        return with_best_threads(call_on_each(self.buffer.add, list(self.batch(rows).unbind(0))))

    def sampler(self, count: int) -> Callable[[], object]:
        return with_best_threads(super().sampler(count))

    def save(self) -> None:
        self.buffer.dumps(self.path)

    def load(self) -> None:
        self.create().buffer.loads(self.path)

    def contents(self) -> Rows:
        return {name: tensor.numpy() for name, tensor in self.buffer.storage[:].items()}


class TorchrlMapped(Torchrl):
    """Rows live in files under the path it saves to, so saving copies no rows and loading reads none."""

    lives_at_path = True

    def storage(self) -> Any:
        return self.data.LazyMemmapStorage(self.capacity, scratch_dir=self.path / "storage", existsok=True)


def with_best_threads(call: Callable[[], Any]) -> Callable[[], Any]:
    """A call that uses PyTorch, on one thread or on every core, whichever turns out to be quicker for it."""
    import torch

    def on(threads: int) -> Callable[[], Any]:
        def run() -> Any:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            return call()

        return run

    choices = on(1), on(len(os.sched_getaffinity(0)))
    return min(choices, key=lambda run: statistics.median(seconds(run) for _ in range(5)))


def call_on_each(function: Callable[[Any], object], items: list[Any]) -> Callable[[], None]:
    def call() -> None:
        for item in items:
            function(item)

    return call


PEERS = {"sb3": Sb3, "cpprb": Cpprb, "tianshou": Tianshou, "torchrl": Torchrl}
IN_MEMORY = {"replaydb": Replaydb, "numpy": Numpy, "views": NumpyViews, **PEERS}
SAVING = {"replaydb": Replaydb, "numpy": Numpy, **PEERS, "mapped": TorchrlMapped}


def filled(kind: type[Contender], rows: Rows, path: Path, /, **options: Any) -> Contender:
    """A full buffer that holds exactly these rows."""
    contender = kind(len(rows["obs"]), path).create(**options)
    contender.fill(rows)
    return contender
