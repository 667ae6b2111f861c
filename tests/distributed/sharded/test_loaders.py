"""`ShardedBuffer.loader`: at most one call a batch, with chances that stay true."""

import itertools

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed import ShardedBuffer
from replaydb.distributed._ray import actors as _ray
from tests.distributed.sharded.fake_ray import run_actors_here
from tests.distributed.sharded.support import assert_drawn_with, copy_of, inside, kill, rounds_of, steps
from tests.interrupting import interrupted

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


@pytest.mark.parametrize(("fanout", "size", "prefetch"), [(1, 4, 2), (1, 4, 16), (2, 3, 2), (9, 2, 0)])
def test_draws_follow_the_global_priorities(unequal, fanout, size, prefetch):
    priorities = np.arange(12.0, 0, -1) ** 1.5
    with unequal.loader(size, fanout=fanout, prefetch=prefetch) as loader:
        next(loader)
        loader.update_priorities(unequal.ids(), priorities)
        loader.flush()
        drawn = batches(loader, 1200)
    chances = priorities / priorities.sum()
    assert_drawn_with(one_of_each(drawn), chances)
    if fanout == 1:
        in_first = np.array(one_of_each(drawn)) < 7  # A batch's shard tells nothing of the next one's.
        share = np.array([chances[7:].sum(), chances[:7].sum()])
        assert_drawn_with(2 * in_first[::2] + in_first[1::2], np.outer(share, share).ravel())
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


@pytest.mark.parametrize(
    ("shards", "prefetch", "most"),
    [(1, 2, 1), (8, 0, 1.05), (8, 2, 0.55), (1, 16, 0.15), (8, 16, 0.2)],
)
def test_a_batch_and_its_update_take_one_call_or_fewer(sharded, monkeypatch, shards, prefetch, most):
    buf, calls, submit = sharded(None, shards=shards, sampler=BY_PRIORITY, seed=0), [], _ray.submit
    buf.extend(steps(0, 40), stream=np.arange(40) % 8)
    loader = buf.loader(8, prefetch=prefetch)
    batches(loader, 50)

    def learn():
        for batch in itertools.islice(loader, 200):
            loader.update_priorities(batch.ids, 1.0)

    monkeypatch.setattr(_ray, "submit", lambda *call, **more: calls.append(call) or submit(*call, **more))
    assert {name for name, _ in rounds_of(learn)} <= {"serve"}
    assert 0 < len(calls) <= 200 * most


@pytest.mark.parametrize(("shards", "prefetch"), [(1, 2), (4, 0), (4, 2), (4, 6)])
def test_a_batch_misses_at_most_prefetch_updates_from_its_shard(sharded, shards, prefetch):
    """Each shard has two rows, and the odds between them count its updates."""
    buf = sharded(None, shards=shards, sampler=BY_PRIORITY, seed=0)
    ids = buf.extend(steps(0, 2 * shards), stream=np.arange(2 * shards) // 2, priority=1.0).reshape(-1, 2)
    updates, missed = np.zeros(shards, int), []
    with buf.loader(64, prefetch=prefetch) as loader:
        for batch in itertools.islice(loader, 150):
            shard = int(batch["obs"][0]) // 2
            seen = round((batch.probabilities.max() / batch.probabilities.min() - 1) * 1000)
            missed.append(updates[shard] - seen)
            updates[shard] += 1
            loader.update_priorities(ids[shard], [1, 1 + updates[shard] / 1000])
    assert (min(missed), max(missed)) == (0, prefetch)


@pytest.mark.parametrize(("row_bytes", "most"), [(1, 8), (100_000, 2)])
def test_a_batch_is_at_most_prefetch_batches_old_for_each_shard_unless_large(sharded, row_bytes, most):
    buf, asked = sharded(None, shards=4, sampler=BY_PRIORITY, seed=0), []
    buf.extend(obs=np.zeros((4, row_bytes), np.uint8), stream=range(4))
    loader = buf.loader(4, beta=lambda number: asked.append(number) or 0.5)
    assert max(max(asked) - number for number, _ in zip(range(30), loader, strict=False)) == most


def test_updates_keep_their_order_when_calls_fail(sharded):
    buf = sharded(None, shards=1, sampler=BY_PRIORITY, seed=0)
    ids, shard = buf.extend(steps(0, 1)), buf._link.address.shards[0]
    loader = buf.loader(4)
    next(loader)

    def fail_once(shard):
        def serve(order, **_):
            del shard.serve
            raise MemoryError

        shard.serve = serve

    inside(shard, fail_once)
    for priority in (2.0, 3.0):
        loader.update_priorities(ids, priority)
        next(loader)
    with pytest.raises(MemoryError):
        next(loader)
    loader.flush()
    assert buf.priorities(ids) == 3


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_loses_no_update_and_keeps_the_schedule(monkeypatch):
    run_actors_here(monkeypatch)
    with ShardedBuffer(None, shards=2, sampler=BY_PRIORITY, seed=0) as buf:
        ids = buf.extend(steps(0, 4), stream=[0, 0, 1, 1], priority=[1, 2, 1, 2])
        for at in itertools.count(0, 3):
            loader = buf.loader(64, beta=lambda number: number / 8)
            next(loader)
            loader.update_priorities(ids, priorities := np.array([1.0, 2, 1, 2]) * (at + 2))
            was_stopped = interrupted(loader.__next__, at)
            betas = [round(-8 * np.log2(batch.weights.min())) for batch in batches(loader, 4)]
            assert betas in ([1, 2, 3, 4], [2, 3, 4, 5])
            loader.close()
            assert (buf.priorities(ids) == priorities).all()
            if not was_stopped:
                break
    assert at > 50


def test_its_own_handles_removals_and_fields_show_at_once(unequal):
    loader = unequal.loader(8)
    batches(loader, 10)
    unequal.remove(unequal.ids()[3:])
    assert all((batch["obs"] < 3).all() for batch in batches(loader, 10))
    unequal.add_field("score", 2.0)
    assert (next(loader)["score"] == 2).all()
    unequal.clear()
    with pytest.raises(rdb.NotEnoughRows, match="is empty"):
        next(loader)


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


def test_fields_may_be_an_iterator_beside_a_schedule(unequal):
    loader = unequal.loader(4, fields=iter(["obs"]), beta=lambda number: 0.5)
    assert [list(batch) for batch in batches(loader, 2)] == [["obs"], ["obs"]]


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
