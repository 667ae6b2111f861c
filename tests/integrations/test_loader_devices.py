"""Batches on accelerators. All but the last test stand fakes in for the hardware."""

import contextlib
import threading

import numpy as np
import pytest
import torch

import replaydb as rdb


@pytest.fixture
def buf():
    buf = rdb.Buffer(100, seed=0, fields={"points": rdb.Field(shape=(None,))})
    buf.extend(x=np.arange(100.0), points=[np.ones(2)] * 100)
    return buf


class Stream:
    """Knows which copies its later work is ordered after."""

    def __init__(self, device):
        self.device, self.after = device, []

    def record_event(self):
        return list(self.after)

    def wait_event(self, event):
        self.after += event


class Copy:
    def __init__(self, tensor, device, stream):
        self.values, self.device, self.streams = tensor, device, [stream]
        stream.after.append(self)

    def record_stream(self, stream):
        self.streams.append(stream)


class Cuda(threading.local):
    """As in torch, each thread has its own current device and stream."""

    def __init__(self):
        self.index, self.current = 0, Stream(None)

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        yield
        setattr(self, name, before)

    def device(self, device):
        return self._setting("index", device.index)

    def stream(self, stream):
        return self._setting("current", stream)


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()

    def to(tensor, device, non_blocking=False):
        assert tensor.pinned_on == cuda.index
        return Copy(tensor, cuda.index if device.index is None else device.index, cuda.current)

    def pin_memory(tensor):
        tensor.pinned_on = cuda.index
        return tensor

    fakes = {"Stream": Stream, "device": cuda.device, "stream": cuda.stream}
    fakes |= {"current_device": lambda: cuda.index, "current_stream": lambda device: cuda.current}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    return cuda


@pytest.mark.parametrize(("device", "index"), [("cuda", 3), ("cuda:1", 1)])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_copies_go_to_the_callers_gpu_ahead_of_its_stream(buf, cuda, device, index, prefetch):
    cuda.index = 3
    with buf.loader(4, device=device, prefetch=prefetch) as loader:
        for _ in range(4):
            with cuda.stream(Stream(None)):
                batch = next(loader)
                assert batch["x"].values.tolist() == batch.ids.tolist()
                for copy in (batch["x"], *batch["points"], batch.weights, batch.probabilities):
                    assert copy.device == index
                    assert copy in cuda.current.after
                    assert cuda.current in copy.streams


def test_mps_gets_no_64_bit_floats(buf, monkeypatch):
    def to(tensor, device):
        if tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError("the MPS framework doesn't support float64")
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", to)
    for batch in (buf.sample(4).torch("mps"), next(buf.loader(4, device="mps"))):
        assert batch["x"].tolist() == batch.ids.tolist()
        assert batch.probabilities.tolist() == [np.float32(0.01)] * 4
    with pytest.raises(ValueError, match=r"cannot hold 1e\+300"):
        buf.get([buf.add(x=1e300, points=[])]).torch("mps")


def test_a_bad_device_is_refused_at_once(buf):
    with pytest.raises(ValueError, match=r"device .* not 'gpu'"):
        buf.loader(4, device="gpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_on_a_real_gpu_no_batch_is_read_early_or_overwritten():
    buf = rdb.Buffer(64, seed=0)
    buf.extend(x=np.repeat(np.arange(64, dtype=np.float32)[:, None], 1 << 18, axis=1))
    last, seen = torch.cuda.device_count() - 1, []
    with torch.cuda.device(last), torch.cuda.stream(torch.cuda.Stream()):
        busy = torch.zeros(4096, 4096, device="cuda")
        with buf.loader(32, device="cuda") as loader:
            for step in range(40):
                batch = next(loader)
                assert batch["x"].device.index == last
                for _ in range(10 * (step >= 20)):  # The reader first runs ahead of the copies, then lags.
                    busy = busy @ busy
                seen.append((batch.ids, batch["x"][:, -1].clone()))
        for ids, values in seen:
            assert values.tolist() == ids.tolist()
