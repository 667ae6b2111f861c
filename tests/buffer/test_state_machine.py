"""Random lives of each of the three buffers, held to the model and to a twin that was never closed.

The model says what is right. The twin, in memory only, takes the same successful calls and must give the very
same batches, however often the buffer was checkpointed, reopened, rolled back or refused a call.
"""

import contextlib
import copy
import itertools
import pickle
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import replaydb as rdb
from tests.buffer import changes, checks, reads
from tests.buffer.choices import pick
from tests.buffer.subjects import SUBJECTS
from tests.buffer.support import TINY, assert_same, examples, tuned, whole
from tests.buffer.worlds import OBSERVATIONS, World, nest
from tests.model import samplers
from tests.model.buffers import Model, Refused
from tests.model.eviction import POLICIES, SEED, Policy
from tests.systems import needs_share

pytestmark = [pytest.mark.filterwarnings("ignore:.*cut"), pytest.mark.timeout(0)]

PRIORITIES = [0.0, 0.01, 1.0, 2.5, 7.0, 1e6]
SETUPS = {
    "capacity": [1, 2, 7, 13, 13, 40, None],
    "policy": [Policy()] * 4 + POLICIES,
    "limits": [None, None, 5, {"demo": 1}, {"demo": 4, 7: 3}],
    "sampler": [
        *[None, samplers.Prioritized(), samplers.Prioritized(alpha=1, beta=1, eps=0)] * 3,
        samplers.Newest(6),
        samplers.Oldest(4),
        samplers.Mixture(((samplers.Ranked(), 1), (samplers.ByEpisode(), 1))),
    ],
    "partitions": [[0], [7, 0], [0, "demo", 7, "7"]],
    "streams": [[0], [0, 1], [3, "left", 0, -1]],
    "keep": [3, 1, None],
    "sizes": [TINY, TINY, TINY | {"MAX_BLOCK_BYTES": 4096, "SPILL_BYTES": 16384}, {}],
    "shards": [1, 2, 3, 3],
}

seeds = st.integers(0, 2**32).map(np.random.default_rng)


def _texts(columns):
    return {name: repr(column) for name, column in columns.items()}


def _comparable(answer):
    if not isinstance(answer, rdb.Batch):
        return answer
    return whole(answer) | {"steps": answer.steps, "masks": answer.masks, "attrs": _texts(answer.attrs)}


@dataclass
class Saved:
    """What a checkpoint must bring back."""

    model: Model
    world: World
    calls: list
    meta: dict
    pinned: bool


