"""The state machine's curation and copies. Each makes one random call, and the same change to the model."""

from dataclasses import replace

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer import checks
from tests.buffer.choices import pick
from tests.buffer.worlds import ADDED
from tests.model.buffers import Model


def _on_both(machine, action, error=rdb.CapacityError):
    """For a call that the model spells as the buffer does."""
    return machine.change(action, action, error)


def some_attrs(rng):
    attrs = {
        "success": bool(rng.integers(2)),
        "grade": float(rng.random()),
        "task": "é" * int(rng.integers(40)),
        "goal": rng.integers(9, size=2),
    }
    return {name: attrs[name] for name in [pick(rng, list(attrs)) for _ in range(2)]}


def _rows_to_remove(machine, rng):
    """Ids: a few that may have gone, a scattering, a run, the newest or whole episodes."""
    live = np.array([row.id for row in machine.model.live()], np.int64)
    at, episodes = rng.integers(len(live) + 1), machine.model.episodes()
    options = [
        machine.some_ids(rng),
        machine.some_ids(rng)[:1],
        rng.permutation(live[rng.random(len(live)) < pick(rng, [0.1, 0.5, 0.8])]),
        live[at : at + pick(rng, [2, 25])],
        live[-pick(rng, [1, 3, 25]) :],
        np.array([row.id for rows in episodes if rng.random() < 0.4 for row in rows], np.int64),
    ]
    return pick(rng, options)


def remove(machine, rng):
    ids = _rows_to_remove(machine, rng)
    with pytest.raises(KeyError):
        machine.buf.remove([*ids, machine.some_ids(rng)[0] + 10**9])

    def by_episodes(buf):
        whole = [episode for episode in buf.episodes() if np.isin(episode.ids, ids).all()]
        return buf.remove(whole) + buf.remove(ids)

    action = by_episodes if rng.random() < 0.3 else lambda buf: buf.remove(ids)
    removed, expected = machine.change(action, lambda model: model.remove(ids.tolist()))
    assert removed == expected
    machine.unsaved |= removed > 0


def annotate(machine, rng):
    ids, attrs = machine.some_ids(rng)[: pick(rng, [1, 1, 9])], some_attrs(rng)
    machine.change(lambda buf: buf.annotate(ids, **attrs), lambda model: model.annotate(ids, attrs), KeyError)
    machine.unsaved |= any(map(machine.model.find, ids))


def clear(machine, rng):
    partition = pick(rng, [None, "unknown", *machine.partitions])
    cleared, expected = _on_both(machine, lambda either: either.clear(partition))
    assert cleared == expected


def resize(machine, rng):
    capacity, options = pick(rng, [1, 3, 8, 20, 70, None]), {}
    if machine.subject.has_a_plain_store and rng.random() < 0.3:
        options["partition_capacity"] = pick(rng, [3, 30, {0: 25}, {"demo": 2, 7: 9}])
    _on_both(machine, lambda either: either.resize(capacity, **options), ValueError)


def add_field(machine, rng):
    name, world = pick(rng, list(ADDED)), machine.world
    _on_both(machine, lambda either: either.add_field(name, ADDED[name]))
    if name not in world.added:
        machine.world, machine.unsaved = replace(world, added=(*world.added, name)), True


def make_mutable(machine, rng):
    world = machine.world
    name = pick(rng, world.could_be_mutable())
    _on_both(machine, lambda either: either.make_mutable(name))
    if name not in world.mutable():
        machine.world, machine.unsaved = replace(world, made_mutable=(*world.made_mutable, name)), True


def reopened(model):
    """What a store shows of it."""
    model = model.copy()
    Model.reopen(model)
    return model


def merge(machine, rng):
    """One of its own checkpoints, if that has no field that this has not."""
    number, model = pick(rng, list(machine.saved)), machine.model
    other, into = machine.saved[number].model, pick(rng, [None, None, "merged", *machine.partitions])
    has_no_room = (
        isinstance(limits := model.partition_capacity, dict) and sum(limits.values()) == model.capacity
    )
    if has_no_room or not other.mutable <= model.mutable or len(other.live()) > 100:
        return
    source = machine.cleanup.enter_context(rdb.open(machine.path, checkpoint=number, readonly=True))
    machine.change(lambda buf: buf.merge(source, partition=into), lambda model: model.merge(other, into))
    machine.unsaved |= len(source) > 0


def save_a_copy(machine):
    path = machine.path.with_name("copy")
    machine.buf.save(path)
    with rdb.open(path, readonly=True) as saved:
        checks.check_copy(saved, reopened(machine.model))


def save_some_rows(machine, rng):
    """Only where the rows have keys can it be told which were chosen."""
    model, path = machine.model, machine.path.with_name("some")
    by_key = {row.values.get("key"): row.id for row in model.live()}
    is_told = None not in by_key and len(by_key) == len(model.live())
    count = int(rng.integers(len(by_key) + 1)) if is_told else len(model.live()) + 1
    machine.buf.save(path, rows=count)
    with rdb.open(path, readonly=True) as saved:
        assert len(saved) == min(count, len(model.live()))
        keys = saved.get(saved.ids())["key"] if is_told and len(saved) else ()
        expected = Model(None, has_priorities=model.has_priorities)
        expected.merge(model, kept={by_key[key] for key in keys} if is_told else None, renames=False)
        expected.capacity, expected.is_stream = model.capacity, model.is_stream
        checks.check_copy(saved, expected)
