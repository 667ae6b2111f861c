"""`get`, `ids`, `sample`, `epoch` and what a batch holds."""

import random

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, refused, steps, whole


def filled(count=10, capacity=100, **options):
    buf = rdb.Buffer(capacity, **{"seed": 0} | options)
    buf.extend(steps(0, count))
    return buf


@pytest.mark.parametrize("count", [3, 103])
@pytest.mark.parametrize("width", [1, 1000])
def test_every_draw_has_its_own_next_obs(count, width):
    buf = rdb.Buffer(100, seed=0)
    for step in range(count):
        buf.add(obs=np.full(width, step), next_obs=np.full(width, step + 1))
    batch = buf.sample(1500)
    assert_same(batch["next_obs"], batch["obs"] + 1)
    assert set(batch["obs"][:, 0]) == set(range(count)[-100:])


def test_a_plain_batch_has_uniform_weights_and_no_view_attributes():
    batch = filled(8).sample(20)
    assert list(batch) == ["obs", "reward", "next_obs", "terminated", "truncated"]
    assert_same(batch.ids, batch["obs"])
    assert_same(batch.partitions, np.zeros(20, np.int64))
    assert_same(batch.weights, np.ones(20, np.float32))
    assert_same(batch.probabilities, np.full(20, 1 / 8))
    assert [batch.discount, batch.mask, batch.first, batch.step_ids] == [None] * 4


def test_a_batch_outlives_later_samples_eviction_and_closing(tmp_path, tiny_chunks):
    with filled(100, path=tmp_path) as buf:
        batch = buf.sample(16)
        ids = batch.ids.copy()
        buf.extend(steps(100, 400))
        buf.sample(16).weights[:] = 0
    assert_same(batch["obs"], ids)
    assert_same(batch.ids, ids)
    assert (batch.weights == 1).all()


@pytest.mark.parametrize("sampler", [None, rdb.Prioritized()])
def test_too_few_rows_is_an_error_and_never_a_short_batch(sampler):
    buf = rdb.Buffer(10, sampler=sampler)
    with refused(buf, rdb.NotEnoughRows, "empty|no rows"):
        buf.sample(1)
    buf.extend(steps(0, 3))
    assert len(buf.sample(50).ids) == 50
    assert sorted(buf.sample(3, replace=False).ids) == [0, 1, 2]
    with refused(buf, rdb.NotEnoughRows, r"\b3\b"):
        buf.sample(4, replace=False)


@pytest.mark.parametrize("size", [-1, 2.5, "8", None])
def test_a_bad_batch_size_is_refused(size):
    with pytest.raises((ValueError, TypeError), match=r"batch.size"):
        filled().sample(size)
    with pytest.raises((ValueError, TypeError), match=r"batch.size"):
        next(iter(filled().epoch(size)))


@pytest.mark.parametrize(
    "options",
    [
        {"fields": ["missing"]},
        {"agent": 7},
        {"partition": "missing"},
        {"mix": {0: 1, "missing": 1}},
        {"view": rdb.Window(11)},
        {"view": rdb.Hindsight(np.subtract)},
        {"view": "nstep"},
        {"replace": False},
    ],
)
@pytest.mark.parametrize("sampler", [None, rdb.Prioritized()])
def test_a_refused_sample_leaves_the_random_state_alone(options, sampler):
    buf = filled(sampler=sampler)
    with pytest.raises((ValueError, TypeError)):
        buf.sample(11, **options)
    assert_same(whole(buf.sample(16)), whole(filled(sampler=sampler).sample(16)))


def test_batches_depend_on_the_seed_and_on_no_global_state():
    def draws(seed, global_seed):
        np.random.seed(global_seed)
        random.seed(global_seed)
        ids = filled(100, seed=seed).sample(32).ids.tolist()
        assert np.random.random() == np.random.RandomState(global_seed).random()
        return ids

    assert draws(1, global_seed=0) == draws(1, global_seed=9)
    assert draws(1, global_seed=0) != draws(2, global_seed=0)
    assert draws(None, global_seed=0) != draws(None, global_seed=0)


