"""Adding and uniform sampling, on a full buffer of 1M transitions.

A row is obs 17 x float32, action 6 x float32, reward, next_obs and done. `add` is timed over whole episodes
and in long turns, so that work done now and then (evicting, writing to disk) is in the figure. "NumPy" is a
ring with an array per field. "NumPy (views)" packs rows into one array and returns strided views of a batch.
The floor copies as many contiguous bytes, from Python.
"""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.contenders import IN_MEMORY, filled
from benchmarks.data import EPISODE, ROW_BYTES, transitions
from benchmarks.harness import Bench
from benchmarks.probes import plain_copy
from benchmarks.results import LIBRARIES, Ratio, Result


def run(bench: Bench) -> Iterator[Result]:
    rows = transitions(bench.size(1_000_000, 20_000))
    buffers = {name: filled(kind, rows, bench.path()) for name, kind in bench.select(IN_MEMORY).items()}

    def sample(title: str) -> Result:
        calls = {name: buffer.sampler(256) for name, buffer in buffers.items()}
        values = bench.per_call({**calls, "floor": plain_copy(256 * ROW_BYTES)})
        return Result(title, "s", values, [Ratio(["numpy"], 2), Ratio(LIBRARIES, 5), Ratio(["views"])])

    yield sample("sample(256)")

    episode = transitions(EPISODE, seed=1)
    calls = {name: buffer.adder(episode) for name, buffer in buffers.items()}
    values = bench.per_call({**calls, "floor": plain_copy(ROW_BYTES, EPISODE)}, rounds=5, turn=0.25)
    per_row = {name: value / EPISODE for name, value in values.items()}
    yield Result("add", "s", per_row, [Ratio(["numpy"], 1.5), Ratio(LIBRARIES, 8)])

    if ours := buffers.get("replaydb"):
        ours.save()
        ours.close()
        ours.load()
        yield sample("sample(256) after reopening")
        ours.close()
