"""`ShardedBuffer.loader`: one call a batch, with chances that stay true."""

import itertools

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed._ray import actors as _ray
from tests.distributed.sharded.support import assert_drawn_with, copy_of, kill, rounds_of, steps

BY_PRIORITY = rdb.Prioritized(1.0, 0.5, 0)


def batches(loader, count):
    return list(itertools.islice(loader, count))


def one_of_each(drawn):
    """A batch's rows share their shards, so only those of different batches are independent."""
    return [int(batch["obs"][0]) for batch in drawn]


@pytest.fixture
def unequal(sharded):
    buf = sharded(None, shards=4, sampler=BY_PRIORITY, seed=0)
    buf.extend(steps(0, 12), stream=[0] * 7 + [1] * 3 + [2, 3], priority=np.arange(1.0, 13))
    return buf


@pytest.mark.parametrize(("fanout", "size"), [(1, 4), (2, 3), (9, 2)])
def test_draws_follow_the_global_priorities(unequal, fanout, size):
    priorities = np.arange(12.0, 0, -1) ** 1.5
    with unequal.loader(size, fanout=fanout, prefetch=0) as loader:
        next(loader)
        loader.update_priorities(unequal.ids(), priorities)
        batches(loader, 40)  # Every shard has been heard from since.
        drawn = batches(loader, 1200)
    chances = priorities / priorities.sum()
    assert_drawn_with(one_of_each(drawn), chances)
    for batch in drawn[:100]:
        own = chances[batch["obs"].astype(int)]
        np.testing.assert_allclose(batch.probabilities, own)
        np.testing.assert_allclose(batch.weights, (own.min() / own) ** 0.5, rtol=1e-6)
        assert len(set(batch.ids % 4)) <= fanout and batch["obs"].flags.writeable


def test_probabilities_are_true_while_the_masses_are_out_of_date(unequal):
    """The mean of 1/p over a row's draws is 1 only if p is the chance with which it was drawn."""
    rng, ids, sums = np.random.default_rng(0), unequal.ids(), np.zeros(12)
    with unequal.loader(16) as loader:
        for batch in itertools.islice(loader, 1500):
            np.add.at(sums, batch["obs"].astype(int), 1 / batch.probabilities)
            loader.update_priorities(ids, rng.choice([1.0, 6.0], 12))
    np.testing.assert_allclose(sums / (1500 * 16), 1, atol=0.25)


def test_a_batch_and_its_update_take_one_call(sharded, monkeypatch):
    buf, calls, submit = sharded(None, shards=4, sampler=BY_PRIORITY, seed=0), [], _ray.submit
    buf.extend(steps(0, 40), stream=np.arange(40) % 4)
    loader = buf.loader(8)
    next(loader)

    def learn():
        for batch in itertools.islice(loader, 100):
            loader.update_priorities(batch.ids, 1.0)

    monkeypatch.setattr(_ray, "submit", lambda *call: calls.append(call) or submit(*call))
    assert {name for name, _ in rounds_of(learn)} <= {"serve"}
    assert 100 <= len(calls) <= 105


def test_updates_come_before_the_next_draw_and_flush_waits_for_them(unequal):
    ids = unequal.ids()
    with unequal.loader(32, prefetch=0) as loader:
        next(loader)
        loader.update_priorities(ids, np.arange(12) == 8)
        assert {int(step) for batch in batches(loader, 5) for step in batch["obs"]} == {8}
        loader.update_priorities(ids, 2.0)
        loader.update_priorities(ids[:1], [3.0])
        loader.flush()
        assert unequal.priorities(ids).tolist() == [3] + [2] * 11
        with pytest.raises(ValueError, match="finite"):
            loader.update_priorities(ids, np.nan)
        loader.update_priorities([-1, 10**9, ids[0]], 4.0)
    assert unequal.priorities(ids[:1]) == 4
    assert batches(loader, 1) == []


def test_it_finds_rows_on_a_shard_that_was_empty(sharded):
    buf = sharded(None, shards=3, seed=0)
    loader = buf.loader(4)
    with pytest.raises(rdb.NotEnoughRows, match="is empty"):
        next(loader)
    buf.extend(steps(0, 1))
    assert next(loader).weights.tolist() == [1] * 4
    copy_of(buf).extend(steps(1, 3), stream=[0, 1])
    assert set(one_of_each(batches(loader, 60))) == {0, 1, 2}
    buf.clear()
    with pytest.raises(rdb.NotEnoughRows, match="is empty"):
        batches(loader, 4)


@pytest.mark.parametrize(
    ("options", "shares"),
    [({"partition": "b"}, [0, 1]), ({"mix": {"a": 1, "b": 3}}, [0.25, 0.75]), ({"mix": "equal"}, [0.5, 0.5])],
)
def test_partitions_get_their_shares(sharded, options, shares):
    buf, priorities = sharded(None, shards=3, sampler=BY_PRIORITY, seed=0), np.arange(1.0, 9)
    buf.extend(steps(0, 8), stream=[0, 1] * 4, partition=["a"] * 4 + ["b"] * 4, priority=priorities)
    within = np.r_[priorities[:4] / 10, priorities[4:] / 26]
    chances, drawn = within * np.repeat(shares, 4), batches(buf.loader(8, **options), 400)
    assert_drawn_with(one_of_each(drawn), chances)
    for batch in drawn[:50]:
        at = batch["obs"].astype(int)
        assert (batch.partitions == "b").sum() == 8 * shares[1]
        np.testing.assert_allclose(batch.probabilities, chances[at])
        np.testing.assert_allclose(batch.weights, (within[at].min() / within[at]) ** 0.5, rtol=1e-6)
    with pytest.raises(rdb.NotEnoughRows, match=r"'c' is unknown; those with rows are \['a', 'b'\]"):
        next(buf.loader(8, partition="c"))


