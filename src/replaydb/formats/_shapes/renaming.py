"""Which roles fields keep when `rename` gives them names that tell none."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from replaydb._names import DOUBTFUL_NAMES
from replaydb._roles import FIELD_ROLES, Declared
from replaydb.formats._columns import find_roles, leaves, renamed


class Kept(NamedTuple):
    """By the new names. `named` is as `find_roles` gives it, and `declared` is for the buffer."""

    named: dict[str, str]
    declared: dict[str, Any]


def roles_kept(shapes: Mapping[str, Any], declared: Declared, rename: Mapping[str, str]) -> Kept:
    """`shapes` has those of the rows, by the file's names. What is `declared` needs no keeping.

    A field gives up its role if its new name has another, or if another field is renamed to take it.
    """
    if not rename:
        return Kept({}, {})
    before = find_roles(shapes)
    after = find_roles(renamed(name, rename) for name in shapes)
    given = {role: name for role, name in after.items() if leaves([name], *rename.values())}
    moved = {role: renamed(name, rename) for role, name in before.items()}
    named = {
        role: name
        for role, name in moved.items()
        if name != before[role]
        and role not in (*given, *declared)
        and name not in (*given.values(), *DOUBTFUL_NAMES)
    }
    kept: dict[str, Any] = {role: name for role, name in named.items() if role in FIELD_ROLES}
    now, following = (
        [shapes[name] for name in sorted(leaves(shapes, before.get(role)))] for role in ("obs", "next_obs")
    )
    is_renamed = any(moved.get(role) != before.get(role) for role in ("obs", "next_obs"))
    is_still_observed = all(
        given.get(role, moved.get(role)) == moved.get(role) for role in ("obs", "next_obs")
    )
    if now and now == following and is_renamed and is_still_observed and "next" not in declared:
        kept["next"] = {moved["obs"]: moved["next_obs"]}
    return Kept({role: name for role, name in named.items() if role in ("obs", "action")}, kept)
