"""A `Buffer`'s calls that keep it, and the agent with it."""

from concurrent.futures import Future
from typing import Any, TypeVar

from replaydb._engine.engine import Engine
from replaydb._engine.subsets import save_subset
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.remote.urls import PathLike, local_path, remote_url
from replaydb._values import as_count, as_flag, as_seconds

_Template = TypeVar("_Template")


class Saving:
    _engine: Engine

    def track(self, /, **objects: Any) -> bool:
        """Restores these objects in place from the latest checkpoint, and saves them in every later one.

        Returns whether the checkpoint had any of them. If one no longer fits its saved state, that is a
        `SchemaError`, and none is changed. From now on `close` saves nothing unless it is told to.

        Args:
            objects: Anything with `state_dict` and `load_state_dict`; Flax NNX objects; tensors and NumPy
                arrays; NumPy's, Python's and torch's generators; the modules `random`, `numpy.random` and
                `torch`; and dicts and lists of all these, of plain data and of JAX pytrees. None is skipped.
        """
        return self._engine.checkpoints.track(objects)

    def untrack(self, *names: str) -> None:
        """Leaves these objects out of later checkpoints, and with them any state saved under their names."""
        self._engine.checkpoints.untrack(names)

    def restore(self, template: _Template) -> _Template:
        """`meta` in the template's types, such as a pytree of JAX arrays; or the template, if there is none.

        The template is not changed. Where its structure, shapes or dtypes differ, that is a `SchemaError`.
        """
        restored: _Template = self._engine.checkpoints.restore(template)
        return restored

    @property
    def meta(self) -> Any:
        """The meta of the checkpoint that was loaded or written last; `{}` if there is none.

        A run that reads it is taken to resume from it: see `close`.
        """
        return self._engine.checkpoints.meta_to_resume()

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The kept checkpoints, oldest first."""
        return self._engine.checkpoints.kept()

    def checkpoint(self, meta: Any = None, *, pin: bool = False) -> Checkpoint:
        """Saves the rows, the random state, tracked objects and `meta` in one commit, durable on return.

        `meta` is plain data, arrays included. A pinned checkpoint is outside `keep` until `unpin`.
        """
        checkpoints, pin = self._engine.checkpoints, as_flag(pin, "pin")
        return checkpoints.write(checkpoints.encode(meta), pin)

    def checkpoint_async(self, meta: Any = None, *, pin: bool = False) -> Future[Checkpoint]:
        """Like `checkpoint`, of the state as of this call, but written while training goes on.

        A failure is raised by the future and, if nobody asked it, by the next checkpoint or `close`.
        """
        checkpoints, pin = self._engine.checkpoints, as_flag(pin, "pin")
        return checkpoints.begin(checkpoints.encode(meta), pin)

    def unpin(self, number: int) -> None:
        """Lets `keep` apply to a pinned checkpoint again."""
        self._engine.checkpoints.unpin(as_count(number, "a checkpoint's number"))

    def wait_for_mirror(self, timeout: float | None = None) -> None:
        """Blocks until the mirror has every checkpoint asked for so far. Other threads may go on meanwhile.

        Raises `RemoteError` if the upload fails, and `TimeoutError` after `timeout` seconds.
        """
        self._engine.checkpoints.wait_for_mirror(as_seconds(timeout, "timeout"))

    def save(
        self,
        path: PathLike,
        *,
        rows: int | None = None,
        meta: Any = None,
        overwrite: bool = False,
        pin: bool = False,
    ) -> Checkpoint:
        """Adds a self-contained copy to the store at `path` as a checkpoint, writing only what it lacks.

        Args:
            rows: Save a random subset of this many rows, or all if there are fewer, and no tracked objects.
            meta: By default, this buffer's `meta` if no row has changed since that was saved.
            overwrite: Allow `path` to hold another buffer's store, whose checkpoints then age out.
        """
        target = remote_url(path) or local_path(path)
        overwrite, pin = as_flag(overwrite, "overwrite"), as_flag(pin, "pin")
        if rows is None:
            return self._engine.checkpoints.copy_to(target, meta, overwrite, pin)
        rows = as_count(rows, "rows", 0)
        return save_subset(self._engine, self._engine.ids, target, rows, meta, overwrite, pin)

    def close(self, *, save: bool | None = None) -> None:
        """Finishes checkpoints in flight, saves unsaved changes as `save_on_close` says, and frees the store.

        By default it leaves out, with a logged warning, changes that would not match the agent: if it
        tracks objects, if the latest checkpoint has meta, or if the run read `meta` before them and then
        sampled or met an exception. `save=True` saves them, with the tracked objects as they are, and the
        random state of a run that only sampled.

        If that last checkpoint fails, the buffer stays open: make room and close again, or pass `save=False`.
        """
        self._engine.checkpoints.close(None if save is None else as_flag(save, "save"))
