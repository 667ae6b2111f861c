"""The JAX DeviceBuffer inside one scan, on the device that --device names.

Each buffer is full, with a million rows of 48-float observations and 12-float actions, and its state is
donated. A *step* adds 1,024 rows and samples 8,192; a prioritized one then updates their priorities. The
batch is carried through the scan, so that none of it is optimised away. Flashbax is also given the rows
without `next_obs`, which it then takes from the following row: that is less to copy, but wrong at the end of
an episode. The target is against the faster of the two.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import flashbax
import jax

import replaydb as rdb
from benchmarks.harness import Bench
from benchmarks.results import Ratio, Result
from benchmarks.vector_steps import BATCH, CAPACITY, ENVS, QUICK_CAPACITY, vector_steps
from replaydb.integrations.jax import DeviceBuffer

STEPS = 20
Step = Callable[[Any, Any], tuple[Any, Any]]


def run(bench: Bench) -> Iterator[Result]:
    kind, _, index = bench.device.partition(":")
    with jax.default_device(jax.devices(kind)[int(index or 0)]):
        yield from measured(bench, bench.size(CAPACITY, QUICK_CAPACITY))


def measured(bench: Bench, capacity: int) -> Iterator[Result]:
    steps = jax.device_put(vector_steps(4))

    def ours(prioritized: bool, view: Any = None) -> Callable[[], None]:
        buffer = DeviceBuffer(capacity, num_envs=ENVS, sampler=rdb.Prioritized() if prioritized else None)

        def learn(state: Any, key: Any) -> tuple[Any, Any]:
            batch = buffer.sample(state, key, BATCH, view=view)
            return buffer.update_priorities(
                state, batch.ids, batch["reward"]
            ) if prioritized else state, batch

        return scanned(buffer.init, buffer.extend, learn, steps, capacity)

    def theirs(prioritized: bool, with_next: bool) -> Callable[[], None]:
        options = {
            "max_length": capacity,
            "min_length": ENVS,
            "sample_batch_size": BATCH,
            "add_batch_size": ENVS,
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It says how it divides the capacity.
            if prioritized:
                buffer = flashbax.make_prioritised_flat_buffer(**options, device=steps["obs"].device.platform)
            else:
                buffer = flashbax.make_flat_buffer(**options)

        def learn(state: Any, key: Any) -> tuple[Any, Any]:
            batch = buffer.sample(state, key)
            rows = batch.experience.first
            rows = rows if with_next else rows | {"next_obs": batch.experience.second["obs"]}
            return buffer.set_priorities(state, batch.indices, rows["reward"]) if prioritized else state, rows

        given = {name: own for name, own in steps.items() if with_next or name != "next_obs"}
        return scanned(buffer.init, buffer.add, learn, given, capacity)

    def timed(makers: dict[str, Callable[[], Callable[[], None]]]) -> dict[str, float]:
        calls = {name: make() for name, make in bench.select(makers).items()}
        return {name: spent / STEPS for name, spent in bench.per_call(calls).items()}

    for title, prioritized, goal in (("A step", False, 1), ("A prioritized step", True, 5)):
        makers = {
            "replaydb": functools.partial(ours, prioritized),
            "flashbax": functools.partial(theirs, prioritized, True),
            "flashbax_once": functools.partial(theirs, prioritized, False),
        }
        yield Result(title, "s", timed(makers), [Ratio(["flashbax", "flashbax_once"], goal)])
    yield Result("A step with `NStep(3)`", "s", timed({"replaydb": lambda: ours(False, rdb.NStep(3, 0.99))}))


def scanned(
    init: Callable[[Any], Any], add: Any, learn: Step, steps: Any, capacity: int
) -> Callable[[], None]:
    """Fills a buffer, and returns a call that takes it through `STEPS` steps."""

    def with_step(state: Any, steps: Any, t: Any) -> Any:
        return add(state, jax.tree.map(lambda own: own[t % 4], steps))

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(carry: Any, steps: Any) -> Any:
        def once(carry: Any, t: Any) -> tuple[Any, None]:
            key, own = jax.random.split(carry[0])
            return (key, *learn(with_step(carry[1], steps, t), own)), None

        return jax.lax.scan(once, carry, jax.numpy.arange(STEPS))[0]

    @jax.jit
    def start(steps: Any) -> Any:
        state = init(jax.tree.map(lambda own: own[0, 0], steps))
        state = jax.lax.fori_loop(0, capacity // ENVS, lambda t, state: with_step(state, steps, t), state)
        return jax.random.key(0), *learn(state, jax.random.key(1))

    carry = start(steps)

    def call() -> None:
        nonlocal carry
        carry = jax.block_until_ready(advance(carry, steps))

    return call
