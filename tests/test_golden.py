"""A store written by each released format version opens whole. Never rewrite one: add the next."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from tests import every_field

GOLDEN = Path(__file__).parent / "golden"
RELEASED = [1, 2]
LIVE = {"demo": range(60, 90, 3), 7: range(16, 90, 3), "täsk": range(17, 90, 3)}


@pytest.fixture(params=RELEASED)
def store(request, tmp_path):
    return shutil.copytree(GOLDEN / f"v{request.param}", tmp_path / "store")


def assert_same(found, expected):
    assert type(found) is type(expected) or isinstance(expected, np.generic | np.ndarray)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("verify", [True, False])
def test_every_row_reads_back(store, verify):
    with rdb.open(store, readonly=True, verify=verify) as buf:
        assert buf.partitions == {name: len(rows) for name, rows in LIVE.items()}
        for name, rows in LIVE.items():
            for row_id, i in zip(buf.ids(name), rows, strict=True):
                assert_same(dict(buf.get(row_id)), every_field.final_row(i))
                assert buf.priorities(row_id) == every_field.final_priority(i)


def test_checkpoints_options_and_random_state_survive(store):
    assert maintenance.verify(store).ok
    with rdb.open(store) as buf:
        assert_same(buf.meta, every_field.META)
        kept = [(c.number, c.rows, c.pinned, c.meta["step"]) for c in buf.checkpoints]
        assert kept == [(1, 21, True, 21), (2, 57, False, 71), (3, 60, False, 90)]
        assert (buf.capacity, buf.partition_capacity) == (60, {"demo": 10})
        assert buf.sampler == rdb.Prioritized(alpha=1, beta=0.5, eps=0)
        assert buf.sample(8)["i"].tolist() == [85, 87, 43, 47, 19, 56, 73, 46]
    with rdb.open(store, checkpoint=1) as buf:
        assert sorted(buf.get(buf.ids())["i"]) == list(range(21))


def test_open_episodes_go_on(store):
    with rdb.open(store) as buf:
        buf.resize(100)
        buf.add(every_field.row(91), **every_field.placement(91)[0])
        episodes = [(e.stream, buf.get(e.ids)["i"].tolist(), e.terminated) for e in buf.episodes(7)]
        assert episodes == [
            (1, list(range(16, 48, 6)), True),
            ("left", list(range(19, 48, 6)), True),
            ("left", list(range(49, 92, 6)), True),
            (1, list(range(52, 90, 6)), False),
        ]
        assert buf.checkpoint().number == 4
    with rdb.open(store) as buf:
        assert len(buf) == 61
