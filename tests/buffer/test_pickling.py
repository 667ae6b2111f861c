"""A buffer in memory can be pickled and copied, and the copy goes on as the original would."""

import copy
import io
import multiprocessing
import pickle

import cloudpickle
import numpy as np
import pytest
import torch

import replaydb as rdb
from tests.buffer.support import assert_same, contents, steps, tuned, whole


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "protocol 0": lambda value: pickle.loads(pickle.dumps(value, 0)),
    "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value)),
    "torch": through_torch,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
}
FIELDS = {
    "obs": rdb.Field(stack_axis=0, compress=True),
    "points": rdb.Field(shape=(None, 2)),
    "score": rdb.Field(mutable=True),
    "info": rdb.Field(dtype=object, mutable=True),
}


def play(buf, start, stop):
    """Two streams of one partition and one of another, each with an episode that stays open."""
    for t in range(start, stop):
        frames = np.arange(t // 3, t // 3 + 4, dtype=np.uint8)[:, None, None] * np.eye(20, dtype=np.uint8)
        buf.add(
            obs=frames[:3], next_obs=frames[1:], points=np.ones((t % 5, 2)), score=0.0, info={"t": t},
            reward=float(t), terminated=t % 31 == 30, stream=t % 3, partition="ab"[t % 3 == 2],
        )  # fmt: skip
        if t % 7 == 6:
            ids = buf.sample(3).ids
            buf.update_priorities(ids, [t, 1, 2])
            buf.update(ids[0], score=t, info=[t] * (t % 4))
            buf.sample(1, sampler=rdb.Queue())


def assert_alike(a, b):
    assert_same(contents(a), contents(b))
    for options in ({}, {"view": rdb.NStep(3, 0.9)}, {"sampler": rdb.Queue()}, {"view": rdb.Window(4)}):
        assert_same(whole(a.sample(4, **options)), whole(b.sample(4, **options)))


def filled():
    buf = rdb.Buffer(90, fields=FIELDS, sampler=rdb.Prioritized(0.5), seed=1)
    play(buf, 0, 140)
    return buf


@pytest.mark.parametrize("how", COPIERS)
def test_a_copy_is_alike_and_independent(how, any_chunks):
    buf = filled()
    twin = COPIERS[how](buf)
    assert_alike(twin, buf)

    before = contents(buf)
    play(twin, 140, 300)
    assert_same(contents(buf), before)
    play(buf, 140, 300)
    assert_alike(twin, buf)
    assert_alike(COPIERS[how](twin), buf)


def test_added_fields_are_copied():
    buf = filled()
    buf.add_field("value", np.float32([1, 2]))
    buf.update(buf.ids()[:2], value=[3, 4])
    assert_alike(copy.deepcopy(buf), buf)


def test_an_empty_buffer_keeps_its_declarations_and_seed():
    buf = rdb.Buffer(90, fields=FIELDS, sampler=rdb.Prioritized(0.5), seed=1)
    twin = copy.deepcopy(buf)
    play(twin, 0, 140)
    assert_alike(twin, filled())


def test_a_buffer_whose_journals_were_left_in_a_saved_copy(tmp_path):
    with tuned({"JOURNAL_BYTES": 0}):
        buf = filled()
        buf.save(tmp_path / "saved")
        twin = copy.deepcopy(buf)
    assert_alike(twin, buf)
    with pytest.raises(rdb.StoreError, match="another buffer"):
        twin.save(tmp_path / "saved")
    twin.save(tmp_path / "twin")
    with rdb.open(tmp_path / "twin") as reopened:
        assert_alike(reopened, twin)


def test_batches_drawn_ahead_are_drawn_again_by_the_copy():
    buf = filled()
    with buf.loader(4, prefetch=3) as batches:
        next(batches)
        twin = copy.deepcopy(buf)
        assert_same(twin.sample(4).ids, next(batches).ids)


class Oldest(rdb.Sampler):
    def draw(self, rows, size, rng):
        return np.zeros(size, int), np.ones(size)


class Counting(rdb.Buffer):
    __slots__ = ("slot",)

    def __init__(self, name):
        super().__init__(10, sampler=Oldest())
        self.name, self.calls, self.slot, self.me = name, [], 5, self

    def add(self, **row):
        self.calls.append(row)
        return super().add(**row)


class DroppingAnAttribute(rdb.Buffer):
    def __getstate__(self):
        return self.__dict__ | {"handle": None}


@pytest.mark.parametrize("how", ["pickle", "cloudpickle", "deepcopy"])
def test_a_subclass_keeps_its_attributes_and_its_own_sampler(how):
    buf = Counting("mine")
    buf.add(x=1)
    twin = COPIERS[how](buf)
    twin.add(x=2)
    assert (type(twin), twin.name, twin.slot, twin.me is twin) == (Counting, "mine", 5, True)
    assert (len(buf.calls), len(twin.calls)) == (1, 2)
    assert twin.sample(5)["x"].tolist() == [1] * 5

    buf = DroppingAnAttribute(10)
    buf.handle = (x for x in ())
    assert COPIERS[how](buf).handle is None


def test_another_process_draws_the_same_batch():
    buf = filled()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        ids = pool.apply(rdb.Buffer.sample, (buf, 16)).ids
    assert_same(ids, buf.sample(16).ids)


def test_what_cannot_be_copied(tmp_path):
    with rdb.Buffer(9, tmp_path) as buf, pytest.raises(TypeError, match="with a path cannot be pickled"):
        copy.deepcopy(buf)
    with rdb.Buffer(9) as buf:
        buf.extend(steps(0, 3))
        make, (kind, (described, logs), meta), _ = buf.__reduce__()
    with pytest.raises(rdb.StateError, match="closed"):
        pickle.dumps(buf)
    with pytest.raises(rdb.CorruptionError, match="pickled buffer"):
        make(kind, (described, logs | {0: [logs[0][0][:-1]]}), meta)
