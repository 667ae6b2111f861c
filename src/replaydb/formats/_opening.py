"""From what the user named, and the options, to a stream of blocks."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaydb._kernels import GAP
from replaydb._store.disk.scratch import Scratch
from replaydb._values import as_flag
from replaydb.formats import _registry
from replaydb.formats._files import Files, Sources, named_paths
from replaydb.formats._session import import_session
from replaydb.formats._shapes import advice, common
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._shapes.home_made import SHAPE_OPTIONS
from replaydb.formats._shapes.layouts import with_run
from replaydb.formats._shapes.options import COMMON_OPTIONS, STEP_OPTIONS, Options
from replaydb.formats._shapes.reading import read_dataset
from replaydb.formats._source import SKIP_BAD, Block, FormatError, Importer, Source, warn_skipped
from replaydb.formats._steps import renamed_roles

_SPLIT = re.compile(r"(train|val|valid|validation|test|eval)(_eps)?")


class Opened(NamedTuple):
    source: Source
    format: str
    files: int
    counts_turns: bool  # `rows=` counts turns of all environments.
    advice: Callable[[], str]  # Options that may read it better, as a sentence to append; or nothing.


@contextmanager
def open_source(
    source: Sources, format: str | None, given: Mapping[str, Any], scratch: Callable[[], Scratch] = Scratch
) -> Iterator[Opened]:
    """Archives are unpacked into a folder from `scratch`."""
    named = named_paths(source)
    _registry.check_format(format)
    options = Options.checked(given)
    given = {
        n: own for n, own in given.items() if n not in SHAPE_OPTIONS or not (own is None or own is False)
    }
    files = Files(format, given, options.skip_bad, scratch)
    with files.cleanup, import_session(files.as_named), ExitStack() as stack:
        try:
            importer, paths = files.find(named)
            given = {**given, "episodes": True} if files.are_episodes else given
            found = _read(importer, paths, _own_options(importer, given, options), options, stack)
            if options.rows is not None and not (importer.general and not given.get("episodes")):
                found = common.first_rows(found, options.rows)
            if options.standard_names:
                found = common.with_standard_names(found)
            if options.partition is not None:
                found = common.in_partition(found, options.partition)
            is_unshaped = importer.general and given.keys().isdisjoint(SHAPE_OPTIONS)
            yield Opened(
                found,
                importer.name,
                len(paths),
                "axes" in given,
                lambda: advice.options_for(paths[0]) * is_unshaped,
            )
        except FormatError as error:
            error.args = (files.as_named(str(error)),)
            raise


def _own_options(importer: Importer, given: Mapping[str, Any], options: Options) -> dict[str, Any]:
    known = _registry.own_options(importer)
    own: dict[str, Any] = {}
    for name, value in given.items():
        if name in COMMON_OPTIONS:
            own |= {name: getattr(options, name)} if name in known else {}
        elif name in known:
            own[name] = as_flag(value, name) if isinstance(known[name].default, bool) else value
        else:
            names = ", ".join(dict.fromkeys([*known, *COMMON_OPTIONS]))
            raise ValueError(
                f"The format {importer.name!r} has no option {name!r}. Its options are: {names}."
            )
    return own


def _read(
    importer: Importer, paths: list[Path], own: Mapping[str, Any], options: Options, stack: ExitStack
) -> Source:
    try:
        opened = _each_opened(importer, paths, own, options.skip_bad)
        if all(isinstance(each, Dataset) for each in opened.values()):
            is_unshaped = importer.general and own.keys().isdisjoint(SHAPE_OPTIONS)
            return read_dataset(_joined(opened, importer.general), options, may_untangle=is_unshaped)
    except FormatError as error:
        if importer.general and len(paths) == 1:
            error.args = (f"{error}{advice.refusal_for(paths[0])}",)
        raise
    if unfit := [name for name in STEP_OPTIONS if getattr(options, name)]:
        raise ValueError(f"The format {importer.name!r} has no option {unfit[0]!r}. Leave it out.")
    found = common.with_fields_chosen(_chained(list(opened.values()), stack), options)
    return dataclasses.replace(
        found, roles={**(found.roles or {}), **renamed_roles(options.roles, options.rename)}
    )


def _each_opened(
    importer: Importer, paths: list[Path], own: Mapping[str, Any], skip_bad: bool
) -> dict[Path, Any]:
    if importer.together and (whole := importer.together(paths, **own)):
        return {paths[0]: whole}
    opened = {}
    for path in paths:
        try:
            opened[path] = importer.open(path, **own)
        except FormatError as error:
            if len(paths) == 1 or (path == paths[-1] and not opened):
                raise
            if not skip_bad:
                error.args = (f"{error} {SKIP_BAD}",)
                raise
            warn_skipped(path, error)
    return opened


def _joined(datasets: Mapping[Path, Dataset], is_general: bool) -> Dataset:
    """Files in folders that are named for splits go to partitions of those names."""
    first, *others = datasets.values()
    if not others:
        return first
    root = Path(os.path.commonpath([path.absolute() for path in datasets]))
    splits = [_split_of(path.absolute().relative_to(root)) for path in datasets]
    parts: list[Part] = []
    for (path, own), split in zip(datasets.items(), splits, strict=True):
        if own.reset_row != first.reset_row:
            raise FormatError(
                f"{path} pairs actions with observations in another way than the files before it."
            )
        parts += [with_run(part, _moving_to(split)) for part in own.parts] if all(splits) else own.parts
    metas = {str(path.absolute().relative_to(root)): own.meta for path, own in datasets.items() if own.meta}
    are_one = len({repr(meta) for meta in metas.values()}) <= 1
    return dataclasses.replace(
        first,
        parts=parts,
        meta=first.meta if are_one else {**first.meta, "files": metas},
        capacity=None,
        rows=sum(own.rows or 0 for own in datasets.values()) or None,
        ended_by="the end of a file" if is_general and first.ended_by == Dataset.ended_by else first.ended_by,
        of_many_files=True,
    )


def _split_of(path: Path) -> str | None:
    return next((found[1] for part in path.parts[:-1] if (found := _SPLIT.fullmatch(part))), None)


def _moving_to(partition: str | None) -> Callable[[Run], Run]:
    return lambda run: dataclasses.replace(run, partition=partition) if run.partition == 0 else run


def _chained(managers: Sequence[Any], stack: ExitStack) -> Source:
    """Several sources of blocks, of which only one is open at a time."""
    first: Source = stack.enter_context(managers[0])
    if len(managers) == 1:
        return first

    def blocks() -> Iterator[Block]:
        yield from first.blocks
        stack.close()
        for manager in managers[1:]:
            with manager as source:
                seen: set[Any] = set()
                yield from (_after_gap(block, seen) for block in source.blocks)

    return dataclasses.replace(first, blocks=blocks(), rows=None, capacity=None, partition_capacity=None)


def _after_gap(block: Block, seen: set[Any]) -> Block:
    marks = np.zeros(block.count, np.uint8) if block.marks is None else block.marks.copy()
    for row, key in enumerate(common.streams_of(block)):
        if key not in seen:
            seen.add(key)
            marks[row] = GAP
    return dataclasses.replace(block, marks=marks)
