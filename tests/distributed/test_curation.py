"""Episodes as data, through a connection and over shards."""

import numpy as np
import pytest

import replaydb as rdb
from tests.distributed.twins import VIEWS, described, episodes, held, ids_of, numbers, steps


def filled(both):
    """Twelve episodes of 5 steps, on 4 streams in turn. The last 4 go on."""
    for k in range(12):
        both.extend(steps(5 * k, 5 * k + 5, k < 8), stream=k % 4)
    return both


def table(buf):
    found = buf.episode_table()
    return found | {"first_id": numbers(buf, found["first_id"]), "stream": None}


def test_episodes_and_their_attrs_are_those_of_one_buffer(twins):
    both = twins(None)
    assert both.each(lambda buf: buf.episodes()) == []
    filled(both).check(*VIEWS)
    both.each(lambda buf: buf.annotate(buf.episodes()[0], score=0.5, task="lift", goal=np.arange(3)))
    both.check(*VIEWS)  # Rows of the other shards lack them, and have the columns all the same.
    assert set(both.remote.get(ids_of(both.remote, [7])).attrs) == {"score", "task", "goal"}
    both.each(lambda buf: buf.annotate(ids_of(buf, [7, 12, 44]), score=2.0, extra={"a": [1, 2]}))
    both.end_episode(2, attrs={"success": True})
    both.check(*VIEWS)
    assert both.each(table)["success"].tolist() == [None] * 10 + [True, None]
    both.each(lambda buf: described(buf, buf.get(ids_of(buf, range(12)).reshape(3, 4), view=rdb.Window(1))))


def test_subsets_and_summaries_are_those_of_one_buffer(twins):
    both = filled(twins(None))
    both.each(lambda buf: buf.annotate(ids_of(buf, [0, 15]), good=True))
    good = both.each(lambda buf: numbers(buf, buf.where(lambda batch: batch.attrs["good"].astype(bool))))
    assert good.tolist() == [0, 1, 2, 3, 4, 15, 16, 17, 18, 19]
    both.each(lambda buf: buf.field_stats())
    both.each(lambda buf: [held(part) for part in buf.split(0.25)])

    subset = both.remote.select(ids_of(both.remote, good))
    assert set(subset.sample(200)["n"]) == set(good)
    other = both.another()
    assert other.remove(ids_of(other, [1, 16, 17])) == 3
    assert set(subset.sample(200, view=rdb.Window(2))["n"][:, 0]) == {2, 3, 18}


def test_a_subset_follows_priorities_that_another_process_sets(twins):
    both = filled(twins(None, sampler=rdb.Prioritized(1, 1, 0)))
    subset, other = both.remote.select(ids_of(both.remote, [0, 5])), both.another()
    assert set(subset.sample(50)["n"]) == {0, 5}
    other.update_priorities(ids_of(other, [5]), [0.0])
    assert set(subset.sample(50)["n"]) == {0}


@pytest.mark.parametrize("capacity", [None, 90])
def test_removing_at_random_leaves_what_one_buffer_has(twins, capacity):
    both, rng, n = twins(capacity, sampler=rdb.Prioritized()), np.random.default_rng(0), 0
    for turn in range(40):
        size, stream = rng.integers(1, 12), int(rng.integers(3))
        both.extend(steps(n, n + size, rng.random() < 0.4), stream=stream, priority=1.0 + rng.random(size))
        n += size
        going = rng.permutation(held(both.plain)[:-1])[: rng.integers(6) + 40 * (turn == 25)]
        assert both.each(lambda buf, going=going: buf.remove(ids_of(buf, going))) == len(going)
        if turn % 8 == 7:
            both.each(lambda buf, turn=turn: buf.annotate(buf.episodes()[-2], turn=turn))
            both.check(*VIEWS)
    assert set(both.remote.sample(200, sampler=rdb.Recent(5))["n"]) == set(held(both.plain)[-5:])
    ranked = both.remote.sample(50, sampler=rdb.Ranked(60))["n"]
    assert set(ranked) == {held(both.plain)[both.plain.priorities(both.plain.ids()).argmax()]}
    while both.plain.count(queued=True) >= 7:
        both.each(lambda buf: sorted(buf.sample(7, sampler=rdb.Queue())["n"]))
        both.each(lambda buf: buf.remove(buf.ids()[-2:]))


