"""A connection's loader: what it draws ahead, what it must not, and its updates that do not wait."""

import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, islice

import numpy as np
import pytest

import replaydb as rdb
from replaydb.buffer import engine_of
from replaydb.distributed import DisconnectedError, RateLimit
from replaydb.distributed._processes import lots
from replaydb.distributed._processes.orders import order_of
from replaydb.distributed._processes.session import Session
from replaydb.sampling.request import Request
from tests.distributed.share_support import (
    FIELDS,
    assert_same,
    assert_whole,
    die,
    eventually,
    how_many,
    rows,
    sessions,
)
from tests.interrupting import interrupted
from tests.systems import threads_after_fork

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def shared():
    """Makes a prioritized buffer in which each row's `x` is its id, and a connection to it."""
    with ExitStack() as stack:

        def make(length=10, capacity=1000, path=None, limit=None, kind=rdb.Buffer):
            buf = stack.enter_context(kind(capacity, path, sampler=rdb.Prioritized(1, 1, 0), seed=0))
            buf.extend(x=np.arange(length))
            return buf, stack.enter_context(buf.share(rate_limit=limit).connect())

        yield make


class Doubled(rdb.View):
    def build(self, source, ids, rng):
        return {"x": 2 * source.get(ids)["step"]}


@pytest.mark.parametrize("prefetch", [0, 1, 2, 7])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"view": rdb.NStep(3, 0.9), "beta": lambda n: n / 20},
        {"view": lambda n: rdb.Window(1 + n % 3), "mix": "equal", "fields": ["step", "cloud"]},
        {"sampler": rdb.Recent(9), "partition": "b", "replace": False},
        {"view": lambda n: Doubled() if n % 4 == 2 else None},
        {"sampler": lambda n: rdb.Queue() if n % 3 == 0 else rdb.Ranked()},
    ],
)
def test_alone_it_gives_the_batches_that_sample_would(options, prefetch):
    def filled():
        buf = rdb.Buffer(100, fields=FIELDS, sampler=rdb.Prioritized(), seed=1)
        for name, steps in (("a", range(30)), ("b", range(40, 60))):
            buf.extend(rows(steps), reward=np.ones(len(steps)), partition=name, priority=np.array(steps) + 1)
        return buf

    with filled() as buf, filled() as twin, buf.share().connect() as conn:
        loader = conn.loader(4, prefetch=prefetch, start=5, **options)
        for number, batch in enumerate(islice(loader, 15), 5):
            own = {name: value(number) if callable(value) else value for name, value in options.items()}
            assert_same(batch, twin.sample(4, **own))


def test_it_goes_on_while_the_owner_cannot_run(shared):
    buf, conn = shared()
    loader = conn.loader(4, prefetch=8)
    next(loader)
    conn.flush()
    with engine_of(buf).lock:  # Any round trip would wait for ever.
        for batch in islice(loader, 5):
            assert loader.update_priorities(batch.ids, 3.0) is None
    assert (conn.priorities(batch.ids) == 3).all()


def test_a_lot_of_batches_takes_one_call(shared, monkeypatch):
    _, conn = shared()
    calls, answer = [], Session._answer
    monkeypatch.setattr(Session, "_answer", lambda self: (calls.append(1), answer(self)))
    loader = conn.loader(4, prefetch=20)
    for batch in islice(loader, 100):
        loader.update_priorities(batch.ids, 1.0)
    assert len(calls) <= 12


@pytest.mark.parametrize(("width", "batch_size"), [(60, 20_000), (300_000, 8)])
def test_large_batches_are_drawn_without_giving_way_to_the_owners_python(width, batch_size, request):
    """Each would then wait a switch interval. That is made long here, so that no thread is interrupted."""
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(5)
    with rdb.Buffer(10) as buf, buf.share().connect():
        buf.extend(x=np.arange(10, dtype=np.uint8)[:, None].repeat(width, 1))
        buf.sample(batch_size)
        drawing, interrupted = threading.Event(), []
        other = threading.Thread(target=lambda: interrupted.append(drawing.wait()))
        other.start()
        drawing.set()
        _, batches = sessions(buf)[0]._lots.draw((order_of(Request(batch_size)),), 8)
        assert not interrupted and len(batches) == 8
        other.join()
        assert all((batch["x"] == batch.ids[:, None]).all() for batch in batches)


