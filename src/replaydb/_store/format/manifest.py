"""The JSON files of a store: its identity, and a manifest for each checkpoint."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

from replaydb._store.disk import files
from replaydb.errors import CapacityError, CorruptionError, StoreError
from replaydb.schema import Field

FORMAT = 1
MAX_BYTES = 128 << 20

Count = Annotated[int, Meta(ge=0, le=1 << 61)]
Positive = Annotated[int, Meta(ge=1, le=(1 << 46) - 1)]
_Steps = Annotated[int, Meta(ge=0, lt=1 << 62)]
Real = Annotated[float, Meta(ge=0)]
Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
SegmentName = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}-[0-9]{1,19}\Z")]
Hex128 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class FieldRecord(Struct, omit_defaults=True):
    shape: list[Count | None] | None = None
    dtype: Annotated[str, Meta(pattern=r"\A[a-z]+[0-9]*\Z")] | None = None
    mutable: bool = False
    stack_axis: int | None = None
    stack_size: Count | None = None
    compress: bool | Literal["small"] = False
    shared: bool = False

    @classmethod
    def of(cls, field: Field) -> "FieldRecord":
        shape = None if field.shape is None else list(field.shape)
        dtype = None if field.dtype is None else field.dtype.name
        return cls(
            shape, dtype, field.mutable, field.stack_axis, field.stack_size, field.compress, field.shared
        )

    def field(self) -> Field:
        return Field(**msgspec.structs.asdict(self))


class LayoutRecord(Struct):
    tree: dict[str, Any]
    fields: list[FieldRecord]
    # These follow from the fields. They are here for readers other than replaydb.
    row_bytes: Count
    offsets: list[int]
    in_heap: list[bool]


class SamplerRecord(Struct, frozen=True):
    alpha: Real
    beta: Real
    eps: Real


class Options(Struct, frozen=True):
    """The constructor's arguments that a store remembers."""

    capacity: Positive | None
    partition_capacity: Positive | list[tuple[int | str, Positive]] | None
    sampler: SamplerRecord | None
    keep: Positive | None
    declared: dict[str, FieldRecord]


class PartitionRecord(Struct, array_like=True, gc=False):
    name: int | str
    first: Count
    end: Count
    slots: Count
    heap_start: Count
    heap_end: Count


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
    window_priority: Real | None = None

    @property
    def rows(self) -> int:
        return sum(partition.end - partition.first for partition in self.partitions)


class Manifest(Struct):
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

    def segment_names(self) -> list[str]:
        """Those with log pieces; not the meta's."""
        return [f"{token}-{n}" for token, gaps in self.segments.items() for n in itertools.accumulate(gaps)]

    def file_names(self) -> list[str]:
        return self.segment_names() + ([self.meta] if self.meta else [])


class Identity(Struct):
    store: Hex128
    options: Options


def listed(names: Iterable[str]) -> dict[str, list[int]]:
    """Segment names, as `Manifest.segments` has them."""
    numbers: dict[str, list[int]] = {}
    for name in names:
        token, _, number = name.partition("-")
        numbers.setdefault(token, []).append(int(number))
    return {token: [b - a for a, b in itertools.pairwise([0, *sorted(ns)])] for token, ns in numbers.items()}


def declared_records(declared: Mapping[str, Field]) -> dict[str, FieldRecord]:
    return {name: FieldRecord.of(field) for name, field in declared.items()}


class _Version(Struct):
    format: int


class _Envelope(Struct, forbid_unknown_fields=True):
    format: int
    checksum: str
    body: msgspec.Raw


Body = TypeVar("Body", Manifest, Identity)


def _checksum(version: int, body: bytes) -> str:
    return xxh3_64_hexdigest(b"%d" % version + body)


def encode(body: Manifest | Identity) -> bytes:
    text = msgspec.json.encode(body)
    if len(text) >= MAX_BYTES - 100:
        raise CapacityError(f"the manifest would take {len(text):,} bytes; the limit is {MAX_BYTES:,}")
    return msgspec.json.encode(_Envelope(FORMAT, _checksum(FORMAT, text), msgspec.Raw(text)))


class NewerFormatError(StoreError):
    pass


class _DamagedOrNewerError(NewerFormatError, CorruptionError):
    """The version is higher, but the checksum fits this one: a flipped bit, or an edit."""


def decode(data: bytes, kind: type[Body], where: object) -> Body:
    try:
        version = msgspec.json.decode(data, type=_Version).format
        if version > FORMAT:
            raise _newer(data, version, where)
        envelope = msgspec.json.decode(data, type=_Envelope)
        if version != FORMAT or envelope.checksum != _checksum(version, bytes(envelope.body)):
            raise CorruptionError(f"{where} is damaged: it fails its checksum")
        return msgspec.json.decode(envelope.body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptionError(f"{where} is damaged: {error}") from None


def _newer(data: bytes, version: int, where: object) -> NewerFormatError:
    message = f"{where} has format version {version}, newer than this replaydb's ({FORMAT}): upgrade replaydb"
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
    except msgspec.DecodeError:
        return NewerFormatError(message)
    if envelope.checksum == _checksum(FORMAT, bytes(envelope.body)):
        return _DamagedOrNewerError(f"{message}. Its checksum fails, so it may instead be damaged")
    return NewerFormatError(message)


def read(path: Path, kind: type[Body]) -> Body:
    return decode(files.read(path, MAX_BYTES), kind, path)
