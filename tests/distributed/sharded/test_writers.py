"""`ShardedBuffer.writer`: what arrives is what one buffer would hold, whatever goes wrong on the way."""

import errno
import itertools
import pickle
import threading
import time
from functools import partial

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed import ShardedBuffer
from replaydb.distributed._ray import actors as _ray
from replaydb.distributed._ray import coordinator, parcels, staging
from tests.distributed.sharded.fake_ray import run_actors_here
from tests.distributed.sharded.support import copy_of, held, inside, kill, rounds_of, steps
from tests.interrupting import interrupted


@pytest.fixture
def small_parcels(monkeypatch):
    monkeypatch.setattr(staging, "_PARCEL_ROWS", 4)


@pytest.fixture
def no_timer(monkeypatch):
    monkeypatch.setattr("replaydb.distributed.ShardedWriter._start_timer", lambda self: None)


def plain(value):
    if isinstance(value, dict | rdb.Batch):
        return {key: plain(value[key]) for key in value}
    return [plain(item) for item in value] if isinstance(value, list) else np.asarray(value).tolist()


def by_episode(buf):
    """Each episode's rows and attrs, in an order that does not depend on ids or streams' names."""
    each = [(e.partition, plain(buf.get(e.ids)), dict(e.attrs)) for e in buf.episodes()]
    return sorted(each, key=lambda episode: episode[1]["n"][0])


@pytest.mark.parametrize("seed", range(3))
def test_a_writers_calls_give_what_a_buffers_do(sharded, small_parcels, seed):
    rng, n = np.random.default_rng(seed), 0
    fields = {
        "ragged": rdb.Field(shape=(None,)),
        "note": rdb.Field(dtype=object),
        "bonus": rdb.Field(default=0.5),
        "seen/7": rdb.Field(stack_axis=-1, compress=True),
    }
    buf, twin = (
        make(None, fields=fields, sampler=rdb.Prioritized(), **more)
        for make, more in ((sharded, {"shards": 3}), (rdb.Buffer, {}))
    )

    def rows(count):
        return {
            "n": np.arange(n, n + count),
            "ragged": [rng.random(rng.integers(3)) for _ in range(count)],
            "note": [f"row {n + k}" for k in range(count)],
            "seen": {
                7: rng.integers(2, size=(count, 1, 1, 3), dtype=np.int16) * np.ones((8, 8, 1), np.int16)
            },
            "terminated": rng.random(count) < 0.1,
        } | ({"bonus": rng.random(count)} if rng.random() < 0.5 or not n else {})

    with buf.writer() as writer:
        for _ in range(60):
            count, kind = int(rng.integers(1, 6)), rng.integers(4)
            where = {"stream": [0, 1, "s"][rng.integers(3)], "partition": ["a", 2][rng.integers(2)]}
            given, priorities = rows(count), rng.random(count)
            for target in (writer, twin):
                if kind == 0:
                    row = {
                        key: {7: value[7][0]} if key == "seen" else value[0] for key, value in given.items()
                    }
                    target.add(row, priority=float(priorities[0]), **where)
                elif kind == 1:
                    target.extend(given, priority=priorities, stream=np.arange(count) % 2, partition="a")
                else:
                    target.extend(**given, priority=2, **where)
                if kind == 3:
                    target.end_episode(**where, attrs={"at": n})
            n += count
    assert by_episode(buf) == by_episode(twin)
    assert buf.get(buf.ids("a"))["n"].size == twin.partitions["a"]
    ours, theirs = (dict(zip(b.get(b.ids())["n"], b.priorities(b.ids()), strict=True)) for b in (buf, twin))
    assert ours == theirs


def test_rows_are_copied_and_batched_into_one_call_for_each_shard(sharded, no_timer):
    buf, obs = sharded(None, shards=2), np.zeros(3)
    writer = buf.writer()
    writer.extend(obs=np.full((2, 3), -1.0), stream=[0, 1])

    def write():
        for step in range(500):
            obs[:] = step
            writer.add(obs=obs, stream=step % 2)

    assert rounds_of(write) == []
    writer.flush()
    assert buf.get(buf.ids())["obs"][:, 0].tolist() == [-1, -1, *range(500)]
    assert buf.stats()["shards"] == [251, 251]