class BufferMachine(RuleBasedStateMachine):
    def __init__(self, kind, observation):
        super().__init__()
        self.kind, self.observation, self.last_read = kind, observation, None
        self.cleanup = contextlib.ExitStack()
        self.path = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory())) / "store"

    def teardown(self):
        note(f"the last read: {self.last_read}")
        self.cleanup.close()

    @initialize(entropy=st.integers(0, 2**32))
    def choose_a_setup(self, entropy):
        """From one seed, because a few dozen examples then cover far more combinations."""
        rng = np.random.default_rng([entropy, *f"{self.kind}{self.observation}".encode()])
        setup = {name: pick(rng, options) for name, options in SETUPS.items()}
        setup["world"] = World.random(self.observation, rng)
        note(setup)
        self.create(rng, **setup)

    def create(self, rng, world, capacity, limits, sampler, partitions, streams, keep, sizes, shards, policy):
        self.subject = SUBJECTS[self.kind](self.cleanup, shards)
        self.cleanup.enter_context(tuned(sizes))
        if capacity is not None and isinstance(limits, dict):
            capacity = max(capacity, sum(limits.values()))
        self.world, self.partitions, self.streams, self.keep = world, partitions, streams, keep
        self.sampler, real = sampler or samplers.Uniform(), sampler and sampler.real()
        self.unstored = {"sampler": real} if isinstance(sampler, samplers.Oldest) else {}
        options = {"fields": world.fields(), "sampler": real, "partition_capacity": limits, "seed": SEED}
        if policy not in self.subject.policies:
            policy = Policy()
        if policy != Policy():
            options |= asdict(policy)
        self.new_twin = lambda: self.subject.make(capacity, **options)
        self.buf, self.twin = self.subject.make(capacity, self.path, keep=keep, **options), self.new_twin()
        self.cleanup.callback(lambda: self.buf.close())
        self.cleanup.callback(lambda: self.twin.close())
        has_priorities = self.sampler.uses_priorities or policy.evict == "lowest_priority"
        self.model = self.subject.model(capacity, limits, has_priorities, world.mutable(), policy)
        self.model.defaults = world.defaults()
        self.calls, self.saved, self.pending, self.readers = [], {}, [], []
        self.meta, self.last_number, self.unsaved = {}, 0, False
        self.chosen, self.subsets = None, {}
        self.extend(rng, count=9)
        self.checkpoint(with_meta=False, pin=False, wait=True)

    def call(self, action):
        """Makes a call on the buffer and on its twin, which must answer alike."""
        return self.repeat(action, action(self.buf))

    def repeat(self, action, result):
        assert_same(*(_comparable(answer) for answer in (result, action(self.twin))))
        self.calls.append(action)
        return result

    def describe(self, *read):
        self.last_read = read

    def change(self, action, model_action, error=rdb.CapacityError):
        """Changes the model and the buffers, or sees both refuse. Returns both answers."""
        model = self.model.copy()
        try:
            expected = model_action(model)
        except Refused:
            with pytest.raises(error):
                action(self.buf)
            return None, None
        self.model = model
        return self.call(action), expected

    def new_rows(self, rng, count, one_place=False):
        newest = {key: row.values for key, row in self.model.newest.items()}
        with_priority = self.model.has_priorities and rng.random() < 0.5
        rows, left_out = [], [name for name in self.world.defaults() if rng.random() < 0.4]
        for _ in range(count):
            if not (rows and one_place):
                partition, stream = pick(rng, self.partitions), pick(rng, self.streams)
            values = newest[partition, stream] = self.world.step(rng, newest.get((partition, stream)))
            values = {name: value for name, value in values.items() if name not in left_out}
            rows.append((values, stream, partition, pick(rng, PRIORITIES) if with_priority else None))
        return rows

    def some_ids(self, rng):
        """Live and evicted ids, with repeats."""
        added = [i for name, ids in self.model.added.items() for i in ids[-len(self.model.rows[name]) - 2 :]]
        return rng.choice(added, rng.integers(1, 9))

    # Writing

    def write(self, action, rows):
        before = self.model
        ids, expected = self.change(action, lambda model: model.extend(rows))
        if expected is None:
            return
        self.unsaved = True
        if self.model.chooses_ids:
            ids, default = np.ravel(ids).tolist(), None
            held = np.intersect1d(ids, self.buf.ids())
            if before.possible_defaults and rows[0][3] is None and len(held):
                default = float(self.buf.priorities(held[0]))
                assert default in before.possible_defaults | {1.0, *(row.priority for row in before.live())}
            self.model.adopt(expected, ids, default)
        elif self.model.tells_ids:
            assert np.ravel(ids).tolist() == expected

    @rule(rng=seeds, count=st.integers(1, 6))
    def add(self, rng, count):
        for row in self.new_rows(rng, count):
            options = dict(zip(("stream", "partition", "priority"), row[1:], strict=True))
            self.write(lambda buf, row=row, options=options: buf.add(nest(row[0]), **options), [row])

    @rule(rng=seeds, count=st.sampled_from([4, 1, 9, 17, 45]))
    def extend(self, rng, count):
        one_place = rng.random() < 0.4
        rows = self.new_rows(rng, count, one_place)
        values, streams, partitions, priorities = map(list, zip(*rows, strict=True))
        columns = self.world.columns(values)
        options = {
            "stream": streams[0] if one_place else streams,
            "partition": partitions[0] if one_place else partitions,
            "priority": None if priorities[0] is None else np.array(priorities),
        }
        self.write(lambda buf: buf.extend(columns, **options), rows)

    @rule(rng=seeds, gap=st.booleans())
    def end_episode(self, rng, gap):
        place, options = (pick(rng, self.streams), pick(rng, self.partitions)), {"gap": gap}
        if rng.random() < 0.4:
            options["attrs"] = changes.some_attrs(rng)

        def action(buffer_or_model):
            return buffer_or_model.end_episode(*place, **options)

        self.change(action, action, ValueError)

    @precondition(lambda self: self.world.mutable() and self.model.added)
    @rule(rng=seeds)
    def update(self, rng):
        ids, names = np.unique(self.some_ids(rng)), {pick(rng, self.world.mutable()) for _ in range(2)}
        rows = [{name: row[name] for name in sorted(names)} for row in (self.world.step(rng) for _ in ids)]
        columns = self.world.columns(rows)
        changed, expected = self.change(
            lambda buf: buf.update(ids, **columns),
            lambda model: sum(model.update(i, **row) for i, row in zip(ids, rows, strict=True)),
        )
        assert changed == expected
        self.unsaved |= changed > 0

    @precondition(lambda self: self.model.has_priorities and self.model.added)
    @rule(rng=seeds)
    def update_priorities(self, rng):
        ids = self.some_ids(rng)
        priorities = rng.choice(PRIORITIES, len(ids))
        changed, expected = self.change(
            lambda buf: buf.update_priorities(ids, priorities),
            lambda model: model.update_priorities(ids, priorities),
        )
        assert changed == expected
        self.unsaved |= changed > 0

    @rule(rng=seeds)
    def resize_or_clear(self, rng):
        before = len(self.buf)
        if rng.random() < 0.25:
            changes.clear(self, rng)
        else:
            changes.resize(self, rng)
        self.unsaved |= len(self.buf) != before

    @precondition(lambda self: self.model.added)
    @rule(rng=seeds)
    def remove(self, rng):
        changes.remove(self, rng)

    @precondition(lambda self: self.model.added)
    @rule(rng=seeds)
    def annotate(self, rng):
        changes.annotate(self, rng)

    @precondition(lambda self: self.model.added)
    @rule(rng=seeds)
    def change_fields(self, rng):
        pick(rng, [changes.add_field, changes.make_mutable])(self, rng)

    @precondition(lambda self: self.subject.has_a_plain_store)
    @rule(rng=seeds)
    def merge(self, rng):
        self.finish_checkpoints()
        changes.merge(self, rng)

    @precondition(lambda self: self.kind == "buffer" and not self.unstored)
    @rule(rng=seeds)
    def pickle_the_twin(self, rng):
        """A copy goes on as a reopened buffer does."""
        with self.twin:
            self.twin = pick(rng, [copy.deepcopy, lambda buf: pickle.loads(pickle.dumps(buf))])(self.twin)
        self.chosen = None
        for action in self.model.reopen():
            action(self.buf)
            self.calls.append(action)

    @precondition(lambda self: self.model.added)
    @rule(rng=seeds)
    def refuse_a_row(self, rng):
        rows = [values for values, *_ in self.new_rows(rng, 3)]
        with pytest.raises(rdb.SchemaError, match="reward"):
            self.buf.add(nest(rows[0] | {"reward": np.zeros(9)}), stream="new", partition="new")
        with pytest.raises(rdb.SchemaError, match="reward"):
            self.buf.extend(self.world.columns(rows) | {"reward": np.zeros((3, 9))}, partition="new")

    # Reading

    @precondition(lambda self: self.model.live())
    @rule(rng=seeds, interrupted=st.booleans())
    def epoch(self, rng, interrupted):
        reads.epoch(self, rng, (lambda: self.extend(rng, count=4)) if interrupted else None)

    @precondition(lambda self: self.model.live())
    @rule(rng=seeds)
    def select(self, rng):
        reads.select(self, rng)

    # Checkpoints

    def remember(self, meta, pinned):
        self.last_number += 1
        self.saved[self.last_number] = Saved(self.model.copy(), self.world, list(self.calls), meta, pinned)
        self.meta, self.unsaved = meta, False
        unpinned = [number for number, saved in self.saved.items() if not saved.pinned]
        for number in unpinned[: -self.keep] if self.keep else ():
            del self.saved[number]

    def finish_checkpoints(self):
        while self.pending:
            future, number = self.pending.pop()
            assert future.result().number == number

    @rule(with_meta=st.booleans(), pin=st.sampled_from([False, False, True]), wait=st.booleans())
    def checkpoint(self, with_meta, pin, wait):
        meta = {"calls": len(self.calls)} if with_meta else None
        self.remember(meta or {}, pin)
        if wait or not self.subject.has_a_plain_store:
            assert self.buf.checkpoint(meta, pin=pin).number == self.last_number
        else:
            self.pending.append((self.buf.checkpoint_async(meta, pin=pin), self.last_number))

    @rule(rng=seeds, older=st.booleans())
    def reopen(self, rng, older):
        self.buf.close()
        self.model.close()
        self.finish_checkpoints()
        closing_saved = self.subject.newest_checkpoint(self.path) > self.last_number
        if self.meta or self.unsaved:
            assert closing_saved == (not self.meta)
        if closing_saved:
            self.remember({}, pinned=False)

        number = pick(rng, list(self.saved)) if older else self.last_number
        saved = self.saved[number]
        options = {"checkpoint": number if older else None, "verify": rng.random() < 0.5, **self.unstored}
        self.buf = self.subject.open(self.path, saved.model.capacity, **options)
        if rng.random() < 0.5:
            assert self.buf.meta == saved.meta
            self.buf.close(save=False)  # Having read `meta` would change what `close` saves.
            self.buf = self.subject.open(self.path, saved.model.capacity, **options)
        self.model, self.calls, self.meta, self.unsaved = (
            saved.model.copy(),
            list(saved.calls),
            saved.meta,
            False,
        )
        self.world, self.chosen = saved.world, None
        self.calls += self.model.reopen()
        self.twin.close()
        self.twin = self.new_twin()
        for action in self.calls:
            action(self.twin)

    @rule(rng=seeds)
    def read_beside_the_writer(self, rng):
        """A reader keeps its rows, whatever the writer has evicted or deleted since it opened."""
        self.finish_checkpoints()
        kept = [(number, saved.meta, saved.pinned) for number, saved in self.saved.items()]
        assert [(c.number, c.meta, c.pinned) for c in self.buf.checkpoints] == kept
        if not self.subject.has_a_plain_store:
            return
        number = pick(rng, list(self.saved))
        reader = self.cleanup.enter_context(rdb.open(self.path, checkpoint=number, readonly=True))
        self.readers = [*self.readers[-1:], (reader, self.saved[number].model)]
        for reader, model in self.readers:
            checks.check_contents(reader, changes.reopened(model))
        if rng.random() < 0.6:
            changes.save_a_copy(self)
        if rng.random() < 0.6:
            changes.save_some_rows(self, rng)

    @invariant()
    def agrees_with_the_model(self):
        checks.check_contents(self.buf, self.model)
        rng = np.random.default_rng([len(self.calls), self.last_number, self.model.total_added()])
        for _ in range(3):
            reads.sample(self, rng)
        others = [reads.get, reads.get, reads.steps, reads.fail] if self.model.live() else []
        pick(rng, [reads.count, reads.table, *others])(self, rng)
        if self.chosen is not None:
            reads.sample(self, rng, of_subset=True)
            pick(rng, [reads.count, reads.table])(self, rng, of_subset=True)


