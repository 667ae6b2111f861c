"""A mirror in place of a shared file system."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb._store.remote import urls
from tests.distributed.sharded import fake_ray
from tests.distributed.sharded.nodes import Images, Nodes, crash, files_in
from tests.distributed.sharded.support import copy_of, held, kill, steps
from tests.distributed.sharded.test_checkpoints import train
from tests.store.conftest import flaky, quick_retries, temporary  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def sharded_actors(monkeypatch):
    fake_ray.run_actors_here(monkeypatch)


@pytest.fixture
def nodes(sharded_actors, tmp_path, monkeypatch):
    return Nodes(tmp_path / "nodes", monkeypatch)


@pytest.fixture
def server(flaky):  # noqa: F811
    return flaky


@pytest.fixture
def run(sharded, nodes, server):
    """Starts or resumes the run, on fresh nodes unless it is told otherwise."""

    def start(path=None, *, mirror=server.url, shards=2, **options):
        return sharded(100, path or nodes.driver(), shards=shards, mirror=mirror, **options)

    yield start
    server.hook(None)


def refusing(where=""):
    def before(operation, path):
        if where in path:
            raise ConnectionError("no route to the server")

    return before


def advance(buf, step, **options):
    """Each shard gets one row."""
    buf.extend(steps(2 * step - 2, 2 * step), stream=[0, 1])
    return buf.checkpoint({"step": step}, **options)


def parts_in(mirror, shard=0):
    return len(list((mirror / f"shard-{shard:03d}" / "checkpoints").glob("*.json")))


def test_a_run_resumes_exactly_from_the_mirror_alone(sharded, nodes, server):
    options = {"shards": 2, "mirror": server.url + "/?token=secret-token"}
    with sharded(40, nodes.driver(), sampler=rdb.Prioritized(), seed=3, **options) as buf:
        train(buf, 0, 20)
        buf.checkpoint({"step": 20})
        copy_of(buf).wait_for_mirror()
        stats, sizes = buf.stats(), [len(data) for data in files_in(server.folder).values()]
        assert (stats["mirror_checkpoint"], stats["mirror_error"]) == (1, None)
        assert stats["mirror_uploaded_bytes"] == sum(sizes)
        expected = train(buf, 20, 30)
    assert not any(b"secret-token" in data for data in files_in(server.folder).values())
    buf = sharded(40, nodes.driver(), **options)
    assert buf.meta == {"step": 20}
    np.testing.assert_equal(train(buf, 20, 30), expected)


def test_a_kill_at_any_point_of_an_upload_leaves_one_whole_commit(run, server, tmp_path):
    with run(keep=1) as buf:
        advance(buf, 1)
        buf.wait_for_mirror()
        server.hook(images := Images(server.folder, tmp_path / "images"))
        advance(buf, 2)
    resumed = set()
    for image in images.taken:
        with run(mirror=image) as buf:
            resumed.add(step := buf.meta["step"])
            assert held(buf) == list(range(2 * step))
            advance(buf, step + 1)
        assert [parts_in(image, shard) for shard in (0, 1)] == [1, 1]
        assert not list(image.rglob("*.tmp"))
    assert resumed == {1, 2}


def test_the_mirror_keeps_what_keep_and_pins_say_and_is_a_store_itself(
    run, sharded, nodes, server, monkeypatch
):
    with run(keep=2) as buf:
        for step in range(1, 7):
            advance(buf, step, pin=step == 2)
    assert parts_in(server.folder) == 3
    with run(checkpoint=2) as buf:
        assert (held(buf), [found.number for found in buf.checkpoints]) == ([0, 1, 2, 3], [2, 5, 6])
        buf.unpin(2)
    assert parts_in(server.folder) == 2
    fake_ray.run_actors_here(monkeypatch)
    assert held(sharded(100, server.folder, shards=2)) == list(range(12))


def test_a_slow_upload_keeps_its_parts_and_then_skips_to_the_newest(run, server):
    buf, arrived, go_on = run(keep=1), threading.Event(), threading.Event()
    buf.wait_for_mirror()
    server.hook(lambda operation, path: "shard-001" in path and (arrived.set(), go_on.wait()))
    advance(buf, 1)
    arrived.wait()
    for step in (2, 3, 4):
        advance(buf, step)
    with pytest.raises(TimeoutError):
        buf.wait_for_mirror(0.01)
    published = []
    server.hook(lambda operation, path: operation == "mv" and published.append(path))
    go_on.set()
    buf.wait_for_mirror()
    commits = [Path(path).name[:9] for path in published if "commits/checkpoints/0" in path]
    assert commits == ["000000001", "000000004"]


def test_a_shard_that_moves_comes_back_from_the_mirror(run, nodes):
    buf = run()
    advance(buf, 1)
    buf.wait_for_mirror()
    buf.extend(steps(2, 4), stream=[0, 1])
    nodes.move(buf, 1)
    assert (held(buf), buf.stats()["restarts"]) == ([0, 1, 2], 1)
    advance(buf, 3)
    buf.close()
    assert held(run()) == [0, 1, 2, 4, 5]


@pytest.mark.parametrize("restarts_coordinator", [False, True])
def test_a_part_lost_with_its_node_never_counts(run, nodes, server, caplog, restarts_coordinator):
    buf = run(keep=1)
    advance(buf, 1)
    buf.wait_for_mirror()
    server.hook(refusing("shard-001"))
    for step in range(2, 8):
        advance(buf, step)
    with pytest.raises(rdb.RemoteError, match=r"shard 1 on .*shard-001: ConnectionError: no route"):
        buf.wait_for_mirror()
    first_node = nodes.of(buf)[1]
    nodes.move(buf, 1)
    if restarts_coordinator:
        kill(buf._link.address.coordinator)
    with pytest.raises(rdb.RemoteError, match=r"shard 1 on .* needs its part from the mirror.*no route"):
        len(buf)
    server.hook(None)
    assert (held(buf), buf.stats()["restarts"]) == ([0, 1, *range(2, 14, 2)], 1)
    assert "Shards [1] come back from checkpoint 1" in caplog.text
    with pytest.raises(
        rdb.CorruptionError, match=r"checkpoint 7 cannot be uploaded: shard 1 .* lost its part"
    ):
        buf.wait_for_mirror()
    assert buf.stats()["mirror_checkpoint"] <= 1

    advance(buf, 8)
    buf.wait_for_mirror()
    expected = [0, 1, *range(2, 16, 2), 15]
    nodes.move(buf, 1, first_node)  # Its folder has rows that the run has lost.
    assert held(buf) == expected
    buf.close()
    assert held(run()) == expected


def test_a_shard_comes_back_empty_only_if_nothing_was_ever_uploaded(run, nodes, server):
    buf = run()
    server.hook(refusing("shard-001"))
    buf.extend(steps(0, 2), stream=[0, 1])
    buf.checkpoint()
    nodes.move(buf, 1)
    server.hook(None)
    assert held(buf) == [0]
    buf.close()  # Its latest checkpoint has lost a part, so it writes another.
    buf = run()
    assert held(buf) == [0]
    shutil.rmtree(server.folder / "shard-000")
    nodes.move(buf, 0)
    with pytest.raises(rdb.CorruptionError, match="shard 0 lacks its part"):
        len(buf)
    crash(buf)


def test_a_shard_never_goes_back_to_rows_that_the_run_has_given_up(run, nodes, server):
    with run() as buf:
        for step in (1, 2):
            advance(buf, step)
            buf.wait_for_mirror()
    buf = run(checkpoint=1)
    server.hook(refusing("shard-001"))
    advance(buf, 5)
    nodes.move(buf, 1)
    server.hook(None)
    assert held(buf) == [0, 1, 8]
    crash(buf)


@pytest.mark.parametrize("same_nodes", [False, True])
def test_a_driver_that_died_with_the_mirror_behind(run, nodes, server, same_nodes):
    buf = run(path := nodes.driver(), keep=1)
    advance(buf, 1)
    buf.wait_for_mirror()
    server.hook(refusing())
    for step in range(2, 7):
        advance(buf, step)
    crash(buf)
    server.hook(None)
    nodes.next = nodes.of(buf)[:: 1 if same_nodes else -1]
    if same_nodes:
        buf = run(path)
    else:
        with pytest.warns(RuntimeWarning, match=r"checkpoint 6 .* lacks its part.* older checkpoint 1"):
            buf = run(path)
    step = buf.meta["step"]
    assert (step, held(buf)) == (6 if same_nodes else 1, list(range(2 * step)))
    advance(buf, step + 1)
    buf.close()
    assert held(run()) == list(range(2 * step + 2))


def test_a_part_with_the_same_number_on_an_old_node_is_not_mistaken(run, nodes, server):
    first = run(path := nodes.driver())
    advance(first, 1)
    first.wait_for_mirror()
    server.hook(refusing())
    advance(first, 7)
    crash(first)
    server.hook(None)
    with run() as second:
        advance(second, 2)
    nodes.next = nodes.of(first)
    with run(nodes.of(second)[0]) as third:  # The driver is where a shard was.
        assert held(third) == [0, 1, 2, 3]
    with pytest.raises(rdb.StoreError, match="from another writer"):
        run(path)


def test_a_mirror_that_is_down(run, nodes, server):
    buf = run(path := nodes.driver())
    advance(buf, 1)
    buf.wait_for_mirror()
    server.hook(refusing())
    advance(buf, 2)
    with pytest.warns(RuntimeWarning, match="not up to date.*no route"):
        buf.close()
    with pytest.raises(rdb.RemoteError, match="starting empty could set aside a run"):
        run()
    nodes.next = nodes.of(buf)
    with pytest.warns(RuntimeWarning, match="Going on from"):
        buf = run(path)
    with pytest.raises(rdb.RemoteError, match="no route"):
        buf.wait_for_mirror()
    assert "no route" in buf.stats()["mirror_error"]
    server.hook(None)
    buf.close()
    assert held(run()) == [0, 1, 2, 3]


def test_damage_is_mended_from_the_mirror_and_damage_there_is_passed_over(run, nodes, server):
    with run(path := nodes.driver()) as buf:
        advance(buf, 1)
        buf.wait_for_mirror()
        older = set((server.folder / "shard-001" / "segments").iterdir())
        advance(buf, 2)
    nodes.next = nodes.of(buf)
    for segment in [*nodes.next[1].rglob("*.seg"), *path.rglob("*.seg")]:
        segment.write_bytes(bytes(segment.stat().st_size))
    with run(path) as buf:
        assert (held(buf), buf.meta) == ([0, 1, 2, 3], {"step": 2})
    for segment in set((server.folder / "shard-001" / "segments").iterdir()) - older:
        segment.unlink()
    with pytest.warns(RuntimeWarning, match="older checkpoint 1"):
        buf = run()
    assert (held(buf), buf.meta) == ([0, 1], {"step": 1})
    crash(buf)


def test_a_store_of_the_first_release_takes_a_mirror(sharded, run, server, tmp_path, monkeypatch):
    golden = shutil.copytree(Path(__file__).with_name("golden-1.0.0"), tmp_path / "golden")
    shards = len(list(golden.glob("shard-*")))
    with monkeypatch.context() as shared_disk:
        fake_ray.run_actors_here(shared_disk)
        with sharded(None, golden, shards=shards, mirror=server.url, save_on_close=False) as buf:
            expected = buf.ids(), dict(buf.get(buf.ids())), buf.meta
    buf = sharded(None, tmp_path / "fresh", shards=shards, mirror=server.url)
    assert len(buf)
    np.testing.assert_equal((buf.ids(), dict(buf.get(buf.ids())), buf.meta), expected)


def test_a_mirror_or_a_node_that_holds_something_else_is_refused_and_left_alone(run, nodes, server, tmp_path):
    with run(path := nodes.driver()) as buf:
        advance(buf, 1)
    with run(mirror=tmp_path / "other") as other:
        advance(other, 1)
    rdb.Buffer(10, tmp_path / "plain").close()
    kept = [server.folder, tmp_path / "other", tmp_path / "plain", *nodes.of(other)]
    before = list(map(files_in, kept))
    for message, options in {
        "made with shards=2": {"shards": 3},
        "another buffer's store": {"path": path, "mirror": tmp_path / "other"},
        "plain Buffer": {"mirror": tmp_path / "plain"},
        "not empty": {"mirror": nodes.of(other)[0].parent},
        "overlap": {"path": path, "mirror": path / "mirror"},
        "knows no protocol": {"mirror": "nowhere://run"},
    }.items():
        with pytest.raises(ValueError, match=message):
            run(**options)
    with pytest.raises(rdb.CorruptionError, match="commits is missing"):
        run(nodes.of(other)[0], mirror=tmp_path / "new")
    nodes.next = nodes.of(other)
    with pytest.raises(rdb.StoreError, match=r"shard 0 on .* finds another buffer's store"):
        run()
    assert list(map(files_in, kept)) == before


def test_a_mirror_that_a_shard_cannot_see_is_reported(run, tmp_path):
    buf = run(mirror=tmp_path / "mount", shards=1)
    shard = buf._link.address.shards[0].instance
    upload, unmounted = shard.has_uploaded, tmp_path / "unmounted"
    shard.has_uploaded = lambda ticket, mirror, part: upload(
        ticket, mirror._replace(location=unmounted), part
    )
    advance(buf, 1)
    with pytest.raises(rdb.StoreError, match=r"shard 0 on .* cannot see .*unmounted"):
        buf.wait_for_mirror()
    assert not unmounted.exists()
    crash(buf)


def test_waiting_needs_a_mirror(sharded):
    with pytest.raises(rdb.StateError, match="no mirror"):
        sharded(10, shards=1).wait_for_mirror()


def test_a_query_stays_at_the_end_of_a_url():
    assert urls.below("az://box/run/?sig=a/b", "commits") == "az://box/run/commits?sig=a/b"
