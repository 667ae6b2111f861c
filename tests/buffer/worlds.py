"""Made-up environments for the state machine: every kind of field, in any combination."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

import replaydb as rdb

AGENTS = 3

# Each kind of observation, and what must be declared about it.
OBSERVATIONS = {
    "unpaired": {},
    "vector": {},
    "large": {},
    "mutable": {"obs": {"mutable": True}},
    "stack": {"obs": {"stack_axis": 0}},
    "compressed stack": {"obs": {"stack_axis": 1, "stack_size": 3, "compress": True}},
    "cloud": {"obs": {"shape": (None, 2)}},
    "goal": {"obs/camera": {"stack_axis": 0, "compress": True}},
    "agents": {},
}
EXTRAS = {
    "latent": {"mutable": True},
    "image": {"compress": True},
    "points": {"shape": (None, 3)},
    "memory": {"shape": (None,), "mutable": True},
    "info": {"dtype": object},
    "note": {"dtype": object, "mutable": True},
    "cost": {"default": np.float32(0.5)},
    "remark": {"dtype": object, "default": "none"},
    "key": {},  # No two are equal, so it tells which rows a copy has.
}
ADDED = {"score": np.float64(-1.5), "visits": np.arange(AGENTS, dtype=np.int16), "extra/seen": np.True_}
FLAG_SETS = [
    ("terminated", "truncated"),
    ("done",),
    ("done", "truncated"),
    ("terminated", "truncated", "done"),
    (),
]


def flatten(fields, prefix=""):
    flat = {}
    for key, value in fields.items():
        flat |= flatten(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def nest(flat):
    nested = {}
    for name, value in flat.items():
        parent, _, key = name.rpartition("/")
        (nested.setdefault(parent, {}) if parent else nested)[key] = value
    return nested


def _frame(rng, shape):
    """Noise, a blank, or a nearly blank frame: each suits another codec."""
    frame = rng.integers(256, size=shape, dtype=np.uint8)
    return frame * (rng.random(shape) < rng.choice([0, 0.03, 0.03, 1]))


def _push(stack, frame, axis, rng):
    """The stack after one more frame. A new stack is padded with zeros or with that frame."""
    older = [frame * np.uint8(rng.integers(2))] * 2 if stack is None else np.split(stack, 3, axis)[1:]
    return np.concatenate([*older, frame], axis)


@dataclass(frozen=True)
class World:
    observation: str
    flags: tuple
    extras: tuple
    mutable_reward: bool
    end_chance: float
    added: tuple = ()
    made_mutable: tuple = ()

    @classmethod
    def random(cls, observation, rng):
        extras = tuple(name for name in EXTRAS if rng.random() < 0.3)
        flags = FLAG_SETS[rng.integers(len(FLAG_SETS))]
        return cls(observation, flags, extras, rng.random() < 0.3, rng.choice([0.02, 0.1, 0.3]))

    def _declared(self):
        shared = {"shared": True} if self.observation == "agents" else {}
        declared = OBSERVATIONS[self.observation] | {name: EXTRAS[name] | shared for name in self.extras}
        return declared | ({"reward": {"mutable": True}} if self.mutable_reward else {})

    def fields(self):
        return {name: rdb.Field(**options) for name, options in self._declared().items()}

    def mutable(self):
        names = [name for name, options in self._declared().items() if options.get("mutable")]
        return names + (["next_obs"] if "obs" in names else []) + [*self.added, *self.made_mutable]

    def defaults(self):
        declared = {
            name: options["default"] for name, options in self._declared().items() if "default" in options
        }
        return declared | {name: ADDED[name] for name in self.added}

    def could_be_mutable(self):
        """Flags are left out, since episodes keep the ends that they were given."""
        return [name for name in self.step(np.random.default_rng(0)) if name not in self.flags]

    def is_list(self, name):
        options = self._declared().get(name.removeprefix("next_"), {})
        return "shape" in options or "dtype" in options

    def columns(self, rows):
        """Flat rows as the argument of `extend` or `update`."""
        lists = {name: [row[name] for row in rows] for name in rows[0]}
        return nest({name: items if self.is_list(name) else np.array(items) for name, items in lists.items()})

    def step(self, rng, previous=None):
        """The flat row after `previous`. Now and then the environment resets without saying so."""
        obs = {k.removeprefix("next_"): v for k, v in (previous or {}).items() if k.startswith("next_")}
        over = previous and np.all(np.any([previous[flag] for flag in self.flags], axis=0))
        if not obs or rng.random() < (0.8 if over else self.end_chance / 2):
            obs = self._observe(rng, {})
        row = dict(obs)
        if self.observation != "unpaired":
            row |= {"next_" + name: value for name, value in self._observe(rng, obs).items()}
        shape = (AGENTS,) if self.observation == "agents" else ()
        row["reward"] = rng.integers(-8, 9, shape).astype(np.float32)
        chance = (self.end_chance * (3 if shape else 1)) / max(len(self.flags), 1)
        row |= {flag: np.bool_(rng.random(shape) < chance) for flag in self.flags}
        row |= {
            name: rng.integers(9, size=ADDED[name].shape).astype(ADDED[name].dtype) for name in self.added
        }
        return row | {name: self._extra(rng, name) for name in self.extras}

    def _observe(self, rng, obs):
        match self.observation:
            case "unpaired" | "vector":
                return {"obs": rng.integers(4, size=3).astype(np.float32)}
            case "large" | "mutable":
                return {"obs": rng.integers(1000, size=160, dtype=np.int32)}
            case "stack":
                return {"obs": _push(obs.get("obs"), _frame(rng, (1, 9, 11)), 0, rng)}
            case "compressed stack":
                return {"obs": _push(obs.get("obs"), _frame(rng, (15, 14)), 1, rng)}
            case "cloud":
                return {"obs": rng.random((rng.choice([0, 1, 3, 50]), 2))}
            case "agents":
                return {"obs": rng.integers(1000, size=(AGENTS, 2), dtype=np.int16)}
        return {
            "obs/camera": _push(obs.get("obs/camera"), _frame(rng, (1, 8, 16)), 0, rng),
            "obs/achieved_goal": rng.integers(5, size=2).astype(np.float32),
            "obs/desired_goal": obs.get("obs/desired_goal", rng.integers(5, size=2).astype(np.float32)),
        }

    def _extra(self, rng, name):
        match name:
            case "latent":
                return rng.random(5).astype(np.float16)
            case "cost":
                return np.float32(rng.integers(9))
            case "key":
                return rng.integers(2**62)
            case "image":
                return _frame(rng, (10, 10, 3))
            case "points":
                return rng.random((rng.choice([0, 2, 7, 40]), 3), np.float32)
            case "memory":
                return rng.integers(100, size=rng.integers(6))
        number = int(rng.integers(300))
        return [None, number, "é" * number, {"a": [0.5, (b"x", True)]}, np.arange(number % 4)][number % 5]
