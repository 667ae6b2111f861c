"""Rows that prove their own origin, and looks inside stores."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import replaydb as rdb
from replaydb._store.format import manifest

SCALE = int(os.environ.get("REPLAYDB_TEST_SCALE", "1"))
ROOT = Path(__file__).parents[2]


def rows(start, stop, width=16):
    step = np.arange(start, stop, dtype=np.int64)
    return {"step": step, "obs": step[:, None] * 1_000_003 + np.arange(width)}


def grow(buf, count, width=16, **options):
    """Adds the next rows, and checkpoints with their total as meta."""
    added = buf.stats()["added"]
    buf.extend(rows(added, added + count, width))
    return buf.checkpoint({"added": added + count}, **options)


def assert_whole(buf, width=16):
    """The rows are exactly those that the checkpoint's meta goes with."""
    added = buf.meta["added"]
    first = max(added - (buf.capacity or added), 0)
    assert np.array_equal(buf.ids(), np.arange(first, added))
    found = buf.get(buf.ids())
    for name, expected in rows(first, added, width).items():
        assert np.array_equal(found[name], expected)


def fingerprint(buf):
    """Of the rows, their episodes and how they are evicted, for comparing quickly."""
    ids = buf.ids()
    batch = buf.get(ids) if len(ids) else {}
    values = [
        ids,
        *(item for value in batch.values() for item in (value if isinstance(value, list) else [value])),
    ]
    values += [buf.priorities(ids)] if buf.sampler else []
    episodes = buf.episodes()
    values += [buf.step_numbers(ids), *(episode.ids for episode in episodes)]
    described = (
        buf.capacity,
        buf.evict,
        buf.evict_by,
        repr([buf.fields, buf.partition_capacity, *(episode.attrs for episode in episodes)]),
    )
    return hash((*described, *buf.partitions.items(), *((v.shape, v.tobytes()) for v in values)))


def kept(location):
    """Number: pinned."""
    with rdb.open(location, readonly=True) as buf:
        return {checkpoint.number: checkpoint.pinned for checkpoint in buf.checkpoints}


def meta_file(store, number):
    """A file that only this checkpoint needs."""
    found = manifest.read(store / f"checkpoints/{number:09d}.json", manifest.Manifest)
    return store / f"segments/{found.meta}.seg"


def refuse(operation, path):
    """A hook for the `flaky` file system."""
    raise ConnectionError("the network is down")


def remote_files(url):
    import fsspec

    if url.startswith("flaky://"):
        url = url.removeprefix("flaky://host")
    fs, root = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    return {path.removeprefix(root + "/"): fs.cat_file(path) for path in fs.find(root)}


def assert_tidy(files):
    """A store's files are those that its checkpoints need, and no others."""
    manifests = {
        name: manifest.decode(data, manifest.Manifest, name)
        for name, data in files.items()
        if name.startswith("checkpoints/") and name.endswith(".json")
    }
    segments = {f"segments/{name}.seg" for found in manifests.values() for name in found.file_names()}
    marker = f"checkpoints/latest-{max(found.number for found in manifests.values())}"
    assert files.keys() - {"lock"} == {"replaydb.json", marker, *manifests, *segments}


def start_python(code, *arguments, prefix=()):
    """A new process, with numpy, sys, replaydb and this module's helpers imported."""
    program = "import sys, numpy as np, replaydb as rdb\nfrom tests.store.support import *\n"
    command = [*prefix, sys.executable, "-c", program + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """Its output, once it has ended well."""
    try:
        out, errors = process.communicate(timeout=240 * SCALE)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out, errors
