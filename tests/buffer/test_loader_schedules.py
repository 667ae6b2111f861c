"""A loader's options may follow the batch's number, and what it draws ahead is neither lost nor repeated."""

import itertools

import numpy as np
import pytest

import replaydb as rdb


def filled(path=None):
    buf = rdb.Buffer(None, path, sampler=rdb.Prioritized(alpha=1, eps=0), seed=0)
    buf.extend(reward=np.ones(200), priority=np.arange(1, 201))
    return buf


SCHEDULES = {"beta": lambda n: n / 10, "view": lambda n: rdb.NStep(1 + n, 1)}


@pytest.mark.parametrize("prefetch", [0, 3])
def test_each_batch_gets_its_own_number_across_a_checkpoint_and_a_resume(tmp_path, prefetch):
    twin = filled()
    expected = [twin.sample(16, beta=n / 10, view=rdb.NStep(1 + n, 1)) for n in range(8)]
    with filled(tmp_path) as buf, buf.loader(16, prefetch=prefetch, **SCHEDULES) as loader:
        batches = list(itertools.islice(loader, 4))
        buf.checkpoint()
        batches += itertools.islice(loader, 4)
    with rdb.open(tmp_path) as buf, buf.loader(16, prefetch=prefetch, start=4, **SCHEDULES) as loader:
        resumed = list(itertools.islice(loader, 4))
    for batch, wanted in zip(batches + resumed, expected + expected[4:], strict=True):
        assert np.array_equal(batch.ids, wanted.ids)
        assert np.array_equal(batch.weights, wanted.weights)
        assert np.array_equal(batch.steps, wanted.steps)


def test_a_schedule_that_fails_is_reported_by_the_batch_that_it_is_for():
    with filled().loader(4, beta=lambda n: 1 / (2 - n)) as loader:
        next(loader), next(loader)
        with pytest.raises(ZeroDivisionError):
            next(loader)


def test_a_loader_takes_from_the_queue_only_what_it_hands_out(tmp_path):
    queue = rdb.Queue()
    with filled(tmp_path) as buf:
        loader = buf.loader(5, prefetch=3, sampler=queue)
        given = [*next(loader).ids, *buf.sample(2, sampler=queue).ids, *next(loader).ids]
        assert buf.count(queued=True) == 188
        buf.checkpoint({"step": 1})
        given += [*next(loader).ids]
        del loader
        assert [*given, *buf.sample(2, sampler=queue).ids] == list(range(19))
    with rdb.open(tmp_path) as buf:
        assert buf.sample(2, sampler=queue).ids.tolist() == [12, 13]
