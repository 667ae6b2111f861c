"""A connection's calls do what the buffer's own do. Here both are in one process."""

import copy
import errno
import pickle
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest

import replaydb as rdb
from replaydb.buffer import engine_of
from replaydb.distributed import DisconnectedError
from replaydb.distributed._processes import messages, publisher
from replaydb.distributed._processes.session import Session
from tests.distributed.share_support import assert_same, eventually, failing, sessions


def step(t, **more):
    return {
        "obs": np.full(3, t, np.float32),
        "reward": float(t),
        "next_obs": np.full(3, t + 1, np.float32),
    } | more


@pytest.fixture
def buf():
    with rdb.Buffer(1000, sampler=rdb.Prioritized(alpha=1, eps=0), seed=0) as buf:
        yield buf


@pytest.fixture
def conn(buf):
    with buf.share().connect() as conn:
        yield conn


FIELDS = {
    "frames": rdb.Field(stack_axis=0, compress=True),
    "cloud": rdb.Field(shape=(None, 3)),
    "info": rdb.Field(dtype=object),
    "score": rdb.Field(mutable=True),
}


def rich_row(t):
    def obs(t):
        return {"achieved_goal": np.float32([t, -t]), "desired_goal": np.float32([9, 9])}

    return {
        "obs": obs(t),
        "next_obs": obs(t + 1),
        "frames": np.arange(t, t + 2, dtype=np.uint8).repeat(400).reshape(2, 20, 20),
        "cloud": np.full((t % 4, 3), t, np.float16),
        "info": {"name": f"é{t}", 3: (None, b"x" * t, np.int8(1))},
        "score": t,
        "reward": t / 4,
        "terminated": t % 7 == 6,
    }


def stacked(rows):
    def join(name, values):
        if name in ("cloud", "info"):
            return values
        return stacked(values) if isinstance(values[0], dict) else np.array(values)

    return {name: join(name, [row[name] for row in rows]) for name in rows[0]}


def write_all_kinds(target):
    for t in range(20):
        target.add(rich_row(t), priority=[None, t + 0.5, np.float32(3)][t % 3])
        target.add(**rich_row(t), stream="b", partition="demo")
        if t == 10:
            target.end_episode("b", "demo", gap=True)
    rows = stacked([rich_row(t // 2) for t in range(12)])
    target.extend(rows, stream=np.arange(12) % 2 + 5, priority=np.arange(1, 13))
    target.extend(**rows, stream=["x" * 256, 7] * 6, partition=["demo", 4] * 6)
    target.extend(rows, stream=8, priority=2)
    target.extend({name: [] for name in rows} | {k: {g: [] for g in rows[k]} for k in ("obs", "next_obs")})


@pytest.fixture
def twins():
    """A buffer, and a connection to another, after the same writes."""
    alone, shared = (rdb.Buffer(70, fields=FIELDS, sampler=rdb.Prioritized(), seed=1) for _ in range(2))
    with alone, shared, shared.share().connect() as conn:
        write_all_kinds(alone)
        write_all_kinds(conn)
        yield alone, conn


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"replace": False, "beta": np.float32(0.9)},
        {"partition": "demo", "fields": {"cloud"}},
        {"mix": "equal", "fields": ["obs/achieved_goal", "info"]},
        {"mix": {"demo": 0.25, 0: 0.75}},
        {"agent": "achieved_goal"},
        {"agent": np.int64(1), "fields": "frames"},
        {"view": rdb.NStep(3, 0.9)},
        {"view": rdb.Window(3, pad=True)},
        {"view": rdb.Window(4, cross_episodes=True)},
        {"view": rdb.Hindsight(lambda a, d: (a - d)[:, 0], terminated_fn=lambda a, d: (a == d).all(1))},
        {"view": rdb.Hindsight(lambda a, d: (a - d)[:, 0], strategy="final", ratio=0.5)},
    ],
)
def test_a_connection_draws_the_batches_that_a_buffer_would(twins, options):
    alone, conn = twins
    for _ in range(2):
        ours, theirs = conn.sample(16, **options), alone.sample(16, **options)
        assert_same(ours, theirs)
        assert_same(ours.padded(), theirs.padded())


def test_reading_and_updating(twins):
    alone, conn = twins
    ids = alone.ids()
    for target in twins:
        assert target.update(ids[:3], score=[7, 8, 9]) == 3
        assert target.update_priorities([0, *ids[:2]], [1, 5, 6]) == 2
    assert (len(conn), conn.capacity, conn.partitions, conn.fields) == (
        70,
        70,
        alone.partitions,
        alone.fields,
    )
    np.testing.assert_equal(conn.ids("demo"), alone.ids("demo"))
    np.testing.assert_equal(conn.priorities(ids), alone.priorities(ids))
    assert_same(conn.get(ids), alone.get(ids))
    assert_same(conn.get(ids[0], fields="frames"), alone.get(ids[0], fields="frames"))


