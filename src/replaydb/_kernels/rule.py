"""Says which rows a draw may give: its valid starts."""

from typing import NamedTuple


class StartRule(NamedTuple):
    """A read sets the first five items and the last, and a sampler the rest. The default bars no row."""

    after: int = 0  # Steps that must follow the row.
    before: int = 0  # Live steps that must come before it.
    cross_episodes: bool = False  # Those may be in other episodes of its stream.
    stride: int = 1  # Its step number must be a multiple of this.
    whole_episodes: bool = False  # It must begin an episode that has ended.

    one_per_episode: bool = False  # Only each episode's last start, which stands for the episode.
    waiting: bool = False  # Only those that the queue has yet to give.
    even: bool = False  # All have a mass of 1, whatever their priorities.
    exponent: tuple[float, float] | None = None  # The alpha and eps for masses, if not the buffer's.

    # If any: one of these (column, byte, mask) must have a bit set in the row. Those bits never change.
    # A mask of 0 is for a ragged column, whose first length must be over `byte`.
    present: tuple[tuple[int, int, int], ...] = ()

    def of_view(self) -> "StartRule":
        return StartRule(*self[:5], present=self.present)

    def evenly(self, *, one_per_episode: bool = False, waiting: bool = False) -> "StartRule":
        return StartRule(*self[:5], one_per_episode, waiting, True, None, self.present)


ANY_ROW = StartRule()
ANY_ROW_EVENLY = ANY_ROW.evenly()
