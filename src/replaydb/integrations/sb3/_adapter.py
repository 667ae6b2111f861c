"""Stable-Baselines3's replay buffer interface, over a `Buffer`."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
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
from typing_extensions import Self

import replaydb as rdb
from replaydb.buffer import engine_of
from replaydb.integrations._schedule import Every, checked_every
from replaydb.integrations.sb3._backing import InMemory, OnDisk, Settings, load
from replaydb.integrations.sb3._callers import calling_model
from replaydb.integrations.sb3._fields import Layout
from replaydb.integrations.sb3._infos import TIMEOUT, timeouts_in, timeouts_listed
from replaydb.integrations.sb3._returns import DEFAULTS, ReturnOptions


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


def _return_option(name: str) -> Any:
    return property(
        lambda self: self._returns.get(name),
        lambda self, value: self._returns.set(name, value),
        doc="As given or assigned; otherwise the model's.",
    )


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for Stable-Baselines3's DQN, SAC and TD3, with plain or Dict observations.

    The model passes `buffer_size`, `observation_space`, `action_space`, `device` and `n_envs`, as it does to
    the stock buffer. The other arguments go in `replay_buffer_kwargs`. See
    docs/integrations.md#stable-baselines3.

    Args:
        optimize_memory_usage: Changes nothing, since a large `next_obs` is always stored once.
        handle_timeout_termination: As in the stock buffer: a time limit is not a termination.
        path: A local store, which is resumed if it exists. `save_replay_buffer` then pins a checkpoint, and
            writes a small file that names it. Without a path, the rows are in memory and that file holds them
            all.
        n_steps: For n-step returns, with Dict observations too. By default the model's, or 1 without a model.
        gamma: Their discount. By default the model's, or 0.99 without a model.
        fields: Declarations that replace the guessed ones, such as
            `{"obs": rdb.Field(stack_axis=0, compress="small")}`. See docs/integrations.md#images.
        seed: For sampling. By default it follows the algorithm's `seed`.
        checkpoint_every: With a path, the transitions between checkpoints, which bounds what a kill loses.
            `"auto"` is about every ten seconds, in the background. None leaves only saving and closing.

    Attributes:
        observations: A read-only copy, as `[step, env, ...]`, oldest first.
        next_observations: Likewise.
        actions: Likewise.
        rewards: Likewise.

    Examples:
        >>> from stable_baselines3 import DQN
        >>> from replaydb.integrations.sb3 import ReplayBuffer
        >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer)
        >>> model.learn(40).replay_buffer.size()
        40
    """

    observations = _stock_array("obs")
    next_observations = _stock_array("next_obs")
    actions = _stock_array("action")
    rewards = _stock_array("reward")
    n_steps = _return_option("n_steps")
    gamma = _return_option("gamma")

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
        n_steps: int | None = None,
        gamma: float | None = None,
        fields: Mapping[str, rdb.Field] | None = None,
        seed: int | None = None,
        checkpoint_every: Every = "auto",
    ) -> None:
        for name, value in (("buffer_size", buffer_size), ("n_envs", n_envs)):
            if not value >= 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        self.checkpoint_every = checked_every(checkpoint_every)
        if path is None and isinstance(self.checkpoint_every, int):
            raise ValueError("checkpoint_every needs a path to write the checkpoints to.")
        # The parents' constructors are left out: they allocate arrays and keep a write position.
        self.buffer_size, self.n_envs = max(int(buffer_size) // n_envs, 1), n_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape: Any = get_obs_shape(observation_space)
        self.action_dim, self.device = get_action_dim(action_space), get_device(device)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._returns = ReturnOptions(self, DEFAULTS, given=[])
        for name, option in (("n_steps", n_steps), ("gamma", gamma)):
            if option is not None:
                self._returns.set(name, option)
        self._fields, self._seed = dict(fields or {}), seed
        self._layout = Layout(observation_space, action_space)
        self._backing = InMemory(self._settings()) if path is None else OnDisk(self._settings(), path)

    @cached_property
    def _returns(self) -> ReturnOptions:
        """Made on first use, since a subclass may set `gamma` before it calls the constructor."""
        return ReturnOptions(self, DEFAULTS, given=[])

    def _settings(self) -> Settings:
        fields, quick = self._layout.declarations(self._fields), self._layout.quick_fields(self._fields)
        return Settings(self.buffer_size * self.n_envs, self.n_envs, fields, quick, self._seed)

    def _attributes(self) -> dict[str, Any]:
        """Names no private class, so that saved files outlive changes to them."""
        rebuilt = ("_layout", "_backing", "_returns")
        attributes = {name: value for name, value in vars(self).items() if name not in rebuilt}
        return attributes | {"n_steps": self.n_steps, "gamma": self.gamma, "_given": self._returns.given}

    def _take_attributes(self, attributes: dict[str, Any]) -> None:
        vars(self).update({"checkpoint_every": "auto"} | attributes)
        values = {name: vars(self).pop(name) for name in DEFAULTS}
        # Not every file says which options were given.
        given = vars(self).pop("_given", [name for name in DEFAULTS if values[name] != DEFAULTS[name]])
        self._returns = ReturnOptions(self, values, given)
        self._layout = Layout(self.observation_space, self.action_space)

    def __getstate__(self) -> dict[str, Any]:
        return {"attributes": self._attributes(), "rows": self._backing.dump()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._take_attributes(state["attributes"])
        self._backing = load(self._settings(), state["rows"])
        model = calling_model()
        if self.path is None and model and (path := model.replay_buffer_kwargs.get("path")):
            warnings.warn(
                f"This replay buffer was saved without a path, so nothing is checkpointed to {path}. To go "
                "on there, unpickle it and call model.replay_buffer.open().merge(unpickled.buffer) instead.",
                stacklevel=2,
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = type(self).__new__(type(self))
        return clone._become_copy(copy.deepcopy(self._attributes(), memo), self.buffer)

    def __copy__(self) -> Self:
        return type(self).__new__(type(self))._become_copy(self._attributes(), self.buffer)

    def _become_copy(self, attributes: dict[str, Any], rows: rdb.Buffer) -> Self:
        """A copy has rows of its own and no path, so it neither pins nor writes to the store."""
        self._take_attributes(attributes)
        self._backing = InMemory(self._settings())
        self._backing.copy_from(rows)
        return self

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

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Adds one step of every environment, each to its own stream.

        `obs`, `next_obs`, `action`, `reward` and `done` are each `[n_envs, ...]`. `infos` is a dict for each
        environment, or the one dict of a Gymnasium vector environment.
        """
        if not self._returns.compared:
            self._returns.compare_with_model()
        timeouts, more = self._timeouts(infos, done), self._more_fields(infos)
        if len(timeouts) == 1:
            row = self._layout.row(obs, next_obs, action, reward, done, timeouts[0])
            for name, values in more.items():
                row[name] = values[0]
            (buffer := self._backing.for_writing()).add(row)
        else:
            rows = self._layout.rows(obs, next_obs, action, reward, done, timeouts) | more
            (buffer := self._backing.for_writing()).extend(
                rows, stream=np.arange(len(timeouts), dtype=np.int64)
            )
        if any(timeouts) and self.handle_timeout_termination:
            # A time limit ends an n-step return even where `done` holds only terminations.
            for stream in np.flatnonzero(np.ravel(timeouts).astype(bool) & (np.ravel(done) == 0)).tolist():
                buffer.end_episode(stream)
        if schedule := self._backing.schedule:
            schedule.added(len(timeouts), self.checkpoint_every)

    def _more_fields(self, infos: Any) -> dict[str, list[Any]]:
        """What else is stored of a step, with a value for each environment."""
        return {}

    def _timeouts(self, infos: Any, done: Any) -> list[Any]:
        if type(infos) is list and self.handle_timeout_termination:  # As the algorithms call it.
            return timeouts_listed(infos)
        count = np.asarray(done).size
        timeouts = timeouts_in(infos, count)
        if not self.handle_timeout_termination:
            return timeouts if timeouts and len(timeouts) == count else [False] * count
        if timeouts is None and np.any(np.asarray(done)):
            warnings.warn(
                f"infos has no {TIMEOUT!r}, so every done counts as a termination. Put Gymnasium's "
                "truncations under that key, or pass only its terminations as done, with "
                "handle_timeout_termination=False.",
                stacklevel=3,
            )
        return [False] * count if timeouts is None else timeouts

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draws `batch_size` transitions, as the stock `ReplayBufferSamples` or `DictReplayBufferSamples`.

        If `env` is a `VecNormalize`, it normalises the observations and rewards.
        """
        self._returns.compare_with_model()
        if type(self)._get_samples is not ReplayBuffer._get_samples:
            return buffers.BaseBuffer.sample(self, batch_size, env)
        buffer, n_steps = self._backing.for_reading(), self.n_steps
        if n_steps == 1:
            return self._one_step(buffer.sample(batch_size), env)
        with engine_of(buffer).lock:
            window = buffer.sample(batch_size, view=rdb.Window(n_steps, pad=True), fields=["reward"])
            assert window.step_ids is not None
            return self._n_steps(buffer, window.step_ids, window["reward"], env)

    def _get_samples(self, batch_inds: NDArray[Any], env: VecNormalize | None = None) -> Any:
        """The steps at these positions of `observations`, each from a random environment."""
        buffer = self._backing.for_reading()
        with engine_of(buffer).lock:
            held, envs = self._held_ids(), np.random.randint(self.n_envs, size=len(batch_inds))
            ids = np.array(
                [held[at] for at in (np.asarray(batch_inds) * self.n_envs + envs).tolist()], np.int64
            )
            if self.n_steps == 1:
                return self._one_step(buffer.get(ids), env)
            step_ids = buffer.steps(ids, range(self.n_steps))
            rewards = buffer.get(np.where(step_ids < 0, ids[:, None], step_ids), fields=["reward"])["reward"]
            return self._n_steps(buffer, step_ids, rewards, env)

    def _one_step(self, batch: rdb.Batch, env: VecNormalize | None) -> Any:
        return self._samples(batch, batch, self._normalize_reward(batch["reward"], env), None, env)

    def _n_steps(
        self, buffer: rdb.Buffer, step_ids: NDArray[Any], rewards: NDArray[Any], env: VecNormalize | None
    ) -> Any:
        return self._summed(*self._first_and_last(buffer, step_ids), step_ids >= 0, rewards, env)

    @staticmethod
    def _first_and_last(buffer: rdb.Buffer, step_ids: NDArray[Any]) -> tuple[rdb.Batch, rdb.Batch]:
        last_ids = step_ids[np.arange(len(step_ids), dtype=np.int64), (step_ids >= 0).sum(axis=1) - 1]
        first = buffer.get(step_ids[:, 0], fields=["obs", "action"])
        return first, buffer.get(last_ids, fields=["next_obs", "terminated", "truncated"])

    def _summed(
        self,
        first: rdb.Batch,
        last: rdb.Batch,
        mask: NDArray[Any],
        rewards: NDArray[Any],
        env: VecNormalize | None,
    ) -> Any:
        """Sums the rewards itself, because VecNormalize scales and clips each one before the sum."""
        powers = (self.gamma ** np.arange(mask.shape[1] + 1, dtype=np.int64)).astype(np.float32)
        returns = (self._normalize_reward(rewards, env) * mask) @ powers[:-1]
        return self._samples(first, last, returns, powers[mask.sum(axis=1)], env)

    def _samples(
        self, first: rdb.Batch, last: rdb.Batch, reward: NDArray[Any], discount: Any, env: VecNormalize | None
    ) -> Any:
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

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def size(self) -> int:
        """The number of steps held, each of `n_envs` transitions."""
        return -(-len(self.buffer) // self.n_envs)

    def reset(self) -> None:
        """Empties the buffer. Pinned checkpoints, and so saved files, keep their rows."""
        self._backing.for_writing().clear()
        if self._backing.schedule and self.checkpoint_every is not None:
            self._backing.schedule.checkpoint()  # Or a kill would bring the rows back.

    @property
    def full(self) -> bool:
        """Whether it holds as many steps as it can."""
        return self.size() >= self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        """As in the stock buffer, the steps that were never written are then zeros."""
        missing = self.buffer_size - self.size()
        if not full and missing <= 0:
            raise ValueError("A full buffer cannot be marked as not full. Empty it with reset().")
        if full and missing > 0:
            warnings.warn(
                f"full = True adds {missing:,} steps of zeros, which will be sampled.", stacklevel=2
            )
            names = ("obs", "next_obs", "action", "reward", "terminated")
            empty = (self._layout.no_rows(name, self.n_envs) for name in names)
            step = [_each(lambda array: np.zeros(array.shape[1:], array.dtype), each) for each in empty]
            for _ in range(missing):
                self.add(*step, [{}] * self.n_envs)  # type: ignore[call-arg]

    @property
    def pos(self) -> int:  # type: ignore[override]
        """Where the next step would go in `observations` and its like, which start at the oldest."""
        if type(self).add is not ReplayBuffer.add and self.full:
            warnings.warn(
                "Once this buffer is full, pos stays 0 and each add moves every step's position down by one, "
                "so values that a subclass keeps by position no longer match their steps. Keep them by the "
                "ids of .buffer instead.",
                stacklevel=2,
            )
        return self.size() % self.buffer_size

    @property
    def timeouts(self) -> NDArray[np.float32]:  # type: ignore[override]
        """A read-only copy: [step, env], oldest first."""
        return frozen(self._read_all("truncated") * np.float32(self.handle_timeout_termination))

    @property
    def dones(self) -> NDArray[np.float32]:  # type: ignore[override]
        """A copy: [step, env], oldest first."""
        dones: NDArray[np.float32] = (self._read_all("terminated") | self._read_all("truncated")).astype("f4")
        # With optimize_memory_usage, learn() marks its reset here. The buffer notices resets by itself.
        return dones if self.optimize_memory_usage else frozen(dones)

    def _held_ids(self) -> range | NDArray[np.int64]:
        """Of whole steps, oldest first. They are listed only if the user has added partitions."""
        partitions = engine_of(self.buffer).table.partitions
        ids = range(partitions[0].first, partitions[0].end) if len(partitions) == 1 else self.buffer.ids()
        return ids[len(ids) % self.n_envs :]

    def _read_all(self, field: str) -> Any:
        ids = self.buffer.ids()
        ids = ids[len(ids) % self.n_envs :].reshape(-1, self.n_envs)
        if ids.size == 0:
            return _each(frozen, self._layout.no_rows(field, self.n_envs))
        return _each(frozen, self.buffer.get(ids, fields=[field])[field])


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Writing to a copy would be lost unnoticed, so it is made an error."""
    array.flags.writeable = False
    return array
