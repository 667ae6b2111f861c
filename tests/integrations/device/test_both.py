"""What holds for the torch buffer and the JAX one alike, beyond the model."""

import copy
import pickle

import numpy as np
import pytest
from scipy.stats import chisquare

import replaydb as rdb
from replaydb.maintenance import verify
from tests.integrations.device.drivers import EXAMPLE, Jax, Torch, steps

pytestmark = pytest.mark.parametrize("driver", [Torch, Jax])


def filled(driver, count, capacity=40, path=None, envs=4, **options):
    buf = driver(EXAMPLE, capacity, path, num_envs=envs, **options)
    for t in range(count):
        buf.extend(steps(t, envs))
    return buf


@pytest.mark.parametrize("sampler", [None, rdb.Prioritized(0.5)])
@pytest.mark.parametrize("view", [None, rdb.Window(3)])
def test_draws_follow_the_chances(driver, sampler, view):
    buf = filled(driver, 25, 1400, envs=70, sampler=sampler)
    ids = np.arange(350, 1750)
    chances = np.ones(1400)
    if sampler:
        buf.update_priorities(ids, (ids % 7 + 1.0) ** 2)
        chances = ids % 7 + 1.0
    starts = 1400 if view is None else 1260
    drawn = np.concatenate([buf.sample(20_000, view=view)[".ids"] for _ in range(4)])
    counts = np.bincount(drawn - 350)
    assert len(counts) == starts
    assert 0.001 < chisquare(counts, len(drawn) * chances[:starts] / chances[:starts].sum()).pvalue < 0.999


def test_a_row_without_mass_is_never_drawn(driver):
    buf = filled(driver, 10, 2000, envs=200, sampler=rdb.Prioritized(1, eps=0))
    priorities = np.zeros(2000, np.float32)
    priorities[[0, 1023, 1999]] = 1e-20, 3e-20, 1e-20
    buf.update_priorities(np.arange(2000), priorities)
    assert set(buf.sample(5000)[".ids"]) == {0, 1023, 1999}
    buf.update_priorities(np.arange(2000), 0.0)
    assert not buf.can_sample() and set(buf.sample(5)[".ids"]) == {-1}


@pytest.mark.parametrize("priorities", [[1000, 1100, 1, 900], [0, 0, 1e-7, 2e-7]])
def test_a_high_alpha_neither_overflows_nor_vanishes(driver, priorities):
    buf = filled(driver, 0, sampler=rdb.Prioritized(12, 1))
    assert not buf.can_sample()
    buf.extend(steps(0, 4), priority=np.array(priorities, np.float32))
    masses, batch = (np.array(priorities) + 1e-6) ** 12, buf.sample(2000)
    chances = masses / masses.sum()
    np.testing.assert_allclose(batch[".probabilities"], chances[batch[".ids"]], rtol=1e-4)
    np.testing.assert_allclose(np.bincount(batch[".ids"], minlength=4) / 2000, chances, atol=0.04)


def test_a_late_update_never_lands_on_a_newer_row(driver):
    buf = filled(driver, 10, sampler=rdb.Prioritized())
    for t in range(10, 30):
        buf.extend(steps(t, 4))
        buf.update_priorities(np.r_[-1, : 4 * t - 36, 4 * t + 4 : 4 * t + 44][-60:], 9.0)
        assert (buf.priorities(np.arange(4 * t - 36, 4 * t + 4)) == 1).all()
    gone = buf.get(np.array([0, 100, 999]))
    assert gone[".ids"].tolist() == [-1, 100, -1] and gone["obs"][:, 0].tolist() == [0, 25, 0]


def test_priorities_that_are_not_finite_are_passed_over_and_reported(driver, tmp_path):
    buf = filled(driver, 1, path=tmp_path, sampler=rdb.Prioritized())
    buf.update_priorities(np.arange(4), np.array([[np.nan], [np.inf], [-3], [2]], np.float32))
    assert buf.priorities(np.arange(4)).tolist() == [1, 1, 3, 2]
    with pytest.warns(RuntimeWarning, match="2 priorities were NaN or infinite"):
        buf.checkpoint()
    buf.close()


