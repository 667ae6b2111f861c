"""The rows that most sections use: a MuJoCo-sized transition of 165 bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

Rows = dict[str, np.ndarray]

EPISODE = 250
ROW_BYTES = 17 * 4 + 6 * 4 + 4 + 17 * 4 + 1


def transitions(count: int, envs: int = 1, seed: int = 0) -> Rows:
    """Random rows in which row i comes from environment `i % envs`.

    Within an episode each `obs` is the environment's previous `next_obs`, and the first rows follow the last
    in the same way, so the same rows can be added again and again.
    """
    rng = np.random.default_rng(seed)
    step, env = np.divmod(np.arange(count), envs)
    done = (step + env + 1) % EPISODE == 0
    obs = rng.random((count, 17), np.float32)
    next_obs = np.roll(obs, -envs, axis=0)
    next_obs[done] = rng.random((done.sum(), 17), np.float32)
    action, reward = rng.random((count, 6), np.float32), rng.random(count, np.float32)
    return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "done": done}


def priorities(count: int) -> np.ndarray:
    return np.random.default_rng(0).exponential(size=count)


def steps_of(rows: Rows) -> list[tuple[Any, ...]]:
    """(obs, action, reward, next_obs, done) as a training loop has them: arrays, a float and a bool."""
    reward, done = rows["reward"].tolist(), rows["done"].tolist()
    return list(zip(rows["obs"], rows["action"], reward, rows["next_obs"], done, strict=True))


def fill(buffer: Any, count: int, **options: Any) -> None:
    """Extends a replaydb buffer by `count` rows, 10,000 at a time."""
    block = transitions(min(count, 10_000))
    for start in range(0, count, 10_000):
        buffer.extend({name: values[: count - start] for name, values in block.items()}, **options)
