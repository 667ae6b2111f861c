"""The two drop-in classes that are queues

Each beside the plain deque that it replaces, both full with 100,000 rows (`multi_env`: in 10 environments),
through the same calls. Observations are 17 floats and actions 6, and batches are 256. A deque keeps
references to the caller's arrays, which the drop-ins must not, so "copying" is that deque with the copies
added.

Then under their real callers' workloads, beside a plain class that keeps rows and
files as the original does. "Loading old files" reads what the plain class wrote, from the page cache.

- VBLRL (`multi_env`): 50 environments of 1,000 rows, with states of 39 floats. An iteration is an episode of
  30 steps, each an `add` and a sample of 251, then a sample of all environments, and a write.
- CAQL (`replay_memory`): an iteration adds an episode of 200 rows and samples 64 rows 20 times, and every
  50th saves. Pendulum has states of 3 floats and empty infos, and Ant 111 floats and infos of four numbers.
  Rows are copied both ways, so an iteration may take twice the plain time.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.compat_rings import AS_FAST, PLAIN, sized, timed
from benchmarks.harness import Bench
from benchmarks.plain_queues import CopyingMemory, CopyingQueues, PlainMemory, PlainQueues
from benchmarks.results import OURS, Ratio, Result

BATCH, OBS, ACTION, ENVS = 256, 17, 6, 10


def compare(bench: Bench, title: str, buffers: dict[str, Any], method: str, *args: Any) -> Result:
    calls: dict[str, Callable[[], object]] = {
        name: partial(getattr(buffer, method), *args) for name, buffer in buffers.items()
    }
    targets = [Ratio([name], None if name == "copying" else 1.0) for name in buffers if name != "replaydb"]
    return Result(title, "s", bench.per_call(calls, rounds=7, turn=0.04), targets)


def floats(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def multi_env(bench: Bench) -> Iterator[Result]:
    from replaydb.compat.multi_env import MultiEnvReplayBuffer

    size = bench.size(10_000, 500)
    buffers = bench.select(
        {"replaydb": MultiEnvReplayBuffer(size), "deque": PlainQueues(size), "copying": CopyingQueues(size)}
    )
    states, action = floats(size * ENVS + ENVS, OBS).astype(np.float64), floats(ACTION)
    for buffer in buffers.values():
        for row in range(size * ENVS):
            buffer.add(states[row], action.copy(), 0.5, states[row + ENVS], False, row % ENVS)
    yield compare(bench, "multi_env: sample_env", buffers, "sample_env", 3, BATCH)
    yield compare(bench, "multi_env: sample_all_envs", buffers, "sample_all_envs", BATCH)
    yield compare(bench, "multi_env: add", buffers, "add", states[0], action, 0.5, states[1], False, 3)


def replay_memory(bench: Bench) -> Iterator[Result]:
    from replaydb.compat.replay_memory import ReplayMemory

    rows = bench.size(100_000, 2_000)
    buffers = bench.select(
        {"replaydb": ReplayMemory("bench", rows), "deque": PlainMemory(rows), "copying": CopyingMemory(rows)}
    )

    def columns(count: int, **info: float) -> list[Any]:
        states, infos = floats(count + 1, OBS), [dict(info) for _ in range(count)]
        actions, dones = floats(count, ACTION), np.zeros(count, bool)
        return [states[:-1], states[:-1], actions, floats(count), states[1:], dones, infos]

    for buffer in buffers.values():
        buffer.batch_extend(columns(rows))
    row = [column[0] for column in columns(1)[1:]]
    yield compare(bench, "replay_memory: sample", buffers, "sample", BATCH)
    yield compare(bench, "replay_memory: sample_with_replacement", buffers, "sample_with_replacement", BATCH)
    yield compare(bench, f"replay_memory: batch_extend of {BATCH}", buffers, "batch_extend", columns(BATCH))
    yield compare(bench, "replay_memory: extend by one row", buffers, "extend", [row])
    for buffer in buffers.values():
        buffer.batch_extend(columns(rows, cost=0.5))
    yield compare(bench, "replay_memory: sample, with infos", buffers, "sample", BATCH)
    batch = columns(BATCH, cost=0.5)
    yield compare(
        bench, f"replay_memory: batch_extend of {BATCH}, with infos", buffers, "batch_extend", batch
    )


def vblrl(bench: Bench) -> Iterator[Result]:
    from replaydb.compat.multi_env import MultiEnvReplayBuffer

    classes = bench.select({OURS: MultiEnvReplayBuffer, PLAIN: PlainQueues})
    (envs, size), rng = bench.size((50, 1000), (3, 300)), np.random.default_rng(0)

    def play(buffer: Any, env_id: int, steps: int, learn: bool) -> None:
        states = list(rng.standard_normal((steps + 1, 39)))
        for step, action in enumerate(rng.random((steps, 4))):
            reward = action[0] if step % 4 else float(step)
            buffer.add(states[step], action, reward, states[step + 1], False, env_id)
            if learn:
                buffer.sample_env(env_id, 251)

    def episode(name: str, write: bool) -> None:
        play(buffers[name], 1, 30, learn=True)
        buffers[name].sample_all_envs(251)
        if write:
            buffers[name].write_buffer(folders[name])

    buffers = {name: kind(size) for name, kind in (classes | {PLAIN: PlainQueues}).items()}
    folders = {name: bench.path() for name in buffers}
    for name, buffer in buffers.items():
        for env_id in range(envs):
            play(buffer, env_id, size, learn=False)
        buffer.write_buffer(folders[name])
    for title, write in (("an iteration", True), ("an iteration without the write", False)):
        calls = {name: partial(episode, name, write) for name in classes}
        yield Result(f"VBLRL: {title}", "s", bench.per_call(calls, rounds=5), AS_FAST)
    yield sized("VBLRL: files", {name: folders[name] for name in classes})

    def load(name: str, source: str) -> Callable[[], object]:
        return partial(classes[name](size).read_buffers, folders[source])

    yield timed(bench, "VBLRL: loading a save", classes, lambda name: load(name, name))
    yield timed(bench, "VBLRL: loading old files", classes, lambda name: load(name, PLAIN))


def caql_episode(task: str) -> list[Any]:
    rng, is_ant = np.random.default_rng(0), task == "Ant"
    states = [rng.standard_normal(111 if is_ant else 3) for _ in range(201)]
    rows = []
    for step, x in enumerate(rng.random(200)):
        action = rng.random(8 if is_ant else 1, np.float32)
        info = {"forward": x + 1, "control": action[0], "contact": x + 2, "survive": 1.0} if is_ant else {}
        rows.append([states[step], action, np.array(x, "f") if is_ant else x, states[step + 1], False, info])
    rows[-1][2], rows[-1][4], rows[-1][5]["TimeLimit.truncated"] = 0.0, True, True
    return rows


def caql(bench: Bench, task: str) -> Iterator[Result]:
    from replaydb.compat.replay_memory import ReplayMemory

    classes = bench.select({OURS: partial(ReplayMemory, "bench"), PLAIN: PlainMemory})
    (capacity, between_saves), title = bench.size((100_000, 50), (2_000, 2)), f"CAQL, {task}"
    memories = {name: kind(capacity) for name, kind in (classes | {PLAIN: PlainMemory}).items()}
    folders, pickled = {name: bench.path() for name in memories}, pickle.dumps(caql_episode(task))

    def iterations(name: str, save: bool) -> Callable[[], object]:
        episodes = [pickle.loads(pickled) for _ in range(between_saves)]

        def run() -> None:
            for episode in episodes:
                memories[name].extend(episode)
                for _ in range(20):
                    memories[name].sample(64)
            if save:
                memories[name].save(folders[name], delete_old=True)

        return run

    for name, memory in memories.items():
        for _ in range(capacity // 200):
            memory.extend(pickle.loads(pickled))
        memory.save(folders[name], delete_old=True)
    for words, save in (("and a save", True), ("without a save", False)):
        result = timed(
            bench, f"{title}: {between_saves} iterations {words}", classes, partial(iterations, save=save)
        )
        yield replace(result, targets=[Ratio([PLAIN], 1 / 2)])
    yield sized(f"{title}: files", {name: folders[name] for name in classes})

    def load(name: str, source: str) -> Callable[[], object]:
        return partial(classes[name](capacity).restore, folders[source])

    yield timed(bench, f"{title}: loading a save", classes, lambda name: load(name, name))
    yield timed(bench, f"{title}: loading old files", classes, lambda name: load(name, PLAIN))


def run(bench: Bench) -> Iterator[Result]:
    for section in (multi_env, replay_memory, vblrl):
        yield from section(bench)
    for task in ("Pendulum", "Ant"):
        yield from caql(bench, task)
