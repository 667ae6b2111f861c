"""Real frames under a random policy, recorded once and cached: Atari games and rendered RGB scenes."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from benchmarks.harness import BUILD, Bench, Unavailable, in_new_process

GAMES = ("Pong", "Breakout", "Seaquest", "MsPacman")
# A 3D scene whose camera follows the body, as in DrQ-v2's tasks, and a flat 2D one.
SCENES = ("HalfCheetah-v5", "Pendulum-v1")
GAME_STEPS = 32_768
SCENE_STEPS = 2_000


@dataclass
class Recording:
    """One environment's steps. `obs` and `next_obs` hold, for each step, its stack as indices of `frames`."""

    frames: np.ndarray
    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    def __len__(self) -> int:
        return len(self.obs)

    def stack(self, indices: np.ndarray) -> np.ndarray:
        """Grey frames stack as (4, 84, 84). RGB frames join along their channels, as (9, 84, 84)."""
        return self.frames[indices].reshape(*indices.shape[:-1], -1, *self.frames.shape[-2:])

    def rows(self, steps: int | np.ndarray) -> dict[str, Any]:
        """One step, or an array of steps, with whole stacks as an environment hands them over."""
        small = {name: getattr(self, name)[steps] for name in ("action", "reward", "terminated", "truncated")}
        return {"obs": self.stack(self.obs[steps]), "next_obs": self.stack(self.next_obs[steps]), **small}

    def vector_steps(self, streams: int, steps: int) -> np.ndarray:
        """The first `steps` steps cut into `streams` stretches that play side by side: [time, stream]."""
        return np.arange(steps // streams * streams).reshape(streams, -1).T


def record(name: str) -> Path:
    """The cached file for one of GAMES or SCENES. The first call records it, which takes a minute or two."""
    file = BUILD / "frames" / f"{name}.npz.zst"
    if not file.exists():
        print(f"Recording {name}, once only...", file=sys.stderr)
        packed = in_new_process(_record, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(packed)
        unfinished.replace(file)
    return file


def load(name: str) -> Recording:
    with np.load(io.BytesIO(zstandard.decompress(record(name).read_bytes()))) as arrays:
        return Recording(**arrays)


def recorded_games(count: int | None = None) -> tuple[str, ...]:
    """The first `count` GAMES, recording those that are missing side by side."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(record, GAMES[:count]))
    return GAMES[:count]


def renderable_scenes(bench: Bench) -> list[str]:
    """The SCENES that can be recorded here. MuJoCo needs an OpenGL driver, such as Mesa's EGL."""
    names = []
    for name in SCENES[: bench.size(None, 1)]:
        try:
            record(name)
            names.append(name)
        except Unavailable as error:
            bench.skip(name, error)
    return names


def _record(name: str) -> bytes:
    env, depth, steps = (_game(name), 4, GAME_STEPS) if name in GAMES else (_scene(name), 3, SCENE_STEPS)
    frames: list[np.ndarray] = []
    columns = zip(*_play(env, depth, steps, frames), strict=True)
    names = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
    arrays = {name: np.array(column) for name, column in zip(names, columns, strict=True)}
    env.close()
    file = io.BytesIO()
    np.savez(file, frames=np.array(frames), **arrays)
    return zstandard.compress(file.getvalue())


def _play(env: Any, depth: int, steps: int, frames: list[np.ndarray]) -> Iterator[tuple[Any, ...]]:
    """Yields steps and appends to `frames`. An episode's first frame fills its stack, as in Gymnasium."""
    env.action_space.seed(0)
    ended = True
    for step in range(steps):
        if ended:
            frames.append(env.reset(seed=step)[0])
            stack = [len(frames) - 1] * depth
        action = env.action_space.sample()
        frame, reward, terminated, truncated, _ = env.step(action)
        frames.append(frame)
        previous, stack = stack, [*stack[1:], len(frames) - 1]
        ended = terminated or truncated
        yield previous, stack, action, np.float32(reward), terminated, truncated


def _game(name: str) -> Any:
    import ale_py
    import gymnasium

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{name}-v5", frameskip=1))


def _scene(name: str) -> Any:
    os.environ.setdefault("MUJOCO_GL", "egl")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    import gymnasium
    from gymnasium import wrappers

    try:
        if name == "HalfCheetah-v5":
            env = gymnasium.make(name, render_mode="rgb_array", width=84, height=84)
            env.unwrapped.model.vis.quality.shadowsize = 512  # Plenty for 84 pixels, and quicker to draw.
        else:
            env = gymnasium.make(name, render_mode="rgb_array")
        env = wrappers.AddRenderObservation(env)
    except Exception as error:  # MuJoCo and OpenGL have no common error type for "no display driver".
        raise Unavailable(f"it cannot be rendered here: {error}") from None
    env = wrappers.ResizeObservation(env, (84, 84))
    return wrappers.TransformObservation(env, lambda frame: frame.transpose(2, 0, 1).copy(), None)
