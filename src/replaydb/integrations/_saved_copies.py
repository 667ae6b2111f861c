"""A buffer as the files of a saved copy, for libraries that save to one pickle or state dict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import replaydb as rdb
from replaydb._store.disk.scratch import Scratch


def files_of(buffer: rdb.Buffer, meta: Any = None) -> dict[str, bytes]:
    with Scratch() as scratch:
        buffer.save(folder := scratch.path, meta=meta)
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def unpack(files: Mapping[str, bytes | memoryview], folder: Path) -> None:
    for name, content in files.items():
        if Path(name).anchor or ".." in Path(name).parts:
            raise rdb.CorruptionError(f"the saved buffer names a file outside itself: {name!r}")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
