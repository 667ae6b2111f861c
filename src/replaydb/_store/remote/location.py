"""Files under an fsspec URL: whole or absent, with passing faults retried and no wait without end."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from replaydb._platform.locks import FileLock
from replaydb._store.disk import files
from replaydb._store.disk.layout import IDENTITY, LOCK
from replaydb._store.disk.lock import NoLocksError, writer_lock
from replaydb._store.remote import urls
from replaydb._store.remote.connections import Connection, Info, temporary_name
from replaydb._store.remote.pool import Pool
from replaydb.errors import RemoteError

PATIENCE_SECONDS = 30.0
"""For one operation with its retries, on top of what its bytes take at the slowest rate."""
RETRY_SECONDS = (0.2, 1.0, 3.0)

_SLOWEST_BYTES_PER_SECOND = 100_000
_AT_ONCE, _BYTES_AT_ONCE = 8, 64 << 20

T = TypeVar("T")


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


class Remote:
    """Names are relative to the URL, with slashes. A failure is a `RemoteError`."""

    def __init__(self, location: urls.PathLike) -> None:
        url = urls.remote_url(location)
        self.folder = None if url else urls.local_path(location)
        self.url = url.rstrip("/") if url else f"file://{self.folder}"
        self.shown = urls.shown(self.url)
        self.bytes_sent = 0
        self._pool = Pool(self.folder or self.url, PATIENCE_SECONDS)
        self._counting = threading.Lock()

    def is_at(self, location: Path | str) -> bool:
        return location.rstrip("/") == self.url if isinstance(location, str) else location == self.folder

    def disconnect(self) -> None:
        """Any later call connects again."""
        self._pool.close_idle()

    def for_each(self, sizes: Mapping[str, int], move: Callable[[str], T]) -> dict[str, T]:
        """Several small files at a time, since each costs a round trip; large ones alone, to bound memory."""
        at_once, results = min(_AT_ONCE, self._pool.most_at_once or _AT_ONCE), {}
        waiting = sorted(sizes, key=lambda name: -sizes[name])
        while waiting:
            group = [waiting.pop()]
            while (
                waiting and len(group) < at_once and sizes[waiting[-1]] * (len(group) + 1) <= _BYTES_AT_ONCE
            ):
                group.append(waiting.pop())
            moves = {name: in_background(partial(move, name)) for name in group}
            wait(moves.values())
            results.update({name: finished.result() for name, finished in moves.items()})
        return results

    def entries(self, folder: str = "", patience: float | None = None) -> dict[str, Info]:
        """What a folder holds, by name; nothing if it is missing. A file lists itself as ""."""
        try:
            return self._call("list", folder, lambda link, path: link.entries(path), patience=patience)
        except MissingError:
            return {}

    def size(self, name: str) -> int | None:
        """None if it is missing."""
        return self.entries(name).get("", {}).get("size")

    def read(self, name: str, size: int) -> bytes:
        """`size` is what it was listed with."""

        def read(link: Connection, path: str) -> bytes:
            data = link.read(path)
            if len(data) < size:  # Or a transfer that broke off would pass for damage.
                raise FileNotFoundError(f"{len(data):,} of {size:,} bytes arrived")
            return data

        return self._call("read", name, read, size)

    def download(self, name: str, size: int, target: Path) -> None:
        def get(link: Connection, path: str) -> None:
            temporary = target.parent / temporary_name(target.name)
            try:
                link.download(path, temporary)
                files.sync(temporary)
                files.rename(temporary, target)
            finally:
                files.remove(temporary)

        self._call("download", name, get, size)

    def write(self, name: str, data: bytes) -> None:
        self._put(name, len(data), data)

    def upload(self, name: str, size: int, source: Path) -> None:
        self._put(name, size, source)

    def remove(self, name: str) -> None:
        with suppress(MissingError):
            self._call("remove", name, lambda link, path: link.remove(path))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Takes the writer lock, where there is one to take."""

        def lock(_: Connection, path: str) -> FileLock | None:
            files.make_directory(Path(path).parent)
            try:
                return writer_lock(Path(path))
            except NoLocksError:
                return None

        held = self._call("lock", LOCK, lock) if self.folder else None
        try:
            yield
        finally:
            if held is not None:
                held.release()

    def _put(self, name: str, size: int, content: bytes | Path) -> None:
        def put(link: Connection, path: str) -> None:
            # A folder with only this fixed name in it is known for a store that was never finished.
            link.put(content, path, path + files.TEMPORARY if name == IDENTITY else temporary_name(path))

        self._call("write", name, put, size)
        with self._counting:
            self.bytes_sent += size

    def _call(
        self,
        verb: str,
        name: str,
        operation: Callable[[Connection, str], T],
        size: int = 0,
        patience: float | None = None,
    ) -> T:
        seconds = (patience or PATIENCE_SECONDS) + size / _SLOWEST_BYTES_PER_SECOND
        deadline = time.monotonic() + seconds
        failed = f"could not {verb} {self.shown}" + (f"/{name}" if name else "")
        delays, may_be_stale = list(RETRY_SECONDS), True
        while True:
            loan = self._pool.lend()
            attempt = in_background(partial(loan.use, operation, name))
            answered = bool(wait([attempt], max(deadline - time.monotonic(), 0)).done)
            error = attempt.exception() if answered else None
            if answered and error is None:
                loan.give_back()
                return attempt.result()
            # Not chained, since a traceback would show the other library's message as it is.
            problem = f"{type(error).__name__}: {urls.scrubbed(str(error), self.url)}"
            message = f"{failed}: {problem if answered else f'no answer in {seconds:.0f} seconds'}"
            if _means_missing(error):
                loan.give_back()
                raise MissingError(message)
            loan.write_off(hung=not answered)
            if may_be_stale and loan.was_used_before:  # It may have died while idle: that is no try.
                deadline = time.monotonic() + seconds
            may_be_stale = False
            lasting = isinstance(error, PermissionError | NotADirectoryError | NotImplementedError)
            if lasting or not delays or time.monotonic() + 2 * delays[0] > deadline:
                raise RemoteError(message)
            time.sleep(delays.pop(0))


def _means_missing(error: BaseException | None) -> bool:
    """adlfs passes on Azure's own error for a write to a container that does not exist."""
    return isinstance(error, FileNotFoundError) or getattr(error, "status_code", None) == 404
