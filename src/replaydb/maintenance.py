"""Checking a store, and copying what is intact out of a damaged one. Neither changes it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from replaydb._engine import transfer
from replaydb._engine.engine import Engine
from replaydb._kernels import STEP_BITS
from replaydb._kernels.table.partition import Partition
from replaydb._store.disk.files import is_within
from replaydb._store.disk.layout import IDENTITY
from replaydb._store.format.manifest import Manifest
from replaydb._store.local import loading
from replaydb._store.local.inventory import Inventory
from replaydb._store.local.salvage import Inspection, Progress, Salvage, salvage
from replaydb._store.remote import urls
from replaydb._store.remote.downloading import downloaded
from replaydb.buffer import Buffer, engine_of
from replaydb.errors import CorruptionError, StoreError
from replaydb.formats._staging import staged_store
from replaydb.sampling.samplers.stored import sampler_of

__all__ = ["Repair", "Verification", "repair", "verify"]


@dataclass(frozen=True)
class Verification:
    """What `verify` found.

    Attributes:
        checkpoints: For each checkpoint's number, None if it opens, or else the reason why it does not.
        problems: A sentence for each thing that is wrong.
        bytes_checked: How much was read.
    """

    checkpoints: dict[int, str | None]
    problems: list[str]
    bytes_checked: int

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems


@dataclass(frozen=True)
class Repair:
    """What `repair` did.

    Attributes:
        checkpoint: The number of the checkpoint that the rows came from.
        rows_kept: How many of its rows are in the new store.
        rows_lost: How many were damaged.
        notes: Sentences that say what was lost.
    """

    checkpoint: int
    rows_kept: int
    rows_lost: int
    notes: list[str]


def verify(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Verification:
    """Checks every byte of every kept checkpoint, as `replaydb verify` does. It changes nothing.

    Args:
        path: The store's directory or URL.
        progress: Is called now and then with the bytes done and the bytes in all.

    Examples:
        >>> from replaydb.maintenance import verify
        >>> with rdb.Buffer(100, "runs/replay") as buf:
        ...     row_id = buf.add(reward=1.0)
        >>> verify("runs/replay").ok
        True
    """
    with _reading(path) as (directory, renamed):
        found = _verify(directory, progress)
    checkpoints = {number: problem and renamed(problem) for number, problem in found.checkpoints.items()}
    return Verification(checkpoints, list(map(renamed, found.problems)), found.bytes_checked)


@contextmanager
def _reading(location: urls.PathLike) -> Iterator[tuple[Inventory, Callable[[str], str]]]:
    """The store or, for a URL, a temporary copy; and what makes a message name the URL instead of that."""
    url = urls.remote_url(location)
    with downloaded(url) if url else nullcontext(urls.local_path(location)) as path:

        def renamed(message: str) -> str:
            return message.replace(str(path), urls.shown(url).rstrip("/")) if url else message

        try:
            yield Inventory.of(path), renamed
        except CorruptionError as error:
            raise type(error)(renamed(str(error))) from None


def _verify(directory: Inventory, progress: Progress | None) -> Verification:
    inspection = Inspection(directory, progress)
    problems = [] if directory.identity else [f"{directory.path / IDENTITY} is damaged or missing"]
    checkpoints: dict[int, str | None] = dict(directory.damaged)
    for number, manifest in directory.manifests.items():
        damage = [inspection.problems[name] for name in manifest.file_names() if name in inspection.problems]
        problem = _problem_opening(directory, manifest, verify=bool(damage))
        if directory.manifest_path(number).exists():  # Or else a live writer has retired it.
            checkpoints[number] = problem
            problems += damage
    problems += filter(None, checkpoints.values())
    return Verification(
        dict(sorted(checkpoints.items())), list(dict.fromkeys(problems)), inspection.bytes_checked
    )


def _problem_opening(directory: Inventory, manifest: Manifest, verify: bool) -> str | None:
    try:
        loading.load_checkpoint(directory, manifest, verify, "")
    except (CorruptionError, OSError) as error:
        return str(error)
    return None


def repair(
    source: str | os.PathLike[str], dest: str | os.PathLike[str], *, progress: Progress | None = None
) -> Repair:
    """Copies what is intact in a damaged store to a new one, as `replaydb repair` does.

    It takes the checkpoint with the most intact rows; of equals, the newest. The rows get new ids. A row that
    was lost leaves a hole in its episode, as if it had been removed.

    Args:
        source: The damaged store's directory or URL. It is not changed.
        dest: A local directory for the new store.
        progress: As for `verify`.
    """
    if urls.remote_url(dest):
        raise StoreError("repair writes a local directory: check that, and then save it to a URL")
    with _reading(source) as (directory, renamed):
        done = _repair(directory, urls.local_path(dest), progress)
    return replace(done, notes=list(map(renamed, done.notes)))


def _repair(directory: Inventory, target: Path, progress: Progress | None) -> Repair:
    if is_within(target, directory.path.resolve()):
        raise StoreError(f"{target} must be a new or empty directory outside the damaged store")
    with staged_store(target) as staging:
        best = _best_salvage(Inspection(directory, progress))
        _write(best, staging)
    notes = best.notes
    if best.manifest.number < directory.highest:
        notes = [
            f"checkpoint {directory.highest} is damaged, so what came after {best.manifest.number} is lost",
            *notes,
        ]
    return Repair(best.manifest.number, best.rows, best.manifest.state.rows - best.rows, notes)


def _best_salvage(inspection: Inspection) -> Salvage:
    best, problems = None, list(inspection.directory.damaged.values())
    for manifest in reversed(inspection.directory.intact()):
        try:
            found = salvage(inspection, manifest)
        except CorruptionError as error:
            problems.append(str(error))
            continue
        if best is None or found.rows > best.rows:
            best = found
        if found.rows == manifest.state.rows:
            break
    if best is None:
        cause = problems[-1] if problems else "it has no checkpoint"
        raise CorruptionError(f"nothing in {inspection.directory.path} can be saved: {cause}")
    return best


def _write(found: Salvage, path: Path) -> None:
    source = Engine(found.contents, readonly=True)
    prefix = None if found.has_stream_names else "repaired-"
    with Buffer(
        None, path, sampler=sampler_of(found.contents.options.sampler), save_on_close=False
    ) as target:
        engine = engine_of(target)
        transfer.adopt_fields(source, engine)
        for partition, kept, words in zip(source.table.partitions, found.kept, found.words, strict=True):
            transfer.copy_rows(source, engine, partition, kept, prefix, words)
            if found.has_stream_names and kept.any():
                _copy_queue_position(partition, engine.table.by_name[partition.name], kept, words)
        transfer.adopt_settings(source, engine)
        engine.checkpoints.write(found.meta, False)


def _copy_queue_position(
    source: Partition, copy: Partition, kept: NDArray[np.bool_], words: NDArray[np.uint32]
) -> None:
    """Row k of `copy` is the k-th that was kept."""
    rows, streams = np.flatnonzero(kept) + source.first, words[kept] >> STEP_BITS
    positions = source.streams.given()
    for index in np.unique(streams).tolist():
        copy.streams.set_given(source.streams.names[index], int(np.searchsorted(rows, positions[index])))
