"""The queue gives each row once, over all shards and handles."""

import numpy as np
import pytest

import replaydb as rdb
from replaydb._kernels.rule import ANY_ROW
from replaydb.distributed._ray import actors
from tests.distributed.sharded.support import before_each, copy_of, kill, steps

QUEUE = rdb.Queue()


def take(buf, size):
    return buf.sample(size, sampler=QUEUE)["obs"].tolist()


@pytest.fixture
def buf(sharded, tmp_path):
    buf = sharded(40, tmp_path, shards=2, seed=0)
    buf.extend(steps(0, 40), stream=np.arange(40) % 2)
    return buf


def test_rows_come_in_the_order_of_writing(buf):
    assert take(buf, 5) + take(copy_of(buf), 30) == list(range(35))
    with pytest.raises(rdb.NotEnoughRows, match="has 5 rows that the queue has yet to give"):
        take(buf, 6)
    batch = buf.sample(20, sampler=rdb.Mixture({QUEUE: 1, rdb.Uniform(): 1}))
    assert set(batch["obs"]) >= set(range(35, 40))
    assert buf.count(queued=True) == 0


def test_its_position_is_saved(buf, sharded, tmp_path):
    take(buf, 3)
    buf.checkpoint()
    take(buf, 4)
    buf.close()
    for save in (None, True):
        buf = sharded(40, tmp_path, shards=2)
        assert take(buf, 6) == [3, 4, 5, 6, 7, 8]
        buf.close(save=save)
    assert take(sharded(40, tmp_path, shards=2), 2) == [9, 10]


def test_closing_saves_a_move_that_came_just_after_a_checkpoint(buf, sharded, tmp_path, monkeypatch):
    before_each(monkeypatch, "read", buf.checkpoint)
    take(buf, 3)
    buf.close(save=True)
    assert sharded(40, tmp_path, shards=2).count(queued=True) == 37


@pytest.mark.parametrize("step", ["entries", "read", "give"])
def test_a_batch_that_loses_one_row_to_another_handle_loses_no_other(buf, monkeypatch, step):
    others, taken = [copy_of(buf)], []
    before_each(monkeypatch, step, lambda: others and taken.extend(take(others.pop(), 1)))
    assert (take(buf, 6), taken, take(buf, 2)) == ([1, 2, 3, 4, 5, 6], [0], [7, 8])


def test_rows_that_were_taken_back_are_not_passed_over(buf, monkeypatch):
    """A batch is chosen while another's rows are given, and those are then taken back."""
    shards, rule = buf._link.group, ANY_ROW.evenly(waiting=True)
    shards.read("give", {0: ("failing", rule, buf.ids()[[0, 2]], (0, 0))})
    before_each(monkeypatch, "read", lambda: shards.read("take_back", {0: ("failing",)}))
    assert take(buf, 6) == [0, 1, 2, 3, 4, 5]


def test_a_call_that_is_delivered_twice_moves_it_once(buf, monkeypatch):
    deliver, others = actors.outcomes, [copy_of(buf)]
    monkeypatch.setattr(actors, "outcomes", lambda calls: deliver(calls) and deliver(calls))
    assert take(buf, 4) == [0, 1, 2, 3]
    before_each(monkeypatch, "read", lambda: others and take(others.pop(), 1))
    assert take(buf, 4) + take(buf, 1) == [5, 6, 7, 8, 9]


def test_a_shard_that_dies_goes_back_alone(buf, monkeypatch):
    take(buf, 2)
    buf.checkpoint()
    take(buf, 4)
    doomed = [buf._link.address.shards[1]]
    before_each(monkeypatch, "give", lambda: doomed and kill(doomed.pop()))
    assert take(buf, 5) == [3, 5, 6, 7, 8]


def test_evicted_rows_are_passed_over(buf, monkeypatch):
    writers = [copy_of(buf)]
    before_each(monkeypatch, "give", lambda: writers and writers.pop().extend(steps(40, 43)))
    assert take(buf, 4) == [3, 4, 5, 6]
