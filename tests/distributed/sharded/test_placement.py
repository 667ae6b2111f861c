"""Streams spread over the shards whatever their names, and stay where they are."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed._ray import routing
from tests.distributed.sharded.support import copy_of, held, kill, steps

PATTERNS = {
    "one partition": lambda i: (i, 0),
    "one stream": lambda i: (0, i),
    "an environment for each task": lambda i: (i, i),
    "backwards": lambda i: (i, 7 - i),
    "two environments for each task": lambda i: (i, i // 2),
    "tasks in rotation": lambda i: (i, i % 2),
    "strides": lambda i: (100 * i, 4 * i),
    "words": lambda i: (f"env-{i}", f"task-{i}"),
}


@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_the_shards_fill_evenly(sharded, pattern):
    buf, (streams, partitions) = sharded(None, shards=4), map(list, zip(*map(pattern, range(8)), strict=True))
    for handle in (buf, copy_of(buf)):
        handle.extend(x=range(4), stream=streams[:4], partition=partitions[:4])
        assert len(set(buf.stats()["shards"])) == 1
        handle.extend(x=range(8), stream=streams, partition=partitions)
    for stream, partition in zip(streams, partitions, strict=True):
        copy_of(buf).add(x=0, stream=stream, partition=partition)
    assert buf.stats()["shards"] == [8] * 4


def test_handles_with_a_few_streams_each_fill_all_shards_together(sharded):
    buf = sharded(None, shards=6)
    for handle in (copy_of(buf), buf, copy_of(buf)):
        handle.extend(x=[0, 0], stream=[0, 1])
    assert buf.stats()["shards"] == [1] * 6


def write(buf, names, step):
    obs = 100.0 * np.array(names) + step
    return buf.extend(obs=obs, next_obs=obs + 1, stream=names, partition=names).tolist()


@pytest.mark.parametrize("most_turns", [4096, 4])
def test_streams_go_on_after_resuming_and_new_ones_go_where_they_would_have(
    sharded, tmp_path, monkeypatch, most_turns
):
    monkeypatch.setattr(routing, "_MOST_TURNS", most_turns)
    before, after = [5, 3, 8, 1, 2], [9, 2, 1, 7, 8, 3, 5]
    with sharded(None, tmp_path, shards=3, seed=0) as buf:
        write(buf, before, 0)
        copy_of(buf).checkpoint({"step": 1})
        expected = write(buf, after, 1)
    buf = sharded(None, tmp_path, shards=3)
    assert write(buf, after, 1) == expected
    assert sorted(buf.sample(5, view=rdb.Window(2), replace=False).partitions) == sorted(before)


def test_a_shard_that_died_learns_its_streams_again(sharded, tmp_path):
    with sharded(None, tmp_path, shards=2) as buf:
        write(buf, [1, 2, 3], 0)
        kill(buf._link.address.shards[0])
        write(buf, [3, 1, 2], 1)
    buf = sharded(None, tmp_path, shards=2)
    write(buf, [3, 2, 1], 2)
    assert buf.stats()["shards"] == [4, 3]


def test_a_store_of_release_1_0_0_opens_whole_and_its_streams_go_on(sharded, tmp_path):
    shutil.copytree(Path(__file__).with_name("golden-1.0.0"), tmp_path / "store")
    streams = [(0, 0), (1, 1), (1, 0), ("env", "task")]
    with sharded(100, tmp_path / "store", shards=2) as buf:
        assert (buf.meta, held(buf)) == ({"step": 3}, [0, 1, 2, 20, 21, 22, 10, 11, 12, 30, 31, 32])
        assert buf.priorities(buf.ids()).tolist() == np.repeat([1, 3, 2, 4], 3).tolist()
        assert buf.sample(8)["obs"].tolist() == [21, 32, 2, 2, 22, 2, 12, 0]  # As that release drew them.
    for step in (3, 4):
        with sharded(100, tmp_path / "store", shards=2, save_on_close=True) as buf:
            for k, (stream, partition) in enumerate(streams):
                buf.extend(steps(10 * k + step, 10 * k + step + 1), stream=stream, partition=partition)
    windows = sharded(100, tmp_path / "store", shards=2).sample(4, view=rdb.Window(5), replace=False)
    assert sorted(windows["obs"].tolist()) == [list(range(first, first + 5)) for first in (0, 10, 20, 30)]
