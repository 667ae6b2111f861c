"""The objects whose state is taken out and put back: generators, and whatever has a `state_dict`."""

import inspect
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.saving.arrays import describe, is_a, library_of, may_become


class Stateful(NamedTuple):
    label: str  # A saved state goes only to an object with the same label.
    get: Callable[[], Any]
    set: Callable[[Any], object]


def stateful(value: Any) -> Stateful | None:
    if value is random or isinstance(value, random.Random):
        return Stateful("random.Random", value.getstate, value.setstate)
    if value is np.random or isinstance(value, np.random.RandomState):
        return Stateful("numpy.random.RandomState", partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        return Stateful(
            f"{type(bits).__name__} generator", partial(_get_bits, bits), partial(_set_bits, bits)
        )
    if is_a(value, "torch", "Generator"):
        return Stateful(f"torch.Generator on {value.device.type}", value.get_state, value.set_state)
    if value is sys.modules.get("torch", ...):
        return Stateful("torch", partial(_get_torch, value), partial(_set_torch, value))
    if any(is_a(value, "flax.nnx", name) for name in ("Pytree", "Module", "Optimizer", "Rngs")):
        return Stateful(f"Flax {type(value).__name__}", partial(_get_nnx, value), partial(_set_nnx, value))
    if isinstance(value, type) or not (_has(value, "state_dict") and _has(value, "load_state_dict")):
        return None
    # These take any state without a word, even one that another class wrote.
    if is_a(value, "torch.optim", "Optimizer"):
        label = f"{type(value).__name__} optimizer"
        return Stateful(label, partial(_get_optimizer, value), partial(_set_optimizer, value))
    if is_a(value, "torch.optim.lr_scheduler", "LRScheduler"):
        return Stateful(f"{type(value).__name__} scheduler", value.state_dict, value.load_state_dict)
    return Stateful("state_dict", value.state_dict, value.load_state_dict)


def _has(value: Any, method: str) -> bool:
    """A wrapper may pass methods on. But some objects, such as flax's `Rngs`, answer to any name."""
    return hasattr(value, method) and (method in dir(value) or inspect.isroutine(getattr(value, method)))


def _get_bits(bits: Any) -> dict[str, Any]:
    """`spawn` draws on the seed sequence, which the state leaves out."""
    seeds = _seeds_of(bits)
    return {"state": bits.state, "seeds": seeds.state if type(seeds) is np.random.SeedSequence else None}


def _set_bits(bits: Any, saved: dict[str, Any]) -> None:
    seeds = _seeds_of(bits) if saved["seeds"] is None else np.random.SeedSequence(**saved["seeds"])
    if not np.__version__.startswith("1."):
        bits.__setstate__((saved["state"], seeds))
        return
    bits.state = saved["state"]  # First, so that a state that does not fit changes nothing.
    if saved["seeds"] is not None:
        bits.__init__(seeds)  # NumPy 1 has no other way to replace the seed sequence.
        bits.state = saved["state"]


def _seeds_of(bits: Any) -> Any:
    return bits.seed_seq if hasattr(bits, "seed_seq") else bits._seed_seq  # Public since NumPy 1.25.


def _get_torch(torch: Any) -> dict[str, Any]:
    """A GPU that has not been set up has drawn nothing, and asking would set it up."""
    return {
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
    }


def _set_torch(torch: Any, saved: dict[str, Any]) -> None:
    torch.set_rng_state(saved["cpu"])
    if saved["cuda"] and torch.cuda.is_available():
        torch.cuda.init()  # Or an earlier `manual_seed`, which is put off until now, would win.
        torch.cuda.set_rng_state_all(saved["cuda"][: torch.cuda.device_count()])
    if saved["mps"] is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(saved["mps"])


def _get_nnx(node: Any) -> dict[str, Any]:
    """These are pytrees too, but programs change them in place, and so would not notice a replacement."""
    jax = sys.modules["jax"]
    found = jax.tree_util.tree_leaves_with_path(sys.modules["flax.nnx"].state(node))
    return {jax.tree_util.keystr(path): leaf for path, leaf in found}


def _set_nnx(node: Any, saved: dict[str, Any]) -> None:
    nnx, now = sys.modules["flax.nnx"], _get_nnx(node)
    if odd := sorted(now.keys() ^ saved.keys()):
        raise ValueError(f"only {'it' if odd[0] in now else 'the checkpoint'} has {odd[0]}")
    for key, leaf in now.items():
        if library_of(leaf) and library_of(saved[key]):
            own, was = describe(leaf).traits, describe(saved[key]).traits
            if str(own) != str(was) and not may_become(own, was):
                raise ValueError(f"its {key} is {own}, and was {was}")
    structure = sys.modules["jax"].tree.structure(nnx.state(node))
    nnx.update(node, structure.unflatten([saved[key] for key in now]))


def _parameter_shapes(optimizer: Any) -> list[list[list[int] | None]]:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    return [[None if is_lazy(p) else list(p.shape) for p in g["params"]] for g in optimizer.param_groups]


def _get_optimizer(optimizer: Any) -> dict[str, Any]:
    return {"state_dict": optimizer.state_dict(), "shapes": _parameter_shapes(optimizer)}


def _set_optimizer(optimizer: Any, saved: dict[str, Any]) -> None:
    now, then, state = _parameter_shapes(optimizer), saved["shapes"], saved["state_dict"]
    if list(map(len, now)) != list(map(len, then)):
        raise ValueError(f"its groups have {list(map(len, now))} parameters, and had {list(map(len, then))}")
    for number, (shape, was) in enumerate(zip(sum(now, []), sum(then, []), strict=True)):  # noqa: RUF017
        if shape != was and None not in (shape, was):
            raise ValueError(f"its parameter {number} has shape {shape}, and had {was}")
    optimizer.load_state_dict(state)
    # Loading casts the state to each parameter's dtype, which would round a float32 moment of a bfloat16.
    for group, saved_group in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
        for parameter, number in zip(group["params"], saved_group["params"], strict=False):
            for name, value in state.get("state", {}).get(number, {}).items():
                loaded = optimizer.state[parameter].get(name)
                if is_a(loaded, "torch", "Tensor") and loaded.dtype != getattr(value, "dtype", loaded.dtype):
                    optimizer.state[parameter][name] = value
