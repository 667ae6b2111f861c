"""The torch DeviceBuffer, on the device that --device names.

Each buffer is full, with a million rows of 48-float observations and 12-float actions. A *step* adds 1,024
rows and samples 8,192. The hand-written ring keeps its position on the host, and gathers with
`index_select`, which on the CPU is several times faster than indexing. It knows nothing of episodes.
TorchRL has its plain `ReplayBuffer` and its `TensorDictReplayBuffer` on a `LazyTensorStorage`, and the
faster counts. Nothing is compiled. A batch is kept until the next is drawn, as in a training loop. On a GPU,
each figure is of 50 calls and then a wait for the device.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

import replaydb as rdb
from benchmarks.harness import Bench
from benchmarks.results import Ratio, Result
from benchmarks.vector_steps import BATCH, CAPACITY, ENVS, QUICK_CAPACITY, vector_steps
from replaydb.integrations.torch import DeviceBuffer

Call = Callable[[], object]


class Ring:
    def __init__(self, capacity: int, example: dict[str, torch.Tensor]) -> None:
        self.columns = {name: own.new_zeros(capacity, *own.shape[1:]) for name, own in example.items()}
        self.capacity, self.head, self.size, self.device = capacity, 0, 0, example["obs"].device

    def extend(self, rows: dict[str, torch.Tensor]) -> None:
        for name, column in self.columns.items():
            column[self.head : self.head + ENVS] = rows[name]
        self.head, self.size = (self.head + ENVS) % self.capacity, min(self.size + ENVS, self.capacity)

    def sample(self, size: int) -> dict[str, torch.Tensor]:
        slots = torch.randint(self.size, (size,), device=self.device)
        return {name: column.index_select(0, slots) for name, column in self.columns.items()}


def run(bench: Bench) -> Iterator[Result]:
    capacity, device = bench.size(CAPACITY, QUICK_CAPACITY), torch.device(bench.device)
    torch.empty(30 << 20, dtype=torch.uint8)  # Once freed, malloc stops returning batches' memory by luck.
    whole = {name: torch.as_tensor(own, device=device) for name, own in vector_steps(4).items()}
    steps = [{name: own[t] for name, own in whole.items()} for t in range(4)]

    def filled(buffer: object, rows: list) -> tuple[Call, Call]:
        turns, latest = itertools.cycle(rows), collections.deque(maxlen=1)
        for _ in range(capacity // ENVS):
            buffer.extend(next(turns))
        return lambda: buffer.extend(next(turns)), lambda: latest.append(buffer.sample(BATCH))

    def timed(calls: dict[str, Call]) -> dict[str, float]:
        count = 1 if device.type == "cpu" else 50

        def waited_for(call: Call) -> None:
            for _ in range(count):
                call()
            torch.accelerator.synchronize(device)

        calls = (
            calls
            if count == 1
            else {name: lambda call=call: waited_for(call) for name, call in calls.items()}
        )
        found = {name: spent / count for name, spent in bench.per_call(calls, rounds=15).items()}
        if "torchrl" in found:
            found["torchrl"] = min(found["torchrl"], found.pop("torchrl plain", found["torchrl"]))
        return found

    def torchrl(kind: type) -> tuple[Call, Call]:
        buffer = kind(storage=LazyTensorStorage(capacity, device=device))
        return filled(buffer, [TensorDict(rows, [ENVS], device=device) for rows in steps])

    ours = DeviceBuffer(capacity, num_envs=ENVS, device=device, seed=0)
    makers = {
        "replaydb": lambda: filled(ours, steps),
        "ring": lambda: filled(Ring(capacity, steps[0]), steps),
        "torchrl": lambda: torchrl(TensorDictReplayBuffer),
        "torchrl plain": lambda: torchrl(ReplayBuffer),
    }
    calls = {name: make() for name, make in bench.select(makers).items()}
    both = {name: lambda own=own: (own[0](), own[1]()) for name, own in calls.items()}
    yield Result("A step", "s", timed(both), [Ratio(["torchrl"], 3), Ratio(["ring"], 1 / 1.25)])
    for k, title in enumerate(("Its `extend`", "Its `sample`")):
        figures = timed({name: own[k] for name, own in calls.items()})
        yield Result(title, "s", figures, [Ratio(["torchrl"]), Ratio(["ring"])])
    if not bench.wants("replaydb"):
        return
    for title, view in {"`NStep(3)`": rdb.NStep(3, 0.99), "`Window(8)`": rdb.Window(8)}.items():
        size = BATCH // getattr(view, "length", 1)
        call = {"replaydb": lambda size=size, view=view: ours.sample(size, view=view)}
        yield Result(f"`sample({size})` with {title}", "s", timed(call))
    prioritized = DeviceBuffer(capacity, num_envs=ENVS, device=device, sampler=rdb.Prioritized(), seed=0)
    extend, _ = filled(prioritized, steps)

    def step() -> None:
        extend()
        batch = prioritized.sample(BATCH)
        prioritized.update_priorities(batch.ids, batch["reward"])

    yield Result("A prioritized step, with its update", "s", timed({"replaydb": step}))
