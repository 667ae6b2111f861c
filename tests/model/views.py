"""Which rows may start a view, and what the view of each holds. `real()` makes replaydb's own."""

import copy
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

import replaydb as rdb
from tests.model import users
from tests.model.buffers import FLAGS, ended, terminated


class Steps(NamedTuple):
    """One row's steps along a batch's time axis."""

    real: list  # None at padding
    shown: list  # whose values appear; None is zeros


def _steps(timeline, start, offsets, pad, cross_episodes=False):
    real = [timeline.step(start, offset, cross_episodes) for offset in offsets]
    if pad != "edge":
        return Steps(real, real)

    def nearest(offset):
        return timeline.step(start, offset, cross_episodes) or nearest(offset - (1 if offset > 0 else -1))

    return Steps(real, [nearest(offset) for offset in offsets])


def covers(name, field):
    return field == name or field.startswith(name + "/")


@dataclass(frozen=True)
class Window:
    length: int
    pad: bool | str = False
    cross_episodes: bool = False
    before: int = 0
    stride: int = 1

    def real(self):
        options = {"cross_episodes": self.cross_episodes, "before": self.before, "stride": self.stride}
        return rdb.Window(self.length, pad=self.pad, **options)

    @property
    def limits_starts(self):
        return self.stride > 1 or (not self.pad and self.length > 1)

    def can_get(self, timeline, row):
        return bool(self.pad or timeline.step(row, self.length - 1, self.cross_episodes))

    def can_start(self, timeline, row):
        return row.episode.step % self.stride == 0 and self.can_get(timeline, row)

    def steps(self, timeline, start, batch):
        return _steps(timeline, start, range(-self.before, self.length), self.pad, self.cross_episodes)


@dataclass(frozen=True)
class Episodes:
    max_length: int | None = None
    limits_starts = True

    def real(self):
        return rdb.Episodes(self.max_length)

    def can_get(self, timeline, row):
        return True

    def can_start(self, timeline, row):
        return row.episode.step == 0 and timeline.model.episode_is_complete(row)

    def steps(self, timeline, start, batch):
        longest = max(len(timeline.rest(row, self.max_length)) for row in batch)
        return _steps(timeline, start, range(longest), "zero")


@dataclass(frozen=True)
class Offsets:
    offsets: dict
    pad: str | None = "edge"

    def real(self):
        return rdb.Offsets(self.offsets, pad=self.pad)

    @property
    def limits_starts(self):
        return self.pad is None and any(any(offsets) for offsets in self.offsets.values())

    def can_get(self, timeline, row):
        needed = [] if self.pad else [offset for offsets in self.offsets.values() for offset in offsets]
        return all(timeline.step(row, offset) for offset in needed)

    can_start = can_get

    def name_for(self, field):
        return max((name for name in self.offsets if covers(name, field)), key=len, default=None)

    def steps_of(self, timeline, start, name):
        return _steps(timeline, start, self.offsets[name], self.pad)


@dataclass(frozen=True)
class NStep:
    n: int
    gamma: float

    def real(self):
        return rdb.NStep(self.n, self.gamma)

    def fold(self, steps):
        """The n-step fields of the first of these steps' values, its discount, and the steps taken."""
        values = copy.deepcopy(steps[0])
        own_ends = np.ndim(ended(values)) > 0
        if not own_ends:  # A relabelled step may end the return before the episode ends.
            steps = steps[: next((i + 1 for i, step in enumerate(steps) if ended(step)), None)]
        from_last = [name for name in values if name.startswith("next_") or name in FLAGS]
        values |= {name: copy.deepcopy(steps[-1][name]) for name in from_last}
        reward, shape = np.zeros_like(values["reward"]), np.shape(ended(values))
        discount, taken = np.zeros(shape, np.float32), np.zeros(shape, np.int64)
        for agent in np.ndindex(shape):  # once, with an empty index, if the flags are not per agent
            k = taken[agent] = next((i + 1 for i, step in enumerate(steps) if ended(step)[agent]), len(steps))
            reward[agent] = sum(self.gamma**i * steps[i]["reward"][agent] for i in range(k))
            discount[agent] = 0 if np.asarray(terminated(steps[k - 1]))[agent].any() else self.gamma**k
            for name in from_last if own_ends else ():
                values[name][agent] = steps[k - 1][name][agent]
        return values | {"reward": reward}, discount, taken


