"""The known formats, and which of them a source is in."""

import inspect
from collections.abc import Collection
from pathlib import Path

from replaydb._store.disk.layout import IDENTITY
from replaydb.formats import _npz
from replaydb.formats._datasets import (
    aloha,
    cpprb,
    d3rlpy,
    d4rl,
    diffusion_policy,
    dopamine,
    dopamine_jax,
    dreamer,
    her,
    imitation,
    lerobot,
    maniskill,
    minari,
    ogbench,
    pickles,
    rlds,
    robomimic,
    sb3,
    tianshou,
    torchrl,
)
from replaydb.formats._legacy import hdf5_items, mtrl, multi_agent, multi_env, replay_memory
from replaydb.formats._shapes.advice import listing
from replaydb.formats._shapes.home_made import SHAPE_OPTIONS, home_made
from replaydb.formats._source import FormatError, Importer, warn
from replaydb.formats._trees.npy import npy_files
from replaydb.formats._trees.zarr import is_zarr

_ALL: list[Importer] = [
    d4rl.IMPORTER,
    minari.IMPORTER,
    lerobot.IMPORTER,
    _npz.IMPORTER,
    home_made("npy", "a .npy file, or a folder with one for each field", lambda path: bool(npy_files(path))),
    home_made("zarr", "a zarr group, as a folder or zipped", is_zarr),
    robomimic.IMPORTER,
    maniskill.IMPORTER,
    diffusion_policy.IMPORTER,
    aloha.IMPORTER,
    dreamer.DRQ,
    dreamer.DREAMER,
    rlds.IMPORTER,
    ogbench.IMPORTER,
    imitation.IMPORTER,
    her.IMPORTER,
    d3rlpy.IMPORTER,
    sb3.IMPORTER,
    tianshou.IMPORTER,
    cpprb.IMPORTER,
    torchrl.IMPORTER,
    dopamine.IMPORTER,
    dopamine_jax.IMPORTER,
    pickles.EPISODES,
    pickles.STEPS,
    hdf5_items.IMPORTER,
    mtrl.IMPORTER,
    multi_agent.IMPORTER,
    multi_env.IMPORTER,
    replay_memory.IMPORTER,
]


IMPORTERS = {importer.name: importer for importer in _ALL}

FORMATS = tuple(IMPORTERS)
"""The names that `import_from` takes as `format`."""

# Where the classes of `replaydb.compat` save, under the folder that the original wrote to.
_DROP_IN_STORES = ("replaydb", "[0-9]*/replaydb", "buffer/*/replaydb", "replay_memory-*.replaydb-*")


def own_options(importer: Importer) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(importer.open).parameters.items())[1:])


def check_format(format: str | None) -> None:
    if format is not None and not (isinstance(format, str) and format in IMPORTERS):
        raise FormatError(f"Unknown format {format!r}. The formats are: {', '.join(IMPORTERS)}.")


def find_importer(source: Path, format: str | None, options: Collection[str] = ()) -> Importer | None:
    """The importer named `format`, or the only one that recognises `source`.

    Options that describe a file's shape rule out the formats that have a shape of their own.
    """
    candidates = list(IMPORTERS.values()) if format is None else [IMPORTERS[format]]
    shape = set(SHAPE_OPTIONS) & set(options)
    special = [own for own in candidates if not own.general]
    matches = _recognising(source, [own for own in special if shape <= own_options(own).keys()])
    matches = matches or _recognising(source, [own for own in candidates if own.general])[:1]
    matches = matches or (_recognising(source, special) if shape and (format or source.is_file()) else [])
    if len(matches) > 1:
        names = ", ".join(importer.name for importer in matches)
        raise FormatError(f"{source} holds several formats ({names}). Choose one with format= (--format).")
    if matches and (saved := _drop_in_saves(source)):
        warn(f"Only the original's files are imported, and they may be out of date. {saved}")
    return matches[0] if matches else None


def _recognising(source: Path, importers: list[Importer]) -> list[Importer]:
    return [importer for importer in importers if importer.detect(source)]


def check_is_no_store(source: Path, format: str | None) -> None:
    if (source / IDENTITY).is_file():
        raise FormatError(f"{source} is already a replaydb store. Open it with replaydb.open().")
    if format is None and (saved := _drop_in_saves(source)):
        raise FormatError(f"{source} needs no import. {saved}")


def unknown(source: Path, format: str | None) -> FormatError:
    candidates = IMPORTERS.values() if format is None else [IMPORTERS[format]]
    looked_for = "".join(f"\n  {importer.name}: {importer.looks_for}" for importer in candidates)
    verdict = "in no known format" if format is None else f"not in the format {format!r}"
    return FormatError(f"{source} is {verdict}.{listing(source)}\nLooked for:{looked_for}")


def _drop_in_saves(source: Path) -> str | None:
    """A sentence that names the newest store that a drop-in class saved in `source`, if there is one."""
    found = [path for pattern in _DROP_IN_STORES for path in source.glob(f"{pattern}/{IDENTITY}")]
    if not found:
        return None
    newest = max(found, key=lambda path: path.stat().st_mtime_ns).parent
    return f"What replaydb has saved there is in {newest}: open it with replaydb.open()."
