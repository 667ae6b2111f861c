"""Reads a store into the values that the page's template shows."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import Episode
from replaydb.buffer import Buffer, engine_of
from replaydb.cli._episodes import as_saved
from replaydb.cli._info import how_rows_went, loaded_number, meta_lines
from replaydb.cli._report import _attrs
from replaydb.cli._report import _charts as charts
from replaydb.cli._report import _pictures as pictures
from replaydb.cli._report._episodes import Outcomes, outcomes
from replaydb.cli._report._values import as_floats, measure
from replaydb.formats._columns import read_flat, row_number
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.schema import is_ragged

_VALUES_PER_SAMPLED_ROW = 25  # wider rows, such as images, are sampled more thinly
_EPISODE_ROWS_PER_SAMPLED_ROW = 4
_BLOCK_VALUES = 2**19
_MOST_HISTOGRAMS = 60
_MOST_PICTURED_FIELDS = 6
_STRIPS, _STRIP_FRAMES, _CLOUDS = 3, 8, 4

Section = dict[str, Any]


def gather(buf: Buffer, sample: int | None, progress: Callable[[int, int], None]) -> Section:
    """`sample` is how many rows the histograms read; `None` reads them all."""
    ids = buf.ids()
    steps = len(buf.fields) + 2
    fields = []
    for done, name in enumerate(buf.fields):
        progress(done, steps)
        fields.append(_field(buf, name, ids, sample, draw=done < _MOST_HISTOGRAMS))
    progress(steps - 2, steps)
    episodes = as_saved(buf)
    found = outcomes(buf, episodes, sample and sample * _EPISODE_ROWS_PER_SAMPLED_ROW)
    largest_first = sorted(buf.partitions, key=buf.partitions.__getitem__, reverse=True)
    colours = dict(zip(largest_first, charts.COLOURS, strict=False))
    progress(steps - 1, steps)
    # `next_x` would show the same pictures as `x`.
    following = tuple(f"{name}/" for name in (buf.roles.get("next") or {}).values())
    pictured = [name for name in buf.fields if not f"{name}/".startswith(following)]
    framed = [name for name in pictured if pictures.is_frames(buf.fields[name])]
    clouded = [name for name in pictured if pictures.is_cloud(buf.fields[name])]
    return {
        "stats": buf.stats(),
        "rows": len(buf),
        "capacity": buf.capacity,
        "sampler": engine_of(buf).contents.options.sampler,
        "sampling": _sampling(buf.sampler),
        "fields": fields,
        "raw_row_bytes": sum(field["row_bytes"] or 0 for field in fields),
        "partitions": _partitions(buf, largest_first, colours, found),
        "episodes": _episodes(found, colours, len(largest_first)),
        "how_rows_went": how_rows_went(buf),
        "attrs": _attrs.section(episodes),
        "priorities": _priorities(buf, ids, sample),
        "frames": [_strips(buf, name, episodes) for name in framed[:_MOST_PICTURED_FIELDS] if episodes],
        "clouds": [_clouds(buf, name, ids) for name in clouded[:_MOST_PICTURED_FIELDS] if len(ids)],
        "checkpoint": loaded_number(buf),
        "checkpoints": buf.checkpoints[::-1],
        "meta": meta_lines(buf.meta),
    }


def _choose(ids: NDArray[np.int64], n: int | None) -> NDArray[np.int64]:
    """`n` rows, all equally likely whatever their priorities, in the order in which they lie on disk."""
    if n is None or n >= len(ids):
        return ids
    return ids[np.sort(np.random.default_rng(0).choice(len(ids), n, replace=False))]


def _spread(length: int, n: int) -> list[int]:
    return sorted({round(i) for i in np.linspace(0, length - 1, n).tolist()}) if length else []


def _column(buf: Buffer, name: str, ids: NDArray[np.int64]) -> Any:
    return read_flat(buf, ids, [name])[name]


def _field(buf: Buffer, name: str, ids: NDArray[np.int64], sample: int | None, *, draw: bool) -> Section:
    field = buf.fields[name]
    dtype = np.dtype(field.dtype)
    entry: Section = {"name": name, "field": field, "dtype": dtype, "row_bytes": None, "found": None}
    if dtype.kind == "O" or not len(ids):
        return entry
    ragged = is_ragged(field)
    width = float(np.mean([row.size for row in _column(buf, name, _choose(ids, 32 if ragged else 1))]))
    if sample is not None and width > _VALUES_PER_SAMPLED_ROW:
        sample = min(sample, max(16, int(sample * _VALUES_PER_SAMPLED_ROW / width)))
    chosen = _choose(ids, sample)
    block = int(min(max(1, _BLOCK_VALUES / max(width, 1)), 1024 if ragged else _BLOCK_VALUES))

    def read() -> Iterator[Any]:
        return (_column(buf, name, chosen[start : start + block]) for start in range(0, len(chosen), block))

    held = None if sample is None else list(read())  # a sample fits in memory, and is read once
    found = measure(lambda: map(as_floats, held or read()))
    return entry | {
        "row_bytes": found.values * dtype.itemsize / len(chosen),
        "ragged": ragged,
        "found": found,
        "rows_read": len(chosen),
        "chart": charts.histogram(found, flags=dtype.kind == "b") if draw and found.counts.size else None,
        "log_scale": charts.needs_log_scale(found),
    }


def _partitions(
    buf: Buffer, names: list[int | str], colours: Mapping[int | str, str], found: Outcomes
) -> list[Section]:
    members: dict[int | str, list[int]] = {}
    for i, name in enumerate(found.partitions):
        members.setdefault(name, []).append(i)
    sizes, limits = buf.partitions, buf.partition_capacity
    return [
        {
            "name": name,
            "rows": sizes[name],
            "limit": limits.get(name) if isinstance(limits, Mapping) else limits,
            "colour": colours.get(name, charts.OTHERS),
            "mean_length": _mean(found.lengths[members.get(name, [])]),
            "mean_return": None if found.returns is None else _mean(found.returns[members.get(name, [])]),
        }
        for name in names
    ]


def _mean(values: NDArray[Any]) -> float | None:
    finite = values[np.isfinite(values)]
    return float((finite / len(finite)).sum()) if len(finite) else None


def _episodes(found: Outcomes, colours: Mapping[int | str, str], partitions: int) -> Section:
    section: Section = {
        "found": found,
        "read": len(found.lengths),
        "charts": [],
        "legend": [],
        "not_finite": 0,
    }
    if not len(found.lengths):
        return section
    painted = np.array([colours.get(name, charts.OTHERS) for name in found.partitions])
    masks = [(colour, painted == colour) for colour in (charts.OTHERS, *colours.values())]
    x_label = "rows added to the partition" if partitions > 1 else "rows added"
    for title, values in (("Return", found.returns), ("Length", found.lengths)):
        if values is not None:
            series = [(colour, found.ends[mask], values[mask]) for colour, mask in masks if mask.any()]
            chart = charts.over_time(series, x_label)
            section["charts"].append({"title": title, "mean": _mean(values), "chart": chart})
    if found.returns is not None:
        section["not_finite"] = int((~np.isfinite(found.returns)).sum())
    if partitions > 1:
        section["legend"] = list(colours.items())
        if partitions > len(colours):
            section["legend"].append((f"{partitions - len(colours):,} more", charts.OTHERS))
    return section


def _sampling(sampler: Sampler | None) -> str:
    return (
        "uniform" if sampler is None else "prioritized" if isinstance(sampler, Prioritized) else repr(sampler)
    )


def _priorities(buf: Buffer, ids: NDArray[np.int64], sample: int | None) -> Section | None:
    stored = engine_of(buf).contents.options.sampler
    if stored is None or not len(ids):
        return None
    priorities = buf.priorities(_choose(ids, sample))
    found = measure(lambda: [priorities])
    shifted = priorities + stored.eps
    mass = np.sort((shifted / (shifted.max() or 1)) ** stored.alpha)
    top = math.ceil(len(mass) / 10)
    return {
        "found": found,
        "rows_read": len(priorities),
        "chart": charts.histogram(found, wide=True),
        "log_scale": charts.needs_log_scale(found),
        "top_share": float(mass[-top:].sum() / mass.sum()) if mass.any() and len(mass) >= 10 else None,
    }


def _strips(buf: Buffer, name: str, episodes: list[Episode]) -> Section:
    field = buf.fields[name]
    long_enough = [episode for episode in episodes if len(episode) >= _STRIP_FRAMES]
    runs = [(long_enough[i].partition, long_enough[i].ids) for i in _spread(len(long_enough), _STRIPS)]
    strips = []
    for partition, ids in runs or [(episodes[0].partition, buf.ids(episodes[0].partition))]:
        steps = _spread(len(ids), _STRIP_FRAMES)
        frames = [pictures.newest_frame(value, field) for value in _column(buf, name, ids[steps])]
        strips.append(
            {
                "partition": partition,
                "first_row": row_number(ids[0]),
                "length": len(ids),
                "is_episode": bool(runs),
                "frames": list(zip(steps, map(charts.frame, pictures.to_bytes(frames)), strict=True)),
            }
        )
    return {"name": name, "field": field, "strips": strips}


def _clouds(buf: Buffer, name: str, ids: NDArray[np.int64]) -> Section:
    field = buf.fields[name]
    shown = ids[_spread(len(ids), _CLOUDS)]
    partitions = buf.get(shown, fields=[name]).partitions
    views = []
    for row_id, partition, value in zip(shown, partitions, _column(buf, name, shown), strict=True):
        n, points, colours = pictures.cloud_points(value, field)
        chart = charts.cloud(points, colours)
        views.append({"partition": partition, "row": row_number(row_id), "points": n, "chart": chart})
    return {"name": name, "field": field, "views": views}