@pytest.mark.parametrize("prefetch", [0, 1, 2, 5, 16])
def test_a_batch_misses_at_most_prefetch_updates_and_tells_its_true_chances(shared, prefetch):
    _, conn = shared(2)
    loader = conn.loader(64, prefetch=prefetch)
    for step, batch in enumerate(islice(loader, 40)):
        chance_of_0 = batch.probabilities[0] if batch.ids[0] == 0 else 1 - batch.probabilities[0]
        updates_seen = round(100 * (1 / chance_of_0 - 2))
        assert step - prefetch <= updates_seen <= step
        priorities = np.array([1, 1 + updates_seen / 100])[batch.ids]
        np.testing.assert_allclose(batch.probabilities, priorities / (2 + updates_seen / 100))
        np.testing.assert_allclose(batch.weights, priorities.min() / priorities, rtol=1e-6)
        loader.update_priorities([1], [1 + (step + 1) / 100])


def test_other_calls_and_loaders_go_between(shared):
    buf, conn = shared()
    loaders = [conn.loader(size, prefetch=4, mix="equal") for size in (30, 60)]
    for number in range(1, 12):
        conn.add(x=100 + number, partition=f"p{number}")
        for batch, size in zip([*map(next, loaders), conn.sample(90)], (30, 60, 90), strict=True):
            assert len(batch.ids) == size
            assert batch.partitions.tolist() == [f"p{x - 100}" if x > 100 else 0 for x in batch["x"]]
    assert len(buf) == 21


def test_threads_share_it_and_the_connection():
    with rdb.Buffer(200, fields=FIELDS, sampler=rdb.Prioritized()) as buf, buf.share().connect() as conn:
        conn.extend(rows(range(10)))
        loader = conn.loader(8, prefetch=6)

        def work(worker):
            for step in range(100):
                assert_whole(batch := next(loader))
                loader.update_priorities(batch.ids, 2.0)
                conn.extend(rows([step]), stream=worker)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))
        assert len(conn) == 200


def test_batches_drawn_ahead_go_when_rows_are_removed_or_fields_added(shared):
    buf, conn = shared()
    loader = conn.loader(50, prefetch=8)
    for gone, remover in enumerate([buf, conn] * 3):
        next(loader), next(loader), conn.flush()
        remover.remove([gone])
        assert min(batch["x"].min() for batch in islice(loader, 1 + gone)) > gone
    buf.add_field("y", 7)
    assert (next(loader)["y"] == 7).all()
    buf.clear()
    with pytest.raises(rdb.NotEnoughRows):
        next(loader)


def test_a_failure_is_raised_by_the_batch_that_has_it_and_can_be_repeated(shared):
    _, conn = shared()
    loader = conn.loader(2, prefetch=6, partition=lambda n: [0, 0, "later"][n])
    next(loader), next(loader)
    with pytest.raises(rdb.NotEnoughRows):
        next(loader)
    conn.add(x=-1, partition="later")
    assert next(loader)["x"].tolist() == [-1, -1]
    with pytest.raises(IndexError):
        next(loader)


def test_the_queue_is_not_drawn_ahead(shared):
    _, conn = shared()
    with conn.loader(2, prefetch=4, sampler=rdb.Queue()) as loader:
        assert [batch["x"].tolist() for batch in islice(loader, 2)] == [[0, 1], [2, 3]]
    assert conn.count(queued=True) == 6


def test_a_subset_has_a_loader(shared):
    _, conn = shared()
    with conn.select([2, 3]).loader(20, fields=iter(["x"])) as loader:
        assert set(next(loader)["x"]) == {2, 3}
        loader.update_priorities([2], 0.0)
        assert set(next(loader)["x"]) == {3}


def test_a_subclass_serves_it(shared):
    class Changed(rdb.Buffer):
        def sample(self, batch_size, **options):
            return super().sample(batch_size + 1, **options)

        def update_priorities(self, ids, priorities):
            return super().update_priorities(ids, 2 * priorities)

    buf, conn = shared(kind=Changed)
    loader = conn.loader(2)
    assert [len(batch.ids) for batch in islice(loader, 4)] == [3] * 4
    loader.update_priorities([1], [4])
    assert buf.priorities([1]) == 8


def test_a_device_gives_tensors(shared):
    torch = pytest.importorskip("torch")
    _, conn = shared()
    loader = conn.loader(4, device="cpu")
    for batch in islice(loader, 3):
        assert torch.equal(batch["x"], torch.from_numpy(batch.ids))
        loader.update_priorities(batch.ids, batch["x"] + 1.0)
    assert (conn.priorities(batch.ids) == batch.ids + 1).all()


