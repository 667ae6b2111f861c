"""A drop-in for the in-memory ring whose fields have the agent on their first axis."""

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb.buffer import Buffer
from replaydb.compat._ring import ArrayRing
from replaydb.compat._stores import STORE, open_saved
from replaydb.errors import CorruptionError
from replaydb.formats._importing import fill
from replaydb.formats._multi_agent import holds_snapshot, open_snapshot, snapshot_folders
from replaydb.formats._source import FormatError, Source, warn_skipped
from replaydb.formats._unpickle import DamagedFileError

__all__ = ["ReplayBuffer"]


class ReplayBuffer(ArrayRing):
    """A ring of float32 rows. Every shape includes the agent axis.

    `obses`, `next_obses`, `actions`, `rewards` and `dones` are read-only copies, made on each access.
    """

    _LARGE = ("obs", "action", "next_obs")

    def __init__(
        self,
        obs_shape: Sequence[int],
        action_shape: Sequence[int],
        reward_shape: Sequence[int],
        dones_shape: Sequence[int],
        capacity: int,
        device: Any,
    ) -> None:
        shapes = {
            "obs": obs_shape,
            "action": action_shape,
            "reward": reward_shape,
            "next_obs": obs_shape,
            "done": dones_shape,
        }
        super().__init__(capacity, device, {name: (shape, np.float32) for name, shape in shapes.items()})

    @property
    def obses(self) -> NDArray[np.float32]:
        return self._by_slot("obs")

    @property
    def next_obses(self) -> NDArray[np.float32]:
        return self._by_slot("next_obs")

    @property
    def actions(self) -> NDArray[np.float32]:
        return self._by_slot("action")

    @property
    def rewards(self) -> NDArray[np.float32]:
        return self._by_slot("reward")

    @property
    def dones(self) -> NDArray[np.float32]:
        return self._by_slot("done")

    def __len__(self) -> int:
        return len(self._buffer)

    def add(
        self, obs: ArrayLike, action: ArrayLike, reward: ArrayLike, next_obs: ArrayLike, dones: ArrayLike
    ) -> None:
        """Copies one row in, with broadcasting."""
        if self._direct:
            reward_cell, done_cell = self._cells["reward"], self._cells["done"]
            try:
                np.copyto(reward_cell, reward)
                np.copyto(done_cell, dones)
                self._newest = self._buffer.add(
                    obs=obs, action=action, reward=reward_cell, next_obs=next_obs, done=done_cell
                )
                return
            except (TypeError, ValueError):
                pass
        self._add_checked(obs, action, reward, next_obs, dones)

    def sample(self, batch_size: int, nth: int | None = None) -> tuple[Any, ...]:
        """Tensors of observations, actions, rewards, next observations and dones, for agent `nth` or all."""
        if nth is not None:
            for name, cell in self._cells.items():
                if not (cell.ndim and -len(cell) <= nth < len(cell)):
                    raise IndexError(
                        f"{name} has shape {cell.shape}, with no agent {nth} on its first axis. "
                        "Give it a value per agent, or sample with nth=None."
                    )
        batch = self._buffer.get(self._ids(self._draw_slots(batch_size)))
        arrays = [batch[name] for name in self._cells]
        return tuple(self._tensors(arrays if nth is None else [array[:, nth].copy() for array in arrays]))

    def save(self, root_dir: str | os.PathLike[str], step: int | str) -> None:
        """Writes a snapshot to `root_dir/buffer/<step>/replaydb`."""
        label = step if isinstance(step, str) else str(operator.index(step))
        if label in ("", "..", STORE) or Path(label).name != label:
            raise ValueError(f"The step {step!r} cannot name a folder. Use an integer.")
        store = Path(root_dir).expanduser() / "buffer" / label / STORE
        self._buffer.save(store, meta={"first_slot": self._first_slot()}, overwrite=True)

    def load(self, root_dir: str | os.PathLike[str], step: int | str | None = None) -> None:
        """Replaces the contents with the newest rows that fit, from `step` or the highest complete one."""
        folders = [
            folder
            for folder in snapshot_folders(Path(root_dir).expanduser())
            if (os.path.isdir(folder / STORE) or holds_snapshot(folder))
            and (step is None or folder.name == str(step))
        ]
        if not folders:
            which = "snapshot" if step is None else f"snapshot of step {step}"
            raise FileNotFoundError(f"There is no {which} in {Path(root_dir) / 'buffer'}.")
        if not any(_read(folder, self._replace) for folder in folders):
            raise FormatError(f"{root_dir} holds no complete snapshot.")

    def append_data(self, dir_path: str | os.PathLike[str]) -> None:
        """Adds the rows of the snapshot held directly in `dir_path`, oldest first."""
        folder = Path(dir_path).expanduser()
        if not ((folder / STORE).is_dir() or holds_snapshot(folder)):
            raise FileNotFoundError(f"There is no snapshot directly in {folder}. Give a step's folder.")
        if not _read(folder, self._append):
            raise FormatError(f"The snapshot in {folder} is not complete.")

    def _append(self, source: Buffer | Source) -> None:
        if isinstance(source, Source):
            staged = self._empty_buffer()
            fill(staged, source)
            source = staged
        self._buffer.merge(source)
        self._newest = self._buffer.stats()["added"] - 1


def _read(folder: Path, take: Callable[[Buffer | Source], None]) -> bool:
    """Hands the snapshot in `folder` to `take`, or warns that it is damaged and returns False."""
    try:
        if (saved := open_saved(folder / STORE)) is not None:
            with saved as buffer:
                take(buffer)
        elif holds_snapshot(folder):
            with open_snapshot(folder) as source:
                take(source)
        else:
            raise DamagedFileError("its save did not finish")
    except (CorruptionError, DamagedFileError) as error:
        warn_skipped(folder, error)
        return False
    return True
