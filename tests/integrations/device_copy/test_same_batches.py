"""A device copy gives what its buffer gives, whatever has happened to the buffer."""

import random

import numpy as np
import pytest

import replaydb as rdb
from tests import every_field
from tests.integrations.device_copy.support import (
    JAX_DEVICES,
    TORCH_DEVICES,
    assert_as_on_host,
    assert_draws_alike,
)
from tests.roles import games


def closeness(achieved, desired, *info):
    return -np.abs(achieved - desired).sum(axis=-1) + sum(info)


def is_reached(achieved, desired, *info):
    return (achieved == desired).all(axis=-1)


class Negatives(rdb.View):
    def build(self, source, ids, rng):
        other = source.get(source.random_ids(len(ids)), fields=["action"])["action"]
        return {**source.get(ids), "negative": other * rng.integers(1, 9)}


STEPS = [
    None,
    rdb.Window(3),
    rdb.Window(4, pad=True, before=2),
    rdb.Window(3, pad="edge", cross_episodes=True),
    rdb.Offsets({"obs": [-1, 0], "action": range(3)}),
    rdb.Offsets({"next_obs/state": [2], "score": [-2, 1]}, pad="zero"),
    rdb.Episodes(),
]
GOALS = [
    rdb.Hindsight(closeness),
    rdb.Hindsight(closeness, strategy="episode", terminated_fn=is_reached, info="score"),
]
SAMPLERS = [
    rdb.Uniform(),
    rdb.Recent(10),
    rdb.Ranked(),
    rdb.ByEpisode(),
    rdb.Mixture({rdb.Prioritized(): 1, rdb.Recent(5): 1}),
]
FIELDS = {
    "score": rdb.Field(mutable=True),
    "obs/screen": rdb.Field(stack_axis=0, compress=True),
    "tokens": rdb.Field(shape=(None,), dtype=np.int32),
    "note": rdb.Field(dtype=object),
}


class World:
    def __init__(self, seed):
        self.random, self.times, self.count = random.Random(seed), {}, 0
        self.buf = rdb.Buffer(
            self.random.choice([None, 25, 40, 60]),
            fields=FIELDS,
            sampler=rdb.Prioritized(),
            evict=["oldest", "reservoir", "lowest_priority"][seed % 3],
            evict_by=self.random.choice(["row", "row", "episode"]),
            seed=seed,
        )
        self.added_fields = []

    @staticmethod
    def observation(stream, t):
        return {
            "state": np.float32([stream, t, 0.5]),
            "screen": np.arange(t, t + 2, dtype=np.uint8).repeat(160).reshape(2, 160),
            "achieved_goal": np.float32([t % 3, stream]),
            "desired_goal": np.float32([9, 9]),
        }

    def add(self, buf=None):
        for _ in range(self.random.randint(1, 20)):
            stream, self.count = self.random.randrange(4), self.count + 1
            t = self.times[stream] = self.times.get(stream, 0) % 200 + 1
            (self.buf if buf is None else buf).add(
                obs=self.observation(stream, t),
                next_obs=self.observation(stream, t + 1),
                action=np.array([self.count, t], np.uint16),
                reward=float(self.count),
                terminated=self.random.random() < 0.15,
                score=np.float32(self.count),
                tokens=np.arange(t % 3),
                note=f"row {self.count}",
                stream=stream,
                partition=["a", "a", "b", 3][stream],
                priority=self.random.uniform(0.1, 2),
            )

    def some_ids(self):
        ids = self.buf.ids().tolist()
        return self.random.sample(ids, min(len(ids), self.random.randint(1, 9)))

    def update(self):
        ids, name = self.some_ids(), self.random.choice(["score", *self.added_fields])
        self.buf.update(ids, **{name: self.random.randrange(1000)} if name != "action" else {name: [1, 2]})

    def reprioritize(self):
        self.buf.update_priorities(self.some_ids(), self.random.uniform(0, 5))

    def remove(self):
        self.buf.remove(self.some_ids())

    def annotate(self):
        if ids := self.some_ids():
            self.buf.annotate(ids, level=self.count)

    def clear(self):
        self.buf.clear(self.random.choice([None, "a", "b"]))

    def resize(self):
        self.buf.resize(self.random.choice([None, 20, 50, 90]))

    def merge(self):
        if not self.added_fields:
            self.add(other := rdb.Buffer(None, fields=FIELDS, sampler=rdb.Prioritized()))
            self.buf.merge(other)

    def add_field(self):
        name = self.random.choice(["value", "weight", "action"])
        self.buf.make_mutable(name) if name == "action" else self.buf.add_field(name, np.int32(7))
        self.added_fields.append(name)

    def change(self):
        often = [self.add] * 6 + [self.update, self.remove] * 2
        seldom = [self.reprioritize, self.annotate, self.clear, self.resize, self.merge, self.add_field]
        for change in self.random.choices(often + seldom, k=self.random.randint(1, 3)):
            change()

    def maybe(self, choices, chance=0.3):
        return self.random.choice(choices) if self.random.random() < chance else None

    def shape(self):
        views = [self.random.choice(STEPS), self.maybe([rdb.NStep(3, 0.9)], 0.5)]
        views += [None if views[0] is STEPS[3] else self.maybe(GOALS), self.maybe([Negatives()], 0.1)]
        fields = self.maybe([["obs/state", "action"], ["reward"], ["next_obs", "score", "tokens"]])
        return {"view": [view for view in views if view], "fields": fields}

    def options(self):
        shares = self.maybe([{"partition": "a"}, {"mix": "equal"}, {"mix": {"a": 2, "b": 1}}]) or {}
        more = {"sampler": self.maybe(SAMPLERS), "beta": self.maybe([0.9])}
        return self.shape() | shares | more | {"replace": self.random.random() < 0.8}