@pytest.mark.parametrize(
    "options",
    [
        {"view": rdb.NStep(3, 0.9)},
        {"view": rdb.Window(3), "fields": ["obs"], "fanout": 2},
        {"view": rdb.Episodes(), "sampler": rdb.Uniform(), "fanout": 2},
        {"sampler": rdb.Recent(5)},
        {"replace": False},
    ],
)
def test_views_and_samplers_give_what_get_does(sharded, options):
    buf = sharded(None, shards=2, sampler=BY_PRIORITY, seed=0)
    for stream, (start, stop) in enumerate([(0, 5), (10, 18)]):
        buf.extend(steps(start, stop, end=True), stream=stream)
        buf.annotate(buf.ids()[-1], first=start)
    shape = {name: options[name] for name in ("view", "fields") if name in options}
    for batch in batches(buf.loader(4, **options), 5):
        expected = buf.get(batch.ids, **shape)
        np.testing.assert_equal(dict(batch), dict(expected))
        np.testing.assert_equal(batch.attrs["first"], expected.attrs["first"])


def test_hindsight_runs_its_function_here(sharded):
    buf, step = sharded(None, shards=2, seed=0), np.arange(10.0)
    obs, next_obs = ({"achieved_goal": step + k, "desired_goal": 0 * step - 1} for k in (0, 1))
    buf.extend(obs=obs, next_obs=next_obs, reward=0 * step, stream=np.repeat([0, 1], 5))
    view = rdb.Hindsight(lambda achieved, desired, *_: desired - achieved + 100)
    batch = next(buf.loader(64, view=view))
    changed = batch["obs"]["desired_goal"] >= 0
    expected = batch["obs"]["desired_goal"] - batch["next_obs"]["achieved_goal"] + 100
    assert changed.any() and (batch["reward"] == expected)[changed].all()


def test_schedules_seeds_and_bad_arguments(sharded):
    def run():
        buf = sharded(None, shards=2, sampler=BY_PRIORITY, seed=1)
        buf.extend(steps(0, 4), stream=[0, 0, 1, 1], priority=[1, 4, 1, 4])
        return buf, batches(buf.loader(64, beta=lambda n: n / 2, start=1), 3)

    (buf, drawn), (_, again) = run(), run()
    assert [batch.weights.min() for batch in drawn] == [0.5, 0.25, 0.125]
    np.testing.assert_equal([batch.ids for batch in drawn], [batch.ids for batch in again])
    for bad in ({"fanout": 0}, {"prefetch": -1}, {"bta": 1}, {"view": 3}):
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            buf.loader(4, **bad)
    with pytest.raises(rdb.SchemaError, match="nothing"):
        next(buf.loader(4, fields=["nothing"]))


def test_it_follows_new_fields_and_removals(unequal):
    loader = unequal.loader(8)
    next(loader)
    other = copy_of(unequal)
    other.add_field("score", 2.0)
    other.remove(other.ids()[3:])
    for batch in batches(loader, 10)[2:]:
        assert (batch["score"] == 2).all() and (batch["obs"] < 3).all()


def test_it_goes_on_when_a_shard_dies_and_skips_updates_for_lost_rows(sharded, tmp_path):
    buf = sharded(None, tmp_path, shards=1, sampler=BY_PRIORITY, seed=0)
    buf.extend(steps(0, 2))
    buf.checkpoint()
    buf.extend(steps(2, 4))
    loader, ids = buf.loader(64), buf.ids()
    next(loader)
    kill(buf._link.address.shards[0])
    loader.update_priorities(ids, 5.0)
    assert set(batches(loader, 4)[-1]["obs"]) == {0, 1}
    buf.extend(steps(8, 10), priority=1.0)
    loader.update_priorities(ids[2:], 9.0)
    loader.flush()
    assert buf.priorities(buf.ids()).tolist() == [5, 5, 1, 1]


def test_large_batches_are_the_callers_own_and_may_go_to_a_device(sharded):
    torch = pytest.importorskip("torch")
    buf = sharded(None, shards=1, sampler=BY_PRIORITY)
    buf.extend(n=np.arange(4), obs=np.arange(4, dtype=np.uint8)[:, None].repeat(100_000, 1))
    with buf.loader(8, device="cpu") as loader:
        batch = next(loader)
        assert isinstance(batch["obs"], torch.Tensor) and (batch["obs"] == batch["n"][:, None]).all()
        loader.update_priorities(batch.ids, batch["n"] + 1.0)
    assert buf.priorities(batch.ids).tolist() == (batch["n"] + 1).tolist()
