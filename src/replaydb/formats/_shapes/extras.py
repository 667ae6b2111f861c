"""Arrays that have no row for each step: they become their episodes' attrs, or else go to meta."""

from collections.abc import Collection, Mapping
from typing import Any

from replaydb.formats._columns import nest
from replaydb.formats._shapes.dataset import Attrs
from replaydb.formats._shapes.survey import Fit, Loaded
from replaydb.formats._source import warn
from replaydb.formats._table import METADATA
from replaydb.formats._table_attrs import EPISODE_COLUMN
from replaydb.formats._trees.array import plain

_META_BYTES = 256 << 20
_ATTR_BYTES = 1 << 20


class Extras:
    """`meta` fills as the runs are read."""

    def __init__(self, meta: Mapping[str, Any], fields: Collection[str], of_many_files: bool) -> None:
        self._of_many_files = of_many_files
        self.meta, self._fields = dict(meta), fields
        self._values: dict[str, Any] = {}
        self._room = _META_BYTES

    def attrs_of(self, loaded: Loaded) -> dict[int, Attrs]:
        """By the number of each episode in the run."""
        given, is_episode = loaded.run.attrs, isinstance(loaded.run.ends, str)
        attrs = {
            k: dict(own) for k, own in (given.items() if isinstance(given, Mapping) else enumerate(given))
        }
        is_own_file = self._of_many_files and loaded.ends is None and EPISODE_COLUMN not in loaded.arrays
        for name, array in loaded.arrays.items():
            if name in self._fields or (loaded.columns[name].fit != Fit.OTHER and array.nbytes > _ATTR_BYTES):
                continue
            if is_episode and array.nbytes > _ATTR_BYTES:
                warn(f"{name!r} was left out: it has no row for each step, and is too large for an attr.")
            elif is_episode or (is_own_file and array.nbytes <= _ATTR_BYTES):
                attrs.setdefault(0, {})[name.removeprefix(METADATA)] = array.whole()
                if array.length == loaded.count - 1 > 1:
                    warn(f"{name!r} has a row fewer than there are steps, so it went to the episodes' attrs.")
            elif (
                loaded.ends is not None
                and array.length == len(loaded.ends)
                and array.row_bytes <= _ATTR_BYTES
            ):
                for k, value in enumerate(array.whole()):
                    attrs.setdefault(k, {})[name] = plain(value)
            else:
                self._keep(loaded, name)
        return {k: own for k, own in attrs.items() if own}

    def _keep(self, loaded: Loaded, name: str) -> None:
        array, key = loaded.arrays[name], name.removeprefix(METADATA)
        if array.nbytes > self._room:
            warn(
                f"{name!r} in {loaded.name} was left out: it has no row for each step, and is too large for "
                "meta."
            )
        elif key not in self._values:
            self._room -= array.nbytes
            self._values[key] = array.whole()
            self.meta["metadata"] = nest(self._values)
            if array.shape and name == key:
                warn(
                    f"{name!r} in {loaded.name} has {array.length:,} rows, not {loaded.count:,}, so it went "
                    "to the store's meta."
                )
