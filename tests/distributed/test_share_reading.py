"""Samplers and views on a connection: what a buffer would give, with the user's code run in the caller."""

import multiprocessing
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed import DisconnectedError, RateLimit
from replaydb.distributed._processes import channel, remote_source
from tests.distributed.share_support import assert_same, die, how_many


@dataclass(frozen=True)
class Greedy(rdb.Sampler):
    """Draws from the three rows of highest priority."""

    def draw(self, rows, size, rng):
        best = np.argsort(rows.priorities(np.arange(len(rows))))[-3:]
        return rng.choice(best, size), 1 / len(best)


@dataclass(frozen=True)
class Newest(rdb.Sampler):
    def draw(self, rows, size, rng):
        return np.full(size, len(rows) - 1), 1.0


class Later(rdb.View):
    def build(self, source, ids, rng):
        later = source.steps(ids, rng.integers(3, size=(len(ids), 1)))[:, 0]
        return {
            **source.get(ids),
            "later": np.where(later < 0, ids, later),
            "other": source.random_ids(len(ids)),
            "left": source.steps_left(ids),
        }


class Calls(rdb.View):
    """Gives the rows as they are, after calling a function."""

    def __init__(self, function):
        self.function = function

    def build(self, source, ids, rng):
        noise = rng.random(len(ids))
        self.function()
        return {**source.get(ids), "noise": noise}


def distance(achieved, desired):
    return (achieved - desired)[:, 0]


def fail(*_):
    raise ZeroDivisionError


def fill(target):
    for t in range(45):
        for partition in ("a", 7):
            target.add(
                obs={"achieved_goal": [float(t)], "desired_goal": [99.0]},
                next_obs={"achieved_goal": [t + 1.0], "desired_goal": [99.0]},
                cloud=np.full(t % 3, t),
                reward=t / 4,
                terminated=t % 7 == 6,
                priority=1.0 + t * 5 % 11,
                partition=partition,
            )


def make(sampler=None):
    fields = {"cloud": rdb.Field(shape=(None,))}
    return rdb.Buffer(80, fields=fields, sampler=sampler or rdb.Prioritized(), seed=1)


@pytest.fixture
def twins():
    """A buffer, and a connection to another, after the same writes."""
    with make() as alone, make() as shared, shared.share().connect() as conn:
        fill(alone)
        fill(conn)
        yield alone, conn


BUILT_IN = [
    None,
    rdb.Uniform(),
    rdb.Prioritized(alpha=1),
    rdb.Recent(5),
    rdb.Recent(half_life=3),
    rdb.ByEpisode(),
    rdb.Ranked(),
    rdb.Queue(),
    rdb.Mixture({rdb.Queue(): 1, rdb.Mixture({rdb.Recent(5): 1, rdb.Ranked(): 2}): 3}),
]
OWN = [Greedy(), Newest(), rdb.Mixture({rdb.Queue(): 1, Greedy(): 1, rdb.Ranked(): 1, rdb.ByEpisode(): 1})]
VIEWS = [
    None,
    rdb.Window(3, before=1, stride=2),
    rdb.Offsets({"cloud": [-1, 0], "reward": range(3)}),
    rdb.Episodes(),
    [rdb.Window(2), rdb.NStep(3, 0.9), rdb.Hindsight(distance)],
    Later(),
    [rdb.Window(2), rdb.Hindsight(distance), Later()],
]


@pytest.mark.parametrize("sampler", BUILT_IN + OWN, ids=lambda sampler: type(sampler).__name__)
@pytest.mark.parametrize("view", VIEWS, ids=range(len(VIEWS)))
def test_a_connection_draws_what_a_buffer_would(twins, sampler, view):
    alone, conn = twins
    for options in ({}, {"mix": {"a": 1, 7: 3}, "beta": 0.7}):
        options |= {"sampler": sampler, "view": view}
        ours, theirs = conn.sample(4, **options), alone.sample(4, **options)
        assert_same(ours, theirs)
        assert_same(ours.padded(), theirs.padded())
    assert_same(conn.sample(8), alone.sample(8))
    assert conn.count(queued=True) == alone.count(queued=True)


