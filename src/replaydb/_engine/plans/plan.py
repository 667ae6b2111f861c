"""The plans themselves. They hold no function, so they can be sent to another process."""

from typing import Literal

from msgspec import Struct

from replaydb._kernels.rule import ANY_ROW, StartRule

Padding = Literal["zero", "edge"] | None  # None: every step must be there.


Sizes = tuple[tuple[str, tuple[int, int]], ...]  # By name, a height and a width.


class Consecutive(Struct, frozen=True, tag=True):
    """Consecutive steps of every field. Those before the row are padded in any case."""

    length: int
    before: int
    padding: Padding
    cross_episodes: bool
    stride: int

    def rule(self) -> StartRule:
        after = 0 if self.padding else self.length - 1
        return StartRule(after, 0, self.cross_episodes and after > 0, self.stride)

    def reach(self) -> tuple[int, int]:
        """How many steps it reads before the row, and after it."""
        return self.before, self.length - 1


class Picks(Struct, frozen=True, tag=True):
    """Steps at given offsets, by field."""

    offsets: tuple[tuple[str, tuple[int, ...]], ...]
    padding: Padding

    def rule(self) -> StartRule:
        return ANY_ROW if self.padding else StartRule(*self.reach()[::-1])

    def reach(self) -> tuple[int, int]:
        lists = [offsets for _, offsets in self.offsets]
        return max(0, -min(map(min, lists))), max(0, *map(max, lists))


class ToTheEnd(Struct, frozen=True, tag=True):
    """The rest of the episode, or the first `most` steps of it."""

    most: int

    def rule(self) -> StartRule:
        return StartRule(whole_episodes=True)

    def reach(self) -> tuple[int, int]:
        return 0, self.most - 1


class Returns(Struct, frozen=True):
    n: int
    gamma: float


class Goals(Struct, frozen=True):
    strategy: Literal["future", "final", "episode"]
    ratio: float
    info: str | None
    terminates: bool


class ReadPlan(Struct, frozen=True):
    fields: tuple[str, ...] | None = None
    agent: int | str | tuple[int | str, ...] | None = None
    steps: Consecutive | Picks | ToTheEnd | None = None
    returns: Returns | None = None
    goals: Goals | None = None
    with_presence: bool = False  # For rows that will be added to another buffer.
    with_attrs: bool = True  # Looking them up costs more than reading a small field.
    alive_of_field: bool = False  # With one field of a team: `alive` is only for that team's members.
    resize: Sizes = ()
    encoded: bool | tuple[str, ...] = False  # Lossy fields, or these of them, are read as tuples of frames.
    elsewhere: tuple[int, ...] = ()  # Columns that are read as stand-ins, if the views can do with those.

    def rule(self) -> StartRule:
        rule = ANY_ROW if self.steps is None else self.steps.rule()
        return ANY_ROW if rule == ANY_ROW else rule


EVERY_FIELD, NO_FIELD = ReadPlan(), ReadPlan(fields=())
TO_COPY = ReadPlan(with_presence=True, encoded=True)
