"""The JSON files of a store: its identity, and a manifest for each checkpoint."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

from replaydb._store.disk import files
from replaydb._store.format.fields import FIELD_FEATURES, Count, FieldRecord, LayoutRecord, has_long_doubles
from replaydb.errors import CapacityError, CorruptionError, StoreError

FORMAT = 2
MAX_BYTES = 128 << 20
ATTRS_LOG = 11
# The bits of a long double's fraction. Its 16 bytes hold an 80-bit float on x86, and a 128-bit one on Arm.
_X86_FRACTION, _QUAD_FRACTION = 63, 112
LONG_FRACTION = int(np.finfo(np.longdouble).nmant)

Positive = Annotated[int, Meta(ge=1, le=(1 << 46) - 1)]
_Steps = Annotated[int, Meta(ge=0, lt=1 << 62)]
_LogNumber = Annotated[int, Meta(ge=8, lt=1 << 16)]
Real = Annotated[float, Meta(ge=0)]
Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
SegmentName = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}-[0-9]{1,19}\Z")]
Hex128 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class SamplerRecord(Struct, frozen=True):
    alpha: Real
    beta: Real
    eps: Real


DEFAULT_PRIORITIES = SamplerRecord(alpha=0.6, beta=0.4, eps=1e-6)


class ChoiceRecord(Struct, frozen=True, omit_defaults=True):
    """A default sampler that is neither uniform nor plainly prioritized."""

    kind: str
    arguments: dict[str, int | float | None] = {}
    parts: "list[tuple[ChoiceRecord, Real]]" = []  # A mixture's, with their shares.
    own: bool = False  # It is the user's class, which a store cannot hold.


class Options(Struct, frozen=True, omit_defaults=True):
    """The constructor's arguments that a store remembers."""

    capacity: Positive | None
    partition_capacity: Positive | list[tuple[int | str, Positive]] | None
    sampler: SamplerRecord | None
    keep: Positive | None
    declared: dict[str, FieldRecord]
    choice: ChoiceRecord | None = None
    roles: dict[str, Any] | None = None  # As they were declared.
    # In a store, None is the default. In arguments, it is left to the store.
    evict: Literal["oldest", "reservoir", "lowest_priority"] | None = None
    evict_by: Literal["row", "episode"] | None = None


class CurationRecord(Struct, array_like=True, gc=False):
    """Of a partition whose rows have origins."""

    added: Count  # The number of its next row.
    holes: Count
    hole_bytes: Count


class PartitionRecord(Struct, array_like=True, gc=False, omit_defaults=True):
    name: int | str
    first: Count
    end: Count
    slots: Count
    heap_start: Count
    heap_end: Count
    curation: CurationRecord | None = None

    @property
    def rows(self) -> int:
        return self.end - self.first - (self.curation.holes if self.curation else 0)

    @property
    def added(self) -> int:
        return self.curation.added if self.curation else self.end


class RandomState(Struct):
    """Of NumPy's PCG64."""

    state: Hex128
    increment: Hex128
    has_uint32: Literal[0, 1]
    uinteger: Annotated[int, Meta(ge=0, lt=1 << 32)]


class State(Struct, omit_defaults=True):
    """A buffer at one moment, but for the bytes of its logs."""

    store: Hex128
    options: Options
    layout: LayoutRecord | None
    partitions: Annotated[list[PartitionRecord], Meta(max_length=1 << 16)]
    journals: Annotated[list[tuple[Count, Count]], Meta(min_length=3, max_length=3)]
    random: RandomState
    episodes: Count
    cuts: Count
    # With priorities: the last draw's valid starts, and the priority that the last update left for new rows.
    drawn_rule: tuple[_Steps, _Steps, bool, Annotated[int, Meta(ge=1, lt=1 << 62)], bool] | None = None
    drawn_present: tuple[tuple[Count, Count, Count], ...] = ()
    window_priority: Real | None = None
    logs: dict[_LogNumber, tuple[Count, Count]] = {}  # The live bytes of further journals.
    lottery: Annotated[int, Meta(ge=0)] | None = None  # What a reservoir mixes with each id.

    @property
    def rows(self) -> int:
        return sum(partition.rows for partition in self.partitions)


class _File(Struct, kw_only=True, omit_defaults=True):
    # From the envelope. Unpinning or copying a file keeps it, so only a new checkpoint moves a store on.
    format: int = FORMAT


class Manifest(_File):
    number: Count
    time: float
    pinned: bool
    state: State
    # Each writer numbers its files under a random token. Listing the gaps between the numbers keeps
    # this to a few bytes a file.
    segments: dict[Token, list[Count]]
    meta: SegmentName | None
    merge_credit: Count
    # The store's latest writers, each with the last number that it wrote. Two copies of a store tell by
    # this whether one is merely older, or whether they have diverged.
    history: list[tuple[Token, Count]] = []
    # The first and last of each run of checkpoints that were never pinned, or have been unpinned. A mirror
    # tells by this whether a pinned checkpoint that the store lacks was let go, or lost.
    released: list[tuple[Count, Count]] = []
    meta_features: list[str] = []  # Those that its meta uses.

    def segment_names(self) -> list[str]:
        """Those with log pieces; not the meta's."""
        return [f"{token}-{n}" for token, gaps in self.segments.items() for n in itertools.accumulate(gaps)]

    def file_names(self) -> list[str]:
        return self.segment_names() + ([self.meta] if self.meta else [])


