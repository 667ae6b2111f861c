"""What a Minari dataset keeps of the environment that filled a buffer."""

import dataclasses
from typing import Any

from replaydb._extras import require
from replaydb.formats._source import warn

# `make_vec` notes these among the environment's own arguments, and `make` would pass them on to it.
_VECTOR_ARGUMENTS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")


def describe(env: Any) -> tuple[Any, dict[str, Any]]:
    """The spec and the spaces of an environment or an id; for a vector environment, those of one member."""
    if env is None:
        return None, {}
    gym = require("gymnasium", "minari")
    if isinstance(env, str):
        try:
            made = gym.make(env)
        except gym.error.Error as error:
            raise ValueError(f"Gymnasium cannot make the environment {env!r}: {error}") from error
        with made:
            return describe(made)
    if _is_vector(env):
        spec, observation, action = _member_spec(env), env.single_observation_space, env.single_action_space
    else:
        spec, observation, action = env.spec, env.observation_space, env.action_space
    return _storable(spec), {"observation": observation, "action": action}


def _is_vector(env: Any) -> bool:
    """In Gymnasium 0.29, neither what `make_vec` gives nor a plain wrapper around one is a `VectorEnv`."""
    return isinstance(env, require("gymnasium", "minari").vector.VectorEnv) or _has_members(env.unwrapped)


def _has_members(envs: Any) -> bool:
    """True of every version's `SyncVectorEnv` and `AsyncVectorEnv`."""
    return "env_fns" in vars(envs)


def _member_spec(envs: Any) -> Any:
    while "env" in vars(envs) and _is_vector(envs.env):
        if not any(kind.__module__.startswith("replaydb.") for kind in type(envs).__mro__):
            warn(f"recover_environment() will leave out {type(envs).__name__}, which wraps only vectors.")
        envs = envs.env
    if _has_members(envs) and not envs.closed:
        return envs.get_attr("spec")[0]  # Only a member's own names its wrappers.
    if getattr(envs, "spec", None) is None:
        return None
    if envs.spec.kwargs.get("wrappers"):
        warn(
            "recover_environment() will leave out make_vec's wrappers. Export before closing the environment."
        )
    kwargs = {name: value for name, value in envs.spec.kwargs.items() if name not in _VECTOR_ARGUMENTS}
    limit = kwargs.pop("max_episode_steps", envs.spec.max_episode_steps)  # For `make`, not the environment.
    return dataclasses.replace(envs.spec, kwargs=kwargs, max_episode_steps=limit)


def _storable(spec: Any) -> Any:
    """`spec`, or None if it cannot be written. Warns if it will not make the environment again."""
    unrecoverable = "recover_environment() will not work on this dataset:"
    if spec is None or spec.entry_point is None:
        warn(f"{unrecoverable} the environment is not one that gymnasium.make can make.")
        return None
    try:
        spec.to_json()
    except (TypeError, ValueError) as error:
        warn(f"{unrecoverable} the environment's spec is not plain data ({error}).")
        return None
    if unrecorded := [wrapper.name for wrapper in spec.additional_wrappers if wrapper.kwargs is None]:
        warn(f"{unrecoverable} {unrecorded[0]} does not inherit from gymnasium.utils.RecordConstructorArgs.")
    return spec
