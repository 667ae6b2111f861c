"""`save`, `open`, `merge`, `verify` and `repair` with URLs."""

import gc
import json
import pickle
import shutil
import traceback
from pathlib import Path

import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.remote import urls
from tests.buffer.support import column, files
from tests.store.support import (
    assert_tidy,
    assert_whole,
    grow,
    kept,
    refuse,
    remote_files,
    rows,
    start_python,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def saved(url, checkpoints=2, width=16):
    with rdb.Buffer(100) as buf:
        for number in range(1, checkpoints + 1):
            buf.extend(rows(100 * number - 100, 100 * number, width))
            buf.save(url, meta={"added": 100 * number}, pin=number == 1)


def test_saves_come_back_and_old_ones_go(url, temporary):
    saved(url, 5)
    assert kept(url) == {1: True, 3: False, 4: False, 5: False}
    assert_tidy(remote_files(url))
    for number, added in ((None, 500), (1, 100)):
        with rdb.open(url, checkpoint=number, readonly=True) as buf:
            assert buf.meta == {"added": added}
            assert_whole(buf)
    assert not list(temporary.iterdir())


def test_saving_to_s3_again_sends_only_what_is_new(s3_url, s3_server, tmp_path):
    with rdb.Buffer(None, tmp_path / "a") as buf:
        grow(buf, 2000, width=128)
        buf.save(s3_url)
        before = s3_server.sent
        grow(buf, 100, width=128)
        buf.save(s3_url)
    with rdb.open(tmp_path / "a") as buf:
        grow(buf, 100, width=128)
        buf.save(s3_url)
    assert 200_000 < s3_server.sent - before < 300_000
    with rdb.open(s3_url, readonly=True) as buf:
        assert buf.meta == {"added": 2200}
        assert_whole(buf, 128)


def test_another_buffer_needs_overwrite(url):
    saved(url)
    before = remote_files(url)
    with rdb.Buffer(10) as other:
        other.extend(x=[1, 2, 3])
        with pytest.raises(rdb.StoreError, match="overwrite=True"):
            other.save(url)
        assert remote_files(url) == before
        assert other.save(url, overwrite=True).number == 3
        assert other.save(url, rows=2).rows == 2
    assert maintenance.verify(url).checkpoints == dict.fromkeys([1, 2, 3, 4])


def test_a_failed_save_raises_and_the_next_works(flaky):
    with rdb.Buffer(100) as buf:
        buf.extend(rows(0, 50))
        buf.save(flaky.url, meta={"added": 50})
        buf.extend(rows(50, 90))
        flaky.hook(lambda operation, path: operation == "put" and ".json" in path and refuse(operation, path))
        with pytest.raises(rdb.RemoteError, match="network is down"):
            buf.save(flaky.url, meta={"added": 90})
        flaky.hook(None)
        assert list(kept(flaky.url)) == [1]
        buf.save(flaky.url, meta={"added": 90})
    assert_tidy(files(flaky.folder))
    with rdb.open(flaky.url) as buf:
        assert_whole(buf)


def test_saving_to_the_own_mirror_is_a_checkpoint(flaky, tmp_path):
    with rdb.Buffer(100, tmp_path / "a", mirror=flaky.url) as buf:
        grow(buf, 10)
        assert buf.save(flaky.url + "/").number == 2
        assert list(kept(flaky.url)) == [1, 2]
        with pytest.raises(ValueError, match="own mirror"):
            buf.save(flaky.url, rows=1)


def test_a_url_opened_for_writing_has_each_checkpoint_on_return(url, temporary):
    saved(url)
    with rdb.open(url) as buf:
        assert url in repr(buf)
        grow(buf, 10)
        assert kept(url) == {1: True, 2: False, 3: False}
    assert not list(temporary.iterdir())


def test_a_checkpoint_that_cannot_be_uploaded_raises(flaky):
    with rdb.Buffer(100) as buf:
        buf.save(flaky.url)
    buf = rdb.open(flaky.url)
    buf.extend(rows(0, 5))
    flaky.hook(refuse)
    for call in (buf.checkpoint, buf.close):
        with pytest.raises(rdb.RemoteError):
            call()
    flaky.hook(None)
    buf.close()
    with rdb.open(flaky.url) as buf:
        assert column(buf, "step") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("readonly", [True, False])
def test_looking_writes_nothing(readonly, flaky):
    saved(flaky.url)
    (flaky.folder / "segments/0123456789abcdef-1.seg").write_bytes(b"a live writer's next segment")
    operations = set()
    flaky.hook(lambda operation, path: operations.add(operation))
    with rdb.open(flaky.url, readonly=readonly) as buf:
        buf.sample(4)
    assert operations == {"ls", "read", "get"}


def test_a_reader_downloads_one_checkpoint_and_follows_a_live_writer(flaky, tmp_path):
    with rdb.Buffer(100, tmp_path / "a", keep=1) as writer:
        grow(writer, 100)
        shutil.copytree(tmp_path / "a", flaky.folder)
        grow(writer, 100)

    def move_on(operation, path):
        if operation == "ls" and path.endswith("segments"):
            flaky.hook(None)
            shutil.rmtree(flaky.folder)
            shutil.copytree(tmp_path / "a", flaky.folder)

    flaky.hook(move_on)
    with rdb.open(flaky.url, readonly=True) as buf:
        assert buf.meta == {"added": 200}
        assert_whole(buf)
    saved(flaky.url + "2", 3, width=1024)
    with rdb.open(flaky.url + "2", readonly=True) as buf:
        assert buf.stats()["disk_bytes"] < 2 * buf.stats()["data_bytes"]


def test_damage_falls_back_and_is_found_and_repaired(flaky, tmp_path):
    saved(flaky.url)
    newest = max(
        (flaky.folder / "segments").iterdir(), key=lambda p: (p.stat().st_size > 9999, p.stat().st_mtime)
    )
    newest.unlink()
    with pytest.warns(RuntimeWarning, match="older checkpoint 1"), rdb.open(flaky.url, readonly=True) as buf:
        assert_whole(buf)
    with pytest.raises(rdb.CorruptionError, match=f"{flaky.url}/segments/{newest.name}"):
        rdb.open(flaky.url, checkpoint=2, readonly=True)
    assert f"{flaky.url}/segments/{newest.name}" in maintenance.verify(flaky.url).checkpoints[2]
    assert maintenance.repair(flaky.url, tmp_path / "mended").rows_kept == 100
    with pytest.raises(rdb.StoreError, match="local directory"):
        maintenance.repair(flaky.url, flaky.url + "2")


def test_merge_and_verify(url):
    saved(url, 1)
    with rdb.Buffer(None) as buf:
        buf.merge(url)
        assert column(buf, "step") == list(range(100))
    assert maintenance.verify(url).ok


def test_what_is_no_store_is_refused(url, temporary):
    import fsspec

    with pytest.raises(FileNotFoundError, match="no replaydb store"):
        rdb.open(url)
    fs, root = fsspec.url_to_fs(url)
    if url.startswith("flaky"):
        fs.makedirs(root)
    fs.pipe_file(root + "/notes.txt", b"mine")
    with rdb.Buffer(1) as buf:
        with pytest.raises(rdb.StoreError, match=r"it holds 'notes\.txt'"):
            buf.save(url)
        with pytest.raises(rdb.StoreError, match="is a file"):
            buf.save(url + "/notes.txt")
    assert remote_files(url) == {"notes.txt": b"mine"}
    assert not list(temporary.iterdir())


def test_a_newer_format_is_left_alone(flaky, tmp_path):
    saved(flaky.url)
    (flaky.folder / "checkpoints/000000003.json").write_text(json.dumps({"format": 3}))
    before = files(flaky.folder)
    for call in (rdb.open, saved, lambda url: rdb.Buffer(100, tmp_path / "a", mirror=url)):
        with pytest.raises(rdb.StoreError, match="upgrade replaydb"):
            call(flaky.url)
    assert files(flaky.folder) == before


def test_a_reader_pickles_beyond_its_download(flaky, temporary):
    saved(flaky.url)
    data = pickle.dumps(rdb.open(flaky.url, checkpoint=1, readonly=True))
    gc.collect()
    assert not list(temporary.iterdir())
    with pickle.loads(data) as buf:
        assert buf.meta == {"added": 100}


def test_a_killed_readers_download_is_cleared_away(flaky, temporary):
    saved(flaky.url)
    code = """
        import fsspec, time, tests.store.flaky
        fsspec.register_implementation("flaky", tests.store.flaky.FlakyFileSystem)
        buf = rdb.open(sys.argv[1], readonly=True)
        print(buf.path, flush=True)
        time.sleep(120)
    """
    with start_python(code, flaky.url) as reader:
        theirs = Path(reader.stdout.readline().strip())
        rdb.open(flaky.url, readonly=True).close()
        survived = (theirs / "replaydb.json").exists()
        reader.kill()
    assert survived
    rdb.open(flaky.url, readonly=True).close()
    assert not list(temporary.iterdir())


def test_secrets_are_never_shown(flaky, tmp_path, caplog, recwarn):
    secret = "hunter" + "2"
    url = f"flaky://me:{secret}@host{flaky.folder}"

    def blab(operation, path):
        raise ConnectionError(f"{url} refused the password {secret}")

    buf = rdb.Buffer(100, tmp_path / "a", mirror=url)
    buf.wait_for_mirror()
    with rdb.open(url, readonly=True) as reader:
        said = [repr(reader)]
    flaky.hook(blab)
    grow(buf, 1)
    for call in (buf.wait_for_mirror, lambda: rdb.open(url), lambda: rdb.Buffer(1, url)):
        with pytest.raises((rdb.RemoteError, ValueError)) as caught:
            call()
        said += traceback.format_exception(caught.value)
    said += [buf.stats()["mirror_error"], caplog.text]
    with pytest.warns(RuntimeWarning) as warned:
        buf.close()
    text = "".join([*said, str(warned[0].message)])
    assert "***@host" in text and secret not in text


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:p@ss/w@host/run", "sftp://***@host/run"),
        ("https://host/run?sig=abc&who=a@b", "https://host/run?***"),
        ("simplecache::ftp://me:pw@host/run", "simplecache::ftp://***@host/run"),
        ("memory://bucket/run", "memory://bucket/run"),
        ("runs/a@b?c", "runs/a@b?c"),
    ],
)
def test_how_a_location_is_shown(url, shown):
    assert urls.shown(url) == shown


def test_a_url_flattened_by_path_makes_no_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="pass it as a str"):
        rdb.Buffer(1).save(Path("gs://bucket/run"))
    assert not list(tmp_path.iterdir())
