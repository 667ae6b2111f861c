"""POSIX shared memory objects, for a system without Linux's memfd. Linux has them too, and tests them."""

import os
import secrets
import sys

HAS_MEMFD = sys.platform == "linux"

# macOS lets an object be sized only once. Only the pages that are written take memory.
_BYTES = 1 << 38


def create() -> int:
    """The descriptor of zeros that have no name, and so go with their last user."""
    # `SharedMemory`, which wraps this, would start a process and map the whole object.
    import _posixshmem  # type: ignore[import-not-found]

    name = f"/replaydb-{secrets.token_hex(10)}"  # macOS takes 31 characters.
    descriptor: int = _posixshmem.shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        _posixshmem.shm_unlink(name)
        os.ftruncate(descriptor, _BYTES)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
