"""Prioritized replay."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import every_row, refused

EXACT = rdb.Prioritized(alpha=1, beta=1, eps=0)


def prioritized(priorities, capacity=1000, path=None, sampler=EXACT):
    buf = rdb.Buffer(capacity, path, sampler=sampler, seed=0)
    buf.extend(x=np.arange(len(priorities)), priority=priorities)
    return buf


def test_a_million_updates_leave_no_drift():
    buf, rng = prioritized(np.ones(1000), sampler=rdb.Prioritized()), np.random.default_rng(0)
    for _ in range(1000):
        buf.update_priorities(rng.integers(1000, size=1000), 10 ** rng.uniform(-6, 6, 1000))
    buf.update_priorities(buf.ids(), np.ones(1000))
    np.testing.assert_allclose(every_row(buf)["probabilities"], 1 / 1000, rtol=1e-9)


@pytest.mark.parametrize("scale", [1e-300, 1e-20, 1, 1e30, 1e280])
def test_only_live_rows_with_a_positive_priority_are_drawn(scale):
    priorities = scale * np.array([0, 0, *np.geomspace(1e-3, 1, 33), 0, 0])
    batch = prioritized(priorities).sample(200_000)
    assert (batch.ids.min(), batch.ids.max()) == (2, 34)
    assert np.isfinite(batch.weights).all()
    assert batch.weights.min() > 0


def test_a_new_row_gets_the_highest_priority_now_in_the_buffer():
    buf = rdb.Buffer(5, sampler=rdb.Prioritized())
    assert buf.priorities(buf.extend(x=[0, 1, 2])).tolist() == [1, 1, 1]
    buf.update_priorities([1], [1000])
    assert buf.priorities([buf.add(x=3, partition="other")]).tolist() == [1000]
    buf.update_priorities(buf.ids(), np.full(4, 0.01))
    assert buf.priorities([buf.add(x=4)]).tolist() == [0.01]
    buf.clear()
    assert buf.priorities([buf.add(x=5)]).tolist() == [1]


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_an_evicted_priority_is_not_the_highest(alpha):
    buf = prioritized([1000, 2, 3, 1], capacity=3, sampler=rdb.Prioritized(alpha=alpha))
    assert buf.priorities([buf.add(x=0)]).tolist() == [3]


def test_a_late_update_does_not_land_on_a_newer_row():
    buf = prioritized(np.ones(4), capacity=4)
    old = buf.sample(4).ids
    buf.extend(x=np.arange(4))
    assert buf.update_priorities(old, np.full(4, 99)) == 0
    assert buf.priorities(buf.ids()).tolist() == [1] * 4


def test_equal_priorities_are_drawn_equally():
    batch = prioritized([3.0] * 5, capacity=7, sampler=rdb.Prioritized()).sample(50_000)
    np.testing.assert_allclose(np.bincount(batch.ids) / 50_000, [0.2] * 5, atol=0.01)
    assert (batch.weights == 1).all()


def test_probabilities_and_weights_survive_reopening(tmp_path):
    prioritized([1, 2, 3, 4], path=tmp_path).close()
    with rdb.open(tmp_path) as buf:
        rows = every_row(buf)
    np.testing.assert_allclose(rows["probabilities"], [0.1, 0.2, 0.3, 0.4], rtol=1e-9)
    np.testing.assert_allclose(rows["weights"], [1, 1 / 2, 1 / 3, 1 / 4], rtol=1e-6)


def test_alpha_eps_and_beta_follow_the_formula():
    buf = prioritized([0, 3, 8], sampler=rdb.Prioritized(alpha=0.5, beta=1, eps=1))
    np.testing.assert_allclose(every_row(buf)["probabilities"], np.array([1, 2, 3]) / 6)
    np.testing.assert_allclose(every_row(buf, beta=0.5)["weights"], np.array([1, 2, 3]) ** -0.5, rtol=1e-6)
    assert every_row(buf, beta=0)["weights"].tolist() == [1, 1, 1]
    assert buf.sample(1).weights.tolist() == [1]


def test_alpha_zero_is_uniform():
    buf = prioritized([5, 0, 1, 1000, 2], capacity=4, sampler=rdb.Prioritized(alpha=0, eps=0))
    assert every_row(buf)["probabilities"].tolist() == [0.25] * 4


def test_a_new_sampler_on_reopening_uses_the_stored_priorities(tmp_path):
    prioritized([1, 9], path=tmp_path).close()
    with rdb.Buffer(1000, tmp_path, sampler=rdb.Prioritized(alpha=0.5, eps=0)) as buf:
        np.testing.assert_allclose(every_row(buf)["probabilities"], [0.25, 0.75])


def test_the_last_priority_wins_and_ids_may_have_any_shape():
    buf = prioritized(np.ones(3))
    buf.update_priorities([[0, 1], [0, -1]], [[9, 2], [4, 7]])
    assert buf.priorities(buf.ids()).tolist() == [4, 2, 1]


def test_rows_without_a_chance_do_not_fill_a_batch():
    buf = prioritized([0, 1, 0, 2])
    with refused(buf, rdb.NotEnoughRows, "priorit"):
        buf.sample(3, replace=False)
    buf.update_priorities([1, 3], [0, 0])
    with refused(buf, rdb.NotEnoughRows, "priorit"):
        buf.sample(1)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, -1e-9])
def test_a_bad_priority_is_refused_and_nothing_is_applied(bad):
    buf = prioritized([1, 2, 3], capacity=3)
    with refused(buf, ValueError, "(?i)priorit"):
        buf.update_priorities([0, 1], [5, bad])
    with refused(buf, ValueError, "(?i)priorit"):
        buf.add(x=0, priority=bad)


@pytest.mark.parametrize("priorities", [[1, 2], [1, 2, 3, 4], np.ones((3, 3))])
def test_ids_and_priorities_must_match(priorities):
    buf = prioritized([1, 2, 3])
    with refused(buf, ValueError, r"(?s)ids.*priorit|priorit.*ids"):
        buf.update_priorities([0, 1, 2], priorities)


def test_priorities_need_a_sampler():
    buf = rdb.Buffer(5)
    buf.add(x=0)
    for call in (lambda: buf.add(x=1, priority=2.0), lambda: buf.update_priorities([0], [2.0])):
        with refused(buf, ValueError, "Prioritized"):
            call()


@pytest.mark.parametrize("name", ["alpha", "beta", "eps"])
@pytest.mark.parametrize("bad", [-0.1, np.nan, np.inf])
def test_bad_settings_are_refused(name, bad):
    with pytest.raises(ValueError, match=name):
        rdb.Prioritized(**{name: bad})


@pytest.mark.parametrize("bad", [-0.1, np.nan])
def test_a_bad_beta_is_refused_when_sampling(bad):
    with pytest.raises(ValueError, match="beta"):
        prioritized([1, 2]).sample(1, beta=bad)


@pytest.mark.parametrize(("bits", "row_id"), [(0, 2), (2**64 - 1, 34)])
@pytest.mark.parametrize("replace", [True, False])
def test_the_smallest_and_the_largest_random_number_draw_a_row_with_a_chance(bits, row_id, replace):
    buf = prioritized([0, 0, *np.random.default_rng(0).random(33), 0, 0])
    # One step back from a state of 64 bits, PCG64 next gives out exactly those bits.
    generator = buf._engine.contents.drawer.generator.bit_generator
    generator.state |= {"state": {"state": bits, "inc": 1}}
    generator.advance(-1)
    batch = buf.sample(1, replace=replace)
    assert (batch.ids.tolist(), batch.weights.tolist()) == ([row_id], [1])


def train_on_windows(buf, view, laps, episode):
    for _ in range(laps * buf.capacity // 10):
        buf.extend(episode)
        for _ in range(10):
            buf.update_priorities(buf.sample(64, view=view).ids, 0.1)


@pytest.mark.parametrize("cross_episodes", [False, True])
def test_rows_that_start_no_window_do_not_hand_a_spike_on(cross_episodes, tmp_path):
    episode = {"t": np.arange(10), "done": np.arange(10) == 9}
    with rdb.Buffer(50, tmp_path, sampler=rdb.Prioritized(alpha=1), seed=0) as buf:
        buf.update_priorities(buf.extend(episode)[:1], 1000.0)
        train_on_windows(buf, rdb.Window(4, cross_episodes=cross_episodes), 3, episode)
        assert set(buf.priorities(buf.ids())) == {0.1}

        start, last = buf.episodes()[-1].ids[[0, -1]]
        buf.update_priorities([start, last], [2.0, 500.0])
        buf.sample(4)  # A look that updates nothing.
    with rdb.open(tmp_path) as buf:
        assert buf.priorities(buf.add(t=0, done=False)) == 2
        buf.update_priorities(buf.sample(1).ids[:0], [])
        assert buf.priorities(buf.add(t=1, done=False)) == 2
        buf.update_priorities(start, 3.0)  # After a draw from all rows.
        assert buf.priorities(buf.add(t=2, done=False)) == 500


def test_the_highest_priority_follows_changes_in_any_of_many_partitions():
    rng, buf = np.random.default_rng(0), rdb.Buffer(600, sampler=rdb.Prioritized())
    for _ in range(400):
        buf.extend(x=np.zeros(5), partition=rng.integers(300, size=5), priority=rng.random(5))
        buf.update_priorities(buf.sample(3).ids, rng.random(3) / 2)
        highest = buf.priorities(buf.ids()).max()
        added = buf.add(x=0, partition=int(rng.integers(300)))
        assert buf.priorities(added) == highest
        buf.update_priorities(added, 0)


@pytest.mark.parametrize("view", [rdb.Window(16), rdb.Window(8, cross_episodes=True)])
def test_a_spike_dies_out_with_several_vector_steps_between_updates(view):
    buf, envs = rdb.Buffer(2000, sampler=rdb.Prioritized(alpha=1), seed=0), np.arange(8)
    for step in range(1000):
        ids = buf.extend(done=(step + envs) % 50 == 49, stream=envs, priority=1000.0 if step == 40 else None)
        if step > 40 and step % 4 == 0:
            buf.update_priorities(buf.sample(128, view=view).ids, 0.1)
    assert buf.priorities(ids).max() <= 1
    assert (buf.priorities(buf.ids()) == 1000).mean() == 0
