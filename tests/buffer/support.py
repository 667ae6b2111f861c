"""What the tests of `Buffer` share: exact comparison, simple rows, and small chunk sizes."""

import contextlib
import subprocess
import sys
import textwrap
from collections.abc import Mapping

import numpy as np
import pytest
from hypothesis import settings

from replaydb._store import tuning

TINY = {"MAX_BLOCK_BYTES": 256, "SPILL_BYTES": 2048, "MIN_SEGMENT_BYTES": 1024, "SIDE_BYTES": 0}
BATCH_EXTRAS = ("ids", "partitions", "weights", "probabilities", "discount", "mask", "first", "step_ids")


@contextlib.contextmanager
def tuned(sizes):
    with pytest.MonkeyPatch.context() as patch:
        for name, size in sizes.items():
            patch.setattr(tuning, name, size)
        yield


def examples(count, **options):
    """Settings for `count` examples, which grow with REPLAYDB_TEST_SCALE."""
    return settings(max_examples=count * settings.default.max_examples // 100, **options)


def assert_same(actual, expected, where="value"):
    """Equal in structure, type, dtype, shape and every bit."""
    if isinstance(expected, Mapping):
        assert isinstance(actual, Mapping), where
        assert set(actual) == set(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), where
        for position, item in enumerate(expected):
            assert_same(actual[position], item, f"{where}[{position}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert isinstance(actual, np.ndarray | np.generic), where
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        if expected.dtype == object:
            assert actual.tolist() == expected.tolist(), where
        elif actual.tobytes() != expected.tobytes():
            raise AssertionError(f"{where} is\n{actual!r}\nbut should be\n{expected!r}")
    else:
        assert (type(actual), repr(actual)) == (type(expected), repr(expected)), where


def whole(batch):
    """A batch's fields and attributes, to compare."""
    return {"fields": dict(batch)} | {name: getattr(batch, name) for name in BATCH_EXTRAS}


def contents(buf):
    """Everything about a buffer's rows that a user can see."""
    ids = buf.ids()
    return {
        "capacity": buf.capacity,
        "partitions": dict(buf.partitions),
        "ids": ids,
        "rows": dict(buf.get(ids)) if len(ids) else None,
        "priorities": buf.priorities(ids) if buf.sampler else None,
        "episodes": [(e.ids, e.partition, e.stream, e.terminated, e.finished) for e in buf.episodes()],
    }


def files(path):
    return {
        file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()
    }


def disk_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@contextlib.contextmanager
def refused(buf, error, match):
    """The block must raise this error, and leave the buffer as it was."""

    def state():
        counts = {key: buf.stats()[key] for key in ("added", "evicted", "streams", "episodes", "checkpoints")}
        return contents(buf) | counts | {"fields": repr(buf.fields)}

    before = state()
    with pytest.raises(error, match=match):
        yield
    assert_same(state(), before)


def steps(start, stop, *, terminated=False, truncated=False):
    """Rows for `extend`: obs and reward are the step number, and the flags apply to the last row."""
    obs = np.arange(start, stop, dtype=np.int64)
    last = obs == stop - 1
    return {
        "obs": obs,
        "reward": obs.astype(np.float32),
        "next_obs": obs + 1,
        "terminated": last & terminated,
        "truncated": last & truncated,
    }


def column(buf, name, partition=None):
    return buf.get(buf.ids(partition))[name].tolist()


def episode_ids(buf):
    return [episode.ids.tolist() for episode in buf.episodes()]


def every_row(buf, **options):
    """The fields and attributes of a batch that holds each row once, in order of id."""

    def ordered(value):
        if isinstance(value, Mapping):
            return {key: ordered(item) for key, item in value.items()}
        return [value[i] for i in order] if isinstance(value, list) else value[order]

    batch = buf.sample(len(buf), replace=False, **options)
    order = np.argsort(batch.ids)
    extras = {name: getattr(batch, name) for name in BATCH_EXTRAS if getattr(batch, name) is not None}
    return ordered(dict(batch) | extras)


def run_python(code, *arguments):
    """Runs code in a new process, with numpy, sys and replaydb imported."""
    program = "import sys, numpy as np, replaydb as rdb\n" + textwrap.dedent(code)
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)
