"""What the kernels need to find episodes' boundaries where flags and next values alone do not tell them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaydb._store.format.teams import Flag, Teams

# Each stream carries a hash of its episode's id; a word that says what follows; a hash of the next values
# that are no agent's; and one of each agent's.
_EPISODE_BYTES, _HEADER_BYTES, _HASH_BYTES = 8, 24, 8
RAGGED_MEMBERS = 64  # In a team whose size varies, only so many are compared one by one.


class Comparison(NamedTuple):
    """A row's `current` column must equal the previous row's `following`, both taken as `dtype`."""

    current: int
    following: int
    dtype: np.dtype[Any]


class Squad(NamedTuple):
    """A team, as the kernels take it."""

    size: int  # -1 if it varies.
    presence: int
    flags: list[Flag]
    parts: list[tuple[Comparison, bool]]  # Each with whether it has an axis of members.
    hashes: int  # How many of its members have a place in the carried bytes.


class BoundaryPlan:
    def __init__(self, teams: Teams, episode: list[int], comparisons: Sequence[Comparison]) -> None:
        self.episode, self.first_flags = episode, teams.first_flags
        self.row_kinds = teams.row_kinds
        tracked = teams.tracked()
        owners = [(each, *teams.owner(each.following)) for each in comparisons if tracked]
        self.unowned = [(each, False) for each, owner, _ in owners if owner is None]
        self.squads = [
            Squad(
                -1 if team.size is None else team.size,
                team.presence,
                team.flags,
                [(each, has_axis) for each, owner, has_axis in owners if owner is team],
                0 if not owners else RAGGED_MEMBERS if team.size is None else team.size,
            )
            for team in tracked
        ]
        # Whether an agent can be gone from a row with no warning in the one before, under this layout.
        self.may_vanish = any(team.presence >= 0 or team.size is None for team in tracked)
        self.carried_bytes = _EPISODE_BYTES * bool(episode)
        if owners:
            self.carried_bytes = _HEADER_BYTES + _HASH_BYTES * sum(squad.hashes for squad in self.squads)

    def is_needed(self) -> bool:
        return bool(self.squads or self.episode or self.first_flags)
