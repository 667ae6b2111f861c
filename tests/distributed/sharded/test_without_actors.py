"""What needs no actor: the import, the trimming rule and the ids."""

import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaydb._kernels import ROW_BITS
from replaydb._platform import ray_builds
from replaydb.distributed import ShardedBuffer
from replaydb.distributed._ray import actors
from replaydb.distributed._ray.capacity import Limits, surplus
from replaydb.distributed._ray.ids import Numbering, holders


def test_ray_is_imported_only_when_needed():
    code = "import sys; from replaydb.distributed import ShardedBuffer; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("system", "machine", "build", "python", "message"),
    [
        ("Windows", "ARM64", "win-arm64", 12, "no build for Windows on Arm"),
        ("Darwin", "x86_64", "macosx-11.0-universal2", 14, "no build for an Intel Mac"),
        ("Darwin", "x86_64", "macosx-11.0-universal2", 13, "pip install"),
        ("Darwin", "arm64", "macosx-11.0-universal2", 14, "pip install"),
        ("Windows", "ARM64", "win-amd64", 14, "pip install"),
    ],
)
def test_without_ray_the_error_says_whether_it_can_be_installed(
    system, machine, build, python, message, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(actors, "_ray", actors._ray.__wrapped__)
    monkeypatch.setattr(ray_builds, "platform", Mock(system=lambda: system, machine=lambda: machine))
    monkeypatch.setattr(ray_builds, "sysconfig", Mock(get_platform=lambda: build))
    monkeypatch.setattr(ray_builds, "sys", Mock(version_info=(3, python)))
    with pytest.raises(ImportError, match=message):
        ShardedBuffer(10, shards=1)


SIZES = st.dictionaries(st.sampled_from([0, 1, 2, "a", "demo"]), st.integers(1, 30))


def trimmed(sizes, limits):
    owed = surplus(sizes, limits)
    return {name: size - owed.get(name, 0) for name, size in sizes.items()}


@given(SIZES, SIZES, st.integers(10, 60), st.sampled_from([None, 12, {"demo": 10}]))
def test_what_is_kept_does_not_depend_on_when_it_is_trimmed(first, second, capacity, each):
    def added(sizes):
        return {name: sizes.get(name, 0) + second.get(name, 0) for name in sizes | second}

    limits = Limits(capacity, each)
    kept = trimmed(added(first), limits)
    assert kept == trimmed(added(trimmed(first, limits)), limits)
    assert sum(kept.values()) == min(capacity, sum(trimmed(added(first), Limits(None, each)).values()))


def test_rows_added_after_a_rollback_never_get_the_ids_of_lost_ones():
    local = np.array([0, 4, 5, 9, 1 << ROW_BITS, 1 << ROW_BITS | 2, 2 << ROW_BITS])
    survived = np.array([True, True, False, False, True, False, False])
    numbering = Numbering(2, 3, {})
    before = numbering.public(local)
    numbering.begin_era(1, [5, 2])
    after = Numbering(2, 3, numbering.eras).public(local)
    assert ((before == after) == survived).all()
    assert (numbering.local(before) == np.where(survived, local, -1)).all()
    assert (numbering.local(after) == local).all()
    assert list(holders(after, 3)) == [2]