def test_rows_arrive_without_a_flush_even_if_the_writer_is_dropped(sharded):
    buf = sharded(None, shards=1)
    buf.writer().add(x=1)
    deadline = time.monotonic() + 10
    while not len(buf):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_writers_have_their_own_streams_which_end_when_they_close(sharded):
    buf = sharded(None, shards=1)
    with buf.writer() as one, buf.writer() as other:
        one.extend(steps(0, 2))
        other.extend(steps(2, 4))
    assert [len(episode.ids) for episode in buf.episodes()] == [2, 2]
    assert buf.count(view=rdb.Episodes()) == 2
    with pytest.raises(rdb.StateError, match="the writer is closed"):
        one.add(x=1)
    with pytest.raises(TypeError, match="call writer"):
        pickle.dumps(one)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "bad",
    [
        {"obs": ["a", "b"]},
        {"obs": np.zeros(3)},
        {"stream": [0, 1, 2]},
        {"stream": 1.5},
        {"partition": [0, 1, 2]},
        {"stream": [0, 1], "partition": [0]},
        {"priority": -1.0},
        {"priority": [1, np.nan]},
        {"priority": [1, 2, 3]},
        {"priority": [[1, 2]]},
        {"priority": "high"},
    ],
)
def test_a_bad_call_raises_what_the_buffers_does_and_adds_nothing(sharded, bad, is_first):
    buf = sharded(None, shards=2, sampler=rdb.Prioritized())
    with buf.writer() as writer:
        if not is_first:
            writer.extend(steps(0, 2))
        with pytest.raises((TypeError, ValueError)) as expected:
            buf.extend(**steps(8, 10) | bad)
        with pytest.raises(expected.type) as raised:
            writer.extend(**steps(8, 10) | bad)
        assert str(raised.value) == str(expected.value)
        writer.extend(steps(2, 4))
    assert held(buf) == [0, 1, 2, 3][2 * is_first :]


def test_what_only_a_shard_can_refuse_is_raised_by_flush_once(sharded):
    buf = sharded(None, shards=2)
    with buf.writer() as writer:
        writer.extend(steps(0, 2))
        writer.end_episode("idle", attrs={"success": True})
        writer.extend(steps(2, 4))
        with pytest.raises(ValueError, match="'idle'"):
            writer.flush()
    assert held(buf) == [0, 1, 2, 3]


def test_a_partition_without_room_is_refused(sharded):
    buf = sharded(2, shards=2, partition_capacity={"demo": 2})
    with buf.writer() as writer:
        writer.extend(steps(0, 2), partition="demo")
        writer.flush()
        with pytest.raises(rdb.CapacityError, match="no room"):
            writer.extend(steps(2, 3))
    assert held(buf) == [0, 1]


def test_a_row_without_a_priority_gets_the_highest(sharded):
    buf = sharded(None, shards=2, sampler=rdb.Prioritized())
    with buf.writer() as writer:
        for priorities in (None, [7.0, 3.0], None):
            writer.extend(x=[0, 0], stream=[0, 1], priority=priorities)
            writer.flush()
    assert buf.priorities(buf.ids()).tolist() == [1, 1, 7, 3, 7, 7]


def test_added_fields_and_late_agents(sharded):
    def row(n, agents):
        return {"n": n} | {name: dict.fromkeys(agents, n * 1.0) for name in ("obs", "action", "reward")}

    options = {"fields": {"n": rdb.Field(shared=True)}}
    buf, twin = sharded(None, shards=2, **options), rdb.Buffer(None, **options)
    with buf.writer() as writer:
        for target, other in ((writer, copy_of(buf)), (twin, twin)):
            target.add(row(0, [0, 1]))
            other.add_field("score", -1.0)
            target.add(row(1, [0, 1]))
            target.add(row(2, [0, 1]), score=5.0)
            target.add(row(3, [0]))
            target.add(row(4, [0, 2]))
            target.add(row(5, [0, 1, 2]))
    assert by_episode(buf) == by_episode(twin)
    assert [buf.count(agent=k) for k in range(3)] == [twin.count(agent=k) for k in range(3)] == [6, 4, 2]


