"""The options that every format takes."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from replaydb._engine.options import checked_partition
from replaydb._roles import Declared, checked_roles
from replaydb._values import as_count, as_flag
from replaydb.formats._columns import renamed

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Options:
    standard_names: bool = False
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    exclude: tuple[str, ...] = ()
    partition: int | str | None = None
    rows: int | None = None
    skip_bad: bool = False
    roles: Declared = dataclasses.field(default_factory=dict)
    max_episode_steps: int | None = None
    add_next: bool = False

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Options":
        """From those of `given` that are among its own."""
        return cls(**{name: check(given[name], name) for name, check in _CHECKS.items() if name in given})

    def excludes(self, name: str) -> bool:
        return any(_covers(pattern, name) for pattern in self.exclude)

    def chosen(self, named: Mapping[str, T]) -> dict[str, T]:
        """Without what `exclude` names, and under the names that `rename` gives."""
        return with_names({name: own for name, own in named.items() if not self.excludes(name)}, self.rename)

    def check_names(self, names: Collection[str]) -> None:
        """Refuses a name in `exclude` or `rename` that the source lacks."""
        for option, patterns in (("exclude", self.exclude), ("rename", self.rename)):
            for pattern in patterns:
                if not any(_covers(pattern, name, is_glob=option == "exclude") for name in names):
                    raise ValueError(f"{option} names {pattern!r}, but the source has only: {listed(names)}.")


def with_names(named: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, own in named.items():
        if (new := renamed(name, names)) in found:
            raise ValueError(f"Two fields would both be called {new!r}. Exclude or rename one of them.")
        found[new] = own
    return found


def listed(names: Iterable[str], most: int = 30) -> str:
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _covers(pattern: str, name: str, is_glob: bool = True) -> bool:
    if f"{name}/".startswith(f"{pattern}/"):
        return True
    return is_glob and (fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*"))


def _as_renaming(given: Any, name: str) -> dict[str, str]:
    pairs = (given or {}).items() if isinstance(given, Mapping | None) else [(None, None)]
    if not all(isinstance(own, str) and all(own.split("/")) for pair in pairs for own in pair):
        raise TypeError(
            f'{name} maps old names to new ones, as in {{"r": "reward"}}, and cannot be {given!r}'
        )
    return dict(sorted(pairs, key=lambda pair: -len(pair[0])))  # type: ignore[arg-type]  # The nearest wins.


def _as_names(given: Any, name: str) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if given is not None and not all(isinstance(own, str) for own in names):
        raise TypeError(f"{name} is a name or a list of names, and cannot be {given!r}")
    return () if given is None else names


def optional_count(given: Any, name: str) -> int | None:
    return None if given is None else as_count(given, name)


_CHECKS: dict[str, Any] = {
    "standard_names": as_flag,
    "rename": _as_renaming,
    "exclude": _as_names,
    "partition": lambda given, _: checked_partition(given),
    "rows": optional_count,
    "skip_bad": as_flag,
    "roles": lambda given, _: checked_roles(given),
    "max_episode_steps": optional_count,
    "add_next": as_flag,
}
COMMON_OPTIONS = tuple(_CHECKS)
# Those that need a `Dataset`. The others can be applied to any reader's blocks.
STEP_OPTIONS = ("max_episode_steps", "add_next")
