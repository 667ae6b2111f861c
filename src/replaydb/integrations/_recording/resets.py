"""When each kind of vector environment resets, and where it then puts the final observation."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from replaydb._warnings import warn
from replaydb.integrations._recording.gymnasium_versions import (
    IS_BEFORE_1,
    NEXT_STEP_WRAPPER,
    SAME_STEP_WRAPPER,
    AutoresetMode,
    is_vector,
)
from replaydb.integrations._recording.spaces import to_numpy


class Resets:
    """Gymnasium's rules.

    Attributes:
        trusts_space: Whether the observation space has the true keys and dtypes.
        no_final_obs: The error for an ending that comes without its observation.
    """

    trusts_space = True
    no_final_obs = (
        'An episode ended under same-step autoreset, but info has no "final_obs", so its last step cannot be '
        'recorded. Put RecordVector inside the wrapper that drops it, or pass final_obs="repeat".'
    )

    def __init__(self, mode: AutoresetMode) -> None:
        self.mode = mode

    def chosen_by(self, options: Mapping[str, Any]) -> Any:
        """The environments that a reset with these options is for: a mask, indices, or None for all."""
        return options.get("reset_mask")

    def note_reset(self, info: Any) -> None:
        pass

    def step(self, envs: Any, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        return envs.step(actions)  # type: ignore[no-any-return]

    def were_reset(self, expected: Any, info: Any) -> Any:
        """The environments that a step has reset. `expected` are those that the flags and the mode tell."""
        return expected

    def final_obs(self, obs: Any, info: Any) -> Any:
        """A batch, or a list with one for each environment. None if there is none."""
        if isinstance(info, list):
            return [own.get("final_obs", own.get("final_observation")) for own in info]
        final = info.get("final_obs", info.get("final_observation"))
        return list(final) if isinstance(final, np.ndarray) and final.dtype == object else final


class OlderResets(Resets):
    """Before 1.1, Gymnasium has no modes: 0.29 resets within the step, and 1.0 in the next."""

    no_final_obs = Resets.no_final_obs.replace('"final_obs"', '"final_observation"')

    def __init__(self, envs: Any, needs_final_obs: bool) -> None:
        super().__init__(AutoresetMode.SAME_STEP if IS_BEFORE_1 else AutoresetMode.NEXT_STEP)
        if IS_BEFORE_1 and needs_final_obs:
            _check_final_obs_is_wrapped_too(list(layers(envs)), "RecordVector")

    def chosen_by(self, options: Mapping[str, Any]) -> None:
        return None  # They know no "reset_mask".

    def final_obs(self, obs: Any, info: Any) -> Any:
        each = (
            [own.get("final_info") for own in info] if isinstance(info, list) else info.get("final_info", ())
        )
        if any(isinstance(own, Mapping) and "final_observation" in own for own in each):
            raise ValueError(
                "An environment has reset itself before the vector environment could keep its final "
                "observation. Make it without AutoResetWrapper or autoreset=True."
            )
        return super().final_obs(obs, info)


def _check_final_obs_is_wrapped_too(outer_layers: list[Any], recorder: str) -> None:
    """Gymnasium 0.29's wrappers change the observation that is returned, but not the one in `info`."""
    for layer in outer_layers:
        if isinstance(layer, gym.ObservationWrapper | gym.wrappers.NormalizeObservation):
            raise ValueError(
                f'{type(layer).__name__} changes the observations but not info["final_observation"], so an '
                f"ending step's next_obs would be unlike the rest. Put it directly around each environment, "
                f"or put {recorder} inside it."
            )


class AtariResets(Resets):
    """With `life_loss_info`, ALE raises `terminated` and plays on. Only its frame counters tell a reset."""

    _starts: Any = None

    def note_reset(self, info: Any) -> None:
        self._starts = _first_frames(info)

    def were_reset(self, expected: Any, info: Any) -> Any:
        before, self._starts = self._starts, _first_frames(info)
        if before is not None and self._starts is not None:
            return before != self._starts
        warn(
            'info has no "frame_number" and "episode_frame_number", so every termination is taken for a '
            "reset. With life_loss_info=True that is wrong: put RecordVector inside the wrapper that "
            "drops them."
        )
        return expected


def _first_frames(info: Any) -> Any:
    """The frame at which each environment's episode began."""
    if isinstance(info, list):
        frames = [_first_frames(own) for own in info]
        return None if None in frames else np.array(frames)
    if "frame_number" in info and "episode_frame_number" in info:
        return to_numpy(info["frame_number"]) - to_numpy(info["episode_frame_number"])
    return None


class ManiSkillResets(Resets):
    """Only `ManiSkillVectorEnv` resets by itself. Its metadata says so even with `auto_reset=False`."""

    trusts_space = False
    no_final_obs = Resets.no_final_obs.replace('"final_obs"', '"final_observation"')

    def __init__(self, envs: Any) -> None:
        resets = any(vars(layer).get("auto_reset") for layer in layers(envs))
        super().__init__(AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED)

    def chosen_by(self, options: Mapping[str, Any]) -> Any:
        return options.get("env_idx")


def layers(env: Any) -> Iterator[Any]:
    """Its wrappers, from the outside in, and then the environment."""
    while env is not None:
        yield env
        env = vars(env).get("env", vars(env).get("_env")) if env is not env.unwrapped else None


def declared_mode(envs: Any) -> AutoresetMode:
    mode = envs.metadata.get("autoreset_mode")
    if envs.metadata is envs.unwrapped.metadata:
        # Some environments keep their metadata on the class, where a later instance overwrites the mode.
        mode = getattr(envs.unwrapped, "autoreset_mode", mode)
    if mode is not None:
        return AutoresetMode(mode)
    if not is_vector(envs):
        raise ValueError(
            f'{envs} does not say when it resets. Set its metadata["autoreset_mode"] to a '
            'gymnasium.vector.AutoresetMode, or to "NextStep", "SameStep" or "Disabled".'
        )
    warn(f'{envs} has no metadata["autoreset_mode"]; assuming next-step autoreset.', UserWarning)
    return AutoresetMode.NEXT_STEP


def wrappers_mode(env: gym.Env[Any, Any]) -> AutoresetMode:
    """When the wrappers of a single environment reset it."""
    found = list(layers(env))
    for depth, layer in enumerate(found):
        if isinstance(layer, NEXT_STEP_WRAPPER):
            return AutoresetMode.NEXT_STEP
        if isinstance(layer, SAME_STEP_WRAPPER):
            _check_final_obs_is_wrapped_too(found[:depth], "Record")
            return AutoresetMode.SAME_STEP
    return AutoresetMode.DISABLED