def test_reseed_restarts_the_draws():
    buf = filled(100, seed=3)
    loader = buf.loader(32)
    next(loader)
    buf.reseed(8)
    assert_same(next(loader).ids, filled(100, seed=8).sample(32).ids)


def test_get_keeps_the_order_and_shape_of_its_ids():
    buf = filled()
    for ids in (np.array([7, 0, 7]), np.array([[1, 2], [9, 3]]), np.arange(10)[::-3], np.zeros(0, int)):
        batch = buf.get(ids)
        assert_same(batch["obs"], ids)
        assert_same(batch.ids, ids)
    assert buf.get(4)["obs"].shape == ()
    assert buf.get([])["obs"].shape == (0,)


@pytest.mark.parametrize("row_id", [1, 7, -1, 1 << 46, 2**62])
def test_an_evicted_or_unknown_id_is_a_key_error(row_id):
    with pytest.raises(KeyError, match=str(row_id)):
        filled(7, capacity=5).get([3, row_id])


def test_fields_picks_whole_dicts_or_single_leaves():
    buf = rdb.Buffer(5)
    buf.add(obs={"camera": 1, "arm": 2}, obs_id=3, reward=4)
    readers = [lambda **kw: buf.get([0], **kw), lambda **kw: buf.sample(1, **kw)]
    for read in [*readers, lambda **kw: next(iter(buf.epoch(1, **kw)))]:
        assert_same(read(fields=["obs"]), {"obs": {"camera": np.array([1]), "arm": np.array([2])}})
        assert_same(
            read(fields=("obs/arm", "obs_id")), {"obs": {"arm": np.array([2])}, "obs_id": np.array([3])}
        )
        with pytest.raises(rdb.SchemaError, match=r"(?s)rewards.*reward"):
            read(fields=["rewards"])


def test_an_epoch_yields_every_row_once_in_a_new_order():
    buf = filled(130, sampler=rdb.Prioritized(eps=0))
    buf.extend(steps(130, 135), partition="demo", priority=0.0)
    orders = []
    for _ in range(2):
        batches = list(buf.epoch(32))
        assert [len(batch.ids) for batch in batches] == [32, 32, 32, 4]
        orders.append([step for batch in batches for step in batch["obs"].tolist()])
        assert sorted(orders[-1]) == list(range(35, 135))
    assert sorted(orders[0]) != orders[0] != orders[1]
    assert list(rdb.Buffer(5).epoch(4)) == []


def test_an_epoch_passes_over_rows_evicted_meanwhile():
    buf, seen = filled(100), []
    for batch in buf.epoch(10):
        assert set(batch.ids) <= set(buf.ids())
        seen += batch["obs"].tolist()
        buf.extend(steps(1000, 1003))
    assert len(seen) == len(set(seen))
    assert set(range(30, 100)) <= set(seen) <= set(range(100))


def test_stats_and_repr_describe_the_buffer(tmp_path):
    with rdb.Buffer(8, tmp_path) as buf:
        buf.extend(steps(0, 6, terminated=True))
        buf.extend(steps(10, 12), stream=1, partition="demo")
        buf.extend(steps(20, 23), stream=1, partition="demo")
        buf.checkpoint()
        stats = buf.stats()
        assert all(word in repr(buf) for word in ("8", str(tmp_path)))
    expected = {"rows": 8, "capacity": 8, "added": 11, "evicted": 3, "partitions": 2, "streams": 2}
    expected |= {"episodes": 3, "cuts": 1, "checkpoints": 1}
    assert {key: stats[key] for key in expected} == expected
    assert min(stats["data_bytes"], stats["disk_bytes"]) >= 8 * 22


def test_a_loader_yields_no_row_from_before_a_clear():
    buf = filled()
    with buf.loader(4) as loader:
        next(loader)
        buf.clear()
        buf.extend(steps(50, 51))
        assert next(loader)["obs"].tolist() == [50] * 4
