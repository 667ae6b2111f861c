"""Holds a buffer's rows, and what its batches show of them, to the model."""

import numpy as np

from tests.buffer.support import assert_same
from tests.buffer.worlds import flatten
from tests.model.buffers import Timeline, ended, terminated
from tests.model.views import Episodes, NStep, Offsets, View, Window, covers


def check_contents(buf, model):
    rows = model.live()
    assert (len(buf), buf.capacity, dict(buf.partitions)) == (len(rows), model.capacity, model.sizes())
    ids = buf.ids()
    if model.chooses_ids:  # The order of the partitions is not promised either.
        by_id = Timeline(model).by_id
        names = list(dict.fromkeys(by_id[i].partition for i in ids.tolist()))
        rows.sort(key=lambda row: names.index(row.partition))
    assert ids.tolist() == [row.id for row in rows]
    stats = buf.stats()
    assert (stats["rows"], stats["added"]) == (len(rows), model.total_added())
    if rows:
        fields = flatten(buf.get(ids))
        for position, row in enumerate(rows):
            assert_same({name: values[position] for name, values in fields.items()}, row.values)
    if model.has_priorities:
        assert buf.priorities(ids).tolist() == [row.priority for row in rows]
    if hasattr(buf, "episodes"):
        _check_episodes(buf, model)


def _check_episodes(buf, model):
    episodes, expected = buf.episodes(), model.episodes()
    if model.chooses_ids:
        episodes.sort(key=lambda episode: episode.ids[0])
        expected.sort(key=lambda rows: rows[0].id)
    assert [episode.ids.tolist() for episode in episodes] == [[row.id for row in run] for run in expected]
    for episode, (*_, last) in zip(episodes, expected, strict=True):
        assert (episode.ended, episode.complete) == (
            model.episode_has_ended(last),
            model.episode_is_complete(last),
        )
        assert_same(episode.attrs, model.attrs_of(last))
        assert episode.partition == last.partition
        assert model.is_stream(episode.stream, last.stream)
        assert episode.finished == np.all(ended(last.values))
        if np.ndim(ended(last.values)) == 0:
            assert episode.terminated == terminated(last.values)


def check_copy(buf, model):
    """For one that is not read in any other way: its rows, and how they follow each other."""
    check_contents(buf, model)
    timeline, rows = Timeline(model), model.live()
    if rows:
        assert buf.step_numbers(buf.ids()).tolist() == [row.episode.step for row in rows]
        crossing = Window(2, pad=True, cross_episodes=True, before=1)
        RowCheck(timeline, None, View(crossing))(buf.get(buf.ids(), view=crossing.real()))
        assert buf.count(Episodes().real()) == sum(Episodes().can_start(timeline, row) for row in rows)


def _check_attrs(columns, expected):
    assert set(columns) >= {name for own in expected for name in own}
    for name, column in columns.items():
        for value, own in zip(column, expected, strict=True):
            assert np.array_equal(value, own[name]) if name in own else (value is None or np.isnan(value)), (
                name
            )


