"""Saves some of an engine's rows as a store."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from replaydb._engine import opening, transfer
from replaydb._engine.engine import Engine
from replaydb._engine.options import checked_options
from replaydb._engine.source import Ids
from replaydb._store.disk.scratch import Scratch
from replaydb._store.local.checkpoint import Checkpoint


@contextmanager
def room_for_subset(source: Engine, target: Path | str) -> Iterator[Engine]:
    """An empty engine, to be filled and then copied to `target`."""
    with ExitStack() as stack:
        staging = None
        if source.checkpoints.path is not None:  # The subset too may be larger than memory.
            beside = next(filter(Path.is_dir, target.parents)) if isinstance(target, Path) else None
            staging = stack.enter_context(Scratch(beside)).path
        options = checked_options(None, sampler=source.contents.options.sampler)
        subset = opening.create(options, staging, save_on_close=False)
        stack.callback(subset.checkpoints.close, False)
        yield subset


def save_subset(
    source: Engine, among: Callable[[], Ids], target: Path | str, rows: int | None, meta: Any,
    overwrite: bool, pin: bool,
) -> Checkpoint:  # fmt: skip
    """That many of the rows `among()` at random, or all of them."""
    if source.checkpoints.is_mirror(target):
        raise ValueError("a subset cannot be saved to the buffer's own mirror: choose another URL")
    with source.checkpoints.copying, source.lock, ExitStack() as stack:
        source.checkpoints.take_in_published()
        subset = stack.enter_context(room_for_subset(source, target))
        ids = among()
        transfer.copy_subset(source, subset, ids if rows is None else transfer.random_ids(source, ids, rows))
        return subset.checkpoints.copy_to(target, meta, overwrite, pin)
