"""Laps a mirrored buffer with every kind of field, and prints what the process holds after each lap."""

import gc
import json
import os
import re
import threading
from pathlib import Path

import numpy as np

import replaydb as rdb
from tests.buffer.support import disk_bytes, tuned

SIZES = {"MAX_BLOCK_BYTES": 1 << 15, "SPILL_BYTES": 1 << 18, "MIN_SEGMENT_BYTES": 1 << 18}
FIELDS = {
    "value": rdb.Field(mutable=True),
    "points": rdb.Field(shape=(None,)),
    "frames": rdb.Field(stack_axis=0, compress=True),
}
CAPACITY, STEP = 400, 200


def soak(root, laps):
    root, chance = Path(root), np.random.default_rng(0)
    options = {"fields": FIELDS, "sampler": rdb.Prioritized(), "mirror": root / "mirror"}
    with tuned(SIZES), rdb.Buffer(CAPACITY, root / "store", **options) as buf:
        for lap in range(laps):
            for _ in range(CAPACITY // STEP):
                buf.extend(
                    obs=chance.random((STEP, 250)),
                    value=chance.random(STEP),
                    points=[chance.random(size) for size in chance.integers(0, 9, STEP)],
                    frames=chance.integers(0, 2, (STEP, 2, 8, 8), np.uint8),
                    done=chance.random(STEP) < 0.02,
                    stream=np.arange(STEP) % 4,
                    partition=chance.integers(0, 3, STEP),
                )
                ids = buf.sample(256).ids
                buf.update_priorities(ids, chance.random(256))
                buf.update(ids, value=chance.random(256))
                future = buf.checkpoint_async({"lap": lap, "weights": chance.random(5000)})
            future.result()
            buf.wait_for_mirror()
            print(json.dumps(measure(root)))


def measure(root):
    gc.collect()
    return {
        "memory": 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]),
        "objects": len(gc.get_objects()),
        "open files": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count(str(root)),
        "threads": threading.active_count(),
        "files": len(list((root / "store").rglob("*"))),
        "disk": disk_bytes(root / "store"),
        "mirror": disk_bytes(root / "mirror"),
    }
