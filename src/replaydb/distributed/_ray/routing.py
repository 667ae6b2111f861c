"""Which shard each stream of a handle goes to, and what it is called there.

Streams take turns in the order in which they first write, so the shards fill evenly whatever the names. A
handle remembers a bounded number of them. Later ones go by a hash, which is even enough among so many.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from replaydb._engine.source import Name
from replaydb.distributed._names import Pair

_MOST_TURNS = 4096


class Turns(NamedTuple):
    """The first handle's, as one shard knows them. They are saved with its rows, for resuming."""

    taken: int  # Over all shards.
    streams: list[Pair]  # Those that went to this one.


class Router:
    """The first handle's. Its streams keep their names and shards, so that they go on after resuming."""

    def __init__(self, shards: int, saved: Iterable[Turns] = ()) -> None:
        self._shards, self._taken = shards, 0
        self._placed: dict[Pair, int] = {}
        for shard, turns in enumerate(saved):
            self._taken = max(self._taken, turns.taken)
            self._placed |= dict.fromkeys(turns.streams, shard)

    def place(self, pairs: Iterable[Pair]) -> dict[Pair, int]:
        """Each stream's shard. New ones take their turns."""
        distinct = dict.fromkeys(pairs)
        if new := [pair for pair in distinct if pair not in self._placed][: _MOST_TURNS - self._taken]:
            shards = self._next_shards(len(new))
            self._taken += len(new)
            self._placed.update(zip(new, shards, strict=True))
        return {pair: self.find(pair) for pair in distinct}

    def find(self, pair: Pair) -> int:
        shard = self._placed.get(pair)
        if shard is None:
            return xxh3_64_intdigest(repr((self._own(pair[0]), pair[1])).encode()) % self._shards
        return shard

    def _next_shards(self, count: int) -> list[int]:
        return [turn % self._shards for turn in range(self._taken, self._taken + count)]

    def turns(self, placed: Mapping[Pair, int]) -> dict[int, Turns]:
        """What the shards must remember of a write. Each is told every time, since it may have died."""
        told = {shard: Turns(self._taken, []) for shard in set(placed.values())}
        for pair, shard in placed.items():
            if pair in self._placed:
                told[shard].streams.append(pair)
        return told

    def renamed(self, streams: Name | list[Name]) -> Name | list[Name]:
        return streams

    def _own(self, stream: Name) -> Name:
        return stream


class CopyRouter(Router):
    """Any other handle's. Its streams get names of their own, and take turns with all other copies'."""

    def __init__(self, shards: int, token: str, take_turns: Callable[[int], int]) -> None:
        """`take_turns(count)` returns the first of that many."""
        super().__init__(shards)
        self._token, self._take_turns, self._turn = token, take_turns, 0

    def _next_shards(self, count: int) -> list[int]:
        """From the last shard down, to meet the first handle's streams coming up."""
        # Once it has been round all shards it is even by itself, and spares the call.
        first = self._take_turns(count) if self._taken < self._shards else self._turn
        self._turn = first + count
        return [~turn % self._shards for turn in range(first, self._turn)]

    def turns(self, placed: Mapping[Pair, int]) -> dict[int, Turns]:
        return {}

    def renamed(self, streams: Name | list[Name]) -> Name | list[Name]:
        if not isinstance(streams, list):
            return self._own(streams)
        own = {name: self._own(name) for name in set(streams)}
        return [own[name] for name in streams]

    def _own(self, stream: Name) -> Name:
        return xxh3_128_hexdigest(repr((self._token, stream)).encode())


class SumRouter(Router):
    """The first handle's, in a store whose streams were placed by the sum of their names' numbers."""

    def place(self, pairs: Iterable[Pair]) -> dict[Pair, int]:
        return {pair: self.find(pair) for pair in dict.fromkeys(pairs)}

    def find(self, pair: Pair) -> int:
        return sum(n if isinstance(n, int) else xxh3_64_intdigest(n.encode()) for n in pair) % self._shards
