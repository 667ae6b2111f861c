"""What needs no actor: the import, the trimming rule and the ids."""

import subprocess
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from replaydb._kernels import ROW_BITS
from replaydb.distributed._ray.capacity import Limits, surplus
from replaydb.distributed._ray.ids import Numbering, holders


def test_ray_is_imported_only_when_needed():
    code = "import sys; from replaydb.distributed import ShardedBuffer; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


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
