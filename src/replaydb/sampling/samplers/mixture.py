"""Several samplers in one batch."""

from collections.abc import Mapping
from dataclasses import dataclass

from replaydb._values import as_real, as_shares
from replaydb.sampling.samplers.sampler import Sampler, Sealed

__all__ = ["Mixture"]


@dataclass(frozen=True)
class Mixture(Sampler, Sealed):
    """Gives each of several samplers its exact share of the batch, and shuffles it. Mixtures may nest.

    `batch.probabilities` adds up every sampler's chance of drawing the row, times its share. A row's weight
    goes by the sampler that drew it, so the weights never undo the mixture.

    Attributes:
        shares: A number for each sampler. They need not sum to 1.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(step=np.arange(100))
        >>> batch = buf.sample(64, sampler=rdb.Mixture({rdb.Recent(1): 1, rdb.Uniform(): 3}))
        >>> int((batch["step"] == 99).sum()) >= 16
        True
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
