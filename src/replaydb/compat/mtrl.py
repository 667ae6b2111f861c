"""A drop-in for the in-memory multi-task ring that returns torch batches."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from replaydb._values import from_tensor
from replaydb.buffer import Buffer
from replaydb.compat._array_ring import ArrayRing
from replaydb.compat._one_at_a_time import one_at_a_time
from replaydb.compat._stores import STORE, open_saved
from replaydb.errors import NotEnoughRows, SchemaError
from replaydb.formats._legacy import mtrl
from replaydb.formats._pickles.unpickle import DamagedFileError

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["ReplayBuffer", "ReplayBufferSample"]

_ZERO, _ONE = np.zeros(1, np.float32), np.ones(1, np.float32)


@dataclass(slots=True)
class ReplayBufferSample:
    """A batch of float32 tensors, with the rows on the first axis.

    Attributes:
        env_obs: The observations.
        action: The actions.
        reward: The rewards.
        next_env_obs: The next observations.
        not_done: 0 where the episode ended, and otherwise 1.
        task_obs: The tasks, as int64.
        buffer_index: The rows' slots.
    """

    env_obs: "Tensor"
    action: "Tensor"
    reward: "Tensor"
    next_env_obs: "Tensor"
    not_done: "Tensor"
    task_obs: "Tensor"
    buffer_index: Any


class ReplayBuffer(ArrayRing):
    """A ring of transitions, each with its task. See docs/migration.md#mtrl.

    Args:
        env_obs_shape: The shape of one observation.
        task_obs_shape: The shape of one task's description.
        action_shape: The shape of one action.
        capacity: The most rows held.
        batch_size: The rows in each sample.
        device: The torch device of the samples.
        obs_dtype: By default, observations are float32 if they have one dimension, and otherwise uint8.
    """

    _LARGE = ("env_obs", "action", "next_env_obs")

    def __init__(
        self,
        env_obs_shape: Sequence[int],
        task_obs_shape: Sequence[int],
        action_shape: Sequence[int],
        capacity: int,
        batch_size: int,
        device: Any,
        *,
        obs_dtype: DTypeLike | None = None,
    ) -> None:
        if obs_dtype is None:
            obs_dtype = np.float32 if len(env_obs_shape) == 1 else np.uint8
        layout: dict[str, tuple[Any, DTypeLike]] = {
            "env_obs": (env_obs_shape, obs_dtype),
            "action": (action_shape, np.float32),
            "reward": ((1,), np.float32),
            "next_env_obs": (env_obs_shape, obs_dtype),
            "not_done": ((1,), np.float32),
            "task_obs": (task_obs_shape, np.int64),
        }
        super().__init__(capacity, device, layout)
        self.batch_size = batch_size
        self.last_save = 0

    @property
    def env_obses(self) -> NDArray[Any]:
        """A read-only copy of the observations by slot, made on each access."""
        return self._by_slot("env_obs")

    @property
    def next_env_obses(self) -> NDArray[Any]:
        """A read-only copy of the next observations by slot, made on each access."""
        return self._by_slot("next_env_obs")

    @property
    def actions(self) -> NDArray[np.float32]:
        """A read-only copy of the actions by slot, made on each access."""
        return self._by_slot("action")

    @property
    def rewards(self) -> NDArray[np.float32]:
        """A read-only copy of the rewards by slot, made on each access."""
        return self._by_slot("reward")

    @property
    def not_dones(self) -> NDArray[np.float32]:
        """A read-only copy of the `not_done` flags by slot, made on each access."""
        return self._by_slot("not_done")

    @property
    def task_obs(self) -> NDArray[np.int64]:
        """A read-only copy of the tasks by slot, made on each access."""
        return self._by_slot("task_obs")

    def is_empty(self) -> bool:
        """Whether it has no rows."""
        return len(self._buffer) == 0

    def reset(self) -> None:
        """Removes every row."""
        self._adopt(self._empty_buffer(self._capacity))
        self.last_save = 0

    def add(
        self,
        env_obs: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        next_env_obs: ArrayLike,
        done: Any,
        task_obs: ArrayLike,
    ) -> None:
        """Copies in a row of `env_obs`, `action`, `reward`, `next_env_obs`, `done` and `task_obs`.

        Values are broadcast to their field's shape, and cast within their kind.
        """
        if self._direct:
            reward_cell, task_cell = self._cells["reward"], self._cells["task_obs"]
            try:
                np.copyto(reward_cell, reward)
                np.copyto(task_cell, task_obs)
                self._newest = self._buffer.add(
                    env_obs=env_obs,
                    action=action,
                    reward=reward_cell,
                    next_env_obs=next_env_obs,
                    not_done=_ZERO if done else _ONE,
                    task_obs=task_cell,
                )
                return
            except (TypeError, ValueError, OverflowError):
                pass
        self._add_checked(env_obs, action, reward, next_env_obs, not done, task_obs)

    def sample(self, index: Any = None) -> ReplayBufferSample:
        """`batch_size` rows drawn with replacement by `np.random`, or the slots in any NumPy `index`."""
        if index is not None:
            return self._batch(self._at_index(index), index)
        slots = self._draw_slots(self.batch_size)
        return self._batch(self._at_slots(slots), slots)

    def sample_an_index(self, index: int, total_number_of_environments: int) -> ReplayBufferSample:
        """`batch_size` rows, with replacement, of the task whose `task_obs` starts with `index`.

        `total_number_of_environments` sets how many slots are tried first, as in the original.
        """
        draws = self._draw_slots(4 * self.batch_size * total_number_of_environments)
        tasks, index = self._task_by_slot(), from_tensor(index).item()
        slots = draws[tasks[draws] == index][: self.batch_size]
        if missing := self.batch_size - len(slots):
            own = np.flatnonzero(tasks == index)
            if not len(own):
                present = np.unique(tasks)[:50].tolist()
                raise NotEnoughRows(f"The buffer has no row of task {index}. Its tasks include {present}.")
            slots = np.concatenate([slots, own[np.random.randint(0, len(own), missing)]])
        return self._batch(self._at_slots(slots), slots)

    def save(self, save_dir: str | os.PathLike[str], size_per_chunk: int, num_samples_to_save: int) -> None:
        """Checkpoints into the folder `replaydb` in `save_dir`.

        `num_samples_to_save` is -1 for all rows, or else how many to choose by `np.random`. Saving all rows
        writes only those that the folder lacks, and saving none writes nothing. `size_per_chunk` has no
        effect.
        """
        if num_samples_to_save < -1:
            raise ValueError(
                f"num_samples_to_save must be a count, or -1 for all; got {num_samples_to_save}."
            )
        store = Path(save_dir).expanduser() / STORE
        rows = len(self._buffer) if num_samples_to_save == -1 else min(num_samples_to_save, len(self._buffer))
        if not rows:
            store.parent.mkdir(parents=True, exist_ok=True)
            return
        if rows < len(self._buffer):
            self._buffer.reseed(int(np.random.randint(2**31)))
            with one_at_a_time(self._files_lock):
                self._buffer.save(store, rows=rows, overwrite=True)
        else:
            self._save(store)
        self.last_save = self.idx
        print(f"Saved {rows} rows of the replay buffer to {store}")

    def load(self, save_dir: str | os.PathLike[str]) -> None:
        """Replaces the contents with the newest rows that fit, from a save or old chunks in `save_dir`."""
        folder = Path(save_dir).expanduser()
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no folder {folder} to load from.")
        if saved := open_saved(folder / STORE):  # An empty one hides nothing.
            with saved:
                self._replace(saved, self._capacity)
        elif mtrl.IMPORTER.detect(folder):
            self._load_chunks(folder)
        else:
            print(f"Found no replay buffer to load in {folder}")
            return
        self.last_save = self.idx
        print(f"Loaded {len(self._buffer)} rows of the replay buffer from {folder}")

    def _load_chunks(self, folder: Path) -> None:
        try:
            self._replace(mtrl.read_unchecked(folder), self._capacity)
        except (DamagedFileError, SchemaError, OSError):  # Read them all first, and leave out the bad ones.
            with mtrl.open_source(folder) as source:
                self._replace(source, self._capacity)

    def delete_from_filesystem(self, dir_to_delete_from: str | os.PathLike[str]) -> None:
        """Removes everything inside `dir_to_delete_from`, whoever wrote it. Failures are printed."""
        # Unlike `Path.iterdir`, `listdir` does not take "" for the working directory.
        for path in [Path(dir_to_delete_from, name) for name in os.listdir(dir_to_delete_from)]:
            try:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            except OSError as error:
                print(f"Failed to delete {path}. Reason: {error}")

    def _adopt(self, buffer: Buffer, first_slot: int = 0) -> None:
        super()._adopt(buffer, first_slot)
        self._tasks: NDArray[np.int64] | None = None
        self._tasks_until = 0

    def _task_by_slot(self) -> NDArray[np.int64]:
        """An index for `sample_an_index`, brought up to date here so that `add` does not pay for it."""
        if self._tasks is None:
            self._tasks = np.zeros(self._capacity, np.int64)
        end, rows = self._newest + 1, len(self._buffer)
        if self._tasks_until < end:
            ids = np.arange(max(self._tasks_until, end - rows), end, dtype=np.int64)
            tasks = self._buffer.get(ids, fields=["task_obs"])["task_obs"].reshape(len(ids), -1)[:, 0]
            self._tasks[(ids - self._id_at_slot_zero) % self._capacity] = tasks
            self._tasks_until = end
        return self._tasks[:rows]

    def _batch(self, arrays: list[NDArray[Any]], index: Any) -> ReplayBufferSample:
        obs, action, reward, next_obs, not_done, task = self._tensors(arrays)
        # Pixels are widened after the move, so that a quarter of the bytes reach the device.
        return ReplayBufferSample(obs.float(), action, reward, next_obs.float(), not_done, task, index)

    def _misfit(self, name: str, reason: object) -> str:
        hint = " For another dtype, pass obs_dtype= to the constructor." if name.endswith("env_obs") else ""
        return super()._misfit(name, reason) + hint
