"""Prioritized experience replay."""

from dataclasses import dataclass

from replaydb._values import as_real

__all__ = ["Prioritized"]


@dataclass(frozen=True)
class Prioritized:
    """Draws row i with P(i) ∝ (priority(i) + eps)^alpha.

    `batch.weights` is (N·P)^-beta, divided by the batch's largest. A row added without a priority gets the
    highest now in the buffer, or 1; when training on windows, the highest of a row that can start one.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    def __post_init__(self) -> None:
        for name, most in (("alpha", 100), ("beta", float("inf")), ("eps", 100)):
            object.__setattr__(self, name, as_real(getattr(self, name), name, most))
