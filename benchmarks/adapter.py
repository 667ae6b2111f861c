"""replaydb's Stable-Baselines3 buffer beside the stock one, on 1M transitions and on images.

Both are built, filled and called as Stable-Baselines3's algorithms do it, and both return torch tensors.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from benchmarks.contenders import Contender, Sb3, filled
from benchmarks.data import EPISODE, ROW_BYTES, Rows, transitions
from benchmarks.harness import Bench
from benchmarks.probes import plain_copy
from benchmarks.results import Ratio, Result

SIDE = 84
# Name: channels of a frame, frames in a stack, and whether the channels come last.
IMAGES = {
    "grey": (1, 1, False),
    "4 grey": (1, 4, False),
    "3 RGB": (3, 3, False),
    "RGB, channels last": (3, 1, True),
    "4 grey, channels last": (1, 4, True),
    "3 RGB, channels last": (3, 3, True),
}


def run(bench: Bench) -> Iterator[Result]:
    yield from vectors(bench)
    yield from images(bench)


def vectors(bench: Bench) -> Iterator[Result]:
    for envs, n_steps in ((1, 1), (16, 1), (16, 3)):
        setting = f"{envs} environment{'s' * (envs > 1)}"
        buffers = pair(bench, transitions(bench.size(1_000_000, 16_000), envs), envs, n_steps)
        calls = {name: buffer.sampler(256) for name, buffer in buffers.items()}
        values = bench.per_call({**calls, "floor": plain_copy(256 * ROW_BYTES)})
        yield Result(f"{n_steps}-step sample(256), {setting}", "s", values, [Ratio(["sb3"], 2)])
        if n_steps == 1:
            episode = transitions(EPISODE * envs, envs, seed=1)
            calls = {name: buffer.adder(episode) for name, buffer in buffers.items()}
            values = bench.per_call({**calls, "floor": plain_copy(envs * ROW_BYTES, EPISODE)}, 5, turn=0.2)
            per_step = {name: value / EPISODE for name, value in values.items()}
            yield Result(f"add, {setting}", "s", per_step, [Ratio(["sb3"])])
        if "replaydb" in buffers:
            buffers["replaydb"].buffer.close()


def pair(bench: Bench, rows: Rows, envs: int, n_steps: int) -> dict[str, Contender]:
    from stable_baselines3.common.buffers import NStepReplayBuffer

    from replaydb.integrations.sb3 import ReplayBuffer

    options = {"n_envs": envs, **({"n_steps": n_steps, "gamma": 0.99} if n_steps > 1 else {})}
    buffers = {}
    if bench.wants("replaydb"):
        ours = Sb3(len(rows["obs"]), bench.path()).create(ReplayBuffer, path=bench.path(), **options)
        ours.adder(rows)()
        buffers["replaydb"] = ours
    if bench.wants("sb3"):
        stock = NStepReplayBuffer if n_steps > 1 else None
        buffers["sb3"] = filled(Sb3, rows, bench.path(), kind=stock, **options)
    return buffers


def images(bench: Bench) -> Iterator[Result]:
    """The adapter's default storage is never to sample more slowly than the stock buffer."""
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import ReplayBuffer as Stock

    from replaydb.integrations.sb3 import ReplayBuffer

    steps = bench.size(3000, 100)
    rest = np.zeros(1), np.zeros(1), np.zeros(1, bool), [{}]
    for view in (sprites, texture, noise):
        for name, (channels, depth, channels_last) in IMAGES.items():
            frames = view(steps + depth, channels)
            stacks = [frames[step : step + depth].reshape(1, -1, SIDE, SIDE) for step in range(steps + 1)]
            if channels_last:
                stacks = [np.ascontiguousarray(stack.transpose(0, 2, 3, 1)) for stack in stacks]
            spaces = Box(0, 255, stacks[0].shape[1:], np.uint8), Discrete(2)
            kinds = bench.select({"replaydb": ReplayBuffer, "sb3": Stock})
            buffers = {who: kind(steps, *spaces, "cpu") for who, kind in kinds.items()}
            for buffer in buffers.values():
                for obs, next_obs in pairwise(stacks):
                    buffer.add(obs, next_obs, *rest)
            for size in (32, 256):
                calls = {who: partial(buffer.sample, size) for who, buffer in buffers.items()}
                values = bench.per_call(calls, 7, turn=0.04)
                yield Result(f"sample({size}), {view.__name__}, {name}", "s", values, [Ratio(["sb3"], 1)])


def sprites(count: int, channels: int) -> np.ndarray:
    """As in an Atari game: a few small things move over a still background."""
    frames = np.full((count, channels, SIDE, SIDE), 80, np.uint8)
    for step, frame in enumerate(frames):
        for speed in (1, 2, 3, 5):
            y, x = step * speed % (SIDE - 6), step * (7 - speed) % (SIDE - 6)
            frame[:, y : y + 6, x : x + 6] = 50 * speed
    return frames


def texture(count: int, channels: int) -> np.ndarray:
    """A camera pans over smooth ground: every pixel changes, yet each frame compresses."""
    slopes = np.random.default_rng(0).integers(-3, 4, (channels, SIDE, count + SIDE))
    ground = slopes.cumsum(axis=2).astype(np.uint8)
    return np.stack([ground[:, :, step : step + SIDE] for step in range(count)])


def noise(count: int, channels: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, channels, SIDE, SIDE), dtype=np.uint8)
