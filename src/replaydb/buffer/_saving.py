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
        """Restores objects in place from the latest checkpoint, and saves them in every later one.

        Build your agent as for a new run, and then track it. From then on `Buffer.close` saves nothing unless
        it is told to. These can be tracked, since they can be changed in place:

        - anything with `state_dict` and `load_state_dict`, such as a torch module or optimizer;
        - a module, optimizer or `Rngs` of Flax NNX, whose `nnx.state` is saved;
        - a torch tensor or a NumPy array;
        - a random generator of NumPy's, Python's or torch's;
        - the modules `random`, `numpy.random` and `torch`, for their global random state. For `torch`, that
          of each GPU in use is saved too;
        - a dict, list, deque or set of any of these, of plain data and of JAX pytrees;
        - None, which is skipped, so that an optional part needs no `if`.

        Nothing is pickled. Dtypes come back as they were, bfloat16 included. A value goes to the device of
        the one that it replaces, or else to the device that it was on, if this machine has that.

        Args:
            **objects: Each under the name by which it is saved.

        Returns:
            Whether the latest checkpoint had any of them, and so whether the run has resumed.

        Raises:
            SchemaError: An object no longer fits its saved state. The message names the key, and no object is
                changed.

        Examples:
            >>> for run in range(2):
            ...     progress = {"step": 0}
            ...     with rdb.Buffer(1000, "runs/replay") as buf:
            ...         print(buf.track(progress=progress), progress)
            ...         progress["step"] += 100
            ...         saved = buf.checkpoint()
            False {'step': 0}
            True {'step': 100}
        """
        return self._engine.checkpoints.track(objects)

    def untrack(self, *names: str) -> None:
        """Leaves the objects with these `names` out of later checkpoints, and any state saved under them."""
        self._engine.checkpoints.untrack(names)

    def restore(self, template: _Template) -> _Template:
        """Gives `Buffer.meta` back in the types, dtypes and devices of a template.

        Use it for what cannot be changed in place, and so cannot be tracked, such as a pytree of JAX arrays.

        Args:
            template: The values with which a new run begins. It is not changed.

        Returns:
            The saved values in the template's form; or the template itself, if there is no meta.

        Raises:
            SchemaError: The template's structure, shapes or dtypes differ from those that were saved.

        Examples:
            >>> for run in range(2):
            ...     with rdb.Buffer(1000, "runs/replay") as buf:
            ...         weights, step = buf.restore((np.zeros(2), 0))
            ...         print(weights, step)
            ...         saved = buf.checkpoint((weights + 1, step + 100))
            [0. 0.] 0
            [1. 1.] 100
        """
        restored: _Template = self._engine.checkpoints.restore(template)
        return restored

    @property
    def meta(self) -> Any:
        """The meta of the checkpoint that was loaded or written last; `{}` if there is none.

        A run that reads it is taken to resume from it, which changes what `Buffer.close` saves.

        Tensors come back as NumPy arrays, with float32 for floats that NumPy lacks. So a buffer warns once
        when a checkpoint's meta has tensors, unless the program has called `Buffer.restore`.
        """
        return self._engine.checkpoints.meta_to_resume()

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Each `Checkpoint` that is kept, oldest first."""
        return self._engine.checkpoints.kept()

    def checkpoint(self, meta: Any = None, *, pin: bool = False) -> Checkpoint:
        """Saves the rows, the random state, the tracked objects and `meta` in one atomic commit.

        Of the rows, it writes only what has changed. Once it returns, the checkpoint survives a kill or a
        power cut.

        Args:
            meta: Anything that an object `Field` can hold, such as `{"step": 1000}`. `Buffer.meta` and
                `Buffer.restore` give it back.
            pin: Keeps this checkpoint whatever `keep` says, until `Buffer.unpin`.

        Raises:
            SchemaError: `meta` holds something that could not be read back.
            OSError: The disk is full or failing. The previous checkpoint stands.

        Examples:
            >>> with rdb.Buffer(1000, "runs/replay") as buf:
            ...     row_id = buf.add(reward=1.0)
            ...     saved = buf.checkpoint({"step": 1})
            >>> saved.number, saved.rows, saved.meta
            (1, 1, {'step': 1})
        """
        checkpoints, pin = self._engine.checkpoints, as_flag(pin, "pin")
        return checkpoints.write(checkpoints.encode(meta), pin)

    def checkpoint_async(self, meta: Any = None, *, pin: bool = False) -> Future[Checkpoint]:
        """As `Buffer.checkpoint`, but it is written in the background while training goes on.

        It holds the state as of this call. The result is a `Future` of the `Checkpoint`. The future raises
        any failure. If nobody asks it, the next checkpoint or `close` raises the failure instead.
        """
        checkpoints, pin = self._engine.checkpoints, as_flag(pin, "pin")
        return checkpoints.begin(checkpoints.encode(meta), pin)

    def unpin(self, number: int) -> None:
        """Lets `keep` apply again to the pinned checkpoint with this `number`."""
        self._engine.checkpoints.unpin(as_count(number, "a checkpoint's number"))

    def wait_for_mirror(self, timeout: float | None = None) -> None:
        """Blocks until the mirror has every checkpoint asked for so far. Other threads may go on meanwhile.

        Args:
            timeout: The most seconds to wait. None waits for as long as it takes.

        Raises:
            RemoteError: The upload failed.
            TimeoutError: The time ran out.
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
        """Adds a self-contained copy of the buffer to another store, writing only what that store lacks.

        Args:
            path: A directory or an fsspec URL. The copy becomes a checkpoint there.
            rows: Save only this many rows, chosen at random, or all if there are fewer. Tracked objects are
                then left out.
            meta: By default, this buffer's `meta` if no row has changed since that was saved.
            overwrite: Allow `path` to hold another buffer's store, whose checkpoints then age out.
            pin: Pins the copy's checkpoint.

        Raises:
            StoreError: `path` holds another buffer's store, and `overwrite` is false.

        Examples:
            >>> buf = rdb.Buffer(1000)
            >>> ids = buf.extend(reward=np.zeros(100))
            >>> buf.save("some-rows", rows=10).rows
            10
        """
        target = remote_url(path) or local_path(path)
        overwrite, pin = as_flag(overwrite, "overwrite"), as_flag(pin, "pin")
        if rows is None:
            return self._engine.checkpoints.copy_to(target, meta, overwrite, pin)
        rows = as_count(rows, "rows", 0)
        return save_subset(self._engine, self._engine.ids, target, rows, meta, overwrite, pin)

    def close(self, *, save: bool | None = None) -> None:
        """Finishes any checkpoints in flight, may save what has changed since, and frees the store.

        Suppose that a run resumes its step count from a checkpoint, and later rows were saved without it. It
        would then repeat those steps on top of the rows that they had already added. So what `close` does
        with the changes since the last checkpoint depends on the run. The first case that fits applies:

        1. **The run only sampled.** Nothing is written, so the next opening draws the same batches again.
        2. **It tracks objects, or its latest checkpoint has meta.** The changes are left out, and a warning
        with their count is logged.
        3. **It read `buf.meta` before the changes, and has since sampled or met an exception**, such as
        Ctrl-C. The changes are left out in the same way.
        4. **It read `buf.meta` before the changes, only wrote, and ends normally.** They are saved, with a
        warning that no meta was.
        5. **Any other run**, such as a plain recording, however it ends. They are saved.

        Calling `checkpoint()` without meta cancels an earlier reading of `buf.meta`.

        If nothing has changed, but a file of the newest checkpoint has been removed, `close` writes that
        checkpoint again. If the whole folder has gone, it logs a warning.

        A buffer with a `path` that is garbage-collected, or is still open when the program exits, is treated
        as if `close` had been called after an exception. A failure is then logged, since nothing could catch
        it. The exit waits for a call that another thread is making. A forked child leaves its parent's
        buffers alone. After a kill, or an exit that skips Python's clean-up, only the checkpoints remain.

        Args:
            save: Overrides the cases above, as the buffer's `save_on_close` does. True saves any change, that
                of the random state too, with the latest meta and the tracked objects as they now are. False
                saves nothing, and warns of nothing.

        Raises:
            OSError: The last checkpoint failed. The buffer stays open: make room and close it again, or pass
                `save=False`.
        """
        self._engine.checkpoints.close(None if save is None else as_flag(save, "save"))