def test_a_batch_is_the_callers_own(conn):
    conn.extend(x=np.arange(10))
    first = conn.get([1, 2])
    conn.get([3, 4])
    first["x"][:] += 10
    assert first["x"].tolist() == [11, 12]


@pytest.mark.parametrize("rows_before", [0, 1])
@pytest.mark.parametrize(
    "call",
    [
        lambda b: b.add(step(1, obs="text")),
        lambda b: b.add([1, 2]),
        lambda b: b.add(step(1), reward=2.0),
        lambda b: b.add(step(1), priority=-1.0),
        lambda b: b.add(step(1), priority=np.nan),
        lambda b: b.add(step(1), stream=True),
        lambda b: b.add(step(1), stream=[0]),
        lambda b: b.add(step(1), partition=1 << 70),
        lambda b: b.extend(stacked([step(1), step(2)]), priority=[1, 2, 3]),
        lambda b: b.extend(stacked([step(1), step(2)]), stream=[1, 2, 3]),
        lambda b: b.extend(stacked([step(1), step(2)]), partition=[1, 2.5]),
        lambda b: b.extend(stacked([step(1), step(2)]) | {"reward": [1.0]}),
        lambda b: b.extend(stacked([step(1), step(2)]), stream={1, 2}),
        lambda b: b.end_episode(None),
        lambda b: b.sample(0),
        lambda b: b.sample(2, replace=False),
        lambda b: b.sample(1, partition="none"),
        lambda b: b.sample(1, fields=["none"]),
        lambda b: b.get([5]),
        lambda b: b.update([0], reward=[1.0]),
        lambda b: b.update_priorities([0], [np.inf]),
    ],
)
def test_a_bad_call_raises_there_what_a_buffer_would_and_changes_nothing(buf, conn, call, rows_before):
    for t in range(rows_before):
        conn.add(step(t))
    with pytest.raises((ValueError, TypeError, KeyError)) as theirs:
        call(buf)
    with pytest.raises(theirs.type):
        call(conn)
    conn.add(step(7))
    assert conn.get(conn.ids())["reward"].tolist() == [0] * rows_before + [7]


def test_a_flag_is_true_or_false(conn):
    conn.add(x=1)
    with pytest.raises(TypeError, match="replace must be True or False"):
        conn.sample(1, replace="no")
    with pytest.raises(TypeError, match="gap must be True or False"):
        conn.end_episode(gap="yes")
    with pytest.raises(rdb.NotEnoughRows):
        conn.sample(2, replace=np.False_)


def test_ids_cut_to_32_bits_reach_their_own_rows_or_are_refused():
    options = {"sampler": rdb.Prioritized(), "fields": {"x": rdb.Field(mutable=True)}}
    with rdb.Buffer(100, **options) as buf, buf.share().connect() as conn:
        conn.extend(x=[0, 1], partition="demo")
        conn.extend(x=[2, 3, 4], partition="online")
        cut = conn.ids("online").astype(np.int32)
        for call in (
            conn.get,
            conn.priorities,
            partial(conn.update, x=9),
            lambda i: conn.update_priorities(i, 9),
        ):
            with pytest.raises(ValueError, match="fewer than 64 bits"):
                call(cut)
        assert conn.update(cut[2:], x=8) == conn.update_priorities(cut[2:], 7) == 1
        assert (conn.get(cut[2:])["x"], conn.priorities(cut[2:])) == (8, 7)
        assert buf.get(buf.ids())["x"].tolist() == [0, 1, 2, 3, 8]


def test_a_batch_costs_no_more_bytes_for_having_many_partitions(buf, conn):
    sizes = []
    for partitions in (2, 500):
        conn.extend(x=np.zeros(partitions), partition=[f"task {n}" for n in range(partitions)])
        for _ in range(2):
            batch = conn.sample(4, partition=f"task {partitions - 1}")
        assert batch.partitions.tolist() == [f"task {partitions - 1}"] * 4
        sizes.append(conn._client.channel.area.load(messages._END))
    assert sizes[0] == sizes[1]


def test_an_unknown_view(conn):
    with pytest.raises(TypeError, match="view must be"):
        conn.sample(1, view="nstep")


def test_fields_fixed_by_another_connection_are_enforced(buf, conn):
    with buf.share().connect() as other:
        other.add(x=np.int8(1))
    for row, message in [
        ({"x": 300}, "cannot hold"),
        ({"y": 1}, "unknown field 'y'"),
        ({}, "missing field 'x'"),
    ]:
        with pytest.raises(rdb.SchemaError, match=message):
            conn.add(row)
    conn.add(x=2)
    assert conn.get([0, 1])["x"].tolist() == [1, 2]


