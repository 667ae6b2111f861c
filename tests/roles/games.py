"""Random games whose agents end, join and respawn, as several libraries would write them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

import replaydb as rdb

AGENTS, GAMMA, FILLER = 4, 0.5, -1.0
GROUPS = {"red": [0], "blue": [1, 2, 3]}


class Step(NamedTuple):
    obs: float
    reward: float
    next_obs: float
    terminated: bool
    truncated: bool


class Turn(NamedTuple):
    """One row. `steps` has the agents that are alive in it."""

    episode: int
    steps: dict[int, Step]
    is_last: bool
    team: int


def play(seed, episodes=6, *, late=True, everyone_at_first=False, teams_vary=False):
    """One agent, at random, lasts through each episode. Any other may end, and come back later."""
    rng, turns, fresh = np.random.default_rng(seed), [], iter(range(1, 1 << 20))
    for episode in range(episodes):
        team = int(rng.integers(1, AGENTS + 1)) if teams_vary else AGENTS
        length, survivor = int(rng.integers(1, 10)), int(rng.integers(team))
        whole = not late or (everyone_at_first and episode == 0)
        obs = {a: float(next(fresh)) for a in range(team) if a == survivor or whole or rng.random() < 0.6}
        born = {}  # One that ended at once would look like a placeholder.
        for t in range(length):
            steps = {}
            for agent in sorted(obs):
                ends = t == length - 1 or (agent != survivor and agent not in born and rng.random() < 0.25)
                dies = bool(ends and rng.random() < 0.7)
                steps[agent] = Step(
                    obs[agent], float(rng.integers(8)), float(next(fresh)), dies, ends and not dies
                )
            turns.append(Turn(episode, steps, t == length - 1, team))
            obs = {a: step.next_obs for a, step in steps.items() if not step.terminated | step.truncated}
            absent = [a for a in range(team) if a not in obs and t < length - 2]
            born = {a: float(next(fresh)) for a in absent if rng.random() < 0.25}
            obs |= born
    return turns


class Style:
    """
    Attributes:
        leaves: A row lacks the agents that are not alive.
        names: The fields that stand for `Step`'s.
    """

    leaves, names = False, Step._fields

    def options(self):
        return {}

    def turns(self, seed):
        return play(seed, late=False)

    def agent(self, index):
        return index

    def own(self, batch, index):
        """An agent's rewards, next observations, discounts, steps and `alive` in a batch of all agents."""
        fields = [self._own(batch[name], index) for name in self.names[1:3]]
        at = self._position(index)
        return *fields, batch.discount[:, at], batch.steps[:, at], batch.alive[:, at]

    def _own(self, values, index):
        return values[:, index]

    def _position(self, index):
        return index

    def has(self, turn, index):
        return index in turn.steps or (not self.leaves and index < turn.team)

    def rows(self, turns):
        """An agent that has ended keeps its flag raised, and has a placeholder."""
        last = {}
        for turn in turns:
            last = {a: Step(FILLER, 0.0, FILLER, *step[3:]) for a, step in last.items()} | turn.steps
            steps = turn.steps if self.leaves else {a: last[a] for a in range(turn.team)}
            columns = zip(*steps.values(), strict=True)
            yield self.row(
                turn, {n: dict(zip(steps, c, strict=True)) for n, c in zip(self.names, columns, strict=True)}
            )

    def row(self, turn, by_agent):
        return {name: np.array(list(values.values())) for name, values in by_agent.items()}


class Arrays(Style):
    """An axis of agents."""


class Plurals(Style):
    names = ("obs", "rewards", "obs_next", "terminals", "timeouts")


class Frames(Style):
    """Observations that are large enough to be shared in the heap."""

    def row(self, turn, by_agent):
        row = super().row(turn, by_agent)
        return row | {name: np.repeat(row[name][:, None], 40, axis=1) for name in ("obs", "next_obs")}


class Dicts(Style):
    def agent(self, index):
        return f"agent_{index}"

    def row(self, turn, by_agent):
        return {name: {self.agent(a): v for a, v in values.items()} for name, values in by_agent.items()}

    def own(self, batch, index):
        order = [self.agent(a) for a in self.order]
        at = order.index(self.agent(index))
        fields = [batch[f"{name}/{self.agent(index)}"] for name in self.names[1:3]]
        return *fields, batch.discount[:, at], batch.steps[:, at], batch.alive[:, at]

    order = range(AGENTS)


class Leaving(Dicts):
    leaves = True

    def turns(self, seed):
        return play(seed, everyone_at_first=True)


class Joining(Leaving):
    """The first row does not have every agent."""

    def turns(self, seed):
        return play(seed)


class IntKeys(Joining):
    def agent(self, index):
        return 10 - index