@pytest.mark.parametrize("observation", OBSERVATIONS)
@pytest.mark.parametrize("kind", SUBJECTS)
def test_a_buffer_agrees_with_the_model(kind, observation):
    def machine():
        return BufferMachine(kind, observation)

    if settings.default.derandomize:
        seed(kind + observation)(machine)  # Or every kind would get the same sequences of calls.
    count = 5 if kind == "buffer" else 2
    phases = (
        [Phase.generate] if settings.default.derandomize else settings.default.phases
    )  # Shrinking is slow.
    run_state_machine_as_test(machine, settings=examples(count, stateful_step_count=30, phases=phases))


# What a curating user does, and how often. Hypothesis's even choice would seldom leave enough holes.
CURATING = {
    "extend": (12, lambda rng: {"count": pick(rng, [3, 9, 17, 45])}),
    "add": (5, lambda rng: {"count": int(rng.integers(1, 7))}),
    "remove": (7, None),
    "annotate": (3, None),
    "end_episode": (4, lambda rng: {"gap": bool(rng.random() < 0.3)}),
    "update": (2, None),
    "update_priorities": (4, None),
    "change_fields": (2, None),
    "resize_or_clear": (1, None),
    "merge": (1, None),
    "select": (2, None),
    "refuse_a_row": (1, None),
    "pickle_the_twin": (1, None),
    "epoch": (1, lambda rng: {"interrupted": True}),
    "read_beside_the_writer": (2, None),
    "reopen": (3, lambda rng: {"older": bool(rng.random() < 0.3)}),
}


