"""SFTP and FTP against real servers, connections that hang, and a cloud container that is missing."""

import contextlib
import sys
import threading
import time

import pytest

import replaydb as rdb
from benchmarks import isolation
from replaydb import maintenance
from replaydb._store.remote import location
from tests.buffer.support import files
from tests.store import servers
from tests.store.s3 import Relay
from tests.store.support import assert_tidy, assert_whole, grow, kept, rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=["sftp", "ftp"])
def server(request, tmp_path, monkeypatch, quick_retries, temporary):
    """Has the `url` and the `store` folder of a store, which is reached through `relay`."""
    for package in ("fsspec", *(("asyncssh", "paramiko") if request.param == "sftp" else ("pyftpdlib",))):
        pytest.importorskip(package)
    monkeypatch.setenv("HOME", str(tmp_path))  # So that no key of the user's is offered.
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (folder := tmp_path / "served").mkdir()
    with getattr(servers, request.param)(folder) as served, contextlib.closing(Relay(served.port)) as relay:
        served.relay, served.store = relay, folder / "my runs/run"
        served.url = f"{request.param}://{servers.USER}:{servers.PASSWORD}@127.0.0.1:{relay.port}/my runs/run"
        yield served


def assert_logged_out(server):
    deadline = time.monotonic() + 60
    while server.sessions and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not server.sessions


@pytest.mark.parametrize("quirks", [set(), {"overwrite", "MLSD"}], ids=["usual", "limited"])
def test_a_mirror_uploads_resumes_and_retires(quirks, server, tmp_path):
    server.refusing = quirks
    with rdb.Buffer(100, tmp_path / "a", mirror=server.url, keep=2) as first:
        for number in range(1, 4):
            grow(first, 100, width=512, pin=number == 1)
    assert len(server.logins) == 1
    with rdb.Buffer(100, tmp_path / "b", mirror=server.url) as second:
        assert second.meta == {"added": 300}
        assert_whole(second, 512)
        second.unpin(1)
    assert maintenance.verify(server.store).checkpoints == {2: None, 3: None}
    assert_tidy(files(server.store))
    assert_logged_out(server)


def test_saving_and_opening(server):
    with pytest.raises(FileNotFoundError, match="no replaydb store"):
        rdb.open(server.url)
    with rdb.Buffer(100) as buf:
        buf.extend(rows(0, 50))
        buf.save(server.url, meta={"added": 50})
        with pytest.raises(rdb.StoreError, match="is a file"):
            buf.save(server.url + "/replaydb.json")
    with rdb.open(server.url) as buf:
        grow(buf, 70)
    with rdb.open(server.url, readonly=True) as buf:
        assert buf.meta == {"added": 120}
        assert_whole(buf)


def test_a_wrong_password_is_tried_once_and_not_shown(server, tmp_path):
    with pytest.raises(rdb.RemoteError, match="starting empty") as caught:
        rdb.Buffer(100, tmp_path / "a", mirror=server.url.replace(servers.PASSWORD, "mistyped"))
    assert server.logins == ["mistyped"]
    assert "mistyped" not in str(caught.value)


def test_a_connection_that_has_gone_silent_is_replaced_within_the_call(server, monkeypatch):
    with rdb.Buffer(100) as buf:
        buf.extend(rows(0, 50))
        buf.save(server.url)
        monkeypatch.setattr(location, "PATIENCE_SECONDS", 1.5)
        server.relay.silence_open_connections()
        buf.save(server.url)
    assert (list(kept(server.store)), len(server.logins)) == ([1, 2], 2)
    assert_logged_out(server)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hung_instance_of_any_file_system_is_replaced(is_async, flaky, tmp_path, monkeypatch):
    made, hung, never = [], [], threading.Event()

    class OneSocket(flaky):
        async_impl, mirror_sync_methods = is_async, False

        def __init__(self):
            super().__init__()
            made.append(self)

        def before(self, operation, path):
            if any(self is other for other in hung):
                never.wait()

    pytest.importorskip("fsspec").register_implementation("flaky", OneSocket, clobber=True)
    with rdb.Buffer(100, tmp_path / "a", mirror=flaky.url) as buf:
        buf.wait_for_mirror()
        monkeypatch.setattr(location, "PATIENCE_SECONDS", 1.0)
        hung += made
        grow(buf, 10)
    assert kept(flaky.folder) == {1: False}


@pytest.mark.parametrize("server", ["ftp"], indirect=True)
@pytest.mark.parametrize("folder", ["run", "checkpoints", "segments"])
def test_a_listing_that_fails_is_not_taken_for_an_empty_folder(folder, server, tmp_path):
    with rdb.Buffer(100, tmp_path / "a", mirror=server.url) as buf:
        grow(buf, 100, pin=True)
    before, server.refusing = files(server.store), {("MLSD", folder)}
    with pytest.raises(rdb.RemoteError, match="did not list"):
        rdb.Buffer(100, tmp_path / "b", mirror=server.url)
    assert files(server.store) == before


def test_a_manifest_that_arrives_short_is_not_taken_for_a_damaged_one(flaky, tmp_path):
    with rdb.Buffer(100, tmp_path / "a", mirror=flaky.url) as buf:
        grow(buf, 100, pin=True)
    broken_off = set()

    class BreakingOff(flaky):
        def cat_file(self, path):
            data = super().cat_file(path)
            return data if path in broken_off else broken_off.add(path) or data[:10]

    pytest.importorskip("fsspec").register_implementation("flaky", BreakingOff, clobber=True)
    assert kept(flaky.url) == {1: True}


def test_a_missing_azure_container_is_not_taken_for_a_new_run(tmp_path):
    pytest.importorskip("adlfs")
    if reason := isolation.unavailable():
        pytest.skip(reason)
    done = isolation.run(
        [sys.executable, "-m", "tests.store.no_containers", str(tmp_path / "a")], timeout=240
    )
    assert done.returncode == 0, done.stderr
    assert "az://mistyped/run" in done.stdout and "starting empty" in done.stdout
