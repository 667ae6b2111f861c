"""Holds a buffer, and the batches that it gives, to the model."""

import math

import numpy as np

import replaydb as rdb
from tests.buffer.support import assert_same
from tests.buffer.worlds import flatten
from tests.model import ended, terminated


def goal_reward(achieved, desired):
    return -np.abs(achieved - desired).sum(axis=-1)


def goal_reached(achieved, desired):
    return (achieved == desired).all(axis=-1)


def check_contents(buf, model):
    rows = model.live()
    assert (len(buf), buf.capacity, dict(buf.partitions)) == (len(rows), model.capacity, model.sizes())
    ids = buf.ids()
    if model.chooses_ids:  # The order of the partitions is not promised either.
        names = list(dict.fromkeys(model.find(i).partition for i in ids.tolist()))
        rows.sort(key=lambda row: names.index(row.partition))
    assert ids.tolist() == [row.id for row in rows]
    stats, added = buf.stats(), model.total_added()
    assert (stats["rows"], stats["added"]) == (len(rows), added)
    if rows:
        fields = flatten(buf.get(ids))
        for position, row in enumerate(rows):
            assert_same({name: values[position] for name, values in fields.items()}, row.values)
    if model.sampler:
        assert buf.priorities(ids).tolist() == [row.priority for row in rows]
    if hasattr(buf, "episodes"):
        _check_episodes(buf, model)


def _check_episodes(buf, model):
    episodes, expected = buf.episodes(), model.episodes()
    assert [episode.ids.tolist() for episode in episodes] == [[row.id for row in run] for run in expected]
    for episode, (*_, last) in zip(episodes, expected, strict=True):
        assert episode.partition == last.partition
        assert model.is_stream(episode.stream, last.stream)
        assert episode.finished == np.all(ended(last.values))
        if np.ndim(ended(last.values)) == 0:
            assert episode.terminated == terminated(last.values)


def share_bounds(share, batch_size):
    """The fewest and the most rows that a share of a batch may come to."""
    return math.floor(share * batch_size + 1e-9), math.ceil(share * batch_size - 1e-9)


def check_draw(batch, model, pools, batch_size, options):
    """The ids are drawable and shared out exactly, with the true probabilities and weights."""
    ids = batch.ids.tolist()
    assert (batch.ids.dtype, len(ids)) == (np.int64, batch_size)
    assert options["replace"] or len(set(ids)) == batch_size
    chances, ratios = {}, {}
    for share, masses in pools:
        fewest, most = share_bounds(share, batch_size)
        assert fewest <= sum(i in masses for i in ids) <= most
        total = sum(masses.values())
        chances |= {i: share * mass / total for i, mass in masses.items() if mass}
        ratios |= {i: len(masses) * mass / total for i, mass in masses.items()}
    assert set(ids) <= set(chances)
    assert batch.partitions.tolist() == [model.find(i).partition for i in ids]
    assert (batch.probabilities.dtype, batch.weights.dtype) == (np.float64, np.float32)
    np.testing.assert_allclose(batch.probabilities, [chances[i] for i in ids], rtol=1e-9)
    beta = options.get("beta", model.sampler.beta) if model.sampler else 0
    weights = np.array([ratios[i] ** -beta for i in ids])
    np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-5)


def check_rows(batch, model, world, options):
    """Each row of the batch is the model's view of its id."""
    view, agent, fields = options.get("view"), options.get("agent"), flatten(batch)
    assert (batch.discount is not None) == isinstance(view, rdb.NStep)
    for extra in (batch.mask, batch.first, batch.step_ids):
        assert (extra is not None) == isinstance(view, rdb.Window)

    def narrowed(values):
        wanted = options.get("fields") or values
        return {
            name: value if agent is None or name in world.extras else value[agent]
            for name, value in values.items()
            if name in wanted or name.split("/")[0] in wanted
        }

    for position, row_id in enumerate(batch.ids.tolist()):
        start, actual = model.find(row_id), {name: values[position] for name, values in fields.items()}
        if isinstance(view, rdb.Window):
            steps = model.steps_from(start, view.cross_episodes)[: view.length]
            _check_window(batch, position, actual, steps, narrowed)
        elif isinstance(view, rdb.NStep):
            values, discount = model.n_step(start, view.n, view.gamma)
            assert_same(actual, narrowed(values))
            if agent is not None and discount.ndim:
                discount = discount[agent]
            assert_same(batch.discount[position], discount.astype(np.float32))
        elif isinstance(view, rdb.Hindsight):
            goal = actual["obs/desired_goal"]
            assert goal.tolist() in [g.tolist() for g in model.hindsight_goals(start, view.strategy)]
            assert_same(actual, _relabelled(start.values, goal, view))
        else:
            assert_same(actual, narrowed(start.values))


def _check_window(batch, position, actual, steps, narrowed):
    padding = batch.mask.shape[1] - len(steps)
    assert batch.mask[position].tolist() == [True] * len(steps) + [False] * padding
    assert batch.step_ids[position].tolist() == [row.id for row in steps] + [-1] * padding
    assert batch.first[position].tolist() == [row.begins for row in steps] + [False] * padding
    for t, row in enumerate(steps):
        assert_same({name: values[t] for name, values in actual.items()}, narrowed(row.values))
    for name, values in actual.items():
        assert len(values) == len(steps) + padding, name
        assert not any(np.any(value) for value in values[len(steps) :]), name


def _relabelled(values, goal, view):
    achieved = values["next_obs/achieved_goal"]
    values = values | {"obs/desired_goal": goal, "next_obs/desired_goal": goal}
    values["reward"] = goal_reward(achieved, goal)
    if view.terminated_fn is not None:
        reached = goal_reached(achieved, goal)
        flags = {"terminated": reached, "done": reached | values.get("truncated", False)}
        values |= {name: flag for name, flag in flags.items() if name in values}
    return values