class RowCheck:
    """Each row of a batch is the model's view of its id."""

    def __init__(self, timeline, world, view, agent=None, fields=None):
        self.timeline, self.world, self.view, self.agent, self.fields = timeline, world, view, agent, fields

    def __call__(self, batch):
        view, starts = self.view, [self.timeline.by_id[i] for i in batch.ids.tolist()]
        assert batch.partitions.tolist() == [row.partition for row in starts]
        _check_attrs(batch.attrs, list(map(self.timeline.model.attrs_of, starts)))
        for extra in (batch.discount, batch.steps):
            assert (extra is not None) == (view.n_step is not None)
        for extra in (batch.mask, batch.first, batch.step_ids):
            assert (extra is not None) == (view.shape is not None and not isinstance(view.shape, Offsets))
        fields = flatten(batch)
        assert all(len(values) == len(starts) for values in fields.values())
        if view.later is not None:
            self._check_later(fields, starts)
        assert set(fields) == set(filter(self._is_wanted, starts[0].values))
        self._check_which_masks(batch, fields)
        for position, start in enumerate(starts):
            actual = {name: values[position] for name, values in fields.items()}
            actual |= {name: getattr(batch, name)[position] for name in ("discount", "steps") if view.n_step}
            steps = self._checked_steps(batch, position, starts)
            self._check_some_goal(actual, start, steps)

    def _is_wanted(self, field):
        return self.fields is None or any(covers(name, field) for name in self.fields)

    def _narrowed(self, name, value):
        has_agents = self.agent is not None and name not in self.world.extras and np.ndim(value)
        return value[self.agent] if has_agents else value

    def _check_later(self, fields, starts):
        """Takes out the fields that the user's view added."""
        later = [self.timeline.step(row, self.view.later) for row in starts]
        expected = {"later": np.array([row.id if row else -1 for row in later])}
        if not (self.view.shape or self.view.n_step or self.view.hindsight):
            build = View(n_step=NStep(2, 0.5)).builder(self.timeline, None)
            rewards = [build((a or b).id).values["reward"] for a, b in zip(later, starts, strict=True)]
            expected["later_reward"] = np.array([self._narrowed("reward", value) for value in rewards])
        for name in filter(self._is_wanted, expected):
            assert_same(fields.pop(name), expected[name], name)
        if self._is_wanted("noise"):
            assert len(set(fields.pop("noise"))) == len(starts)

    def _check_which_masks(self, batch, fields):
        shape, masked = self.view.shape, set(batch.masks or ())
        if isinstance(shape, Offsets):
            read = {shape.name_for(field) for field in fields} - {None}
            assert read <= masked <= {name for name in shape.offsets if any(covers(name, f) for f in fields)}
            assert self.fields or masked == set(shape.offsets)
        else:
            assert not masked

    def _checked_steps(self, batch, position, starts):
        """Checks the row's masks. Returns a function from a field's name to its steps, or to None."""
        shape, start = self.view.shape, starts[position]
        if shape is None:
            return lambda name: None
        if isinstance(shape, Offsets):
            by_name = {name: shape.steps_of(self.timeline, start, name) for name in shape.offsets}
            for name, mask in (batch.masks or {}).items():
                assert_same(mask[position], np.array([row is not None for row in by_name[name].real]), name)
            return lambda name: by_name.get(
                shape.name_for("reward" if name in ("discount", "steps") else name)
            )
        steps = shape.steps(self.timeline, start, starts)
        assert_same(batch.step_ids[position], np.array([row.id if row else -1 for row in steps.real]), "ids")
        assert_same(batch.mask[position], np.array([row is not None for row in steps.real]), "mask")
        first = [row is not None and row.episode.step == 0 for row in steps.real]
        assert_same(batch.first[position], np.array(first), "first")
        return lambda name: steps

    def _check_some_goal(self, actual, start, steps):
        failures = []
        for goal in self.view.goals(self.timeline, start):
            try:
                return self._check_values(actual, start, steps, self.view.builder(self.timeline, goal))
            except AssertionError as failure:
                failures.append(failure)
        if len(failures) == 1:
            raise failures[0]
        raise AssertionError(f"no goal fits row {start.id}: {failures}")

    def _check_values(self, actual, start, steps_of, build):
        def expected(row, name):
            built = build(row.id)
            return self._narrowed(name, built.values[name] if name in built.values else getattr(built, name))

        for name in sorted(actual, key=lambda name: "desired" not in name):  # A wrong goal fails at once.
            steps = steps_of(name)
            if steps is None:
                assert_same(actual[name], expected(start, name), f"{name} of {start.id}")
                continue
            assert len(actual[name]) == len(steps.shown), name
            for t, (value, row) in enumerate(zip(actual[name], steps.shown, strict=True)):
                if row is None:
                    assert not np.any(value), f"{name} of {start.id} is not zero at {t}"
                else:
                    assert_same(value, expected(row, name), f"{name} of {start.id} at {t}")