@pytest.mark.parametrize("sampler", [rdb.Ranked(), rdb.Mixture({Greedy(): 1, rdb.Prioritized(): 1})])
@pytest.mark.parametrize("view", [None, Later()])
def test_the_default_sampler_is_the_owners(sampler, view):
    with make(sampler) as alone, make(sampler) as shared, shared.share().connect() as conn:
        fill(alone)
        fill(conn)
        assert_same(conn.sample(8, view=view), alone.sample(8, view=view))


@pytest.mark.parametrize("view", VIEWS, ids=range(len(VIEWS)))
def test_get_count_and_epoch_take_views(twins, view):
    alone, conn = twins
    assert conn.count(view, partition=7) == alone.count(view, partition=7) > 0
    for ours, theirs in zip(conn.epoch(16, view=view), alone.epoch(16, view=view), strict=True):
        assert_same(ours, theirs)
        assert_same(conn.get(ours.ids[None], view=view), alone.get(ours.ids[None], view=view))


def test_a_connections_options_do_not_stick_to_later_calls(twins):
    alone, conn = twins
    conn.sample(4, view=rdb.Window(2), fields="reward")
    for batch in (alone.sample(4), alone.get([9] * 4), conn.get([9] * 4), conn.sample(4)):
        assert batch["reward"].shape == (4,) and "obs" in batch


def test_steps(twins):
    alone, conn = twins
    ids = alone.ids().reshape(2, -1)
    np.testing.assert_equal(conn.steps(ids, [2, -1]), alone.steps(ids, [2, -1]))
    np.testing.assert_equal(conn.step_numbers(ids), alone.step_numbers(ids))
    np.testing.assert_equal(conn.steps_left(ids), alone.steps_left(ids))


def test_an_empty_buffer():
    with make() as buf, buf.share().connect() as conn:
        assert (conn.count(Later()), list(conn.epoch(4)), len(conn.get([], view=Later()))) == (0, [], 0)
        for options in ({}, {"view": Later()}, {"sampler": Greedy()}):
            with pytest.raises(rdb.NotEnoughRows, match="is empty"):
                conn.sample(1, **options)


class Strays(rdb.View):
    def build(self, source, ids, rng):
        return source.get(ids + 1000)


class Overshoots(rdb.Sampler):
    def draw(self, rows, size, rng):
        return rng.integers(len(rows), size=size) + len(rows), 1.0


@pytest.mark.parametrize(
    "call",
    [
        lambda b: b.sample(4, view=Calls(fail), sampler=rdb.Queue()),
        lambda b: b.sample(4, view=rdb.Hindsight(fail, ratio=1), sampler=rdb.Queue()),
        lambda b: b.sample(4, view=[rdb.Window(6), Calls(fail)]),
        lambda b: b.sample(4, view=[rdb.Window(6), rdb.Hindsight(fail, ratio=1)]),
        lambda b: b.sample(4, view=Calls(lambda: {}["key"])),
        lambda b: b.sample(4, view=Strays()),
        lambda b: b.sample(4, sampler=rdb.Mixture({Overshoots(): 1, rdb.Queue(): 1})),
        lambda b: b.sample(4, sampler="uniform"),
        lambda b: b.sample(4, view=[rdb.Episodes(), rdb.Window(2)]),
        lambda b: b.sample(4, view=rdb.Offsets({"none": [0]})),
        lambda b: b.sample(4, view=Later(), fields="none"),
        lambda b: b.sample(4, agent=1 << 70),
        lambda b: b.sample(99, sampler=rdb.Queue()),
        lambda b: b.get([6], view=rdb.Window(2)),
        lambda b: b.get([0], view=Later()),
        lambda b: b.steps([0], [1]),
        lambda b: b.steps([9], [0.5]),
    ],
)
def test_a_failing_read_raises_what_a_buffer_would_and_changes_nothing(twins, call):
    alone, conn = twins
    with pytest.raises((ValueError, TypeError, KeyError, ZeroDivisionError)) as theirs:
        call(alone)
    with pytest.raises(theirs.type) as ours:
        call(conn)
    assert str(ours.value) == str(theirs.value)
    for target in twins:  # The priority of a new row follows the last draw.
        target.extend(target.get([9]), partition=7)
    np.testing.assert_equal(conn.priorities(conn.ids()), alone.priorities(alone.ids()))
    for sampler in (None, rdb.Queue()):
        assert_same(conn.sample(8, sampler=sampler), alone.sample(8, sampler=sampler))


