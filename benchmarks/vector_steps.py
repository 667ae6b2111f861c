"""Steps like those of a legged robot, in 1,024 environments."""

from __future__ import annotations

import numpy as np

ENVS, BATCH, CAPACITY = 1024, 8192, 1024 * 1024
QUICK_CAPACITY = 32 * 1024


def vector_steps(count: int) -> dict[str, np.ndarray]:
    """As `[count, ENVS, ...]`. Each follows on from the one before, and the first from the last."""
    rng = np.random.default_rng(0)
    obs = rng.random((count, ENVS, 48), np.float32)
    return {
        "obs": obs,
        "action": rng.random((count, ENVS, 12), np.float32),
        "reward": rng.random((count, ENVS), np.float32),
        "next_obs": np.roll(obs, -1, axis=0),
        "terminated": rng.random((count, ENVS)) < 0.002,
        "truncated": rng.random((count, ENVS)) < 0.001,
    }
