"""The state machine's reads. Each makes one random call, and holds the answer to the model."""

import contextlib

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer import choices
from tests.buffer.checks import RowCheck
from tests.buffer.choices import pick
from tests.buffer.support import assert_same
from tests.model import samplers, users
from tests.model.buffers import Timeline
from tests.model.draws import Draw
from tests.model.views import Offsets, View


def _readable(machine, buf, of_subset):
    return machine.subsets[buf is machine.buf] if of_subset else buf


def select(machine, rng):
    """The subset is read from then on, while its rows come to have holes, move and go."""
    ids = [row.id for row in machine.model.live() if rng.random() < 0.6]
    fraction, splits = pick(rng, [0.3, 0.6]), len(machine.model.episodes()) > 1 and rng.random() < 0.3

    def action(buf):
        subset = machine.subsets[buf is machine.buf] = buf.split(fraction)[1] if splits else buf.select(ids)
        return subset.ids()

    machine.chosen = set(machine.call(action).tolist())
    if splits:
        shares = [np.mean([row.id in machine.chosen for row in rows]) for rows in machine.model.episodes()]
        assert set(shares) == {0, 1} and abs(sum(shares) - fraction * len(shares)) <= 1
    else:
        assert machine.chosen == set(ids)


def table(machine, rng, of_subset=False):
    model, readable = machine.model, _readable(machine, machine.buf, of_subset)
    episodes = [
        [row for row in rows if not of_subset or row.id in machine.chosen] for rows in model.episodes()
    ]

    def total(rows):
        alive = machine.buf.get([row.id for row in rows]).alive
        return np.sum([row.values["reward"] for row in rows], where=True if alive is None else alive)

    expected = {
        rows[0].id: (
            len(rows),
            total(rows),
            model.episode_is_complete(rows[0]) and len(rows) == model.lengths[rows[0].episode.first],
        )
        for rows in filter(None, episodes)
    }
    machine.describe("table", of_subset)
    columns = readable.episode_table()
    found = zip(columns["length"], columns["return"], columns["complete"], strict=True)
    assert dict(zip(columns["first_id"], found, strict=True)) == expected
    gaining = [row.id for rows in episodes for row in rows if row.values["reward"].sum() > 0]
    if model.added:
        ids = readable.where(lambda batch: batch["reward"].reshape(len(batch.ids), -1).sum(1) > 0, ["reward"])
        assert sorted(ids) == sorted(gaining)


def sample(machine, rng, of_subset=False):
    model, world = machine.model, machine.world
    view, sampler = choices.view(rng, world), choices.sampler(rng, model.has_priorities)
    if of_subset and machine.unstored:  # A connection's subset draws in its own process.
        sampler = sampler or machine.sampler
    request = choices.request(rng, sampler or machine.sampler, view, machine.partitions)
    selection = choices.selection(rng, world, view)
    options = {name: getattr(request, name) for name in ("replace", "partition", "mix", "beta")}
    options |= {"view": view.real(), "sampler": sampler and sampler.real(), **selection}
    machine.describe(request, selection, of_subset)

    def action(buf):
        return _readable(machine, buf, of_subset).sample(request.size, **options)

    if of_subset and any(isinstance(leaf, samplers.Queue) for leaf, _ in request.sampler.leaves()):
        with pytest.raises(ValueError, match="Queue cannot draw from a subset"):
            action(machine.buf)
        return
    draw = Draw(model, request, machine.chosen if of_subset else None)
    try:
        batch = action(machine.buf)
    except rdb.NotEnoughRows:
        if draw.may_fail():
            return
        raise
    assert not draw.must_fail()
    machine.repeat(action, batch)
    queued, *or_else = draw.check(batch)
    RowCheck(draw.timeline, world, view, **selection)(batch)
    if not of_subset:  # Its draws have no say in the priority of new rows.
        model.drew(view, request.sampler, queued)
    if or_else:
        _empty_the_queue(machine)


def _empty_the_queue(machine):
    """After a batch that does not show which rows the queue gave, so that its position is known again."""
    with contextlib.suppress(rdb.NotEnoughRows):
        for _ in range(len(machine.buf)):
            machine.call(lambda buf: buf.sample(1, sampler=rdb.Queue()))
    machine.model.drew(View(), samplers.Queue(), machine.model.live())


def get(machine, rng):
    timeline, view = Timeline(machine.model), choices.view(rng, machine.world)
    selection = choices.selection(rng, machine.world, view)
    rows = [pick(rng, machine.model.live()) for _ in range(rng.integers(1, 6))]
    ids, options = [row.id for row in rows], {"view": view.real(), **selection}
    machine.describe("get", ids, view, selection)
    if lacking := [row.id for row in rows if not view.can_get(timeline, row)]:
        if isinstance(view.shape, Offsets):  # Steps are not required of fields that are left out.
            options.pop("fields", None)
        with pytest.raises(ValueError, match=rf"\b({'|'.join(map(str, lacking))})\b"):
            machine.buf.get(ids, **options)
    elif view.hindsight or view.later is not None:
        _check_got(machine.call(lambda buf: buf.get(ids, **options)), ids, timeline, machine, view, selection)
    else:  # The twin is left out, since this must use no random numbers.
        _check_got(machine.buf.get(ids, **options), ids, timeline, machine, view, selection)


