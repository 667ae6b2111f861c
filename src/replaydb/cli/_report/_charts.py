"""Draws the report's charts as `data:` URLs.

No name from the store comes here. Names are set in the page, so Matplotlib never reads one as mathtext.
"""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray
from PIL import Image

from replaydb.cli import _wording as words
from replaydb.cli._report._values import Distribution, Floats

COLOURS = ("#3b6fd4", "#e8833a", "#2f9e77", "#cf4d6f", "#8462c9", "#21a3c4", "#b8962e", "#8c6248")
OTHERS = "#9aa3b2"
_MOST_DOTS = 20_000
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "replaydb",
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 8.5,
    "axes.edgecolor": "#c9cfda",
    "axes.labelcolor": "#667085",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "grid.color": "#eceff4",
    "xtick.color": "#c9cfda",
    "xtick.labelcolor": "#667085",
    "ytick.labelcolor": "#667085",
    "ytick.major.size": 0,
}


def style() -> Any:
    """A context in which charts look the same whatever the user's matplotlibrc says."""
    defaults: dict[Any, Any] = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"}
    return matplotlib.rc_context({**defaults, **_STYLE})


def needs_log_scale(found: Distribution) -> bool:
    filled = found.counts[found.counts > 0]
    return bool(filled.size) and bool(filled.max() > 100 * np.percentile(filled, 25, method="lower"))


def histogram(found: Distribution, *, wide: bool = False, flags: bool = False) -> str:
    figure = Figure(figsize=(10.6 if wide else 3.3, 2.0 if wide else 1.3))
    axes = figure.add_axes((0.04 if wide else 0.115, 0.17, 0.95 if wide else 0.84, 0.77))
    bins = len(found.counts)
    largest, span = max(abs(found.low), abs(found.high)), found.high - found.low
    if found.whole:
        edges = found.low - 0.5 + found.step * np.arange(bins + 1.0)
        axes.xaxis.set_major_locator(MaxNLocator(6 if largest < 1000 else 3, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(FuncFormatter(_label))
        if bins < 5 and largest < 10_000:
            axes.set_xticks(edges[:-1] + 0.5)
    elif 1e-100 < largest < 1e100 and span > largest * 1e-2:
        edges = np.linspace(found.low, found.high, bins + 1)
        axes.xaxis.set_major_locator(MaxNLocator(8 if wide else 4, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(_label))
    else:  # no round numbers lie in this range, or none that Matplotlib can work out
        edges = np.arange(bins + 1.0)
        marks = {bins * 0.15: 0.15, bins * 0.85: 0.85} if span else {0.5: 0.0}
        axes.set_xticks(list(marks), [f"{found.low * (1 - t) + found.high * t:.8g}" for t in marks.values()])
    width = edges[1] - edges[0]
    margin = width * max(0.3, (5 - bins) / 2)
    axes.set_xlim(edges[0] - margin, edges[-1] + margin)
    # One outline with a notch between the bars draws far quicker than a patch for each.
    notched = np.column_stack([edges[:-1] + width * 0.08, edges[1:] - width * 0.08]).reshape(-1)
    heights = np.column_stack([found.counts, np.zeros(bins)]).reshape(-1)[:-1]
    if flags:
        axes.set_xticks([0, 1], ["false", "true"])
        axes.set_xlim(-1.2, 2.2)
    if needs_log_scale(found):
        axes.set_yscale("log")
        axes.set_ylim(0.5, heights.max() * 2)
        axes.yaxis.set_minor_locator(NullLocator())
        axes.stairs(np.maximum(heights, 0.5), notched, baseline=0.5, fill=True, color=COLOURS[0], linewidth=0)
    else:
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
        axes.stairs(heights, notched, fill=True, color=COLOURS[0], linewidth=0)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(axis="y")
    return _svg(figure)


def over_time(series: Sequence[tuple[str, NDArray[Any], NDArray[Any]]], x_label: str) -> str:
    """Dots, and a running mean, for each (colour, x, y)."""
    figure = Figure(figsize=(5.3, 2.7))
    axes = figure.add_axes((0.11, 0.16, 0.86, 0.8))
    dots = sum(len(x) for _, x, _ in series)
    stride = dots // _MOST_DOTS + 1
    for colour, x, y in series:
        drawable = np.abs(y) < 1e100
        order = np.argsort(x[drawable], kind="stable")
        x, y = x[drawable][order], y[drawable][order]
        alpha, area = (0.6, 14) if dots < 200 else (0.25, 7) if dots < 3000 else (0.12, 4)
        axes.scatter(x[::stride], y[::stride], s=area, color=colour, alpha=alpha, lw=0, rasterized=True)
        if len(x) >= 10 and colour != OTHERS:
            _running_mean(axes, x, y, colour)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    low, high = axes.dataLim.intervaly
    if 0 <= high - low < abs(high) * 1e-3:  # or the axis would zoom in on rounding errors
        axes.set_ylim(high - abs(high) * 0.1, high + abs(high) * 0.1)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(_label))
    axes.set_xlabel(x_label)
    axes.grid(axis="y")
    return _svg(figure)


def _running_mean(axes: Axes, x: NDArray[Any], y: NDArray[Any], colour: str) -> None:
    reach = max(5, len(x) // 12)
    bell = np.hanning(2 * reach + 3)[1:-1]
    centres = np.unique(np.linspace(0, len(x) - 1, 150).astype(np.intp))
    means = []
    for i in centres:
        start, stop = max(0, i - reach), min(len(y), i + reach + 1)
        means.append(np.average(y[start:stop], weights=bell[start - i + reach : stop - i + reach]))
    axes.plot(x[centres], means, color=colour, linewidth=1.7, solid_capstyle="round")


def cloud(points: Floats, colours: Floats | None) -> str:
    figure = Figure(figsize=(2.7, 2.5))
    axes: Any = figure.add_axes((0.0, 0.04, 0.94, 0.98), projection="3d")
    if len(points):
        low, high = points.min(axis=0), points.max(axis=0)
        centre = (low + high) / 2
        reach = max((high - low).max() / 2, np.abs(centre).max() * 1e-6) or 1.0
        paint = {"c": points[:, 2], "cmap": "viridis"} if colours is None else {"c": colours}
        area = float(np.clip(3000 / len(points), 1.5, 16))
        axes.scatter(*points.T, s=area, linewidths=0, depthshade=False, **paint)
        axes.set(**{f"{n}lim": (c - reach, c + reach) for n, c in zip("xyz", centre, strict=True)})
    axes.set_box_aspect((1, 1, 1), zoom=0.98)
    axes.view_init(elev=22, azim=-55)
    axes.tick_params(labelsize=6.5, pad=-3, colors="#8a93a3")
    for axis in (axes.xaxis, axes.yaxis, axes.zaxis):
        axis.set_major_locator(MaxNLocator(3))
        axis.set_major_formatter(FuncFormatter(_label))
        axis.set_pane_color("#f7f8fb")
    out = io.BytesIO()
    figure.savefig(out, format="png", dpi=190, metadata={"Software": None})
    return _data_url("image/png", out.getvalue())


def frame(pixels: NDArray[np.uint8]) -> str:
    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.thumbnail((256, 256))
    out = io.BytesIO()
    image.save(out, format="PNG")
    return _data_url("image/png", out.getvalue())


def _label(value: float, _: object) -> str:
    return words.number(value)


def _svg(figure: Figure) -> str:
    out = io.BytesIO()
    figure.savefig(out, format="svg", dpi=180, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return _data_url("image/svg+xml", out.getvalue())


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
