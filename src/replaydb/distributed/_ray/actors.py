"""Every use of Ray: starting actors, calling them and stopping them. Ray is imported on first use."""

import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from replaydb._extras import require
from replaydb._platform.ray_builds import without_ray
from replaydb.errors import StateError

Actor: TypeAlias = Any
Pending: TypeAlias = Any  # A call that has been sent.

NOT_YET = object()

# No CPU, so that a shard can restart in a cluster full of the user's actors. Ray places an actor that asks
# for nothing at all at random, so it asks for a token of memory.
_DEFAULTS = {
    "num_cpus": 0,
    "memory": 1 << 20,
    "scheduling_strategy": "SPREAD",
    "max_restarts": -1,
    "max_task_retries": -1,
    "enable_task_events": False,  # Reporting each call to Ray's dashboard costs a good part of the call.
}


@functools.cache
def _ray() -> Any:
    try:
        return require("ray", "ray")
    except ImportError as error:
        if (where := without_ray()) is None:
            raise
        raise ImportError(f"ShardedBuffer needs Ray, which has no build for {where}") from error


@functools.cache
def _actor_class(kind: type) -> Any:
    return _ray().remote(kind)


def start(kind: type, options: Mapping[str, Any], *args: Any) -> Actor:
    return _actor_class(kind).options(**{**_DEFAULTS, **options}).remote(*args)


def on_this_node() -> dict[str, Any]:
    """Options for an actor that uses the caller's disk."""
    strategies = _ray().util.scheduling_strategies
    node = _ray().get_runtime_context().get_node_id()
    return {"scheduling_strategy": strategies.NodeAffinitySchedulingStrategy(node, soft=True)}


def named(name: str) -> Actor:
    return _ray().get_actor(name)


def stop(actors: Sequence[Actor]) -> None:
    if is_running():
        for actor in actors:
            _ray().kill(actor, no_restart=True)


def is_running() -> bool:
    return sys.modules.get("ray") is not None and bool(_ray().is_initialized())


def was_restarted() -> bool:
    """Within an actor: whether it takes the place of one that died."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of Ray's own internals.
        return bool(_ray().get_runtime_context().was_current_actor_reconstructed)


def _check_running() -> None:
    if not is_running():  # Or Ray would start a new cluster, in which the actors do not exist.
        raise StateError("Ray has been shut down, and the sharded buffer with it: open it again")


def submit(actor: Actor, method: str, *args: Any, results: int = 1) -> Pending:
    """Sends a call without waiting for it. With several `results`, it returns a list of so many."""
    _check_running()
    remote = getattr(actor, method)
    return (remote if results == 1 else remote.options(num_returns=results)).remote(*args)


def outcome(pending: Pending, seconds: float | None) -> Any:
    """Its result, or the exception that it raised; or `NOT_YET`, if it takes longer."""
    _check_running()
    errors = _ray().exceptions
    try:
        return _outcome(pending, seconds)
    except errors.GetTimeoutError:
        return NOT_YET
    except errors.RayError as error:
        return error


def outcomes(calls: Sequence[tuple[Actor, str, tuple[Any, ...]]]) -> list[Any]:
    """Runs (actor, method, arguments) calls at once. Each gives its result, or the exception it raised."""
    _check_running()
    references = [getattr(actor, method).remote(*args) for actor, method, args in calls]
    try:
        return list(_ray().get(references))
    except _ray().exceptions.RayError:
        return [_outcome(reference) for reference in references]


def _outcome(reference: Any, seconds: float | None = None) -> Any:
    errors = _ray().exceptions
    try:
        return _ray().get(reference, timeout=seconds)
    except errors.RayTaskError as error:
        return error.cause
    except errors.RayActorError as error:
        gone = StateError(
            "the sharded buffer is gone: it was closed, or the process that made it has ended. Open it again"
        )
        gone.__cause__ = error
        return gone


def call(actor: Actor, method: str, *args: Any) -> Any:
    (result,) = outcomes([(actor, method, args)])
    if isinstance(result, BaseException):
        raise result
    return result
