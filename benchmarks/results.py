"""What a benchmark reports: figures by contender, the targets they are held to, and their tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

OURS = "replaydb"
LIBRARIES = ("sb3", "cpprb", "tianshou", "torchrl")
ONE_THREAD = "1 thread"
# A column is replaydb in some setting, or is there for scale, or else is a peer.
OUR_COLUMNS = re.compile(rf"{OURS}|{ONE_THREAD}|small|plain calls|\d+ shards?")
FOR_SCALE = {"floor", "idle", "live rows", "first half"}
FOR_SCALE |= {"uniform", "oldest first", "none removed", "small buffer", "Window(16)"}  # Also replaydb.
LABELS = {
    "views": "NumPy (views)",
    "memmap": "np.memmap",
    "mapped": "TorchRL (mapped)",
    "numpy": "NumPy",
    "sb3": "SB3",
    "tianshou": "Tianshou",
    "torchrl": "TorchRL",
    "reverb": "Reverb",
    "reverb_packed": "Reverb (packed)",
    "ring": "Hand-written ring",
    "flashbax": "Flashbax",
    "flashbax_once": "Flashbax (no next_obs)",
    "floor": "Floor",
}


@dataclass(frozen=True)
class Verdict:
    """A target in words, and whether it was met (None: there is no goal, or a figure is missing)."""

    text: str
    met: bool | None


@dataclass(frozen=True)
class Ratio:
    """replaydb is to be `at_least` times as good as the best of `against`. None only shows the ratio."""

    against: Sequence[str]
    at_least: float | None = None
    column: str = OURS

    def judge(self, result: Result) -> Verdict | None:
        rivals = {name: result.values[name] for name in self.against if name in result.values}
        if not rivals or self.column not in result.values:
            return None
        best = (max if result.higher_is_better else min)(rivals, key=rivals.__getitem__)
        ratio = result.ratio(self.column, best)
        text = f"{self.column}: " * (self.column != OURS) + f"{number(ratio)}x {label(best)}"
        if self.at_least is None:
            return Verdict(text, None)
        # With a rival left out, the best one is unknown, so a win proves nothing.
        met = bool(ratio >= self.at_least)
        undecided = met and len(rivals) < len(self.against)
        return Verdict(f"{text} (target {self.at_least:g}x)", None if undecided else met)


@dataclass(frozen=True)
class AtMost:
    """replaydb's own figure is to be at most `limit`, in the result's unit."""

    limit: float
    column: str = OURS

    def judge(self, result: Result) -> Verdict | None:
        if self.column not in result.values:
            return None
        met = bool(result.values[self.column] <= self.limit)
        return Verdict(f"at most {quantity(self.limit, result.unit)}", met)


@dataclass
class Result:
    """One table row. `unit` is "s" or "B" (scaled when shown), or any other word, such as "rows/s"."""

    title: str
    unit: str
    values: dict[str, float]
    targets: Sequence[Ratio | AtMost] = field(default_factory=tuple)
    higher_is_better: bool = False
    note: str = ""

    def verdicts(self) -> list[Verdict]:
        return [verdict for target in self.targets if (verdict := target.judge(self))]

    def behind(self) -> dict[str, dict[str, float]]:
        """replaydb's columns that a peer beats, target or no target, with their ratio to each such peer."""
        ours = [name for name in self.values if OUR_COLUMNS.fullmatch(name)]
        peers = [name for name in self.values if name not in ours and name not in FOR_SCALE]
        ahead = {own: {peer: ratio for peer in peers if (ratio := self.ratio(own, peer)) < 1} for own in ours}
        return {own: ratios for own, ratios in ahead.items() if ratios}

    def ratio(self, column: str, rival: str) -> float:
        """How many times as good `column` is. Below 1, it is behind."""
        good, bad = self.values[rival], self.values[column]
        if self.higher_is_better:
            good, bad = bad, good
        return good / bad if bad else float("inf") if good else 1.0

    def as_json(self) -> dict[str, Any]:
        values = {name: float(value) for name, value in self.values.items()}
        targets = [asdict(verdict) for verdict in self.verdicts()]
        return {**asdict(self), "values": values, "targets": targets, "behind": self.behind()}


def label(name: str) -> str:
    return LABELS.get(name, name)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def quantity(value: float, unit: str) -> str:
    scales = {
        "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")],
        "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "KB"), (1, "B")],
    }.get(unit, [(1, unit)])
    scale, name = next((step for step in scales if abs(value) >= step[0]), scales[-1])
    return f"{number(value / scale)} {name}".strip()


def shortfalls(result: Result) -> Iterator[str]:
    """A line for each of replaydb's columns that is behind, such as "add: 0.8x NumPy, 0.9x SB3"."""
    for column, ratios in result.behind().items():
        peers = ", ".join(f"{number(ratios[peer])}x {label(peer)}" for peer in sorted(ratios, key=ratios.get))
        yield f"{result.title}{f' ({column})' * (column != OURS)}: {peers}"


def markdown(results: Iterable[Result]) -> str:
    """One table with a column for each contender, followed by the rows' notes."""
    results = list(results)
    seen = dict.fromkeys(name for result in results for name in result.values)
    known = [name for name in (OURS, ONE_THREAD, "numpy", "views", *LIBRARIES) if name in seen]
    names = known + sorted((name for name in seen if name not in known), key=lambda name: name == "floor")
    lines = [["", *map(label, names), "Ratio and target"], ["---", *["--:"] * len(names), "---"]]
    outcome = {True: ": met", False: ": **missed**", None: ""}
    for result in results:
        cells = [quantity(result.values[n], result.unit) if n in result.values else "" for n in names]
        verdicts = "; ".join(verdict.text + outcome[verdict.met] for verdict in result.verdicts())
        lines.append([result.title, *cells, verdicts])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    notes = "\n".join(f"- {result.title}: {result.note}" for result in results if result.note)
    return f"{table}\n\n{notes}".strip()
