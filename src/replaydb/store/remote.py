"""Files under an fsspec URL: whole or absent, with passing faults retried and no wait without end."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from replaydb._extras import require
from replaydb.errors import RemoteError
from replaydb.store import files, urls
from replaydb.store.directory import IDENTITY, LOCK
from replaydb.store.lock import WriterLock

PATIENCE_SECONDS = 30.0
"""For one operation with its retries, on top of what its bytes take at the slowest rate."""
RETRY_SECONDS = (0.2, 1.0, 3.0)

_SLOWEST_BYTES_PER_SECOND = 100_000
_AT_ONCE, _BYTES_AT_ONCE = 8, 64 << 20
# These have no directories, and show an object only once all of it has arrived.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss"}

T = TypeVar("T")
Info = dict[str, Any]


class MissingError(RemoteError, FileNotFoundError):
    pass


def in_background(job: Callable[[], T]) -> Future[T]:
    """On a daemon thread, unlike an executor's: a server that hangs must not keep the process alive."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=work, name="replaydb-remote", daemon=True).start()
    except RuntimeError:  # The interpreter is shutting down.
        work()
    return future


def for_each(sizes: Mapping[str, int], move: Callable[[str], object]) -> None:
    """Several small files at a time, since each costs a round trip; large ones alone, to bound memory."""
    waiting = sorted(sizes, key=lambda name: -sizes[name])
    while waiting:
        group = [waiting.pop()]
        while waiting and len(group) < _AT_ONCE and sizes[waiting[-1]] * (len(group) + 1) <= _BYTES_AT_ONCE:
            group.append(waiting.pop())
        moves = [in_background(partial(move, name)) for name in group]
        for finished in wait(moves).done:
            finished.result()


class Remote:
    """Names are relative to the URL, with slashes. A failure is a `RemoteError`."""

    def __init__(self, location: urls.PathLike) -> None:
        url = urls.remote_url(location)
        self.folder = None if url else urls.local_path(location)
        self.url = url.rstrip("/") if url else f"file://{self.folder}"
        self.shown = urls.shown(self.url)
        self.bytes_sent = 0
        protocol = self.url.partition("://")[0].split("::")[0]
        self._is_object_store = protocol in _OBJECT_STORES
        self._fsspec = require("fsspec", "remote")
        if protocol in ("s3", "s3a"):
            require("s3fs", "s3")
        try:
            self._fsspec.get_filesystem_class(protocol)
        except ValueError:
            raise ValueError(f"fsspec knows no protocol {protocol!r}: check the URL {self.shown}") from None
        self._connection: tuple[Any, str] | None = None
        self._reconnect = False
        self._counting = threading.Lock()

    def is_at(self, location: Path | str) -> bool:
        return location.rstrip("/") == self.url if isinstance(location, str) else location == self.folder

    def entries(self, folder: str = "", patience: float | None = None) -> dict[str, Info]:
        """What a folder holds, by name; nothing if it is missing. A file lists itself as ""."""

        def ls(fs: Any, path: str) -> dict[str, Info]:
            fs.invalidate_cache()
            found = {}
            for info in fs.ls(path, detail=True):
                name = info["name"].strip("/")
                if name != path.strip("/"):
                    found[name.rpartition("/")[2]] = info
                elif info["type"] == "file" and info["size"]:  # An empty one is a console's "folder".
                    found[""] = info
            return found

        try:
            return self._call("list", folder, ls, patience=patience)
        except MissingError:
            return {}

    def read(self, name: str, size: int) -> bytes:
        return bytes(self._call("read", name, lambda fs, path: fs.cat_file(path), size))

    def download(self, name: str, size: int, target: Path) -> None:
        def get(fs: Any, path: str) -> None:
            temporary = _temporary(str(target))
            try:
                fs.get_file(path, temporary)
                files.sync(Path(temporary))
                files.rename(Path(temporary), target)
            finally:
                files.remove(Path(temporary))

        self._call("download", name, get, size)

    def write(self, name: str, data: bytes) -> None:
        self._put(name, len(data), lambda fs, path: fs.pipe_file(path, data))

    def upload(self, name: str, size: int, source: Path) -> None:
        self._put(name, size, lambda fs, path: fs.put_file(str(source), path))

    def remove(self, name: str) -> None:
        def rm(fs: Any, path: str) -> None:
            fs.rm_file(path)
            if self.folder:
                files.sync(Path(path).parent)

        with suppress(MissingError):
            self._call("remove", name, rm)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Takes the writer lock, where there is one to take."""
        if self.folder is None:
            yield
            return

        def lock(_: Any, path: str) -> WriterLock:
            files.make_directory(Path(path).parent)
            return WriterLock(Path(path))

        held = self._call("lock", LOCK, lock)
        try:
            yield
        finally:
            held.release()

    def _put(self, name: str, size: int, send: Callable[[Any, str], object]) -> None:
        def put(fs: Any, path: str) -> None:
            if self._is_object_store:
                send(fs, path)
                return
            temporary = path + files.TEMPORARY if name == IDENTITY else _temporary(path)
            try:
                if self.folder:
                    files.make_directory(Path(path).parent)
                    send(fs, temporary)
                    files.sync(Path(temporary))
                    files.rename(Path(temporary), Path(path))
                    files.sync(Path(path).parent)
                else:
                    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                    send(fs, temporary)
                    fs.mv(temporary, path)
            except Exception:
                with suppress(Exception):  # Or retries on a nearly full disk would fill it.
                    fs.rm_file(temporary)
                raise

        self._call("write", name, put, size)
        with self._counting:
            self.bytes_sent += size

    def _call(
        self,
        verb: str,
        name: str,
        operation: Callable[[Any, str], T],
        size: int = 0,
        patience: float | None = None,
    ) -> T:
        seconds = (patience or PATIENCE_SECONDS) + size / _SLOWEST_BYTES_PER_SECOND
        deadline = time.monotonic() + seconds
        failed = f"could not {verb} {self.shown}" + (f"/{name}" if name else "")
        delays = list(RETRY_SECONDS)
        while True:
            attempt = in_background(lambda: operation(*self._locate(name)))
            if not wait([attempt], max(deadline - time.monotonic(), 0)).done:
                raise RemoteError(f"{failed}: no answer in {seconds:.0f} seconds")
            error = attempt.exception()
            if error is None:
                return attempt.result()
            # Not chained, since a traceback would show the other library's message as it is.
            message = f"{failed}: {type(error).__name__}: {urls.scrubbed(str(error), self.url)}"
            if isinstance(error, FileNotFoundError):
                raise MissingError(message)
            if self._connection and not self._connection[0].async_impl:  # It may hold one dead socket.
                self._connection, self._reconnect = None, True
            lasting = isinstance(error, PermissionError | NotADirectoryError | NotImplementedError)
            if lasting or not delays or time.monotonic() + 2 * delays[0] > deadline:
                raise RemoteError(message)
            time.sleep(delays.pop(0))

    def _locate(self, name: str) -> tuple[Any, str]:
        if self.folder:  # Not as a URL, in which "::" would mean something.
            fs, root = self._fsspec.filesystem("file"), str(self.folder)
        else:
            options = {"skip_instance_cache": True} if self._reconnect else {}
            fs, root = self._connection = self._connection or self._fsspec.url_to_fs(self.url, **options)
        return fs, f"{root.rstrip('/')}/{name}" if name else root


def _temporary(path: str) -> str:
    """Unique, since an attempt that was given up on may still be writing."""
    return f"{path}.{secrets.token_hex(4)}{files.TEMPORARY}"
