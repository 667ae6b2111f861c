"""N-step returns where more than an episode's end decides them: agents, and a discount for each step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.flags import (
    by_member,
    dense,
    ending_teams,
    may_hide_endings,
    state_columns,
    states_of,
)
from replaydb._engine.plans.rows import Flags, Ids, RowAccess, Values
from replaydb._engine.selection import Selection
from replaydb._kernels.memory.layout import Column
from replaydb._kernels.read.returns import discounted_sums
from replaydb._roles import ENDING_ROLES
from replaydb._store.format.teams import Team
from replaydb.errors import SchemaError
from replaydb.schema import is_ragged


class Sources:
    """The step that each column is read from.

    Attributes:
        stops_at_flags: The rows' boundaries may have been recorded under other roles than they have now.
        ends_with_the_episode: A return goes on to its episode's end, and its weights are powers of gamma.
        packed_reward: The reward's column, if the kernel for the usual case can sum it.
    """

    def __init__(self, selection: Selection, indexes: Sequence[int]) -> None:
        fields, plan, columns = selection.schema.fields, selection.plan, selection.columns_at(indexes)
        rewards = selection.rewards("NStep")
        if any(fields[index].dtype.kind == "c" for index in rewards):
            raise SchemaError("NStep needs a real 'reward', not a complex one")
        self.dtype = sum_dtype(fields[rewards[0]].dtype)
        self.flags = selection.columns_at(state_columns(ending_teams(plan)))
        self.rewards: dict[int, Column] = {}
        self.current: dict[int, Column] = {}
        self.following = {} if plan.teams.end_apart else dict(self.flags)
        from_last = plan.roles.following.keys() | plan.roles.under(*ENDING_ROLES)
        for index in indexes:
            own = self.rewards if index in rewards else self.following if index in from_last else self.current
            own[index] = columns[index]

        self.stops_at_flags = may_hide_endings(plan)
        is_plain = not (plan.teams.end_apart or plan.roles.columns["discount"])
        is_plain &= not any(is_ragged(fields[index]) for index in rewards)
        self.ends_with_the_episode = is_plain and not self.stops_at_flags
        used = [plan.columns[index] for index in (*rewards, *self.flags)]
        is_packed = is_plain and all(not c.in_heap and c.mutable_offset < 0 for c in used)
        is_float = len(rewards) == 1 and used[0].shape == () and used[0].dtype in (np.float32, np.float64)
        self.packed_reward = rewards[0] if is_packed and is_float and len(self.flags) <= 5 else None


class _Run(NamedTuple):
    """How far each member of a team gets."""

    last: Ids  # [rows, members]: the last step that counts.
    weights: NDArray[Any]  # [rows, steps, members]: of each reward, but for gamma.
    factors: NDArray[Any]  # [rows, members]: of what follows the last step, but for gamma.
    present: Flags  # [rows, members]: at the first step.


class Sums:
    def __init__(self, selection: Selection, sources: Sources, gamma: float) -> None:
        self._selection, self._sources, self._gamma = selection, sources, gamma
        self._plan, self._members = selection.plan, selection.members
        self._teams = ending_teams(self._plan)
        self._has_agents = self._plan.teams.end_apart and bool(self._members.teams)
        self._discounts = set(self._plan.roles.columns["discount"])
        for index in sources.rewards:
            field = selection.schema.fields[index]
            shape, (team, has_axis) = field.shape or (), self._owner(index)
            if self._has_agents and not has_axis and not is_ragged(field):
                varies = self._members.is_ragged if team is None else team.size is None
                shape = (None, *(() if shape == (1,) else shape)) if varies else shape
            if None in shape or is_ragged(field):
                selection.read_as(index, shape, sum_dtype(field.dtype))

    def _owner(self, index: int) -> tuple[Team | None, bool]:
        if not self._plan.teams.end_apart:
            return self._teams[0], False
        owner: tuple[Team | None, bool] = self._plan.teams.owner(index)
        return owner

    def summed(self, rewards: NDArray[Any]) -> NDArray[Any]:
        return discounted_sums(np.ascontiguousarray(rewards, sum_dtype(rewards.dtype)), self._gamma)

    def fill(
        self, stored: RowAccess, step_ids: Ids, lengths: Ids, rewards: Values, values: Values
    ) -> dict[str, Any]:
        """Adds the rewards and what follows them to `values`. Returns `discount` and `steps`."""
        flags, members = stored.gather(self._sources.flags, step_ids, True), self._members
        runs = {team: self._run(team, flags, step_ids.shape, lengths) for team in self._teams}
        if self._has_agents:
            chosen = _Run(*map(members.joined, zip(*(runs[team] for team in members.teams), strict=True)))
        else:
            chosen = _Run(*(np.concatenate(parts, axis=-1) for parts in zip(*runs.values(), strict=True)))
        is_whole = self._plan.teams.end_apart and not (self._has_agents and self._selection.agent is not None)
        common = lengths - 1 if is_whole else chosen.last.max(axis=1, initial=0)
        for index, column in self._sources.following.items():
            team, has_axis = self._owner(index)
            last = common[:, None] if team is None else runs[team].last
            values[index] = self._following(stored, {index: column}, step_ids, last, has_axis)
        has_axis = members.has_axis if self._has_agents else self._plan.teams.end_apart
        for index, reward in rewards.items():
            values[index] = self._return(index, reward, runs, chosen, has_axis)
        steps = np.where(chosen.present, chosen.last + 1, 0)
        discount = (self._gamma ** steps.astype(float) * chosen.factors).astype(self._sources.dtype)
        if self._has_agents and members.is_ragged:
            return {
                "discount": members.listed(discount, chosen.present),
                "steps": members.listed(steps, chosen.present),
            }
        if has_axis:
            return {"discount": discount, "steps": steps}
        return {"discount": discount[:, 0].copy(), "steps": steps[:, 0].copy()}

    def _run(self, team: Team, flags: Values, lead: tuple[int, ...], lengths: Ids) -> _Run:
        states = states_of(team, flags, lead, self._members.least_of(team))
        rows, steps = np.arange(lead[0], dtype=np.int64), np.arange(lead[1], dtype=np.int64)
        width = states.raised.shape[-1]
        follows_flags = self._plan.teams.end_apart or self._sources.stops_at_flags
        stops = (states.ended() & follows_flags) | ~states.present
        stops[:, :-1] |= ~states.present[:, 1:] | states.begins()[:, 1:]
        stops[rows, lengths - 1] = True
        last, present = stops.argmax(axis=1), states.present[:, 0]
        weights: Any = steps[:, None] <= last[:, None, :]
        factors = present & ~np.take_along_axis(states.terminated(), last[:, None], axis=1)[:, 0]
        for flag in team.flags:
            if flag.column in self._discounts:
                own = by_member(
                    flags[flag.column], flag.elements, lead, width if flag.by_member else flag.elements
                )[0]
                own = np.where(weights & (own == own), own, 1).astype(float)
                products = np.cumprod(own, axis=1)
                weights = weights * np.concatenate([np.ones_like(own[:, :1]), products[:, :-1]], axis=1)
                factors = factors * products[:, -1]
        return _Run(last, weights, factors, present)

    def _following(self, stored: RowAccess, column: Any, step_ids: Ids, last: Ids, has_axis: bool) -> Any:
        """A column's values at each row's last step; along an axis of members, at each one's own."""
        (index,), rows, latest = column, np.arange(len(last), dtype=np.int64), last.max(axis=1, initial=0)
        members = self._members
        if has_axis and len(members.indexes) == 1:
            return stored.gather(column, step_ids[rows, last[:, members.indexes[0]]])[index]
        found = stored.gather(column, step_ids[rows, latest])[index]
        early, agents = np.nonzero((last != latest[:, None]) & has_axis)
        if not len(early):
            return found
        own = stored.gather(column, step_ids[early, last[early, agents]])[index]
        if not isinstance(found, list):
            found[early, agents] = own[np.arange(len(early), dtype=np.int64), agents]
            return found
        for row, agent, value in zip(early, agents, own, strict=True):
            if agent < len(value):
                found[row] = self._with_member(index, found[row], int(agent), value[agent])
        return found

    def _with_member(self, index: int, team: NDArray[Any], agent: int, own: NDArray[Any]) -> NDArray[Any]:
        if own.shape != team.shape[1:] and self._plan.roles.has_released_flags():
            raise SchemaError(
                f"the agents end at different steps, where {self._selection.schema.names[index]!r} has "
                "different shapes: sample each with agent=, or store the field as a dict by agent"
            )
        # A role that was only guessed must not make the call fail, so then the smaller is zero-padded.
        shape = np.maximum(team.shape, (agent + 1, *own.shape))
        joined = np.zeros(shape, team.dtype)
        joined[tuple(map(slice, team.shape))] = team
        joined[agent] = 0
        joined[agent : agent + 1][(slice(None), *map(slice, own.shape))] = own
        return joined

    def _return(self, index: int, reward: Any, runs: dict[Team, _Run], chosen: _Run, many: bool) -> Any:
        """`many`: the chosen agents have an axis. Each collects a shared reward until its own end."""
        team, has_axis = self._owner(index)
        run, shapes = chosen if team is None else runs[team], None
        weights = run.weights
        if isinstance(reward, list):
            shapes = [item.shape for item in reward[:: weights.shape[1]]]
            if not shapes:
                return []
            reward = dense(reward, weights.shape[:2], weights.shape[2] if has_axis else 0)[0]
            reward = reward[:, :, : weights.shape[2]] if has_axis else reward
        spreads = not has_axis and (many if team is None else team.has_axis)
        if spreads:
            reward = reward if reward.shape[2:] == (1,) and shapes is None else reward[:, :, None]
        elif not has_axis:
            weights = weights[..., 0]
        weights = weights.reshape(weights.shape + (1,) * (reward.ndim - weights.ndim))
        counted = np.where(weights != 0, reward, np.zeros((), reward.dtype))
        if weights.dtype != bool:
            counted = (counted * weights).astype(sum_dtype(reward.dtype))
        sums = self.summed(counted)
        if shapes is not None:
            lead = (slice(None),) * spreads
            return [own[(*lead, *map(slice, shape))] for own, shape in zip(sums, shapes, strict=True)]
        varies = self._has_agents and (self._members.is_ragged if team is None else team.size is None)
        return self._members.listed(sums, run.present) if spreads and varies else sums


def sum_dtype(dtype: np.dtype[Any]) -> str:
    return "float64" if dtype.kind == "f" and dtype.itemsize > 4 else "float32"
