"""Joins a draw, a view and a selection of fields into a batch. Callers hold the table's lock."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.index.pools import all_pools, some_pools
from replaydb._kernels.read.gather import gather, gather_named
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.streams import plain_name
from replaydb._store.contents import Contents
from replaydb._values import as_real
from replaydb.batch import Batch
from replaydb.errors import NotEnoughRows
from replaydb.sampling.selection import Selection, checked_request
from replaydb.sampling.view import View

_KEPT_SELECTIONS = 64


class Reader:
    def __init__(self, contents: Contents) -> None:
        self._contents, self._table = contents, contents.table
        self._selections: dict[object, Selection] = {}
        self._names: tuple[int | str, ...] = ()
        self._warned_of_cuts = False

    def selection(self, fields: Any = None, agent: Any = None) -> Selection:
        key = None if fields is None and agent is None else checked_request(fields, agent)
        selection = self._selections.get(key)
        if selection is None:
            if self._table.layout is None:
                raise NotEnoughRows("the buffer is empty: add rows before sampling")
            if len(self._selections) == _KEPT_SELECTIONS:
                self._selections.clear()
            selection = self._selections[key] = Selection(self._table.layout, *(key or (None, None)))
        return selection

    def names(self) -> tuple[int | str, ...]:
        """The partitions' names, by index."""
        if len(self._names) != len(self._table.partitions):
            self._names += tuple(partition.name for partition in self._table.partitions[len(self._names) :])
        return self._names

    def get(self, ids: NDArray[np.int64], fields: Any, *, check: bool = False) -> Batch:
        if self._table.layout is None:
            gather(self._table, [], ids)  # Raises for any id.
            return Batch({}, ids)
        selection = self.selection(fields)
        values = selection.assemble(gather(self._table, selection.columns, ids, False, check), ids.shape)
        return Batch(values, ids, self.names(), 1 / max(self._table.size, 1), None, selection.ragged)

    def plain(self, size: int, replace: bool) -> Batch:
        """`sample` with no options, in as few steps as possible."""
        table, contents, selection = self._table, self._contents, self._selections.get(None)
        if selection is None or selection.flat is None or len(self._names) != len(table.partitions):
            return self.sample(size, replace, None, None, None, None, None, None)
        sampler = contents.options.sampler
        ids, probabilities, weights = contents.drawer.draw(
            table, all_pools(table, None), size, replace, sampler.beta if sampler else None
        )
        return Batch(gather_named(table, selection.flat, ids), ids, self._names, probabilities, weights)

    def sample(
        self,
        size: int,
        replace: bool,
        partition: Any,
        mix: Any,
        view: Any,
        agent: Any,
        fields: Any,
        beta: Any,
    ) -> Batch:
        table, drawer, sampler = self._table, self._contents.drawer, self._contents.options.sampler
        selection = self.selection(fields, agent)
        if beta is not None:
            beta = as_real(beta, "beta")
        beta = None if sampler is None else sampler.beta if beta is None else beta
        if view is not None:
            self._check_view(view, selection)
        window = None if view is None else view._window()
        equally = isinstance(mix, str) and mix == "equal"
        if partition is None and (mix is None or equally):
            pools = all_pools(table, window)
        else:
            members, shares = self._restricted(partition, mix)
            pools = some_pools(members, window, shares)

        ids, probabilities, weights = drawer.draw(table, pools, size, replace, beta, equally)
        if view is None:
            values = selection.assemble(gather(table, selection.columns, ids), (size,))
            return Batch(values, ids, self.names(), probabilities, weights, selection.ragged)
        built = view._build(table, selection, ids, drawer.generator)
        values = selection.assemble(built.values, built.lead)
        batch = Batch(values, ids, self.names(), probabilities, weights, selection.ragged)
        for name, value in built.attributes.items():
            setattr(batch, name, value)
        return batch

    def _check_view(self, view: Any, selection: Selection) -> None:
        if not isinstance(view, View):
            raise TypeError(f"view is rdb.NStep(...), rdb.Window(...) or rdb.Hindsight(...), not {view!r}")
        view._check(selection)
        cuts = self._table.cuts
        if cuts and 2 * cuts > self._table.size and not self._warned_of_cuts and view._is_multi_step():
            added = sum(partition.end for partition in self._table.partitions)
            if 2 * cuts > added:
                self._warned_of_cuts = True
                warnings.warn(
                    f"{cuts:,} of {added:,} rows cut their episode, because a field such as obs differed "
                    f"from the previous row's next_obs, so {type(view).__name__} will see short runs. "
                    "If several environments are interleaved, give each its own stream=",
                    RuntimeWarning,
                    stacklevel=4,
                )

    def _restricted(self, partition: Any, mix: Any) -> tuple[list[Partition], list[float] | None]:
        """The partitions to draw from, and their shares of the batch."""
        if partition is not None and mix is not None:
            raise ValueError("pass partition= or mix=, not both")
        if partition is not None:
            return [self._named(partition)], None
        if not isinstance(mix, Mapping):
            raise ValueError(f'mix is "equal" or a dict of shares by partition, not {mix!r}')
        shares = {
            plain_name(name, "partition"): as_real(share, f"the share of partition {name!r}")
            for name, share in mix.items()
        }
        if len(shares) < len(mix):
            raise ValueError(f"mix names a partition twice: {dict(mix)}")
        largest = max(shares.values(), default=0)
        if largest == 0:
            raise ValueError(f"the shares in mix are all zero: {dict(mix)}")
        members = [self._named(name) for name, share in shares.items() if share]
        scaled = [share / largest for share in shares.values() if share]
        total = math.fsum(scaled)
        return members, [share / total for share in scaled]

    def _named(self, name: Any) -> Partition:
        partition = self._table.by_name.get(plain_name(name, "partition"))
        if partition is None or not len(partition):
            filled = [p.name for p in self._table.partitions if len(p)]
            listed = f"{filled[:20]}{' and more' if len(filled) > 20 else ''}"
            state = "unknown" if partition is None else "empty"
            raise NotEnoughRows(f"partition {name!r} is {state}; those with rows are {listed}")
        return partition