class Identity(_File):
    store: Hex128
    options: Options

    @classmethod
    def of(cls, manifest: Manifest) -> "Identity":
        return cls(manifest.state.store, manifest.state.options, format=manifest.format)


_Uses = Callable[[Manifest | Identity], bool]


def _options(file: Manifest | Identity) -> Options:
    return file.state.options if isinstance(file, Manifest) else file.options


def _of_fields(uses: Callable[[LayoutRecord | None, Iterable[FieldRecord]], bool]) -> _Uses:
    return lambda file: uses(
        file.state.layout if isinstance(file, Manifest) else None, _options(file).declared.values()
    )


def _of_checkpoints(uses: Callable[[Manifest], object]) -> _Uses:
    return lambda file: isinstance(file, Manifest) and bool(uses(file))


_has_long_doubles = _of_fields(has_long_doubles)

FEATURES: dict[str, _Uses] = {
    **{name: _of_fields(uses) for name, uses in FIELD_FEATURES.items()},
    "roles": lambda file: bool(_options(file).roles),
    "origins": _of_checkpoints(lambda file: any(each.curation for each in file.state.partitions)),
    "evict:reservoir": lambda file: _options(file).evict == "reservoir",
    "evict:lowest_priority": lambda file: _options(file).evict == "lowest_priority",
    "evict:episode": lambda file: _options(file).evict_by == "episode",
    "attrs": _of_checkpoints(lambda file: ATTRS_LOG in file.state.logs),
    "tracked": _of_checkpoints(lambda file: "tracked" in file.meta_features),
    "tensors": _of_checkpoints(lambda file: "tensors" in file.meta_features),
    "quad": lambda file: LONG_FRACTION == _QUAD_FRACTION and _has_long_doubles(file),
}
"""The names that this version knows in `requires`, each with whether a file uses that feature.

The list is worked out whenever a file is written, so no path that copies a manifest can lose it.
"""


def listed(names: Iterable[str]) -> dict[str, list[int]]:
    """Segment names, as `Manifest.segments` has them."""
    numbers: dict[str, list[int]] = {}
    for name in names:
        token, _, number = name.partition("-")
        numbers.setdefault(token, []).append(int(number))
    return {token: [b - a for a, b in itertools.pairwise([0, *sorted(ns)])] for token, ns in numbers.items()}


class _Version(Struct):
    format: int


class _Envelope(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    format: int
    requires: list[str] | None = None  # Format 1 has none.
    checksum: str
    body: msgspec.Raw

    def is_intact_as(self, version: int) -> bool:
        return (
            1 <= version <= FORMAT
            and (self.requires is None) == (version == 1)
            and self.checksum == _checksum(version, self.requires, bytes(self.body))
        )


Body = TypeVar("Body", Manifest, Identity)


def _checksum(version: int, requires: list[str] | None, body: bytes) -> str:
    names = b"" if requires is None else msgspec.json.encode(requires)
    return xxh3_64_hexdigest(b"%d" % version + names + body)


def encode(body: Manifest | Identity) -> bytes:
    text = msgspec.json.encode(msgspec.structs.replace(body, format=FORMAT))  # The default is left out.
    requires = None if body.format == 1 else sorted(name for name, used in FEATURES.items() if used(body))
    checksum = _checksum(body.format, requires, text)
    data = msgspec.json.encode(
        _Envelope(format=body.format, requires=requires, checksum=checksum, body=msgspec.Raw(text))
    )
    if len(data) >= MAX_BYTES:
        raise CapacityError(f"the manifest would take {len(data):,} bytes; the limit is {MAX_BYTES:,}")
    return data


class NewerFormatError(StoreError):
    """Not damage: nothing may fall back from such a file, mend it, or remove what it might need."""


class _DamagedOrNewerError(NewerFormatError, CorruptionError):
    """The version is higher, but the checksum fits a known one: a flipped bit, or an edit."""


def decode(data: bytes, kind: type[Body], where: object) -> Body:
    try:
        version = msgspec.json.decode(data, type=_Version).format
        if version > FORMAT:
            raise _newer(data, version, where)
        envelope = msgspec.json.decode(data, type=_Envelope)
        if not envelope.is_intact_as(version):
            raise CorruptionError(f"{where} is damaged: it fails its checksum")
        # Before the body, which a feature may have given values that would pass for damage.
        if unknown := [name for name in envelope.requires or () if name not in FEATURES]:
            names = ", ".join(map(repr, unknown))
            raise NewerFormatError(f"{where} requires {names}, which this replaydb lacks: upgrade replaydb")
        body = msgspec.json.decode(envelope.body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptionError(f"{where} is damaged: {error}") from None
    fraction = _QUAD_FRACTION if "quad" in (envelope.requires or ()) else _X86_FRACTION
    if fraction != LONG_FRACTION and _has_long_doubles(body):
        raise NewerFormatError(
            f"{where} has a longdouble field, whose bytes mean other numbers on this platform: "
            "open it where it was written, and copy the rows as float64"
        )
    body.format = version
    return body


def _newer(data: bytes, version: int, where: object) -> NewerFormatError:
    message = f"{where} has format version {version}, newer than this replaydb's ({FORMAT}): upgrade replaydb"
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return NewerFormatError(message)
    if any(map(envelope.is_intact_as, range(1, FORMAT + 1))):
        return _DamagedOrNewerError(f"{message}. Its checksum fails, so it may instead be damaged")
    return NewerFormatError(message)


def read(path: Path, kind: type[Body]) -> Body:
    return decode(files.read(path, MAX_BYTES), kind, path)
