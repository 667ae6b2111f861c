"""Replay buffers as a careful researcher writes them in NumPy, with no checks and no locks."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.data import Rows


class Ring:
    """An array per field, `Generator.integers` and `take`. `example` is some rows, for shapes and dtypes."""

    def __init__(self, capacity: int, example: Rows, seed: int = 0) -> None:
        self.capacity, self.size, self.head = capacity, 0, 0
        self.rng = np.random.default_rng(seed)
        self.columns = self.allocate(example)
        self.obs, self.action, self.reward, self.next_obs, self.done = self.columns.values()

    def allocate(self, example: Rows) -> Rows:
        return {name: np.zeros((self.capacity, *a.shape[1:]), a.dtype) for name, a in example.items()}

    def add(self, obs: Any, action: Any, reward: float, next_obs: Any, done: bool) -> None:
        slot = self.head
        self.obs[slot] = obs
        self.action[slot] = action
        self.reward[slot] = reward
        self.next_obs[slot] = next_obs
        self.done[slot] = done
        self.head = (slot + 1) % self.capacity
        if self.size < self.capacity:
            self.size += 1

    def extend(self, rows: Rows) -> None:
        start, count = self.head, len(rows["done"])
        room = self.capacity - start
        for name, column in self.columns.items():
            if count <= room:
                column[start : start + count] = rows[name]
            else:
                column[start:], column[: count - room] = rows[name][:room], rows[name][room:]
        self.head = (start + count) % self.capacity
        self.size = min(self.size + count, self.capacity)

    def gather(self, slots: np.ndarray) -> Rows:
        return {name: column.take(slots, axis=0) for name, column in self.columns.items()}

    def sample(self, count: int) -> Rows:
        return self.gather(self.rng.integers(self.size, size=count))


class PackedRing(Ring):
    """All fields in one record array. A batch is one `take`, and its fields are strided views of that."""

    def allocate(self, example: Rows) -> Rows:
        record = np.dtype([(name, a.dtype, a.shape[1:]) for name, a in example.items()], align=True)
        self.records = np.zeros(self.capacity, record)
        self.raw = self.records.view(np.uint8).reshape(self.capacity, -1)
        return {name: self.records[name] for name in example}

    def gather(self, slots: np.ndarray) -> Rows:
        records = self.raw.take(slots, axis=0).view(self.records.dtype)[..., 0]
        return {name: records[name] for name in self.columns}

    def sample(self, count: int) -> Rows:
        return self.gather((self.rng.random(count) * self.size).astype(np.intp))


class Tasks:
    """Balanced batches from a ring whose slots are divided among tasks, `sizes[t]` to task t."""

    def __init__(self, ring: Ring, sizes: np.ndarray) -> None:
        self.ring, self.sizes, self.offsets = ring, sizes, np.cumsum(sizes) - sizes

    def sample(self, count: int) -> Rows:
        rng = self.ring.rng
        # Cycling through a shuffled list gives each task its share, and the remainder to tasks at random.
        tasks = rng.permutation(len(self.sizes))[None].repeat(-(-count // len(self.sizes)), 0).ravel()[:count]
        slots = self.offsets[tasks] + (rng.random(count) * self.sizes[tasks]).astype(np.intp)
        return {**self.ring.gather(slots), "task": tasks}


class Priorities:
    """Prioritized batches from a ring, with a binary sum tree walked for the whole batch at once."""

    def __init__(self, ring: Ring, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6) -> None:
        self.ring, self.alpha, self.beta, self.eps = ring, alpha, beta, eps
        self.depth = (ring.capacity - 1).bit_length()
        self.tree = np.zeros(2 << self.depth)
        self.left, self.right = self.tree[0::2], self.tree[1::2]

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        nodes = slots + (1 << self.depth)
        self.tree[nodes] = (priorities + self.eps) ** self.alpha
        for _ in range(self.depth):
            nodes >>= 1
            self.tree[nodes] = self.left[nodes] + self.right[nodes]

    def sample(self, count: int) -> Rows:
        mass = self.ring.rng.random(count) * self.tree[1]
        nodes = np.ones(count, np.intp)
        for _ in range(self.depth):
            left = self.left[nodes]
            go_right = mass >= left
            mass -= left * go_right
            nodes += nodes + go_right
        weights = self.tree[nodes] ** -self.beta
        slots = nodes - (1 << self.depth)
        return {**self.ring.gather(slots), "slots": slots, "weights": weights / weights.max()}


def n_step_batch(ring: Ring, count: int, n: int, gamma: float) -> Rows:
    """Returns over up to n steps of one environment, stopping at `done` or the newest row."""
    first = ring.rng.integers(ring.size, size=count)
    last, newest = first, (ring.head - 1) % ring.capacity
    reward, discount = ring.reward.take(first), np.full(count, gamma, np.float32)
    for _ in range(n - 1):
        goes_on = ~ring.done.take(last) & (last != newest)
        last = (last + goes_on) % ring.capacity
        reward += discount * ring.reward.take(last) * goes_on
        discount[goes_on] *= gamma
    done = ring.done.take(last)
    discount[done] = 0
    obs, action, next_obs = ring.obs.take(first, 0), ring.action.take(first, 0), ring.next_obs.take(last, 0)
    return {
        "obs": obs,
        "action": action,
        "reward": reward,
        "next_obs": next_obs,
        "done": done,
        "discount": discount,
    }


def window_batch(ring: Ring, count: int, length: int) -> Rows:
    """Windows within one episode: draws starts, and rejects those whose window would cross an end."""
    oldest, found = ring.head - ring.size, []
    while sum(map(len, found)) < count:
        starts = oldest + ring.rng.integers(ring.size - length + 1, size=2 * count)
        slots = starts[:, None] + np.arange(length)
        found.append(slots[~ring.done.take(slots[:, :-1], mode="wrap").any(axis=1)])
    return ring.gather(np.concatenate(found)[:count] % ring.capacity)


class FrameRing:
    """Stacked pixels kept as single frames. An episode's first stack must repeat one frame."""

    def __init__(self, capacity: int, frame_shape: tuple[int, ...], depth: int, seed: int = 0) -> None:
        self.capacity, self.depth, self.size, self.head, self.frame_head = capacity, depth, 0, 0, 0
        self.rng = np.random.default_rng(seed)
        # A step brings two frames at most: one of its own, and one if it begins an episode.
        self.frames = np.empty((2 * capacity + depth, *frame_shape), np.uint8)
        self.stacks = np.zeros((capacity, depth + 1), np.intp)
        self.action, self.reward = np.zeros(capacity, np.int64), np.zeros(capacity, np.float32)
        self.done = np.zeros(capacity, bool)
        self.recent: list[int] = []

    def push(self, frame: np.ndarray) -> int:
        slot = self.frame_head
        self.frames[slot] = frame
        self.frame_head = (slot + 1) % len(self.frames)
        return slot

    def add(self, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, done: bool) -> None:
        slot = self.head
        stack = [*(self.recent or [self.push(obs[-1])] * self.depth), self.push(next_obs[-1])]
        self.stacks[slot], self.action[slot], self.reward[slot], self.done[slot] = stack, action, reward, done
        self.recent = [] if done else stack[1:]
        self.head = (slot + 1) % self.capacity
        self.size = min(self.size + 1, self.capacity)

    def sample(self, count: int, views: bool = False) -> Rows:
        """With `views`, obs and next_obs overlap in one array, which saves copying their common frames."""
        slots = self.rng.integers(self.size, size=count)
        stacks = self.stacks.take(slots, axis=0)
        if views:
            both = self.frames.take(stacks, axis=0)
            obs, next_obs = both[:, :-1], both[:, 1:]
        else:
            obs, next_obs = self.frames.take(stacks[:, :-1], axis=0), self.frames.take(stacks[:, 1:], axis=0)
        action, reward, done = self.action.take(slots), self.reward.take(slots), self.done.take(slots)
        return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "done": done}
