"""Made-up transitions for Stable-Baselines3's buffers, and a way to compare what two buffers sample."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from replaydb.integrations.sb3 import ReplayBuffer

BOX = spaces.Box(-5, 5, (3,), np.float32)


def adapter(path, size=50, **options):
    return ReplayBuffer(size, BOX, BOX, path=path, **options)


def filled(path, steps=10, **options):
    result = adapter(path, **options)
    fill([result], steps)
    return result


def draw(space, count):
    return concatenate(space, [space.sample() for _ in range(count)], create_empty_array(space, count))


def fill(buffers, steps, seed=0):
    """Gives each buffer the same steps, with terminations and time limits, as the algorithms would."""
    obs_space, action_space, count = buffers[0].observation_space, buffers[0].action_space, buffers[0].n_envs
    rng = np.random.default_rng(seed)
    obs_space.seed(seed)
    action_space.seed(seed)
    current = [obs_space.sample() for _ in range(count)]
    for _ in range(steps):
        following = [obs_space.sample() for _ in range(count)]
        done = rng.random(count) < 0.25
        infos = [{"TimeLimit.truncated": bool(ended and rng.random() < 0.5)} for ended in done]
        action, reward = draw(action_space, count), rng.normal(0, 5, count)
        for buffer in buffers:
            obs, next_obs = (
                concatenate(obs_space, items, create_empty_array(obs_space, count))
                for items in (current, following)
            )
            buffer.add(obs, next_obs, action, reward, done, infos)
        current = [obs_space.sample() if ended else obs for obs, ended in zip(following, done, strict=True)]


def tensors(samples):
    """Every tensor of a batch, by name."""
    result = {}
    for name, value in samples._asdict().items():
        if isinstance(value, dict):
            result |= {f"{name}/{key}": member for key, member in value.items()}
        elif value is not None:
            result[name] = value
    return result


def distinct_rows(samples):
    named = tensors(samples)
    columns = [named[name].reshape(len(samples.rewards), -1).double() for name in sorted(named)]
    return torch.cat(columns, dim=1).unique(dim=0)


def assert_same_samples(ours, theirs, env=None):
    """Draws enough to see every transition of a small buffer, and compares the two sets."""
    np.random.seed(0)
    actual, expected = ours.sample(1500, env), theirs.sample(1500, env)
    assert type(actual) is type(expected)
    actual_kinds, expected_kinds = (
        {name: (tensor.shape, tensor.dtype, tensor.device) for name, tensor in tensors(samples).items()}
        for samples in (actual, expected)
    )
    assert actual_kinds == expected_kinds
    actual, expected = distinct_rows(actual), distinct_rows(expected)
    # Sums of rewards may round differently, so each row is matched to its nearest.
    distances = torch.cdist(actual, expected, p=float("inf"))
    assert distances.min(dim=0).values.max() < 1e-5
    assert distances.min(dim=1).values.max() < 1e-5