@pytest.mark.parametrize("sampler", [None, rdb.Prioritized()])
def test_a_resumed_run_draws_the_same_bits(driver, sampler, tmp_path):
    def go_on(buf, start):
        for t in range(start, start + 12):
            buf.extend(steps(t, 37))
            batch = buf.sample(50, view=rdb.NStep(3, 0.9))
            if sampler:
                buf.update_priorities(batch[".ids"], np.sin(batch["obs"]) ** 2)
            yield {name: value.tobytes() for name, value in batch.items()}

    buf = filled(driver, 0, 333, tmp_path, 37, sampler=sampler)
    list(go_on(buf, 0))
    buf.checkpoint_async({"t": 12})
    expected = list(go_on(buf, 12))
    buf.close()
    buf = filled(driver, 0, 333, tmp_path, 37)
    assert buf.buf.meta == {"t": 12} and buf.buf.sampler == sampler
    assert list(go_on(buf, 12)) == expected
    buf.close()


def test_a_checkpoint_writes_only_the_new_steps(driver, tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    buf = filled(driver, 100, 200_000, tmp_path, 1000, sampler=rdb.Prioritized())
    buf.checkpoint()
    before = size()
    buf.extend(steps(100, 1000))
    buf.update_priorities(np.arange(10), 2.0)
    buf.checkpoint()
    assert size() - before < before / 15
    buf.close()
    assert verify(tmp_path).ok


def test_an_older_checkpoint_and_a_larger_capacity(driver, tmp_path):
    buf = filled(driver, 25, path=tmp_path)
    buf.checkpoint()
    buf.extend(steps(25, 4))
    buf.checkpoint()
    buf.close()
    with pytest.raises(rdb.CapacityError, match="need a capacity of 40 rows"):
        filled(driver, 0, 20, tmp_path)
    buf = filled(driver, 0, 70, tmp_path, checkpoint=1)
    buf.extend(steps(25, 4))
    batch = buf.sample(2000, view=rdb.NStep(2, 1))
    assert set(batch[".ids"]) == set(range(60, 104))
    assert (batch["obs"][:, 0] == batch[".ids"] // 4 + 1000 * (batch[".ids"] % 4)).all()
    assert (batch[".steps"] == np.where(batch[".ids"] < 100, 2, 1)).all()
    buf.close()


def test_it_opens_an_ordinary_store_of_vector_steps(driver, tmp_path):
    with rdb.Buffer(40, tmp_path) as plain:
        for t in range(13):
            plain.extend(steps(t, 4), stream=np.arange(4), partition="run")
    buf = filled(driver, 0, path=tmp_path)
    buf.extend(steps(13, 4))
    assert buf.get(np.array([48]), rdb.NStep(5, 1))["next_obs"].tolist() == [[14]]
    buf.checkpoint()
    buf.close()
    with rdb.open(tmp_path, readonly=True) as plain:
        assert plain.partitions == {"run": 40} and len(plain.episodes()) == 4


def test_no_view_crosses_a_row_that_was_removed(driver, tmp_path):
    view = [rdb.Window(2, before=2, pad=True), rdb.NStep(3, 1)]
    with rdb.Buffer(38, tmp_path, sampler=rdb.Prioritized()) as plain:  # Its oldest step lacks two rows.
        for t in range(13):
            plain.extend(steps(t, 4), stream=np.arange(4))
        plain.remove([29, 34, 38])
        plain.update_priorities([50], [1e300])
        ids = plain.ids()
        expected = plain.get(ids, view=view)
    buf = filled(driver, 0, path=tmp_path)
    found = buf.get(ids, view)
    assert found[".mask"].tolist() == expected.mask.tolist()
    assert found["reward"].tolist() == expected["reward"].tolist()
    buf.extend(steps(13, 4))
    assert buf.checkpoint().rows == 37
    buf.close()


def test_a_store_that_does_not_fit_is_refused_and_left_as_it_was(driver, tmp_path):
    buf = filled(driver, 10, path=tmp_path / "a")
    buf.checkpoint()
    buf.close()
    for envs in (2, 3, 8):
        with pytest.raises(rdb.StoreError, match=f"steps of 4 environments, not {envs}"):
            filled(driver, 0, path=tmp_path / "a", envs=envs)
    with rdb.open(tmp_path / "a") as plain:
        assert len(plain) == 40 and len(plain.checkpoints) == 1
    with rdb.Buffer(40, tmp_path / "b") as plain:
        plain.extend(steps(0, 8), stream=np.arange(8) // 2)
    with pytest.raises(rdb.StoreError, match="added in turn"):
        filled(driver, 0, path=tmp_path / "b")
    with rdb.Buffer(40, tmp_path / "c", fields={"obs": rdb.Field(shape=(None,))}) as plain:
        plain.extend(steps(0, 4), stream=np.arange(4))
    with pytest.raises(rdb.SchemaError, match="'obs' varies in length"):
        filled(driver, 0, path=tmp_path / "c")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (steps(1, 5), "first axis must be the buffer's num_envs, which is 4"),
        ({"obs": np.zeros((4, 2), np.float32)}, r"'obs' has shape \(4, 2\), but the buffer holds \(4, 1\)"),
        ({"terminated": np.zeros(4, np.float32)}, "a cast from float32 could change"),
        ({"more": np.zeros(4, np.float32)}, "the rows have the fields"),
    ],
)
def test_a_step_that_does_not_fit_changes_nothing(driver, change, message):
    buf = filled(driver, 1)
    with pytest.raises(rdb.SchemaError, match=message):
        buf.extend(steps(1, 4) | change)
    assert int(buf.count()) == 4


@pytest.mark.parametrize("value", [["a"] * 4, [np.zeros(k) for k in range(4)], np.array([{}] * 4)])
def test_ragged_and_object_fields_are_refused(driver, value):
    buf = filled(driver, 1)
    with pytest.raises(rdb.SchemaError, match="only arrays of numbers with fixed shapes"):
        buf.buf.extend(*[buf.state] if driver is Jax else [], steps(1, 4) | {"obs": value})


def test_a_capacity_that_does_not_fit_says_what_it_needs(driver):
    example = {"pixels": np.zeros((1000, 1000), np.uint8)}
    with pytest.raises(rdb.CapacityError, match=r"100,000,000 rows need 100,000\.40 GB on .*room for"):
        driver(example, 1e8, num_envs=1).extend({"pixels": example["pixels"][None]})


def test_bad_options(driver):
    with pytest.raises(ValueError, match="between two steps"):
        filled(driver, 0, 7)
    with pytest.raises(ValueError, match="Uniform"):
        filled(driver, 0, sampler=rdb.Ranked())
    with pytest.raises(rdb.SchemaError, match="names 'dead'"):
        filled(driver, 1, roles={"terminated": "dead"})
    buf = filled(driver, 1)
    with pytest.raises(ValueError, match="NStep"):
        buf.sample(4, view=rdb.Episodes())
    with pytest.raises(ValueError, match="batch_size"):
        buf.sample(0)
    with pytest.raises(ValueError, match="keeps none"):
        buf.update_priorities(np.arange(2), np.ones(2))
    for numbers in (np.arange(4), 2):
        with pytest.raises(TypeError, match="a bool for each environment"):
            buf.end_episode(numbers)
    for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match="a DeviceBuffer cannot be pickled"):
            duplicate(buf.buf)
    with pytest.raises(rdb.StateError, match="without a path"):
        buf.checkpoint()
    with pytest.raises(ValueError, match=r"ids of shape \(2,\), but priorities of \(3,\)"):
        filled(driver, 1, sampler=rdb.Prioritized()).update_priorities(np.arange(2), np.ones(3))


