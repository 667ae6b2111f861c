"""The user's program, on the cluster's head. It runs one step for each line of JSON that it is sent."""

import json
import os
import socket
import sys
import time
import traceback
from contextlib import suppress

import numpy as np

import replaydb as rdb
from replaydb.distributed import RateLimit, ShardedBuffer

SHARDS, WRITERS = 3, 2
_WIDTH = 256


def observations(numbers):
    """A kilobyte for each row, which follows from its number."""
    return (numbers[:, None] * np.arange(1, _WIDTH + 1) % 65521).astype(np.float32)


class Actor:
    """Its rows are numbered from `first` on, and go round three streams, one for each shard."""

    def __init__(self, buf, first):
        self._writer, self._first, self._next = buf.writer(timeout=3), first, first

    def write(self, rows):
        end = self._next + rows
        while self._next < end:
            numbers = self._next + np.arange(300)
            with suppress(TimeoutError):  # A call that raises has added nothing.
                self._writer.extend(number=numbers, obs=observations(numbers), stream=numbers % SHARDS)
                self._next += 300

    def flush(self, patiently):
        """Returns the span of the rows that are acknowledged."""
        while True:
            with suppress(*[TimeoutError] * patiently):
                self._writer.flush()
                return self._first, self._next


class Run:
    def __init__(self, address, path, mirror, first):
        import ray

        ray.init(address=address, _node_ip_address=address.partition(":")[0])
        while ray.cluster_resources().get("replay", 0) < SHARDS * SHARDS:
            time.sleep(0.2)
        self._ray, self._flushed = ray, []
        self._buf = ShardedBuffer(
            10**6, path, shards=SHARDS, mirror=mirror, keep=2, sampler=rdb.Prioritized(),
            ray_options={"resources": {"replay": 1}}, rate_limit=RateLimit(min_rows=100),
        )  # fmt: skip
        on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.01})(Actor)
        self._actors = [on_head.remote(self._buf, first + index * 10**6) for index in range(WRITERS)]

    def hosts(self):
        """Where each shard is."""
        shards = self._buf._link.address.shards
        return self._ray.get([shard.__ray_call__.remote(lambda _: socket.gethostname()) for shard in shards])

    def write(self, rows):
        self._ray.get([actor.write.remote(rows) for actor in self._actors])

    def flush(self, patiently=True):
        calls = [actor.flush.remote(patiently) for actor in self._actors]
        self._ray.wait(calls, num_returns=len(calls))
        self._flushed = self._ray.get(calls)
        return self._flushed

    def checkpoint(self, while_writing=0):
        """Its meta says which rows had been acknowledged."""
        writing = [actor.write.remote(while_writing) for actor in self._actors]
        written = self._buf.checkpoint_async({"acknowledged": self._flushed})
        self.learn(3)
        self._ray.get(writing)
        return written.result().number

    def learn(self, batches):
        with self._buf.loader(64) as loader:
            for _, batch in zip(range(batches), loader, strict=False):
                assert (batch["obs"] == observations(batch["number"])).all()
                loader.update_priorities(batch.ids, 1.0 + batch["number"] % 5)

    def wait_for_mirror(self):
        self._buf.wait_for_mirror(timeout=120)

    def save(self, target):
        return self._buf.save(target).rows

    def rows(self):
        held = self._buf.get(self._buf.ids())
        assert (held["obs"] == observations(held["number"])).all()
        return held["number"].tolist()

    def state(self):
        return self._buf.stats() | {"meta": self._buf.meta, "kept": [c.number for c in self._buf.checkpoints]}

    def close(self):
        self._buf.close(save=False)


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints its workers' output.
    run = None
    for name, *arguments in map(json.loads, sys.stdin):
        try:
            if name == "start":
                run, reply = Run(*arguments), {"result": None}
            else:
                reply = {"result": getattr(run, name)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            cause = getattr(error, "cause", error)  # From an actor.
            reply = {"error": f"{type(cause).__name__}: {cause}"}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
