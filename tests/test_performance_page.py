"""The performance page's list of rows where replaydb is behind agrees with the page's own tables."""

import re
from pathlib import Path

from benchmarks.results import LABELS, Result

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
COLUMNS = {label: name for name, label in LABELS.items()}
SCALES = {"ms": 1e-3, "µs": 1e-6, "KB": 1e3, "MB": 1e6, "GB": 1e9}


def tables(text):
    """Each as its header and its rows."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines())
        yield header, rows


def as_result(header, row):
    values, unit = {}, ""
    for label, cell in zip(header[1:], row[1:], strict=True):
        if figure := re.fullmatch(r"([\d,.]+)(?: (\S+))?", cell):
            unit = figure[2] or ""
            values[COLUMNS.get(label, label)] = float(figure[1].replace(",", "")) * SCALES.get(unit, 1)
    return Result(row[0], unit, values, higher_is_better=unit.endswith(("/s", "dB")) or "intact" in row[0])


def test_the_list_names_exactly_the_rows_where_a_peer_is_ahead():
    figures, lists = PAGE.read_text(encoding="utf-8").split("\n## Where replaydb is behind\n")
    behind = {row[0] for header, rows in tables(figures) for row in rows if as_result(header, row).behind()}
    listed = {
        title
        for header, rows in tables(lists)
        if header == ["Rows", "Ahead", "Why"]
        for row in rows
        for title in row[0].split("<br>")
    }
    assert behind
    assert listed == behind
