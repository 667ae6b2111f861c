"""A format 1 store stays as it is until it takes a checkpoint, and loses nothing by that."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
from xxhash import xxh3_64_hexdigest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store import writer_thread
from replaydb._store.format import logs
from replaydb._store.format.segment import Segment
from tests import every_field
from tests.buffer.support import files
from tests.store.disk import Disk, Killed, write_image
from tests.store.support import SCALE, kept
from tests.test_golden import assert_same

GOLDEN = Path(__file__).parents[1] / "golden/v1"
REMOVED = [22, 55, *range(20, 84, 3)]


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "store")


def formats(store):
    """By checkpoint, and 0 for the identity. It checks each envelope as the format's page describes it."""
    found = {}
    for path in [store / "replaydb.json", *store.glob("checkpoints/*.json")]:
        envelope, body = json.loads(path.read_bytes()), path.read_bytes().partition(b',"body":')[2][:-1]
        requires = json.dumps(envelope["requires"], separators=",:") if "requires" in envelope else ""
        covered = f"{envelope['format']}{requires}".encode() + body
        assert envelope["checksum"] == xxh3_64_hexdigest(covered)
        assert ("requires" in envelope) == (envelope["format"] == 2) and "format" not in envelope["body"]
        found[int(path.stem) if path.stem.isdigit() else 0] = envelope["format"]
    return found


def held(buf):
    ids = buf.ids()
    return ids.tolist(), buf.get(ids, fields=["i"])["i"].tolist(), buf.priorities(ids).tolist()


def held_at(location, checkpoint=None):
    with rdb.open(location, readonly=True, checkpoint=checkpoint) as buf:
        return held(buf)


def add_a_row(buf):
    buf.add(every_field.row(91), **every_field.placement(91)[0])


def curate(buf):
    """One partition keeps its holes, and another loses enough rows to be swept."""
    ids, numbers, _ = held(buf)
    assert buf.remove([row_id for row_id, i in zip(ids, numbers, strict=True) if i in REMOVED]) == len(
        REMOVED
    )
    buf.add_field("value", 0.5)
    add_a_row(buf)
    buf.update(buf.ids(7)[-1], value=2.5)
    buf.annotate(buf.ids(7)[-1], task="stack")


def curated(buf):
    values = buf.get(buf.ids(), fields="value")["value"].tolist() if "value" in buf.fields else None
    return held(buf), values, [episode.attrs for episode in buf.episodes()]


def test_a_new_store_is_format_2(tmp_path):
    with rdb.Buffer(5, tmp_path) as buf:
        buf.add(x=1)
    assert formats(tmp_path) == {0: 2, 1: 2}


@pytest.mark.parametrize("readonly", [True, False])
def test_reading_changes_no_file(store, readonly):
    with rdb.open(store, readonly=readonly) as buf:
        buf.sample(2, view=rdb.Window(2, stride=2), sampler=rdb.Queue())
    assert maintenance.verify(store).ok
    assert files(store) == files(GOLDEN)


def test_unpinning_mirroring_and_mending_keep_the_format(store, tmp_path):
    mirror, fetched = tmp_path / "mirror", tmp_path / "fetched"
    (store / "replaydb.json").unlink()
    with rdb.open(store, mirror=mirror) as buf:
        buf.wait_for_mirror()
        buf.unpin(1)
    rdb.open(fetched, mirror=mirror).close()
    for copy in (store, mirror, fetched):
        assert formats(copy) == {0: 1, 1: 1, 2: 1, 3: 1}
        assert kept(copy) == {1: False, 2: False, 3: False}
        assert held_at(copy) == held_at(GOLDEN)


def test_a_checkpoint_moves_it_on_and_rewrites_no_row(store, tmp_path):
    with rdb.open(store, mirror=tmp_path / "mirror") as buf:
        add_a_row(buf)
        buf.checkpoint()
        expected, width = held(buf), buf._engine.table.layout.plan.width
    new = [path for path in store.glob("segments/*") if not (GOLDEN / "segments" / path.name).exists()]
    pieces = [piece for path in new for piece in Segment.read(path).pieces]
    assert [piece.end - piece.start for piece in pieces if piece.log % 8 == logs.ROWS] == [width]
    for copy in (store, tmp_path / "mirror"):
        assert formats(copy) == {0: 1, 1: 1, 2: 1, 3: 1, 4: 2}
        assert maintenance.verify(copy).checkpoints == dict.fromkeys([1, 2, 3, 4])
        assert held_at(copy) == expected
        assert all(held_at(copy, number) == held_at(GOLDEN, number) for number in (1, 2, 3))


