"""Makes engines: in memory, or on a store that is opened or created."""

from typing import Any

from msgspec.structs import replace

from replaydb._engine import options
from replaydb._engine.engine import Engine
from replaydb._engine.episodes import end_flagged_episodes
from replaydb._store.contents import Contents
from replaydb._store.format.manifest import DEFAULT_PRIORITIES, ChoiceRecord, Identity, Options
from replaydb._store.local.loading import Loaded
from replaydb._store.opening import copy_to_read, open_store
from replaydb._store.remote.urls import PathLike, local_path, remote_url
from replaydb._values import as_count, as_flag


def create(
    given: Options,
    path: PathLike | None = None,
    *,
    seed: int | None = None,
    keep_given: bool = False,
    save_on_close: bool | None = None,
    verify: bool = True,
    mirror: PathLike | None = None,
    checkpoint: int | None = None,
) -> Engine:
    """As `Buffer`. `keep_given`: the options' `keep` wins over a store's."""
    number, verify = _checked_number(checkpoint), as_flag(verify, "verify")
    save_on_close = None if save_on_close is None else as_flag(save_on_close, "save_on_close")
    fresh = Contents(given)
    fresh.reseed(seed)
    if path is None:
        if mirror is not None:
            raise ValueError("a mirror copies a local store: pass a path too, or use buf.save(url)")
        if number is not None:
            raise ValueError("a buffer without a path has no checkpoints: pass the store's path too")
        fresh.configure(completed(given))
        return Engine(fresh)

    def apply_arguments(loaded: Loaded) -> None:
        contents = loaded.contents
        merged = completed(options.reconciled(contents, given, keep_given))
        contents.table.version += merged != contents.options
        if loaded.manifest is None:
            contents.drawer, contents.lottery = fresh.drawer, None
        if merged != contents.options or loaded.manifest is None:
            contents.configure(merged, sampler_changed=merged.sampler != contents.options.sampler)

    new = Identity(fresh.store_id, completed(given)) if number is None else None
    opened = open_store(
        local_path(path), number, verify, writable=True, mirror=mirror, create=new, adjust=apply_arguments
    )
    end_flagged_episodes(opened[0].table)
    return Engine(*opened, save_on_close=save_on_close)


def reopen(
    path: PathLike,
    *,
    checkpoint: int | None = None,
    readonly: bool = False,
    verify: bool = True,
    mirror: PathLike | None = None,
) -> Engine:
    """As `replaydb.open`."""
    number, readonly = _checked_number(checkpoint), as_flag(readonly, "readonly")
    verify = as_flag(verify, "verify")
    if readonly and mirror is not None:
        path, mirror = copy_to_read(local_path(path), mirror, number), None
    engine = Engine(
        *open_store(path, number, verify, writable=not readonly, mirror=mirror), readonly=readonly
    )
    end_flagged_episodes(engine.table)
    engine.checkpoints.url = remote_url(path)
    return engine


def completed(given: Options) -> Options:
    """Eviction by priority has them kept, whatever the sampler."""
    if given.evict != "lowest_priority" or given.sampler is not None:
        return given
    return replace(given, sampler=DEFAULT_PRIORITIES, choice=given.choice or ChoiceRecord("Uniform"))


def _checked_number(checkpoint: Any) -> int | None:
    return None if checkpoint is None else as_count(checkpoint, "a checkpoint's number", 0)