def test_a_row_with_no_room_raises_in_its_own_add():
    with rdb.Buffer(2, partition_capacity={"demo": 2}) as buf, buf.share().connect() as conn:
        conn.extend(x=[1, 2], partition="demo")
        with pytest.raises(rdb.CapacityError, match="no room"):
            conn.add(x=3)
        assert conn.partitions == {"demo": 2}


def test_a_row_that_only_the_owner_could_refuse_is_reported_by_the_next_call():
    with rdb.Buffer(3, partition_capacity={"demo": 2}) as buf, buf.share().connect() as conn:
        conn.extend(x=[1, 2], partition="demo")
        buf.resize(2)
        conn.add(x=3)
        with pytest.raises(rdb.CapacityError, match="no room"):
            conn.flush()
        assert len(conn) == 2


def test_rows_show_up_without_a_further_call(buf, conn):
    for t in range(5):
        assert conn.add(step(t)) is None
    eventually(lambda: len(buf) == 5)


def test_streams_belong_to_their_connection(buf):
    handle = buf.share()
    with handle.connect() as one, handle.connect() as other:
        for t in range(3):
            for writer, stream, base in [(one, 0, 0), (one, "0", 10), (other, 0, 20), (buf, 0, 30)]:
                writer.add(reward=base + t, stream=stream)
                len(one)
    with handle.connect() as later:
        later.add(reward=3)
    episodes = [buf.get(episode.ids)["reward"].tolist() for episode in buf.episodes()]
    assert episodes == [[0, 1, 2], [10, 11, 12], [20, 21, 22], [30, 31, 32], [3]]


def test_the_streams_of_connections_that_have_gone_are_forgotten():
    with rdb.Buffer(8) as buf:
        for _ in range(8):
            with buf.share().connect() as conn:
                conn.extend(x=np.zeros(500), stream=np.arange(500))
            eventually(lambda: not sessions(buf))
        assert buf.stats()["streams"] < 2000


def test_a_stream_for_each_episode(buf, conn, monkeypatch):
    monkeypatch.setattr(publisher, "_MAX_LANES", 4)
    for episode in range(20):
        conn.add(x=episode, stream=episode)
        conn.extend(x=[episode, -1], stream=np.array([episode, -1]))
    conn.flush()
    episodes = sorted(buf.get(episode.ids)["x"].tolist() for episode in buf.episodes())
    assert episodes == [[-1] * 20] + [[episode] * 2 for episode in range(20)]


def test_rows_of_any_size_pass_through_a_small_ring(monkeypatch):
    monkeypatch.setattr(publisher, "_RING_BYTES", 1024)
    monkeypatch.setattr(publisher, "_LARGEST_KEPT_RING_BYTES", 1 << 16)
    rng = np.random.default_rng(0)
    rows = [rng.integers(256, size=int(2 ** rng.uniform(0, 21)), dtype=np.uint8) for _ in range(200)]
    with rdb.Buffer(None, fields={"x": rdb.Field(shape=(None,))}) as buf, buf.share().connect() as conn:
        for row in rows:
            conn.add(x=row)
        np.testing.assert_equal(conn.get(conn.ids())["x"], rows)


