"""The folders under legacy/, which the five original buffers wrote, and the rows that each must give.

A case is `<layout>/<case>/`: `data/` is the folder that the original class was given, `expected.npz` has an
array per field (`<field>.<row>` where it is ragged), and `expected.json` has the rest. Row i has the
counter 100 + i (1000 * id + i for `multi-env-pickle`), its observation starts at the counter and its reward
0.25 higher.
"""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np

import replaydb as rdb

ROOT = Path(__file__).parent / "legacy"
CASES = sorted(f"{path.parent.parent.name}/{path.parent.name}" for path in ROOT.glob("*/*/expected.json"))


def cases(layout):
    return [case for case in CASES if case.startswith(f"{layout}/")]


def expected(case):
    with np.load(ROOT / case / "expected.npz") as arrays:
        return json.loads((ROOT / case / "expected.json").read_text()), dict(arrays)


def stamp(folder, names, seconds_apart=10):
    """Gives the files modification times in this order."""
    for index, name in enumerate(names):
        time = 1_700_000_000 + index * seconds_apart
        os.utime(folder / name, (time, time))


def copy_case(case, destination):
    """Copies a case's data, with the times it was written at where it needs them, and none otherwise."""
    shutil.copytree(ROOT / case / "data", destination)
    stamp(destination, [path for path in destination.rglob("*") if path.is_file()], seconds_apart=0)
    stamp(destination, expected(case)[0].get("write_order", []))
    return destination


def contents(folder):
    """Every file's bytes and time, to show that a call left them alone."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def import_recording(*args, **kwargs):
    """The imported buffer, and the warnings that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        buffer = rdb.import_from(*args, **kwargs)
    return buffer, [warning.message for warning in caught]


def all_rows(buffer, partition=None):
    return buffer.get(buffer.ids(partition))


def counters(buffer, partition=None):
    rewards = np.asarray(all_rows(buffer, partition)["reward"])
    return rewards.reshape(len(rewards), -1)[:, 0].astype(int).tolist()


def assert_same(actual, wanted):
    np.testing.assert_array_equal(actual, wanted, strict=True)
