"""Opens a checkpoint: maps its segments, checks them, and rebuilds the buffer's state around them."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from replaydb._kernels.index.origins import check_origins
from replaydb._kernels.memory.pieces import tally
from replaydb._kernels.rule import StartRule
from replaydb._store.contents import Contents
from replaydb._store.disk.layout import IDENTITY
from replaydb._store.format import logs
from replaydb._store.format.fields import plan_of
from replaydb._store.format.manifest import Manifest, State
from replaydb._store.format.segment import Segment
from replaydb._store.journal import ORIGIN_BYTES, Journals
from replaydb._store.local.inventory import Inventory
from replaydb._store.local.kept import Summary
from replaydb.errors import CorruptionError

_READER_ATTEMPTS = 100


@dataclass
class Loaded:
    contents: Contents
    manifest: Manifest | None = None
    meta: bytes | None = None
    segments: list[Segment] = field(default_factory=list)


def load(directory: Inventory, number: int | None, verify: bool, scratch: Path | str) -> Loaded:
    """The given checkpoint, or the newest intact one; an empty buffer if the store never had any."""
    for _ in range(_READER_ATTEMPTS):
        loaded = _load_listed(directory, number, verify, scratch)
        if loaded is not None:
            return loaded
        directory.scan()
    raise TimeoutError(f"the writer of {directory.path} removes checkpoints faster than they can be opened")


def _load_listed(
    directory: Inventory, number: int | None, verify: bool, scratch: Path | str
) -> Loaded | None:
    """None if a live writer has moved on since the manifests were listed."""
    if number is None and directory.highest == 0:
        if directory.identity is None:
            raise CorruptionError(f"{directory.path / IDENTITY} is damaged, and the store has no checkpoint")
        contents = Contents(directory.identity.options, directory.identity.store, scratch)
        contents.configure(directory.identity.options)
        return Loaded(contents)

    loaded = None
    for manifest in directory.intact()[::-1] if number is None else [directory.require(number)]:
        try:
            loaded = load_checkpoint(directory, manifest, verify, scratch)
            break
        except CorruptionError as error:
            if not directory.manifest_path(manifest.number).exists():
                return None
            directory.damaged[manifest.number] = str(error)
    opened = loaded.manifest.number if loaded and loaded.manifest else 0
    passed_over = sorted(n for n in directory.damaged if n > opened and number in (None, n))
    if passed_over:
        if Inventory.of(directory.path).highest > directory.highest:
            return None
        problem = f"checkpoint {passed_over[-1]} cannot be opened: {directory.damaged[passed_over[-1]]}"
        if loaded is None:
            others = ", and no other is intact" if number is None else ""
            raise CorruptionError(
                f"{problem}{others}. `replaydb repair` copies what is intact to a new store"
            )
        warnings.warn(f"{problem}. Using the older checkpoint {opened} instead", RuntimeWarning, stacklevel=6)
    return loaded


def load_checkpoint(directory: Inventory, manifest: Manifest, verify: bool, scratch: Path | str) -> Loaded:
    # Mapping everything first leaves a live writer the least time to remove a file. A mapping outlives it.
    segments = [Segment.read(directory.segment_path(name)) for name in manifest.segment_names()]
    meta = read_meta(directory, manifest)
    where = directory.manifest_path(manifest.number)
    check_coverage(manifest.state, segments, where)
    contents = restore(manifest.state, scratch, where)
    place(contents, segments, verify, where)
    finish(contents, manifest.state, where)
    return Loaded(contents, manifest, meta, segments)


def finish(contents: Contents, state: State, where: object) -> None:
    """For what `restore` has given, once its logs have their bytes."""
    for kind in contents.journals.logs:
        contents.journals.replay(kind)
    try:
        for partition in contents.table.partitions:
            check_origins(partition)
        contents.configure(state.options)
        if state.window_priority is not None:
            contents.table.check_priority(state.window_priority)
    except (ValueError, CorruptionError) as error:
        raise CorruptionError(f"{where} is damaged: {error}") from None


def read_meta(directory: Inventory, manifest: Manifest | Summary) -> bytes | None:
    if manifest.meta is None:
        return None
    segment = Segment.read(directory.segment_path(manifest.meta))
    if [piece.log for piece in segment.pieces] != [logs.META]:
        raise CorruptionError(f"{segment.path} is damaged: it does not hold a checkpoint's meta")
    segment.verify(segment.pieces[0])
    return bytes(memoryview(segment.region(segment.pieces[0])))


def check_coverage(state: State, segments: Iterable[Segment], where: Path) -> None:
    """Before anything is allocated for them: the files hold every byte that the manifest claims."""
    try:
        spans = logs.needed_spans(state)
    except ValueError as error:
        raise CorruptionError(f"{where} is damaged: {error}") from None
    held = np.zeros_like(spans)
    if any(tally(segment.table, spans, held)[2] for segment in segments):
        raise CorruptionError(f"{where} is damaged: its segments hold bytes from after it")
    if (held[:, 0] < spans[:, 1] - spans[:, 0]).any():
        raise _lacks_bytes(where)


def _lacks_bytes(where: Path) -> CorruptionError:
    return CorruptionError(f"{where} is damaged: it needs bytes that its segments do not hold")


def restore(state: State, scratch: Path | str, where: object) -> Contents:
    """Everything but the logs' bytes, and what the journals hold."""
    contents = Contents(state.options, state.store, scratch)
    table, options = contents.table, state.options
    try:
        for record in options.declared.values():
            record.field()
        spans, defaults = logs.journal_spans(state), []
        if state.layout is not None:
            plan = plan_of(state.layout)
            defaults = [plan.default_record(group) for group in range(len(plan.group_widths))]
            for group, width in enumerate(plan.group_widths):
                start, end = spans.get(logs.log_number(group, logs.MUTABLE), (0, 0))
                if defaults[group] is None and width * state.rows > end - start:
                    raise ValueError("its journal is too short for its mutable fields")
            table.set_layout(plan.compile())
        start, end = spans.get(logs.ORIGINS, (0, 0))
        if ORIGIN_BYTES * sum(p.end - p.first for p in state.partitions if p.curation) > end - start:
            raise ValueError("its journal is too short for its origins")
        if (state.layout is None) != (not state.partitions):
            raise ValueError("it has rows without fields, or fields without rows")
        limits = dict(options.partition_capacity) if isinstance(options.partition_capacity, list) else {}
        default = options.partition_capacity if isinstance(options.partition_capacity, int) else None
        for saved in state.partitions:
            if saved.rows > (limits.get(saved.name, default) or saved.end):
                raise ValueError(f"partition {saved.name!r} is over its capacity")
            partition = table.restore(
                saved.name, saved.first, saved.end, saved.slots, saved.heap_start, saved.heap_end,
                options.sampler is not None, saved.curation,
            )  # fmt: skip
            for column, values in zip(partition.groups, defaults, strict=True):
                if column and values:
                    column.fill(values, saved.first, saved.end)
        if options.capacity and max(state.rows, sum(limits.values())) > options.capacity:
            raise ValueError("it is over its capacity")
        contents.journals = Journals(table, spans)
    except (ValueError, CorruptionError) as error:
        raise CorruptionError(f"{where} is damaged: {error}") from None
    contents.random_state, contents.lottery = state.random, state.lottery
    table.episodes, table.cuts = state.episodes, state.cuts
    table.drawn_rule = state.drawn_rule and StartRule(*state.drawn_rule, present=state.drawn_present)
    table.window_priority = state.window_priority
    return contents


def place(contents: Contents, segments: Iterable[Segment], verify: bool, where: Path) -> None:
    """Serves the logs from the files. Unless verified now, blocks are checked if and when a reader asks."""
    live = contents.logs()
    spans = logs.spans_of(live)
    for segment in segments:
        segment.mapped_pieces = segment.mapped_journal_pieces = len(segment.table)
        if verify:
            segment.verify_live(spans)
        segment.place(live, check_on_use=not verify)
    if any(log.gaps() for log in live.values()):  # Pieces that overlap can add up to enough bytes.
        raise _lacks_bytes(where)
