"""Opens an existing store, in a directory or at a URL."""

from contextlib import ExitStack

from replaydb.store import loading, remote_copying
from replaydb.store.backing import Backing
from replaydb.store.contents import Contents
from replaydb.store.directory import SEGMENTS, Directory
from replaydb.store.mirror import Mirror
from replaydb.store.remote_store import RemoteStore
from replaydb.store.scratch import Scratch
from replaydb.store.urls import PathLike, local_path, remote_url


def open_store(
    location: PathLike, number: int | None, verify: bool, *, writable: bool
) -> tuple[Contents, Backing]:
    mirror, scratch = None, None
    with ExitStack() as on_failure:
        if url := remote_url(location):
            remote, scratch = RemoteStore(url), on_failure.enter_context(Scratch())
            directory, loaded = remote_copying.load(remote, scratch.path, number, verify, writable=writable)
            on_failure.callback(directory.close)
            mirror = Mirror(remote, directory, required=True) if writable else None
        else:
            directory = Directory(local_path(location), writable=writable)
            on_failure.callback(directory.close)
            loaded = loading.load(directory, number, verify, directory.path / SEGMENTS if writable else "")
        backing = Backing(directory, loaded, writable=writable, mirror=mirror, scratch=scratch)
        on_failure.pop_all()
    return loaded.contents, backing
