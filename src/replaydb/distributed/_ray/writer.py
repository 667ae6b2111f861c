"""`ShardedWriter`: adds rows to a sharded buffer without waiting for the shards."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from replaydb._engine.source import Floats, Ids, Name
from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.write.writer import as_priorities
from replaydb._older_python import add_note
from replaydb._store.attrs import checked_attrs
from replaydb._values import as_flag, as_real
from replaydb.distributed._names import joined_row
from replaydb.distributed._ray.lanes import Lanes
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.pacing import Allowance
from replaydb.distributed._ray.parcels import End, Parcel, Rows
from replaydb.distributed._ray.route import Route
from replaydb.distributed._ray.routing import CopyRouter
from replaydb.distributed._ray.rows import Checker
from replaydb.distributed._ray.staging import Stage
from replaydb.errors import ReplayError, StateError

_MOST_LANES = 1 << 16  # Beyond this they are numbered afresh, for users who name a stream for each episode.
_TICK_SECONDS = 0.025
# Rows wait for company this long for each shard that they go to, so a slow writer makes ten calls a second.
_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 1.0


class ShardedWriter:
    """Made by `ShardedBuffer.writer`. It has streams of its own, and is safe from several threads.

    A call checks and copies its rows, and returns. They go to the shards in parcels: once there are enough,
    or within a second. If a shard is two parcels behind, calls wait. One that raises has added nothing.
    """

    def __init__(self, link: Link, timeout: float | None) -> None:
        """Buffers make writers; the arguments are not public."""
        self._timeout = None if timeout is None else as_real(timeout, "timeout")
        link.check_open()
        self._link, self._token, self._allowance = link, uuid.uuid4().hex, Allowance(link)
        self._router = CopyRouter(link.shards, self._token, partial(link.coordinate, "take_turns"))
        self._is_prioritized = link.address.options.sampler is not None
        self._lock, self._is_in_call, self._closed = threading.RLock(), False, False
        self._stage: Stage | None = None
        self._routes: dict[int, Route] = {}
        self._lanes = Lanes(self._router, self._add_route)
        self._parcels = self._clock = 0
        self._sealed: dict[int, Parcel] | None = None  # By shard, on their way from the stage to the routes.
        self._waiting_since: float | None = None  # Of the oldest row on the stage.
        self._has_timer = self._has_refusal = self._may_lack_room = False

    def __repr__(self) -> str:
        return f"<ShardedWriter{': closed' * self.closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a writer cannot be pickled or copied. Pass the buffer, and call writer() on it")

    @property
    def closed(self) -> bool:
        """Whether this writer has been closed."""
        return self._closed or self._link.closed

    def add(
        self,
        row: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Name = 0,
        partition: Name = 0,
        priority: float | None = None,
        **fields: Any,
    ) -> None:
        """As `Buffer.add`, but it returns None: the row's shard gives it its id later."""
        self._write(joined_row(row, fields), False, stream, partition, priority)

    def extend(
        self,
        rows: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Any = 0,
        partition: Any = 0,
        priority: ArrayLike | None = None,
        **fields: Any,
    ) -> None:
        """As `Buffer.extend`, but it returns None."""
        self._write(joined_row(rows, fields), True, stream, partition, priority)

    def end_episode(
        self,
        stream: Name = 0,
        partition: Name = 0,
        *,
        gap: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """As `Buffer.end_episode`, for one of this writer's streams. It travels with the rows."""
        pair = plain_name(stream, "stream"), plain_name(partition, "partition")
        gap, attrs = as_flag(gap, "gap"), None if attrs is None else checked_attrs(attrs)

        def end() -> None:
            self._make_room()
            if self._stage is None:  # It has written nothing.
                self._link.checker().blank.end_episode(*pair, gap=gap, attrs=attrs)
                return
            self._stage.end_episode(self._lanes.numbers([pair])[0], gap, attrs)
            self._note_waiting()

        self._call(end)

    def flush(self) -> None:
        """Returns once the shards hold all this writer's rows, so that any later checkpoint has them.

        It raises what has gone wrong since the last flush. That includes a shard's dying with rows of this
        writer that no checkpoint had.
        """
        self._call(self._flush)

    def close(self) -> None:
        """Ends its streams, and flushes. It is closed even if that raises."""
        if not self._closed:
            self._call(self._close, may_be_closed=True)

    def _close(self) -> None:
        self._closed = True
        try:
            if self._link.closed:
                return
            self._hand_over()
            if self._stage is not None:
                for lane in range(len(self._lanes.placed)):
                    self._stage.end_episode(lane, True, None)
            self._flush(at_once=True)
        finally:
            self._stage, self._routes = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_callable(self, may_be_closed: bool = False) -> None:
        if self._is_in_call:
            raise StateError("a signal handler cannot use the writer that it interrupted: raise SystemExit")
        if (self._closed or self._link.closed) and not may_be_closed:
            raise StateError(f"the {'sharded buffer' if self._link.closed else 'writer'} is closed")

    def _call(self, work: Callable[[], None], may_be_closed: bool = False) -> None:
        """Not a context manager: Ctrl-C at the start of its `__exit__` would leave the writer locked."""
        with self._lock:
            self._check_callable(may_be_closed)
            try:
                self._is_in_call = True
                work()
            finally:
                self._is_in_call = False

    # Taking rows.

    def _write(self, row: dict[str, Any], many: bool, stream: Any, partition: Any, priority: Any) -> None:
        with self._lock:  # As `_call`, which would double the time of an `add`.
            self._check_callable()
            try:
                self._is_in_call = True
                self._make_room()
                if self._allowance.left <= 0:
                    self._allowance.renew(self._send_all)
                    self._note_waiting()
                stage = self._stage
                if stage is not None and not stage.has_agents:
                    try:
                        return self._put(stage, row, many, stream, partition, priority)
                    except (TypeError, ValueError):
                        pass  # The fields may have changed. If not, the full check says what is wrong.
                checker, row, count = self._link.fitted(row, many, stream, partition, priority)[:3]
                if count:
                    self._put(self._stage_for(checker), row, many, stream, partition, priority)
            finally:
                self._is_in_call = False

    def _stage_for(self, checker: Checker) -> Stage:
        if self._stage is None or self._stage.checker.digest != checker.digest:
            self._send_stage()
            self._may_lack_room = self._link.limits().all_reserved
            return self._new_stage(checker)
        return self._stage

    def _new_stage(self, checker: Checker) -> Stage:
        self._stage = Stage(checker)
        self._stage.spread_over(max(len(self._routes), 1))
        return self._stage

    def _put(
        self, stage: Stage, row: dict[str, Any], many: bool, stream: Any, partition: Any, priority: Any
    ) -> None:
        lanes = self._lanes.of(stream, partition, many)
        if self._may_lack_room:
            self._check_room(lanes)
        priorities = math.nan if priority is None else _checked_priorities(stage.checker, priority)
        if many or not isinstance(priorities, float):
            self._put_checking_count(stage, row, many, lanes, priorities)
        else:
            stage.note(stage.engine.add(row, stream=lanes), 1, lanes, priorities)  # type: ignore[arg-type]
            self._allowance.left -= 1
        if self._waiting_since is None:
            self._note_waiting()

    def _put_checking_count(
        self, stage: Stage, row: dict[str, Any], many: bool, lanes: Any, priorities: Any
    ) -> None:
        """Rows that the engine has taken are not sent unless they are noted too."""
        ids = np.atleast_1d((stage.engine.extend if many else stage.engine.add)(row, stream=lanes))
        if not isinstance(priorities, float):
            if len(priorities) != len(ids) or priorities.size != len(ids):
                raise ValueError("priority must be one value or one for each row")
            priorities = priorities.ravel()
        if len(ids):
            stage.note(ids, len(ids), lanes, priorities)
            self._allowance.left -= len(ids)

    def _check_room(self, lanes: int | Ids) -> None:
        self._link.check_room([self._lanes.placed[lane][0].partition for lane in np.unique(lanes).tolist()])

    def _add_route(self, shard: int) -> None:
        if shard not in self._routes:
            self._routes[shard] = Route(self._link, shard, self._token)
            assert self._stage is not None
            self._stage.spread_over(len(self._routes))

    # Sending.

    def _make_room(self) -> None:
        if self._sealed is not None:
            self._hand_over()
            self._note_waiting()
        stage = self._stage
        if stage is not None and (stage.is_full or len(self._lanes.placed) > _MOST_LANES):
            self._send_stage()
            if len(self._lanes.placed) > _MOST_LANES:
                self._lanes = Lanes(self._router, self._add_route)
                self._new_stage(stage.checker)
        if self._has_refusal:
            self._raise_refusal()

    def _send_stage(self) -> None:
        self._wait_for_shards(keep=1)
        self._seal()
        self._advance()
        self._start_timer()

    def _send_all(self) -> None:
        self._wait_for_shards(keep=1)
        self._seal()
        self._wait_for_shards(keep=0)

    def _seal(self, confirm: bool = False) -> None:
        """Turns the stage into parcels. With `confirm`, each shard is asked if it still has earlier ones."""
        self._hand_over()
        stage, first_time = self._stage, max(time.time_ns(), self._clock)
        if stage is None:
            return
        contents: dict[int, tuple[Rows | None, list[End]]] = {
            shard: (None, []) for shard, route in self._routes.items() if confirm and route.is_unconfirmed
        }
        contents |= stage.by_shard(self._lanes.placed, first_time, self._is_prioritized)
        times = [int(rows.times[-1]) for rows, _ in contents.values() if rows is not None]
        self._parcels, self._clock = self._parcels + 1, max(times, default=first_time) + 1
        highest = max(self._routes[shard].highest for shard in contents) if len(contents) > 1 else 0.0
        self._sealed = {shard: Parcel(self._parcels, *own, highest) for shard, own in contents.items()}
        self._hand_over()

    def _hand_over(self) -> None:
        """If Ctrl-C interrupts it, it is repeated before the stage is next used."""
        if self._sealed is not None and self._stage is not None:
            for shard, parcel in self._sealed.items():
                self._routes[shard].add(parcel)
            self._stage.clear()
            self._sealed = self._waiting_since = None

    def _advance(self) -> None:
        """As far as it can without waiting. An error comes again when a call has to wait for that shard."""
        for route in self._routes.values():
            with suppress(Exception):
                route.advance(0)
            self._has_refusal |= route.refusal is not None

    def _wait_for_shards(self, keep: int) -> None:
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        behind, errors = list(self._routes.values()), list[Exception]()
        until = 0.0  # At first it only sends, so that all the shards work at once.
        while behind:
            for route in behind.copy():
                try:
                    if route.advance(until, keep):
                        behind.remove(route)
                except Exception as error:  # The other shards still get their rows.
                    behind.remove(route)
                    errors.append(error)
                self._has_refusal |= route.refusal is not None
            if behind and until == deadline:
                errors.append(behind[0].timed_out(self._timeout))
                break
            until = min(time.monotonic() + _TICK_SECONDS, deadline)
        if errors:
            raise errors[0]

    def _flush(self, *, at_once: bool = False) -> None:
        if not at_once:  # Or a flush that fails would make room for more rows each time.
            self._wait_for_shards(keep=1)
        self._seal(confirm=True)
        self._wait_for_shards(keep=0)
        self._allowance.give_back(wait=True)
        for route in self._routes.values():
            route.is_unconfirmed = False
        self._raise_refusal()
        if lost := [shard for shard, route in self._routes.items() if route.has_lost_rows]:
            for shard in lost:
                self._routes[shard].has_lost_rows = False
            raise ReplayError(
                f"shard {', '.join(map(str, lost))} died, and came back without the rows that this writer "
                "had sent it since the last checkpoint. Its other rows are stored, and it can go on"
            )

    def _raise_refusal(self) -> None:
        for route in self._routes.values():
            refusal, route.refusal = route.refusal, None
            if refusal is not None:
                add_note(refusal, "It concerns an earlier call of this writer, which a shard has left out.")
                raise refusal
        self._has_refusal = False

    # Sending while the caller does something else.

    def _note_waiting(self) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()
        self._start_timer()

    def _start_timer(self) -> None:
        if not self._has_timer:
            threading.Thread(target=self._keep_sending, name="replaydb-writer", daemon=True).start()
            self._has_timer = True

    def _keep_sending(self) -> None:
        """It ends when there is nothing to do, or on an error, which the writer's own calls then meet."""
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                self._has_timer = False
                with suppress(Exception):
                    self._has_timer = not self.closed and self._tick()
                if not self._has_timer:
                    return

    def _tick(self) -> bool:
        routes, since = self._routes.values(), self._waiting_since
        wait = min(_WAIT_SECONDS * len(routes), _LONGEST_WAIT_SECONDS)
        is_due = since is not None and time.monotonic() >= since + wait
        if is_due and all(len(route.parcels) <= 1 for route in routes):
            self._seal()
            self._waiting_since = None
        if self._waiting_since is None:
            self._allowance.give_back(wait=False)
        self._advance()
        return self._waiting_since is not None or self._allowance.is_open or any(r.is_busy for r in routes)


def _checked_priorities(checker: Checker, priority: Any) -> float | Floats:
    table = checker.blank.table
    if isinstance(priority, float):
        table.check_priority(priority)
        return priority
    values = as_priorities(priority)
    for extreme in (values.min(), values.max()) if values.size else ():
        table.check_priority(extreme)
    return values if values.ndim else float(values)