def test_threads_may_use_one_connection(conn):
    def work(thread):
        for t in range(200):
            conn.add(x=thread * 200 + t, stream=thread)
            if t % 20 == 0:
                conn.sample(4)

    threads = [threading.Thread(target=work, args=(thread,)) for thread in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(conn.get(conn.ids())["x"]) == list(range(800))


@pytest.mark.parametrize("how", ["checkpoint", "checkpoint_async", "save", "subset", "close"])
def test_saving_first_takes_in_what_was_published(tmp_path, how):
    with rdb.Buffer(100, tmp_path / "store") as buf, buf.share().connect() as conn:
        conn.add(x=0)
        with buf._lock:  # Keeps the background thread from doing it.
            conn.extend(x=[1, 2])
            assert len(buf) == 1
            if how in ("save", "subset"):
                buf.save(tmp_path / "copy", rows=50 if how == "subset" else None)
            else:
                getattr(buf, how)()
        buf.close(save=False)
    with rdb.open(tmp_path / ("copy" if how in ("save", "subset") else "store")) as saved:
        assert len(saved) == 3


def test_a_full_disk_keeps_rows_waiting_and_loses_none(buf, conn):
    conn.add(x=0)
    with failing(buf, OSError(errno.ENOSPC, "No space left on device")):
        conn.extend(x=[1, 2])
        with pytest.raises(OSError, match="No space") as raised:
            conn.flush()
        assert raised.value.errno == errno.ENOSPC
        assert conn.sample(2)["x"].tolist() == [0, 0]
    assert conn.get(conn.ids())["x"].tolist() == [0, 1, 2]


def test_a_connections_episodes_have_ended_when_its_close_returns(buf, monkeypatch):
    monkeypatch.setattr(Session, "finish", lambda _: None)  # The owner may notice the hang-up much later.
    with buf.share().connect() as conn:
        conn.add(obs=0, next_obs=1)
    assert [episode.ended for episode in buf.episodes()] == [True]


def test_closing_the_buffer_disconnects_and_rows_left_out_are_reported(buf):
    before = set(threading.enumerate())
    handle = buf.share()
    idle, late = handle.connect(), handle.connect()
    idle.add(x=0)
    late.add(x=1)
    with buf._lock:
        late.add(x=2)
        buf.close(save=False)
    for call in (lambda: idle.add(x=3), lambda: len(idle), idle.flush, late.close, handle.connect):
        with pytest.raises(DisconnectedError, match="has closed it"):
            call()
    idle.close()
    for call in (lambda: idle.add(x=3), lambda: late.sample(1), buf.share):
        with pytest.raises(rdb.StateError, match="is closed"):
            call()
    eventually(lambda: not set(threading.enumerate()) - before)


def test_a_read_only_buffer_can_be_shared_for_sampling(buf, tmp_path):
    buf.add(x=5)
    buf.save(tmp_path / "copy")
    with rdb.open(tmp_path / "copy", readonly=True) as saved, saved.share().connect() as conn:
        assert conn.sample(1)["x"] == 5
        with pytest.raises(rdb.StateError, match="read-only"):
            conn.add(x=1)


def test_the_handle_pickles_and_a_connection_does_not(buf, conn):
    buf.add(x=1)
    with pickle.loads(pickle.dumps(buf.share())).connect() as other:
        assert len(other) == 1
    with pytest.raises(TypeError, match="Pass the handle"):
        copy.copy(conn)


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt, rdb.StateError])
def test_a_failing_hindsight_function_changes_nothing(twins, failure):
    alone, conn = twins

    def reward(achieved, desired):
        assert len(conn) == len(alone)
        raise failure

    with pytest.raises(failure):
        conn.sample(16, view=rdb.Hindsight(reward))
    assert_same(conn.sample(16), alone.sample(16))


def test_a_call_that_was_interrupted_does_not_answer_the_next(buf, conn):
    def interrupt(*_):
        raise KeyboardInterrupt

    conn.extend(x=[4, 5])
    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with buf._lock, pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            conn.get([0])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert conn.get([1])["x"] == 5


def test_a_signal_handler_may_close_a_connection_in_mid_call(buf, conn):
    conn.extend(x=[4, 5])
    previous = signal.signal(signal.SIGUSR1, lambda *_: conn.close())
    try:
        with buf._lock, pytest.raises(rdb.StateError, match="connection is closed"):
            conn.add(x=6)
            threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            conn.get([0])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    eventually(lambda: len(buf) == 3)


@pytest.mark.timeout(60)
def test_a_signal_handler_that_writes_does_not_take_the_wake_up_of_the_call_it_interrupted(buf, conn):
    conn.add(x=0)
    held, handling = threading.Event(), threading.Event()

    def delay_the_answer(caller):
        with engine_of(buf).lock:
            held.set()
            eventually(lambda: conn._client.in_call and not conn._client.channel.has_turn)
            time.sleep(0.05)
            signal.pthread_kill(caller, signal.SIGUSR1)
            handling.wait()

    def handler(*_):
        handling.set()
        eventually(lambda: conn._client.channel.has_turn)
        time.sleep(0.05)
        conn.add(x=1)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        threading.Thread(target=delay_the_answer, args=(threading.get_ident(),)).start()
        held.wait()
        assert len(conn) == 1
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(conn) == 2


def test_updates_for_rows_sampled_before_a_rollback_are_dropped(tmp_path):
    options = {"sampler": rdb.Prioritized(), "fields": {"x": rdb.Field(mutable=True)}, "save_on_close": False}
    with rdb.Buffer(100, tmp_path, **options) as buf, buf.share().connect() as conn:
        conn.add(x=0, partition="kept")
        buf.checkpoint()
        conn.add(x=1)
        old = conn.sample(4, partition=0)
    with rdb.Buffer(100, tmp_path, **options) as buf, buf.share().connect() as conn:
        conn.add(x=2)
        assert conn.get(old.ids)["x"].tolist() == [2] * 4  # The lost row's id is another row's now.
        assert conn.update_priorities(old.ids.tolist(), 9.0) == conn.update(old.ids, x=9) == 0
        new = conn.sample(4, partition=0)
        assert conn.update_priorities(old.ids, 9.0) == 0
        assert buf.priorities(buf.ids()).tolist() == [1, 1]
        assert conn.update_priorities(new.ids, 3.0) == 4
        assert conn.update_priorities(buf.ids("kept"), 2.0) == 1
