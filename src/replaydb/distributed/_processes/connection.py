"""`Handle` and `Connection`: a shared buffer, as other processes see it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._engine.engine import Name, Names
from replaydb._engine.selection import checked_request
from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.write.writer import as_priorities
from replaydb._platform import lines
from replaydb._platform.processes import private
from replaydb._values import as_count, as_flag, as_real, copied_ids
from replaydb.batch import Batch
from replaydb.distributed._processes import messages, rollbacks
from replaydb.distributed._processes.area import Area
from replaydb.distributed._processes.channel import (
    CONNECTION,
    Channel,
    DisconnectedError,
    owner_gone,
)
from replaydb.distributed._processes.publisher import Publisher
from replaydb.distributed._processes.rate_limit import attempts
from replaydb.errors import StateError
from replaydb.sampling.views.hindsight import Hindsight
from replaydb.sampling.views.nstep import NStep
from replaydb.sampling.views.view import View
from replaydb.sampling.views.window import Window
from replaydb.schema import Field


@dataclass(frozen=True)
class Handle:
    """What `Buffer.share` returns. Pickle it, or let a child inherit it; it is good until the buffer closes.

    Attributes:
        pid: The owner's process id.
    """

    _address: str = field(repr=False)
    _secret: bytes = field(repr=False)
    pid: int

    def connect(self) -> "Connection":
        """Opens a connection for this process, which must be the same user's, on the same machine."""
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
                raise owner_gone(self.pid, "has closed it, has died, or cannot be reached from here")
            channel.area = areas[0]
            connection = Connection(channel, *areas[1:])
            connection._run = rollbacks.run_at(self._address, connection._lineage)
            undo.pop_all()
            return connection


class Connection(Publisher):
    """A shared buffer in another process, made by `Handle.connect`. Its calls are those of `Buffer`.

    A row is published when `add` or `extend` returns: the owner takes it in within milliseconds, and before
    any checkpoint, even if this process has died. Every other call sees all rows published before it.
    Streams belong to the connection. Calls are safe from several threads, and raise `DisconnectedError` once
    the owner has gone.
    """

    _run: rollbacks.Run
    _partition_names: tuple[Name, ...] = ()  # By index, as far as the owner has told them.

    def __len__(self) -> int:
        return int(self._call("len"))

    def __repr__(self) -> str:
        return f"<Connection to the buffer of process {self._channel.pid}{', closed' * self.closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a connection cannot be pickled or copied. Pass the handle, and call connect() on it")

    @property
    def closed(self) -> bool:
        return self._lock.refusal is not None

    @property
    def capacity(self) -> int | None:
        capacity: int | None = msgspec.json.decode(self._call("describe")["options"])["capacity"]
        return capacity

    @property
    def fields(self) -> dict[str, Field]:
        self._knows_fields()
        return self._table.layout.plan.schema.by_name() if self._table.layout else {}

    @property
    def partitions(self) -> dict[Name, int]:
        return dict(self._call("partitions"))

    def end_episode(self, stream: Name = 0, partition: Name = 0, *, gap: bool = False) -> None:
        """Cuts the episode of one of this connection's streams, without marking it terminated."""
        note = ("end", plain_name(stream, "stream"), plain_name(partition, "partition"), as_flag(gap, "gap"))
        with self._lock:
            self._table.check_writable()
            self._check_owner()
            self._note(msgspec.msgpack.encode(note))

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        partition: Name | None = None,
        mix: Literal["equal"] | Mapping[Any, float] | None = None,
        view: View | None = None,
        agent: Name | None = None,
        fields: Names = None,
        beta: float | None = None,
    ) -> Batch:
        """As `Buffer.sample`, from the owner's random state. `Hindsight`'s functions run in this process."""
        size = as_count(batch_size, "batch_size")
        if view is not None and type(view) not in (NStep, Window, Hindsight):
            raise TypeError(f"view is rdb.NStep(...), rdb.Window(...) or rdb.Hindsight(...), not {view!r}")
        options: dict[str, Any] = {"replace": None if as_flag(replace, "replace") else False, "mix": mix}
        options["fields"], options["agent"] = checked_request(fields, agent)
        options["partition"] = None if partition is None else plain_name(partition, "partition")
        options["beta"] = None if beta is None else as_real(beta, "beta")
        options["view"] = view and messages.view_parts(view)
        # Only those that are given, since a subclass's `sample` may not take them all.
        request = ("sample", size, {name: value for name, value in options.items() if value is not None})
        functions = view if isinstance(view, Hindsight) else None

        pauses = attempts(self._rate_limit, "sample")
        while (batch := self._batch(*request, functions=functions)) is None:
            next(pauses)
        self._run.note(batch)
        return batch

    def _batch(self, *request: Any, functions: object = None) -> Batch | None:
        names = self._partition_names
        reply = self._call(*request, len(names), functions=functions)
        if reply is None:
            return None
        parts, new_names = reply
        self._partition_names = names = names + new_names
        return messages.batch_of(parts, names)

    def ids(self, partition: Name | None = None) -> NDArray[np.int64]:
        name = None if partition is None else plain_name(partition, "partition")
        return self._run.listed(self._call("ids", name))

    def get(self, ids: ArrayLike, *, fields: Names = None) -> Batch:
        batch = self._batch("get", copied_ids(ids), checked_request(fields, None)[0])
        assert batch is not None
        return batch

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(self._call("priorities", copied_ids(ids)))

    def _lineage(self) -> rollbacks.Lineage:
        return rollbacks.Lineage(*self._call("lineage"))

    def _current(self, ids: ArrayLike) -> NDArray[np.int64]:
        return self._run.current(ids, lambda: self._call("id_ends").tolist())

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """As `Buffer.update_priorities`. It also skips rows that this process sampled and a rollback lost."""
        return int(self._call("update_priorities", self._current(ids), as_priorities(priorities)))

    def update(self, ids: ArrayLike, **fields: Any) -> int:
        """As `Buffer.update`. It also skips rows that this process sampled and a rollback lost."""
        return int(self._call("update", self._current(ids), fields))

    def close(self) -> None:
        """Flushes, and ends this connection's streams. Raises if the owner went before it had every row."""
        try:
            self._lock.__enter__()
        except StateError:
            return
        try:
            if not self._in_call:  # A signal handler may close. The rows are published either way.
                self.flush()
        except DisconnectedError:
            if self._has_unsettled_rows():
                raise
        finally:
            self._lock.refusal = "the connection is closed: call handle.connect() again"
            self._channel.hang_up()
            for resource in (self._channel, self._ring, self._counts):
                if resource is not None:
                    resource.close()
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
