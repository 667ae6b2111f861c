"""Moves a loader's batches to a torch device, from one thread for use in another."""

from collections.abc import Callable
from functools import partial
from typing import Any

from replaydb._extras import require
from replaydb._tensors import to_torch
from replaydb.batch import Batch, converted


class Device:
    """Make it in the caller's thread: the current device and the current stream are each thread's own."""

    def __init__(self, device: Any) -> None:
        self._torch = torch = require("torch", "torch")
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            message = f'device is a torch device, such as "cpu" or "cuda:0", not {device!r}'
            raise ValueError(message) from error
        current = getattr(getattr(torch, device.type, None), "current_device", None)
        if device.index is None and device.type != "cpu" and current is not None:
            device = torch.device(device.type, current())
        self._device = device
        # On a stream of its own, a copy need not queue behind the training step.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def send(self, batch: Batch) -> Callable[[], Batch]:
        """Starts the copy, on any thread. The thread that will use the batch calls the result to get it."""
        if self._stream is None:
            moved = batch.torch(self._device)
            return lambda: moved
        cuda, tensors = self._torch.cuda, []

        def copy(array: Any) -> Any:
            tensors.append(to_torch(array, self._device, non_blocking=True))
            return tensors[-1]

        # Selecting the device first keeps pinning, and leaving the stream, from opening a context on GPU 0.
        with cuda.device(self._device), cuda.stream(self._stream):
            moved = converted(batch, copy)
            return partial(self._receive, moved, tensors, self._stream.record_event())

    def _receive(self, batch: Batch, tensors: list[Any], copied: Any) -> Batch:
        stream = self._torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        for tensor in tensors:
            tensor.record_stream(stream)  # Or a later copy could reuse its memory while this stream reads it.
        return batch
