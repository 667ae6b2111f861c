"""A drop-in for the in-memory ring whose fields have the agent on their first axis."""

import operator
import os
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._store.disk.scratch import Scratch
from replaydb._store.local.checkpoint import Checkpoint
from replaydb.buffer import Buffer
from replaydb.compat._array_ring import ArrayRing, row_count
from replaydb.compat._links import link_checkpoint
from replaydb.compat._one_at_a_time import one_at_a_time
from replaydb.compat._ring import live_ids
from replaydb.compat._stores import KEEP, STORE, holds_rows, open_saved
from replaydb.errors import CorruptionError
from replaydb.formats._legacy.multi_agent import holds_snapshot, open_snapshot, snapshot_folders
from replaydb.formats._pickles.unpickle import DamagedFileError
from replaydb.formats._source import FormatError, Source, warn_skipped

__all__ = ["ReplayBuffer"]


class ReplayBuffer(ArrayRing):
    """A ring of float32 rows, in which every shape has the agents first. See docs/migration.md#multi_agent.

    Args:
        obs_shape: The shape of one row's observations.
        action_shape: The shape of its actions.
        reward_shape: The shape of its rewards.
        dones_shape: The shape of its flags.
        capacity: The most rows held. With 0, `load` takes the snapshot's capacity, and `append_data` grows it
            to hold every row.
        device: The torch device of the samples.
    """

    _LARGE = ("obs", "action", "next_obs")
    _grows = False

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
        self._grows = not capacity

    @property
    def obses(self) -> NDArray[np.float32]:
        """A read-only copy of the observations by slot, made on each access."""
        return self._by_slot("obs")

    @property
    def next_obses(self) -> NDArray[np.float32]:
        """A read-only copy of the next observations by slot, made on each access."""
        return self._by_slot("next_obs")

    @property
    def actions(self) -> NDArray[np.float32]:
        """A read-only copy of the actions by slot, made on each access."""
        return self._by_slot("action")

    @property
    def rewards(self) -> NDArray[np.float32]:
        """A read-only copy of the rewards by slot, made on each access."""
        return self._by_slot("reward")

    @property
    def dones(self) -> NDArray[np.float32]:
        """A read-only copy of the flags by slot, made on each access."""
        return self._by_slot("done")

    def __len__(self) -> int:
        return len(self._buffer)

    def add(
        self, obs: ArrayLike, action: ArrayLike, reward: ArrayLike, next_obs: ArrayLike, dones: ArrayLike
    ) -> None:
        """Copies in a row of `obs`, `action`, `reward`, `next_obs` and `dones`, with broadcasting."""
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

    def sample(self, batch_size: int, nth: Any = None) -> tuple[Any, ...]:
        """Draws `batch_size` rows, as tensors of observations, actions, rewards, next observations and dones.

        `nth` indexes the agent axis. An integer drops that axis, and a sequence or a slice keeps it. None or
        an empty sequence takes every agent.
        """
        arrays = self._at_slots(self._draw_slots(batch_size))
        if _picks_agents(nth):
            nth = list(nth) if isinstance(nth, Sequence) else nth  # A tuple would index several axes.
            arrays = [_of_agents(*field, nth) for field in zip(self._cells, arrays, strict=True)]
        return tuple(self._tensors(arrays))

    def save(self, root_dir: str | os.PathLike[str], step: float | str) -> None:
        """Writes a compressed snapshot of this `step` under `root_dir`, to `buffer/<step>/replaydb`."""
        try:
            label = str(operator.index(step))  # type: ignore[arg-type]
        except TypeError:
            label = str(step)
        if label in ("", "..", STORE) or Path(label).name != label:
            raise ValueError(f"The step {step!r} cannot name a folder. Use an integer.")
        folder = Path(root_dir).expanduser() / "buffer" / label
        if len(self) or not (holds_snapshot(folder) or holds_rows(folder / STORE)):
            self._save(folder / STORE)

    def load(self, root_dir: str | os.PathLike[str], step: float | str | None = None) -> None:
        """Replaces the contents with the newest rows that fit, from a snapshot under `root_dir`.

        That is the snapshot of `step`, or else the highest complete one. An empty snapshot is taken only if
        no other has rows.
        """
        folders = [
            folder
            for folder in snapshot_folders(Path(root_dir).expanduser())
            if (os.path.isdir(folder / STORE) or holds_snapshot(folder))
            and (step is None or folder.name == str(step))
        ]
        if not folders:
            which = "snapshot" if step is None else f"snapshot of step {step}"
            raise FileNotFoundError(f"There is no {which} in {Path(root_dir) / 'buffer'}.")
        empty_capacity = None
        for folder in folders:
            try:
                with _opened(folder) as source:
                    capacity = (source.capacity or 0) if self._grows else self._capacity
                    if row_count(source):
                        return self._replace(source, capacity)
                    empty_capacity = empty_capacity or capacity
            except (CorruptionError, DamagedFileError) as error:
                warn_skipped(folder, error)
        if empty_capacity is None:
            raise FormatError(f"{root_dir} holds no complete snapshot.")
        self._adopt(self._empty_buffer(empty_capacity))

    def append_data(self, dir_path: str | os.PathLike[str]) -> None:
        """Adds the rows of the snapshot held directly in `dir_path`, oldest first."""
        folder = Path(dir_path).expanduser()
        if not ((folder / STORE).is_dir() or holds_snapshot(folder)):
            raise FileNotFoundError(f"There is no snapshot directly in {folder}. Give a step's folder.")
        try:
            with _opened(folder, needs_info=False) as source:
                self._append(source)
        except (CorruptionError, DamagedFileError) as error:
            raise FormatError(f"The snapshot in {folder} is not complete: {error}") from error

    def _append(self, source: Buffer | Source) -> None:
        rows = row_count(source)
        capacity = max(self._capacity, len(self) + rows) if self._grows else self._capacity
        added = self._read(source, capacity)  # Damage shows here, before anything changes.
        with one_at_a_time(self._files_lock):
            if not len(self):
                self._adopt(added, rows % (capacity or 1))
                return
            if capacity != self._capacity:
                self._buffer.resize(capacity)
                self._adopt(self._buffer)
            self._copy_newest(added, self._buffer, rows)
            self._newest = live_ids(self._buffer).stop - 1

    def _save_whole(self, store: Path, meta: dict[str, int]) -> Checkpoint:
        """Only the copy is compressed, so that `add` and `sample` do not pay for it."""
        fields = {name: replace(field, compress="small") for name, field in self._fields().items()}
        store.parent.mkdir(parents=True, exist_ok=True)
        with (
            Scratch(store.parent) as scratch,
            Buffer(
                self._capacity or None, scratch.path, fields=fields, keep=KEEP, save_on_close=False
            ) as copy,
        ):
            self._copy_newest(self._buffer, copy, len(self))
            copy.checkpoint(meta)
            return link_checkpoint(copy, store)


def _picks_agents(nth: Any) -> bool:
    """The original takes every agent for whatever is false. That is right for all but the number 0."""
    if isinstance(nth, Sized) and getattr(nth, "ndim", None) != 0:
        return len(nth) > 0
    return nth is not None and nth is not False and nth is not np.False_


def _of_agents(name: str, batch: NDArray[Any], nth: Any) -> NDArray[Any]:
    try:
        agents = np.arange(batch.shape[1], dtype=np.int64)
        chosen = agents[nth]
    except IndexError as error:
        raise IndexError(
            f"{name} has shape {batch.shape[1:]}, with no agent {nth} on its first axis. "
            "Give it a value per agent, or sample with nth=None."
        ) from error
    return batch if np.array_equal(chosen, agents) else batch.take(chosen, axis=1)


def _opened(folder: Path, *, needs_info: bool = True) -> AbstractContextManager[Buffer | Source]:
    """The snapshot in `folder`. Damage to the original's files may show only as their rows are read."""
    saved = open_saved(folder / STORE)
    if holds_snapshot(folder) and not saved:  # An empty store hides nothing.
        return open_snapshot(folder, check_first=False, needs_info=needs_info)
    if saved is None:
        raise DamagedFileError("its save did not finish")
    return saved
