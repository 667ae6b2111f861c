"""Each file operation fails in turn, and the power is cut after it. `pytest -s` prints the counts.

The suite takes every 48th operation for each kind of fault, and every eighth write. REPLAYDB_TEST_SCALE=48
takes all, and 100 cuts the power after every later operation too.
"""

from collections import Counter

import pytest

import replaydb as rdb
from replaydb._older_python import add_note
from replaydb._store.format.segment import Segment
from tests.buffer.support import tuned
from tests.store.disk import Disk
from tests.store.scenario import Scenario
from tests.store.support import SCALE, assert_whole, grow, rows

FAULTS = ["ENOSPC once", "lasting EIO", "kill", "short write", "short write, then ENOSPC"]

# Each fsync, and the step in which a kill shows that it is needed; None if a power cut alone does.
SYNCS = {
    "sync: files.sync(self.path)": None,
    "publish: files.sync(self.root / SEGMENTS)": None,
    "publish: sync(temporary)": None,
    "publish: sync(path.parent)": None,
    "sync_ancestors: sync(ancestor)": "create",
    "remove_unneeded: files.sync(self.root / CHECKPOINTS)": None,
    "prepare: files.sync(self.root / CHECKPOINTS)": "checkpoint",
}
SPARE_SYNCS = {
    "_move_marker: files.sync(folder)",  # It only helps to notice manifests deleted later.
    "make_directory: sync(path.parent)",  # For a store, later ones cover it.
    "prepare: files.sync(self.root)",  # For a rewritten replaydb.json, which is not needed to open.
}


@pytest.fixture(scope="module")
def faultless(ram):
    return Scenario(ram / "run", Counter()).run()


def indexes(faultless, step, call):
    starts = [*faultless.starts.values(), len(faultless.disk.calls)]
    position = list(faultless.starts).index(step)
    return [i for i in range(starts[position], starts[position + 1]) if faultless.disk.calls[i] == call]


def test_the_scenario_does_what_its_steps_say(faultless):
    for step in ("spill", "evict", "unsaved rows"):
        assert indexes(faultless, step, "write")
    for step in ("unpin", "compact and clean up", "save again", "close"):
        assert indexes(faultless, step, "unlink")
    assert indexes(faultless, "resume", "map")
    assert faultless.sweeps
    assert faultless.disk.sync_sites == {*SYNCS, *SPARE_SYNCS}


def test_a_power_cut_after_any_operation(ram):
    counts = Counter()
    calls = Scenario(ram / "run", counts, cut_everywhere=True).run().disk.calls
    print(f"\n{len(calls)} operations {dict(Counter(calls))}: {dict(counts)}")
    assert counts["power cuts"] > 200


@pytest.mark.timeout(300 * SCALE)
@pytest.mark.parametrize("kind", FAULTS)
def test_each_operation_fails_in_turn(kind, faultless, ram):
    calls, counts = faultless.disk.calls, Counter()
    last = faultless.starts["end"]
    chosen = [index for index in range(last) if calls[index] == "write" or not kind.startswith("short")]
    stride = max((8 if kind.startswith("short") else 48) // SCALE, 1)
    for index in chosen[5 * FAULTS.index(kind) % stride :: stride]:
        try:
            scenario = Scenario(ram / "run", counts, (index, kind), cut_everywhere=SCALE >= 100).run()
        except BaseException as error:
            add_note(
                error, f"with {kind} at call {index} ({calls[index]}); steps start at {faultless.starts}"
            )
            raise
        assert scenario.disk.struck and scenario.disk.calls[: index + 1] == calls[: index + 1]
        counts["faults"] += 1
    print(f"\n{kind}: {dict(counts)}")
    assert bool(counts["calls that raised"]) == (kind != "short write")


@pytest.mark.parametrize("site", SYNCS)
def test_the_harness_notices_a_missing_fsync(site, faultless, ram):
    step = SYNCS[site]
    faults = [(index, "kill") for index in indexes(faultless, step, "fsync")] if step else [None]
    with pytest.raises(AssertionError):
        for fault in faults:
            Scenario(ram / "run", Counter(), fault, ignored_sync=site, cut_everywhere=True).run()


def test_the_harness_notices_trust_in_a_second_fsync(faultless, ram, monkeypatch):
    fault = (indexes(faultless, "checkpoint spilled rows", "fsync")[0], "ENOSPC once")
    Scenario(ram / "run", Counter(), fault).run()
    monkeypatch.setattr(Segment, "trusted", property(lambda _: True, lambda *_: None), raising=False)
    with pytest.raises(AssertionError):
        Scenario(ram / "run", Counter(), fault).run()


def test_rows_that_a_failed_fsync_has_really_lost_are_never_checkpointed(tmp_path, monkeypatch):
    def lose_the_pages(self, fd):
        with open(self._paths[fd], "r+b") as file:
            size = len(file.read())
            file.seek(size // 4)
            file.write(bytes(size // 2))
        raise OSError(5, "Input/output error")

    with tuned({"MAX_BLOCK_BYTES": 1024, "SPILL_BYTES": 4096}), rdb.Buffer(None, tmp_path / "a") as buf:
        grow(buf, 5)
        for start in range(5, 205, 10):
            buf.extend(rows(start, start + 10))
        monkeypatch.setattr(Disk, "fsync", lose_the_pages)
        buf._engine.checkpoints.backing.wait()
        with Disk(tmp_path / "elsewhere").installed(), pytest.raises(OSError, match="Input/output"):
            buf.checkpoint({"added": 205})
        with pytest.raises(rdb.CorruptionError):
            buf.checkpoint({"added": 205})
    with rdb.open(tmp_path / "a") as buf:
        assert buf.meta == {"added": 5}
        assert_whole(buf)
