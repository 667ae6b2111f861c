"""Plain classes that keep rows and files as the two queue originals do, to time the drop-ins against."""

from __future__ import annotations

import copy
import pickle
import random
import threading
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np


class PlainQueues:
    """A deque of tuples per environment."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.queues: dict[int, deque[Any]] = defaultdict(lambda: deque(maxlen=size))
        self.counts: dict[int, int] = defaultdict(int)

    def add(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any, env_id: int) -> None:
        self.queues[env_id].append((state, action, reward, next_state, done))
        self.counts[env_id] = min(self.counts[env_id] + 1, self.size)

    def sample_env(self, env_id: int, batch_size: int) -> Any:
        return self.stack(random.sample(self.queues[env_id], batch_size))

    def sample_all_envs(self, batch_size: int) -> Any:
        queues = random.choices(list(self.queues.values()), k=batch_size)
        return self.stack([random.choice(queue) for queue in queues])

    def stack(self, rows: list[Any]) -> Any:
        *floats, dones = zip(*rows, strict=True)
        states, actions, rewards, next_states = (np.array(column, np.float64) for column in floats)
        return states, actions, rewards.reshape(-1, 1), next_states, np.array(dones)

    def write_buffer(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for env_id, queue in self.queues.items():
            with (folder / f"buffer_env{env_id:02d}.pkl").open("wb") as file:
                pickle.dump(queue, file)

    def read_buffers(self, folder: Path) -> None:
        for path in folder.glob("buffer_env*.pkl"):
            with path.open("rb") as file:
                self.queues[int(path.stem[-2:])] += pickle.load(file)


class CopyingQueues(PlainQueues):
    def add(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any, env_id: int) -> None:
        self.queues[env_id].append((state.copy(), action.copy(), reward, next_state.copy(), done))
        self.counts[env_id] = min(self.counts[env_id] + 1, self.size)


class PlainMemory:
    """A deque of rows behind a lock."""

    FILE = "replay_memory-bench.pkl-0"

    def __init__(self, capacity: int) -> None:
        self.rows: deque[Any] = deque(maxlen=capacity)
        self.lock = threading.Lock()

    def extend(self, rows: Any) -> None:
        with self.lock:
            self.rows.extend(rows)

    def batch_extend(self, columns: list[Any]) -> None:
        self.extend(list(map(list, zip(*columns[1:], strict=True))))

    def sample(self, size: int) -> list[Any]:
        with self.lock:
            return random.sample(self.rows, size)

    def sample_with_replacement(self, size: int) -> list[Any]:
        with self.lock:
            return random.choices(self.rows, k=size)

    def save(self, folder: Path, delete_old: bool) -> None:
        folder.mkdir(exist_ok=True)
        with (folder / self.FILE).open("wb") as file:
            pickle.dump(self.rows, file)

    def restore(self, folder: Path) -> None:
        with (folder / self.FILE).open("rb") as file:
            self.rows = pickle.load(file)


class CopyingMemory(PlainMemory):
    """Copies each row's three arrays and its info, which is the least that keeps the store private."""

    @staticmethod
    def copies(rows: Any) -> list[Any]:
        return [[s.copy(), a.copy(), r, n.copy(), d, copy.copy(info)] for s, a, r, n, d, info in rows]

    def extend(self, rows: Any) -> None:
        super().extend(self.copies(rows))

    def sample(self, size: int) -> list[Any]:
        return self.copies(super().sample(size))

    def sample_with_replacement(self, size: int) -> list[Any]:
        return self.copies(super().sample_with_replacement(size))
