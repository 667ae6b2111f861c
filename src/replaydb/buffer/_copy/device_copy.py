"""`DeviceCopy`: the buffer's own reads, with stand-ins for the fields that a device then gathers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace as with_changes
from numpy.typing import ArrayLike
from typing_extensions import Self

from replaydb._engine.engine import Engine
from replaydb._engine.options import checked_partition
from replaydb._engine.plans.pictures import picture_columns
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.source import Ids, Name
from replaydb._extras import require
from replaydb._values import as_count
from replaydb.batch import Batch, Parts, converted
from replaydb.buffer._copy.held import Held
from replaydb.buffer._copy.library import Library
from replaydb.errors import StateError
from replaydb.sampling import pipeline
from replaydb.sampling.readable import Mix, Readable, Reads, Subset, source_of
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.views.combining import Shape
from replaydb.sampling.views.view import Agents, Names, Resize, Views

__all__ = ["DeviceCopy"]

MaybeBatch = TypeVar("MaybeBatch", Batch, Batch | None)


class DeviceCopy:
    """A buffer's rows on a device, made by `Buffer.to_device` or `Subset.to_device`.

    Its reads give what the buffer's would, followed by `.torch(device)` or `.jax()`, and they use the
    buffer's random state. Rows are still added to the buffer, which is also what checkpoints them. Leaving a
    `with` block closes the copy. See docs/accelerators.md#a-device-copy-of-an-ordinary-buffer.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(obs=np.zeros((10, 4)))
        >>> with buf.to_device("cpu") as rows:  # Or "cuda".
        ...     rows.sample(32)["obs"].shape
        torch.Size([32, 4])
    """

    def __init__(
        self, engine: Engine, rows: Readable, reads: Reads, device: Any, fields: Names, resize: Resize
    ) -> None:
        self._engine, self._rows, self._reads = engine, rows, reads
        self._plan, self._library = Shape(None, fields, None, resize).plan, _library_for(device)
        self._resize = dict(self._plan.resize) or None
        with engine.lock:
            held = Held(engine, self._library, self._plan, rows.ids() if isinstance(rows, Subset) else None)
            held.catch_up()
            engine.watch(held)
        self._held: Held | None = held

    def __repr__(self) -> str:
        return f"<DeviceCopy on {self.device} of {self._rows!r}{', closed' * self.closed}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a DeviceCopy cannot be pickled or copied: call to_device() on the buffer again")

    @property
    def device(self) -> Any:
        """The torch or JAX device that holds the rows."""
        return self._library.device

    @property
    def closed(self) -> bool:
        """Whether the copy has been closed."""
        return self._held is None

    def stats(self) -> dict[str, Any]:
        """The `rows` and `fields` on the device, their `device_bytes`, and all `uploaded_bytes`."""
        with self._engine.lock:
            held = self._open()
            return {
                "rows": held.live_rows(),
                "fields": held.names(),
                "device_bytes": held.device_bytes,
                "uploaded_bytes": held.uploaded_bytes,
            }

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        partition: Name | None = None,
        mix: Mix = None,
        view: Views = None,
        agent: Agents = None,
        fields: Names = None,
        beta: float | None = None,
        sampler: Sampler | None = None,
        resize: Resize = None,
    ) -> Batch:
        """As `Buffer.sample`."""
        resize = self._resize if resize is None else resize
        request = Request(batch_size, replace, partition, mix, view, agent, fields, beta, sampler, resize)
        self._open()  # Rather than after waiting.
        limiter = self._engine.limit.limiter
        with nullcontext() if limiter is None else limiter.sampling(request.size):
            return self._read(request.shape, partial(self._reads.draw, request))

    def get(
        self,
        ids: ArrayLike,
        *,
        fields: Names = None,
        view: Views = None,
        agent: Agents = None,
        resize: Resize = None,
    ) -> Batch:
        """As `Buffer.get`."""
        shape = Shape(view, fields, agent, self._resize if resize is None else resize)
        return self._read(shape, partial(self._reads.get, shape, ids))

    def epoch(
        self,
        batch_size: int,
        *,
        fields: Names = None,
        view: Views = None,
        partition: Name | None = None,
        agent: Agents = None,
        resize: Resize = None,
    ) -> Iterator[Batch]:
        """As `Buffer.epoch`."""
        size = as_count(batch_size, "batch_size")
        shape = Shape(view, fields, agent, self._resize if resize is None else resize)
        self._open()
        with source_of(self._rows) as source:
            ids = pipeline.shuffled_starts(source, shape, checked_partition(partition))

        def valid_of(own: Ids) -> Batch | None:
            return next(self._reads.batches(shape, own, size), None)

        each = (self._read(shape, partial(valid_of, ids[at : at + size])) for at in range(0, len(ids), size))
        return (batch for batch in each if batch is not None)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """As `Buffer.update_priorities`. Priorities on the device are read back, which waits for them."""
        self._open()
        buffer: Any = self._rows.buffer if isinstance(self._rows, Subset) else self._rows
        return int(buffer.update_priorities(ids, priorities))

    def close(self) -> None:
        """Frees the device's memory. The buffer stays open, and batches stay valid."""
        held, self._held = self._held, None
        with suppress(StateError), self._engine.lock:
            pass  # A read in another thread has now ended.
        if held is not None:
            held.columns.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Held:
        if self._held is None:
            raise StateError("the device copy is closed")
        return self._held

    def _read(self, shape: Shape, read: Callable[[], MaybeBatch]) -> MaybeBatch:
        """`read` goes by the shape, which is changed to ask for stand-ins."""
        with self._engine.reader as reader:
            held = self._open()
            held.catch_up()
            return pipeline.attempt(reader, lambda _: self._gathered(held, shape, read))

    def _gathered(self, held: Held, shape: Shape, read: Callable[[], MaybeBatch]) -> MaybeBatch:
        if not shape.own:  # A user's view computes with NumPy values, so it is given them.
            shape.plan = with_changes(shape.plan, elsewhere=self._columns_for(held, shape.plan))
        stand_ins = self._engine.reader.prepare(shape.plan).stand_ins if shape.plan.elsewhere else None
        batch = read()
        if batch is None:
            return batch
        if stand_ins and (found := list(stand_ins.found_in(Parts.of(batch).fields))):
            arrays = held.take([wanted for _, _, wanted in found])
            for (holder, key, _), array in zip(found, arrays, strict=True):
                holder[key] = array
        return converted(batch, held.send)

    def _columns_for(self, held: Held, plan: ReadPlan) -> tuple[int, ...]:
        """Pictures that are wanted in another size than they are held in are read on the host."""
        layout = self._engine.table.layout
        if layout is None or plan.resize == self._plan.resize:
            return tuple(held.columns)
        sizes, held_sizes = (
            {index: column.form.shown.shape for index, column in picture_columns(layout, each).items()}
            for each in (plan, self._plan)
        )
        return tuple(index for index in held.columns if sizes.get(index) == held_sizes.get(index))


def _library_for(device: Any) -> Library:
    if isinstance(device, getattr(sys.modules.get("jax"), "Device", ())):
        from replaydb.buffer._copy.in_jax import InJax

        return InJax(device)
    if not isinstance(device, str | int | getattr(sys.modules.get("torch"), "device", str)):
        raise TypeError(f'device is a torch device, such as "cuda", or one of jax.devices(); not {device!r}')
    require("torch", "torch")
    from replaydb.buffer._copy.in_torch import InTorch

    return InTorch(device)
