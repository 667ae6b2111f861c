"""A sharded buffer's rows: reading them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._engine.engine import Name, Names
from replaydb._engine.selection import Selection, checked_request
from replaydb._kernels.table.streams import plain_name
from replaydb._values import as_count, as_flag, as_real
from replaydb.batch import Batch
from replaydb.distributed._ray import sampling
from replaydb.distributed._ray.batches import join
from replaydb.distributed._ray.client import Client
from replaydb.distributed._ray.group import Outdated
from replaydb.distributed._ray.ids import Ids, holders
from replaydb.distributed._ray.sampling import Measured, Reading, Request, shares_of
from replaydb.errors import NotEnoughRows
from replaydb.sampling.views.view import View

_SAMPLE_ATTEMPTS = 50


class ReadingClient(Client):
    def ids(self, partition: Name | None = None) -> Ids:
        """The live ids, oldest first within each partition."""
        partition = None if partition is None else plain_name(partition, "partition")
        self._trimmed()
        answers = self._group.all("ids", partition)
        self._seen = [summary for summary, _ in answers]
        ordered = [np.empty(0, np.int64)]
        for name in dict.fromkeys(name for _, held in answers for name in held):
            ids, times = map(
                np.concatenate, zip(*(held[name] for _, held in answers if name in held), strict=True)
            )
            ordered.append(ids[np.argsort(times, kind="stable")])
        return np.concatenate(ordered)

    def _fetch(self, method: str, ids: Ids, *args: Any) -> tuple[list[Any], NDArray[np.intp]]:
        """Each holder's answer, and where in the answers, end to end, each id is."""
        flat = ids.ravel()
        split = holders(flat, self.shards)
        answers = self._group.some(method, {shard: (flat[at], *args) for shard, at in split.items()})
        return list(answers.values()), np.argsort(np.concatenate([*split.values()])).reshape(ids.shape)

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The rows' priorities, as they were given."""
        row_ids = self._as_ids(ids)
        if self.sampler is None or not row_ids.size:
            return self._blank().priorities(row_ids)
        self._trim_own_writes()
        answers, order = self._fetch("priorities", row_ids)
        return np.asarray(np.concatenate(answers)[order])

    def get(self, ids: ArrayLike, *, fields: Names = None) -> Batch:
        """The rows with these ids. An evicted id is a `KeyError`."""
        row_ids, blank = self._as_ids(ids), self._blank()
        fields, _ = checked_request(fields, None)
        if not row_ids.size or not blank.fields:
            return blank.get(row_ids, fields=fields)
        selection = blank._reader.selection(fields)
        summaries = self._summaries()
        parts, order = self._fetch("get", row_ids, Reading(fields=fields))
        self._seen = summaries
        numbered, rows = all(shard.numbered for shard in summaries), sum(shard.rows for shard in summaries)
        return join(parts, order, selection, numbered, 1 / max(rows, 1))

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        partition: Name | None = None,
        mix: Literal["equal"] | Mapping[Any, float] | None = None,
        view: View | None = None,
        agent: Name | None = None,
        fields: Names = None,
        beta: float | None = None,
    ) -> Batch:
        """As `Buffer.sample`. Probabilities, weights and shares are those of the whole buffer."""
        size, reading = as_count(batch_size, "batch_size"), Reading(view, *checked_request(fields, agent))
        replace, reader = as_flag(replace, "replace"), self._blank()._reader
        selection = reader.selection(reading.fields, reading.agent)
        if view is not None:
            reader._check_view(view, selection)
        beta = None if beta is None else as_real(beta, "beta")
        beta = None if self.sampler is None else self.sampler.beta if beta is None else beta
        request = Request(size, replace, shares_of(partition, mix), beta, reading)
        for _ in range(_SAMPLE_ATTEMPTS):
            with suppress(Outdated):
                return self._sample_once(request, selection)
        raise NotEnoughRows("rows are evicted faster than a batch can be read: raise the capacity")

    def _measure(self, request: Request) -> tuple[list[Measured], int]:
        """Every shard's masses, after this handle's own writes have been trimmed; and the batch's ticket."""
        group, written = self._group, self._untrimmed
        asked = request.reading.view, None if request.shares is None else list(request.shares)
        if not written:
            measured = list(group.some("measure", {k: (*asked, k == 0) for k in range(self.shards)}).values())
            return measured, measured[0].ticket
        with self._ledgers.borrowed() as ledger:
            calls = {k: (mark, *asked, k == 0) for k, mark in enumerate(ledger.marks)}
            answers = group.some("survey_and_measure", calls)
            ledger.take({k: survey for k, (survey, _) in answers.items()})
            over = self._trim_by(ledger, written)
        measured = [found for _, found in answers.values()]
        return group.all("measure", *asked, False) if over else measured, measured[0].ticket

    def _sample_once(self, request: Request, selection: Selection) -> Batch:
        measured, ticket = self._measure(request)
        generator = np.random.default_rng([self._address.entropy, measured[0].summary.era, ticket])
        try:
            batch = sampling.sample(self._group, measured, request, selection, generator)
        except Exception:
            self._group.some("return_ticket", {0: (ticket,)})
            raise
        self._seen = [shard.summary for shard in measured]
        return batch
