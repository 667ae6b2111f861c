"""A drop-in for the buffer that keeps one bounded queue of transitions per environment."""

import logging
import operator
import os
import random
import threading
from collections import defaultdict, deque
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.table.table import MAX_PARTITIONS
from replaydb._values import as_count, from_tensor
from replaydb.compat._one_at_a_time import one_at_a_time
from replaydb.compat._queue import Queue, all_numbers, copies, stacked_floats
from replaydb.compat._saved_queues import SavedQueues
from replaydb.compat._stores import KEEP, STORE, open_saved
from replaydb.errors import CapacityError, NotEnoughRows, SchemaError
from replaydb.formats._legacy.multi_env import FIELDS, checked_queue, find_files
from replaydb.formats._pickles import unpickle
from replaydb.formats._pickles.unpickle import DamagedFileError
from replaydb.formats._source import FormatError, warn_skipped

__all__ = ["MultiEnvReplayBuffer"]

logger = logging.getLogger("replaydb")

_Sample = tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]


class MultiEnvReplayBuffer:
    """Holds the newest `buffer_size_per_env` transitions of each integer environment id.

    Of the `kwargs`, `preload=True` makes it read the folder `path_preload`, and `allow_pickle` is passed on
    to that read. See docs/migration.md#multi_env.
    """

    def __init__(self, buffer_size_per_env: int, **kwargs: Any) -> None:
        self.size_per_env = self.buffer_size_per_env = buffer_size_per_env
        self._rows, self._files_lock = self._no_rows(), threading.Lock()
        if kwargs.get("preload"):
            trust = {"allow_pickle": True} if kwargs.get("allow_pickle") else {}
            self.read_buffers(kwargs["path_preload"], **trust)

    def _no_rows(self) -> SavedQueues:
        size = self.buffer_size_per_env
        capacity = None if size is None else as_count(size, "buffer_size_per_env", 0)
        return SavedQueues(capacity, lambda length: FIELDS, partitioned=True)

    @property
    def buffers(self) -> defaultdict[int, deque[tuple[Any, ...]]]:
        """A copy of each environment's transitions, by its id, made on each access."""
        new_deque = partial(deque[tuple[Any, ...]], maxlen=self._rows.capacity)
        filled = self._rows.filled().items()
        return defaultdict(new_deque, {env_id: new_deque(copies(q.since(0)[1])) for env_id, q in filled})

    @property
    def elem_for_buffer(self) -> defaultdict[int, int]:
        """A copy of each environment's count of transitions, by its id, made on each access."""
        return defaultdict(int, {env_id: len(queue) for env_id, queue in self._rows.filled().items()})

    def add(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any, env_id: int) -> None:
        """Copies in `state`, `action`, `reward`, `next_state` and `done`, for the environment `env_id`.

        A full queue drops its oldest transition.
        """
        row = state, action, reward, next_state, done
        if not all_numbers(row):
            row = _checked(row)
        if type(env_id) is not int or (queue := self._rows.queues.get(env_id)) is None:
            queue = self._queue(_as_id(env_id))
        queue.append(row)

    def _queue(self, env_id: int) -> Queue:
        if (queue := self._rows.queues.get(env_id)) is not None:
            return queue
        plain_name(env_id, "env_id")
        if len(self._rows.queues) >= MAX_PARTITIONS:
            raise CapacityError(f"A buffer can save at most {MAX_PARTITIONS:,} environments. Use a second.")
        return self._rows.queue(env_id)

    def sample_env(self, env_id: int, batch_size: int) -> _Sample:
        """Draws `batch_size` transitions of the environment `env_id`, without replacement.

        They come as states, actions, rewards, next states and dones.
        """
        queue = self._rows.queues.get(env_id if isinstance(env_id, float) else _as_id(env_id), Queue(0))
        if len(queue) < batch_size:
            raise NotEnoughRows(
                f"Environment {env_id} has {len(queue)} rows, too few for a batch of {batch_size}."
            )
        return _stacked(queue.drawn(batch_size))

    def sample_all_envs(self, batch_size: int) -> _Sample:
        """Draws `batch_size` transitions with replacement. Each picks an environment evenly, then a row."""
        count = max(operator.index(batch_size), 0)
        if not count:
            return _stacked([])
        if not (queues := list(self._rows.filled().values())):
            raise IndexError("The buffer has no environments yet. Add rows before sampling.")
        draws = np.frombuffer(random.randbytes(16 * count), "<i8").reshape(2, count)
        envs = draws[0] % len(queues)
        sizes = np.array(list(map(len, queues)), np.int64)[envs]
        positions = sizes - 1 - draws[1] % sizes
        return _stacked([queues[env][at] for env, at in zip(envs.tolist(), positions.tolist(), strict=True)])

    def write_buffer(self, path: str | os.PathLike[str]) -> None:
        """Checkpoints all environments into `replaydb` under `path`. With no rows it writes nothing."""
        folder = Path(path).expanduser()
        with one_at_a_time(self._files_lock):
            if not self._rows.filled():
                folder.mkdir(parents=True, exist_ok=True)
                if (folder / STORE).exists() or find_files(folder):
                    logger.warning("the buffer is empty, so the rows saved in %s are kept", folder)
            elif not self._rows.add_to(folder / STORE):
                self._rows.save_whole(folder / STORE, KEEP)

    def read_buffers(
        self, path: str | os.PathLike[str], from_scratch: bool = False, allow_pickle: bool = False
    ) -> None:
        """Appends what `write_buffer` saved in `path`, or else the original's files there.

        With `from_scratch`, they replace the contents. Values that are not plain data or tensors need
        `allow_pickle`, which can run any code.
        """
        folder = Path(path).expanduser()
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no folder {folder} to read from.")
        print(f"Reading buffers from {folder}")
        with one_at_a_time(self._files_lock):
            rows = self._no_rows() if from_scratch else self._rows
            if (saved := open_saved(folder / STORE)) is not None:
                with saved:
                    rows.read(saved, folder / STORE, allow_pickle)
                    count = len(saved)
            else:
                by_env = _read_pickles(folder, allow_pickle)
                for env_id, transitions in by_env.items():
                    rows.queue(env_id).adopt(transitions)
                count = sum(map(len, by_env.values()))
            self._rows = rows
        print(f"Read {count} rows")

    def __getstate__(self) -> dict[str, Any]:
        rows = {env_id: queue.since(0)[1] for env_id, queue in self._rows.filled().items()}
        return vars(self) | {"_rows": rows, "_files_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # replaydb 1.0.0 pickled a column per field.
        rows = {env_id: zip(*columns, strict=True) for env_id, columns in vars(self).pop("_buffer", ())}
        self._rows, self._files_lock = self._no_rows(), threading.Lock()
        for env_id, transitions in state.get("_rows", rows).items():
            self._rows.queue(env_id).extend(transitions)


def _as_id(env_id: Any) -> int:
    try:
        return int(operator.index(env_id))
    except TypeError:
        raise TypeError(f"env_id must be an integer, not {env_id!r}. Number the environments.") from None


def _as_numbers(value: Any) -> Any:
    """Tensors and the like as arrays, which are quicker to copy and to stack. Anything else as it is."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, np.generic | int | float):
        return value
    if hasattr(value, "__array__"):
        return from_tensor(value)
    return float(value) if hasattr(value, "__float__") else value


def _checked(row: tuple[Any, ...]) -> Any:
    row = tuple(map(_as_numbers, row))
    for name, value in zip(FIELDS, row, strict=True):
        if not isinstance(value, Collection | np.generic | int | float | complex | None):
            raise SchemaError(
                f"The {name} is of type {type(value).__name__}, which cannot be sampled. Pass numbers."
            )
    return row


def _stacked(rows: list[Any]) -> _Sample:
    state, action, reward, next_state = (stacked_floats(rows, index) for index in range(4))
    reward = reward[:, None] if reward.ndim == 1 else reward.reshape(len(rows), -1)
    return state, action, reward, next_state, np.array([row[4] for row in rows])


def _read_pickles(folder: Path, allow_pickle: bool) -> dict[int, list[Any]]:
    files = find_files(folder)
    queues = {}
    for env_id, path in files.items():
        try:
            with path.open("rb") as file:
                queue = unpickle.load_or_trust(file, path.stat().st_size, path, allow_pickle, instances=False)
            rows = map(tuple, checked_queue(queue))
            queues[env_id] = [row if all_numbers(row) else tuple(map(_as_numbers, row)) for row in rows]
        except (DamagedFileError, OSError) as error:
            warn_skipped(path, error)
    if files and not queues:
        raise FormatError(f"None of the buffer_env<id>.pkl files in {folder} can be read.")
    return queues
