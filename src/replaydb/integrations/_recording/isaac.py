"""Isaac Lab resets within the step. It gives the final observation only from 3.0 on, and only if asked."""

import inspect
from collections.abc import Mapping
from typing import Any

from replaydb._warnings import warn
from replaydb.integrations._recording.gymnasium_versions import AutoresetMode
from replaydb.integrations._recording.resets import Resets
from replaydb.integrations._recording.spaces import leaves_of, mapped

_COMPUTE = 'final_obs="compute" to have the observations computed once more before each reset'
_REPEAT = 'final_obs="repeat" to store an ending step\'s obs as its next_obs'


def is_isaac_lab(base: Any) -> bool:
    return getattr(base, "is_vector_env", False) and hasattr(base, "cfg") and hasattr(base, "_reset_idx")


class IsaacResets(Resets):
    """For `ManagerBasedRLEnv` and `DirectRLEnv`. `source` is the recorder's `final_obs`."""

    trusts_space = False  # It says float32 of cameras, and may lack "critic".
    no_final_obs = f"An episode ended, but the environment gave no final observation. Pass {_REPEAT}."

    def __init__(self, base: Any, source: str) -> None:
        super().__init__(AutoresetMode.SAME_STEP)
        self._base, self._computes = base, source == "compute"
        self._manager: Any = getattr(base, "observation_manager", None)
        self._computed: Any = None
        self._is_checked = False
        if source == "info" and not getattr(base.cfg, "compute_final_obs", False):
            own = (
                "Set cfg.compute_final_obs = True, or pass"
                if hasattr(base.cfg, "compute_final_obs")
                else "Pass"
            )
            raise ValueError(
                "This Isaac Lab environment resets within step() and gives no final observation, so the "
                f"next_obs of an ending step is unknown. {own} {_COMPUTE}, or {_REPEAT}."
            )
        if source != "repeat" and self._manager is not None:
            self._check_terms_with_history()

    def _check_terms_with_history(self) -> None:
        terms = [
            f"{group}/{name}"
            for group, names in self._manager.active_terms.items()
            for name, term in zip(names, self._manager._group_obs_term_cfgs[group], strict=True)
            if getattr(term, "history_length", 0)
        ]
        if terms and "update_history" not in inspect.signature(self._manager.compute).parameters:
            raise ValueError(
                f"In this version of Isaac Lab, computing observations again would add a step to the history "
                f"of {', '.join(terms)} in every environment. Pass {_REPEAT}."
            )
        if terms:
            warn(
                f"Isaac Lab leaves the last step out of a final observation's history, so in an ending "
                f"step's next_obs these terms are one step old: {', '.join(terms)}."
            )

    def chosen_by(self, options: Mapping[str, Any]) -> None:
        return None  # It ignores the options.

    def step(self, envs: Any, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        if not self._computes:
            return super().step(envs, actions)
        base, self._computed = self._base, None
        reset, was_replaced = base._reset_idx, "_reset_idx" in vars(base)

        def observe_and_reset(*args: Any, **kwargs: Any) -> Any:
            if self._computed is None:
                self._computed = mapped(lambda tensor: tensor.clone(), self._observe())
            return reset(*args, **kwargs)

        base._reset_idx = observe_and_reset
        try:
            return super().step(envs, actions)
        finally:
            if was_replaced:
                base._reset_idx = reset
            else:
                del base._reset_idx

    def _observe(self) -> Any:
        """What 3.0 computes for `compute_final_obs`."""
        if self._manager is not None:
            return self._manager.compute()
        obs = dict(self._base._get_observations())
        if self._base.cfg.observation_noise_model:
            obs["policy"] = self._base._observation_noise_model(obs["policy"])
        return obs

    def final_obs(self, obs: Any, info: Any) -> Any:
        final = self._computed if self._computes else info.get("final_obs")
        if final is not None and not self._is_checked:
            self._check(final, obs)
            self._is_checked = True
        return final

    def _check(self, final: Any, obs: Any) -> None:
        own = list(leaves_of(self._base.obs_buf))
        if _storages(leaves_of(final)) & _storages(own):
            raise ValueError(
                "The final observation shares memory with the one after the reset, which has overwritten it. "
                f"Return copies from _get_observations, or pass {_COMPUTE}."
            )
        if not {id(tensor) for tensor in leaves_of(obs)} <= {id(tensor) for tensor in own}:
            warn(
                "A wrapper changes the observations, but final ones are computed beneath it. Unless it "
                "changes those too, an ending step's next_obs is unlike the rest. Put RecordVector inside it."
            )


def _storages(tensors: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}
