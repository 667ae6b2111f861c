"""The drop-in classes

Each in-memory class beside the plain NumPy ring or deque that it replaces, both full, through the same
calls. Observations are 17 floats and actions 6 (for each of 3 agents in `multi_agent`), and batches are
256. The rings hold 1M rows (`multi_agent`: 300,000); the deques hold 100,000 (`multi_env`: in 10
environments). A deque keeps references to the caller's arrays, which the drop-ins must not, so "copying" is
that deque with the copies added.
"""

from __future__ import annotations

import copy
import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Bench
from benchmarks.results import Ratio, Result

BATCH, OBS, ACTION, AGENTS, TASKS, ENVS = 256, 17, 6, 3, 10, 10


class PlainRing:
    """An array per field, written with `np.copyto` and sampled into torch tensors."""

    def __init__(self, capacity: int, shapes: list[tuple[int, ...]]) -> None:
        import torch

        self.as_tensor = torch.as_tensor
        self.capacity, self.idx, self.full = capacity, 0, False
        arrays = [np.empty((capacity, *shape), np.float32) for shape in shapes]
        self.obses, self.actions, self.rewards, self.next_obses, self.dones = arrays

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        np.copyto(self.obses[self.idx], obs)
        np.copyto(self.actions[self.idx], action)
        np.copyto(self.rewards[self.idx], reward)
        np.copyto(self.next_obses[self.idx], next_obs)
        np.copyto(self.dones[self.idx], done)
        self.idx = (self.idx + 1) % self.capacity
        self.full = self.full or self.idx == 0

    def draw(self, count: int) -> Any:
        return np.random.randint(0, self.capacity if self.full else self.idx, size=count)

    def gather(self, index: Any) -> list[Any]:
        arrays = (self.obses, self.actions, self.rewards, self.next_obses, self.dones)
        return [self.as_tensor(array[index], device="cpu") for array in arrays]

    def sample(self, batch_size: int, nth: int | None = None) -> Any:
        slots = self.draw(batch_size)
        return self.gather(slots if nth is None else (slots, nth))


class PlainTaskRing(PlainRing):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, [(OBS,), (ACTION,), (1,), (OBS,), (1,)])
        self.tasks = np.empty((capacity, 1), np.int64)

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, task: Any = 0) -> None:
        np.copyto(self.obses[self.idx], obs)
        np.copyto(self.actions[self.idx], action)
        np.copyto(self.rewards[self.idx], reward)
        np.copyto(self.next_obses[self.idx], next_obs)
        np.copyto(self.dones[self.idx], not done)
        np.copyto(self.tasks[self.idx], task)
        self.idx = (self.idx + 1) % self.capacity
        self.full = self.full or self.idx == 0

    def sample(self, batch_size: int = BATCH, nth: int | None = None) -> Any:
        slots = self.draw(batch_size)
        return self.gather(slots), self.as_tensor(self.tasks[slots], device="cpu")

    def sample_an_index(self, task: int, tasks: int) -> Any:
        slots = self.draw(4 * BATCH * tasks)
        slots = slots[self.tasks[slots, 0] == task][:BATCH]
        return self.gather(slots), self.as_tensor(self.tasks[slots], device="cpu")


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


class CopyingQueues(PlainQueues):
    def add(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any, env_id: int) -> None:
        self.queues[env_id].append((state.copy(), action.copy(), reward, next_state.copy(), done))
        self.counts[env_id] = min(self.counts[env_id] + 1, self.size)


class PlainMemory:
    """A deque of rows behind a lock."""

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


def compare(bench: Bench, title: str, buffers: dict[str, Any], method: str, *args: Any) -> Result:
    calls: dict[str, Callable[[], object]] = {
        name: partial(getattr(buffer, method), *args) for name, buffer in buffers.items()
    }
    targets = [Ratio([name], None if name == "copying" else 1.0) for name in buffers if name != "replaydb"]
    return Result(title, "s", bench.per_call(calls, rounds=7, turn=0.04), targets)


