"""The devices to test on, and what a device copy's batch has to equal."""

import jax
import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb.batch import VIEW_ATTRIBUTES
from replaydb.buffer import engine_of

JAX_GPUS = [device for device in jax.devices() if device.platform != "cpu"]
JAX_CPU = jax.devices("cpu")[0]


def on_gpu(device, name, is_there):
    return pytest.param(device, id=name, marks=pytest.mark.skipif(not is_there, reason="needs a GPU"))


TORCH_DEVICES = ["cpu", on_gpu("cuda", "cuda", torch.cuda.is_available())]
JAX_DEVICES = [pytest.param(JAX_CPU, id="jax"), on_gpu(next(iter(JAX_GPUS), None), "jax-gpu", JAX_GPUS)]
DEVICES = TORCH_DEVICES + JAX_DEVICES


def assert_equal(actual, expected, where):
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for own, other in zip(actual, expected, strict=True):
            assert_equal(own, other, where)
    elif isinstance(expected, torch.Tensor | jax.Array):
        described = [(each.shape, each.dtype, each.device) for each in (actual, expected)]
        assert described[0] == described[1], where
        if isinstance(expected, jax.Array):
            assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes(), where
        elif not expected.is_meta:
            assert actual.cpu().numpy().tobytes() == expected.cpu().numpy().tobytes(), where
    else:
        np.testing.assert_equal(actual, expected, where)


def assert_as_on_host(batch, of_host, device):
    if isinstance(device, jax.Device):
        with jax.default_device(device):
            expected = of_host.jax()
    else:
        expected = of_host.torch(device)
    assert_equal(dict(batch), dict(expected), "fields")
    for name in ("ids", "partitions", "probabilities", "weights", *VIEW_ATTRIBUTES):
        assert_equal(getattr(batch, name), getattr(expected, name), name)


def assert_draws_alike(buf, rows, copy, seed, size, **options):
    """`rows` is the buffer or its subset. Both reads also leave the same random state behind."""
    outcomes = []
    for reader in (rows, copy):
        buf.reseed(seed)
        try:
            outcome = reader.sample(size, **options)
        except (ValueError, LookupError, rdb.ReplayError) as error:
            outcome = error
        outcomes.append((outcome, engine_of(buf).contents.random_state))
    (expected, state), (batch, own_state) = outcomes
    assert own_state == state
    if isinstance(expected, Exception) or isinstance(batch, Exception):
        assert repr(batch) == repr(expected)
        return False
    assert_as_on_host(batch, expected, copy.device)
    return True
