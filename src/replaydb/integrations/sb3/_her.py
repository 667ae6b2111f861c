"""Stable-Baselines3's hindsight buffer, as the adapter with a `Hindsight` view."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import replaydb as rdb
from replaydb._kernels.rule import StartRule
from replaydb._values import as_count, as_real
from replaydb.buffer import engine_of
from replaydb.integrations.sb3._adapter import ReplayBuffer, frozen
from replaydb.integrations.sb3._backing import Settings

_GOALS = ("achieved_goal", "desired_goal")
_STOCK_HOOKS = ("_sample_goals", "_get_real_samples", "_get_virtual_samples", "_compute_episode_length")
_BEGINS_A_COMPLETE_EPISODE = StartRule(whole_episodes=True).evenly()
_DRAWS_BEFORE_LISTING = 8


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """A `replay_buffer_class` in place of Stable-Baselines3's class of this name.

    As there, only episodes that have ended and lost no step are sampled, and a new goal changes the reward
    but not `dones`. The model passes `buffer_size`, `observation_space`, `action_space`, `env`, `device` and
    `n_envs`. See docs/integrations.md#hindsight.

    Args:
        optimize_memory_usage: Changes nothing.
        handle_timeout_termination: As in the stock buffer: a time limit is not a termination.
        n_sampled_goal: How many transitions with a new goal are drawn for each real one.
        goal_selection_strategy: `"future"`, `"final"` or `"episode"`.
        copy_info_dict: Stores the infos, and passes them to `compute_reward`. They may hold only the plain
            data that `Field` describes.
        **options: `path`, `n_steps`, `gamma`, `fields`, `seed` and `checkpoint_every`, as for `ReplayBuffer`.
    """

    def __init_subclass__(cls) -> None:
        if hooks := [name for name in _STOCK_HOOKS if name in vars(cls)]:
            raise TypeError(
                f"{cls.__name__} defines {hooks[0]}, which replaydb's HerReplayBuffer would never call. "
                "Override sample instead, and read .buffer with a replaydb.View of your own."
            )

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(observation_space, spaces.Dict) or not set(_GOALS) <= set(observation_space.spaces):
            raise ValueError(
                f"HerReplayBuffer needs a Dict observation space with the keys {_GOALS}, "
                f"not {observation_space}."
            )
        self.env, self.copy_info_dict = env, copy_info_dict
        self.goal_selection_strategy = _checked_strategy(goal_selection_strategy)
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = 1 - 1 / (as_real(n_sampled_goal, "n_sampled_goal") + 1)
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )

    def _settings(self) -> Settings:
        settings = super()._settings()
        infos = {"info": rdb.Field(dtype=object)} if self.copy_info_dict else {}
        return replace(settings, fields=settings.fields | infos)

    def _attributes(self) -> dict[str, Any]:
        """An environment may not be picklable. `set_env` gives it back."""
        return super()._attributes() | {"env": None}

    def _more_fields(self, infos: Any) -> dict[str, list[Any]]:
        if not self.copy_info_dict:
            return {}
        if infos is None or isinstance(infos, Mapping):
            raise TypeError(
                "With copy_info_dict=True, infos must be a list with a dict for each environment."
            )
        return {"info": list(infos)}

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draws `batch_size` transitions: first the real ones, and then those with new goals.

        They come as `DictReplayBufferSamples`. If `env` is a `VecNormalize`, it normalises them.
        """
        self._returns.compare_with_model()
        batch_size, buffer = as_count(batch_size, "batch_size"), self._backing.for_reading()
        real = batch_size - int(as_real(self.her_ratio, "her_ratio", 1) * batch_size)
        with engine_of(buffer).lock:
            ids = _drawn_from_complete_episodes(buffer, batch_size)
            window = rdb.Window(self.n_steps, pad=True)
            steps = buffer.get(ids, view=window, fields=["reward"])
            assert steps.step_ids is not None
            first, last = self._first_and_last(buffer, steps.step_ids)
            rewards = steps["reward"]
            if real < batch_size:
                views, names = [window, self._hindsight()], ["reward", "obs/desired_goal"]
                relabelled = buffer.get(ids[real:], view=views, fields=names)
                rewards[real:] = relabelled["reward"]
                for obs in (first["obs"], last["next_obs"]):
                    obs["desired_goal"][real:] = relabelled["obs"]["desired_goal"][:, 0]
        samples = self._summed(first, last, steps.step_ids >= 0, rewards, env)
        return samples if self.n_steps > 1 else samples._replace(discounts=None)

    def _hindsight(self) -> rdb.Hindsight:
        if (env := self.env) is None:
            raise rdb.StateError(
                "HerReplayBuffer needs an environment to compute rewards. Call set_env(env)."
            )

        def rewards(achieved: NDArray[Any], desired: NDArray[Any], stored: list[Any] | None = None) -> Any:
            infos: Any = (
                [{} for _ in achieved] if stored is None else np.fromiter(stored, object, len(stored))
            )
            return env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]

        strategy: Any = _checked_strategy(self.goal_selection_strategy).name.lower()
        return rdb.Hindsight(
            rewards, strategy=strategy, ratio=1, info="info" if self.copy_info_dict else None
        )

    def truncate_last_trajectory(self) -> None:
        """Ends each environment's running episode as a time limit would, so that it can be sampled."""
        if not _running(self.buffer):
            return
        warnings.warn(
            "The last trajectory in the replay buffer will be truncated. If the environment is still in "
            "that episode, pass truncate_last_traj=False to load_replay_buffer.",
            stacklevel=2,
        )
        buffer = self.open()
        with engine_of(buffer).lock:
            running = _running(buffer)
            buffer.make_mutable("truncated")
            buffer.update([episode.ids[-1] for episode in running], truncated=True)
            for episode in running:
                buffer.end_episode(episode.stream, episode.partition)

    @property
    def infos(self) -> NDArray[Any]:  # type: ignore[override]
        """A read-only copy: [step, env], oldest first. The dicts are empty without `copy_info_dict`."""
        ids = np.asarray(self._held_ids(), np.int64)
        is_stored = self.copy_info_dict and len(ids)
        infos = self.buffer.get(ids, fields=["info"])["info"] if is_stored else [{} for _ in ids]
        return frozen(np.fromiter(infos, object, len(ids)).reshape(-1, self.n_envs))

    @property
    def ep_start(self) -> Any:  # type: ignore[override]
        """A read-only copy: for each [step, env], the position of its episode's oldest step."""
        return self._episode_spans()[0]

    @property
    def ep_length(self) -> Any:  # type: ignore[override]
        """A read-only copy: for each [step, env], its episode's length, or 0 if that is not sampled."""
        return self._episode_spans()[1]

    def _episode_spans(self) -> NDArray[np.int64]:
        held = np.asarray(self._held_ids(), np.int64)
        spans = np.zeros((2, len(held)), np.int64)
        for episode in self.buffer.episodes():
            at = np.searchsorted(held, episode.ids)
            spans[0, at], spans[1, at] = at[0] // self.n_envs, len(episode) * episode.complete
        return frozen(spans.reshape(2, -1, self.n_envs))


