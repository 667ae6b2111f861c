"""What the read pipeline asks of the rows, wherever they are. Every argument and answer is plain data."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import EpisodeColumns
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.reading import Reading
from replaydb._kernels.rule import StartRule
from replaydb._store.format.manifest import SamplerRecord
from replaydb.batch import Batch

Name = int | str
Ids = NDArray[np.int64]
Floats = NDArray[np.float64]


class Outdated(Exception):
    """Rows that an earlier answer showed have gone since. The read starts again."""


class Shares(NamedTuple):
    """How a batch is split between partitions. By default all their rows are one pool."""

    names: tuple[Name, ...] | None = None  # Only these. Without `fractions` there is just one.
    fractions: tuple[float, ...] | None = None  # They sum to 1.
    equally: bool = False  # Between all that have something to draw.


class Totals(NamedTuple):
    candidates: int  # Valid starts.
    drawable: int  # Those with a chance.
    mass: float


class ByPartition(NamedTuple):
    """`Totals` for every partition, empty ones too."""

    names: tuple[Name, ...]
    candidates: Ids
    drawable: Ids
    masses: Floats


class Source(Protocol):
    """`Reader` is the one that holds rows. A transport's passes each call on to one reader, or several.

    Where a call takes a partition, None is all of them together. An id that is not live is a `KeyError`.
    """

    @property
    def stored_sampler(self) -> SamplerRecord | None:
        """None for a buffer without priorities."""

    def prepare(self, plan: ReadPlan) -> Reading:
        """Raises if the plan does not suit the fields, or there are none yet."""

    def has_fields(self) -> bool: ...

    def id_ends(self) -> list[int]:
        """As `as_ids` takes them."""

    def begin(self) -> tuple[np.random.Generator, Any]:
        """A read's random numbers, and a mark for `undo`."""

    def undo(self, mark: Any) -> None:
        """For a read that failed."""

    def has_changed(self, mark: Any) -> bool:
        """Whether rows may have gone since. If none has, a missing row is the caller's mistake."""

    # Measuring.

    def totals(self, rule: StartRule, partitions: Sequence[Name | None]) -> list[Totals]:
        """Zeros for a partition that does not exist."""

    def by_partition(self, rule: StartRule) -> ByPartition: ...

    def stamp(self) -> tuple[int, int]:
        """The first changes when rows come or go, or an episode ends. The second also with their values."""

    def episodes(self, partition: Name | None) -> EpisodeColumns: ...

    # Finding rows.

    def draw(
        self, rule: StartRule, shares: Shares, size: int, replace: bool, beta: float | None,
        plan: ReadPlan, rng: np.random.Generator,
    ) -> Batch:  # fmt: skip
        """Draws by mass, and reads."""

    def starts(self, rule: StartRule, partition: Name | None) -> Ids:
        """All of them. The rule is even, as it is for the next three."""

    def are_starts(self, rule: StartRule, ids: Ids) -> NDArray[np.bool_]: ...

    def oldest(self, rule: StartRule, partition: Name, positions: Ids) -> Ids:
        """The valid starts at these positions, counted from the oldest. Too high a one is an `IndexError`."""

    def ages(self, rule: StartRule, ids: Ids) -> Ids:
        """The inverse of `oldest`, for ids of one partition."""

    def highest(self, rule: StartRule, partition: Name | None, positions: Ids) -> Ids:
        """As `oldest`, counted from the highest priority. It counts as a draw by priority."""

    def ranks(self, rule: StartRule, partition: Name | None, ids: Ids) -> Ids:
        """The inverse of `highest`."""

    def in_episode(self, ids: Ids, rule: StartRule, fractions: Floats) -> tuple[Ids, Ids]:
        """The valid start that lies a fraction of the way through each id's episode, and how many it has."""

    def steps(self, ids: Ids, offsets: Ids) -> Ids:
        """For flat ids, and offsets of shape `[k]` or `[len(ids), k]`."""

    def places(self, ids: Ids) -> tuple[Ids, Ids]:
        """For flat ids: each one's step number, and how many steps follow it. Both are -1 for an id of -1."""

    def give(self, ids: Ids, rule: StartRule) -> Any:
        """Moves the queue past these rows, or raises `Outdated` if one is not waiting."""

    # Reading.

    def priorities(self, ids: Ids) -> Floats: ...

    def read(self, ids: Ids, plan: ReadPlan, rng: np.random.Generator | None) -> Batch:
        """Ids are flat, unless the plan is only a choice of fields. `rng` is for a plan with goals."""