def moving_square(count):
    frames = np.full((count, 84, 84), 87, np.uint8)
    for step, frame in enumerate(frames):
        frame[step % 80 :][:4, step // 80 * 4 :][:, :4] = 236
    return frames


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(("kind", "most"), [("game", 2000), ("noise", 7500)])
def test_a_frame_goes_on_the_wire_once(sharded, no_timer, axis, kind, most):
    noise = np.random.default_rng(0).integers(256, size=(204, 84, 84), dtype=np.uint8)
    frames = moving_square(204) if kind == "game" else noise
    stacks = np.moveaxis(frames[np.arange(201)[:, None] + np.arange(4)], 1, axis % 3 + 1)
    stacked = rdb.Field(stack_axis=axis)
    buf = sharded(None, shards=2, fields={"obs": stacked, "next_obs": stacked})
    writer, sent, submit = buf.writer(), [], _ray.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ray, "submit", lambda *call: sent.append(len(pickle.dumps(call[1:]))) or submit(*call))
        for step in range(200):
            writer.add(obs=stacks[step], next_obs=stacks[step + 1], reward=1.0)
        writer.flush()
    assert 0 < sum(sent) / 200 < most
    stored = buf.get(buf.ids())
    assert (stored["obs"] == stacks[:-1]).all() and (stored["next_obs"] == stacks[1:]).all()
    assert buf.stats()["cuts"] == 0