@pytest.mark.parametrize("sampler", BUILT_IN)
def test_a_built_in_sampler_takes_one_round_trip(twins, sampler, monkeypatch):
    sent, send = [], channel.Channel.send
    twins[1].flush()
    monkeypatch.setattr(channel.Channel, "send", lambda *call: (sent.append(1), send(*call)))
    twins[1].sample(4, sampler=sampler, view=[rdb.Window(2), rdb.NStep(2, 0.9)], mix="equal")
    assert len(sent) == 2
    if sampler is None:
        twins[1].sample(4, view=rdb.Hindsight(distance))
        assert len(sent) == 4


@pytest.mark.parametrize("kind", ["view", "sampler", "function"])
def test_the_owner_goes_on_while_the_users_code_runs(kind):
    drawn = []

    def draw_in_the_owner():
        thread = threading.Thread(target=lambda: drawn.append(buf.sample(1)), daemon=True)
        thread.start()
        thread.join(20)
        assert drawn

    class Waits(rdb.Sampler):
        def draw(self, rows, size, rng):
            draw_in_the_owner()
            return np.zeros(size, int), 1.0

    options = {
        "view": {"view": Calls(draw_in_the_owner)},
        "sampler": {"sampler": rdb.Mixture({Waits(): 1, rdb.Uniform(): 1})},
        "function": {"view": rdb.Hindsight(lambda *goals: draw_in_the_owner() or distance(*goals), ratio=1)},
    }
    with make() as buf, buf.share().connect() as conn:
        fill(buf)
        assert len(conn.sample(4, **options[kind]).ids) == 4
    assert drawn


@pytest.mark.parametrize("fails", [False, True])
def test_reads_that_overlap_never_share_random_numbers(fails):
    with make() as buf, buf.share().connect() as one, buf.share().connect() as other:
        fill(buf)
        batches = []

        def overtake():
            batches.append(other.sample(4, view=Calls(lambda: None)))
            if fails:
                fail()

        for _ in range(10):
            with suppress(ZeroDivisionError):
                batches.append(one.sample(4, view=Calls(overtake)))
        noise = np.concatenate([batch["noise"] for batch in batches])
        assert len(set(noise)) == len(noise) == (40 if fails else 80)


def test_the_queue_gives_no_row_twice_when_another_learner_overtakes():
    with rdb.Buffer(100) as buf, buf.share().connect() as conn:
        buf.extend(x=np.arange(10))
        taken = []

        def overtake():
            if not taken:
                taken.extend(buf.sample(3, sampler=rdb.Queue())["x"])

        assert conn.sample(4, sampler=rdb.Queue(), view=Calls(overtake))["x"].tolist() == [3, 4, 5, 6]
        assert taken == [0, 1, 2]


def test_a_quick_learner_does_not_starve_a_slow_one_of_the_queue():
    with rdb.Buffer(None) as buf, buf.share().connect() as slow, buf.share().connect() as quick:
        buf.extend(x=np.arange(1_000_000))
        given, stop = [], threading.Event()

        def take():
            while not stop.is_set():
                given.extend(quick.sample(1, sampler=rdb.Queue())["x"])

        thread = threading.Thread(target=take)
        thread.start()
        try:
            for _ in range(3):
                given.extend(slow.sample(4, sampler=rdb.Queue(), view=Calls(lambda: time.sleep(0.03)))["x"])
        finally:
            stop.set()
            thread.join()
        assert sorted(given) == list(range(len(given)))


