"""Where NumPy 1 and 2 differ, replaydb must not. `make versions-check` runs this on 1.24 and 1.26."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import replaydb as rdb


@pytest.mark.parametrize("given", [int, np.int64, np.array])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", 256), ("int8", -129), ("uint64", -1), ("int32", 2**31), ("float32", 2**24 + 1)],
)
def test_an_integer_that_does_not_fit_is_refused(dtype, value, given):
    """NumPy 1 wraps it around, and compares a scalar in the dtype that its value fits."""
    buf = rdb.Buffer(9, fields={"x": rdb.Field(dtype=dtype, mutable=True)})
    buf.add(x=1)
    with pytest.raises(rdb.SchemaError, match="cannot hold"):
        buf.add(x=given(value))
    with pytest.raises(rdb.SchemaError, match="cannot hold"):
        buf.extend(x=[1, given(value)])
    with pytest.raises(rdb.SchemaError, match="cannot hold"):
        buf.update([0], x=[given(value)])
    assert buf.get(buf.ids())["x"].tolist() == [1]


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint64])
def test_numpy_integers_mean_what_python_ones_do(dtype):
    """On NumPy 1, a uint64 and an int make a float."""
    batches = []
    for number in (int, dtype):
        buf = rdb.Buffer(number(200), seed=number(3))
        for step in range(250):
            buf.add(obs=step, reward=1.0, stream=number(step % 2), partition=number(7))
        batch = buf.sample(number(200), view=rdb.Window(number(4)))
        batches.append((batch.ids, batch["obs"], list(buf.partitions)))
    np.testing.assert_equal(*batches)


def test_a_seed_draws_the_same_on_every_numpy():
    buf = rdb.Buffer(99, sampler=rdb.Prioritized(np.float32(0.5), np.float64(0.4)), seed=0)
    steps = np.arange(50, dtype=np.float32)
    buf.extend(obs=steps, next_obs=steps + 1, reward=steps / 7, terminated=steps == 20, priority=steps + 1)
    batch = buf.sample(4, view=rdb.NStep(3, np.float32(0.5)))
    assert batch.ids.tolist() == [36, 20, 5, 2]
    assert_allclose(batch["reward"], np.array([64, 20, 9.75, 4.5]) / 7, rtol=1e-6)
    assert_allclose(batch.weights, (3 / np.array([37, 21, 6, 3])) ** 0.2, rtol=1e-6)
    assert batch.discount.tolist() == [0.125, 0, 0.125, 0.125]
    assert batch["reward"].dtype == batch.weights.dtype == batch.discount.dtype == np.float32


def test_a_tracked_generator_resumes_with_what_it_has_spawned(tmp_path):
    """NumPy 1's generators leave their seed sequence out of a state."""
    first, second = np.random.default_rng(1), np.random.default_rng(2)
    with rdb.Buffer(9, tmp_path) as buf:
        buf.track(rng=first)
        first.random(), first.bit_generator._seed_seq.spawn(2)
        buf.checkpoint()
    with rdb.Buffer(9, tmp_path) as buf:
        buf.track(rng=second)
    assert second.bit_generator._seed_seq.state == first.bit_generator._seed_seq.state
    assert second.random() == first.random()
