"""The known formats, and which of them a source is in."""

import dataclasses
import functools
import inspect
from pathlib import Path
from typing import Any

from replaydb._store.disk.layout import IDENTITY
from replaydb._values import as_count, as_flag
from replaydb.formats import _npz
from replaydb.formats._datasets import d4rl, minari
from replaydb.formats._legacy import hdf5_items, mtrl, multi_agent, multi_env, replay_memory
from replaydb.formats._source import FormatError, Importer, warn

_ALL: list[Importer] = [
    d4rl.IMPORTER,
    minari.IMPORTER,
    _npz.IMPORTER,
    hdf5_items.IMPORTER,
    mtrl.IMPORTER,
    multi_agent.IMPORTER,
    multi_env.IMPORTER,
    replay_memory.IMPORTER,
]


def _with_checked_options(importer: Importer) -> Importer:
    """An option whose default is True or False is a flag."""
    parameters = inspect.signature(importer.open).parameters
    flags = {name for name, parameter in parameters.items() if isinstance(parameter.default, bool)}

    @functools.wraps(importer.open)
    def open_checked(source: Path, **options: Any) -> Any:
        for name in options.keys() & flags:
            options[name] = as_flag(options[name], name)
        if options.get("max_episode_steps") is not None:
            options["max_episode_steps"] = as_count(options["max_episode_steps"], "max_episode_steps")
        return importer.open(source, **options)

    return dataclasses.replace(importer, open=open_checked)


IMPORTERS = {importer.name: _with_checked_options(importer) for importer in _ALL}

FORMATS = tuple(IMPORTERS)
"""The names that `import_from` takes as `format`."""

# Where the classes of `replaydb.compat` save, under the folder that the original wrote to.
_DROP_IN_STORES = ("replaydb", "[0-9]*/replaydb", "buffer/*/replaydb", "replay_memory-*.replaydb-*")


def find_importer(source: Path, format: str | None) -> Importer:
    """The importer named `format`, or the only one that recognises `source`."""
    if format is not None and not (isinstance(format, str) and format in IMPORTERS):
        raise FormatError(f"Unknown format {format!r}. The formats are: {', '.join(IMPORTERS)}.")
    candidates = list(IMPORTERS.values()) if format is None else [IMPORTERS[format]]
    matches = [importer for importer in candidates if importer.detect(source)]
    saved = _drop_in_saves(source)
    if len(matches) == 1:
        if saved:
            warn(f"Only the original's files are imported, and they may be out of date. {saved}")
        return matches[0]
    if matches:
        names = ", ".join(importer.name for importer in matches)
        raise FormatError(f"{source} holds several formats ({names}). Choose one with format= (--format).")
    if (source / IDENTITY).is_file():
        raise FormatError(f"{source} is already a replaydb store. Open it with replaydb.open().")
    if saved and format is None:
        raise FormatError(f"{source} needs no import. {saved}")
    looked_for = "".join(f"\n  {importer.name}: {importer.looks_for}" for importer in candidates)
    verdict = "in no known format" if format is None else f"not in the format {format!r}"
    raise FormatError(f"{source} is {verdict}. Looked for:{looked_for}")


def _drop_in_saves(source: Path) -> str | None:
    """A sentence that names the newest store that a drop-in class saved in `source`, if there is one."""
    found = [path for pattern in _DROP_IN_STORES for path in source.glob(f"{pattern}/{IDENTITY}")]
    if not found:
        return None
    newest = max(found, key=lambda path: path.stat().st_mtime_ns).parent
    return f"What replaydb has saved there is in {newest}: open it with replaydb.open()."
