"""Random views, samplers and options for the state machine's reads."""

import math

import numpy as np

from tests.buffer.worlds import AGENTS
from tests.model import samplers, views
from tests.model.draws import Request


def pick(rng, options):
    return options[rng.integers(len(options))]


def _field_names(world):
    """Top-level and flat."""
    flat = list(world.step(np.random.default_rng(0)))
    return list(dict.fromkeys(flat + [name.split("/")[0] for name in flat]))


def _shape(rng, world):
    kind = rng.random()
    if kind < 0.3:
        return None
    if kind < 0.65:
        pad = pick(rng, [False, False, False, True, "zero", "edge", "edge"])
        before, stride = pick(rng, [0, 0, 1, 3]), pick(rng, [1, 1, 1, 2, 3])
        return views.Window(int(rng.integers(1, 5)), pad, bool(rng.random() < 0.4), before, stride)
    if kind < 0.77:
        return views.Episodes(pick(rng, [None, None, 1, 4]))
    names = [*_field_names(world), "obs", "reward", "reward"]
    offsets = {
        pick(rng, names): pick(rng, [[0], [-1, 0], range(3), rng.integers(-3, 4, 4).tolist(), [2], [-2, 9]])
        for _ in range(rng.integers(1, 4))
    }
    return views.Offsets(offsets, pick(rng, ["edge", "zero", None]))


def view(rng, world):
    shape, hindsight = _shape(rng, world), None
    if world.observation == "goal" and rng.random() < 0.6 and not getattr(shape, "cross_episodes", False):
        infos = [None, None, "next_obs", *(name for name in world.extras if name in ("latent", "info"))]
        terminates = bool(world.flags and rng.random() < 0.5)
        strategy = pick(rng, ["future", "final", "episode"])
        hindsight = views.Hindsight(strategy, pick(rng, [1.0, 1.0, 0.5]), terminates, pick(rng, infos))
    n_step = views.NStep(int(rng.integers(1, 5)), 0.5) if rng.random() < 0.35 else None
    later = pick(rng, [2, -1, 0]) if rng.random() < 0.15 else None
    return views.View(shape, n_step, hindsight, later, spelling=int(rng.integers(1000)))


def selection(rng, world, view):
    """`agent=` and `fields=`."""
    options = {}
    if world.observation == "agents" and rng.random() < 0.5:
        options["agent"] = int(rng.integers(AGENTS))
    if rng.random() < 0.25:
        names = _field_names(world) + ["later"] * 3 * (view.later is not None)
        options["fields"] = sorted({pick(rng, names) for _ in range(rng.integers(1, 4))})
    return options


def _drawing_sampler(rng, has_priorities):
    options = [
        samplers.Uniform(),
        samplers.Newest(pick(rng, [1, 3, 20])),
        samplers.Fading(pick(rng, [1.5, 10.0])),
        samplers.ByEpisode(),
        samplers.Oldest(pick(rng, [2, 6]), has_priorities, tells_chances=bool(rng.random() < 0.5)),
    ]
    if has_priorities:
        options.append(samplers.Ranked(pick(rng, [0.7, 0, 2]), pick(rng, [0.5, 1])))
        options.append(pick(rng, [samplers.Prioritized(), samplers.Prioritized(0.3, 0.9, 0.5)]))
    return pick(rng, options)


def _mixture(rng, has_priorities, nests=True):
    parts = {_drawing_sampler(rng, has_priorities): pick(rng, [1, 1, 2]) for _ in range(2)}
    if nests and rng.random() < 0.2:
        parts[_mixture(rng, has_priorities, nests=False)] = 1
    mixture = samplers.Mixture(tuple(parts.items()))
    # Only the probabilities show which rows a queue gave, so they must be known.
    if nests and rng.random() < 0.4 and all(leaf.tells_chances for leaf, _ in mixture.leaves()):
        return samplers.Mixture((*mixture.parts, (samplers.Queue(), 1)))
    return mixture


def sampler(rng, has_priorities):
    """None is the buffer's own."""
    kind = rng.random()
    if kind < 0.3:
        return None
    if kind < 0.42:
        return samplers.Queue()
    return _mixture(rng, has_priorities) if kind < 0.6 else _drawing_sampler(rng, has_priorities)


def place(rng, partitions):
    """`partition=` or `mix=`."""
    shares = {name: pick(rng, [1, 2, 0.3]) for name in partitions[: rng.integers(1, 4)]}
    return pick(rng, [{}, {}, {"partition": pick(rng, partitions)}, {"mix": "equal"}, {"mix": shares}])


def request(rng, sampler, view, partitions):
    has_queue = any(isinstance(leaf, samplers.Queue) for leaf, _ in sampler.leaves())
    beta = pick(rng, [0, 0.7]) if rng.random() < 0.25 and not has_queue else None
    size, replace = pick(rng, [1, 2, 5, 12]), bool(rng.random() < 0.7)
    # Or it would not be known whether the last draw by priority was this one.
    if by_priority := [share for leaf, share in sampler.leaves() if leaf.uses_priorities]:
        size = max(size, math.ceil(1 / max(by_priority)))
    return Request(size, sampler, view, replace, beta=beta, **place(rng, partitions))
