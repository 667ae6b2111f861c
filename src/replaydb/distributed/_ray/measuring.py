"""What the shards held when one read asked. It asks once, so its counts agree with each other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from replaydb._engine.source import Name, Totals
from replaydb._kernels.rule import StartRule
from replaydb.distributed._ray.giving import Setbacks
from replaydb.distributed._ray.ledger import Overview
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.sorted_lists import Extent

Partitions = Sequence[Name | None]


class Measured(NamedTuple):
    """One shard's answer."""

    overview: Overview
    extents: dict[Name | None, Extent]
    tickets: int
    drawn_rule: StartRule | None
    setbacks: Setbacks


class Measures:
    """For one attempt at a read.

    Attributes:
        first: The first answers, which show the shards as the read found them.
        ticket: The read's number, if it has taken one. Shard 0 gives them out in turn, and a read's random
            numbers follow from its ticket. So the count of tickets is the whole buffer's random state.
    """

    def __init__(self, link: Link, on_ticket: Callable[[int, int], None] | None = None) -> None:
        """With `on_ticket(era, ticket)`, the first call to the shards takes a ticket too."""
        self._link, self._on_ticket = link, on_ticket
        self.first: list[Measured] = []
        self.ticket: int | None = None
        self._extents: dict[tuple[StartRule, Name | None], list[Extent]] = {}
        self._names: dict[StartRule, tuple[Name, ...]] = {}

    def extents(self, rule: StartRule, names: Partitions) -> list[list[Extent]]:
        """By partition, and then by shard."""
        if unknown := [name for name in names if (rule, name) not in self._extents]:
            self._keep(rule, unknown, self.ask(rule, unknown))
        return [self._extents[rule, name] for name in names]

    def totals(self, rule: StartRule, names: Partitions) -> list[Totals]:
        return [
            Totals(*map(sum, zip(*(extent.totals for extent in extents), strict=True)))
            for extents in self.extents(rule, names)
        ]

    def names(self, rule: StartRule) -> tuple[Name, ...]:
        """Every partition's, in the order in which the shards hold rows of them. It measures them too."""
        if rule not in self._names:
            answers = self.ask(rule, None)
            each = [
                (name, own) for shard in answers for name, own in shard.extents.items() if name is not None
            ]
            each.sort(key=lambda item: item[1].first == item[1].end)
            self._names[rule] = tuple(dict.fromkeys(name for name, _ in each))
            self._keep(rule, self._names[rule], answers)
        return self._names[rule]

    def forget(self, rule: StartRule, name: Name | None) -> None:
        del self._extents[rule, name]

    def _keep(self, rule: StartRule, names: Partitions, answers: list[Measured]) -> None:
        nothing = Extent()
        for name in names:
            self._extents.setdefault((rule, name), [shard.extents.get(name, nothing) for shard in answers])

    def ask(self, rule: StartRule, names: Partitions | None) -> list[Measured]:
        """This handle's own writes are trimmed first. Unless some must go, that takes no further call."""
        link, written = self._link, self._link.untrimmed
        on_ticket = self._on_ticket if self.ticket is None else None
        calls = {k: (rule, names, k == 0 and on_ticket is not None) for k in range(link.shards)}
        if not written:
            answers: list[Measured] = [*link.group.some("measure", calls).values()]
            self._note_ticket(answers[0], on_ticket)
        else:
            with link.ledgers.borrowed() as ledger:
                both = link.group.some("report_and_measure", {k: (ledger.marks[k], *calls[k]) for k in calls})
                answers = [measured for _, measured in both.values()]
                self._note_ticket(answers[0], on_ticket)
                ledger.take({k: report for k, (report, _) in both.items()})
                over = link.trim_by(ledger, written)
            if over:
                answers = link.group.all("measure", rule, names, False)
        self.first = self.first or answers
        return answers

    def _note_ticket(self, answer: Measured, on_ticket: Callable[[int, int], None] | None) -> None:
        if on_ticket is not None:
            self.ticket = answer.tickets
            on_ticket(answer.overview.era, answer.tickets)
