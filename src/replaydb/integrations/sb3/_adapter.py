"""Stable-Baselines3's replay buffer interface, over a `Buffer`."""

import operator
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

import replaydb as rdb
from replaydb.integrations.sb3._backing import InMemory, OnDisk, Settings, load
from replaydb.integrations.sb3._fields import Layout


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to an array, or to each member of a Dict observation."""
    if isinstance(value, Mapping):
        return {key: function(member) for key, member in value.items()}
    return function(value)


def _stock_array(field: str) -> Any:
    """A property like the stock buffer's array of that field."""
    return property(
        lambda self: self._read_all(field), doc="A read-only copy: [step, env, ...], oldest first."
    )


class ReplayBuffer(buffers.ReplayBuffer):
    """For `replay_buffer_class`. It takes plain and Dict observations, and the stock buffer's arguments.

    More options go in `replay_buffer_kwargs`:

    - `path`: a store, which is resumed if it exists. `save_replay_buffer` then pins a checkpoint and writes a
      small file that names it. Without a path, the rows are in memory and that file holds them all.
    - `n_steps`, `gamma`: n-step returns. The algorithm does not pass on its own `n_steps` and `gamma`.
    - `fields`: declarations that replace the guessed ones. Images are compressed, and their frames shared.
    - `seed`: for sampling; by default it follows the algorithm's `seed`.

    `optimize_memory_usage` changes nothing: a large `next_obs` is always stored once.
    """

    observations = _stock_array("obs")
    next_observations = _stock_array("next_obs")
    actions = _stock_array("action")
    rewards = _stock_array("reward")

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str] | None = None,
        n_steps: int = 1,
        gamma: float = 0.99,
        fields: Mapping[str, rdb.Field] | None = None,
        seed: int | None = None,
    ) -> None:
        for name, value in (("buffer_size", buffer_size), ("n_envs", n_envs), ("n_steps", n_steps)):
            if not value >= 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, not {gamma}.")
        # The parents' constructors are left out: they allocate arrays and keep a write position.
        self.buffer_size, self.n_envs = max(int(buffer_size) // n_envs, 1), n_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape: Any = get_obs_shape(observation_space)
        self.action_dim, self.device = get_action_dim(action_space), get_device(device)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = operator.index(n_steps), gamma
        self._fields, self._seed = dict(fields or {}), seed
        self._layout = Layout(observation_space, action_space)
        self._backing = InMemory(self._settings()) if path is None else OnDisk(self._settings(), path)

    def _settings(self) -> Settings:
        fields = self._layout.declarations(self._fields)
        return Settings(self.buffer_size * self.n_envs, self.n_envs, fields, self._seed)

    def __getstate__(self) -> dict[str, Any]:
        """Names no private class, so that saved files outlive changes to them."""
        attributes = {
            name: value for name, value in vars(self).items() if name not in ("_layout", "_backing")
        }
        return {"attributes": attributes, "rows": self._backing.dump()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._layout = Layout(self.observation_space, self.action_space)
        self._backing = load(self._settings(), state["rows"])

    @property
    def path(self) -> Path | None:
        """The store's directory, or None."""
        return self._backing.path

    @property
    def buffer(self) -> rdb.Buffer:
        """The `Buffer` underneath. With a path, it is read-only until this adapter writes or is opened."""
        return self._backing.for_reading()

    def open(self) -> rdb.Buffer:
        """Takes the store over now, as the first `add` would, and returns the writable `Buffer`."""
        return self._backing.for_writing()

    def close(self) -> None:
        """Checkpoints unsaved rows and unlocks the store, as happens at exit. The next use opens it again."""
        self._backing.close()

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        """Adds one step of every environment, each to its own stream."""
        timeout = [info.get("TimeLimit.truncated", False) for info in infos]
        if len(timeout) == 1:
            row = self._layout.row(obs, next_obs, action, reward, done, timeout[0])
            self._backing.for_writing().add(row)
        else:
            rows = self._layout.rows(obs, next_obs, action, reward, done, timeout)
            self._backing.for_writing().extend(rows, stream=np.arange(len(rows["reward"])))

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Returns the stock buffer's `ReplayBufferSamples`, or `DictReplayBufferSamples`."""
        buffer = self._backing.for_reading()
        if self.n_steps == 1:
            first = last = buffer.sample(batch_size)
            reward, discount = self._normalize_reward(first["reward"], env), None
        else:
            first, last, reward, discount = self._sample_n_steps(buffer, batch_size, env)
        done = (
            last["terminated"] if self.handle_timeout_termination else last["terminated"] | last["truncated"]
        )
        samples = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return samples(
            _each(self._tensor, self._normalize_obs(first["obs"], env)),
            self._tensor(first["action"]),
            _each(self._tensor, self._normalize_obs(last["next_obs"], env)),
            self._tensor(done.astype(np.float32)[:, None]),
            self._tensor(reward[:, None]),
            None if discount is None else self._tensor(discount[:, None]),
        )

    def _sample_n_steps(
        self, buffer: rdb.Buffer, batch_size: int, env: VecNormalize | None
    ) -> tuple[rdb.Batch, rdb.Batch, NDArray[Any], NDArray[Any]]:
        """Sums a window of rewards itself, because VecNormalize scales and clips each one before the sum."""
        with buffer._lock:
            window = buffer.sample(batch_size, view=rdb.Window(self.n_steps, pad=True), fields=["reward"])
            assert window.mask is not None and window.step_ids is not None
            lengths = window.mask.sum(axis=1)
            last_ids = window.step_ids[np.arange(batch_size), lengths - 1]
            first = buffer.get(window.ids, fields=["obs", "action"])
            last = buffer.get(last_ids, fields=["next_obs", "terminated", "truncated"])
        powers = (self.gamma ** np.arange(self.n_steps + 1)).astype(np.float32)
        rewards = self._normalize_reward(window["reward"], env) * window.mask
        return first, last, rewards @ powers[:-1], powers[lengths]

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def _get_samples(self, batch_inds: NDArray[Any], env: VecNormalize | None = None) -> Any:
        raise TypeError("This buffer has ids, not slots. Use sample(), or buffer.get(ids) for chosen rows.")

    def size(self) -> int:
        """The number of steps held, each of `n_envs` transitions."""
        return -(-len(self.buffer) // self.n_envs)

    def reset(self) -> None:
        """Empties the buffer. Pinned checkpoints, and so saved files, keep their rows."""
        self._backing.for_writing().clear()

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self.size() >= self.buffer_size

    @property
    def pos(self) -> int:  # type: ignore[override]
        """Where the next step would go in `observations` and its like, which start at the oldest."""
        return self.size() % self.buffer_size

    @property
    def timeouts(self) -> NDArray[np.float32]:  # type: ignore[override]
        """A read-only copy: [step, env], oldest first."""
        return _frozen(self._read_all("truncated") * np.float32(self.handle_timeout_termination))

    @property
    def dones(self) -> NDArray[np.float32]:  # type: ignore[override]
        """A copy: [step, env], oldest first."""
        dones: NDArray[np.float32] = (self._read_all("terminated") | self._read_all("truncated")).astype("f4")
        # With optimize_memory_usage, learn() marks its reset here. The buffer notices resets by itself.
        return dones if self.optimize_memory_usage else _frozen(dones)

    def _read_all(self, field: str) -> Any:
        buffer = self.buffer
        ids = buffer.ids()
        ids = ids[len(ids) % self.n_envs :].reshape(-1, self.n_envs)
        if ids.size == 0:
            return _frozen(np.zeros(ids.shape, bool))
        return _each(_frozen, buffer.get(ids, fields=[field])[field])


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Writing to a copy would be lost unnoticed, so it is made an error."""
    array.flags.writeable = False
    return array
