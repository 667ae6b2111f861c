"""What `sharded` is compared with. Each peer yields its cases once for each setting that may be its best."""

from __future__ import annotations

import itertools
import os
import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import replaydb as rdb
from benchmarks.data import transitions

CAPACITY, BLOCK, BATCH, ENVS = 100_000, 1024, 512, 16
ADD, EXTEND, LEARN = "add", f"extend({BLOCK:,})", f"A batch of {BATCH} and its priorities"
OPTIONS: dict[str, Any] = {"num_cpus": 0, "enable_task_events": False}  # As the shards have.
DEPTH = 16
DEEP = f"The same, {DEPTH} batches ahead"


class Case(NamedTuple):
    call: Callable[[], object]
    rows: int
    finish: Callable[[], object] = lambda: None


class Workload:
    def __init__(self) -> None:
        self.filling, self.block = transitions(CAPACITY, ENVS), transitions(BLOCK, ENVS)
        self.row = {name: values[0] for name, values in transitions(1).items()}
        self.streams, self.turns = np.arange(BLOCK) % ENVS, itertools.cycle(range(ENVS))
        self.errors = np.random.default_rng(0).random(BATCH)


class Bare:
    """Batches go as plain arrays, which Ray sends fastest."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.buf = rdb.Buffer(capacity, sampler=rdb.Prioritized(), seed=0)

    def add(self, row: Any, stream: int) -> None:
        self.buf.add(row, stream=stream, priority=1.0)

    def extend(self, rows: Any, streams: Any) -> None:
        self.buf.extend(rows, stream=streams, priority=1.0)

    def update_and_sample(self, ids: Any, priorities: Any) -> tuple[Any, ...]:
        if ids is not None:
            self.buf.update_priorities(ids, priorities)
        batch = self.buf.sample(BATCH)
        return dict(batch), batch.ids, batch.weights


class _Pipe:
    """Leaves `depth` calls under way."""

    def __init__(self, depth: int) -> None:
        import ray

        self._get, self._depth, self._calls, self.latest = ray.get, depth, deque[Any](), None

    def send(self, method: Any, *args: Any) -> None:
        self._calls.append(method.remote(*args))
        if len(self._calls) > self._depth:
            self.latest = self._get(self._calls.popleft())

    def finish(self) -> None:
        self._get(list(self._calls))
        self._calls.clear()


def _learning(work: Workload, actors: list[Any], depths: dict[str, int]) -> dict[str, Case]:
    """A learner's update goes with its next request, so a step is one call, as a loader's is."""

    def learn(pipe: _Pipe) -> None:
        pipe.send(random.choice(actors).update_and_sample, pipe.latest and pipe.latest[1], work.errors)

    pipes = {title: _Pipe(depth) for title, depth in depths.items()}
    return {title: Case(partial(learn, pipe), BATCH, pipe.finish) for title, pipe in pipes.items()}


def bare_actor(work: Workload, *, is_pipelined: bool) -> Iterator[dict[str, Case]]:
    import ray

    actor: Any = ray.remote(**OPTIONS)(Bare).remote()
    ray.get(actor.extend.remote(work.filling, np.arange(CAPACITY) % ENVS))
    pipe = _Pipe(DEPTH * is_pipelined)
    yield {
        ADD: Case(lambda: pipe.send(actor.add, work.row, next(work.turns)), 1, pipe.finish),
        EXTEND: Case(partial(pipe.send, actor.extend, work.block, work.streams), BLOCK, pipe.finish),
    } | _learning(work, [actor], {LEARN: 2, DEEP: DEPTH} if is_pipelined else {LEARN: 0})
    ray.kill(actor)


def eight_bare_actors(work: Workload) -> Iterator[dict[str, Case]]:
    """A random one for each batch. It shows what Ray alone loses when eight processes share the cores."""
    import ray

    actors: list[Any] = [ray.remote(**OPTIONS)(Bare).remote(CAPACITY // 8) for _ in range(8)]
    ray.get([actor.extend.remote(work.filling, np.arange(CAPACITY) % ENVS) for actor in actors])
    yield _learning(work, actors, {LEARN: 2, DEEP: DEPTH})
    for actor in actors:
        ray.kill(actor)


def torchrl(work: Workload) -> Iterator[dict[str, Case]]:
    """With each of its transports: Ray's own calls, and `torch.distributed`."""
    import torch
    from tensordict import TensorDict
    from torchrl import data

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sampler = partial(data.PrioritizedSampler, CAPACITY, 0.6, 0.4)
    errors = torch.tensor(work.errors, dtype=torch.float32)
    block = TensorDict(work.block, [BLOCK])

    def cases(buffer: Any) -> dict[str, Case]:
        def learn() -> None:
            batch = buffer.sample()
            if buffer.transport_kind == "ray":
                buffer.update_priority(batch["index"], errors)
            else:
                buffer.update_tensordict_priority(batch.select("index").set("td_error", errors))

        return {EXTEND: Case(partial(buffer.extend, block), BLOCK), LEARN: Case(learn, BATCH)}

    for transport in ("ray", "distributed"):
        options = {"batch_size": BATCH, "transport": transport, "sampler": sampler}
        buffer = data.RayReplayBuffer(
            replay_buffer_cls=data.TensorDictReplayBuffer,
            storage=partial(data.LazyTensorStorage, CAPACITY),
            remote_config={**OPTIONS, "runtime_env": {"env_vars": {"GLOO_SOCKET_IFNAME": "lo"}}},
            **options,
        )
        for _ in range(CAPACITY // BLOCK + 1):
            buffer.extend(block)
        yield cases(buffer)
        buffer.close()
