"""`checkpoint_async` and `save`."""

import threading

import numpy as np
import pytest

import replaydb as rdb
from replaydb._store.local.catalog import Catalog
from replaydb.distributed._ray import parts
from tests.distributed.sharded import fake_ray
from tests.distributed.sharded.nodes import Nodes, files_in
from tests.distributed.sharded.support import assert_drawn_with, copy_of, held, inside, kill, steps
from tests.distributed.sharded.test_checkpoints import train
from tests.store.conftest import flaky, quick_retries, temporary  # noqa: F401


@pytest.fixture
def sharded_actors(monkeypatch):
    fake_ray.run_actors_here(monkeypatch)


@pytest.fixture
def server(flaky):  # noqa: F811
    return flaky


@pytest.fixture
def disk(monkeypatch):
    """Calls `disk.before()` whenever the second shard is about to write a checkpoint or a copy."""
    commit = Catalog.commit

    def hooked(catalog, *args):
        if catalog.directory.path.name == "shard-001":
            hooked.before()
        return commit(catalog, *args)

    hooked.before = lambda: None
    monkeypatch.setattr(Catalog, "commit", hooked)
    return hooked


def no_space():
    raise OSError("no space left")


def test_an_asynchronous_checkpoint_holds_the_state_as_of_the_call(sharded, tmp_path, disk):
    buf, go_on, agent = (
        sharded(40, tmp_path, shards=2, sampler=rdb.Prioritized()),
        threading.Event(),
        {"w": 1},
    )
    buf.track(agent=agent)
    train(buf, 0, 20)
    disk.before = go_on.wait
    future = buf.checkpoint_async({"step": 20}, pin=True)
    agent["w"] = 2
    expected = train(buf, 20, 25)
    assert not future.done()
    threading.Timer(0.05, go_on.set).start()
    buf.close(save=False)
    written = future.result(0)
    assert (written.number, written.rows, written.pinned, written.meta) == (1, 40, True, {"step": 20})
    buf = sharded(40, tmp_path, shards=2)
    assert buf.track(agent=agent) and agent == {"w": 1}
    np.testing.assert_equal(train(buf, 20, 25), expected)


def test_asynchronous_checkpoints_keep_their_order(sharded, tmp_path):
    buf, futures = sharded(100, tmp_path, shards=2), []
    for step, handle in enumerate([buf, buf, copy_of(buf), buf]):
        handle.extend(steps(step, step + 1))
        futures.append(handle.checkpoint_async({"step": step}))
    assert buf.meta == {"step": 3}
    assert [(future.result().number, future.result().rows) for future in futures] == [
        (n, n) for n in (1, 2, 3, 4)
    ]
    with pytest.raises(rdb.StateError, match="without a path"):
        sharded(10, shards=1).checkpoint_async()


@pytest.mark.parametrize("then", ["result", "checkpoint", "checkpoint_async", "close"])
def test_a_failure_is_raised_once(sharded, tmp_path, disk, then):
    buf = sharded(100, tmp_path, shards=2, save_on_close=False)
    buf.extend(steps(0, 2), stream=[0, 1])
    disk.before = no_space
    future = buf.checkpoint_async()
    with pytest.raises(OSError, match="no space"):
        getattr(future if then == "result" else buf, then)()
    disk.before = lambda: None
    assert buf.closed if then == "close" else buf.checkpoint().number == 1


def test_a_coordinator_that_dies_does_not_write_a_later_state(sharded, tmp_path):
    buf, go_on = sharded(100, tmp_path, shards=1), threading.Event()
    submit = buf._in_flight.submit
    buf._in_flight.submit = lambda finish: submit(lambda: go_on.wait() and finish())
    future = buf.checkpoint_async()
    assert len(buf.checkpoints) == 1
    kill(buf._link.address.coordinator)
    go_on.set()
    with pytest.raises(rdb.ReplayError, match="died during the checkpoint, which may not have been made"):
        future.result()
    assert len(buf.checkpoints) == 1