@pytest.mark.parametrize(
    "options", [{"view": Calls(fail)}, {"view": rdb.Hindsight(fail, ratio=1)}, {"sampler": Overshoots()}]
)
def test_the_rate_limit_counts_only_the_samples_that_succeed(options):
    limit = RateLimit(min_rows=80, samples_per_insert=1, tolerance=12, timeout=0)
    with make() as buf:
        fill(buf)
        with buf.share(rate_limit=limit).connect() as conn:
            with pytest.raises((ZeroDivisionError, ValueError)):
                conn.sample(4, **options)
            conn.get([9], view=Later())
            assert how_many(lambda: conn.sample(2, view=Later(), sampler=Greedy())) == 6


# A small buffer that is overwritten faster than the user's code runs.


def overwrite(target, stop):
    step = 0
    while not stop.is_set():
        steps = np.arange(step, step + 8)
        target.extend(x=steps, priority=1.0 + steps * 7919 % 1009)
        step += 8
        time.sleep(1e-4)


def overwrite_through(handle, stop):
    with handle.connect() as conn:
        overwrite(conn, stop)


@pytest.fixture(params=["another process", "the owner", "the same connection"])
def overwritten(request):
    """A connection to a buffer of 32 rows, and that buffer."""
    context = multiprocessing.get_context("fork")
    stop = context.Event()
    with rdb.Buffer(32, sampler=rdb.Prioritized()) as buf, buf.share().connect() as conn:
        buf.extend(x=np.zeros(32, int), priority=1.0)
        if request.param == "another process":
            actor = context.Process(target=overwrite_through, args=(buf.share(), stop))
        else:
            actor = threading.Thread(
                target=overwrite, args=(buf if request.param == "the owner" else conn, stop)
            )
        actor.start()
        try:
            while buf.stats()["added"] < 100:
                time.sleep(0.001)
            yield conn, buf
        finally:
            stop.set()
            actor.join()


def test_a_slow_view_succeeds_while_its_rows_are_overwritten(overwritten):
    conn, buf = overwritten
    added = buf.stats()["added"]
    view = [rdb.Window(2), Calls(lambda: time.sleep(0.03))]
    for _ in range(5):
        assert (np.diff(conn.sample(8, view=view)["x"]) == 1).all()
    assert buf.stats()["added"] > added


def test_a_slow_samplers_positions_mean_the_rows_that_it_looked_at(overwritten):
    meant = []

    class Highest(rdb.Sampler):
        def draw(self, rows, size, rng):
            ids = rows.ids(np.arange(len(rows)))
            best = rows.priorities(np.arange(len(rows))).argmax()
            time.sleep(0.03)
            meant.append(ids[best])
            return np.full(size, best), 1.0

    for _ in range(5):
        assert overwritten[0].sample(2, sampler=Highest()).ids.tolist() == [meant[-1]] * 2
    assert meant[-1] > meant[0]


def test_a_users_mistake_is_not_taken_for_an_eviction(overwritten):
    conn, _ = overwritten
    with pytest.raises(KeyError, match="no row has id 0"):
        conn.get([0], view=Calls(lambda: None))
    with pytest.raises(KeyError, match="typo"):
        conn.sample(2, view=Calls(lambda: {}["typo"]))


def test_an_epoch_leaves_out_rows_that_go_while_a_view_runs():
    with rdb.Buffer(8) as buf, buf.share().connect() as conn:
        buf.extend(x=np.arange(8))
        view = Calls(lambda: buf.stats()["added"] > 8 or buf.extend(x=[8, 9, 10]))
        assert sorted(next(conn.epoch(8, view=view))["x"]) == [3, 4, 5, 6, 7]


def test_writers_wait_for_a_read_only_so_long(monkeypatch):
    monkeypatch.setattr(remote_source, "_PAUSE_SECONDS", (0, 0.01, 0.02))
    with rdb.Buffer(4) as buf, buf.share().connect() as conn, buf.share().connect() as actor:
        buf.extend(x=np.arange(4))

        def write():
            buf.extend(x=[1, 1])
            actor.extend(x=[2, 2])
            actor.flush()

        with pytest.raises(rdb.NotEnoughRows, match=r"writers waited up to 0\.02 s"):
            conn.sample(2, view=Calls(write))
        assert buf.stats()["added"] == 4 + 3 * 4