def test_bad_arguments_raise_at_once_and_change_nothing(shared):
    _, conn = shared()
    for options in ({"prefetch": -1}, {"start": -1}, {"colour": 1}, {"view": 3}, {"mix": "fair"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            conn.loader(4, **options)
    with conn.loader(4) as loader:
        for ids, priorities, text in [
            ([0, 1], [2, np.nan], "finite"),
            ([0, 1], [2, -1], "negative"),
            ([0, 1], [2, 2, 2], "shape"),
            ([0.5], [2], "integers"),
            ([0], ["high"], "real numbers"),
        ]:
            with pytest.raises(ValueError, match=text):
                loader.update_priorities(ids, priorities)
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(loader)
    assert list(loader) == [] and (conn.priorities(conn.ids()) == 1).all()
    with pytest.raises(rdb.StateError, match="loader is closed"):
        loader.update_priorities([0], [2])
    with (
        rdb.Buffer(5) as plain,
        plain.share().connect() as other,
        pytest.raises(ValueError, match="Prioritized"),
    ):
        other.loader(1).update_priorities([0], [2])


def test_updates_take_any_shape_and_skip_rows_that_have_gone(shared):
    buf, conn = shared(4, capacity=4)
    loader = conn.loader(1)
    conn.extend(x=[4, 5], priority=1.0)
    loader.update_priorities(np.array([[0, 1, -1], [2, 3, 1 << 50]]).T, np.array([[9, 9, 9], [2, 3, 9]]).T)
    loader.update_priorities([], [])
    loader.flush()
    assert buf.priorities([2, 3, 4, 5]).tolist() == [2, 3, 1, 1]


def test_an_update_skips_rows_that_a_rollback_lost(shared, tmp_path):
    buf, conn = shared(4, path=tmp_path)
    buf.checkpoint()
    buf.extend(x=[4, 5])
    loader = conn.loader(6, replace=False, partition=lambda n: 0 if n else "other")
    buf.extend(x=range(6), partition="other")
    old = [*islice(loader, 2)][-1].ids  # Only a batch that was drawn ahead has these.
    conn.close(), buf.close(save=False)
    buf, conn = shared(2, path=tmp_path)
    conn.loader(1).update_priorities(old.tolist(), 5.0)
    assert conn.priorities(conn.ids()).tolist() == [5, 5, 5, 5, 1, 1]
    buf.close()
    with rdb.open(tmp_path, readonly=True) as buf, buf.share().connect() as conn:
        loader = conn.loader(2)
        assert len([*islice(loader, 3)]) == 3
        with pytest.raises(rdb.StateError, match=r"read-?only"):
            loader.update_priorities([0], 1.0)


def update_and_die(handle):
    loader = handle.connect().loader(4, prefetch=8)
    next(loader), next(loader)
    loader.update_priorities([3], [7.0])
    die()


def test_a_dead_learners_updates_are_in_the_checkpoint_and_its_unused_batches_are_free(shared, tmp_path):
    limit = RateLimit(min_rows=10, samples_per_insert=1, tolerance=40, timeout=0.02)
    buf, _ = shared(path=tmp_path, limit=limit)
    learner = FORK.Process(target=update_and_die, args=(buf.share(),))
    learner.start(), learner.join()
    buf.checkpoint()
    with rdb.open(tmp_path, readonly=True) as saved:
        assert saved.priorities([3]) == 7
    eventually(lambda: len(sessions(buf)) == 1)
    assert how_many(lambda: buf.sample(4)) == 8


def own_and_wait(pipe):
    buf = rdb.Buffer(10, sampler=rdb.Prioritized())
    buf.extend(x=range(10))
    pipe.send(buf.share())
    pipe.recv()
    die()


@threads_after_fork
def test_it_notices_a_dead_owner_though_it_has_batches_left():
    ours, theirs = FORK.Pipe()
    owner = FORK.Process(target=own_and_wait, args=(theirs,), daemon=True)
    owner.start()
    with ours.recv().connect() as conn, conn.loader(2, prefetch=8) as loader:
        next(loader), next(loader)
        ours.send(None), owner.join()
        with pytest.raises(DisconnectedError, match="has died"):
            next(loader)
        with pytest.raises(DisconnectedError, match="has died"):
            loader.update_priorities([0], 1.0)


def test_under_a_rate_limit_a_batch_counts_when_it_is_handed_out(shared):
    buf, conn = shared(limit=RateLimit(min_rows=10, samples_per_insert=4, tolerance=40, timeout=0.02))
    with conn.loader(4, prefetch=6) as loader:
        next(loader), next(loader), conn.flush()
        assert how_many(lambda: buf.add(x=0)) == (8 + 40) // 4
    conn.flush()
    assert how_many(lambda: buf.add(x=0)) == 0
    with conn.loader(4, prefetch=50) as loader:
        assert how_many(lambda: next(loader)) == (48 + 40 - 8) // 4


def test_under_a_rate_limit_learners_cannot_both_have_the_same_rows_allowance(shared):
    buf, conn = shared(limit=RateLimit(min_rows=10, samples_per_insert=4, tolerance=40, timeout=0.02))
    loader = conn.loader(4, prefetch=4)
    next(loader), conn.flush()
    assert how_many(lambda: buf.sample(4)) + how_many(lambda: next(loader)) == 40 // 4 - 1


def test_it_waits_for_the_rate_limit_without_keeping_its_connections_rows_out(shared):
    _, conn = shared(0, limit=RateLimit(min_rows=3, timeout=30))
    timer = threading.Timer(0.02, lambda: conn.extend(x=[5, 5, 5]))
    timer.start()
    assert next(conn.loader(2))["x"].tolist() == [5, 5]
    timer.join()


ALLOWANCE = RateLimit(min_rows=10, samples_per_insert=4, tolerance=400, timeout=0.02)


def test_loaders_that_were_never_closed_keep_no_share_of_the_rate_limit(shared):
    buf, conn = shared(limit=ALLOWANCE)
    for _ in range(10):
        assert len([*islice(conn.loader(4, prefetch=8), 2)]) == 2
    conn.flush()
    assert how_many(lambda: buf.sample(4)) == 100 - 20


def test_a_learner_that_only_sampled_closes_quietly_after_the_owner(shared):
    buf, conn = shared(limit=ALLOWANCE)
    with conn.loader(4, prefetch=8) as loader:
        next(loader), conn.flush()
        with engine_of(buf).lock:
            next(loader)
            sessions(buf).pop().hang_up()  # As a death does, it takes nothing in.
    conn.close()


def test_an_update_that_the_owner_never_took_is_reported_by_close(shared):
    buf, conn = shared(limit=ALLOWANCE)
    loader = conn.loader(4, prefetch=8)
    next(loader), conn.flush()
    with engine_of(buf).lock:
        loader.update_priorities(next(loader).ids, 2.0)
        next(loader)
        sessions(buf).pop().hang_up()
    with pytest.raises(DisconnectedError):
        conn.close()


@pytest.mark.parametrize("options", [{}, {"beta": lambda n: 0.5}])
@pytest.mark.parametrize("field", ["small", "large", "ragged"])
def test_a_huge_prefetch_takes_bounded_memory(field, options, monkeypatch):
    monkeypatch.setattr(lots, "_FULL_BYTES", 100_000)
    fields = {"small": rdb.Field(), "large": rdb.Field(), "ragged": rdb.Field(shape=(None,))}
    with rdb.Buffer(10, fields=fields, sampler=rdb.Prioritized()) as buf, buf.share().connect() as conn:
        buf.add(small=0, large=np.zeros(1000), ragged=np.zeros(1000))
        loader = conn.loader(2, prefetch=10**12, fields=[field], **options)
        next(loader), next(loader)
        assert len(loader._ready.batches) + 1 == (256 if field == "small" else 7)


def test_ctrl_c_anywhere_costs_at_most_the_batch_in_hand(shared):
    buf, conn = shared(limit=RateLimit(min_rows=10, samples_per_insert=1, tolerance=10**6))
    pacing = engine_of(buf).checkpoints.publishers.owner.pacing
    for at in count():
        with conn.loader(4, prefetch=4) as loader:
            next(loader)
            was_interrupted = interrupted(lambda: loader.update_priorities(next(loader).ids, 2.0), at)
            for batch in islice(loader, 4):
                assert batch["x"].tolist() == batch.ids.tolist() and len(batch.ids) == 4
        assert len(conn) == 10 and pacing._set_aside == 0
        if not was_interrupted:
            break
    assert at > 50
