"""Which field means what: the roles that are declared, and those that are recognised by name."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

from replaydb._names import (
    DOUBTFUL_NAMES,
    INFOS,
    NEXT_OBSERVATIONS,
    OBSERVATIONS,
    ROLE_NAMES,
    under_next,
    without_next,
)
from replaydb.errors import SchemaError
from replaydb.schema import Field, Path, current_of, is_object, is_ragged, plain_key

# By role: a name, several, or None; for `next` a dict of names, and for `agents` their keys.
Declared: TypeAlias = Mapping[str, Any]

ENDING_ROLES = ("terminated", "truncated", "done", "continues", "discount")
FIELD_ROLES = ("reward", *ENDING_ROLES, "first", "episode")
_OF_THE_ROW = ("first", "episode")  # Under `next/` they would speak of the following row.
_RELEASED = ("reward", "terminated", "truncated", "done")


def checked_roles(roles: Any) -> dict[str, Any]:
    """What was passed as `roles=`, as plain data."""
    if roles is None:
        return {}
    if not isinstance(roles, Mapping):
        raise SchemaError(
            f'roles maps roles to field names, as in {{"reward": "r"}}, and cannot be {roles!r}'
        )
    checked: dict[str, Any] = {}
    for role, given in roles.items():
        if role not in (known := (*FIELD_ROLES, "next", "agents")):
            raise SchemaError(f"unknown role {role!r}; the roles are {', '.join(known)}")
        is_list = isinstance(given, list | tuple) and len(given) > 0
        if given is None:
            checked[role] = None
        elif role == "next":
            if not isinstance(given, Mapping) or not all(
                isinstance(name, str) and isinstance(after, str | None) and name != after
                for name, after in given.items()
            ):
                raise SchemaError(
                    f'the role "next" gives each field the one with its next value, as in '
                    f'{{"obs": "obs_next"}}, and cannot be {given!r}'
                )
            checked[role] = dict(given) or None
        elif role == "agents":
            keys = [plain_key(key) for key in given] if is_list else [None]
            if None in keys:
                raise SchemaError(f'the role "agents" is a list of their keys, and cannot be {given!r}')
            checked[role] = list(dict.fromkeys(keys))
        elif isinstance(given, str) or (is_list and all(isinstance(name, str) for name in given)):
            checked[role] = given if isinstance(given, str) else list(given)
        else:
            raise SchemaError(f"the role {role!r} is a field's name, a list of names or None, not {given!r}")
    return checked


def holds_flags(values: NDArray[Any]) -> bool:
    return bool(((values == 0) | (values == 1) | (values != values)).all())


def flat(path: Path) -> str:
    return "/".join(path)


class Roles:
    """The roles of some fields, which are numbered in the order given. A shape or dtype may be unknown.

    Attributes:
        declared: What they were resolved from.
        columns: By role, the fields that play it; an empty list if none does.
        heads: By role, the paths that name it: a field's, a dict's, or one for each group.
        agent_of: For each field with a role, the keys of its agent or group; () for one of the whole row.
        groups: Dicts that hold all of one group's fields, as in TorchRL.
        following: Fields with a value of the next step, each with the field that it follows, or -1.
        pairs: Those (x, next x) whose values tell whether a step follows on from the one before.
    """

    def __init__(
        self, fields: Mapping[Path, Field], declared: Declared, ignored: Collection[Path] = ()
    ) -> None:
        """The fields in `ignored` get no role by their names."""
        self.declared = declared
        self.paths, self._fields = list(fields), list(fields.values())
        self._under: dict[Path, list[int]] = {}
        for index, path in enumerate(self.paths):
            for depth in range(1, len(path) + 1):
                self._under.setdefault(path[:depth], []).append(index)
        self._by_name = {flat(path): path for path in self._under}
        self._index = {flat(path): index for index, path in enumerate(self.paths)}
        self.groups = self._find_groups()
        self.heads = {role: self._declared_heads(role) for role in FIELD_ROLES}
        taken = {index for heads in self.heads.values() for head in heads for index in self._under[head]}
        taken |= {index for index, path in enumerate(self.paths) if path in ignored}
        for role in ROLE_NAMES.keys() - declared.keys():
            self.heads[role] = self._guessed_heads(role, taken)
        self.columns: dict[str, list[int]] = {role: [] for role in FIELD_ROLES}
        self.agent_of: dict[int, Path] = {}
        for role, heads in self.heads.items():
            for head in heads:
                group = without_next(head)[:-1]
                for index in self._usable(role, head):
                    self.columns[role].append(index)
                    self.agent_of[index] = (
                        *(group if flat(group) in self.groups else ()),
                        *self.paths[index][len(head) :],
                    )
        self._next: dict[str, str] = {}
        self.following: dict[int, int] = {}
        self.pairs: list[tuple[int, int]] = []
        if declared.get("next", True):
            self._find_next(declared.get("next", {}))

    @property
    def reward(self) -> list[int]:
        return self.columns["reward"]

    def names(self, *roles: str) -> list[str]:
        """The flat names of the fields that play these roles."""
        return [flat(self.paths[index]) for role in roles for index in self.columns[role]]

    def under(self, *roles: str) -> set[int]:
        """Every field under these roles' names, even one that cannot play the role."""
        return {index for role in roles for head in self.heads[role] for index in self._under[head]}

    def shown(self) -> dict[str, Any]:
        """In the form that `roles=` takes."""
        shown: dict[str, Any] = {}
        for role in FIELD_ROLES:
            names = [flat(head) for head in self.heads[role]]
            if names or role in self.declared:
                shown[role] = names if len(names) > 1 else next(iter(names), None)
        if self._next or "next" in self.declared:
            shown["next"] = (self.declared.get("next") or {}) | self._next or None
        return shown

    def declared_against(self, guessed: "Roles") -> dict[str, Any]:
        """What has to be declared for these roles to come out in place of those."""
        shown = self.shown()
        others = {role: shown.get(role) for role in FIELD_ROLES if self.heads[role] != guessed.heads[role]}
        return {**self.declared, **others}

    def for_copies(self) -> dict[str, Any]:
        """What to declare, so that the values in a copy's first rows cannot undo a guess."""
        numbers = {index for index in self.guessed_flags() if self._fields[index].dtype.kind != "b"}
        shown = self.shown()
        return {
            **self.declared,
            **{role: shown[role] for role in ROLE_NAMES if numbers & set(self.columns[role])},
        }

    def has_released_flags(self) -> bool:
        """Whether the flags are those that every version has ended episodes by."""
        return not self.declared.keys() & ENDING_ROLES and all(
            head == (role,) for role in ENDING_ROLES for head in self.heads[role]
        )

    def guessed_flags(self) -> list[int]:
        """The fields that are flags only because other libraries use their names so."""
        return [
            index
            for role in (*_RELEASED[1:], "first")
            for index in self.columns[role]
            if role not in self.declared and self.paths[index][0] != role
        ]

    def doubts(self) -> dict[str, str]:
        """Undeclared fields that may say where episodes end, each with the role that it would have."""
        found = {}
        for head, indexes in self._under.items():
            role = DOUBTFUL_NAMES.get(without_next(head)[0].lower()) if len(without_next(head)) == 1 else None
            if role and role not in self.declared and not self.agent_of.keys() & set(indexes):
                shapes = [self._fields[index].shape or () for index in self._usable(role, head)]
                if shapes and all(sum(n != 1 for n in shape) <= 1 for shape in shapes):
                    found[flat(head)] = role
        return found

    def _usable(self, role: str, head: Path) -> list[int]:
        def is_usable(field: Field) -> bool:
            if role == "episode" or field.dtype is None:
                return True
            if role == "reward":
                return not is_object(field) and 0 not in (field.shape or ())
            return field.dtype.kind in "biuf" and field.dtype.itemsize <= 8 and 0 not in (field.shape or ())

        return [index for index in self._under[head] if is_usable(self._fields[index])]

    def _named(self, role: str, name: str) -> Path:
        if name not in self._by_name:
            raise SchemaError(
                f"the role {role!r} names {name!r}, but there is no such field among {list(self._index)}"
            )
        return self._by_name[name]

    def _declared_heads(self, role: str) -> list[Path]:
        given = self.declared.get(role) or ()
        heads = [self._named(role, name) for name in ([given] if isinstance(given, str) else given)]
        for head in heads:
            if not self._usable(role, head):
                raise SchemaError(
                    f"the role {role!r} needs real numbers or bools, which {flat(head)!r} lacks"
                )
        parents = [without_next(head)[:-1] for head in heads]
        if len(set(parents)) < len(parents):
            raise SchemaError(
                f"the role {role!r} takes one field, or one in each agent's own dict, not {list(given)}"
            )
        if len(heads) > 1:
            self.groups += [flat(path) for path in parents if path and flat(path) not in self.groups]
        return heads

    def _find_groups(self) -> list[str]:
        """Dicts that are both at the root and under `next/`, and there have a reward or a flag."""
        names = {name for role in _RELEASED for name in ROLE_NAMES[role]}
        groups: dict[str, None] = {}
        for path in self.paths:
            own = under_next(path) or ()
            if len(own) > 1 and own[-1].lower() in names and own[:-1] in self._under:
                keys = {key.lower() for key in own[:-1]}
                if keys.isdisjoint((*INFOS, *OBSERVATIONS, *names)):
                    groups[flat(own[:-1])] = None
        return list(groups)

    def _guessed_heads(self, role: str, taken: set[int]) -> list[Path]:
        """The best name in each group, and at the root."""
        best: dict[Path, tuple[tuple[int, bool, bool], Path]] = {}
        for head in self._under:
            *group, key = own = without_next(head)
            if key.lower() not in ROLE_NAMES[role] or (group and flat(own[:-1]) not in self.groups):
                continue
            indexes = self._usable(role, head)
            if not indexes or not taken.isdisjoint(indexes):
                continue
            if role in _OF_THE_ROW and own != head:
                continue
            if role == "episode" and (group or not all(_is_single(self._fields[i]) for i in indexes)):
                continue
            rank = (ROLE_NAMES[role].index(key.lower()), own == head, key != key.lower())
            best[own[:-1]] = min(best.get(own[:-1], (rank, head)), (rank, head))
        return [head for _, head in best.values()]

    def _find_next(self, declared: Mapping[str, str | None]) -> None:
        settled: set[int] = set()
        for name, follower in declared.items():
            head = self._named("next", name)
            if follower is not None:
                self._follow(head, self._named("next", follower), set())
            settled.update(self._under[head])
        for index, path in enumerate(self.paths):
            current = current_of(path)
            partner = -1 if current is None else self._index.get(flat(current), -1)
            if current is None or index in self.following or partner in settled:
                continue
            self.following[index] = partner
            if partner >= 0 and current == self.paths[partner] and current_of(current) is None:
                self.pairs.append((partner, index))
                depth = next(i for i, key in enumerate(path) if key != current[i]) + 1
                self._next[flat(current[:depth])] = flat(path[:depth])
        settled.update(self.following.values())
        for head, after in sorted(self._spellings(), key=lambda pair: _rank(pair[1])):
            if settled.isdisjoint(self._under[head]) and self.following.keys().isdisjoint(self._under[after]):
                self._follow(head, after, settled)
        for index, path in enumerate(self.paths):
            if under_next(path):
                self.following.setdefault(index, -1)

    def _follow(self, head: Path, after: Path, settled: set[int]) -> None:
        for index in self._under[after]:
            partner = self._index.get(flat((*head, *self.paths[index][len(after) :])), -1)
            self.following[index] = partner
            if partner >= 0 and index not in self.agent_of and partner not in self.agent_of:
                self.pairs.append((partner, index))
                settled.add(partner)
                self._next[flat(head)] = flat(after)
        if (self.declared.get("next") or {}).get(flat(head)):
            self._next[flat(head)] = flat(after)

    def _spellings(self) -> Iterator[tuple[Path, Path]]:
        """Each (x, next x) that is not spelt `next_x`."""
        lowered = {name.lower(): path for name, path in self._by_name.items()}
        for after in self._under:
            key, own = after[-1].lower(), under_next(after)
            keys = [key.removeprefix("next_"), key.removesuffix("_next")]
            if len(after) == 1 and key in NEXT_OBSERVATIONS:
                keys += ["obs1", *OBSERVATIONS]
            names = [flat(own)] if own and len(own) == 1 else []
            names += [flat((*after[:-1], other)) for other in keys if other != key]
            found = (self._by_name.get(name) or lowered.get(name.lower()) for name in names)
            head = next(filter(None, found), None)
            # `obs2` may as well be a second camera.
            if head and (key != "obs2" or self._shapes(head) == self._shapes(after)):
                yield head, after

    def _shapes(self, head: Path) -> list[Any]:
        return [self._fields[index].shape for index in self._under[head]]


def _rank(after: Path) -> tuple[bool, bool]:
    return under_next(after) is None, after[-1].lower() == "obs2"


def _is_single(field: Field) -> bool:
    return not is_ragged(field) and all(n == 1 for n in field.shape or ())
