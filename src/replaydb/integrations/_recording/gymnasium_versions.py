"""The names that Gymnasium 0.29, 1.0 and 1.1 do not share."""

from copy import deepcopy
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym

__all__ = [
    "HAS_AUTORESET_MODES",
    "IS_BEFORE_1",
    "NEXT_STEP_WRAPPER",
    "ONE_OF",
    "SAME_STEP_WRAPPER",
    "AutoresetMode",
    "VectorWrapper",
    "is_vector",
]

IS_BEFORE_1 = not hasattr(gym.vector, "VectorWrapper")
HAS_AUTORESET_MODES = hasattr(gym.vector, "AutoresetMode")

# For `isinstance`, where an empty tuple matches nothing.
ONE_OF: Any = getattr(gym.spaces, "OneOf", ())
NEXT_STEP_WRAPPER: Any = getattr(gym.wrappers, "Autoreset", ())
SAME_STEP_WRAPPER: Any = getattr(gym.wrappers, "AutoResetWrapper", ()) if IS_BEFORE_1 else ()

if TYPE_CHECKING or HAS_AUTORESET_MODES:
    from gymnasium.vector import AutoresetMode
else:

    class AutoresetMode(Enum):
        NEXT_STEP = "NextStep"
        SAME_STEP = "SameStep"
        DISABLED = "Disabled"


if TYPE_CHECKING or not IS_BEFORE_1:
    from gymnasium.vector import VectorWrapper

    def is_vector(env: Any) -> bool:
        return isinstance(env, gym.vector.VectorEnv)

else:
    _KINDS = (gym.vector.VectorEnv, gym.experimental.vector.VectorEnv)  # `make_vec` gives the second.

    def is_vector(env: Any) -> bool:
        """In 0.29 a plain wrapper can also go around a vector environment."""
        return isinstance(env, _KINDS) or (isinstance(env, gym.Wrapper) and is_vector(env.env))

    class VectorWrapper(*_KINDS):
        """Is both kinds of vector environment, so that any of 0.29's wrappers can go around it."""

        def __init__(self, env: Any) -> None:
            self.env, self.is_vector_env = env, True
            own = env.get_wrapper_attr if isinstance(env, gym.Wrapper) else partial(getattr, env)
            for name in ("num_envs", "single_observation_space", "single_action_space"):
                setattr(self, name, own(name))
            self.observation_space, self.action_space = env.observation_space, env.action_space
            for name in ("metadata", "spec", "render_mode"):
                setattr(self, name, getattr(env, name, getattr(gym.Env, name)))

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or name == "env":
                raise AttributeError(name)
            return getattr(self.env, name)

        def __repr__(self) -> str:
            return f"<{type(self).__name__}, {self.env}>"

        def __del__(self) -> None:
            pass  # The environment closes itself when nothing else holds it.

        @property
        def unwrapped(self) -> Any:
            return self.env.unwrapped

        @property
        def closed(self) -> bool:
            return getattr(self.unwrapped, "closed", False)

        # A `VectorEnvWrapper` calls only these halves. Handing them on would leave its steps unrecorded.

        def reset_async(self, seed: Any = None, options: Any = None) -> None:
            pass

        def reset_wait(self, seed: Any = None, options: Any = None) -> Any:
            return self.reset(seed=seed, options=options)

        def step_async(self, actions: Any) -> None:
            self._pending_actions = deepcopy(actions)

        def step_wait(self) -> Any:
            return self.step(vars(self).pop("_pending_actions"))

        def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
            return self.unwrapped.call(name, *args, **kwargs)

        def set_attr(self, name: str, values: Any) -> None:
            self.unwrapped.set_attr(name, values)

        def render(self) -> Any:
            return self.env.render()

        def close(self, **kwargs: Any) -> None:
            self.env.close(**kwargs)
