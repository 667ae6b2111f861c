"""A PettingZoo wrapper that records every step of a parallel environment into a buffer."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb._values import as_flag
from replaydb._warnings import warn

require("pettingzoo", "pettingzoo")

import gymnasium as gym  # noqa: E402
from pettingzoo.utils import BaseParallelWrapper, ParallelEnv  # noqa: E402

from replaydb.integrations._recording.host import plain_floats  # noqa: E402
from replaydb.integrations._recording.naming import Naming  # noqa: E402
from replaydb.integrations._recording.spaces import encode, mapped  # noqa: E402
from replaydb.integrations._recording.targets import Target, device_writer  # noqa: E402

__all__ = ["RecordParallel"]

Row = dict[str, Any]
_FLAGS = ("terminated", "truncated")


class RecordParallel(BaseParallelWrapper[Any, Any, Any]):  # type: ignore[misc]
    """A PettingZoo wrapper that adds a row for each step of all agents. A reset ends the episode.

    `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated` are dicts by agent. A row leaves out
    the agents that are not in the game. A `DeviceBuffer` gets zeros for them, with their flag still raised.
    See docs/integrations.md#pettingzoo.

    Args:
        env: A parallel environment.
        buf: As for `Record`.
        stream: Give each environment that shares a partition its own.
        partition: The partition that the rows go to.
        state: Also stores `env.state()`, as `state` and `next_state`.
    """

    def __init__(
        self,
        env: ParallelEnv[Any, Any, Any],
        buf: Target,
        *,
        stream: int | str = 0,
        partition: int | str = 0,
        state: bool = False,
    ) -> None:
        if not isinstance(env, ParallelEnv):
            raise TypeError(
                f"RecordParallel takes a PettingZoo parallel environment, not {type(env).__name__}. Make it "
                "with parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel."
            )
        super().__init__(env)
        self.buffer: Any = buf
        self._stream, self._partition = stream, partition
        self._has_state = as_flag(state, "state")
        agents = getattr(env, "possible_agents", ())
        spaces = (space(agent) for agent in agents for space in (env.observation_space, env.action_space))
        self._device = device_writer(buf, 1, (stream, partition) != (0, 0), spaces)
        self._naming: Naming | None = None
        self._obs: dict[Any, Any] | None = None
        self._state: Any = None
        self._begins = True
        self._last_row: Row = {}  # For a device.

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[Any, Any], dict[Any, dict[str, Any]]]:
        """Resets the environment with `seed` and `options`. An episode that was running ends there."""
        obs, info = self.env.reset(seed=seed, options=options)
        self.buffer.end_episode(*(() if self._device else (self._stream, self._partition)))
        self._obs, self._state = self._observations(obs, self.env.agents), self._copied_state()
        self._begins = True
        return obs, info

    def step(self, actions: dict[Any, Any]) -> Any:
        """Takes the agents' `actions`, stores the step, and returns what the environment did."""
        if self._obs is None:
            raise gym.error.ResetNeeded("Call reset() on the recording wrapper before step().")
        acting = list(self.env.agents)
        taken = {own: encode(self.action_space(own), actions[own]) for own in acting if own in actions}
        result = self.env.step(actions)
        if acting:
            self._record({"obs": _of(acting, self._obs), "action": taken}, acting, *result[:4])
        return result

    def _record(
        self, row: Row, acting: list[Any], obs: Any, reward: Any, terminated: Any, truncated: Any
    ) -> None:
        staying = dict.fromkeys(self.env.agents)
        agents = dict.fromkeys(acting) | staying
        self._obs = self._observations(obs, agents)
        row["reward"] = {agent: plain_floats(reward.get(agent, 0)) for agent in agents}
        row["next_obs"] = self._obs
        row["terminated"] = {agent: bool(terminated.get(agent)) for agent in agents}
        row["truncated"] = {  # An agent may also just be gone.
            agent: bool(truncated.get(agent)) or not (agent in staying or row["terminated"][agent])
            for agent in agents
        }
        if any(agent not in self._obs and not row["terminated"][agent] for agent in acting):
            warn("An agent that has not terminated got no observation, so its next_obs reads as zeros.")
        if self._has_state:
            row["state"], self._state = self._state, self._copied_state()
            row["next_state"] = self._state
        if self._device:
            self._last_row = self._with_placeholders(row)
            self._device.add_only_row(self._last_row)
        else:
            self._naming = self._naming or Naming(self.buffer, self._spaces(row))
            self._naming.add_agents(row, self._begins, self._stream, self._partition)
            if not staying:
                self.buffer.end_episode(self._stream, self._partition)
        self._begins = False

    def _observations(self, obs: Mapping[Any, Any], agents: Iterable[Any]) -> dict[Any, Any]:
        return {agent: encode(self.observation_space(agent), own) for agent, own in _of(agents, obs).items()}

    def _copied_state(self) -> Any:
        return encode(getattr(self.env, "state_space", None), self.env.state()) if self._has_state else None

    def _spaces(self, row: Row) -> dict[str, gym.Space[Any]]:
        kinds = {"obs": self.observation_space, "action": self.action_space}
        return {
            name: gym.spaces.Dict({str(agent): space_of(agent) for agent in row[name]})
            for name, space_of in kinds.items()
        }

    def _with_placeholders(self, row: Row) -> Row:
        """Every row on a device has the same agents."""
        last = self._last_row or row
        agents, here = last["action"].keys(), row["action"].keys()
        if (self._begins and here != agents) or not row["reward"].keys() <= agents:
            raise ValueError(
                f"A DeviceBuffer needs every episode to begin with the same agents, and no other to join. It "
                f"began with {list(agents)}, and this step has {list(row['reward'])}. Use rdb.Buffer."
            )
        filled = dict(row)
        for name in ("obs", "action", "reward", "next_obs"):
            model = last["obs" if name == "next_obs" else name]
            own = row[name] if name == "next_obs" else _of(here, row[name])
            filled[name] = {a: own[a] if a in own else mapped(np.zeros_like, model[a]) for a in agents}
        for name in _FLAGS:
            filled[name] = {agent: (row if agent in here else last)[name][agent] for agent in agents}
        return filled


def _of(agents: Iterable[Any], values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {agent: values[agent] for agent in agents if agent in values}
