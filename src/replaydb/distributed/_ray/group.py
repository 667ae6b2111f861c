"""Calls to several shards at once, repeated on those that had to be brought back first."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from replaydb.distributed._ray import actors as _ray
from replaydb.errors import ReplayError

_ATTEMPTS = 4
_LONGEST_POLL_SECONDS = 0.05


class ShardLost(Exception):
    """The shard was restarted, and holds nothing until the coordinator opens it."""


class Group:
    def __init__(self, actors: Sequence[_ray.Actor], recover: Callable[[], object] | None = None) -> None:
        """Without `recover`, a restarted shard's `ShardLost` is raised."""
        self.actors, self._recover = actors, recover

    def __len__(self) -> int:
        return len(self.actors)

    def all(self, method: str, *args: Any) -> list[Any]:
        return list(self.some(method, dict.fromkeys(range(len(self)), args)).values())

    def read(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """As `some`, for a method of each shard's `ShardReader`."""
        return self.some("read", {shard: (method, *own) for shard, own in arguments.items()})

    def poll(
        self,
        method: str,
        arguments: Mapping[int, tuple[Any, ...]],
        longest_pause: float = _LONGEST_POLL_SECONDS,
    ) -> list[Any]:
        """Asks each shard until it gives something other than None. So it serves other calls meanwhile."""
        results: dict[int, Any] = dict.fromkeys(arguments)
        pause = 0.001
        while waiting := {shard: arguments[shard] for shard, result in results.items() if result is None}:
            time.sleep(pause)
            pause = min(2 * pause, longest_pause)
            results |= self.some(method, waiting)
        return list(results.values())

    def some(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Results by shard, in the order of `arguments`."""
        results: dict[int, Any] = {}
        waiting = list(arguments)
        if not waiting:
            return results
        for _ in range(_ATTEMPTS):
            calls = [(self.actors[shard], method, arguments[shard]) for shard in waiting]
            results.update(zip(waiting, _ray.outcomes(calls), strict=True))
            waiting = [shard for shard in waiting if isinstance(results[shard], ShardLost)]
            if not waiting or self._recover is None:
                break
            self._recover()
        else:
            raise ReplayError(
                f"shard {waiting[0]} died {_ATTEMPTS} times during one call: see Ray's logs for the cause, "
                "which is most often a lack of memory"
            )
        for result in results.values():
            if isinstance(result, BaseException):
                raise result
        return results
