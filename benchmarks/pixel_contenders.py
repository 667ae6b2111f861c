"""Each library set up for stacked frames, as its manual advises.

Each function fills a buffer with a recording's `steps`. It returns a call that samples a batch, and a call
that adds the `again` steps one at a time, with those already in the library's input type.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import replaydb as rdb
from benchmarks.baselines import FrameRing
from benchmarks.contenders import Torchrl, call_on_each
from benchmarks.frames import Recording
from benchmarks.harness import Timer, seconds
from replaydb._platform.processes import usable_threads


class Calls(NamedTuple):
    sample: Callable[[int], object]
    add: Callable[[], None]


def declaration(recording: Recording, compress: bool | str) -> dict[str, rdb.Field]:
    joined = recording.frames.ndim == 4
    return {"obs": rdb.Field(stack_axis=0, stack_size=3 if joined else None, compress=compress)}


def in_blocks(steps: np.ndarray) -> list[np.ndarray]:
    return np.array_split(steps, -(-len(steps) // 64))


def for_replaydb(recording: Recording, steps: np.ndarray, again: np.ndarray, buffer: rdb.Buffer) -> Calls:
    for block in in_blocks(steps):
        buffer.extend(recording.rows(block))
    return Calls(buffer.sample, call_on_each(buffer.add, [recording.rows(step) for step in again]))


def on_one_thread(call: Callable[[], object]) -> Timer:
    """As in a process that was started on one core, where replaydb asks no other thread for help."""

    def timed(count: int) -> float:
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])
        usable_threads.cache_clear()
        try:
            return seconds(call, count)
        finally:
            os.sched_setaffinity(0, cores)
            usable_threads.cache_clear()

    return Timer(timed)


def _step(recording: Recording, step: int) -> tuple[Any, ...]:
    """(obs, action, reward, next_obs, done), with the frames of a stack on an axis of their own."""
    obs, next_obs = recording.frames[recording.obs[step]], recording.frames[recording.next_obs[step]]
    done = bool(recording.terminated[step] | recording.truncated[step])
    # The peers are all given a whole number for an action; next to the frames its size is nothing.
    return obs, 0, float(recording.reward[step]), next_obs, done


def _fill(
    add: Callable[[Any], object],
    convert: Callable[..., Any],
    recording: Recording,
    steps: np.ndarray,
    again: np.ndarray,
) -> Callable[[], None]:
    for step in steps:
        add(convert(*_step(recording, step)))
    return call_on_each(add, [convert(*_step(recording, step)) for step in again])


def for_numpy(recording: Recording, steps: np.ndarray, again: np.ndarray) -> Calls:
    ring = FrameRing(len(steps), recording.frames.shape[1:], recording.obs.shape[1])
    return Calls(
        ring.sample, _fill(lambda step: ring.add(*step), lambda *step: step, recording, steps, again)
    )


def for_sb3(recording: Recording, steps: np.ndarray, again: np.ndarray) -> Calls:
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import ReplayBuffer

    space = Box(0, 255, _step(recording, 0)[0].shape, np.uint8)
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    buffer = ReplayBuffer(len(steps), space, Discrete(18), device="cpu", **options)

    def convert(obs: Any, action: int, reward: float, next_obs: Any, done: bool) -> tuple[Any, ...]:
        return obs[None], next_obs[None], np.array([action]), np.array([reward]), np.array([done]), [{}]

    return Calls(buffer.sample, _fill(lambda step: buffer.add(*step), convert, recording, steps, again))


def for_cpprb(recording: Recording, steps: np.ndarray, again: np.ndarray) -> Calls:
    from cpprb import ReplayBuffer

    # It wants the stack on the last axis.
    obs_field = {"shape": (*recording.frames.shape[1:], recording.obs.shape[1]), "dtype": np.uint8}
    fields = {"obs": obs_field, "action": {"dtype": np.int64}, "reward": {}, "done": {"dtype": bool}}
    buffer = ReplayBuffer(len(steps), fields, next_of="obs", stack_compress="obs")

    def convert(obs: Any, action: int, reward: float, next_obs: Any, done: bool) -> dict[str, Any]:
        obs, next_obs = np.moveaxis(obs, 0, -1), np.moveaxis(next_obs, 0, -1)
        return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "done": done}

    def add(step: dict[str, Any]) -> None:
        buffer.add(**step)
        if step["done"]:
            buffer.on_episode_end()

    return Calls(buffer.sample, _fill(add, convert, recording, steps, again))


def for_tianshou(recording: Recording, steps: np.ndarray, again: np.ndarray) -> Calls:
    from tianshou.data import Batch, ReplayBuffer

    depth = recording.obs.shape[1]
    buffer = ReplayBuffer(len(steps), stack_num=depth, ignore_obs_next=True, save_only_last_obs=True)

    def convert(obs: Any, action: int, reward: float, next_obs: Any, done: bool) -> Any:
        return Batch(obs=obs, act=action, rew=reward, obs_next=next_obs, terminated=done, truncated=False)

    return Calls(buffer.sample, _fill(buffer.add, convert, recording, steps, again))


def for_torchrl(recording: Recording, steps: np.ndarray, again: np.ndarray) -> Calls:
    """Keeps whole stacks, with no transform to rebuild them."""
    peer = Torchrl(len(steps), Path()).create()
    for block in in_blocks(steps):
        peer.fill(recording.rows(block))
    return Calls(peer.buffer.sample, peer.adder(recording.rows(again)))


OTHERS = {
    "numpy": for_numpy,
    "sb3": for_sb3,
    "cpprb": for_cpprb,
    "tianshou": for_tianshou,
    "torchrl": for_torchrl,
}