def test_episodes_are_removed_once_and_partitions_cleared(twins):
    both = filled(twins(None))
    both.extend(steps(100, 110), partition="demos")
    chosen = both.remote.episodes(0)[1:4]
    assert both.each(lambda buf: buf.remove(buf.episodes(0)[1:4])) == 15
    assert both.remote.remove(chosen) == both.remote.remove([]) == both.remote.remove([-1]) == 0
    with pytest.raises(KeyError, match=str(chosen[0].ids[0])):
        both.remote.annotate(chosen, late=True)
    both.check(*VIEWS)
    both.extend(steps(110, 112), partition="demos")
    assert both.clear("demos") == [12, 12] and both.clear("never used") == [0, 0]
    both.check()
    both.each(lambda buf: buf.annotate(buf.select(ids_of(buf, [0, 20])), chosen=True))
    assert both.each(lambda buf: buf.remove([buf.select(ids_of(buf, [0, 1])), buf.episodes()[-1]])) == 7
    both.check()
    assert both.clear() == [38, 38]
    filled(both).check(*VIEWS)


BAD = {
    "an unknown id": (KeyError, "no row has ever had", lambda buf: buf.remove([*buf.ids(), 1 << 20])),
    "an unknown partition's id": (KeyError, "no row has ever", lambda buf: buf.remove([*buf.ids(), 1 << 50])),
    "an id of no era": (KeyError, "no row has ever had", lambda buf: buf.remove([*buf.ids(), 3 << 44])),
    "a negative id": (KeyError, "no row has ever had", lambda buf: buf.remove([*buf.ids(), -5])),
    "annotating one": (KeyError, "no row has ever", lambda buf: buf.annotate([*buf.ids(), 1 << 20], a=1)),
    "an attr": (rdb.SchemaError, "attr 'b'", lambda buf: buf.annotate(buf.ids(), a=1, b=object())),
    "an attr at the end": (rdb.SchemaError, "attr 'b'", lambda buf: buf.end_episode(attrs={"b": object()})),
    "attrs": (TypeError, "attrs is a dict", lambda buf: buf.end_episode(attrs=[1])),
    "a stream": (ValueError, "stream 9 of partition 0", lambda buf: buf.end_episode(9, attrs={"a": 1})),
    "a partition": (TypeError, "partition", lambda buf: buf.clear(1.5)),
    "a field's name": (TypeError, "named by a str", lambda buf: buf.add_field(3, 0.0)),
    "a taken name": (rdb.SchemaError, "cannot be added", lambda buf: buf.add_field("reward", 0.0)),
    "a default": (rdb.SchemaError, "score", lambda buf: buf.add_field("score", "text")),
    "an unknown field": (rdb.SchemaError, "unknown field 'x'", lambda buf: buf.make_mutable("x")),
    "a fixed field": (rdb.SchemaError, "make_mutable", lambda buf: buf.update(buf.ids(), reward=0.0)),
}


def test_bad_input_raises_what_one_buffer_does_and_changes_nothing(twins):
    both = filled(twins(None))
    before = episodes(both.remote)
    for kind, message, call in BAD.values():
        for buf in (both.plain, both.remote, both.another()):
            with pytest.raises(kind, match=message):
                call(buf)
    both.check()
    np.testing.assert_equal(episodes(both.remote), before)


@pytest.mark.parametrize("evict_by", ["row", "episode"])
@pytest.mark.parametrize("evict", ["oldest", "lowest_priority"])
def test_eviction_takes_what_one_buffer_loses(twins, evict, evict_by):
    both = twins(30, sampler=rdb.Prioritized(), evict=evict, evict_by=evict_by)
    assert both.each(lambda buf: (buf.evict, buf.evict_by)) == (evict, evict_by)
    rng = np.random.default_rng(1)
    for n in range(200):
        stream = int(rng.integers(3))
        both.add(n=n, reward=1.0, terminated=False, stream=stream, priority=rng.random())
        if rng.random() < 0.3:
            both.end_episode(stream)
        if n % 20 == 19:
            priorities = rng.random(len(both.plain))
            both.each(lambda buf, priorities=priorities: buf.update_priorities(buf.ids(), priorities))
            both.check(*VIEWS[:2])
