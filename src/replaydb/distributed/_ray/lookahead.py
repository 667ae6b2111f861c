"""A loader's planned batches, and when their shards are asked for them.

A call costs far more than a small batch does, so it brings the shard's next few. No shard has drawn more than
`prefetch` batches beyond the one that is handed out. So a batch misses no more of the updates that come from
its own shard's batches than it would with a single shard, and those of other shards' do not concern its rows.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple

from replaydb.batch import Batch, Parts
from replaydb.distributed._ray.exchange import Call, Exchange
from replaydb.distributed._ray.group import ShardLost
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.orders import Ask
from replaydb.distributed._ray.planning import Drawing

_CALL_BYTES = 2 << 20  # Beyond this, the bytes cost more than the call.
_MOST_EXTRA_BYTES, _MOST_EXTRA_BATCHES = 32 << 20, 256  # Beyond `prefetch` batches.


class _Entry(NamedTuple):
    drawing: Drawing
    sent: dict[int, tuple[Call, int]]  # By shard: the call, and which of its parts is this batch's.


class Lookahead:
    def __init__(self, link: Link, exchange: Exchange, prefetch: int, fanout: int) -> None:
        self._link, self._exchange, self._prefetch = link, exchange, prefetch
        self._extra = min(prefetch * (link.shards // fanout - 1), _MOST_EXTRA_BATCHES)
        self._entries: deque[_Entry] = deque()
        self._batch_bytes = math.inf  # Of the latest, if it was small.

    def __len__(self) -> int:
        return len(self._entries)

    def append(self, drawing: Drawing) -> None:
        self._entries.append(_Entry(drawing, {}))

    def clear(self) -> None:
        self._entries.clear()

    def room(self) -> int:
        """How many more to plan now. The extra ones come gradually, so that `clear` wastes few."""
        least = self._prefetch + 1 - len(self)
        extra = min(self._extra, int(_MOST_EXTRA_BYTES / self._batch_bytes))
        return max(least, min(least + extra, 2))

    def take(self) -> Batch | None:
        """The first. None if the shards are no longer as the loader had heard."""
        if self._entries[0].drawing.prepared.checker is not self._link.checker():
            return None
        self._send_due()
        drawing, sent = self._entries.popleft()
        parts: list[Parts | bytes] = []
        seen = list(self._link.seen)
        for shard, ask in drawing.asks.items():
            call, place = sent[shard]
            reply = self._exchange.wait_for(call)
            if isinstance(reply, ShardLost):
                return None
            if isinstance(reply, BaseException):
                raise reply
            seen[shard] = reply.overview
            if ask is not None:
                if (part := reply.parts[place]) is None:
                    return None
                parts.append(part)
        self._link.seen = seen
        self._batch_bytes = sum(len(part) if isinstance(part, bytes) else math.inf for part in parts)
        return drawing.batch(parts, [*self._exchange.overviews.values()])

    def _send_due(self) -> None:
        most = max(int(_CALL_BYTES / self._batch_bytes), 1)
        # The far half of a deep prefetch waits for company.
        lead = max(min(self._prefetch, 2), self._prefetch // 2, self._prefetch + 1 - most)
        for drawing, sent in itertools.islice(self._entries, lead + 1):
            if len(sent) < len(drawing.asks):
                for shard in drawing.asks:
                    if shard not in sent:
                        self._send(shard, most)

    def _send(self, shard: int, most: int) -> None:
        own = (entry for entry in self._entries if shard in entry.drawing.asks)
        unsent = [entry for entry in itertools.islice(own, self._prefetch + 1) if shard not in entry.sent]
        asks: list[Ask] = []
        places: list[int] = []
        for entry in unsent[:most]:
            places.append(len(asks))
            if (ask := entry.drawing.asks[shard]) is not None:
                asks.append(ask)
        call = self._exchange.send(shard, asks)
        for entry, place in zip(unsent, places, strict=False):
            entry.sent[shard] = call, place