@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_cameras_are_encoded_by_the_writer(sharded, small_parcels, codec):
    pytest.importorskip("av" if codec == "video" else "simplejpeg")
    frames, camera = moving_square(41)[..., None].repeat(3, -1), rdb.Field(compress=codec)
    options = {"fields": {"obs": camera, "next_obs": camera}}
    buf, twin = sharded(None, shards=2, **options), rdb.Buffer(None, **options)
    with buf.writer() as writer:
        for target in (writer, twin):
            for step in range(40):
                target.add(obs=frames[step], next_obs=frames[step + 1], stream=step // 20)
    ours, theirs = buf.get(buf.ids()), twin.get(twin.ids())
    for name, given in (("obs", frames[:-1]), ("next_obs", frames[1:])):
        errors = [np.abs(batch[name].astype(int) - given).max(axis=(1, 2, 3)) for batch in (ours, theirs)]
        assert errors[0].max() <= errors[1].max() + 10 < 100
    assert (buf.stats()["cuts"], len(buf.episodes())) == (0, 2)


def test_a_slow_writer_with_a_stream_for_each_episode_forgets_old_ones(sharded, monkeypatch):
    monkeypatch.setattr("replaydb.distributed._ray.writer._MOST_LANES", 4)
    buf = sharded(None, shards=2)
    with buf.writer() as writer:
        for step in range(12):
            writer.extend(obs=[step, -1], terminated=[True, False], stream=[step, "lasting"])
            writer.flush()
        assert len(writer._lanes.placed) <= 5
    episodes = sorted(buf.get(episode.ids)["obs"].tolist() for episode in buf.episodes())
    assert episodes == [[-1] * 12, *([step] for step in range(12))]


def test_the_capacity_holds_after_a_flush(sharded, small_parcels):
    buf = sharded(10, shards=3)
    with buf.writer() as writer:
        for step in range(50):
            writer.add(obs=step, stream=step % 3)
        writer.flush()
        assert set(buf.sample(500)["obs"]) == set(range(40, 50))


def test_flushed_rows_are_in_the_next_checkpoint_while_others_write(sharded, small_parcels, tmp_path):
    buf, stop = sharded(None, tmp_path, shards=2), threading.Event()

    def write():
        with copy_of(buf).writer() as other:
            while not stop.wait(0.001):
                other.add(obs=-1)

    thread, writer = threading.Thread(target=write), copy_of(buf).writer()
    thread.start()
    try:
        for step in range(30):
            writer.add(obs=step, stream=step % 2)
        writer.flush()
        buf.checkpoint()
    finally:
        stop.set()
        thread.join()
    buf.close(save=False)
    assert sorted(step for step in held(sharded(None, tmp_path, shards=2)) if step >= 0) == list(range(30))


def test_closing_the_buffer_saves_its_writers_rows(sharded, tmp_path):
    buf = sharded(None, tmp_path, shards=2)
    writer = buf.writer()
    writer.extend(steps(0, 3))
    buf.close()
    assert writer.closed and held(sharded(None, tmp_path, shards=2)) == [0, 1, 2]


@pytest.mark.parametrize("is_saved", [False, True])
def test_flush_tells_if_a_dead_shard_lost_rows(sharded, tmp_path, is_saved):
    buf = sharded(None, tmp_path, shards=1)
    writer = buf.writer()
    writer.extend(steps(0, 2))
    writer.flush()
    buf.checkpoint()
    writer.extend(steps(2, 4))
    while len(buf) < 4:
        time.sleep(0.01)
    if is_saved:
        buf.checkpoint()
    kill(buf._link.address.shards[0])
    if not is_saved:
        with pytest.raises(rdb.ReplayError, match="shard 0 died, and came back without the rows"):
            writer.flush()
    writer.extend(steps(4, 6))
    writer.flush()
    assert held(buf) == ([0, 1, 2, 3, 4, 5] if is_saved else [0, 1, 4, 5])
    assert buf.count(view=rdb.Window(5 if is_saved else 3)) == 0


def test_flush_does_not_blame_deaths_that_lost_nothing(sharded, tmp_path):
    buf = sharded(None, tmp_path, shards=1)
    writer = buf.writer()
    writer.extend(steps(0, 2))
    writer.flush()
    for _ in range(2):
        buf.checkpoint()
        kill(buf._link.address.shards[0])
    writer.extend(steps(2, 4))
    writer.flush()
    assert held(buf) == [0, 1, 2, 3]


@pytest.mark.parametrize("shards", [1, 2])
def test_flush_tells_of_rows_lost_together_with_the_coordinator(sharded, shards):
    buf = sharded(None, shards=shards)
    writer, address = buf.writer(), buf._link.address
    kill(address.shards[-1])
    writer.extend(steps(0, 3))
    writer.flush()
    kill(address.shards[-1])
    kill(address.coordinator)
    assert held(buf) == []
    writer.extend(steps(3, 6))
    with pytest.raises(rdb.ReplayError, match=f"shard {shards - 1} died, and came back without the rows"):
        writer.flush()
    assert held(buf) == [3, 4, 5]


def write_until_refused(writer, error, match):
    """Returns how many rows were accepted."""
    accepted = 0
    with pytest.raises(error, match=match):
        while accepted < 100:
            writer.add(obs=accepted)
            accepted += 1
            if accepted % 3 == 1:
                writer.end_episode()
    with pytest.raises(error, match=match):
        writer.add(obs=-1)
    with pytest.raises(error, match=match):
        writer.flush()
    return accepted


def test_a_full_disk_holds_a_writer_back_and_loses_nothing(sharded, small_parcels, no_timer):
    def fill_disk(shard):
        extend, calls = shard.extend, iter(range(1000))

        def extend_unless_full(*args):
            if next(calls) >= 1:  # Within the first parcel.
                raise OSError(errno.ENOSPC, "No space left on device")
            return extend(*args)

        shard.extend = extend_unless_full

    buf = sharded(None, shards=1)
    writer, shard = buf.writer(), buf._link.address.shards[0]
    inside(shard, fill_disk)
    accepted = write_until_refused(writer, OSError, "No space")
    inside(shard, lambda shard: delattr(shard, "extend"))
    writer.flush()
    assert accepted <= 12 and held(buf) == list(range(accepted))


def test_a_shard_that_does_not_answer_holds_a_writer_back(sharded, small_parcels, no_timer, monkeypatch):
    buf = sharded(None, shards=1)
    writer = buf.writer(timeout=0.02)
    with monkeypatch.context() as patch:
        patch.setattr(_ray, "outcome", lambda pending, seconds: _ray.NOT_YET)
        accepted = write_until_refused(writer, TimeoutError, "shard 0 took no rows for 0.02 s: it is dead")
    writer._timeout = None
    writer.flush()
    assert accepted <= 12 and held(buf) == list(range(accepted))


def test_a_shard_that_is_not_trimmed_holds_a_writer_back(monkeypatch, small_parcels):
    monkeypatch.setattr(parcels, "_MOST_UNTRIMMED_BYTES", -1)
    monkeypatch.setattr(coordinator, "_TRIM_SECONDS", 60)
    run_actors_here(monkeypatch)  # Real ones would not see those settings.
    with ShardedBuffer(32, shards=1) as buf:
        assert write_until_refused(buf.writer(timeout=0.05), TimeoutError, "over its capacity") <= 16
        assert len(buf) <= 4
        buf.close(save=False)


def test_a_parcel_that_comes_twice_is_stored_once(sharded, small_parcels, monkeypatch):
    buf, submit = sharded(None, shards=2), _ray.submit
    monkeypatch.setattr(_ray, "submit", lambda *call: [submit(*call), submit(*call)][1])
    with buf.writer() as writer:
        for step in range(20):
            writer.add(obs=step, stream=step % 2)
            if step % 5 == 0:
                writer.end_episode(step % 2)
    assert held(buf) == list(range(20))
    assert len(buf.episodes()) == 6


def test_a_parcel_in_a_checkpoint_is_stored_once_if_its_receipt_is_lost(sharded, no_timer, tmp_path):
    buf, submit = sharded(None, tmp_path, shards=1), _ray.submit
    writer = buf.writer()
    writer.extend(steps(0, 2))

    def die_before_the_receipt(*call):
        patch.undo()
        _ray.outcome(submit(*call), None)
        buf.checkpoint()
        kill(buf._link.address.shards[0])
        return submit(*call)  # As Ray does.

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ray, "submit", die_before_the_receipt)
        writer.flush()
    assert held(buf) == [0, 1]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["add", "flush"])
