"""Tells a field's real values from the zeros of a missing agent, and from a finished one's placeholders."""

from typing import Any

import numpy as np

from replaydb._engine.plans.plan import ReadPlan
from replaydb._store.format.plan import Plan
from replaydb._store.format.teams import HAS_NEXT, PRESENT
from replaydb.batch import Batch


class RealValues:
    """
    Attributes:
        read_plan: How to read the batches that it is given.
        by_member: Whether the field's first axis has agents that end apart.
    """

    def __init__(self, plan: Plan, name: str) -> None:
        index = plan.schema.names.index(name)
        team, has_axis = plan.teams.owner(index) if plan.teams.end_apart else (None, False)
        self._has_team, self.by_member = team is not None, has_axis
        self._presence = plan.schema.names[team.presence] if team and team.presence >= 0 else None
        # An agent may have a reward on being born, before it is there.
        is_reward, is_next = index in plan.roles.reward, index in plan.roles.following
        self._needed = PRESENT | HAS_NEXT if is_reward else HAS_NEXT if is_next else PRESENT
        self.read_plan = ReadPlan(
            (name,), with_presence=True, with_attrs=False, alive_of_field=self._has_team
        )

    def among(self, batch: Batch) -> Any:
        """A bool for each row or, `by_member`, a row of them; None if all are real."""
        if not self._has_team:
            return None
        alive = batch.alive
        states = np.full(len(alive), PRESENT | HAS_NEXT) if self._presence is None else batch[self._presence]
        is_given, is_absent = states & self._needed != 0, states & PRESENT == 0
        if isinstance(alive, list):
            rows = zip(alive, is_given, is_absent, strict=True)
            real = [given[np.newaxis] if absent else own & given for own, given, absent in rows]
            return real if self.by_member else np.array([own.any() for own in real], bool)
        found = (alive | is_absent[:, np.newaxis]) & is_given[:, np.newaxis]
        return None if found.all() else found if self.by_member else found.any(axis=1)

    def kept(self, values: Any, real: Any) -> Any:
        """The real ones. Where members' values share an array, each of them becomes a row."""
        if real is None:
            return values
        if not isinstance(values, list):
            return values[real][:, np.newaxis] if self.by_member else values[real]
        if not self.by_member:
            return [value for value, is_real in zip(values, real, strict=True) if is_real]
        return [value[np.resize(own, len(value))] for value, own in zip(values, real, strict=True)]

    def zeroed(self, values: Any, real: Any) -> Any:
        """With zeros in place of the others. A ragged field's rows may lose them instead."""
        if real is None:
            return values
        if not isinstance(values, list):
            return np.where(real.reshape(real.shape + (1,) * (values.ndim - real.ndim)), values, 0)
        if self.by_member:
            return self.kept(values, real)
        return [
            value if is_real else np.zeros_like(value) for value, is_real in zip(values, real, strict=True)
        ]
