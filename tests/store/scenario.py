"""A store's whole life on a `Disk`, and what any power cut along the way must leave of it."""

import itertools
import secrets
import shutil
import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store import writer_thread
from replaydb.buffer import engine_of
from tests.buffer.support import files, tuned
from tests.store.disk import Disk, Killed, write_image
from tests.store.support import assert_tidy, fingerprint

STORE, COPY = "runs/replay", "copy"
SIZES = {"MAX_BLOCK_BYTES": 1024, "SPILL_BYTES": 8192, "MIN_SEGMENT_BYTES": 6000, "SMALL_SEGMENT_BYTES": 256}
FIELDS = {"value": rdb.Field(mutable=True), "points": rdb.Field(shape=(None,), compress=True)}


def open_buffer(path, **options):
    options |= {"fields": FIELDS, "sampler": rdb.Prioritized(), "keep": 1, "seed": 0, "save_on_close": False}
    return rdb.Buffer(24, path, **options)


@dataclass
class Promises:
    """What has been promised of one store. An attempt to checkpoint has its count as meta, and tracked."""

    exists: bool = False
    last_returned: int = 0
    pinned: set = field(default_factory=set)
    unpinned: set = field(default_factory=set)


class Scenario:
    """Raises AssertionError if a promise is broken. `counts` says how much was tried."""

    def __init__(self, root, counts: Counter, fault=None, ignored_sync=None, cut_everywhere=False):
        self.root, self.counts, self.fault = root, counts, fault
        self.promises, self.attempts = {STORE: Promises(), COPY: Promises()}, {}
        self.agent, self.sweeps = {}, 0
        self.buf, self.starts, self._seen = None, {}, set()
        after_change = self.cut_power if cut_everywhere else lambda: None
        self.disk = Disk(root / "live", fault, ignored_sync, lambda: self._in_scope() and after_change())

    def _in_scope(self):
        return self.fault is None or self.disk.struck

    def steps(self):
        return [
            ("create", self.open),
            ("first rows", lambda: self.extend(2, "rare")),
            ("checkpoint", lambda: self.checkpoint(pin=True)),
            ("spill", lambda: [self.extend(10) for _ in range(3)]),
            ("checkpoint spilled rows", self.checkpoint),
            ("save", self.save),
            ("unpin", self.unpin),
            ("evict", lambda: [self.extend(12) for _ in range(2)]),
            ("compact and clean up", self.checkpoint),
            ("save again", self.save),
            ("unsaved rows", lambda: [self.extend(10) for _ in range(4)]),
            ("close", self.close),
            ("resume", self.open),
            ("checkpoint after resuming", self.checkpoint),
            ("become a reservoir", lambda: self.open(evict="reservoir")),
            ("curate", self.curate),
            ("checkpoint the new records", self.checkpoint),
            ("sweep", self.sweep),
            ("refuse rows", lambda: [self.extend(12) for _ in range(3)]),
            ("checkpoint moved rows", self.checkpoint),
            ("save curated rows", self.save),
        ]

    def run(self):
        (self.root / "live").mkdir(parents=True)
        tokens = itertools.count()
        with self.disk.installed(), tuned(SIZES), pytest.MonkeyPatch.context() as patch:
            # Jobs then run on this thread, so that each run makes the same calls in the same order.
            patch.setattr(writer_thread, "_exiting", True)
            patch.setattr(secrets, "token_hex", lambda size: f"{next(tokens):0{2 * size}x}")
            try:
                self._run_steps()
            finally:
                self.disk.recover()
                self.close()
                shutil.rmtree(self.root)
        return self

    def _run_steps(self):
        for name, step in self.steps():
            self.starts[name] = len(self.disk.calls)
            try:
                step()
            except (OSError, Killed) as error:
                assert self.disk.struck and self.fault[1] != "short write", error
                self.counts["calls that raised"] += 1
                self.cut_power()
                self.disk.recover()
                if isinstance(error, Killed):
                    self.restart()
                    self.cut_power()
                step()
            self.disk.recover()
            if self._in_scope():
                self.cut_power()
            if self.disk.struck:
                break
        self.starts["end"] = len(self.disk.calls)
        if self.buf is None:
            self.open()
        self.extend(3)
        self.checkpoint()
        self.cut_power()
        self.close()
        self.open()
        assert_tidy(files(self.root / "live" / STORE))

    def open(self, **options):
        self.close()
        self.buf = open_buffer(self.root / "live" / STORE)
        promises = self.promises[STORE]
        self._assert_kept(self.buf, promises)
        if options:
            self.close()
            self.buf = open_buffer(self.root / "live" / STORE, **options)
        self.buf.track(agent=self.agent)
        promises.exists, promises.last_returned = True, self.buf.meta.get("attempt", 0)

    def close(self):
        buf, self.buf = self.buf, None
        if buf is not None:
            buf.close()

    def restart(self):
        if self.buf is not None:
            self.buf._engine.checkpoints.backing.directory.close()  # A kill only drops the lock.
        self.buf = None
        self.open()

    def extend(self, count, partition="busy"):
        buf, before = self.buf, fingerprint(self.buf)
        chance = np.random.default_rng(buf.stats()["added"])
        try:
            ids = buf.extend(
                obs=chance.random((count, 60)),
                value=chance.random(count),
                points=[chance.random(size) for size in chance.integers(0, 4, count)],
                partition=partition,
            )
        except OSError:
            assert fingerprint(buf) == before
            raise
        buf.update_priorities(ids[::3], chance.random(len(ids[::3])))
        buf.update(buf.ids()[:2], value=chance.random(2))

    def curate(self):
        buf = self.buf
        buf.add_field("score", np.float32([1, 2]))
        buf.make_mutable("points")
        buf.end_episode(partition="busy", attrs={"task": "lift", "goal": np.arange(3)})
        buf.update(buf.ids()[5:7], score=[3, 4], points=[[5.0], []])
        buf.remove(buf.ids()[3:5])

    def sweep(self):
        busy = engine_of(self.buf).table.by_name["busy"]
        end, ids = busy.end, self.buf.ids("busy")
        self.buf.annotate(ids[0], grade=0.5)
        self.buf.remove(ids[1:-2])
        self.sweeps += busy.first >= end

    def _attempt(self, where, write):
        attempt = self.agent["attempt"] = len(self.attempts) + 1
        self.attempts[attempt] = fingerprint(self.buf)
        try:
            written = write({"attempt": attempt})
        finally:
            assert fingerprint(self.buf) == self.attempts[attempt]
        promises = self.promises[where]
        promises.exists, promises.last_returned = True, attempt
        if written.pinned:
            promises.pinned.add(written.number)

    def checkpoint(self, pin=False):
        self._attempt(STORE, lambda meta: self.buf.checkpoint(meta, pin=pin))

    def save(self):
        self._attempt(COPY, lambda meta: self.buf.save(self.root / "live" / COPY, meta=meta))

    def unpin(self):
        promises = self.promises[STORE]
        promises.pinned.clear()
        for found in self.buf.checkpoints:
            if found.pinned:
                self.buf.unpin(found.number)
                promises.unpinned.add(found.number)

    def cut_power(self):
        for image in self.disk.power_cuts():
            for where, promises in self.promises.items():
                part = {k: v for k, v in image.items() if k.split("/")[0] == where.split("/")[0]}
                if (key := (where, frozenset(part.items()), repr(promises))) not in self._seen:
                    self._seen.add(key)
                    self._check_image(part, where, promises)

    def _check_image(self, image, where, promises):
        if not image and not promises.exists:
            return
        self.counts["power cuts"] += 1
        write_image(image, root := self.root / "cut")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter(
                    "error", RuntimeWarning
                )  # Falling back means that something was damaged.
                if promises.exists:
                    assert maintenance.verify(root / where).problems == []
                with open_buffer(root / where) as buf:
                    self._assert_kept(buf, promises)
        except (rdb.ReplayError, OSError, RuntimeWarning) as error:
            raise AssertionError(f"after a power cut: {error}") from error
        finally:
            shutil.rmtree(root)

    def _assert_kept(self, buf, promises):
        attempt = buf.meta.get("attempt", 0)
        assert attempt >= promises.last_returned
        if attempt:
            assert fingerprint(buf) == self.attempts[attempt]
            agent = {"attempt": 0}
            assert buf.track(agent=agent) and agent == {"attempt": attempt}
        else:
            assert len(buf) == 0
        pinned = {found.number for found in buf.checkpoints if found.pinned}
        assert promises.pinned <= pinned and not promises.unpinned & pinned
