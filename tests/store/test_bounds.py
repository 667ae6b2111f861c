"""What checkpoints write follows what changed, and nothing grows with time."""

import gc
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb._store.disk import files
from tests.buffer.support import tuned
from tests.store.support import SCALE, assert_whole, finish, grow, start_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def written(monkeypatch):
    """The size of each write."""
    sizes, write_at = [], files.write_at

    def counted(path, offset, parts):
        sizes.append(sum(map(len, parts)))
        write_at(path, offset, parts)

    monkeypatch.setattr(files, "write_at", counted)
    return sizes


# Rows held, and for each checkpoint: rows added, priorities updated, mutable values updated; partitions.
WORKLOADS = {
    "one row": (100_000, 1, 0, 0, 1),
    "small steps": (100_000, 300, 0, 0, 1),
    "laps": (50_000, 8000, 0, 0, 1),
    "priorities": (100_000, 100, 30_000, 0, 1),
    "mutable fields": (50_000, 100, 0, 8000, 1),
    "1000 partitions": (10_000 * min(SCALE, 5), 1000, 500, 500, 1000),
    "1000 partitions, in laps": (20_000, 6000, 0, 0, 1000),
    "rare partitions": (20_000, 6000, 0, 0, None),
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_checkpoint_writes_little_more_than_what_changed(workload, written, tmp_path):
    held, new, priorities, values, partitions = WORKLOADS[workload]
    chance, checkpoints, changed = np.random.default_rng(0), 16 if SCALE == 1 else 120, 0
    fields, sampler = {"value": rdb.Field(mutable=bool(values))}, rdb.Prioritized() if priorities else None

    def add(count, number):
        names = np.arange(count) % partitions if partitions else np.where(np.arange(count) < 2, number + 1, 0)
        obs, value = chance.random((count, 24), np.float32), chance.random((count, 16), np.float32)
        buf.extend(obs=obs, value=value, partition=names)
        return obs.nbytes + value.nbytes + 8 * count * bool(sampler)

    with rdb.Buffer(held, tmp_path / "a", fields=fields, sampler=sampler) as buf:
        add(held, 0)
        buf.checkpoint()
        written.clear()
        for number in range(checkpoints):
            changed += add(new, number) + 8 * priorities + 64 * values
            if priorities:
                buf.update_priorities(chance.choice(buf.ids(), priorities, False), chance.random(priorities))
            if values:
                buf.update(chance.choice(buf.ids(), values, False), value=chance.random((values, 16)))
            buf.checkpoint()
        allowed = 1.5 * changed + 256_000 * checkpoints
        total = sum(written)
        print(f"\n{workload}: wrote {total / changed:.2f} x the changes, {total / allowed:.0%} of the bound")
        assert changed * 0.9 < total <= allowed
        assert buf.stats()["disk_bytes"] < 8 * buf.stats()["data_bytes"]


def mappings_of(path):
    return Path("/proc/self/maps").read_text().count(str(path))


@on_linux
@pytest.mark.parametrize("count", [1, 60])
def test_files_and_mappings_stay_few_however_many_checkpoints(count, ram):
    sizes = {"MAX_BLOCK_BYTES": 1024, "SPILL_BYTES": 4096, "MIN_SEGMENT_BYTES": 1024}
    # With rows of 60, no file counts as small, so only the limit on their number merges them.
    sizes |= {"MAX_SEGMENTS": 32, "SMALL_SEGMENT_BYTES": 0} if count == 60 else {}
    path, most = ram / f"store{count}", []
    with tuned(sizes), rdb.Buffer(None, path, keep=1) as buf:
        for _ in range(250):
            grow(buf, count)
            most.append(max(len(os.listdir(path / "segments")), mappings_of(path)))
        assert_whole(buf)
    print(f"\nat most {max(most)} files or mappings")
    assert max(most) <= 64
    gc.collect()
    assert mappings_of(path) == 0


@on_linux
def test_a_soak_of_100_laps_stays_flat(ram):
    code = "from tests.store.soak import soak; soak(sys.argv[1], 100)"
    laps = [json.loads(line) for line in finish(start_python(code, ram))[0].splitlines()]
    assert len(laps) == 100
    slack = {"memory": 2 << 20, "objects": 500, "open files": 0, "mappings": 12, "threads": 1}
    for name in laps[0]:
        early, late = (max(lap[name] for lap in part) for part in (laps[10:50], laps[60:]))
        print(f"\n{name}: at most {early:,} in laps 11-50 and {late:,} in laps 61-100", end="")
        assert late <= early + slack.get(name, early / 4), name