def _checked_strategy(strategy: Any) -> her.GoalSelectionStrategy:
    if isinstance(strategy, her.GoalSelectionStrategy):
        return strategy
    if isinstance(strategy, str) and strategy.upper() in her.GoalSelectionStrategy.__members__:
        return her.GoalSelectionStrategy[strategy.upper()]
    raise ValueError(f'goal_selection_strategy is "future", "final" or "episode", not {strategy!r}.')


def _running(buffer: rdb.Buffer) -> list[rdb.Episode]:
    return [episode for episode in buffer.episodes() if not episode.ended]


def _drawn_from_complete_episodes(buffer: rdb.Buffer, count: int) -> NDArray[np.int64]:
    """Evenly over their rows. Few rows are in other episodes, so those are just passed over."""
    if not buffer.count(rdb.Episodes()):
        raise RuntimeError(
            "Unable to sample before the end of the first episode. Choose a learning_starts, and a "
            "buffer_size for each environment, greater than the most steps that an episode can have."
        )
    ids = np.empty(0, np.int64)
    for _ in range(_DRAWS_BEFORE_LISTING):
        drawn = buffer.sample(count + count // 4, fields=["reward"], sampler=rdb.Uniform()).ids
        starts = buffer.steps(drawn, -buffer.step_numbers(drawn)[:, None])[:, 0]
        drawn, starts = drawn[starts >= 0], starts[starts >= 0]
        ids = np.append(ids, drawn[engine_of(buffer).reader.are_starts(_BEGINS_A_COMPLETE_EPISODE, starts)])
        if len(ids) >= count:
            return ids[:count]
    complete = buffer.select([episode for episode in buffer.episodes() if episode.complete])
    return complete.sample(count, fields=["reward"], sampler=rdb.Uniform()).ids
