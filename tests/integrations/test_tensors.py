import jax
import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb._tensors import to_jax, to_torch
from tests.marks import jax_with_64_bits

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "Q", "f2", "f4", "f8", "c8", "c16"]


def filled():
    buf = rdb.Buffer(
        100, seed=0, fields={"points": rdb.Field(shape=(None, 3)), "note": rdb.Field(dtype=object)}
    )
    for step in range(10):
        buf.add(
            obs={"depth": np.full((2, 2), 60_000 + step, np.uint16), "step": step},
            reward=1.0,
            points=np.ones((step % 3, 3), np.float32),
            note=f"step {step}",
            terminated=False,
            partition="demo",
        )
    return buf


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_and_shape_converts(dtype, shape):
    array = np.ones(shape, dtype)
    np.testing.assert_array_equal(to_torch(array).numpy(), array, strict=True)
    converted = to_jax(array)
    assert isinstance(converted, jax.Array)
    assert converted.shape == shape
    np.testing.assert_array_equal(converted, array)


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
def test_torch_keeps_the_largest_unsigned_values(dtype):
    assert to_torch(np.array([np.iinfo(dtype).max], dtype)).tolist() == [np.iinfo(dtype).max]


@pytest.mark.filterwarnings("error")
def test_arrays_that_torch_cannot_share_are_copied():
    values = np.arange(4, dtype=np.float32)
    assert to_torch(values[::-1]).tolist() == [3, 2, 1, 0]
    assert to_torch(values[:1][::-1]).tolist() == [0]
    assert to_torch(values.astype(">f4")).tolist() == [0, 1, 2, 3]
    assert to_torch(np.broadcast_to(np.float32(7), 2)).tolist() == [7, 7]
    assert to_torch(np.float32(7)).item() == 7


@pytest.mark.parametrize("convert", [to_torch, to_jax])
@pytest.mark.parametrize("array", [np.array(["a"]), np.array([None]), np.zeros(1, "M8[s]")])
def test_what_is_no_number_is_refused(convert, array):
    with pytest.raises(TypeError, match="has no dtype like"):
        convert(array)


@pytest.mark.parametrize(
    "value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e39)]
)
def test_jax_never_changes_a_number_that_does_not_fit_in_32_bits(value):
    for array in (np.array(value), np.array([1, value], value.dtype)):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            to_jax(array)
        with jax_with_64_bits():
            np.testing.assert_array_equal(np.asarray(to_jax(array)), array, strict=True)


def test_jax_narrows_what_fits():
    assert to_jax(np.array([2**31 - 1, -(2**31)])).tolist() == [2**31 - 1, -(2**31)]
    np.testing.assert_array_equal(to_jax(np.array([0.1, np.inf, np.nan])), np.float32([0.1, np.inf, np.nan]))


@pytest.mark.parametrize(("method", "kind"), [("torch", torch.Tensor), ("jax", jax.Array)])
def test_a_batch_converts_with_its_nesting_and_attributes(method, kind):
    batch = filled().sample(8, view=rdb.NStep(2, gamma=0.5))
    converted = getattr(batch, method)()
    pairs = [
        (converted["obs"]["depth"], batch["obs"]["depth"]),
        (converted["reward"], batch["reward"]),
        (converted.weights, batch.weights),
        (converted.discount, batch.discount),
        *zip(converted["points"], batch["points"], strict=True),
    ]
    for tensor, array in pairs:
        assert isinstance(tensor, kind)
        np.testing.assert_array_equal(np.asarray(tensor), array, strict=True)
    assert converted["note"] == batch["note"]
    assert converted.mask is None
    np.testing.assert_array_equal(converted.ids, batch.ids, strict=True)
    assert isinstance(converted.ids, np.ndarray)
    assert converted.partitions.tolist() == ["demo"] * 8


def test_batch_torch_shares_memory_on_the_cpu():
    batch = filled().sample(8)
    for converted in (batch.torch(), batch.torch("cpu")):
        assert converted["obs"]["depth"].data_ptr() == batch["obs"]["depth"].ctypes.data


def test_batch_torch_moves_everything_to_the_device():
    converted = filled().sample(4, view=rdb.Window(3, pad=True), fields=["obs"]).torch("meta")
    tensors = (converted["obs"]["step"], converted.weights, converted.mask, converted.first)
    assert {tensor.device.type for tensor in tensors} == {"meta"}


def test_converted_batches_update_priorities():
    buf = rdb.Buffer(10, sampler=rdb.Prioritized(), seed=0)
    buf.extend(x=np.arange(10.0), partition=np.arange(10) % 2)  # The second partition's ids need 64 bits.
    for convert in (rdb.Batch.torch, rdb.Batch.jax):
        batch = convert(buf.sample(10, replace=False))
        assert buf.update_priorities(batch.ids, batch["x"] + 1) == 10
        np.testing.assert_array_equal(buf.priorities(batch.ids), np.asarray(batch["x"]) + 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_non_blocking_copy_to_cuda_has_the_values():
    array = np.arange(1 << 20, dtype=np.float32)
    tensor = to_torch(array, "cuda", non_blocking=True)
    array[:] = 0  # The copy reads pinned memory, not this.
    assert tensor.is_cuda
    assert torch.equal(tensor.cpu(), torch.arange(1 << 20, dtype=torch.float32))


def test_tensors_are_added_with_their_values_whether_or_not_numpy_can_view_them():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor, buf = torch.tensor(values), rdb.Buffer(99)
    given = [
        values,
        tensor,
        tensor.T.contiguous().T,
        tensor.double(),
        tensor.bfloat16(),
        tensor.clone().requires_grad_(),
        torch._neg_view(-tensor),
        jax.device_put(values),
        jax.device_put(values).astype("bfloat16"),
    ]
    for each in given:
        buf.extend(x=each)
    tensor += 1
    assert buf.get(buf.ids())["x"].tolist() == values.tolist() * len(given)
    for wrong in (tensor[:, :2], tensor.to("meta"), jax.random.split(jax.random.key(0))):
        with pytest.raises(rdb.SchemaError, match="'x'"):
            buf.extend(x=wrong)
