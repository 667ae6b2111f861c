"""Windows of consecutive steps."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, every_row, refused, steps


def starts(buf, *arguments, **options):
    return sorted(set(buf.sample(1000, view=rdb.Window(*arguments, **options)).ids.tolist()))


@pytest.fixture(params=[None, rdb.Prioritized()], ids=["uniform", "prioritized"])
def buf(request):
    return rdb.Buffer(10, sampler=request.param, seed=0)


def test_windows_start_only_where_they_fit(buf):
    buf.extend(steps(0, 7, terminated=True))
    buf.extend(steps(7, 14, terminated=True))
    assert starts(buf, 4) == [7, 8, 9, 10]
    batch = buf.sample(8, view=rdb.Window(4))
    assert_same(batch["obs"], batch.ids[:, None] + np.arange(4))
    assert_same(batch.step_ids, batch["obs"])
    assert_same(batch.first, batch["obs"] == 7)
    assert_same(batch.mask, np.ones((8, 4), bool))


def test_the_starts_follow_adds_and_evictions_for_several_lengths(buf):
    buf.extend(steps(0, 5))
    for step in range(5, 40):
        buf.extend(steps(step, step + 1))
        for length in (1, 2, 5):
            assert starts(buf, length) == list(range(max(step - 9, 0), step + 2 - length))


def test_padding_is_zeros_and_masked(buf):
    buf.extend(steps(1, 3, terminated=True))
    buf.extend(steps(3, 4))
    rows = every_row(buf, view=rdb.Window(3, pad=True))
    assert rows["obs"].tolist() == [[1, 2, 0], [2, 0, 0], [3, 0, 0]]
    assert_same(rows["mask"], rows["obs"] > 0)
    assert_same(rows["terminated"], rows["obs"] == 2)
    assert rows["first"].tolist() == [[True, False, False], [False] * 3, [True, False, False]]


def test_crossing_windows_mark_every_kind_of_beginning(buf):
    buf.extend(steps(0, 2, terminated=True))
    buf.extend(steps(2, 4))
    buf.end_episode()
    buf.extend(steps(4, 6))
    buf.extend(steps(50, 52))
    batch = buf.sample(1, view=rdb.Window(8, cross_episodes=True))
    assert batch["obs"].tolist() == [[0, 1, 2, 3, 4, 5, 50, 51]]
    assert batch.first.tolist() == [[True, False] * 4]


def test_no_window_crosses_a_gap(buf):
    buf.extend(steps(0, 3, terminated=True))
    buf.end_episode(gap=True)
    buf.end_episode()
    buf.extend(steps(3, 6))
    assert starts(buf, 2, cross_episodes=True) == [0, 1, 3, 4]


def test_the_oldest_row_left_does_not_become_a_first_step(buf):
    buf.extend(steps(0, 13))
    assert not buf.sample(1, view=rdb.Window(10)).first.any()


def test_having_no_valid_start_is_an_error_that_says_so(buf):
    buf.extend(steps(0, 3, terminated=True))
    buf.extend(steps(3, 6))
    with refused(buf, rdb.NotEnoughRows, r"(?is)window.*pad"):
        buf.sample(1, view=rdb.Window(4))
    with refused(buf, rdb.NotEnoughRows, r"\b2\b"):
        buf.sample(3, replace=False, view=rdb.Window(3))


@pytest.mark.parametrize("length", [0, -1, 2.5])
def test_a_bad_length_is_refused(length):
    with pytest.raises((ValueError, TypeError), match="length"):
        rdb.Window(length)


@pytest.mark.parametrize("option", ["pad", "cross_episodes"])
@pytest.mark.parametrize("value", ["sideways", "no", 2])
def test_a_flag_is_true_or_false(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        rdb.Window(4, **{option: value})


@pytest.mark.parametrize("sampler", [None, rdb.Prioritized(alpha=1, eps=0)])
def test_many_lengths_each_keep_their_exact_starts_in_little_memory(sampler):
    rng, buf = np.random.default_rng(0), rdb.Buffer(4000, sampler=sampler, seed=0)
    for turn in range(400):
        length = int(rng.integers(2, 60))
        buf.extend(left=np.arange(70)[::-1], done=np.arange(70) == 69, partition=turn % 2)
        ids = buf.ids()
        if sampler:
            changed = rng.choice(ids, rng.choice([3, 500]))
            buf.update_priorities(changed, rng.integers(3, size=len(changed)))
        masses = (buf.get(ids)["left"] >= length - 1) * (buf.priorities(ids) if sampler else 1)
        if masses.any():
            batch = buf.sample(
                np.count_nonzero(masses), view=rdb.Window(length), replace=False, fields="done"
            )
            assert sorted(batch.ids) == ids[masses > 0].tolist()
            np.testing.assert_allclose(
                batch.probabilities, masses[np.searchsorted(ids, batch.ids)] / masses.sum()
            )
    assert buf.stats()["memory_bytes"] < 4000 * (100 + 58 * (3 if sampler else 1))