@dataclass(frozen=True)
class Hindsight:
    strategy: str
    ratio: float = 1.0
    terminates: bool = False
    info: str | None = None

    def real(self):
        options = {"strategy": self.strategy, "ratio": self.ratio, "info": self.info}
        return rdb.Hindsight(
            users.goal_reward, terminated_fn=users.goal_reached if self.terminates else None, **options
        )

    def goals(self, timeline, start):
        """Each that the row may be given. None is its own."""
        future = timeline.rest(start)
        past = timeline.rest(start, direction=-1)
        sources = {"future": future, "final": future[-1:], "episode": past + future}[self.strategy]
        goals = [row.values["next_obs/achieved_goal"] for row in sources]
        return list({goal.tobytes(): goal for goal in goals}.values()) + [None] * (self.ratio < 1)

    def relabelled(self, values, goal):
        arguments = [values["next_obs/achieved_goal"][None], goal[None]]
        if self.info == "next_obs":
            arguments.append({"achieved_goal": arguments[0]})
        elif self.info is not None:
            arguments.append(values[self.info][None] if self.info == "latent" else [values[self.info]])
        values = values | {"obs/desired_goal": goal, "next_obs/desired_goal": goal}
        values["reward"] = users.goal_reward(*arguments)[0]
        if self.terminates:
            reached = users.goal_reached(*arguments)[0]
            flags = {"terminated": reached, "done": reached | values.get("truncated", False)}
            values |= {name: flag for name, flag in flags.items() if name in values}
        return values


class Built(NamedTuple):
    """What one step shows."""

    values: dict
    discount: np.ndarray | None = None
    steps: np.ndarray | None = None


@dataclass(frozen=True)
class View:
    """A list of views, which may be empty."""

    shape: Window | Episodes | Offsets | None = None
    n_step: NStep | None = None
    hindsight: Hindsight | None = None
    later: int | None = None  # the offset of a `users.Later`
    spelling: int = 0  # seeds the list's order and type, which must not matter

    def real(self):
        rng = np.random.default_rng(self.spelling)
        views = [view.real() for view in (self.shape, self.n_step, self.hindsight) if view]
        views = [views[i] for i in rng.permutation(len(views))]
        if self.later is not None:
            views.append(users.Later(self.later, reads_there=not views))
        if len(views) < 2 and self.spelling % 3 == 0:
            return views[0] if views else None
        return tuple(views) if self.spelling % 2 else views

    @property
    def limits_starts(self):
        return self.shape is not None and self.shape.limits_starts

    def can_get(self, timeline, row):
        return self.shape is None or self.shape.can_get(timeline, row)

    def starts(self, timeline, among=None):
        """partition -> its valid starts, oldest first; of a subset, given its ids."""

        def is_start(row):
            is_chosen = among is None or row.id in among
            return is_chosen and (self.shape is None or self.shape.can_start(timeline, row))

        return {name: list(filter(is_start, rows)) for name, rows in timeline.model.rows.items()}

    def goals(self, timeline, start):
        return self.hindsight.goals(timeline, start) if self.hindsight else [None]

    def builder(self, timeline, goal):
        """A function from a step's id to what it shows, in a row that has been given this goal."""

        def values(row):
            return row.values if goal is None else self.hindsight.relabelled(row.values, goal)

        @cache
        def build(row_id):
            row = timeline.by_id[row_id]
            if self.n_step is None:
                return Built(values(row))
            return Built(*self.n_step.fold([values(step) for step in timeline.rest(row, self.n_step.n)]))

        return build