def evicting_once(buf, then):
    """A view whose first attempt is overtaken, so that it calls `then` while writers wait."""
    calls = iter([lambda: buf.extend(x=np.arange(4)), then])
    return Calls(lambda: next(calls)())


def test_a_checkpoint_takes_rows_in_even_while_writers_wait(tmp_path):
    def save():
        actor.add(x=9)
        assert buf.stats()["added"] == 8
        buf.checkpoint()
        fail()

    with rdb.Buffer(4, tmp_path) as buf, buf.share().connect() as conn, buf.share().connect() as actor:
        actor.extend(x=np.arange(4))
        with pytest.raises(ZeroDivisionError):
            conn.sample(2, view=evicting_once(buf, save))
        with rdb.open(tmp_path, readonly=True) as saved:
            assert saved.get(saved.ids())["x"].tolist() == [1, 2, 3, 9]


def die_while_writers_wait(handle):
    remote_source._PAUSE_SECONDS = (0, 3600)
    with handle.connect() as conn, handle.connect() as actor:
        calls = iter([lambda: (actor.extend(x=np.arange(4)), actor.flush()), die])
        conn.sample(2, view=Calls(lambda: next(calls)()))


def test_writers_go_on_when_the_learner_that_they_wait_for_dies():
    with rdb.Buffer(4) as buf:
        buf.extend(x=np.arange(4))
        learner = multiprocessing.get_context("fork").Process(
            target=die_while_writers_wait, args=(buf.share(),)
        )
        learner.start()
        learner.join()
        assert learner.exitcode == -9
        assert buf.add(x=1) == 8


def test_the_owner_may_close_in_the_middle_of_a_read():
    with rdb.Buffer(4) as buf, buf.share().connect() as conn:
        buf.extend(x=np.arange(4))
        with pytest.raises(DisconnectedError, match="has closed it"):
            conn.sample(2, view=evicting_once(buf, buf.close))


def test_a_view_that_writes_through_the_owner_does_not_wait_for_its_own_read(monkeypatch):
    monkeypatch.setattr(remote_source, "_PAUSE_SECONDS", (0, 3600))
    with rdb.Buffer(4) as buf, buf.share().connect() as conn:
        buf.extend(x=np.arange(4))
        with pytest.raises(rdb.NotEnoughRows):
            conn.sample(2, view=Calls(lambda: buf.extend(x=np.arange(4))))
        assert buf.stats()["added"] == 12


def test_an_epoch_leaves_out_rows_however_often_some_go(monkeypatch):
    are_starts = remote_source.RemoteSource.are_starts

    def overtaken(source, rule, ids):
        found = are_starts(source, rule, ids)
        if buf.stats()["added"] < 30:
            buf.add(x=-1)
        return found

    monkeypatch.setattr(remote_source.RemoteSource, "are_starts", overtaken)
    with rdb.Buffer(20) as buf, buf.share().connect() as conn:
        buf.extend(x=np.arange(20))
        assert sorted(next(conn.epoch(20, view=Later()))["x"]) == list(range(10, 20))


@pytest.mark.parametrize("by_function", [False, True], ids=["view", "hindsight"])
def test_the_queue_skips_no_row_when_a_loader_closes_in_the_middle_of_a_read(by_function):
    with make() as buf, buf.share().connect() as conn:
        fill(buf)
        options = {"sampler": rdb.Queue(), "partition": "a"}
        loader = buf.loader(2, prefetch=2, **options)
        assert next(loader).ids.tolist() == [5, 6]

        def reward(achieved, desired):
            loader.close()
            return distance(achieved, desired)

        view = rdb.Hindsight(reward, ratio=1) if by_function else Calls(loader.close)
        assert conn.sample(3, view=view, **options).ids.tolist() == [7, 8, 9]
        assert conn.count(partition="a", queued=True) == 35