def floats(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def mtrl(bench: Bench) -> Iterator[Result]:
    from replaydb.compat.mtrl import ReplayBuffer

    rows = bench.size(1_000_000, 5_000)
    buffers = bench.select(
        {"replaydb": ReplayBuffer((OBS,), (1,), (ACTION,), rows, BATCH, "cpu"), "numpy": PlainTaskRing(rows)}
    )
    step = (floats(OBS), floats(ACTION), 0.5, floats(OBS), False)
    for buffer in buffers.values():
        for row in range(rows + rows // 100):
            buffer.add(*step, row % TASKS)
    yield compare(bench, "mtrl: sample", buffers, "sample")
    yield compare(bench, f"mtrl: sample_an_index of {TASKS} tasks", buffers, "sample_an_index", 3, TASKS)
    yield compare(bench, "mtrl: add", buffers, "add", *step, 3)


def multi_agent(bench: Bench) -> Iterator[Result]:
    from replaydb.compat.multi_agent import ReplayBuffer

    rows = bench.size(300_000, 5_000)
    obs, action, one = (AGENTS, OBS), (AGENTS, ACTION), (AGENTS, 1)
    buffers = bench.select(
        {
            "replaydb": ReplayBuffer(obs, action, one, one, rows, "cpu"),
            "numpy": PlainRing(rows, [obs, action, one, obs, one]),
        }
    )
    step = (floats(*obs), floats(*action), floats(*one), floats(*obs), np.zeros(one, bool))
    for buffer in buffers.values():
        for _ in range(rows + rows // 100):
            buffer.add(*step)
    yield compare(bench, "multi_agent: sample", buffers, "sample", BATCH)
    yield compare(bench, "multi_agent: sample one agent", buffers, "sample", BATCH, 1)
    yield compare(bench, "multi_agent: add", buffers, "add", *step)


def multi_env(bench: Bench) -> Iterator[Result]:
    from replaydb.compat.multi_env import MultiEnvReplayBuffer

    size = bench.size(10_000, 500)
    buffers = bench.select(
        {"replaydb": MultiEnvReplayBuffer(size), "deque": PlainQueues(size), "copying": CopyingQueues(size)}
    )
    states, action = floats(size * ENVS + ENVS, OBS).astype(np.float64), floats(ACTION)
    for buffer in buffers.values():
        for row in range(size * ENVS):
            buffer.add(states[row], action.copy(), 0.5, states[row + ENVS], False, row % ENVS)
    yield compare(bench, "multi_env: sample_env", buffers, "sample_env", 3, BATCH)
    yield compare(bench, "multi_env: sample_all_envs", buffers, "sample_all_envs", BATCH)
    yield compare(bench, "multi_env: add", buffers, "add", states[0], action, 0.5, states[1], False, 3)


def replay_memory(bench: Bench) -> Iterator[Result]:
    from replaydb.compat.replay_memory import ReplayMemory

    rows = bench.size(100_000, 2_000)
    buffers = bench.select(
        {"replaydb": ReplayMemory("bench", rows), "deque": PlainMemory(rows), "copying": CopyingMemory(rows)}
    )

    def columns(count: int, **info: float) -> list[Any]:
        states, infos = floats(count + 1, OBS), [dict(info) for _ in range(count)]
        actions, dones = floats(count, ACTION), np.zeros(count, bool)
        return [states[:-1], states[:-1], actions, floats(count), states[1:], dones, infos]

    for buffer in buffers.values():
        buffer.batch_extend(columns(rows))
    row = [column[0] for column in columns(1)[1:]]
    yield compare(bench, "replay_memory: sample", buffers, "sample", BATCH)
    yield compare(bench, "replay_memory: sample_with_replacement", buffers, "sample_with_replacement", BATCH)
    yield compare(bench, f"replay_memory: batch_extend of {BATCH}", buffers, "batch_extend", columns(BATCH))
    yield compare(bench, "replay_memory: extend by one row", buffers, "extend", [row])
    for buffer in buffers.values():
        buffer.batch_extend(columns(rows, cost=0.5))
    yield compare(bench, "replay_memory: sample, with infos", buffers, "sample", BATCH)
    batch = columns(BATCH, cost=0.5)
    yield compare(
        bench, f"replay_memory: batch_extend of {BATCH}, with infos", buffers, "batch_extend", batch
    )


def run(bench: Bench) -> Iterator[Result]:
    for section in (mtrl, multi_agent, multi_env, replay_memory):
        yield from section(bench)