@pytest.mark.parametrize("source", ["memory", "store"])
@pytest.mark.parametrize("target", ["directory", "url"])
def test_a_copy_resumes_exactly_and_the_next_sends_what_is_new(sharded, tmp_path, server, source, target):
    path = tmp_path / "run" if source == "store" else None
    buf = sharded(40, path, shards=2, sampler=rdb.Prioritized(), keep=2)
    where = server.url if target == "url" else server.folder
    for step in (5, 10, 15, 20):
        train(buf, step - 5, step)
        written = buf.save(where, meta={"step": step}, pin=step == 5)
    assert (written.number, written.rows, written.meta) == (4, 40, {"step": 20})
    assert len(list(server.folder.glob("shard-001/checkpoints/*.json"))) == 3
    expected = train(buf, 20, 25)
    place = {"path": tmp_path / "fresh", "mirror": where} if target == "url" else {"path": where}
    with sharded(40, shards=2, **place) as copy:
        assert [(found.number, found.meta["step"]) for found in copy.checkpoints] == [
            (1, 5),
            (3, 15),
            (4, 20),
        ]
        np.testing.assert_equal(train(copy, 20, 25), expected)
        copy.checkpoint()

    big = sharded(None, path and tmp_path / "big", shards=2)
    big.extend(x=np.arange(100_000), stream=np.arange(100_000) % 2)
    big.save(f"{where}-big")
    before = files_in(folder := server.folder.with_name("remote-big"))
    big.extend(x=[1, 2], stream=[0, 1])
    big.save(f"{where}-big")
    assert sum(len(data) for name, data in files_in(folder).items() if name not in before) < 50_000


def test_shards_with_disks_of_their_own_save_to_a_url(sharded, tmp_path, server, monkeypatch):
    nodes = Nodes(tmp_path / "nodes", monkeypatch)
    buf = sharded(100, nodes.driver(), shards=2, mirror=tmp_path / "mirror")
    buf.extend(steps(0, 4), stream=[0, 0, 1, 1])
    buf.checkpoint({"step": 4})
    assert buf.save(server.url).meta == {"step": 4}
    buf.extend(steps(4, 5))
    assert buf.save(server.url).meta == {}
    assert buf.save(tmp_path / "mirror").number == buf.stats()["mirror_checkpoint"] == 2
    assert buf.save(buf.path).number == 3
    with pytest.raises(ValueError, match="own path or mirror"):
        buf.save(tmp_path / "mirror", rows=2)
    assert held(sharded(100, nodes.driver(), shards=2, mirror=server.url)) == [0, 1, 2, 3, 4]


