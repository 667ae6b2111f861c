"""How a format describes its data. `reading` does the rest, with the options that every format takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from replaydb.formats._trees.array import FileArray
from replaydb.schema import Field

Arrays: TypeAlias = Mapping[str, FileArray]
Attrs: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """Arrays whose first axis is the step. No view joins two runs, unless both hold whole episodes.

    Attributes:
        arrays: By flat name. One with an extra row for each episode, or for each environment, also gives
            `next_<name>`. One of another length goes to the episodes' attrs, or else to meta.
        ends: Where the file itself says that episodes end, cumulative and exclusive; `"whole"` if the run is
            one episode. A flag then ends no episode early. With None, flags and observations tell.
        attrs: A dict for each of those episodes; or, by number, for those that `EPISODE_COLUMN` counts.
        partition: Its name. With `PARTITION_COLUMN`, the list of names that this indexes.
        num_envs: So many environments take turns, a row each. They get the streams from `stream` on.
        count: The number of rows, where no reward or action tells.
        needed: Arrays that must have a row for each step, besides those with a role.
    """

    arrays: Arrays
    ends: Sequence[int] | Literal["whole"] | None = None
    attrs: Sequence[Attrs] | Mapping[int, Attrs] = ()
    partition: Any = 0
    stream: int = 0
    num_envs: int | None = None
    count: int | None = None
    needed: Sequence[str] = ()


@dataclass(frozen=True)
class Part:
    """What `skip_bad` leaves out as one. `load` is called more than once, and should read no rows."""

    name: str  # For messages: "'data/demo_3' in lift.hdf5".
    load: Callable[[], Run]


@dataclass(frozen=True)
class Dataset:
    """Names are those of the runs' arrays. A role or declaration for an array that is absent is ignored.

    Attributes:
        roles: As for `Buffer`, where names do not tell. The user's win.
        observations: The arrays or groups that together are the observation, where names do not tell.
        reset_row: Each episode's first row is its reset, and actions, rewards and flags lie with the
            observation that they led to. With `"action_follows"`, actions lie with the one before.
        alike: Every part has the first one's arrays, so they need not all be loaded beforehand.
        rows: For the progress bar, with `alike`.
        ended_by: What the summary calls the runs' `ends`.
        of_many_files: Each run's end then ends an episode, and its other values are its episodes' attrs.
        may_take_turns: Its rows may be those of several environments, in no stated order.
        notes: Gives lines for the summary, once the parts have been loaded.
    """

    parts: Sequence[Part]
    roles: Mapping[str, Any] = field(default_factory=dict)
    observations: Sequence[str] | None = None
    fields: Mapping[str, Field] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    reset_row: bool | Literal["action_follows"] = False
    capacity: int | None = None
    alike: bool = False
    rows: int | None = None
    ended_by: str = "the file's own boundaries"
    of_many_files: bool = False
    may_take_turns: bool = False
    notes: Callable[[], Iterable[str]] = tuple
