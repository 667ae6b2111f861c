"""Runs a store on a small file system, with more and more room left on it."""

import errno
import logging
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np

import replaydb as rdb
from replaydb import maintenance
from tests.buffer.support import files, tuned
from tests.store import curating
from tests.store.support import assert_tidy, assert_whole, fingerprint, grow, rows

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


def fill_while_curating(root):
    """A call that is refused changes nothing, and a removal needs no room for its sweep."""
    root, counts = Path(root), Counter()
    calls = {
        "annotate": lambda buf: buf.annotate(buf.ids()[::9], task="lift" * 999),
        "add_field": lambda buf: buf.add_field("latent", np.ones(9)),
        "make_mutable": lambda buf: buf.make_mutable("frames"),
        "extend": lambda buf: buf.extend(curating.rows_at(np.arange(9000, 9300)), stream="late"),
        "remove": lambda buf: buf.remove(buf.ids()[1::2]),
        "checkpoint": lambda buf: buf.checkpoint() if buf.path else None,
    }
    for room in range(0, 400 << 10, 40 << 10):
        twin = curating.Run(curating.open_buffer(None, 500), 300).play_to(2).buf
        with tuned(SIZES), curating.open_buffer(root / "store", 500, keep=1) as buf:
            curating.Run(buf, 300).play_to(2), buf.checkpoint()
            saved = fingerprint(buf)
            leave_room(root, room)
            for name, call in calls.items():
                try:
                    call(buf)
                except OSError as error:
                    assert error.errno == errno.ENOSPC, error
                    counts[name] += 1
                else:
                    call(twin)
                    saved = fingerprint(twin) if name == "checkpoint" else saved
            (root / "ballast").unlink()
            assert fingerprint(buf) == fingerprint(twin)
            with rdb.open(root / "store", readonly=True) as reader:
                assert fingerprint(reader) == saved
            buf.checkpoint()
        with rdb.open(root / "store") as buf:
            assert fingerprint(buf) == fingerprint(twin)
        assert_tidy(files(root / "store"))
        shutil.rmtree(root / "store")
    assert "checkpoint" in counts and "remove" not in counts, counts
    print(f"curated, and refused for lack of room: {dict(counts)}")