def live_a_curated_life(kind, observation, policy, number, steps):
    """Returns how many of its steps closed holes."""
    machine, rng, sweeps = (
        BufferMachine(kind, observation),
        np.random.default_rng([number, *observation.encode()]),
        0,
    )
    setup = {name: pick(rng, options) for name, options in SETUPS.items()}
    setup |= {"policy": policy, "capacity": pick(rng, [13, 40, 70]), "world": World.random(observation, rng)}
    names = [name for name, (weight, _) in CURATING.items() for _ in range(weight)]
    with machine.cleanup:
        machine.create(rng, **setup)
        for _ in range(steps):
            name, inside = pick(rng, names), machine.subject.partitions_inside(machine.buf)
            ends = {each: each.end for each in inside if each.holes}
            step, arguments = getattr(machine, name), CURATING[name][1]
            if all(allowed(machine) for allowed in step.hypothesis_stateful_rule.preconditions):
                step(rng=rng, **(arguments(rng) if arguments else {}))
                sweeps += any(len(each) and each.first >= end for each, end in ends.items())
            if rng.random() < 0.15:
                machine.checkpoint(with_meta=False, pin=False, wait=rng.random() < 0.5)
            if rng.random() < 0.8:  # So that indexes also have several changes to catch up with.
                machine.agrees_with_the_model()
    return sweeps


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: f"{policy.evict} {policy.evict_by}")
def test_a_curated_buffer_agrees_with_the_model(policy):
    observations, sweeps = list(OBSERVATIONS), 0
    for lives, k in enumerate(itertools.count(2 * POLICIES.index(policy)), 1):
        sweeps += live_a_curated_life("buffer", observations[k % len(observations)], policy, k, 40)
        if sweeps and lives >= examples(2).max_examples:
            return
        assert sweeps or lives < 10, "no life has left enough holes to be swept"


@pytest.mark.parametrize("kind", [pytest.param("connection", marks=needs_share), "shards"])
def test_curation_from_afar_agrees_with_the_model(kind):
    observations = list(OBSERVATIONS)
    for k in range(2, 2 + examples(1).max_examples):
        live_a_curated_life(kind, observations[k % len(observations)], POLICIES[k % len(POLICIES)], k, 30)


@pytest.mark.parametrize("observation", ["unpaired", "stack"])
def test_thousands_of_streams_come_go_and_lie_idle(observation):
    machine, rng = BufferMachine("buffer", observation), np.random.default_rng(0)
    world = World(observation, ("done",), extras=(), mutable_reward=False, end_chance=0.6)
    with machine.cleanup:
        machine.create(
            rng,
            world,
            60,
            None,
            samplers.Prioritized(),
            [0],
            ["a", "b"],
            keep=3,
            sizes={},
            shards=1,
            policy=Policy(),
        )
        for streams, count in [(["a"], 2500), (["a", "b"], 9), (range(3000), 2000), (range(3000), 2000)]:
            machine.streams = streams
            machine.extend(rng, count)
            machine.agrees_with_the_model()
            if len(streams) > 1:
                machine.reopen(rng, older=False)
                machine.agrees_with_the_model()
