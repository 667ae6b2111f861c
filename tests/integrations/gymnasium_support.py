"""Lets a test run on Gymnasium 0.29, 1.0 and later ones, or skip what the installed one lacks."""

import gymnasium as gym
import pytest

from replaydb.integrations._recording.gymnasium_versions import AutoresetMode

VERSION = tuple(int(part) for part in gym.__version__.split(".")[:2])
OWN_MODE = AutoresetMode.NEXT_STEP if VERSION >= (1, 0) else AutoresetMode.SAME_STEP

needs_modes = pytest.mark.skipif(VERSION < (1, 1), reason="autoreset modes came in Gymnasium 1.1")


def mode_options(mode):
    """The arguments that give a vector environment this autoreset mode."""
    if VERSION >= (1, 1):
        return {"autoreset_mode": mode}
    if mode is not OWN_MODE:
        pytest.skip(f"Gymnasium {gym.__version__} has no autoreset mode {mode.value}")
    return {}


def transformed(env, function):
    return gym.wrappers.TransformObservation(env, function, *[None] * (VERSION >= (1, 0)))


def with_listed_info(envs):
    return (gym.wrappers.vector.DictInfoToList if VERSION >= (1, 0) else gym.wrappers.VectorListInfo)(envs)


def with_rewards(envs, function):
    return (gym.wrappers.vector if VERSION >= (1, 0) else gym.wrappers).TransformReward(envs, function)