def test_older_checkpoints_still_serve_after_it_has_moved_on(store, tmp_path):
    with rdb.open(store) as buf:
        add_a_row(buf)
        buf.checkpoint()
    with rdb.open(store, checkpoint=1, mirror=tmp_path / "mirror") as buf:
        assert buf.checkpoint().number == 5
        buf.wait_for_mirror()
        assert formats(tmp_path / "mirror") == {0: 2, 1: 1, 3: 1, 4: 2, 5: 2}
        buf.unpin(1)
    for copy in (store, tmp_path / "mirror"):
        assert kept(copy) == {3: False, 4: False, 5: False}
        assert held_at(copy) == held_at(GOLDEN, 1)
    for number in (4, 5):
        (store / f"checkpoints/{number:09d}.json").write_bytes(b"")
    report = maintenance.repair(store, tmp_path / "repaired")
    assert (report.checkpoint, report.rows_lost) == (3, 0)
    assert held_at(tmp_path / "repaired")[1:] == held_at(GOLDEN)[1:]


def test_it_takes_removals_attrs_and_a_field_and_its_older_checkpoints_still_open(store, tmp_path):
    with rdb.open(store, mirror=tmp_path / "mirror") as buf:
        curate(buf)
        buf.checkpoint()
        expected = curated(buf)
    kept_rows = [i for i in held_at(GOLDEN)[1] if i not in REMOVED]
    assert sorted(expected[0][1]) == [*sorted(kept_rows), 91]
    for copy in (store, tmp_path / "mirror"):
        assert maintenance.verify(copy).checkpoints == dict.fromkeys([1, 2, 3, 4])
        assert all(held_at(copy, number) == held_at(GOLDEN, number) for number in (1, 2, 3))
        with rdb.open(copy, readonly=True) as buf:
            assert curated(buf) == expected
            for row_id, i in zip(*held(buf)[:2], strict=True):
                row = dict(buf.get(row_id))
                assert row.pop("value") == (2.5 if i == 91 else 0.5)
                assert_same(row, every_field.final_row(i))
                assert buf.get([row_id]).attrs["task"][0] == ("stack" if i in range(49, 92, 6) else None)


def test_an_episode_that_had_lost_rows_counts_from_its_oldest(store):
    def starts(buf):
        rows = buf.epoch(100, view=rdb.Window(1, stride=3), partition=7, fields=["i"])
        return sorted(next(iter(rows))["i"][:, 0].tolist())

    with rdb.open(store) as buf:
        assert starts(buf)[:4] == [16, 19, 34, 37]
        buf.resize(54)
        assert (later := starts(buf))[:2] == [34, 37]
        buf.checkpoint()
    with rdb.open(store) as buf:
        assert starts(buf) == later


class FirstCheckpoint:
    """Takes one on a `Disk`, and checks what a power cut would leave after each change."""

    def __init__(self, root, seen, fault=None):
        self.root, self.seen, self.returned, self.after = root, seen, False, None
        self.before = {number: held_at(GOLDEN, number) for number in (1, 3)}
        shutil.copytree(GOLDEN, root / "live/store")
        self.disk = Disk(
            root / "live", fault, after_change=(lambda: None) if fault else self.cut_power
        ).adopt()

    def run(self):
        with self.disk.installed():
            try:
                self.checkpoint()
            except (OSError, Killed):
                assert self.disk.struck
            self.disk.recover()
            self.cut_power()
            self.checkpoint()
            self.cut_power()
        shutil.rmtree(self.root)
        return self

    def checkpoint(self):
        buf = rdb.open(self.root / "live/store")
        try:
            if held(buf) == self.before[3]:
                curate(buf)
                self.after = curated(buf)
                buf.checkpoint()
                self.returned, self.calls = True, len(self.disk.calls)
        finally:
            buf._engine.checkpoints.backing.directory.close()  # A kill only drops the lock.
            self.disk.recover()
            buf.close(save=False)

    def cut_power(self):
        for image in self.disk.power_cuts():
            if (key := hash((frozenset(image.items()), self.returned))) not in self.seen:
                self.seen.add(key)
                write_image(image, self.root / "cut")
                self.check(self.root / "cut/store")
                shutil.rmtree(self.root / "cut")

    def check(self, store):
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            assert maintenance.verify(store).problems == []
            with rdb.open(store) as buf:
                moved_on = 2 in formats(store).values()
                assert moved_on or not self.returned
                assert curated(buf) == self.after if moved_on else held(buf) == self.before[3]
            assert all(held_at(store, number) == rows for number, rows in self.before.items())


@pytest.mark.timeout(300 * SCALE)
def test_a_kill_or_power_cut_in_the_first_checkpoint_loses_nothing(ram, monkeypatch):
    monkeypatch.setattr(writer_thread, "_exiting", True)  # So that each run makes the same calls.
    seen = set()
    faultless = FirstCheckpoint(ram / "first", seen).run()
    calls = faultless.disk.calls[: faultless.calls]
    assert len(seen) > 10 and {"write", "fsync", "rename"} <= {*calls}
    changes = [i for i, call in enumerate(calls) if SCALE > 1 or call not in ("open", "list", "map")]
    for index in changes:
        for kind in ("kill", "lasting EIO")[:SCALE]:
            assert FirstCheckpoint(ram / "first", seen, (index, kind)).run().disk.struck
    print(f"\n{len(changes)} of {len(calls)} operations, {len(seen)} power cuts")
