"""Looks over a dataset's parts before any row is added: which arrays are fields, and which parts are bad."""

import dataclasses
import enum
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._progress import Bar
from replaydb._roles import Declared, holds_flags
from replaydb.formats._columns import FLAGS, find_roles, leaves, raised, renamed, strict_roles
from replaydb.formats._images import decoded, encoding_of, is_image
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._shapes.options import Options
from replaydb.formats._shapes.renaming import Kept, roles_kept
from replaydb.formats._source import SKIP_BAD, FormatError, rows_per_block, warn, warn_skipped
from replaydb.formats._steps import renamed_roles
from replaydb.formats._table import METADATA, OWN
from replaydb.formats._trees.array import FileArray, plain
from replaydb.schema import PRESENCE, Field

HIDDEN = (OWN, PRESENCE)


class Fit(enum.Enum):
    STEP = "a row for each step"
    FINAL = "a row for each step and one more"
    OTHER = "another number of rows"


class Column(NamedTuple):
    fit: Fit
    shape: tuple[int | None, ...]  # Of a row.
    dtype: np.dtype[Any]
    declared: Field | None


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A run, with its arrays chosen and renamed, and measured."""

    name: str
    run: Run
    arrays: dict[str, FileArray]
    count: int
    ends: NDArray[np.int64] | None
    columns: dict[str, Column]
    roles: dict[str, str]

    def last_rows(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Which of these rows end an episode by `ends`."""
        assert self.ends is not None
        last = np.zeros(stop - start, np.bool_)
        last[self.ends[slice(*np.searchsorted(self.ends, [start, stop], "right"))] - start - 1] = True
        return last

    def spans(self) -> Iterator[tuple[int, int]]:
        """Blocks of rows, each a whole number of turns of the environments."""
        arrays = [self.arrays[name] for name, column in self.columns.items() if column.fit != Fit.OTHER]
        size, envs = rows_per_block(sum(array.row_bytes for array in arrays)), self.run.num_envs or 1
        if any(array.dtype.kind == "O" for array in arrays):
            size = min(size, 256)  # The size of such rows is unknown.
        size = max(size // envs, 1) * envs
        return ((start, min(start + size, self.count)) for start in range(0, self.count, size))


class Survey:
    """Attributes:
    parts: Those that are to be read.
    columns: The arrays that become fields, in a shape and dtype that fit every part.
    early_flags: Roles whose flags are raised before the file itself ends an episode.
    false_flags: Roles that were guessed for arrays that hold no flags.
    has_ends: The file itself says where episodes end.
    """

    def __init__(self, dataset: Dataset, options: Options) -> None:
        self._dataset, self._options = dataset, options
        self.observations = dataset.observations and [
            renamed(n, options.rename) for n in dataset.observations
        ]
        self.early_flags: set[str] = set()
        self.false_flags: set[str] = set()
        self.rows, self._names = 0, dict[str, None]()
        self._frame_shapes: dict[str, tuple[int, ...]] = {}
        self._first_problem: FormatError | None = None
        self._kept, self.has_ends = Kept({}, {}), False
        found = list(self._look_over(dataset.parts))
        if self._names:
            options.check_names(self._names)
        if not found:
            raise self._first_problem or FormatError("The source holds no episode with a step.")
        names = list({name: None for _, columns, _ in found for name in columns})
        fixed = leaves(
            names, *self.roles_of(names, self.declared(names)).values(), *(self.observations or ())
        )
        self.columns = _agreed([columns for _, columns, _ in found], fixed)
        self.parts = []
        for part, columns, count in found:
            with self.skipping_if_bad(part):
                self.check_fits(part.name, columns)
                self.parts.append(part)
                self.rows += count
        if not self.parts:
            raise self._first_problem or AssertionError
        if dataset.alike:
            self.parts += dataset.parts[dataset.parts.index(self.parts[0]) + 1 :]

    def _look_over(self, parts: Sequence[Part]) -> Iterator[tuple[Part, dict[str, Column], int]]:
        layouts: dict[Any, dict[str, Column]] = {}  # Most parts share one.
        for part in Bar(parts, "Checking", leave=False, disable=None, delay=0.5):
            with self.skipping_if_bad(part):
                loaded = self.load(part)
                if not loaded.count and (len(parts) > 1 or isinstance(loaded.run.ends, str)):
                    warn(f"{part.name} has no step, and was left out.")
                    continue
                self.check_values(loaded)
                self._judge_flags(loaded, is_first=not layouts)
                yield part, layouts.setdefault(tuple(loaded.columns.items()), loaded.columns), loaded.count
                if self._dataset.alike:
                    return

    @contextmanager
    def skipping_if_bad(self, part: Part) -> Iterator[None]:
        try:
            with self.pointing_to_skip_bad():
                yield
        except FormatError as error:
            if not self._options.skip_bad or len(self._dataset.parts) == 1:
                raise
            self._first_problem = self._first_problem or FormatError(f"Nothing can be read. First, {error}")
            warn_skipped(part.name, error)

    @contextmanager
    def pointing_to_skip_bad(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            if not self._options.skip_bad and len(self._dataset.parts) > 1:
                error.args = (f"{str(error).removesuffix(SKIP_BAD).rstrip('. ')}. {SKIP_BAD}",)
            raise

    def declared(self, names: Sequence[str]) -> dict[str, Any]:
        """The dataset's roles, where it has their arrays, and the user's."""
        rename = self._options.rename
        own = self._kept.declared | renamed_roles(self._dataset.roles, rename)
        present = {role: given for role, given in own.items() if _is_there(role, given, names)}
        return present | renamed_roles(self._options.roles, rename)

    def roles_of(self, names: Sequence[str], declared: Declared) -> dict[str, str]:
        roles = find_roles(names, _without_derived(declared, names))
        roles |= {role: name for role, name in self._kept.named.items() if leaves(names, name)}
        if self.observations is not None:
            heads = [head for head in self.observations if leaves(names, head)]
            if heads != [roles.get("obs")]:
                roles = {role: name for role, name in roles.items() if role not in ("obs", "next_obs")}
        return roles

    def load(self, part: Part) -> Loaded:
        run = part.load()
        self._names |= dict.fromkeys(name for name in run.arrays if not name.startswith(HIDDEN))
        hidden = {name: array for name, array in run.arrays.items() if name.startswith(HIDDEN)}
        arrays = self._options.chosen({n: a for n, a in run.arrays.items() if n not in hidden}) | hidden
        for name, array in list(arrays.items()):
            if array.dtype.kind not in "biufcSUTO":
                warn(f"{name!r} was left out: a field cannot hold its dtype, {array.dtype}.")
                del arrays[name]
        lengths = {n: a.shape[0] for n, a in arrays.items() if a.shape and not n.startswith(METADATA)}
        if not lengths and run.count != 0:
            raise FormatError(f"{part.name} holds no array with a row for each step.")
        self._keep_roles(run)
        declared = self.declared(list(lengths))
        roles = self.roles_of(list(lengths), declared)
        strict = strict_roles(roles, declared)
        telling = roles.get("reward"), roles.get("action"), *map(strict.get, FLAGS), roles.get("obs")
        counted = [name for head in telling for name in leaves(lengths, head)]
        votes = Counter(lengths[name] for name in counted[:1] or lengths)
        count = max(votes, key=lambda length: (votes[length], length)) if run.count is None else run.count
        ends = _checked_ends(part.name, run, count)
        self.has_ends |= ends is not None
        seen = leaves(lengths, roles.get("obs"), *(self.observations or ()))
        needed = {*leaves(lengths, *strict.values()), *seen, *hidden}
        needed |= self._options.chosen(dict.fromkeys(run.needed)).keys()
        one_more = count + (len(ends) if ends is not None else run.num_envs or 1)
        columns = {}
        for name, array in arrays.items():
            may_have_final = (name in seen and "next_obs" not in roles) or (
                (ends is not None or bool(run.num_envs)) and name not in needed
            )
            fit = Fit.STEP if lengths.get(name) == count else Fit.OTHER
            if lengths.get(name) == one_more and may_have_final and f"next_{name}" not in arrays:
                fit = Fit.FINAL
            if fit == Fit.OTHER and name in needed and name in lengths:
                raise FormatError(
                    f"{name!r} in {part.name} has {lengths[name]:,} rows, but "
                    f"{(counted or ['the rest'])[0]!r} has {count:,}. Each needs one row for each step."
                )
            kind = np.dtype(object) if array.dtype.kind in "SUTO" else array.dtype.newbyteorder("=")
            columns[name] = Column(fit, array.shape[1:], kind, array.declared)
        if ends is None and len({lengths[name] for name in leaves(lengths, roles.get("obs"))}) > 1:
            raise FormatError(f"The parts of {roles['obs']!r} in {part.name} differ in length.")
        return Loaded(part.name, run, arrays, count, ends, columns, roles)

    def _keep_roles(self, run: Run) -> None:
        options = self._options
        shapes = {n: own.shape[1:] for n, own in run.arrays.items() if own.shape and not options.excludes(n)}
        kept = roles_kept(shapes, {**self._dataset.roles, **options.roles}, options.rename)
        self._kept = Kept(self._kept.named | kept.named, self._kept.declared | kept.declared)

    def roles_excluded(self) -> dict[str, str]:
        """Those that `exclude` takes away, with the file's names."""
        given = {**self._dataset.roles, **self._options.roles}
        names = list(self._names)
        roles = find_roles(names, {r: n for r, n in given.items() if r != "next" and _is_there(r, n, names)})
        return {role: name for role, name in roles.items() if self._options.excludes(name)}

    def check_fits(self, where: str, own: Mapping[str, Column]) -> None:
        for name, agreed in self.columns.items():
            if name not in own:
                raise FormatError(
                    f"{where} lacks {name!r}, which the others have. To do without it, pass "
                    f"exclude=[{name!r}]"
                )
            fit, shape, dtype, _ = own[name]
            if fit != agreed.fit:
                raise FormatError(f"{name!r} in {where} has {fit.value}, and elsewhere {agreed.fit.value}")
            fits = len(shape) == len(agreed.shape) and all(
                wanted in (None, length) for length, wanted in zip(shape, agreed.shape, strict=True)
            )
            if (
                not fits
                or (dtype.kind == "O") != (agreed.dtype.kind == "O")
                or not np.can_cast(dtype, agreed.dtype)
            ):
                raise FormatError(
                    f"{name!r} in {where} has rows of {dtype}{list(shape)}, and elsewhere of "
                    f"{agreed.dtype}{list(agreed.shape)}"
                )

    def check_values(self, loaded: Loaded) -> None:
        """With `skip_bad`, a part is read through first, so that none of a bad one's rows is ever added."""
        if not self._options.skip_bad or len(self._dataset.parts) == 1:
            return
        strict = strict_roles(loaded.roles, self.declared(list(loaded.arrays)))
        flags = leaves(loaded.arrays, *(strict.get(role) for role in FLAGS))
        for name, array in loaded.arrays.items():
            for start, stop in loaded.spans() if loaded.columns[name].fit != Fit.OTHER else [(0, 0)]:
                values = plain(array.read(start, stop if stop < loaded.count and stop else array.length or 0))
                if encoding_of(values) and isinstance(values[0], bytes):
                    self._check_frames(name, f"{name!r} in {loaded.name}", values)
                if name in flags:
                    as_flags(loaded.name, name, values, start)

    def _check_frames(self, name: str, where: str, files: list[bytes]) -> None:
        for start in range(0, len(files), 16):
            shape = decoded(files[start : start + 16], where).shape[1:]
            if shape != self._frame_shapes.setdefault(name, shape):
                raise FormatError(
                    f"{where} has frames of {shape}, and those before it {self._frame_shapes[name]}."
                )

    def _judge_flags(self, loaded: Loaded, is_first: bool) -> None:
        declared, roles = self.declared(list(loaded.arrays)), loaded.roles
        strict = strict_roles(roles, declared)
        for role in {*FLAGS, "first"} & roles.keys() - declared.keys() if is_first else ():
            for name, span in zip(leaves(loaded.arrays, roles[role]), _first_spans(loaded), strict=False):
                values = (
                    plain(loaded.arrays[name].read(*span)) if loaded.columns[name].fit == Fit.STEP else None
                )
                if not isinstance(values, np.ndarray) or (role not in strict and not holds_flags(values)):
                    self.false_flags.add(role)
        for role in {*FLAGS, "continues"} & roles.keys() - self.early_flags - self.false_flags:
            column = loaded.columns.get(roles[role])
            if loaded.ends is None or not column or column.fit != Fit.STEP or column.dtype.kind == "O":
                continue
            for start, stop in loaded.spans() if column.shape in ((), (1,)) else ():
                values = loaded.arrays[roles[role]].read(start, stop)
                ending = raised(values == 0 if role == "continues" else values, stop - start)[:, 0]
                if (ending & ~loaded.last_rows(start, stop)).any():
                    self.early_flags.add(role)


def _first_spans(loaded: Loaded) -> Iterator[tuple[int, int]]:
    while span := next(loaded.spans(), None):
        yield span


def _is_there(role: str, given: Any, names: Sequence[str]) -> bool:
    if given is None or role == "agents":
        return True
    return all(leaves(names, name) for name in ([given] if isinstance(given, str) else given))


def _without_derived(declared: Declared, names: Sequence[str]) -> Declared:
    """A next value may be declared that only the reading makes."""
    following = declared.get("next")
    if not following:
        return declared
    kept = {
        name: after for name, after in following.items() if after != f"next_{name}" or leaves(names, after)
    }
    return {role: given for role, given in {**declared, "next": kept}.items() if given != {}}


def _checked_ends(where: str, run: Run, count: int) -> NDArray[np.int64] | None:
    if run.ends is None:
        if count % (run.num_envs or 1):
            raise FormatError(
                f"{where} has {count:,} rows, which {run.num_envs:,} environments cannot have had in turn."
            )
        return None
    if isinstance(run.ends, str):
        return np.array([count], np.int64)
    ends = np.asarray(run.ends)
    if (
        ends.ndim != 1
        or ends.dtype.kind not in "iuf"
        or not (np.isfinite(ends) & (ends == np.trunc(ends))).all()
    ):
        raise FormatError(f"The episodes' ends in {where} are not a list of whole numbers.")
    ends = ends.astype(np.int64)
    if (np.diff(ends, prepend=0) < 0).any():
        raise FormatError(
            f"The episodes' ends in {where} do not rise. Each is the number of rows up to there."
        )
    if (last := int(ends[-1]) if len(ends) else 0) != count:
        hint = f" To read only those, pass rows={last} (--rows)." if 0 < last < count else ""
        raise FormatError(f"The episodes in {where} end at row {last:,}, but there are {count:,} rows.{hint}")
    return ends


def _agreed(layouts: Sequence[dict[str, Column]], fixed: Sequence[str]) -> dict[str, Column]:
    """The columns that at least half of the parts have a row of for each step. `fixed` ones have a role."""
    uses = Counter(map(id, layouts))
    variants: dict[str, Counter[Column]] = {}
    for layout in {id(layout): layout for layout in layouts}.values():
        for name, column in layout.items():
            variants.setdefault(name, Counter())[column] += uses[id(layout)]
    agreed = {}
    for name, seen in variants.items():
        fits: Counter[Fit] = Counter()
        for column, times in seen.items():
            fits[column.fit] += times
        fit = max(Fit, key=lambda fit: (fits[fit], fit == Fit.OTHER and name not in fixed))
        if fit == Fit.OTHER:
            continue
        if 2 * seen.total() < len(layouts):
            warn(
                f"{name!r} was left out: only {seen.total():,} of {len(layouts):,} parts of the source have "
                "it."
            )
            continue
        usual = next(column for column, _ in seen.most_common() if column.fit == fit)
        agreed[name] = _widened(name, usual, list(seen), may_vary=name not in fixed)
    return agreed


def _widened(name: str, usual: Column, seen: Sequence[Column], may_vary: bool) -> Column:
    """An episode whose rewards were all Python ints holds int64, and each task's state has its own size."""
    if usual.dtype.kind == "O":
        return usual
    alike = [
        c for c in seen if (c.fit, len(c.shape)) == (usual.fit, len(usual.shape)) and c.dtype.kind != "O"
    ]
    if not may_vary or usual.declared or is_image(usual.shape, usual.dtype):
        alike = [column for column in alike if column.shape == usual.shape]
    dtype = np.result_type(*(column.dtype for column in alike))
    axes = zip(*(column.shape for column in alike), strict=True)
    shape = tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in axes)
    if None not in shape:
        return usual._replace(dtype=dtype)
    warn(f"{name!r} differs in shape between parts of the source, so it became a ragged field.")
    return Column(usual.fit, shape, dtype, Field(shape=shape, dtype=dtype))


def as_flags(where: str, name: str, values: Any, start: int) -> Any:
    if isinstance(values, list) and all(isinstance(own, np.ndarray) and own.dtype == bool for own in values):
        return values  # Of a team whose size varies.
    if isinstance(values, list) or not values.size:
        raise FormatError(f"{name!r} in {where} must hold flags: booleans, or the numbers 0 and 1.")
    wrong = np.argwhere((values != 0) & (values != 1) & (values == values))
    if len(wrong):
        raise FormatError(
            f"{name!r} in {where} holds {values[tuple(wrong[0])]} in row {start + wrong[0][0]}. "
            "A flag must be 0 or 1; if this is a discount or a mask, say so with roles= (--role)."
        )
    return raised(values, len(values)).reshape(values.shape)
