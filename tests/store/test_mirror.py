"""`Buffer(..., mirror=url)`."""

import shutil
import threading
import time

import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.remote import location, mirror
from tests.buffer.support import assert_same, contents, files
from tests.store.support import (
    SCALE,
    assert_tidy,
    assert_whole,
    finish,
    grow,
    kept,
    refuse,
    remote_files,
    start_python,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def run(path, url, checkpoints, **options):
    with rdb.Buffer(100, path, mirror=url, **options) as buf:
        for _ in range(checkpoints):
            grow(buf, 40)


def test_a_new_machine_resumes_exactly(url, tmp_path):
    with rdb.Buffer(100, tmp_path / "a", mirror=url, sampler=rdb.Prioritized(), seed=1) as buf:
        grow(buf, 70, pin=True)
        buf.update_priorities(buf.ids()[:5], 9.0)
        grow(buf, 70)
        expected, batch = contents(buf), buf.sample(32)
    with rdb.Buffer(100, tmp_path / "b", mirror=url) as buf:
        assert_same(contents(buf), expected)
        assert_same(buf.sample(32).ids, batch.ids)
        assert buf.checkpoints[0].meta == {"added": 70}
        assert grow(buf, 10).number == 3
    assert kept(url) == {1: True, 2: False, 3: False}


def test_retired_checkpoints_leave_the_mirror_and_pinned_ones_stay(url, tmp_path):
    with rdb.Buffer(100, tmp_path / "a", mirror=url, keep=2) as buf:
        for number in range(1, 6):
            grow(buf, 100, pin=number == 1)
            buf.wait_for_mirror()
        assert kept(url) == {1: True, 4: False, 5: False}
        buf.unpin(1)
    assert kept(url) == {4: False, 5: False}
    assert_tidy(remote_files(url))


def test_a_second_checkpoint_sends_s3_only_what_is_new(s3_url, s3_server, tmp_path):
    with rdb.Buffer(None, tmp_path / "a", mirror=s3_url) as buf:
        grow(buf, 4000, width=128)
        buf.wait_for_mirror()
        assert buf.stats()["mirror_uploaded_bytes"] > 4_000_000
    with rdb.Buffer(None, tmp_path / "b", mirror=s3_url) as buf:
        before = s3_server.sent
        grow(buf, 100, width=128)
        buf.wait_for_mirror()
        assert 100_000 < buf.stats()["mirror_uploaded_bytes"] < 110_000
        assert s3_server.sent - before < 140_000
        assert buf.stats()["mirror_checkpoint"] == 2


@pytest.mark.parametrize("share", [0.5] if SCALE == 1 else [0.01, 0.2, 0.4, 0.6, 0.8, 0.99])
def test_a_kill_during_an_s3_upload_leaves_a_complete_checkpoint(share, s3_url, s3_server, tmp_path):
    with rdb.Buffer(None, tmp_path / "a", mirror=s3_url) as buf:
        grow(buf, 100, width=128)
    s3_server.stall_at = s3_server.sent + int(share * 2_000_000)
    code = "with rdb.Buffer(None, sys.argv[1], mirror=sys.argv[2]) as buf: grow(buf, 2000, width=128)"
    with start_python(code, tmp_path / "a", s3_url) as writer:
        stalled = s3_server.stalled.wait(120)
        writer.kill()
    assert stalled
    s3_server.stall_at = None
    with rdb.open(s3_url, readonly=True) as buf:
        assert buf.meta == {"added": 100}
        assert_whole(buf, 128)

    rdb.Buffer(None, tmp_path / "a", mirror=s3_url).close()
    with rdb.open(s3_url, readonly=True) as buf:
        assert buf.meta == {"added": 2100}
        assert_whole(buf, 128)
    assert_tidy(remote_files(s3_url))


def test_the_mirror_is_complete_in_the_middle_of_every_operation(flaky, tmp_path, ram, monkeypatch):
    copies = []

    def copy(operation, path):
        if operation in ("put", "mv", "rm"):
            copies.append((shutil.copytree(flaky.folder, ram / f"copy{len(copies)}"), uploaded))

    monkeypatch.setattr(location, "_AT_ONCE", 1)
    uploaded = 0
    flaky.hook(copy)
    with rdb.Buffer(100, tmp_path / "a", mirror=flaky.url, keep=1) as buf:
        for number in range(1, 5):
            grow(buf, 80, pin=number == 2)
            buf.wait_for_mirror()
            uploaded = number
        buf.unpin(2)
    flaky.hook(None)
    assert len(copies) > 40
    for index, (folder, uploaded) in enumerate(copies):
        with rdb.Buffer(100, ram / f"b{index}", mirror=f"flaky://host{folder}") as buf:
            assert len(buf.checkpoints) >= min(uploaded, 1)
            if buf.checkpoints:
                assert buf.checkpoints[-1].number >= uploaded
                assert_whole(buf)
            grow(buf, 1)
        assert maintenance.verify(folder).ok
        assert_tidy(files(folder))


def test_passing_faults_are_retried(flaky, tmp_path, caplog):
    seen = {}

    def fail_every_other_time(operation, path):
        key = (operation in ("put", "mv") or operation, path.removesuffix(".tmp").split(".")[0])
        if operation != "mv" and not (operation == "rm" and path.endswith(".tmp")):
            seen[key] = not seen.get(key)
            if seen[key]:
                refuse(operation, path)

    flaky.hook(fail_every_other_time)
    run(tmp_path / "a", flaky.url, 5)
    with rdb.Buffer(100, tmp_path / "b", mirror=flaky.url) as buf:
        assert buf.meta == {"added": 200}
        assert_whole(buf)
    assert not caplog.records


def test_an_s3_outage_is_reported_and_made_up_for(s3_url, s3_server, tmp_path, caplog, quick_retries):
    with rdb.Buffer(100, tmp_path / "a", mirror=s3_url) as buf:
        s3_server.down = True
        for number in range(1, 7):
            grow(buf, 100, pin=number == 1)
        with pytest.raises(rdb.RemoteError, match="not up to date"):
            buf.wait_for_mirror()
        assert s3_url in buf.stats()["mirror_error"]
        assert caplog.text.count("is not being mirrored") == 1
        s3_server.down = False
        deadline = time.monotonic() + 120
        while buf.stats()["mirror_error"] and time.monotonic() < deadline:  # Unasked.
            time.sleep(0.02)
        assert (buf.stats()["mirror_checkpoint"], buf.stats()["mirror_error"]) == (6, None)
    assert kept(s3_url) == {1: True, 4: False, 5: False, 6: False}
    assert_tidy(files(tmp_path / "a"))


def test_a_mirror_that_is_down_warns_on_opening_and_closing(flaky, tmp_path):
    run(tmp_path / "a", flaky.url, 1)
    flaky.hook(refuse)
    with pytest.warns(RuntimeWarning, match="without knowing"):
        buf = rdb.Buffer(100, tmp_path / "a", mirror=flaky.url)
    grow(buf, 40)
    with pytest.warns(RuntimeWarning, match="network is down.*safe in"):
        buf.close()
    flaky.hook(None)
    assert (list(kept(tmp_path / "a")), list(kept(flaky.url))) == ([1, 2], [1])
    run(tmp_path / "a", flaky.url, 0)
    assert list(kept(flaky.url)) == [1, 2]


def test_a_stalled_upload_holds_up_nothing_and_keeps_its_files(flaky, tmp_path, caplog):
    stalled, go_on = threading.Event(), threading.Event()

    def stall(operation, path):
        stalled.set()
        assert go_on.wait(120)

    with rdb.Buffer(100, tmp_path / "a", mirror=flaky.url, keep=1) as buf:
        buf.wait_for_mirror()
        flaky.hook(stall)
        grow(buf, 100)
        assert stalled.wait(120)
        for _ in range(10):
            grow(buf, 100)
        assert len(list((tmp_path / "a/segments").iterdir())) <= 8
        with pytest.raises(TimeoutError):
            buf.wait_for_mirror(0.01)
        go_on.set()
    assert kept(flaky.url) == {11: False}
    assert not caplog.records
    assert_tidy(files(tmp_path / "a"))


def test_a_server_that_never_answers_is_given_up_on(flaky, tmp_path, monkeypatch):
    run(tmp_path / "a", flaky.url, 1)
    monkeypatch.setattr(location, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(mirror, "OPENING_PATIENCE_SECONDS", 0.05)
    never = threading.Event()
    flaky.hook(lambda *_: never.wait())
    with pytest.warns(RuntimeWarning, match="no answer"):
        run(tmp_path / "a", flaky.url, 1)
    never.set()
    assert list(kept(tmp_path / "a")) == [1, 2]


def test_an_empty_path_does_not_start_without_its_s3_mirror(s3_url, s3_server, tmp_path, quick_retries):
    s3_server.down = True
    with pytest.raises(rdb.RemoteError, match="starting empty"):
        rdb.Buffer(100, tmp_path / "a", mirror=s3_url)
    assert not (tmp_path / "a").exists()


def test_a_mistyped_s3_bucket_is_not_taken_for_a_new_run(s3_server, tmp_path, quick_retries):
    try:
        rdb.Buffer(100, tmp_path / "a", mirror="s3://no-such-bucket/run").close()
    except rdb.RemoteError as error:
        assert "starting empty" in str(error)
    else:  # Some servers make a bucket on the first write.
        assert list(remote_files("s3://no-such-bucket/run")) == ["replaydb.json"]


def test_an_interrupted_download_is_finished_later(flaky, tmp_path):
    run(tmp_path / "a", flaky.url, 3)
    downloads = []

    def fail_after_two(operation, path):
        if operation == "get":
            downloads.append(path)
            if path not in downloads[:2]:
                refuse(operation, path)

    flaky.hook(fail_after_two)
    with pytest.raises(rdb.RemoteError):
        rdb.Buffer(100, tmp_path / "b", mirror=flaky.url)
    later = []
    flaky.hook(lambda operation, path: later.append(path))
    with rdb.Buffer(100, tmp_path / "b", mirror=flaky.url) as buf:
        assert buf.meta == {"added": 120}
        assert_whole(buf)
    assert not set(downloads[:2]) & set(later)
    assert_tidy(files(tmp_path / "b"))


def test_an_older_local_store_catches_up(url, tmp_path):
    with rdb.Buffer(100, tmp_path / "a", mirror=url, keep=2) as buf:
        grow(buf, 40, pin=True)
    with rdb.Buffer(100, tmp_path / "b", mirror=url) as buf:
        grow(buf, 40, pin=True)
        buf.unpin(1)
        grow(buf, 40)
    with rdb.Buffer(100, tmp_path / "a", mirror=url) as buf:
        assert buf.meta == {"added": 120}
        assert_whole(buf)
        assert grow(buf, 1).number == 4
    assert kept(url) == kept(tmp_path / "a") == {2: True, 3: False, 4: False}


@pytest.mark.parametrize(("here", "there"), [(1, 1), (1, 5), (5, 1)])
def test_copies_that_have_diverged_are_both_left_alone(here, there, flaky, tmp_path):
    run(tmp_path / "a", flaky.url, 1)
    run(tmp_path / "b", flaky.url, there)
    run(tmp_path / "a", None, here)
    before = files(tmp_path / "a"), files(flaky.folder)
    with pytest.raises(rdb.StoreError, match="from another writer"):
        rdb.Buffer(100, tmp_path / "a", mirror=flaky.url)
    assert (files(tmp_path / "a"), files(flaky.folder)) == before


def test_the_writer_that_comes_second_stops_uploading(url, tmp_path):
    run(tmp_path / "a", url, 1)
    late = rdb.Buffer(100, tmp_path / "a", mirror=url)
    late.wait_for_mirror()
    run(tmp_path / "b", url, 1)
    before = remote_files(url)
    for _ in range(4):
        grow(late, 7)
    with pytest.raises(rdb.StoreError, match="from another writer"):
        late.wait_for_mirror()
    with pytest.warns(RuntimeWarning, match="from another writer"):
        late.close()
    assert remote_files(url) == before


def test_two_stores_are_never_mixed(url, tmp_path):
    run(tmp_path / "a", url, 1)
    run(tmp_path / "b", None, 2)
    before = remote_files(url)
    with pytest.raises(rdb.StoreError, match="another buffer's store"):
        rdb.Buffer(100, tmp_path / "b", mirror=url)
    assert remote_files(url) == before


def test_going_on_from_an_older_checkpoint_is_no_divergence(flaky, tmp_path):
    run(tmp_path / "a", flaky.url, 3)
    with rdb.open(tmp_path / "a", checkpoint=1) as buf:
        grow(buf, 1)
    run(tmp_path / "a", flaky.url, 0)
    with rdb.open(flaky.url, readonly=True) as buf:
        assert buf.meta == {"added": 41}


@pytest.mark.parametrize("side", ["a", "remote"])
def test_a_damaged_manifest_is_mended_from_the_other_side(side, flaky, tmp_path):
    run(tmp_path / "a", flaky.url, 2)
    (tmp_path / side / "checkpoints/000000002.json").write_bytes(b"{")
    run(tmp_path / "a", flaky.url, 0)
    assert maintenance.verify(tmp_path / side).checkpoints == {1: None, 2: None}


def test_local_damage_is_not_uploaded(flaky, tmp_path):
    run(tmp_path / "a", flaky.url, 1, keep=1)
    old = set((tmp_path / "a/segments").iterdir())
    run(tmp_path / "a", None, 1)
    segment = max(set((tmp_path / "a/segments").iterdir()) - old, key=lambda path: path.stat().st_size)
    data = bytearray(segment.read_bytes())
    data[len(data) // 2] ^= 1
    segment.write_bytes(data)
    with pytest.warns(RuntimeWarning, match="fails its checksum"):
        run(tmp_path / "a", flaky.url, 0, verify=False)
    assert maintenance.verify(flaky.url).checkpoints == {1: None}


def test_a_program_that_ends_without_closing_finishes_its_s3_upload(s3_url, s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{s3_server.port}")  # A name, to be looked up.
    monkeypatch.setenv("no_proxy", "localhost")
    code = """
        buf = rdb.Buffer(100, sys.argv[1], mirror=sys.argv[2])
        buf.extend(rows(0, 50))
        buf.checkpoint_async({"added": 50})
    """
    assert finish(start_python(code, tmp_path / "a", s3_url)) == ("", "")
    with rdb.open(s3_url, readonly=True) as buf:
        assert_whole(buf)


def test_a_buffer_closed_by_an_exit_handler_still_uploads(tmp_path):
    code = """
        import atexit
        buf = rdb.Buffer(100, sys.argv[1], mirror=sys.argv[2])
        atexit.register(buf.close)
        buf.extend(rows(0, 50))
    """
    assert finish(start_python(code, tmp_path / "a", tmp_path / "m")) == ("", "")
    assert kept(tmp_path / "m") == {1: False}


def test_a_mirror_that_has_lost_its_manifests_is_not_taken_for_a_new_one(flaky, tmp_path):
    run(tmp_path / "a", flaky.url, 1)
    shutil.rmtree(flaky.folder / "checkpoints")
    with pytest.raises(rdb.CorruptionError, match="lost its checkpoints"):
        rdb.Buffer(100, tmp_path / "b", mirror=flaky.url)
    with pytest.raises(rdb.CorruptionError):
        rdb.open(flaky.url, readonly=True)
    run(tmp_path / "a", flaky.url, 0)
    assert kept(flaky.url) == {1: False}


@pytest.mark.parametrize("spelling", ["file://{}", "{}"])
def test_a_directory_serves_as_a_mirror(spelling, tmp_path):
    run(f"file://{tmp_path}/a", spelling.format(tmp_path / "far [away]/m"), 5)
    run(tmp_path / "b", tmp_path / "far [away]/m", 1)
    assert list(kept(tmp_path / "far [away]/m")) == [4, 5, 6]
    assert_tidy(files(tmp_path / "far [away]/m"))


def test_bad_arguments_create_nothing(tmp_path):
    with pytest.raises(ValueError, match="mirror=URL"):
        rdb.Buffer(100, "s3://bucket/run")
    with pytest.raises(ValueError, match="pass a path too"):
        rdb.Buffer(100, mirror="memory://run")
    with pytest.raises(ValueError, match="no protocol 'nowhere'"):
        rdb.Buffer(100, tmp_path / "a", mirror="nowhere://run")
    with pytest.raises(ValueError, match="overlap"):
        rdb.Buffer(100, tmp_path / "a", mirror=tmp_path / "a/m")
    with pytest.raises(rdb.StateError, match="no mirror"):
        rdb.Buffer(100).wait_for_mirror()
    assert not list(tmp_path.iterdir())
