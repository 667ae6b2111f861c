"""Copies one of Stable-Baselines3's own replay buffers into the adapter."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3 import her
from stable_baselines3.common import buffers

import replaydb as rdb
from replaydb.integrations.sb3._adapter import ReplayBuffer
from replaydb.integrations.sb3._her import HerReplayBuffer

_BYTES_AT_A_TIME = 16 << 20


def convert(
    stock: buffers.ReplayBuffer, path: str | os.PathLike[str] | None = None, **options: Any
) -> ReplayBuffer:
    """Returns an adapter with a copy of the transitions of `stock`, oldest first, and its settings.

    With a `path`, which must hold no rows yet, they are checkpointed there. `options` go to the adapter,
    which is a `HerReplayBuffer` if `stock` is one.
    """
    if not isinstance(stock, buffers.ReplayBuffer) or isinstance(stock, ReplayBuffer):
        raise TypeError(
            f"convert takes a stock Stable-Baselines3 replay buffer, not {type(stock).__module__}."
            f"{type(stock).__name__}. Pass model.replay_buffer, after load_replay_buffer if it is in a file."
        )
    kind: type[ReplayBuffer] = ReplayBuffer
    inherited = ["optimize_memory_usage", "handle_timeout_termination", "device", "n_steps", "gamma"]
    if isinstance(stock, her.HerReplayBuffer):
        kind = HerReplayBuffer
        inherited += ["env", "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"]
    settings = {name: getattr(stock, name) for name in inherited if hasattr(stock, name)} | options
    size = settings.pop("buffer_size", stock.buffer_size * stock.n_envs)
    adapter = kind(
        size, stock.observation_space, stock.action_space, n_envs=stock.n_envs, path=path, **settings
    )
    _check_empty(adapter, adapter.buffer)  # Before opening, which would take the store from its writer.
    buffer = adapter.open()
    _check_empty(adapter, buffer)

    slots = _slots_oldest_first(stock)
    step_bytes = sum(array[0].nbytes for array in _members(stock.observations))
    at_a_time = max(_BYTES_AT_A_TIME // step_bytes, 1)
    try:
        for start in range(0, len(slots), at_a_time):
            part = slots[start : start + at_a_time]
            rows = adapter._layout.rows(*_transitions(stock, part))
            if isinstance(stock, her.HerReplayBuffer):
                rows |= adapter._more_fields(stock.infos[part].ravel())
            buffer.extend(rows, stream=np.tile(np.arange(stock.n_envs, dtype=np.int64), len(part)))
    except BaseException:
        buffer.clear()  # Or closing would checkpoint a part as if it were the whole.
        adapter.close()
        raise
    if path is not None:
        buffer.checkpoint()
    return adapter


def _check_empty(adapter: ReplayBuffer, buffer: rdb.Buffer) -> None:
    if rows := len(buffer):
        adapter.close()
        raise rdb.StoreError(
            f"The store at {adapter.path} already holds {rows:,} rows. Convert to a new path."
        )


def _slots_oldest_first(stock: buffers.ReplayBuffer) -> NDArray[np.intp]:
    if not stock.full:
        return np.arange(stock.pos, dtype=np.int64)
    # With optimize_memory_usage, the newest next_obs has overwritten the oldest obs.
    oldest = stock.pos + bool(stock.optimize_memory_usage)
    return np.arange(oldest, stock.pos + stock.buffer_size, dtype=np.int64) % stock.buffer_size


def _transitions(stock: buffers.ReplayBuffer, slots: NDArray[np.intp]) -> tuple[Any, ...]:
    obs = _take(stock.observations, slots)
    if stock.optimize_memory_usage:
        next_obs = _take(stock.observations, (slots + 1) % stock.buffer_size)
    else:
        next_obs = _take(stock.next_observations, slots)
    return (
        obs,
        next_obs,
        stock.actions[slots],
        stock.rewards[slots],
        stock.dones[slots],
        stock.timeouts[slots],
    )


def _members(obs: Any) -> list[NDArray[Any]]:
    return list(obs.values()) if isinstance(obs, Mapping) else [obs]


def _take(obs: Any, slots: NDArray[np.intp]) -> Any:
    return {key: array[slots] for key, array in obs.items()} if isinstance(obs, Mapping) else obs[slots]
