"""The owner's side of one connection's reads. No user's code from that process runs here.

A read that does run some takes several calls, between `begin` and `end`, with no lock held in between. It
borrows the buffer's random state, and the buffer jumps far ahead, so that nobody else gets the same numbers.
If nobody has drawn by the end, the buffer goes on from where the read left off, as if it had made it itself.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from replaydb._engine.plans.steps import MissingSteps
from replaydb._engine.source import Ids, Outdated
from replaydb._kernels.rule import StartRule
from replaydb.batch import Batch
from replaydb.distributed._processes.messages import RandomState, random_state, set_random_state
from replaydb.distributed._processes.orders import Order, request_of
from replaydb.distributed._processes.owner import Owner
from replaydb.errors import StateError
from replaydb.sampling import pipeline

_JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # The period over the golden ratio, as NumPy's `jumped` has it.

# Their answers hold whatever other rows come or go. The rest count rows, or go by position.
_BY_ID = frozenset(("read", "draw", "steps", "places", "priorities", "are_starts", "id_ends", "stamp"))

Seen = tuple[int, int]  # How many rows had been added, and how many were held.
Mark = tuple[RandomState, StartRule | None, RandomState]  # What `begin` found, and the state that it left.


class Reads:
    def __init__(self, owner: Owner) -> None:
        self._owner, self._engine, self._reader = owner, owner.engine, owner.engine.reader
        self._borrowed = np.random.Generator(np.random.PCG64(0))

    def sample(self, order: Order) -> Batch | None:
        """The whole of a read that runs no user's code. None if the rate limit holds it back."""
        request, pacing = request_of(order)[0], self._owner.pacing
        with self._engine.lock:
            if not pacing.admit_sample(request.size):
                return None
            try:
                return pipeline.sample(self._reader, request, self._owner.sampler)
            except BaseException:
                pacing.uncount_sample(request.size)
                raise

    def begin(
        self, seconds: float, thread: int | None, order: Order | None, lend: bool
    ) -> tuple[Batch | None, Any]:
        """Keeps new rows out for up to `seconds`, and draws the order if there is one."""
        owner = self._owner
        while True:
            with self._engine.lock:
                if not seconds:
                    return self._begin(order, lend)
                if not owner.pause.is_on or owner.pause.holder is self:
                    owner.begin_pause(self, seconds, thread)
                    try:
                        return self._begin(order, lend)
                    except BaseException:
                        owner.end_pause(self)
                        raise
            owner.pause.wait(self)

    def _begin(self, order: Order | None, lend: bool) -> tuple[Batch | None, Any]:
        reader, batch, queued = self._reader, None, None
        rng: Any = self._engine.contents.drawer.generator
        found = random_state(rng), self._engine.table.drawn_rule
        if order is not None:
            request, plan = request_of(order)
            sampler = pipeline.sampler_for(reader, request, self._owner.sampler)
            reading = reader.prepare(plan)
            batch, queued = pipeline.attempt(
                reader, lambda rng: pipeline.start(reader, request, sampler, reading, rng)
            )
        if not lend:
            return batch, (queued, (*found, random_state(rng)), None, None)
        lent = random_state(rng)
        rng.bit_generator.advance(_JUMP)
        return batch, (queued, (*found, random_state(rng)), self._seen(), lent)

    def end(self, mark: Mark, succeeded: bool, state: RandomState | None, paused: bool) -> None:
        """`state` is what has become of the one that was lent."""
        found, drawn_rule, left = mark
        with self._engine.lock:
            if paused:
                self._owner.end_pause(self)
            rng = self._engine.contents.drawer.generator
            if random_state(rng) != left:
                return
            if not succeeded:
                state, self._engine.table.drawn_rule = found, drawn_rule
            if state is not None:
                set_random_state(rng, state)

    def abandon(self) -> None:
        """For a connection that has gone."""
        with suppress(StateError), self._engine.lock:
            self._owner.end_pause(self)

    def _seen(self) -> Seen:
        return self._engine.contents.rows_added(), len(self._engine)

    def ask(self, seen: Seen | None, name: str, arguments: tuple[Any, ...]) -> Any:
        """One of `Source`'s calls. `seen` is from `begin`, if it is part of such a read."""
        with self._engine.lock:
            if seen is not None and name not in _BY_ID and seen != self._seen():
                raise Outdated
            try:
                return getattr(self._reader, name)(*arguments)
            except (KeyError, IndexError, MissingSteps):
                # Positions were checked in the caller, so one is too high only if the queue has moved.
                if seen is not None and (name == "oldest" or seen != self._seen()):
                    raise Outdated from None
                raise

    def fetch(
        self, seen: Seen | None, name: str, arguments: tuple[Any, ...], state: RandomState | None
    ) -> tuple[Batch, RandomState | None]:
        """`ask`, for the calls that take random numbers and return a batch."""
        if state is None:
            return self.ask(seen, name, (*arguments, None)), None
        set_random_state(self._borrowed, state)
        return self.ask(seen, name, (*arguments, self._borrowed)), random_state(self._borrowed)

    def give(self, ids: Ids, rule: StartRule) -> None:
        """A read that is being repeated goes first, or a quicker learner could starve it."""
        while True:
            self._owner.pause.wait(self)
            with self._engine.lock:
                if not self._owner.pause.is_on or self._owner.pause.holder is self:
                    self._reader.give(ids, rule)
                    return
