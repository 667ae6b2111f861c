"""What a device copy sends, what it holds, and what it refuses."""

import copy as copying
import gc
import threading
import weakref

import jax
import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb import _devices
from replaydb.buffer._copy import held, in_jax, in_torch
from tests.integrations.device_copy.support import (
    DEVICES,
    JAX_CPU,
    JAX_DEVICES,
    assert_as_on_host,
    assert_draws_alike,
)
from tests.marks import jax_with_64_bits

OBS, SCORE, SLOT = 1000, 4, 4
ROW = OBS + SCORE + SLOT
BATCH_OF_ONE = SLOT + 8 + 4  # With its probability and weight.


def rows(start, count):
    numbers = np.arange(start, start + count, dtype=np.float32)
    return {"obs": numbers.repeat(OBS // 4).reshape(count, -1), "score": numbers}


def filled(capacity, count, **options):
    buf = rdb.Buffer(capacity, fields={"score": rdb.Field(mutable=True)}, seed=0, **options)
    buf.extend(rows(0, count))
    return buf


def assert_true(buf, copy):
    assert_as_on_host(copy.get(buf.ids()), buf.get(buf.ids()), copy.device)


@pytest.fixture
def sent(monkeypatch):
    """Gives the bytes that have become tensors since it was last called."""
    sizes, from_numpy = [], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda array: sizes.append(array.nbytes) or from_numpy(array))
    return lambda: sum(sizes.pop() for _ in range(len(sizes)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_only_new_and_changed_rows_are_uploaded(device, sent):
    buf = filled(100, 60, sampler=rdb.Prioritized())
    copy = buf.to_device(device)
    assert sent() == copy.stats()["uploaded_bytes"] == 60 * ROW

    def before_a_batch():
        copy.sample(1)
        return sent() - BATCH_OF_ONE

    assert before_a_batch() == 0
    for start in range(60, 330, 30):
        buf.extend(rows(start, 30))
        assert sent() == 0
        assert before_a_batch() == 30 * ROW
    buf.extend(rows(330, 250))
    assert before_a_batch() == 100 * ROW
    ids = buf.ids()
    for _ in range(200):
        buf.update([ids[3], ids[9], ids[3], 0, -1], score=5)
    assert before_a_batch() == 2 * (SCORE + SLOT)
    buf.update(buf.add({name: values[0] for name, values in rows(0, 1).items()}), score=1)
    assert before_a_batch() == ROW
    buf.update_priorities(ids, 3)
    buf.make_mutable("obs")
    buf.remove(ids[::2])  # The host moves the others.
    buf.resize(500)
    assert before_a_batch() == 0
    buf.extend(rows(600, 300))  # The device's arrays grow.
    assert before_a_batch() == 300 * ROW
    buf.add_field("value", np.int16(3))
    assert before_a_batch() == len(buf) * (2 + SLOT)
    assert copy.stats()["rows"] == len(buf)
    assert_true(buf, copy)


def test_a_reservoir_uploads_only_the_rows_that_it_keeps(sent):
    buf = filled(50, 50, evict="reservoir")
    copy = buf.to_device("cpu")
    size = copy.stats()["device_bytes"]
    for start in range(50, 2000, 50):
        before, _ = buf.ids(), sent()
        buf.extend(rows(start, 50))
        copy.sample(1)
        assert sent() - BATCH_OF_ONE == len(np.setdiff1d(buf.ids(), before)) * ROW
    assert copy.stats()["device_bytes"] == size < 1.1 * 50 * ROW
    assert_true(buf, copy)


def test_a_view_sends_no_wide_field(sent):
    buf, obs = rdb.Buffer(None), rows(0, 41)["obs"]
    goals = {"achieved_goal": obs[:, :1], "desired_goal": obs[:, :1] * 0, "state": obs}
    buf.extend(
        obs={name: own[:-1] for name, own in goals.items()},
        next_obs={name: own[1:] for name, own in goals.items()},
        reward=obs[1:, 0],
        terminated=obs[1:, 0] % 4 == 0,
    )
    copy, returns, her = buf.to_device("cpu"), rdb.NStep(3, 0.9), rdb.Hindsight(lambda a, d: a - d)
    for view in (returns, rdb.Window(4), rdb.Offsets({"obs": [-1, 0]}), rdb.Episodes(), her, [her, returns]):
        sent()
        copy.sample(10, view=view)
        assert sent() < 10 * OBS / 5


def test_a_subset_holds_its_rows_and_the_steps_that_views_have_read(sent):
    buf = filled(None, 100)
    copy = buf.select([10, 50]).to_device("cpu")
    assert sent() == 2 * ROW
    buf.extend(rows(100, 5))
    for expected in (6, 0):
        batch = copy.get([10, 50], view=rdb.Window(4))
        assert sent() // OBS == expected
        assert batch["obs"][:, :, 0].tolist() == [[10, 11, 12, 13], [50, 51, 52, 53]]
    with pytest.raises(KeyError, match="the subset has no row with id 11"):
        copy.get([11])


@pytest.mark.parametrize("codec", ["video", "jpeg"])
def test_pictures_are_decoded_once(codec, sent, monkeypatch):
    buf, small = rdb.Buffer(None, fields={"camera": rdb.Field(compress=codec)}), {"camera": (16, 24)}
    for t in range(9):
        buf.add(camera=np.roll(np.arange(32 * 48 * 3).reshape(32, 48, 3) // 20, t, 0).astype(np.uint8), t=t)
    copy, scaled = buf.to_device("cpu"), buf.to_device("cpu", resize=small)
    assert scaled.stats()["device_bytes"] < copy.stats()["device_bytes"] / 3
    ids, view = buf.ids(), rdb.Offsets({"camera": [-1, 0]})
    for options in ({}, {"resize": small}, {"resize": {"camera": (8, 8)}}, {"resize": {}}):
        assert_as_on_host(copy.get(ids, view=view, **options), buf.get(ids, view=view, **options), "cpu")
        assert_as_on_host(scaled.get(ids, **options), buf.get(ids, **{"resize": small} | options), "cpu")
    monkeypatch.setattr("replaydb._kernels.read.gather.finish_reading", None)
    assert copy.sample(4, view=view)["camera"].shape == (4, 2, 32, 48, 3)
    assert scaled.sample(4)["camera"].shape == (4, 16, 24, 3)
    with pytest.raises(TypeError):
        buf.sample(4)


def test_rows_and_updates_from_a_connection():
    with filled(20, 5) as buf, buf.share().connect() as connection:
        copy = buf.to_device("cpu")
        connection.extend(rows(5, 10))
        connection.update([2], score=[-1])
        connection.flush()
        assert copy.get(np.arange(15))["score"].tolist() == [0, 1, -1, *range(3, 15)]
        with pytest.raises(TypeError, match="a Connection has no device copy"):
            connection.select([1]).to_device("cpu")


def test_another_thread_may_write():
    buf = filled(64, 64)
    copy = buf.to_device("cpu")
    writer = threading.Thread(target=lambda: [buf.extend(rows(n, 4)) for n in range(64, 8000, 4)])
    writer.start()
    for _ in range(200):
        batch = copy.sample(16)
        assert batch["obs"][:, -1].tolist() == batch.ids.tolist()
    writer.join()


def test_many_partitions():
    buf, rng = rdb.Buffer(3000), np.random.default_rng(0)
    copy = buf.to_device("cpu")
    for start in range(0, 10_000, 1000):
        buf.extend(x=np.arange(start, start + 1000), partition=rng.integers(40, size=1000))
        assert_true(buf, copy)


@pytest.mark.parametrize("device", JAX_DEVICES)
def test_jax_writes_in_place_and_compiles_few_sizes(device):
    buf = filled(64, 64)
    with jax.transfer_guard("disallow"):
        copy = buf.to_device(device)
        arrays = [each.array for each in copy._held.columns.values()]
        address, compiled = arrays[0].unsafe_buffer_pointer(), in_jax._put._cache_size()
        for count in range(1, 17):
            buf.extend(rows(100 * count, count))
            batch = copy.sample(4)
    assert in_jax._put._cache_size() - compiled <= 5
    assert arrays[0].is_deleted()
    assert copy._held.columns[0].array.unsafe_buffer_pointer() == address
    assert jax.jit(lambda batch: batch["obs"][:, 0] - batch["score"])(batch).tolist() == [0] * 4
    assert_true(buf, copy)


@pytest.mark.parametrize("device", DEVICES)
def test_priorities_may_be_on_the_device(device):
    buf = filled(64, 64, sampler=rdb.Prioritized())
    copy = buf.select(buf.ids()).to_device(device)
    batch = copy.get([3, 5])
    assert copy.update_priorities(batch.ids, batch["score"] * 2) == 2
    assert buf.priorities([3, 5]).tolist() == [6, 10]


def test_a_number_that_jax_cannot_hold_fails_only_its_own_batches():
    buf = rdb.Buffer(8)
    buf.extend(time=np.array([1, 2, 3 << 40]), x=np.float32([1, 2, 3]))
    for copy in (buf.to_device(JAX_CPU), buf.select([0]).to_device(JAX_CPU)):
        batch = copy.get([0], view=rdb.Offsets({"x": [2], "time": [1]}))
        assert (batch["x"].tolist(), batch["time"].tolist()) == ([[3]], [[2]])
        assert copy.stats()["fields"] == ["x"]
        with pytest.raises(ValueError, match="JAX would narrow int64"):
            copy.get([0], view=rdb.Window(3))


def test_jax_may_widen_its_numbers_later():
    buf = rdb.Buffer(8)
    buf.extend(x=np.array([0.1]))
    copy = buf.to_device(JAX_CPU)
    with jax_with_64_bits():
        assert copy.sample(1)["x"].tolist() == [0.1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_capacity_that_does_not_fit_says_what_it_needs(device):
    buf = filled(10**11, 3)
    with pytest.raises(rdb.CapacityError, match=r"100,000,000,000 rows need 106,675\.00 GB on .*room for"):
        buf.to_device(device)
    assert buf.select(buf.ids()).to_device(device).stats()["rows"] == 3


def test_a_copy_that_outgrows_the_device_goes_on_once_there_is_room(monkeypatch):
    buf = filled(None, 100)
    copy = buf.to_device("cpu")
    monkeypatch.setattr(_devices, "free_bytes", lambda device: 20 * OBS)
    buf.extend(rows(100, 10))
    assert_true(buf, copy)
    buf.extend(rows(110, 90))
    with pytest.raises(rdb.CapacityError, match=r"200 rows need .* to_device\(fields="):
        copy.sample(1)
    assert buf.to_device("cpu", fields="score").stats()["fields"] == ["score"]
    buf.resize(100)
    assert_true(buf, copy)


def test_an_interrupted_upload_is_made_again(monkeypatch):
    buf, put = filled(20, 20), in_torch.InTorch.put
    copy, calls = buf.to_device("cpu"), iter(range(1000))

    def flaky(*arguments):
        if next(calls) in (1, 6):
            raise KeyboardInterrupt
        return put(*arguments)

    monkeypatch.setattr(held, "_BYTES_AT_ONCE", 16)
    monkeypatch.setattr(in_torch.InTorch, "put", flaky)
    buf.update(buf.ids(), score=-1)
    buf.extend(rows(20, 10))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            copy.sample(1)
    assert_true(buf, copy)


def test_a_batch_is_the_callers_own_in_any_mode():
    buf = filled(4, 4)
    with torch.inference_mode():
        copy = buf.to_device("cpu")
    copy.get(buf.ids())["obs"].zero_()
    buf.extend(rows(4, 1))
    assert_true(buf, copy)


def test_closing_or_dropping_frees_the_memory():
    buf = filled(8, 8)
    for end in (lambda copies: copies[0].close(), lambda copies: (copies.clear(), gc.collect())):
        copies = [buf.to_device("cpu")]
        batch, array = copies[0].get([2]), weakref.ref(copies[0]._held.columns[0].array)
        end(copies)
        assert array() is None
        assert batch["score"].tolist() == [2]
    with buf.to_device("cpu") as copy:
        assert repr(copy) == f"<DeviceCopy on cpu of {buf!r}>"
    for call in (copy.sample, copy.get, copy.epoch):
        with pytest.raises(rdb.StateError, match="the device copy is closed"):
            call(1)
    copy = buf.to_device("cpu")
    buf.close()
    with pytest.raises(rdb.StateError, match="the buffer is closed"):
        copy.sample(1)
    copy.close()


def test_bad_arguments():
    buf = filled(8, 8)
    with pytest.raises(ValueError, match="a torch device that this machine has, not 'gpu'"):
        buf.to_device("gpu")
    with pytest.raises(TypeError, match=r"one of jax\.devices\(\); not None"):
        buf.to_device(None)
    with pytest.raises(rdb.SchemaError, match="unknown field 'typo'"):
        buf.to_device("cpu", fields=["typo"])
    with pytest.raises(rdb.SchemaError, match="resize names 'obs'"):
        buf.to_device("cpu", resize={"obs": (2, 2)})
    with pytest.raises(TypeError, match="cannot be pickled"):
        copying.copy(buf.to_device("cpu"))
    empty = rdb.Buffer(8)
    for each, options in ((empty, {}), (buf, {"fields": ["typo"]}), (buf, {"view": rdb.Window(9)})):
        assert not assert_draws_alike(each, each, each.to_device("cpu"), 0, 1, **options)
