"""A buffer's contents as plain bytes, from which another process, or this one, makes its own copy."""

import uuid
from typing import cast

from msgspec.structs import replace

from replaydb._kernels.memory.arena import Region
from replaydb._kernels.memory.log import Log
from replaydb._store.contents import Contents, Snapshot
from replaydb._store.format import manifest
from replaydb._store.format.manifest import Manifest
from replaydb._store.local import loading
from replaydb.errors import CorruptionError

# A manifest, which says what a reader must know, and by log number its live bytes in pieces of whole records.
Pickled = tuple[bytes, dict[int, list[bytes]]]

_WHERE = "the pickled buffer"


def pickled(snapshot: Snapshot) -> Pickled:
    described = Manifest(
        number=0, time=0.0, pinned=False, state=snapshot.state, segments={}, meta=None, merge_credit=0
    )
    logs = {number: list(map(bytes, log.read(log.start, log.end))) for number, log in snapshot.logs.items()}
    return manifest.encode(described), logs


def unpickled(data: Pickled) -> Contents:
    """As a store of its own, so that its `save` cannot age out the original's checkpoints."""
    described, pieces = data
    state = replace(manifest.decode(described, Manifest, _WHERE).state, store=uuid.uuid4().hex)
    contents = loading.restore(state, "", _WHERE)
    for number, log in contents.logs().items():
        if sum(map(len, pieces.get(number, ()))) != log.end - log.start:
            raise CorruptionError(f"{_WHERE} is damaged: it does not hold the bytes that it needs")
        at = log.start
        for piece in pieces.get(number, ()):
            # Only a log can ask for a block. Where that is longer than the piece, the next takes over.
            writer = Log(contents.table.arena)
            writer.write(piece)
            log.place(at, cast(Region, writer.read(0, len(piece))[0].obj))
            at += len(piece)
    loading.finish(contents, state, _WHERE)
    return contents