def test_ctrl_c_loses_and_doubles_no_row(monkeypatch, no_timer, call):
    run_actors_here(monkeypatch)
    with ShardedBuffer(None, shards=2) as buf:
        for at in itertools.count():
            buf.clear()
            writer = buf.writer()
            writer.extend(n=[0, 1], stream=[0, 1])
            was_stopped = interrupted(
                partial(writer.add, n=2, stream=2) if call == "add" else writer.flush, at
            )
            writer.extend(n=[3, 4], stream=[0, 2])
            writer.end_episode(2)
            writer.add(n=5, stream=2)
            writer.close()
            episodes = sorted(buf.get(episode.ids)["n"].tolist() for episode in buf.episodes())
            assert episodes in ([[0, 3], [1], [4], [5]], [[0, 3], [1], [2, 4], [5]])
            if not was_stopped:
                break
    assert at > 20


def test_declared_roles_and_eviction_by_episode(sharded, small_parcels):
    roles = {"next": {"state": "then"}, "terminated": "over"}
    buf = sharded(12, shards=2, roles=roles, evict_by="episode", seed=0)
    with buf.writer() as writer:
        for step in range(40):
            writer.add(state=step, then=step + 1, reward=1.0, over=step % 5 == 4, stream=step // 5 % 2)
    assert [buf.get(episode.ids)["state"][0] for episode in buf.episodes()] == [30, 35]
    batch = next(buf.loader(32, view=rdb.NStep(3, 1.0), fanout=2))
    assert (batch["then"] == np.minimum(batch["state"] + 3, batch["state"] // 5 * 5 + 5)).all()
