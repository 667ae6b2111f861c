"""Starts a sharded buffer's actors, and stops them."""

import secrets
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from replaydb.distributed._ray import actors
from replaydb.distributed._ray.coordinator import Coordinator
from replaydb.distributed._ray.roster import Arguments, Started
from replaydb.distributed._ray.shard import Shard
from replaydb.errors import StateError

_COORDINATOR_THREADS = 16


def start(
    arguments: Arguments, count: int, ray_options: Mapping[str, Any], verify: bool
) -> tuple[actors.Actor, list[actors.Actor], Started]:
    """Returns the coordinator and the shards, once they are open."""
    token = secrets.token_hex(6)
    names = [f"replaydb-{token}-{index}" for index in range(count)]
    shards = [
        actors.start(Shard, {**ray_options, "name": name}, index, count, arguments.root, verify)
        for index, name in enumerate(names)
    ]
    # With a mirror the commits are on this node's own disk, so a restart must find them here.
    placement = actors.on_this_node() if arguments.mirror else {}
    options = {"max_concurrency": _COORDINATOR_THREADS, **placement}
    coordinator = actors.start(Coordinator, options, names, arguments)
    try:
        started: Started = actors.call(coordinator, "start")
        for warning in started.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)
    except BaseException as error:
        shut_down(coordinator, shards, orderly=isinstance(error, Exception))
        raise
    return coordinator, shards, started


def shut_down(coordinator: actors.Actor, shards: Sequence[actors.Actor], *, orderly: bool) -> None:
    try:
        with suppress(StateError):
            if orderly:
                actors.call(coordinator, "close")
    finally:
        actors.stop([coordinator, *shards])
