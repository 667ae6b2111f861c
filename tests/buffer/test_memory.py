"""A store may be much larger than the memory that it is given."""

import gc
import os
import re
import weakref
from pathlib import Path

import numpy as np

import replaydb as rdb
from tests.buffer.support import TINY, tuned
from tests.systems import needs_proc


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def files_and_mappings():
    return len(os.listdir("/proc/self/fd")), len(Path("/proc/self/maps").read_text().splitlines())


@needs_proc
def test_rows_beyond_the_memory_budget_stay_on_disk_and_are_drawn_evenly(tmp_path):
    rows = np.random.default_rng(0).integers(256, size=(100, 10_000), dtype=np.uint8)
    with tuned({"SPILL_BYTES": 4 << 20, "MAX_BLOCK_BYTES": 1 << 20}):
        start = anonymous_bytes()
        with rdb.Buffer(None, tmp_path, seed=0) as buf:
            for part in range(100):
                buf.extend(obs=rows, tenth=np.full(100, part // 10))
                assert anonymous_bytes() - start < 32 << 20
        with rdb.open(tmp_path) as buf:
            batch = buf.sample(100)
            assert anonymous_bytes() - start < 32 << 20
            tenths = buf.sample(100_000, fields=["tenth"])["tenth"]
    assert (batch["obs"] == rows[batch.ids % 100]).all()
    np.testing.assert_allclose(np.bincount(tenths) / 100_000, 0.1, atol=0.01)


@needs_proc
def test_thousands_of_chunks_need_few_files_and_mappings(tmp_path):
    files, mappings = files_and_mappings()
    with tuned(TINY), rdb.Buffer(None, tmp_path, seed=0) as buf:
        for part in range(200):
            buf.extend(x=np.arange(500 * part, 500 * part + 500))
            if part % 4 == 0:
                buf.checkpoint()
        batch = buf.sample(5000)
        assert (batch["x"] == batch.ids).all()
        assert files_and_mappings()[0] < files + 100
        assert files_and_mappings()[1] < mappings + 1000
    assert files_and_mappings()[0] <= files


@needs_proc
def test_opening_unverified_reads_no_observation(tmp_path):
    def bytes_read_or_mapped():
        read = int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])
        mapped = re.findall(r"Rss(?:File|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
        return read + 1024 * sum(map(int, mapped))

    with rdb.Buffer(None, tmp_path) as buf:
        buf.extend(obs=np.ones((20_000, 2000), np.uint8), terminated=np.arange(20_000) % 2 == 1)
    before = bytes_read_or_mapped()
    with rdb.open(tmp_path, verify=False) as buf:
        assert (len(buf), buf.stats()["episodes"]) == (20_000, 10_000)
        assert bytes_read_or_mapped() - before < 10_000_000


def test_the_first_rows_are_not_kept_alive():
    buf, rows = rdb.Buffer(10), np.zeros((5, 3))
    alive = weakref.ref(rows)
    gc.disable()
    try:
        buf.extend(obs={"x": rows})
        del rows
        assert alive() is None
    finally:
        gc.enable()
