"""What is remembered, and what a call sends, do not grow with handles, streams, partitions or checkpoints."""

import pickle
import threading

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed._ray import actors, routing
from replaydb.distributed._ray.capacity import Limits, surplus
from tests.distributed.sharded.support import copy_of, inside, steps


def test_what_calls_send_does_not_grow_with_the_partitions(sharded, monkeypatch):
    deliver, sent = actors.outcomes, []

    def counted(calls):
        results = deliver(calls)
        if threading.current_thread() is threading.main_thread():  # Not the coordinator's trims.
            sent.append(len(pickle.dumps(([call[1:] for call in calls], results))))
        return results

    def largest_call(partitions):
        with sharded(2 * partitions, shards=2, sampler=rdb.Prioritized(), seed=0) as buf:
            buf.extend(x=np.zeros(2 * partitions), partition=np.arange(2 * partitions) // 2)
            with monkeypatch.context() as patch:
                patch.setattr(actors, "outcomes", counted)
                sent.clear()
                copy_of(buf).add(x=1)
                for options in ({}, {"partition": 1}, {"mix": {0: 1, 1: 1}}, {"view": rdb.Window(2)}):
                    buf.add(x=1, partition=1)
                    ids = buf.sample(4, **options).ids
                    buf.update_priorities(ids, 2.0)
                    assert (len(buf.get(ids).ids), len(buf), buf.capacity) == (4, *[2 * partitions] * 2)
            return max(sent)

    assert largest_call(1000) < 1.5 * largest_call(10)


@pytest.mark.parametrize("each", [None, 7, {"demo": 9, 1: 3}])
def test_trimming_by_changes_keeps_what_a_look_at_every_partition_would(sharded, each):
    buf, rng, sizes = sharded(40, shards=3, partition_capacity=each), np.random.default_rng(0), {}
    handles, names, capacity = [buf, copy_of(buf)], [*range(9), "demo", "a", "b"], 40
    for turn in range(60):
        if turn % 20 == 19:
            buf.resize(capacity := int(rng.integers(15, 60)))
        elif turn == 30:
            buf.clear()
            sizes = {}
        else:
            chosen = rng.choice(len(names), rng.integers(1, 12), p=rng.dirichlet([0.2] * len(names)))
            for name in (partition := [names[k] for k in chosen]):
                sizes[name] = sizes.get(name, 0) + 1
            handles[turn % 2].extend(x=chosen, stream=turn % 3, partition=partition)
        owed = surplus(sizes, Limits(capacity, each))
        sizes = {name: size - owed.get(name, 0) for name, size in sizes.items() if size > owed.get(name, 0)}
        assert len(handles[turn % 2]) == sum(sizes.values())
        assert buf.partitions == sizes


def test_a_shard_remembers_little_of_each_handle(sharded):
    buf = sharded(100, shards=1)
    for _ in range(20):
        copy_of(buf).extend(steps(0, 1000))
    assert inside(buf._link.address.shards[0], lambda shard: len(pickle.dumps(shard._deliveries))) < 20 * 150


def test_a_stream_for_each_episode_is_remembered_only_so_far(sharded, monkeypatch):
    monkeypatch.setattr(routing, "_MOST_TURNS", 8)
    buf = sharded(None, shards=2)
    for handle in (buf, copy_of(buf)):
        for step in range(2):
            handle.extend(step=np.full(200, step), stream=np.arange(200))
        assert len(handle._writer._router._placed) == 8
    assert (
        sum(inside(shard, lambda shard: len(shard.turns().streams)) for shard in buf._link.address.shards)
        == 8
    )
    assert min(buf.stats()["shards"]) > 300
    assert buf.sample(400, view=rdb.Window(2), replace=False)["step"].tolist() == [[0, 1]] * 400


def test_only_the_records_of_kept_checkpoints_are_held(sharded, tmp_path):
    with sharded(100, tmp_path, shards=1, keep=1) as buf:
        for step in range(1, 16):
            buf.add(x=step)
            buf.checkpoint({"step": step}, pin=step == 2)
    with rdb.open(tmp_path / "commits", readonly=True) as commits:
        assert len(commits) <= 7
    buf = sharded(100, tmp_path, shards=1, checkpoint=2)
    assert (len(buf), [found.rows for found in buf.checkpoints]) == (2, [2, 15])