def play(device, seed, rounds):
    world, drawn = World(seed), 0
    buf, whole = world.buf, world.buf.to_device(device)
    world.add()
    for number in range(rounds):
        if number % 10 == 0:
            subset = buf.select(buf.ids()[::2])
            part = subset.to_device(device, fields=world.maybe([["obs", "score"]]))
        world.change()
        rows, copy = (subset, part) if number % 3 == 2 else (buf, whole)
        drawn += assert_draws_alike(buf, rows, copy, number, 5, **world.options())
        if number % 5 == 4:
            assert_as_on_host(whole.get(buf.ids()), buf.get(buf.ids()), whole.device)
    assert drawn >= rounds // 4


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_a_random_life_in_torch(device, seed):
    play(device, seed, 60)


def test_a_random_life_reads_nothing_back():
    play("meta", 12, 30)


@pytest.mark.parametrize("device", JAX_DEVICES)
def test_a_random_life_in_jax(device):
    play(device, 13, 5)  # Each shape is compiled.


@pytest.mark.parametrize("style", games.STYLES)
@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_agents(device, style):
    style = style()
    buf = rdb.Buffer(25, **style.options())
    copy, drawn = buf.to_device(device), 0
    agents = [None, style.agent(0), style.agent(2), [style.agent(0)], [style.agent(2), style.agent(0)], -1]
    returns = rdb.NStep(3, 0.5)
    views = [None, returns, rdb.Window(3, pad=True), [rdb.Window(2, pad=True, before=1), returns]]
    for number, row in enumerate(style.rows(style.turns(1) + style.turns(2))):
        buf.add(row)
        for agent in agents if number % 20 == 2 else ():
            drawn += sum(assert_draws_alike(buf, buf, copy, number, 12, agent=agent, view=v) for v in views)
    assert drawn >= 12


@pytest.mark.parametrize("device", JAX_DEVICES)
def test_agents_in_jax(device):
    buf, style = rdb.Buffer(None), games.Frames()
    for row in style.rows(style.turns(1)):
        buf.add(row)
    for agent in (None, 1, [3, 0]):
        assert assert_draws_alike(buf, buf, buf.to_device(device), 0, 12, agent=agent, view=rdb.NStep(3, 0.5))


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_every_kind_of_field_of_a_read_only_store(device, tmp_path):
    every_field.write(tmp_path / "store")
    with rdb.open(tmp_path / "store", readonly=True) as buf, buf.to_device(device) as copy:
        assert set(buf.fields) - set(copy.stats()["fields"]) == {"cloud", "mesh", "info", "note"}
        assert assert_draws_alike(buf, buf, copy, 0, 8, view=rdb.Window(3, pad=True))


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("is_subset", [False, True])
def test_get_and_epoch(device, is_subset):
    world = World(3)
    for _ in range(4):
        world.add()
    buf, view = world.buf, [rdb.Window(2, pad=True), rdb.NStep(2, 0.5)]
    rows = buf.select(buf.ids()[::2]) if is_subset else buf
    copy, ids = rows.to_device(device), rows.ids()
    for own in (ids[3], ids[:0], ids[:6].reshape(2, 3)):
        for options in ({}, {"view": view}, {"fields": []}):
            assert_as_on_host(copy.get(own, **options), rows.get(own, **options), device)
    epochs = []
    for reader in (copy, rows):
        buf.reseed(0)
        epochs.append(reader.epoch(4, view=view))
    for number, (batch, expected) in enumerate(zip(*epochs, strict=True)):
        assert_as_on_host(batch, expected, device)
        buf.update(ids, score=number)
        buf.remove(ids[number])
    assert number > 1
    with pytest.raises(KeyError, match=str(ids[0])):
        copy.get(ids[:1])


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_long_returns_and_a_discount_for_each_step(device):
    buf, t = rdb.Buffer(None, roles={"discount": "gamma"}), np.arange(900.0)
    buf.extend(obs=t, next_obs=t + 1, reward=t, gamma=np.where(t % 300 == 299, 0, 0.99))
    assert assert_draws_alike(buf, buf, buf.to_device(device), 0, 400, view=rdb.NStep(200, 0.9))


def test_the_queue_moves_as_it_does_on_the_host():
    buf = rdb.Buffer(None, sampler=rdb.Queue())
    buf.extend(x=np.arange(6))
    copy = buf.to_device("cpu")
    assert [each.sample(2)["x"].tolist() for each in (copy, buf, copy)] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_a_resumed_run_gives_the_same_batches(device, tmp_path):
    def train(buf, steps):
        copy, seen = buf.to_device(device), []
        for step in steps:
            buf.extend(x=np.arange(7.0) + 7 * step)
            batch = copy.sample(4)
            assert copy.update_priorities(batch.ids, batch["x"].requires_grad_() % 5) == 4
            seen.append((batch["x"].tolist(), batch.weights.tolist()))
        return seen

    with rdb.Buffer(30, tmp_path / "run", sampler=rdb.Prioritized(), seed=0, save_on_close=False) as buf:
        train(buf, range(6))
        buf.checkpoint()
        expected = train(buf, range(6, 12))
    with rdb.Buffer(30, tmp_path / "run") as buf:
        assert train(buf, range(6, 12)) == expected
