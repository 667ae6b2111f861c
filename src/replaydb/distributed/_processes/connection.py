"""`Handle` and `Connection`: a shared buffer, as other processes see it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from replaydb._engine import columns
from replaydb._engine.episodes import Episode, ids_of
from replaydb._engine.options import checked_partition
from replaydb._engine.source import Name
from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.write.writer import as_priorities
from replaydb._platform import lines
from replaydb._platform.processes import private
from replaydb._store.attrs import checked_attrs
from replaydb._values import as_array, as_flag, copied_ids, is_python_number
from replaydb.batch import Batch
from replaydb.distributed._processes import rollbacks
from replaydb.distributed._processes.area import Area
from replaydb.distributed._processes.channel import CONNECTION, Channel, DisconnectedError, owner_gone
from replaydb.distributed._processes.client import Client
from replaydb.distributed._processes.loader import ConnectionLoader
from replaydb.distributed._processes.orders import is_whole, options_of, order_of, owner_can_draw
from replaydb.distributed._processes.outbox import Adder
from replaydb.distributed._processes.publisher import Publisher
from replaydb.distributed._processes.rate_limit import attempts
from replaydb.distributed._processes.remote_source import RemoteSource
from replaydb.errors import StateError
from replaydb.sampling import pipeline
from replaydb.sampling.readable import Chosen, Readable, Subset, without_subset
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.stored import default_of
from replaydb.sampling.views.combining import Shape
from replaydb.sampling.views.view import Agents, Names, Resize, Views
from replaydb.schema import Field

_UNREACHABLE = "has closed it, has died, has too many open files, or cannot be reached from here"


@dataclass(frozen=True)
class Handle:
    """What `Buffer.share` returns. Pickle it, or let a child inherit it. It works until the buffer closes.

    Attributes:
        pid: The owner's process id.
    """

    _address: str = field(repr=False)
    _secret: bytes = field(repr=False)
    pid: int

    def connect(self) -> "Connection":
        """Opens a `Connection`. This process must be the same user's, on the same machine as the owner.

        Raises:
            DisconnectedError: The owner has closed the buffer, or has died.
        """
        with ExitStack() as undo:
            try:
                line = lines.connect(self._address)
                channel = Channel(line, CONNECTION)
                undo.callback(channel.close)
                if not line.is_same_user:
                    raise PermissionError(
                        f"the buffer is shared by user {line.user}, and no other user may connect"
                    )
                line.send(self._secret)
                line.wait()
                descriptors = line.receive_descriptors(3)
            except ConnectionError:
                descriptors = []
            areas = [private(Area(descriptor)) for descriptor in descriptors]
            for area in areas:
                undo.callback(area.close)
            if len(areas) < 2:
                raise owner_gone(self.pid, _UNREACHABLE)
            channel.area = areas[0]
            connection = Connection(self._address, channel, *areas[1:])
            undo.pop_all()
            return connection


class Connection(Adder, Readable):
    """A shared buffer as another process sees it, made by `Handle.connect`. Its calls are those of `Buffer`.

    A row is published when `add` or `extend` returns. The owner takes it in within milliseconds, and before
    any checkpoint, even if this process has died. Every other call sees all rows published before it.

    Streams belong to the connection, so every actor may use stream 0. Calls are safe from several threads,
    and raise `DisconnectedError` once the owner has gone. `len()` counts the whole buffer's rows, and leaving
    a `with` block closes the connection. See docs/scaling.md#processes-on-one-machine.
    """

    def __init__(self, address: str, channel: Channel, ring: Area, counts: Area | None = None) -> None:
        """Handles make connections; the arguments are not public."""
        self._client = client = Client(channel, ring)
        self._publisher, self._lock = Publisher(client, ring, counts), client.lock
        self._run = rollbacks.run_at(address, lambda: rollbacks.Lineage(*client.call("lineage")))
        self._default_sampler = default_of(client.options, None)  # For subsets, which are drawn here.
        Adder.__init__(self, self._publisher)

    def __len__(self) -> int:
        return int(self._client.call("len"))

    def __repr__(self) -> str:
        return f"<Connection to the buffer of process {self._client.channel.pid}{', closed' * self.closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a connection cannot be pickled or copied. Pass the handle, and call connect() on it")

    @property
    def closed(self) -> bool:
        """Whether this connection has been closed."""
        return self._lock.refusal is not None

    @property
    def capacity(self) -> int | None:
        """As `Buffer.capacity`."""
        capacity: int | None = msgspec.json.decode(self._client.call("describe")["options"])["capacity"]
        return capacity

    @property
    def fields(self) -> dict[str, Field]:
        """As `Buffer.fields`."""
        self._client.has_fields()
        layout = self._client.table.layout
        return layout.plan.schema.by_name() if layout else {}

    @property
    def roles(self) -> dict[str, Any]:
        """As `Buffer.roles`."""
        return dict(self._client.call("roles"))

    @property
    def evict(self) -> str:
        """As `Buffer.evict`."""
        return self._client.options.evict or "oldest"

    @property
    def evict_by(self) -> str:
        """As `Buffer.evict_by`."""
        return self._client.options.evict_by or "row"

    @property
    def partitions(self) -> dict[Name, int]:
        """As `Buffer.partitions`."""
        return dict(self._client.call("partitions"))

    def end_episode(
        self,
        stream: Name = 0,
        partition: Name = 0,
        *,
        gap: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """As `Buffer.end_episode`, for this connection's streams. With `attrs` it waits for the owner."""
        stream, partition = plain_name(stream, "stream"), plain_name(partition, "partition")
        gap, attrs = as_flag(gap, "gap"), None if attrs is None else checked_attrs(attrs)
        if attrs:
            self._client.call("end_with_attrs", stream, partition, gap, attrs)
        else:
            self._publisher.end_episode(stream, partition, gap)

    def flush(self) -> None:
        """Returns once the owner holds every row that this connection has added."""
        self._publisher.flush()

    # Reading. `Readable` has the rest.

    def _source(self) -> RemoteSource:
        return RemoteSource(self._client)

    def _sample(self, request: Request) -> Batch:
        client = self._client
        if is_whole(request) and "sample" not in client.overridden:
            order, held_back = order_of(request), attempts(client.rate_limit, "sample")
            while (batch := client.call_for_batch("sample", order)[0]) is None:
                next(held_back)
            return self._run.note(batch)
        return self._drawn_for_subset(request.size, lambda: self._sample_in_steps(request))

    def loader(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, start: int = 0, **sample_options: Any
    ) -> ConnectionLoader:
        """As `Buffer.loader`, but the owner draws ahead. The loader's `update_priorities` does not wait.

        Args:
            prefetch: The most batches that are drawn ahead, and so the most updates that a batch can have
                missed. If the owner runs pure Python, make it as many as the learner uses in 25 ms.
        """
        owner_draws = "sample" not in self._client.overridden
        return self._loader(owner_draws, self.sample, batch_size, prefetch, device, start, sample_options)

    def _loader_for_subset(self, sample: Callable[..., Batch], *arguments: Any) -> ConnectionLoader:
        return self._loader(False, sample, *arguments)

    def _loader(self, *arguments: Any) -> ConnectionLoader:
        return ConnectionLoader(self._client, self._publisher, self._run, self._current, *arguments)

    def _drawn_for_subset(self, size: int, draw: Callable[[], Batch]) -> Batch:
        """Or any other batch that is drawn from this process."""
        client, held_back = self._client, attempts(self._client.rate_limit, "sample")
        while client.rate_limit and not client.call("admit", size):
            next(held_back)
        try:
            return self._run.note(draw())
        except BaseException:
            if client.rate_limit:
                with suppress(StateError):
                    client.call("uncount", size)
            raise

    def _sample_in_steps(self, request: Request) -> Batch:
        shape = request.shape
        if (batch := self._by_subclass("sample", request.size, shape, request)) is not None:
            return batch
        if not owner_can_draw(request):
            with self._source() as source:
                return pipeline.sample(source, request)
        with RemoteSource(self._client, order_of(request), lend=bool(shape.own)) as source:
            return pipeline.attempt(source, lambda rng: pipeline.finish(source, shape, *source.started, rng))

    def _by_subclass(
        self, name: str, first: Any, shape: Shape, request: Request | None = None
    ) -> Batch | None:
        if name not in self._client.overridden:
            return None
        return self._client.call_for_batch("subclass", name, first, options_of(shape, request))[0]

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
        if "get" in self._client.overridden:
            shape = Shape(view, fields, agent, resize)
            if (batch := self._by_subclass("get", copied_ids(ids), shape)) is not None:
                return self._run.note_steps(batch)
            fields = shape.plan.fields  # It may have been an iterator.
        return self._run.note_steps(super().get(ids, fields=fields, view=view, agent=agent, resize=resize))

    def _batches(self, shape: Shape, ids: NDArray[np.int64], size: int) -> Iterator[Batch]:
        yield from map(self._run.note, super()._batches(shape, ids, size))

    def ids(self, partition: Name | None = None) -> NDArray[np.int64]:
        """As `Buffer.ids`."""
        return self._run.listed(self._client.call("ids", checked_partition(partition)))

    def episodes(self, partition: Name | None = None) -> list[Episode]:
        """As `Buffer.episodes`. Streams have the names that the owner sees."""
        with self._source() as source:
            found = source.episodes(checked_partition(partition))
        self._run.listed(found.ids)
        return found.listed()

    def episode_table(self, partition: Name | None = None) -> dict[str, NDArray[Any]]:
        """As `Buffer.episode_table`. Streams have the names that the owner sees."""
        table = super().episode_table(partition)
        self._run.listed(table["first_id"])
        return table

    def where(self, fn: Callable[[Batch], ArrayLike], fields: Names = None) -> NDArray[np.int64]:
        """As `Buffer.where`."""
        return self._run.listed(super().where(fn, fields))

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """As `Buffer.priorities`."""
        return np.asarray(self._client.call("priorities", copied_ids(ids)))

    # Changing rows.

    def _current(self, ids: ArrayLike) -> NDArray[np.int64]:
        return self._run.current(ids, lambda: self._source().id_ends())

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """As `Buffer.update_priorities`. It also skips rows that this process sampled and a rollback lost."""
        return int(self._client.call("update_priorities", self._current(ids), as_priorities(priorities)))

    def update(self, ids: ArrayLike, **fields: Any) -> int:
        """As `Buffer.update`. It also skips rows that this process sampled and a rollback lost."""
        return int(self._client.call("update", self._current(ids), fields))

    def _current_rows(self, rows: Any) -> NDArray[np.int64]:
        def own(item: Any) -> Any:
            """A subset is this connection's, so no rollback has come between."""
            return self._run.listed(without_subset(item, self)) if isinstance(item, Subset) else item

        rows = list(map(own, rows)) if isinstance(rows, list | tuple) else own(rows)
        return ids_of(rows, lambda: self._source().id_ends(), self._run.current)

    def annotate(self, episode: Chosen, /, **attrs: Any) -> None:
        """As `Buffer.annotate`. A row that this process sampled and a rollback lost counts as gone."""
        self._client.call("annotate", self._current_rows(episode), checked_attrs(attrs))

    def remove(self, rows: Chosen, /) -> int:
        """As `Buffer.remove`. It also skips rows that this process sampled and a rollback lost."""
        return int(self._client.call("remove", self._current_rows(rows)))

    def clear(self, partition: Name | None = None) -> int:
        """As `Buffer.clear`: it removes every connection's rows, and the owner's."""
        removed: int = self._client.call("clear", checked_partition(partition))
        return removed

    def add_field(self, name: str, default: ArrayLike) -> None:
        """As `Buffer.add_field`. Other connections' rows get the default until they give the field."""
        columns.added_field(name, default)
        self._client.call(
            "add_field", name, default if is_python_number(default) else as_array(default, name)
        )

    def make_mutable(self, name: str) -> None:
        """As `Buffer.make_mutable`."""
        self._client.call("make_mutable", name)

    def close(self) -> None:
        """Flushes, and ends this connection's streams. Raises if the owner went before it had every row."""
        try:
            self._lock.__enter__()
        except StateError:
            return
        try:
            if not self._client.in_call:  # A signal handler may close. The rows are published either way.
                self._client.call("leave")
        except DisconnectedError:
            if self._publisher.has_unsettled_rows():
                raise
        finally:
            self._lock.refusal = "the connection is closed: call handle.connect() again"
            self._client.channel.hang_up()
            self._client.channel.close()
            self._publisher.close()
            self._lock.__exit__(None, None, None)

    def __enter__(self) -> Self:
        with self._lock:
            return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self.close()
        except DisconnectedError:
            if kind is None:
                raise