def _check_got(batch, ids, timeline, machine, view, selection):
    assert batch.ids.tolist() == ids
    RowCheck(timeline, machine.world, view, **selection)(batch)


def count(machine, rng, of_subset=False):
    view, partition = (
        choices.view(rng, machine.world),
        pick(rng, [None, None, "unknown", *machine.partitions]),
    )
    machine.describe("count", view, partition)
    starts, readable = _starts(machine, view, partition), _readable(machine, machine.buf, of_subset)
    if of_subset:
        starts &= machine.chosen
    assert readable.count(view.real(), partition=partition) == len(starts)
    waiting = sum(row.id in starts and machine.model.is_waiting(row) for row in machine.model.live())
    assert readable.count(view.real(), partition=partition, queued=True) == waiting


def _starts(machine, view, partition):
    starts = view.starts(Timeline(machine.model))
    return {row.id for name, rows in starts.items() if partition in (None, name) for row in rows}


def steps(machine, rng):
    timeline = Timeline(machine.model)
    ids = rng.choice([-1, *timeline.by_id], pick(rng, [(), (4,), (2, 3)]))
    offsets = rng.integers(-6, 7, pick(rng, [(3,), (*ids.shape, 2)]))
    machine.describe("steps", ids, offsets)
    each = np.broadcast_to(offsets, (*ids.shape, offsets.shape[-1]))
    expected = np.full(each.shape, -1)
    for at in np.ndindex(each.shape):
        if (start := timeline.by_id.get(ids[at[:-1]])) and (row := timeline.step(start, each[at])):
            expected[at] = row.id
    assert_same(machine.buf.steps(ids, offsets), expected)
    rows = [timeline.by_id.get(i) for i in ids.flat]
    numbers = [row.episode.step if row else -1 for row in rows]
    assert_same(machine.buf.step_numbers(ids), np.reshape(numbers, ids.shape))
    assert_same(
        machine.buf.steps_left(ids), np.reshape([len(timeline.rest(row)) - 1 for row in rows], ids.shape)
    )
    if evicted := [i for added in machine.model.added.values() for i in added if i not in timeline.by_id]:
        with pytest.raises(KeyError):
            machine.buf.steps([*ids.ravel(), pick(rng, evicted)], [0])


def epoch(machine, rng, meanwhile):
    """Calls `meanwhile` after the first batch."""
    view, partition = choices.view(rng, machine.world), pick(rng, [None, None, *machine.model.sizes()])
    selection, size = choices.selection(rng, machine.world, view), pick(rng, [2, 9, 30])
    if meanwhile and rng.random() < 0.5:  # Eviction can make such a start invalid, and leave its row.
        view, size = View(Offsets({"reward": [-2, 0]}, pad=None)), 2
        selection = pick(rng, [{}, {"fields": ["obs"]}])
    options, running = {"view": view.real(), "partition": partition, **selection}, {}
    machine.describe("epoch", size, view, partition, selection)

    def begin(buf):
        running[buf is machine.buf] = iter(buf.epoch(size, **options))
        return advance(buf)

    def advance(buf):
        return next(running[buf is machine.buf], None)

    left = _starts(machine, view, partition)
    batch, full = machine.call(begin), True
    while batch is not None:
        ids = batch.ids.tolist()
        assert 0 < len(set(ids)) == len(ids) <= size
        assert set(ids) <= left
        assert not full or len(ids) == min(size, len(left))
        RowCheck(Timeline(machine.model), machine.world, view, **selection)(batch)
        left -= set(ids)
        if meanwhile:
            meanwhile()
            left, meanwhile, full = left & _starts(machine, view, partition), None, False
        batch = machine.call(advance)
    assert not left


def fail(machine, rng):
    """The twin makes no such call, so it would notice a random number used, or a queue that moved."""
    buf, ids = machine.buf, [machine.model.live()[0].id]
    waiting = any(map(machine.model.is_waiting, machine.model.live()))
    sampler = pick(rng, [samplers.Uniform(), samplers.Queue() if waiting else samplers.ByEpisode()]).real()
    mixture = rdb.Mixture({sampler: 1, users.FailingSampler(): 1})
    calls = [
        (users.Failure, lambda: buf.sample(1, sampler=sampler, view=users.FailingView())),
        (users.Failure, lambda: buf.sample(2, sampler=mixture)),
        (users.Failure, lambda: buf.get(ids, view=users.FailingView())),
        (ValueError, lambda: buf.sample(1, sampler=sampler, view=[rdb.Window(1), rdb.Episodes()])),
        (ValueError, lambda: buf.sample(1, sampler=sampler, view=rdb.Offsets({"unknown": [0]}))),
        (ValueError, lambda: buf.sample(1, sampler=sampler, view=users.Later(0, True), fields=["unknown"])),
    ]
    if not machine.model.has_priorities:
        calls.append(
            (ValueError, lambda: buf.sample(1, sampler=pick(rng, [rdb.Ranked(), rdb.Prioritized()])))
        )
    if machine.world.observation == "goal":
        hindsight = rdb.Hindsight(users.failing_reward, ratio=1)
        calls += [(users.Failure, lambda: buf.sample(1, sampler=sampler, view=hindsight))] * 3
    error, call = pick(rng, calls)
    machine.describe("fail", calls.index((error, call)), sampler)
    with pytest.raises(error):
        call()
