"""Reverb's half of the `reverb` section. It runs in Reverb's environment, in a namespace with only loopback.

python -m benchmarks.reverb_side ROWS FOLDER
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import reverb
import tensorflow as tf

from benchmarks import isolation, sides
from benchmarks.data import EPISODE, priorities, transitions
from benchmarks.harness import seconds
from benchmarks.vector_steps import ENVS

TABLE, BATCH = "rows", 256
IN_FLIGHT = 3 * BATCH  # Its manual advises two or three batches for each worker.
PREFETCH = 2


def columns(count: int, packed: bool) -> list[np.ndarray]:
    fields = list(transitions(count).values())
    return [np.hstack([a.reshape(count, -1).view(np.uint8) for a in fields])] if packed else fields


def one_by_one(arrays: list[np.ndarray]) -> list[list[Any]]:
    return [list(row) for row in zip(*arrays, strict=True)]


class Table:
    """A server with one full table. It is in this process, so its samples bypass gRPC."""

    def __init__(self, folder: Path, items: list[list[Any]], selector: Any) -> None:
        table = reverb.Table(
            TABLE, selector, reverb.selectors.Fifo(), len(items), reverb.rate_limiters.MinSize(1)
        )
        self.server = reverb.Server(
            [table], checkpointer=reverb.checkpointers.DefaultCheckpointer(str(folder))
        )
        self.client, self.example = self.server.localhost_client(), items[0]
        self.writer = self.client.writer(max_sequence_length=1, max_in_flight_items=None)
        self.write(items)
        if table.info.current_size != len(items):
            raise AssertionError(f"Reverb holds {table.info.current_size} of {len(items)} items")

    def write(self, items: list[list[Any]]) -> None:
        """Waits for the server once, at the end."""
        append, create_item = self.writer.append, self.writer.create_item
        for item in items:
            append(item)
            create_item(TABLE, 1, 1.0)
        self.writer.flush()

    def batches(self, workers: int, datasets: int) -> Iterator[Any]:
        def dataset(_: object = None) -> Any:
            dtypes = tuple(tf.as_dtype(value.dtype) for value in self.example)
            shapes = tuple(tf.TensorShape(value.shape) for value in self.example)
            rows = reverb.TimestepDataset(
                self.client.server_address, TABLE, dtypes, shapes, IN_FLIGHT, workers
            )
            return rows.batch(BATCH, drop_remainder=True)

        if datasets == 1:
            return iter(dataset().prefetch(PREFETCH))
        several = tf.data.Dataset.range(datasets)
        return iter(several.interleave(dataset, datasets, num_parallel_calls=datasets, deterministic=False))


class Side:
    def __init__(self, rows: int, folder: Path) -> None:
        self.rows, self.folder = rows, folder
        self.table, self.reader = functools.cache(self._table), functools.cache(self._reader)

    def _table(self, kind: str, packed: bool) -> Table:
        if kind == "whole steps":
            items = [columns(ENVS, packed)] * (self.rows // ENVS + 1)
        else:
            items = one_by_one(columns(self.rows, packed))
        selector = reverb.selectors.Prioritized(0.6) if kind == "prioritized" else reverb.selectors.Uniform()
        return Table(self.folder / f"{kind}-{packed}", items, selector)

    def _reader(self, kind: str, packed: bool, workers: int, datasets: int) -> Callable[[], object]:
        table = self.table(kind, packed)
        batches, new = table.batches(workers, datasets), priorities(BATCH).tolist()

        def sample_and_update() -> None:
            keys = next(batches).info.key.numpy().tolist()
            table.client.mutate_priorities(TABLE, dict(zip(keys, new, strict=True)))

        return sample_and_update if kind == "prioritized" else functools.partial(next, batches)

    def read(self, count: int, kind: str, packed: bool, workers: int, datasets: int) -> float:
        read = self.reader(kind, packed, workers, datasets)
        drawn_ahead = (IN_FLIGHT // BATCH * workers + PREFETCH + 1) * datasets
        warm_up = seconds(read, drawn_ahead)  # These were drawn while it was another's turn.
        spent = seconds(read, count)
        # Or drawing ahead would run into the next turn.
        time.sleep(max(warm_up, drawn_ahead * spent / count))
        return spent

    def write(self, count: int, what: str, packed: bool) -> float:
        if what == "whole step":
            table, items = self.table("whole steps", packed), [columns(ENVS, packed)]
        else:
            table = self.table("uniform", packed)
            items = one_by_one(columns(EPISODE if what == "episode" else ENVS, packed))
        return seconds(functools.partial(table.write, items * count))

    def save(self, packed: bool) -> float:
        return seconds(self.table("uniform", packed).client.checkpoint)


if __name__ == "__main__":
    isolation.enter()
    side = Side(int(sys.argv[1]), Path(sys.argv[2]))
    sides.serve(lambda call, **request: getattr(side, call)(**request))
