"""Priorities, n-step returns, windows, tasks and vector steps, on 1M transitions.

Episodes have 250 steps. Each library that offers a way of sampling is run with it. cpprb and Tianshou have no
n-step figure, because the first sums rewards when rows are added and the second in its algorithms. TorchRL's
slice sampler has its cache on and nothing is added, which is its best case. Its prioritized sampler takes its
turns from another process, with another PyTorch. The NumPy versions handle one case each, and the vector
step's only copies: it keeps no record of episodes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

import replaydb as rdb
from benchmarks import baselines, environments, sides
from benchmarks.contenders import (
    IN_MEMORY,
    Cpprb,
    Numpy,
    NumpyViews,
    Replaydb,
    Sb3,
    Tianshou,
    Torchrl,
    call_on_each,
    filled,
    with_best_threads,
)
from benchmarks.data import ROW_BYTES, Rows, priorities, transitions
from benchmarks.harness import Bench, Timer, Unavailable
from benchmarks.probes import plain_copy
from benchmarks.results import Ratio, Result
from benchmarks.vector_steps import CAPACITY, ENVS, QUICK_CAPACITY, vector_steps

Calls = dict[str, Callable[[], object] | Timer]


def run(bench: Bench) -> Iterator[Result]:
    rows = transitions(bench.size(1_000_000, 20_000))
    for measure in (prioritized, views, tasks, vector_step):
        with contextlib.ExitStack() as stack:
            yield from measure(bench, rows, stack)
    yield from wide_vector_step(bench)


def prioritized(bench: Bench, rows: Rows, stack: contextlib.ExitStack) -> Iterator[Result]:
    every = np.arange(len(rows["obs"]))
    initial = priorities(len(every))
    new = initial[:256].copy()
    calls: Calls = {"floor": plain_copy(256 * ROW_BYTES)}
    if bench.wants("replaydb"):
        ours = stack.enter_context(filled(Replaydb, rows, bench.path(), sampler=rdb.Prioritized()).buffer)
        ours.update_priorities(ours.ids(), initial)
        calls["replaydb"] = lambda: ours.update_priorities(ours.sample(256).ids, new)
    if bench.wants("numpy"):
        tree = baselines.Priorities(filled(Numpy, rows, bench.path()).buffer)
        tree.update(every, initial)
        calls["numpy"] = lambda: tree.update(tree.sample(256)["slots"], new)
    if bench.wants("cpprb"):
        from cpprb import PrioritizedReplayBuffer

        cpprb = filled(Cpprb, rows, bench.path(), kind=PrioritizedReplayBuffer, alpha=0.6).buffer
        cpprb.update_priorities(every, initial)
        calls["cpprb"] = lambda: cpprb.update_priorities(cpprb.sample(256, beta=0.4)["indexes"], new)
    if bench.wants("tianshou"):
        from tianshou import data

        options = {"kind": data.PrioritizedReplayBuffer, "alpha": 0.6, "beta": 0.4}
        tianshou = filled(Tianshou, rows, bench.path(), **options).buffer
        tianshou.update_weight(every, initial)
        calls["tianshou"] = lambda: tianshou.update_weight(tianshou.sample(256)[1], new)
    if bench.wants("torchrl"):
        try:
            command = [environments.for_torchrl(), "-m", "benchmarks.torchrl_side", str(len(every))]
        except Unavailable as error:
            bench.skip("TorchRL's prioritized sampler", error)
        else:
            calls["torchrl"] = sides.timer(stack.enter_context(sides.started(command, bench.path(), {})))
    targets = [Ratio(["cpprb", "tianshou", "torchrl"], 4), Ratio(["numpy"])]
    yield Result("Prioritized sample and update of 256", "s", bench.per_call(calls), targets)


def views(bench: Bench, rows: Rows, stack: contextlib.ExitStack) -> Iterator[Result]:
    n_step: Calls = {"floor": plain_copy(256 * ROW_BYTES)}
    window: Calls = {"floor": plain_copy(16 * 64 * ROW_BYTES)}
    if bench.wants("replaydb"):
        ours = stack.enter_context(filled(Replaydb, rows, bench.path()).buffer)
        n_step["replaydb"] = functools.partial(ours.sample, 256, view=rdb.NStep(3, 0.99))
        window["replaydb"] = functools.partial(ours.sample, 16, view=rdb.Window(64))
    if bench.wants("numpy"):
        ring = filled(Numpy, rows, bench.path()).buffer
        n_step["numpy"] = lambda: baselines.n_step_batch(ring, 256, 3, 0.99)
        window["numpy"] = lambda: baselines.window_batch(ring, 16, 64)
    if bench.wants("sb3"):
        from stable_baselines3.common.buffers import NStepReplayBuffer

        n_step["sb3"] = filled(Sb3, rows, bench.path(), kind=NStepReplayBuffer, n_steps=3).sampler(256)
    if bench.wants("torchrl"):
        from torchrl.data import SliceSampler

        # Without these two keys it does not spend time on marking where slices begin and end.
        sampler = SliceSampler(
            slice_len=64, end_key="done", cache_values=True, truncated_key=None, init_key=None
        )
        window["torchrl"] = filled(Torchrl, rows, bench.path(), sampler=sampler).sampler(16 * 64)
    yield Result("3-step sample of 256", "s", bench.per_call(n_step), [Ratio(["sb3"], 10), Ratio(["numpy"])])
    yield Result("16 windows of 64", "s", bench.per_call(window), [Ratio(["torchrl"], 10), Ratio(["numpy"])])


def tasks(bench: Bench, rows: Rows, stack: contextlib.ExitStack) -> Iterator[Result]:
    sizes = np.full(50, len(rows["obs"]) // 50)
    samplers: dict[str, Callable[[int], object]] = {
        name: baselines.Tasks(filled(kind, rows, bench.path()).buffer, sizes).sample
        for name, kind in bench.select({"numpy": Numpy, "views": NumpyViews}).items()
    }
    if bench.wants("replaydb"):
        ours = stack.enter_context(Replaydb(sizes.sum(), bench.path()).create().buffer)
        ours.extend(rows, partition=np.arange(50).repeat(sizes))
        samplers["replaydb"] = functools.partial(ours.sample, mix="equal")
    for count in (256, 50 * 128):
        calls: Calls = {name: functools.partial(sample, count) for name, sample in samplers.items()}
        values = bench.per_call({**calls, "floor": plain_copy(count * ROW_BYTES)})
        yield Result(
            f"Balanced batch of {count:,} from 50 tasks", "s", values, [Ratio(["numpy", "views"], 1)]
        )


def vector_step(bench: Bench, rows: Rows, stack: contextlib.ExitStack) -> Iterator[Result]:
    envs, count = 1024, 4
    block, streams = transitions(envs * count, envs), np.arange(envs)
    steps = [{name: a[t * envs : (t + 1) * envs] for name, a in block.items()} for t in range(count)]
    calls: Calls = {"floor": plain_copy(envs * ROW_BYTES, count)}
    for name, kind in bench.select(IN_MEMORY).items():
        if name == "sb3":
            calls[name] = filled(kind, rows, bench.path(), n_envs=envs).adder(block)
        elif name == "tianshou":
            peer = Tianshou(len(rows["obs"]), bench.path())
            vector = peer.data.VectorReplayBuffer(peer.capacity, envs)
            calls[name] = call_on_each(vector.add, [peer.batch(step) for step in steps])
        elif name == "torchrl":
            peer = filled(kind, rows, bench.path())
            calls[name] = with_best_threads(call_on_each(peer.buffer.extend, [*map(peer.batch, steps)]))
        elif name == "replaydb":
            ours = stack.enter_context(filled(kind, rows, bench.path()).buffer)
            calls[name] = call_on_each(functools.partial(ours.extend, stream=streams), steps)
        else:
            calls[name] = call_on_each(filled(kind, rows, bench.path()).fill, steps)
    values = {name: value / count for name, value in bench.per_call(calls, rounds=5, turn=0.2).items()}
    yield Result("One step of 1,024 environments", "s", values, [Ratio(["numpy", "views"], 1)])


def wide_vector_step(bench: Bench) -> Iterator[Result]:
    """Both are in memory. The ring always gets NumPy arrays, and only copies them."""
    import jax
    import torch

    capacity, whole = bench.size(CAPACITY, QUICK_CAPACITY), vector_steps(4)
    whole["done"] = whole.pop("terminated") | whole.pop("truncated")
    steps = [{name: own[t] for name, own in whole.items()} for t in range(4)]
    ring = baselines.Ring(capacity, steps[0])
    extend = functools.partial(rdb.Buffer(capacity).extend, stream=np.arange(ENVS))
    for t in range(capacity // ENVS):
        ring.extend(steps[t % 4])
        extend(steps[t % 4])
    libraries = {"NumPy": (np.asarray, 0.8), "torch": (torch.as_tensor, 0.7), "JAX": (jax.device_put, None)}
    for library, (convert, goal) in libraries.items():
        given = [{name: convert(own) for name, own in step.items()} for step in steps]
        calls = {"replaydb": call_on_each(extend, given), "numpy": call_on_each(ring.extend, steps)}
        values = {name: value / 4 for name, value in bench.per_call(calls, rounds=5, turn=0.2).items()}
        title = f"The same with 48-float observations, from {library}"
        yield Result(title, "s", values, [Ratio(["numpy"], goal)])
