"""A *session* is what the owner does for one connection, in a thread of its own."""

import logging
import os
import re
import secrets
from contextlib import closing
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_128_hexdigest

from replaydb._engine.columns import declare
from replaydb._engine.engine import Engine
from replaydb._engine.source import Name
from replaydb._kernels.write.writer import extend_marked
from replaydb._platform.lines import Line
from replaydb._platform.processes import private
from replaydb._store.format.fields import FieldRecord, LayoutRecord, layout_record, plan_of
from replaydb.batch import Batch
from replaydb.distributed._names import called_as
from replaydb.distributed._processes import messages
from replaydb.distributed._processes.area import ATTENTION, FIELD_CHANGES, Area
from replaydb.distributed._processes.channel import OWNER, Channel, DisconnectedError
from replaydb.distributed._processes.inbox import Inbox
from replaydb.distributed._processes.lots import Lots
from replaydb.distributed._processes.owner import Owner
from replaydb.distributed._processes.reads import Reads
from replaydb.errors import StateError

logger = logging.getLogger("replaydb")

STREAM_PATTERN = r"connection-[0-9a-f]{16}[:/#]"

# The later calls of a read. They do not take rows in, which could evict those that the read has drawn.
_MID_READ = frozenset(("ask_more", "fetch_more", "give", "end", "uncount"))
# These raise what keeps the connection's own rows waiting, since they would be wrong without them.
_AFTER_OWN_ROWS = frozenset(("flush", "leave", "first_rows", "end_with_attrs", "clear"))
# Nobody would see an error in the answers to these.
_UNHEEDED = frozenset(("lot", "release"))

_LONGEST_NAME = 200
_GREETING_MILLISECONDS = 60_000


def end_streams(engine: Engine, pattern: str) -> None:
    """Nobody can write to them again, so this is no change worth a checkpoint."""
    matches = re.compile(pattern).match
    for partition in engine.table.partitions:
        for name in partition.streams.names:
            if isinstance(name, str) and matches(name):
                partition.streams.end(name, True)


