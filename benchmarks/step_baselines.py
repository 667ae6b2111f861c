"""Hand-written NumPy versions of `Offsets` and `Episodes`, for rows of one stream that never change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.data import Rows


class Steps:
    """All that can be worked out beforehand has been. A row of zeros at the end serves as padding."""

    def __init__(self, rows: Rows, seed: int = 0) -> None:
        self.rng, self.size = np.random.default_rng(seed), len(rows["done"])
        self.columns = {name: np.concatenate([a, np.zeros_like(a[:1])]) for name, a in rows.items()}
        ends = np.flatnonzero(rows["done"]) + 1
        self.starts, self.lengths = np.r_[0, ends[:-1]], np.diff(ends, prepend=0)
        edges = np.unique(np.r_[0, ends, self.size])
        self.bounds = np.stack([edges[:-1], edges[1:] - 1], axis=1).repeat(np.diff(edges), axis=0)

    def draw(self, below: int, count: int) -> np.ndarray:
        return (self.rng.random(count) * below).astype(np.intp)

    def offsets(self, count: int, offsets: Mapping[str, np.ndarray]) -> tuple[Rows, Rows]:
        """Fields and masks, with the nearest real step as padding."""
        rows = self.draw(self.size, count)
        bounds, slots, masks = self.bounds.take(rows, axis=0), {}, {}
        for name, steps in offsets.items():
            wanted = rows[:, None] + steps
            slots[name] = np.minimum(np.maximum(wanted, bounds[:, :1]), bounds[:, 1:])
            masks[name] = slots[name] == wanted
        return {name: a.take(slots.get(name, rows), axis=0) for name, a in self.columns.items()}, masks

    def _episodes(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        chosen = self.draw(len(self.starts), count)
        lengths = self.lengths[chosen]
        return self.starts[chosen], lengths, np.arange(lengths.max()) < lengths[:, None]

    def episodes_by_take(self, count: int) -> tuple[Rows, np.ndarray]:
        starts, _, mask = self._episodes(count)
        slots = np.where(mask, starts[:, None] + np.arange(mask.shape[1]), self.size)
        return {name: a.take(slots, axis=0) for name, a in self.columns.items()}, mask

    def episodes_by_slices(self, count: int) -> tuple[Rows, np.ndarray]:
        starts, lengths, mask = self._episodes(count)
        spans: Sequence[tuple[int, int]] = list(zip(starts.tolist(), lengths.tolist(), strict=True))
        batch = {}
        for name, a in self.columns.items():
            batch[name] = padded = np.zeros(mask.shape + a.shape[1:], a.dtype)
            for k, (start, length) in enumerate(spans):
                padded[k, :length] = a[start : start + length]
        return batch, mask
