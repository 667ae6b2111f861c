"""Runs a store on a small file system, with more and more room left on it."""

import errno
import logging
import os
import shutil
from collections import Counter
from pathlib import Path

import replaydb as rdb
from replaydb import maintenance
from tests.buffer.support import files, tuned
from tests.store.support import assert_tidy, assert_whole, grow, rows

SIZES = {"MAX_BLOCK_BYTES": 1 << 12, "SPILL_BYTES": 1 << 15, "SIDE_BYTES": 0}


def leave_room(root, size):
    free = os.statvfs(root)
    (root / "ballast").write_bytes(bytes(max(free.f_bavail * free.f_frsize - size, 0)))


def fill_and_free(root):
    logging.disable()
    root, counts = Path(root), Counter()
    path = root / "store"

    def attempt(name, call):
        try:
            call()
        except OSError as error:
            assert error.errno == errno.ENOSPC, error
            counts[name] += 1
            return False
        return True

    def open_buffer():
        return rdb.Buffer(2000, path, sampler=rdb.Prioritized(), keep=1)

    leave_room(root, 0)
    attempt("create", open_buffer)
    (root / "ballast").unlink()
    for room in range(0, 160 << 10, 8 << 10):
        with tuned(SIZES), open_buffer() as buf:
            last, added = grow(buf, 100), 100
            leave_room(root, room)
            while added < 900 and attempt("extend", lambda at=added: buf.extend(rows(at, at + 50))):
                added += 50
            assert len(buf) == added
            if attempt("checkpoint", lambda at=added: buf.checkpoint({"added": at})):
                last = buf.checkpoints[-1]
            attempt("save", lambda: buf.save(root / "copy"))
            with rdb.open(path, readonly=True) as reader:
                assert reader.meta == last.meta
                assert_whole(reader)

            (root / "ballast").unlink()
            grow(buf, 100)
            assert_whole(buf)
            buf.save(root / "copy")
        for store in (path, root / "copy"):
            assert maintenance.verify(store).ok
            assert_tidy(files(store))
        leave_room(root, 0)
        with open_buffer() as buf:  # Resuming needs no room.
            assert_whole(buf)
        (root / "ballast").unlink()
        shutil.rmtree(path)
        shutil.rmtree(root / "copy")
    assert counts.keys() == {"create", "extend", "checkpoint", "save"}
    print(f"refused for lack of room: {dict(counts)}")