class Session(Inbox):
    def __init__(self, owner: Owner, channel: Channel) -> None:
        super().__init__(owner.engine.table, private(Area()))
        self._owner, self._engine, self._channel = owner, owner.engine, channel
        self._reads, self._overridden = Reads(owner), owner.subclass.methods
        self._lots = Lots(owner, channel)
        self._prefix = f"connection-{secrets.token_hex(8)}"
        self._lanes_renumbered = self.ended = False
        self.ring.store(ATTENTION, owner.is_backlogged)

    @classmethod
    def serve(cls, owner: Owner, line: Line, secret: bytes) -> None:
        session = None
        try:
            with closing(Channel(line, OWNER)) as channel:
                if not line.wait(_GREETING_MILLISECONDS):
                    return
                if not secrets.compare_digest(line.receive(64), secret):
                    return
                channel.area, session = private(Area()), cls(owner, channel)
                with owner.engine.lock:
                    owner.sessions.append(session)
                    areas = [channel.area, session.ring, *([owner.balance.counts] if owner.balance else [])]
                    line.send_descriptors([area.fd for area in areas])
                while True:
                    channel.wait_for_turn()
                    session._answer()
        except (ConnectionError, StateError):  # One of the two has gone.
            pass
        except Exception:
            logger.exception("a connection to the shared buffer failed")
        finally:
            if session is not None:
                session.ended = True
                session._reads.abandon()

    def _answer(self) -> None:
        try:
            call, *arguments = self._channel.receive()
            if call not in _MID_READ:
                self._catch_up(call)
            # Not under the lock: a subclass's methods may take locks of their own.
            self._channel.send((True, getattr(self, f"_on_{call}")(*arguments)))
        except DisconnectedError:
            raise
        except Exception as error:
            if self._engine.lock.refusal is not None:
                raise
            self._channel.send((False, messages.error_parts(error)))

    def _catch_up(self, call: str) -> None:
        """A call sees the rows published before it, and learns of any of its own that were refused."""
        self._owner.pause.wait(self._reads)
        with self._engine.lock:
            self._owner.take_in_if_possible()
            if call in _AFTER_OWN_ROWS:
                self.take(self._engine.checkpoints.make_room)
            self._lots.release_beyond(self._channel.rows_ahead)
            if (failure := self.failure) and call not in _UNHEEDED:
                self.failure = None
                raise failure

    def finish(self) -> None:
        """Once the connection has gone and its last rows are in."""
        self._lots.release_beyond(0)
        self._end_own_streams()
        self.ring.close()
        if self.failure:
            logger.warning(
                "rows from process %d, which has gone, were refused: %s", self._channel.pid, self.failure
            )

    def _end_own_streams(self) -> None:
        if self._lanes_renumbered:
            end_streams(self._engine, self._prefix)
        for stream, name in zip(self.streams, self.partitions, strict=False):
            for partition in self._engine.reader.chosen(name):
                partition.streams.end(stream, True)

    def note_new_fields(self) -> None:
        self.ring.add(FIELD_CHANGES, 1)

    def hang_up(self) -> None:
        self._channel.hang_up()
        self.ring.store(ATTENTION, 1)
        if not self.busy:  # A signal handler may close the buffer in the middle of `take`.
            self.ring.close()

    def _stream(self, name: int | str) -> str:
        """The buffer's name for one of this connection's streams."""
        if isinstance(name, int):
            return f"{self._prefix}:{name}"
        if len(name) > _LONGEST_NAME:
            return f"{self._prefix}#{xxh3_128_hexdigest(name.encode())}"
        return f"{self._prefix}/{name}"

    def _read_note(self, note: bytes) -> None:
        kind, *parts = msgspec.msgpack.decode(note)
        if kind == "end":
            self._end_episode(*parts)
        elif kind == "priorities":
            self._engine.update_priorities(np.frombuffer(parts[0], np.int64), np.frombuffer(parts[1]))
        elif kind == "used":
            self._lots.count_used(*parts)
        else:
            first, pairs = parts
            self._owner.subclass.note_writer()
            self._lanes_renumbered |= first < len(self.streams)
            self.streams[first:] = [self._stream(stream) for stream, _ in pairs]
            self.partitions[first:] = [partition for _, partition in pairs]

    def _end_episode(self, stream: Name, partition: Name, gap: bool) -> None:
        try:
            self._method("end_episode")(self._stream(stream), partition, gap=gap)
        except (OSError, MemoryError):  # These may pass, so the note waits.
            raise
        except Exception as error:  # A subclass's would otherwise hold up every later row and checkpoint.
            self._engine.end_episode(self._stream(stream), partition, gap=gap)
            self.failure = self.failure or error
            self.ring.store(ATTENTION, 1)

    def _method(self, name: str) -> Any:
        """The subclass's, or else the engine's."""
        return self._overridden.get(name) or getattr(self._engine, name)

    def _on_describe(self) -> dict[str, Any]:
        contents, limit = self._engine.contents, self._owner.rate_limit
        with self._engine.lock:
            options, layout = contents.options, contents.table.layout
        return {
            "options": msgspec.json.encode(options),
            "layout": layout and msgspec.json.encode(layout_record(layout.plan)),
            "write_refusal": contents.table.write_refusal,
            "rate_limit": limit and asdict(limit),
            "overridden": tuple(self._overridden),
        }

    def _on_lineage(self) -> tuple[Any, ...]:
        return tuple(self._owner.lineage)

    def _on_flush(self) -> None:
        pass

    _on_release = _on_flush  # `_catch_up` has done both.

    def _on_leave(self) -> None:
        """So that a checkpoint right after the connection's `close` has its episodes ended."""
        with self._engine.lock:
            if not self.pending:
                self._end_own_streams()

    def _on_attend(self) -> None:
        with self._engine.lock:
            if self._owner.is_backlogged:
                self._owner.take_in()  # Raises what keeps those rows waiting.
            self.ring.store(ATTENTION, 0)

    def _on_len(self) -> int:
        return len(self._engine)

    def _on_partitions(self) -> Any:
        return self._engine.partitions

    def _on_roles(self) -> Any:
        with self._engine.lock:
            return self._engine.layouts.roles

    def _on_admit_agents(self, groups: int, record: bytes) -> None:
        """Unless the fields have changed since the connection saw that many groups: then it looks again."""
        with self._engine.lock:
            table = self._engine.table
            table.check_writable()
            if table.layout is not None and len(table.layout.plan.groups) == groups:
                self._engine.layouts.change(plan_of(msgspec.json.decode(record, type=LayoutRecord)))

    def _on_first_rows(
        self, rows: dict[str, Any], lanes: Any, priority: Any, lossy: dict[str, FieldRecord]
    ) -> None:
        """The frames of `lossy` fields are encoded, and so cannot tell which axis has the channels."""
        with self._engine.lock:
            if self._engine.table.layout is None:
                declare(self._engine.contents, {name: record.field() for name, record in lossy.items()})
            extend_marked(
                self._engine,
                rows,
                stream=[self.streams[lane] for lane in lanes.tolist()],
                partition=[self.partitions[lane] for lane in lanes.tolist()],
                priority=priority,
            )

    def _on_ids(self, partition: Any) -> Any:
        return self._method("ids")(partition)

    def _on_priorities(self, ids: Any) -> Any:
        return self._method("priorities")(ids)

    def _on_update_priorities(self, ids: Any, priorities: Any) -> Any:
        return self._method("update_priorities")(ids, priorities)

    def _on_update(self, ids: Any, fields: dict[str, Any]) -> Any:
        update = self._overridden.get("update")
        return update(ids, **fields) if update else self._engine.update(ids, fields)

    def _on_end_with_attrs(self, stream: Name, partition: Name, gap: bool, attrs: dict[str, Any]) -> None:
        own = self._stream(stream)
        with called_as(stream, own):
            self._method("end_episode")(own, partition, gap=gap, attrs=attrs)

    def _on_annotate(self, ids: Any, attrs: dict[str, Any]) -> None:
        if annotate := self._overridden.get("annotate"):
            annotate(ids, **attrs)
        else:
            self._engine.annotate(ids, attrs)

    def _on_remove(self, ids: Any) -> Any:
        return self._method("remove")(ids)

    def _on_clear(self, partition: Name | None) -> Any:
        clear = self._method("clear")
        return clear() if partition is None else clear(partition)  # A subclass's may take no argument.

    def _on_add_field(self, name: str, default: Any) -> None:
        self._method("add_field")(name, default)

    def _on_make_mutable(self, name: str) -> None:
        self._method("make_mutable")(name)

    # Reading.

    def _with_batch(self, batch: Batch | None, rest: Any, names_known: int) -> tuple[Any, ...]:
        """The answer that `Client.call_for_batch` takes."""
        return self._new_names(names_known), rest, *(() if batch is None else messages.batch_parts(batch))

    def _new_names(self, known: int) -> tuple[Name, ...] | None:
        with self._engine.lock:
            return self._engine.reader.names()[known:] or None

    def _on_lot(self, orders: Any, times: int, names_known: int) -> Any:
        drops, batches = self._lots.draw(orders, times)
        return self._new_names(names_known), drops, *map(messages.batch_parts, batches)

    def _on_sample(self, order: Any, names_known: int) -> Any:
        return self._with_batch(self._reads.sample(order), None, names_known)

    def _on_subclass(self, name: str, first: Any, options: Any, names_known: int) -> Any:
        with self._owner.pacing.exempt():  # The connection has had its sample admitted.
            return self._with_batch(self._owner.subclass.read(name, first, options), None, names_known)

    def _on_admit(self, rows: int) -> bool:
        return self._owner.pacing.admit_sample(rows)

    def _on_uncount(self, rows: int) -> None:
        self._owner.pacing.uncount_sample(rows)

    def _on_begin(self, seconds: float, thread: int, order: Any, lend: bool, names_known: int) -> Any:
        own_thread = thread if self._channel.pid == os.getpid() else None
        return self._with_batch(*self._reads.begin(seconds, own_thread, order, lend), names_known)

    def _on_ask(self, seen: Any, name: str, arguments: Any) -> Any:
        return self._reads.ask(seen, name, arguments)

    def _on_fetch(self, seen: Any, name: str, arguments: Any, state: Any, names_known: int) -> Any:
        return self._with_batch(*self._reads.fetch(seen, name, arguments, state), names_known)

    _on_ask_more, _on_fetch_more = _on_ask, _on_fetch

    def _on_give(self, ids: Any, rule: Any) -> None:
        self._reads.give(ids, rule)

    def _on_end(self, mark: Any, succeeded: bool, state: Any, paused: bool) -> None:
        self._reads.end(mark, succeeded, state, paused)
