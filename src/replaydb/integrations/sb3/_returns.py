"""Keeps a buffer's `n_steps` and `gamma` equal to its model's, or says that they are not."""

import operator
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from replaydb.integrations.sb3._callers import calling_model

DEFAULTS = {"n_steps": 1, "gamma": 0.99}


class ReturnOptions:
    """Each option is the one given, else the model's, else the last one known."""

    def __init__(self, buffer: object, values: dict[str, Any], given: list[str]) -> None:
        self._buffer, self._values, self.given = weakref.ref(buffer), dict(values), list(given)
        self._model: Callable[[], OffPolicyAlgorithm | None] = lambda: None
        self._last_warning = ""
        self.compared = False
        self._find_model()

    def get(self, name: str) -> Any:
        if name not in self.given and (model := self._owner()):
            self._values[name] = _asked_for(model, name)
        return self._values[name]

    def set(self, name: str, value: Any) -> None:
        if name == "n_steps" and not value >= 1:
            raise ValueError(f"n_steps must be at least 1, not {value}.")
        if name == "gamma" and not 0 <= value <= 1:
            raise ValueError(f"gamma must be between 0 and 1, not {value}.")
        self._values[name] = operator.index(value) if name == "n_steps" else value
        self.given = sorted({*self.given, name})

    def compare_with_model(self) -> None:
        """Warns once of each difference that changes what the model learns."""
        self.compared = True
        model = self._find_model() or self._owner()  # Two models may share a buffer.
        if model is None:
            return
        n_steps, gamma = self.get("n_steps"), self.get("gamma")
        asked = {_asked_for(model, "n_steps"), model.n_steps} - {1}  # 1 is what a model has by default.
        differences = []
        if self._owner():
            differences += [f"n_steps={n_steps}, but the model has {n}" for n in asked - {n_steps}]
        if n_steps > 1 and gamma != model.gamma:
            differences.append(f"gamma={gamma}, but the model has {model.gamma}")
        if differences and (warning := ", and ".join(differences)) != self._last_warning:
            self._last_warning = warning
            warnings.warn(
                f"The replay buffer computes returns with {warning}. Leave the option out of "
                "replay_buffer_kwargs to follow the model, or set the buffer's attribute of that name.",
                stacklevel=3,
            )

    def _find_model(self) -> OffPolicyAlgorithm | None:
        if model := calling_model():
            self._model = weakref.ref(model)
        return model

    def _owner(self) -> OffPolicyAlgorithm | None:
        """A model may also use other buffers than its own, such as one of demonstrations."""
        model = self._model()
        return model if model and getattr(model, "replay_buffer", None) is self._buffer() else None


def _asked_for(model: OffPolicyAlgorithm, name: str) -> Any:
    """A buffer that was loaded or assigned has not been given the model's `replay_buffer_kwargs`."""
    option = model.replay_buffer_kwargs.get(name)
    return getattr(model, name) if option is None else option
