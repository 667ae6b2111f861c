"""Turns numbers, names and fields into short text, for the terminal and the report alike."""

import datetime

from replaydb._engine.episodes import Episode
from replaydb._wording import count as count
from replaydb._wording import printable as printable
from replaydb.schema import Field, has_default


def size(n_bytes: float) -> str:
    if n_bytes < 1000:
        return f"{n_bytes:.0f} B"
    for unit in ("kB", "MB", "GB", "TB", "PB"):  # noqa: B007
        n_bytes /= 1000
        if n_bytes < 999.5:
            break
    return f"{n_bytes:.3g} {unit}"


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:.4g}"  # adding zero turns -0 into 0


def moment(unix_seconds: float) -> str:
    return datetime.datetime.fromtimestamp(unix_seconds).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def state(episode: Episode) -> str:
    if not episode.ended:
        return "running"
    ending = "terminated" if episode.terminated else "truncated" if episode.finished else "ended"
    return ending if episode.complete else f"{ending}, partial"


def shape(field: Field) -> str:
    if not field.shape:
        return "scalar" if field.dtype != object else "any"
    return " x ".join("varies" if length is None else str(length) for length in field.shape)


def traits(field: Field) -> list[str]:
    found = []
    if field.stack_axis is not None:
        found.append(f"stacked on axis {field.stack_axis}")
    if field.compress:
        found.append("compressed")
    if field.mutable:
        found.append("mutable")
    if has_default(field):
        found.append("may be left out")
    if field.shared:
        found.append("shared by agents")
    return found
