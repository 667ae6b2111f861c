"""replaydb's Stable-Baselines3 buffer beside the stock one, on 1M transitions.

Both are built, filled and called as Stable-Baselines3's algorithms do it, and both return torch tensors.
"""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.contenders import Contender, Sb3, filled
from benchmarks.data import EPISODE, ROW_BYTES, Rows, transitions
from benchmarks.harness import Bench
from benchmarks.probes import plain_copy
from benchmarks.results import Ratio, Result


def run(bench: Bench) -> Iterator[Result]:
    for envs, n_steps in ((1, 1), (16, 1), (16, 3)):
        setting = f"{envs} environment{'s' * (envs > 1)}"
        buffers = pair(bench, transitions(bench.size(1_000_000, 16_000), envs), envs, n_steps)
        calls = {name: buffer.sampler(256) for name, buffer in buffers.items()}
        values = bench.per_call({**calls, "floor": plain_copy(256 * ROW_BYTES)})
        yield Result(f"{n_steps}-step sample(256), {setting}", "s", values, [Ratio(["sb3"], 2)])
        if n_steps == 1:
            episode = transitions(EPISODE * envs, envs, seed=1)
            calls = {name: buffer.adder(episode) for name, buffer in buffers.items()}
            values = bench.per_call({**calls, "floor": plain_copy(envs * ROW_BYTES, EPISODE)}, 5, turn=0.2)
            per_step = {name: value / EPISODE for name, value in values.items()}
            yield Result(f"add, {setting}", "s", per_step, [Ratio(["sb3"])])
        if "replaydb" in buffers:
            buffers["replaydb"].buffer.close()


def pair(bench: Bench, rows: Rows, envs: int, n_steps: int) -> dict[str, Contender]:
    from stable_baselines3.common.buffers import NStepReplayBuffer

    from replaydb.integrations.sb3 import ReplayBuffer

    options = {"n_envs": envs, **({"n_steps": n_steps, "gamma": 0.99} if n_steps > 1 else {})}
    buffers = {}
    if bench.wants("replaydb"):
        ours = Sb3(len(rows["obs"]), bench.path()).create(ReplayBuffer, path=bench.path(), **options)
        ours.adder(rows)()
        buffers["replaydb"] = ours
    if bench.wants("sb3"):
        stock = NStepReplayBuffer if n_steps > 1 else None
        buffers["sb3"] = filled(Sb3, rows, bench.path(), kind=stock, **options)
    return buffers
