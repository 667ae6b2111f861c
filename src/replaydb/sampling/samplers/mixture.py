"""Several samplers in one batch."""

from collections.abc import Mapping
from dataclasses import dataclass

from replaydb._values import as_real, as_shares
from replaydb.sampling.samplers.sampler import Sampler, Sealed

__all__ = ["Mixture"]


@dataclass(frozen=True)
class Mixture(Sampler, Sealed):
    """Gives each sampler its exact share of the batch, as in `Mixture({Recent(1000): 1, Uniform(): 3})`.

    `batch.probabilities` adds up every sampler's chance of drawing the row. A row's weight is by the sampler
    that drew it, so the weights never undo the mixture.
    """

    shares: Mapping[Sampler, float]

    def __post_init__(self) -> None:
        if not isinstance(self.shares, Mapping) or not all(isinstance(key, Sampler) for key in self.shares):
            raise TypeError(
                "Mixture takes shares by sampler, as in {rdb.Recent(1000): 1, rdb.Uniform(): 3}, "
                f"not {self.shares!r}"
            )
        vars(self)["shares"] = {
            key: as_real(share, f"the share of {key!r}") for key, share in self.shares.items()
        }
        as_shares(self.shares, "Mixture")

    def __hash__(self) -> int:
        return hash(frozenset(self.shares.items()))


def components(sampler: Sampler) -> list[tuple[Sampler, float]]:
    """The samplers that are no mixtures, with shares that sum to 1."""
    if not isinstance(sampler, Mixture):
        return [(sampler, 1.0)]
    flat: dict[Sampler, float] = {}
    for outer, share in as_shares(sampler.shares, "Mixture").items():
        for inner, part in components(outer):
            flat[inner] = flat.get(inner, 0) + share * part
    return list(flat.items())
