"""An S3 server on loopback: moto's, or the one at REPLAYDB_TEST_S3_PORT. Clients reach it through a relay."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
import uuid

import pytest

BUCKET = "replaydb-tests"


class Relay:
    """Passes TCP on, counting what clients send. It can drop connections, or stall after some bytes."""

    def __init__(self, port):
        self.sent, self.down, self.stall_at, self.stalled = 0, False, None, threading.Event()
        self._target, self._listener = ("127.0.0.1", port), socket.create_server(("127.0.0.1", 0))
        self._clients, self._silenced = [], []
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._hang_up(self._listener)
        self._listener.close()

    def silence_open_connections(self):
        """As a router does that has forgotten them. New ones work."""
        self._silenced = self._clients.copy()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        self._clients.append(client)
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pass_replies, args=(server, client), daemon=True)
            replies.start()
            try:
                while (data := client.recv(1 << 16)) and not self.down:
                    self.sent += len(data)
                    if client in self._silenced or (self.stall_at is not None and self.sent > self.stall_at):
                        self.stalled.set()
                        while client.recv(1 << 16):
                            pass
                        break
                    server.sendall(data)
            finally:
                self._hang_up(server)
                replies.join()

    def _pass_replies(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 16):
                client.sendall(data)
        self._hang_up(client)

    @staticmethod
    def _hang_up(end):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _make_bucket():
    import s3fs

    deadline = time.monotonic() + 120
    while True:
        try:
            fs = s3fs.S3FileSystem()
            if not fs.exists(BUCKET):
                fs.mkdir(BUCKET)
            fs.pipe_file(f"{BUCKET}/ready", b"x" * 10_000)
            return
        except Exception:  # The server is still starting.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.3)


@pytest.fixture(scope="session")
def s3_server():
    """The relay, with the environment set so that s3fs uses it, here and in child processes."""
    s3fs = pytest.importorskip("s3fs")
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.upper().startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        port = int(os.environ.get("REPLAYDB_TEST_S3_PORT", "0"))
        if not port:
            pytest.importorskip("moto")
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
            server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(server.wait)
            stack.callback(server.kill)
        relay = stack.enter_context(contextlib.closing(Relay(port)))
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        s3fs.S3FileSystem.clear_instance_cache()
        stack.callback(s3fs.S3FileSystem.clear_instance_cache)
        _make_bucket()
        yield relay


@pytest.fixture
def s3_url(s3_server):
    """A folder of its own in the bucket."""
    yield f"s3://{BUCKET}/{uuid.uuid4().hex}/run"
    s3_server.down, s3_server.stall_at = False, None
    s3_server.stalled.clear()