def test_flags_by_agent_are_stored_but_have_no_views(driver, tmp_path):
    example = {"obs": np.zeros(2, np.float32), "reward": np.zeros(2, np.float32), "done": np.zeros(2, bool)}
    buf = driver(example, 8, tmp_path, num_envs=1)
    for done in ([True, False], [True, True], [False, False]):
        buf.extend({name: value[None] for name, value in (example | {"done": np.array(done)}).items()})
    assert buf.sample(3)["done"].shape == (3, 2)
    with pytest.raises(rdb.SchemaError, match="each agent has flags"):
        buf.sample(3, view=rdb.NStep(2, 1))
    buf.checkpoint()
    buf.close()
    with rdb.open(tmp_path, readonly=True) as store:
        assert [len(episode) for episode in store.episodes()] == [2, 1]


def test_names_in_doubt_are_voiced(driver, tmp_path):
    example = {"reward": np.float32(0), "not_done": np.float32(1), "timeout": np.int32(30)}
    buf = driver(example, 8, tmp_path, num_envs=1)
    buf.extend({name: value[None] for name, value in example.items()})
    with pytest.warns(RuntimeWarning, match="ignore the field 'not_done'"):
        buf.sample(1, view=rdb.NStep(2, 1))
    with pytest.warns(RuntimeWarning, match="'timeout' is taken for a flag"):
        buf.checkpoint()
    buf.close()