def test_a_subset_is_even_over_unequal_shards_and_goes_on_as_a_buffer(sharded, tmp_path):
    buf, agent = sharded(1000, tmp_path / "run", shards=3, sampler=rdb.Prioritized(), seed=0), {"w": 1}
    buf.track(agent=agent)
    buf.extend(steps(0, 600), stream=np.repeat([0, 1], [500, 100]), priority=np.arange(600) + 1.0)
    buf.add_field("score", 7.0)
    buf.checkpoint()
    kill(buf._link.address.shards[1])
    written = buf.save(tmp_path / "some", rows=300, meta={"of": 600})
    assert (written.rows, written.meta, written.tracked) == (300, {"of": 600}, [])
    assert buf.save(tmp_path / "all", rows=10**6).rows == 600
    with sharded(1000, tmp_path / "some", shards=3) as some:
        rows = np.array(held(some))
        assert len(set(rows)) == 300 and some.fields == buf.fields
        assert_drawn_with(rows // 100, np.full(6, 1 / 6))
        assert (some.priorities(some.ids()) == rows + 1).all()
        assert (np.diff(some.sample(100, view=rdb.Window(2))["obs"]) == 1).all()
        some.extend(steps(600, 603), stream=[0, 1, 2])
        assert some.update(some.ids(), score=1.0) == 303
        some.checkpoint()
    assert held(sharded(1000, tmp_path / "some", shards=3)) == [*rows, 600, 601, 602]


@pytest.mark.parametrize("target", ["directory", "url"])
def test_another_buffers_store_needs_overwrite(sharded, tmp_path, server, target):
    where = server.url if target == "url" else server.folder
    one, other, wider = (sharded(100, shards=shards, seed=0) for shards in (2, 2, 3))
    one.extend(steps(0, 2), stream=[0, 1])
    other.extend(x=[5, 6, 7])
    one.save(where)
    before = files_in(server.folder)
    with pytest.raises(rdb.StoreError, match="overwrite=True"):
        other.save(where)
    with pytest.raises(rdb.StoreError, match="made with shards=2"):
        wider.save(where, overwrite=True)
    assert files_in(server.folder) == before
    assert other.save(where, overwrite=True).number == 2
    copy = sharded(100, server.folder, shards=2)
    assert copy.get(copy.ids())["x"].tolist() == [5, 6, 7]


def test_a_save_can_be_repeated_after_a_shard_has_died_in_it(sharded, tmp_path, monkeypatch):
    buf, target, write = sharded(100, shards=2), tmp_path / "copy", parts.write_first_part
    buf.extend(steps(0, 2), stream=[0, 1])
    may_write = threading.Event()

    def slowly(path):
        if path.name == "shard-001":
            may_write.wait(0.3)
        write(path)

    def die(shard):
        shard.finished_copy = lambda ticket: shard.close() or shard._check_open()

    monkeypatch.setattr(parts, "write_first_part", slowly)
    inside(buf._link.address.shards[0], die)
    with pytest.raises(rdb.ReplayError, match="shard 0 died during the save"):
        buf.save(target)
    may_write.set()
    kill(buf._link.address.shards[0])
    inside(buf._link.address.shards[1], lambda shard: shard._copies._end_latest())
    assert not target.exists()
    assert buf.save(target).rows == 1


def test_a_save_that_fails_leaves_the_target_as_it_was(sharded, tmp_path, disk, server):
    buf = sharded(100, shards=2)
    buf.extend(steps(0, 2), stream=[0, 1])
    buf.save(tmp_path / "old")
    buf.extend(steps(2, 4), stream=[0, 1])
    disk.before = no_space
    for name in ("old", "new"):
        with pytest.raises(OSError, match="no space"):
            buf.save(tmp_path / name)
    disk.before = lambda: None
    assert not (tmp_path / "new").exists()
    with sharded(100, tmp_path / "old", shards=2) as copy:
        assert held(copy) == [0, 1]
        with pytest.raises(rdb.LockedError):
            buf.save(tmp_path / "old")

    for where in ("shard-001", "commits/segments"):
        server.hook(lambda operation, path, where=where: operation == "put" and where in path and no_space())
        with pytest.raises(rdb.RemoteError, match=f"{where}.*no space"):
            buf.save(server.url)
    server.hook(None)
    assert buf.save(server.url).number == 1
    assert held(sharded(100, server.folder, shards=2)) == [0, 1, 2, 3]


@pytest.mark.parametrize("rows", [None, 0, 100])
def test_a_copy_has_late_agents_frames_attrs_and_removals(sharded, tmp_path, rows):
    def extend(n, agents):
        frames = np.stack([np.full((len(n), 8, 8), 1, np.uint8) * (n + k)[:, None, None] for k in (0, 1)], 1)
        of_agents = {name: dict.fromkeys(agents, n * 1.0) for name in ("obs", "action", "reward")}
        buf.extend(n=n, pixels=frames.astype(np.uint8), **of_agents, stream=n % 2, partition=["a"] * len(n))

    def contents(buf):
        batch = buf.get(buf.ids())
        return dict(batch), batch.alive, [(len(each), each.attrs) for each in buf.episodes()], buf.fields

    buf = sharded(100, shards=2, fields={"pixels": rdb.Field(stack_axis=0, compress=True)})
    assert buf.save(tmp_path).rows == 0
    extend(np.arange(8), [0, 1])
    buf.end_episode(0, "a", attrs={"goal": 3})
    extend(np.arange(8, 12), [0, 2])
    buf.remove(buf.ids()[-1:])
    assert buf.save(tmp_path, rows=rows).rows == (0 if rows == 0 else 11)
    copy = sharded(100, tmp_path, shards=2)
    if rows == 0:
        assert len(copy) == 0
    else:
        np.testing.assert_equal(contents(copy), contents(buf))
