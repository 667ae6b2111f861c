"""What the owner does for one connection, in a thread of its own."""

import logging
import re
import secrets
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from xxhash import xxh3_128_hexdigest

from replaydb._platform.lines import Line
from replaydb._platform.processes import private
from replaydb._store.contents import layout_record
from replaydb.batch import Batch
from replaydb.buffer import Buffer
from replaydb.distributed._processes import messages
from replaydb.distributed._processes.area import ATTENTION, Area
from replaydb.distributed._processes.channel import OWNER, Channel, DisconnectedError
from replaydb.distributed._processes.inbox import Inbox
from replaydb.errors import StateError
from replaydb.sampling.views.hindsight import Hindsight
from replaydb.sampling.views.nstep import NStep
from replaydb.sampling.views.window import Window

if TYPE_CHECKING:
    from replaydb.distributed._processes.sharing import Sharing

logger = logging.getLogger("replaydb")

STREAM_PATTERN = r"connection-[0-9a-f]{16}[:/#]"

_VIEWS = {view.__name__: view for view in (NStep, Window, Hindsight)}
_LONGEST_NAME = 200
_GREETING_MILLISECONDS = 60_000


def end_streams(buffer: Buffer, pattern: str) -> None:
    """Nobody can write to them again, so this is no change worth a checkpoint."""
    matches = re.compile(pattern).match
    for partition in buffer._table.partitions:
        for name in partition.streams.names:
            if isinstance(name, str) and matches(name):
                partition.streams.end(name, True)


class Session(Inbox):
    def __init__(self, sharing: "Sharing", channel: Channel) -> None:
        super().__init__(sharing.buffer._table, private(Area()))
        self._sharing, self._buffer, self._channel = sharing, sharing.buffer, channel
        self._prefix = f"connection-{secrets.token_hex(8)}"
        self._lanes_renumbered = self.ended = False
        self.ring.store(ATTENTION, sharing.is_backlogged)

    @classmethod
    def serve(cls, sharing: "Sharing", line: Line) -> None:
        session = None
        try:
            with closing(Channel(line, OWNER)) as channel:
                if not line.wait(_GREETING_MILLISECONDS):
                    return
                if not secrets.compare_digest(line.receive(64), sharing.handle._secret):
                    return
                channel.area, session = private(Area()), cls(sharing, channel)
                with sharing.buffer._lock:
                    sharing.sessions.append(session)
                    areas = [
                        channel.area,
                        session.ring,
                        *([sharing.limiter.counts] if sharing.limiter else []),
                    ]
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

    def _answer(self) -> None:
        try:
            call, *arguments = self._channel.receive()
            with self._buffer._lock:
                self._sharing.take_in_if_possible()
                if call in ("flush", "first_rows"):
                    self.take(self._buffer._make_room)
                if failure := self.failure:
                    self.failure = None
                    raise failure
            # Not under the lock: a subclass's methods may take locks of their own.
            self._channel.send(("result", getattr(self, f"_on_{call}")(*arguments)))
        except DisconnectedError:
            raise
        except Exception as error:
            if self._buffer.closed:
                raise
            self._channel.send(("error", messages.error_parts(error)))

    def finish(self) -> None:
        """Once the connection has gone and its last rows are in."""
        if self._lanes_renumbered:
            end_streams(self._buffer, self._prefix)
        for stream, name in zip(self.streams, self.partitions, strict=False):
            for partition in self._buffer._chosen(name):
                partition.streams.end(stream, True)
        self.ring.close()
        if self.failure:
            logger.warning(
                "rows from process %d, which has gone, were refused: %s", self._channel.pid, self.failure
            )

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
            stream, partition, gap = parts
            self._buffer.end_episode(self._stream(stream), partition, gap=gap)
        else:
            first, pairs = parts
            self._sharing.subclass.note_writer()
            self._lanes_renumbered |= first < len(self.streams)
            self.streams[first:] = [self._stream(stream) for stream, _ in pairs]
            self.partitions[first:] = [partition for _, partition in pairs]

    def _on_describe(self) -> dict[str, Any]:
        contents, limit = self._buffer._contents, self._sharing.rate_limit
        layout = contents.table.layout
        return {
            "options": msgspec.json.encode(contents.options),
            "layout": layout and msgspec.json.encode(layout_record(layout.plan)),
            "write_refusal": contents.table.write_refusal,
            "rate_limit": limit and asdict(limit),
        }

    def _on_lineage(self) -> tuple[Any, ...]:
        return tuple(self._sharing.lineage)

    def _on_flush(self) -> None:
        pass

    def _on_attend(self) -> None:
        with self._buffer._lock:
            if self._sharing.is_backlogged:
                self._sharing.take_in()  # Raises what keeps those rows waiting.
            self.ring.store(ATTENTION, 0)

    def _on_len(self) -> int:
        return len(self._buffer)

    def _on_partitions(self) -> Any:
        return self._buffer.partitions

    def _on_first_rows(self, rows: dict[str, Any], lanes: Any, priority: Any) -> None:
        with self._buffer._lock:
            self._buffer._extend_marked(
                rows,
                stream=[self.streams[lane] for lane in lanes.tolist()],
                partition=[self.partitions[lane] for lane in lanes.tolist()],
                priority=priority,
            )
            self.rows_taken += len(lanes)

    def _on_ids(self, partition: Any) -> Any:
        return self._buffer.ids(partition)

    def _on_id_ends(self) -> Any:
        return np.array(self._buffer._id_ends(), np.int64)

    def _reply(self, batch: Batch, names_known: int) -> tuple[Any, ...]:
        with self._buffer._lock:
            names = tuple(partition.name for partition in self._buffer._table.partitions[names_known:])
        return messages.batch_parts(batch), names

    def _on_get(self, ids: Any, fields: Any, names_known: int) -> tuple[Any, ...]:
        return self._reply(self._buffer.get(ids, fields=fields), names_known)

    def _on_priorities(self, ids: Any) -> Any:
        return self._buffer.priorities(ids)

    def _on_update_priorities(self, ids: Any, priorities: Any) -> int:
        return self._buffer.update_priorities(ids, priorities)

    def _on_update(self, ids: Any, fields: dict[str, Any]) -> int:
        return self._buffer.update(ids, **fields)

    def _on_sample(self, size: int, options: dict[str, Any], names_known: int) -> tuple[Any, ...] | None:
        """None where the rate limit holds it back."""
        if "view" in options:
            kind, given = options["view"]
            functions = {
                name: partial(self._call_back, name)
                for name in ("reward_fn", "terminated_fn")
                if given.get(name)
            }
            options["view"] = _VIEWS[kind](**given | functions)
        batch = self._sharing.sample(size, options)
        return None if batch is None else self._reply(batch, names_known)

    def _call_back(self, name: str, *arguments: Any) -> Any:
        self._channel.send(("call", (name, arguments)), asks=True)
        succeeded, result = self._channel.receive()
        if not succeeded:
            raise RuntimeError(f"{name} failed")
        return result
