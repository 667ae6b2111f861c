"""A draw by mass or by recency, with its read. It is worked out once, and may serve many batches."""

from collections.abc import Sequence

import numpy as np

from replaydb._attrs import RowAttrs
from replaydb._engine.plans.reading import Reading
from replaydb._engine.plans.rows import TableRows
from replaydb._engine.source import Name, Shares
from replaydb._kernels.index.origins import to_episodes, to_ids
from replaydb._kernels.index.pools import all_pools, some_pools
from replaydb._kernels.read.draw import Drawer
from replaydb._kernels.read.gather import gather_named
from replaydb._kernels.refusals import no_partition
from replaydb._kernels.rule import StartRule
from replaydb._kernels.table.partition import Partition
from replaydb._store.contents import Contents
from replaydb._warnings import warn
from replaydb.batch import Batch

Recency = tuple[int, float]


class Context:
    """What all of one table's draws have in common."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.table, self.rows = contents, contents.table, TableRows(contents.table)
        self.known_names: tuple[Name, ...] = ()
        self._warned_of_cuts = False

    def names(self) -> tuple[Name, ...]:
        """The partitions' names, by index. Batches share the tuple."""
        if len(self.known_names) != len(self.table.partitions):
            self.known_names += tuple(each.name for each in self.table.partitions[len(self.known_names) :])
        return self.known_names

    def filled(self, names: Sequence[Name]) -> list[Partition]:
        partitions = list(map(self.table.by_name.get, names))
        if not all(partitions):
            name = next(name for name, partition in zip(names, partitions, strict=True) if not partition)
            state = "empty" if name in self.table.by_name else "unknown"
            raise no_partition(name, state, [each.name for each in self.table.partitions if each])
        return partitions  # type: ignore[return-value]

    def for_users(self, batch: Batch, with_attrs: bool = True) -> Batch:
        """A batch that was read at places of a curated table gets its ids and attrs."""
        table, attrs, places = self.table, self.contents.journals.attrs, batch.ids
        if attrs.names and with_attrs:
            batch.attrs = RowAttrs(attrs.names, attrs.of(to_episodes(table, places)), places.shape)
        batch.ids = to_ids(table, places)
        if batch.step_ids is not None:
            batch.step_ids = to_ids(table, np.ascontiguousarray(batch.step_ids))
        return batch

    def warn_of_many_cuts(self) -> None:
        """For a view of several steps."""
        cuts = self.table.cuts
        if self._warned_of_cuts or 2 * cuts <= self.table.size:
            return
        if 2 * cuts > (added := self.contents.rows_added()):
            self._warned_of_cuts = True
            warn(
                f"{cuts:,} of {added:,} rows cut their episode, because a field such as obs differed from "
                "the previous row's next_obs, so a view of several steps will see short runs. If several "
                "environments are interleaved, give each its own stream="
            )


class Draw:
    def __init__(
        self, context: Context, reading: Reading, rule: StartRule, shares: Shares, recency: Recency | None,
        beta: float | None,
    ) -> None:  # fmt: skip
        """`beta` is the sampler's own. Where all rows are alike there are no weights in any case."""
        self._context, self._table, self._contents = context, context.table, context.contents
        self._reading, self._flat, self._ragged = reading, reading.flat, reading.selection.ragged
        self._rule, (self._names, self._fractions, self._equally) = rule, shares
        self._recency, self._beta = recency, beta
        self._has_weights = recency is not None or beta is not None

    def batch(self, size: int, replace: bool, beta: float | None, drawer: Drawer | None = None) -> Batch:
        """Hold the lock. One that fails takes back the numbers that the draw used."""
        table, context = self._table, self._context
        if drawer is None:
            drawer = self._contents.drawer
        if self._names is None:
            pools = all_pools(table, self._rule)
        else:
            pools = some_pools(context.filled(self._names), self._rule, self._fractions)
        if beta is None or not self._has_weights:
            beta = self._beta
        mark = drawer.mark(table, replace)
        try:
            ids, chances, weights = drawer.draw(
                table, pools, size, replace, beta, self._equally, self._recency
            )
            names = (
                context.known_names if len(context.known_names) == len(table.partitions) else context.names()
            )
            if self._flat is not None:
                batch = Batch(gather_named(table, self._flat, ids), ids, names, chances, weights)
            else:
                if table.cuts and self._reading.is_multi_step:
                    context.warn_of_many_cuts()
                fields, attributes = self._reading.read(context.rows, ids, drawer.generator, False)
                batch = Batch(fields, ids, names, chances, weights, self._ragged, attributes)
            return context.for_users(batch) if table.is_curated else batch
        except BaseException:
            drawer.undo(table, mark)
            raise
