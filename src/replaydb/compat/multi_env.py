"""A drop-in for the buffer that keeps one bounded queue of transitions per environment."""

import copy
import operator
import os
import random
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb.buffer import Buffer
from replaydb.compat._stores import KEEP, STORE, open_saved
from replaydb.errors import NotEnoughRows, SchemaError
from replaydb.formats._inference import Column, declare
from replaydb.formats._multi_env import FIELDS, find_files, read_queue
from replaydb.formats._source import FormatError, warn_skipped
from replaydb.formats._unpickle import DamagedFileError

__all__ = ["MultiEnvReplayBuffer"]

_Sample = tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]
# An environment id, and a column of values per field.
_Part = tuple[int, list[Collection[Any]]]


class MultiEnvReplayBuffer:
    """Holds the newest `buffer_size_per_env` transitions of each integer environment id.

    With `preload=True` it reads the folder `path_preload`. `buffers` and `elem_for_buffer` are copies, made
    on each access.
    """

    def __init__(self, buffer_size_per_env: int, **kwargs: Any) -> None:
        self.size_per_env = self.buffer_size_per_env = buffer_size_per_env
        self._start_empty()
        if kwargs.get("preload"):
            self.read_buffers(kwargs["path_preload"])

    def _start_empty(self) -> None:
        self._buffer = Buffer(None, partition_capacity=self.size_per_env, keep=KEEP)
        self._columns = {name: Column(nest=False) for name in FIELDS}
        # Ids are consecutive within a partition, so the newest and the count give them all.
        self._newest: dict[int, int] = {}
        self._narrow_floats: list[tuple[int, np.dtype[Any]]] = []

    @property
    def buffers(self) -> defaultdict[int, deque[tuple[Any, ...]]]:
        queues: defaultdict[int, deque[tuple[Any, ...]]] = defaultdict(
            lambda: deque(maxlen=self.size_per_env)
        )
        for env_id, columns in _parts(self._buffer):
            queues[env_id].extend(zip(*columns, strict=True))
        return queues

    @property
    def elem_for_buffer(self) -> defaultdict[int, int]:
        return defaultdict(int, {int(env_id): rows for env_id, rows in self._buffer.partitions.items()})

    def add(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any, env_id: int) -> None:
        """Copies one transition in. A full queue drops its oldest."""
        if type(env_id) is not int:
            env_id = _as_id(env_id)
        row = state, action, reward, next_state, done
        try:
            # A buffer would round a wider float to fit, where the original keeps it.
            for index, dtype in self._narrow_floats:
                if row[index].dtype != dtype:
                    break
            else:
                if self._newest:
                    self._newest[env_id] = self._buffer.add(
                        state=state,
                        action=action,
                        reward=reward,
                        next_state=next_state,
                        done=done,
                        partition=env_id,
                    )
                    return
        except (SchemaError, AttributeError):
            pass
        self._extend(env_id, [[np.asarray(v) if hasattr(v, "__array__") else v] for v in row])

    def sample_env(self, env_id: int, batch_size: int) -> _Sample:
        """States, actions, rewards, next states and dones of one environment, without replacement."""
        env_id = _as_id(env_id)
        rows = self._buffer.partitions.get(env_id, 0)
        if rows < max(batch_size, 1):
            raise NotEnoughRows(f"Environment {env_id} has {rows} rows, too few for a batch of {batch_size}.")
        end = self._newest[env_id] + 1
        return self._gather(np.array(random.sample(range(end - rows, end), batch_size), np.int64))

    def sample_all_envs(self, batch_size: int) -> _Sample:
        """The same, with replacement. Each row picks an environment uniformly, then a row in it."""
        sizes = self._buffer.partitions
        if not sizes:
            raise IndexError("The buffer has no environments yet. Add rows before sampling.")
        rows = np.array([sizes[env_id] for env_id in self._newest])
        newest = np.array(list(self._newest.values()))
        draws = np.frombuffer(random.randbytes(16 * batch_size), "<i8").reshape(2, batch_size)
        envs = draws[0] % len(rows)
        return self._gather(newest[envs] - draws[1] % rows[envs])

    def write_buffer(self, path: str | os.PathLike[str]) -> None:
        """Checkpoints every environment, together, into `path/replaydb`."""
        self._buffer.save(Path(path).expanduser() / STORE, overwrite=True)

    def read_buffers(self, path: str | os.PathLike[str], from_scratch: bool = False) -> None:
        """Appends what `write_buffer` saved, or else the original's files. `from_scratch` replaces."""
        folder = Path(path).expanduser()
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no folder {folder} to read from.")
        print(f"Reading buffers from {folder}")
        if (saved := open_saved(folder / STORE)) is not None:
            with saved as buffer:
                parts = list(_parts(buffer))
        else:
            parts = _read_pickles(folder)
        if from_scratch:
            self._start_empty()
        self._make_room(parts)
        for env_id, columns in parts:
            self._append(env_id, columns)
        print(f"Read {sum(len(columns[0]) for _, columns in parts)} rows")

    def _gather(self, ids: NDArray[np.int64]) -> _Sample:
        batch = self._buffer.get(ids)
        state, action, reward, next_state = (np.asarray(batch[name], np.float64) for name in FIELDS[:4])
        reward = reward[:, None] if reward.ndim == 1 else reward.reshape(len(ids), -1)
        return state, action, reward, next_state, np.asarray(batch["done"])

    def _extend(self, env_id: int, columns: list[Collection[Any]]) -> None:
        before = vars(self).copy()
        try:
            self._make_room([(env_id, columns)])
            self._append(env_id, columns)
        except BaseException:
            vars(self).update(before)
            raise

    def _make_room(self, parts: Iterable[_Part]) -> None:
        """Widens the fields to hold `parts` unchanged, since the original takes rows of any type or shape."""
        widened = copy.deepcopy(self._columns)
        for _, columns in parts:
            for column, values in zip(widened.values(), columns, strict=True):
                column.observe(values)
        fields = declare(widened)
        if self._newest and fields == declare(self._columns):
            return
        old, self._columns = self._buffer, widened
        self._buffer = Buffer(None, fields=fields, partition_capacity=self.size_per_env, keep=KEEP)
        self._newest = {}
        dtypes = [np.dtype(fields[name].dtype) for name in FIELDS]
        self._narrow_floats = [(index, dtype) for index, dtype in enumerate(dtypes) if dtype.char in "efF"]
        for env_id, columns in _parts(old):
            self._append(env_id, columns)

    def _append(self, env_id: int, columns: list[Collection[Any]]) -> None:
        rows = {name: self._columns[name].pack(values) for name, values in zip(FIELDS, columns, strict=True)}
        self._newest[env_id] = int(self._buffer.extend(rows, partition=env_id)[-1])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffer": list(_parts(self._buffer))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_empty()
        for env_id, columns in state["_buffer"]:
            self._extend(env_id, columns)


def _as_id(env_id: Any) -> int:
    try:
        return operator.index(env_id)
    except TypeError:
        raise TypeError(f"env_id must be an integer, not {env_id!r}. Number the environments.") from None


def _parts(buffer: Buffer) -> Iterator[_Part]:
    for env_id in buffer.partitions:
        batch = buffer.get(buffer.ids(env_id))
        yield _as_id(env_id), [batch[name] for name in FIELDS]


def _read_pickles(folder: Path) -> list[_Part]:
    files = find_files(folder)
    queues = {}
    for env_id, path in files.items():
        try:
            queues[env_id] = read_queue(path)
        except (DamagedFileError, OSError) as error:
            warn_skipped(path, error)
    if files and not queues:
        raise FormatError(f"None of the buffer_env<id>.pkl files in {folder} can be read.")
    return [(env_id, list(zip(*queue, strict=True))) for env_id, queue in queues.items() if queue]
