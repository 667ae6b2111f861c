"""Draws the README's chart from the benchmark's results: `python -m benchmarks.chart`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure

from benchmarks.harness import RESULTS
from benchmarks.results import LIBRARIES, ONE_THREAD, OUR_COLUMNS, OURS, label, quantity

# (section, row, heading)
PANELS = (
    ("basics", "add", "Add one transition"),
    ("sampling", "One step of 1,024 environments", "Add a step of 1,024 environments"),
    ("basics", "sample(256)", "Sample 256"),
    ("sampling", "Prioritized sample and update of 256", "Prioritized: sample and update 256"),
    ("sampling", "3-step sample of 256", "Sample 256 with 3-step returns"),
    ("large_pixels", "Pong: sample(32) of 1,000,000", "Sample 32 Atari stacks (Pong)"),
    ("checkpoints", "First save of all rows, from memory", "First save: every row"),
    ("checkpoints", "Save, blocking", "Later save: 1% new rows"),
    ("checkpoints", "Load, reading every byte", "Load"),
)
INK, MUTED, ACCENT, GREY = "#1f2328", "#59636e", "#0969da", "#c4ccd4"


def draw_panel(axes: Any, heading: str, values: dict[str, float]) -> None:
    # A library that was run in two ways is drawn at its quicker.
    values = {**values, "numpy": min(values.get(name, float("inf")) for name in ("numpy", "views"))}
    names = sorted(values.keys() & {OURS, ONE_THREAD, "numpy", *LIBRARIES}, key=values.__getitem__)
    times = [values[name] for name in names]
    # One very slow bar is cut short, so that the others can still be told apart.
    longest = min(times[-1], 3 * times[-2])
    for place, (name, time) in enumerate(zip(names, times, strict=True)):
        is_ours = OUR_COLUMNS.fullmatch(name)
        style = {"color": ACCENT, "weight": "bold"} if is_ours else {"color": INK}
        length = min(time, longest) / longest
        axes.barh(place, length, height=0.64, color=ACCENT if is_ours else GREY)
        axes.text(-0.03, place, label(name), ha="right", va="center", **style)
        axes.text(length + 0.025, place, quantity(time, "s"), va="center", **style)
        if time > longest:
            axes.plot([0.88, 0.92], [place + 0.4, place - 0.4], color="white", linewidth=3)
    axes.text(-0.42, -1.15, heading, color=INK, weight="bold", size=11, va="center")
    axes.set(xlim=(-0.42, 1.36), ylim=(5.6, -1.6))
    axes.axis("off")


@click.command()
@click.option("--results", type=click.Path(exists=True, path_type=Path), default=RESULTS)
@click.option("--output", type=click.Path(path_type=Path), default="docs/images/benchmark.png")
def main(results: Path, output: Path) -> None:
    """Draw the chart from a run of `python -m benchmarks basics sampling large_pixels checkpoints`."""
    report = json.loads(results.read_text())
    figure = Figure(figsize=(11, 7.4), facecolor="white")
    figure.subplots_adjust(left=0.02, right=0.99, top=0.98, bottom=0.09, wspace=0.06, hspace=0.1)
    for axes, (section, title, heading) in zip(figure.subplots(3, 3).flat, PANELS, strict=True):
        rows = {row["title"]: row["values"] for row in report["sections"].get(section, [])}
        if title not in rows:
            raise click.ClickException(f"{results} lacks {title!r}. Run `python -m benchmarks {section}`.")
        values = rows[title]
        if heading == "Load":  # Mapped files save no snapshot, but they do load, and more quickly.
            values["torchrl"] = min(values["torchrl"], values["mapped"])
        draw_panel(axes, heading, values)
    machine = report["machine"]
    caption = (
        "Median time; shorter is better. A million transitions. NumPy is the quickest hand-written ring. "
        f"{machine['cpu']}, {machine['cores']} cores.\n"
        "Atari: replaydb holds a million compressed steps, and decodes on every core or on 1 thread; "
        "the others hold 500 MB of raw frames.\n"
        "Only replaydb waits until its save is on the disk. Its load verifies every byte."
    )
    figure.text(0.02, 0.02, caption, color=MUTED, size=8.5, linespacing=1.5)
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=150)
    click.echo(output)


if __name__ == "__main__":
    main()
