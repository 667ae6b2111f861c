"""Ids that were cut to 32 bits, as `jax.jit` cuts them."""

import numpy as np
import pytest

import replaydb as rdb
from replaydb._values import as_ids

CALLS = {
    "get": lambda buf, ids: buf.get(ids),
    "priorities": lambda buf, ids: buf.priorities(ids),
    "update": lambda buf, ids: buf.update(ids, x=-1),
    "update_priorities": lambda buf, ids: buf.update_priorities(ids, 77.0),
}


def filled(**sizes):
    buf = rdb.Buffer(None, sampler=rdb.Prioritized(), fields={"x": rdb.Field(mutable=True)}, seed=0)
    for name, size in sizes.items():
        buf.extend(x=len(buf) + np.arange(size), partition=name)
    return buf


@pytest.fixture(params=["jit", "copy", "scalars", "uint32"])
def cut(request):
    if request.param == "uint32":
        return lambda ids: ids.astype(np.uint32)
    jit = pytest.importorskip("jax").jit(lambda ids: ids)
    after = {"jit": lambda ids: ids, "copy": np.array, "scalars": list}[request.param]
    return lambda ids: after(jit(ids))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ids_that_fit_two_partitions_are_refused(cut, call):
    buf = filled(demo=10, online=10)
    with pytest.raises(ValueError, match=r"keep batch\.ids outside"):
        call(buf, cut(buf.ids("online")[:3]))
    assert buf.get(buf.ids())["x"].tolist() == list(range(20))
    assert (buf.priorities(buf.ids()) == 1).all()


def test_an_evicted_row_still_makes_an_id_ambiguous():
    buf = filled(demo=2, online=10)
    stale = buf.ids("online")[5:6].astype(np.int32)
    buf.clear()
    buf.extend(x=np.arange(10), partition="demo")
    with pytest.raises(ValueError, match="several rows"):
        buf.update_priorities(stale, 77.0)


@pytest.mark.parametrize("sizes", [{"online": 10}, {"demo": 3, "online": 10}, {"online": 10, "demo": 3}])
def test_ids_that_fit_one_row_reach_it(cut, sizes):
    buf = filled(**sizes)
    ids = buf.ids("online")[3:6]
    assert buf.get(cut(ids)).ids.tolist() == ids.tolist()
    assert buf.update_priorities(cut(np.append(ids, -1)), [2, 3, 4, 5]) == 3
    assert buf.priorities(ids).tolist() == buf.priorities(cut(ids)).tolist() == [2, 3, 4]
    assert buf.update(cut(ids), x=-1) == 3
    assert buf.ids()[buf.get(buf.ids())["x"] == -1].tolist() == ids.tolist()


def test_row_numbers_past_31_bits_come_back_and_past_32_are_refused():
    ids = np.array([7, 2**31 + 5, -1])
    assert as_ids(ids.astype(np.int32), lambda: [2**31 + 9]).tolist() == ids.tolist()
    for ambiguous in (7, -1):
        with pytest.raises(ValueError, match="several rows"):
            as_ids(np.int32(ambiguous), lambda: [2**32 + 9])
