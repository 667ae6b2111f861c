"""From what the user named, and the options, to a stream of blocks."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from replaydb._store.remote.urls import remote_url, shown
from replaydb._values import as_flag
from replaydb.formats import _registry
from replaydb.formats._session import import_session
from replaydb.formats._shapes import common
from replaydb.formats._shapes.dataset import Dataset
from replaydb.formats._shapes.options import COMMON_OPTIONS, STEP_OPTIONS, Options
from replaydb.formats._shapes.reading import read_dataset
from replaydb.formats._source import Importer, Source
from replaydb.formats._steps import renamed_roles
from replaydb.formats._trees.opening import check_downloaded


@contextmanager
def open_source(
    source: str | os.PathLike[str], format: str | None, given: Mapping[str, Any]
) -> Iterator[Source]:
    if remote_url(source):
        raise ValueError(f"Cannot import straight from {shown(source)}. Download it to a folder first.")
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is nothing to import at {path}.")
    _registry.check_format(format)
    options = Options.checked(given)
    with import_session(), ExitStack() as stack:
        check_downloaded(path)
        importer = _registry.find_importer(path, format, given)
        if importer is None:
            _registry.check_is_no_store(path, format)
            raise _registry.unknown(path, format)
        opened = importer.open(path, **_own_options(importer, given, options))
        if isinstance(opened, Dataset):
            found = read_dataset(opened, options)
        else:
            if unfit := [name for name in STEP_OPTIONS if getattr(options, name)]:
                raise ValueError(f"The format {importer.name!r} has no option {unfit[0]!r}. Leave it out.")
            found = common.with_fields_chosen(stack.enter_context(opened), options)
            roles = {**(found.roles or {}), **renamed_roles(options.roles, options.rename)}
            found = dataclasses.replace(found, roles=roles)
        if options.rows is not None and not (importer.general and not given.get("episodes")):
            found = common.first_rows(found, options.rows)
        if options.standard_names:
            found = common.with_standard_names(found)
        yield found if options.partition is None else common.in_partition(found, options.partition)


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