class PettingZoo(Joining):
    """A step's `next_obs` is the following row's `obs`. So an agent that has ended is still in that, and one
    that is born is in the outcome of the step before its first action."""

    def turns(self, seed):
        turns = super().turns(seed)
        for before, turn in pairwise(turns):
            for agent in [a for a, step in before.steps.items() if any(step[3:]) and not before.is_last]:
                if agent in turn.steps:  # One step's outcome cannot both end an agent and bring it back.
                    before.steps[agent] = before.steps[agent]._replace(
                        next_obs=turn.steps[agent].obs, terminated=False, truncated=False
                    )
        return turns

    def rows(self, turns):
        obs = None
        for turn, after, row in zip(turns, [*turns[1:], None], super().rows(turns), strict=True):
            row["action"] = dict.fromkeys(row["obs"], 0)
            for agent in () if turn.is_last else after.steps.keys() - turn.steps.keys():
                born = Step(0, 0.0, after.steps[agent].obs, False, False)
                for name, value in zip(self.names[1:], born[1:], strict=True):
                    row[name][self.agent(agent)] = value
            row["obs"], obs = obs or row["obs"], None if turn.is_last else row["next_obs"]
            yield row


class RLlib(Joining):
    names = ("obs", "rewards", "new_obs", "terminateds", "truncateds")

    def row(self, turn, by_agent):
        row = super().row(turn, by_agent)
        died = turn.is_last and all(step.terminated for step in turn.steps.values())
        row["terminateds"]["__all__"], row["truncateds"]["__all__"] = died, turn.is_last and not died
        return row


class Groups(Style):
    def row(self, turn, by_agent):
        row = super().row(turn, by_agent)
        return {name: {group: own[at] for group, at in GROUPS.items()} for name, own in row.items()}

    def _own(self, values, index):
        return np.column_stack([values[group] for group in GROUPS])[:, index]


class Ragged(Style):
    def options(self):
        return {"fields": {name: rdb.Field(shape=(None,)) for name in self.names}}

    def turns(self, seed):
        return play(seed, late=False, teams_vary=True)

    def own(self, batch, index):
        return super().own(batch.padded(), index)


STYLES = [Arrays, Plurals, Frames, Dicts, Leaving, Joining, IntKeys, PettingZoo, RLlib, Groups, Ragged]


def true_return(turns, at, agent, n, held):
    """The reward, next observation, discount and steps from row `at`, over the rows in `held`."""
    total = 0.0
    for k in range(n):
        step = turns[at + k].steps[agent]
        total += GAMMA**k * step.reward
        if step.terminated or step.truncated or at + k + 1 not in held or k == n - 1:
            return total, step.next_obs, 0.0 if step.terminated else GAMMA ** (k + 1), k + 1


def assert_true(buf, style, turns, ids=None):
    """`ids[k]` is the id of turn k. The buffer may have lost any of them."""
    ids = np.arange(len(turns)) if ids is None else np.asarray(ids)
    held = np.flatnonzero(np.isin(ids, buf.ids()))
    assert len(held) == len(buf) > 0
    episodes = {}
    for at in held:
        episodes.setdefault(turns[at].episode, []).append(ids[at])
    found = sorted(buf.episodes(), key=lambda episode: ids.tolist().index(episode.ids[0]))
    assert [episode.ids.tolist() for episode in found] == list(episodes.values())
    for episode in found:
        turn = turns[ids.tolist().index(episode.ids[-1])]
        assert episode.finished == turn.is_last
        if style.leaves or len(turn.steps) == turn.team:
            assert episode.terminated == (turn.is_last and all(s.terminated for s in turn.steps.values()))

    view = rdb.NStep(3, GAMMA)
    joint = buf.get(ids[held], view=view)
    if isinstance(style, Dicts):
        style.order = [
            next(a for a in range(AGENTS) if str(style.agent(a)) == str(key)) for key in buf.roles["agents"]
        ]
    for agent in range(AGENTS):
        having = [at for at in held if style.has(turns[at], agent)]
        if not having:
            continue
        readings = [style.own(joint, agent)]
        if not isinstance(style, Groups):
            own = buf.get(ids[held], view=view, agent=style.agent(agent))
            readings.append((*(own[name] for name in style.names[1:3]), own.discount, own.steps, own.alive))
            drawn = buf.sample(len(having), replace=False, agent=style.agent(agent))
            assert sorted(drawn.ids) == sorted(ids[having])
            np.testing.assert_allclose(buf.sample(1, agent=style.agent(agent)).probabilities, 1 / len(having))
        for *values, alive in readings:
            for position, at in enumerate(held):
                is_alive = agent in turns[at].steps
                assert alive[position] == is_alive, f"agent {agent} in row {at}"
                if is_alive:
                    got = tuple(np.ravel(each[position])[0] for each in values)
                    assert got == true_return(turns, at, agent, 3, held), f"agent {agent} in row {at}"
                elif style.leaves:
                    assert values[2][position] == values[3][position] == 0
