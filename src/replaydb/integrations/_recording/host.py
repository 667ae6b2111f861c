"""Writes a vector environment's steps to a buffer on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb.integrations._recording.naming import Naming
from replaydb.integrations._recording.spaces import copy_array, mapped, take, to_numpy

Mask = NDArray[np.bool_]


class HostWriter:
    """`DeviceWriter` has the same calls."""

    copied = staticmethod(copy_array)

    def __init__(self, buf: Any, naming: Naming, count: int, stream: Any, partition: Any) -> None:
        self._buf, self._naming, self._count = buf, naming, count
        self._streams = _one_each("stream", range(count) if stream is None else stream, count)
        self._partitions = _one_each("partition", partition, count)
        if len(set(zip(self._streams, self._partitions, strict=True))) < count:
            raise ValueError(
                "Two environments would write one stream. Give each its own name in stream=[...]."
            )
        self._ended, self._begins = np.zeros(count, bool), np.ones(count, bool)

    def flags(self, values: Any) -> Mask:
        return host_flags(values, self._count)

    def rewards(self, values: Any) -> Any:
        return plain_floats(values)

    def mask_of(self, chosen: Any) -> Mask:
        """From a mask or indices. None is all."""
        mask = np.full(self._count, chosen is None)
        if chosen is not None and (index := to_numpy(chosen)).size:
            mask[index] = True
        return mask

    def without(self, mask: Mask, others: Mask) -> Mask:
        return mask & ~others

    def where(self, mask: Mask, chosen: Any, other: Any) -> Any:
        if isinstance(other, list):
            return [
                new if is_chosen else old for is_chosen, new, old in zip(mask, chosen, other, strict=True)
            ]
        return np.where(mask.reshape(-1, *[1] * (other.ndim - 1)), chosen, other) if mask.any() else other

    def require_none(self, mask: Mask, message: str) -> None:
        if mask.any():
            raise ValueError(message)

    def end_episodes(self, mask: Mask) -> None:
        for i in np.flatnonzero(mask & ~self._ended):
            self._buf.end_episode(self._streams.item(i), self._partitions.item(i))
        self._ended &= ~mask
        self._begins |= mask

    def add(self, rows: dict[str, Any], skip: Mask | None, info: Any, final_info: Mask | None) -> None:
        """`final_info` is true where `info` is of the next episode, and has this step's under that name."""
        self._ended = rows["terminated"] | rows["truncated"]
        if not self._naming.is_standard():
            for i in range(self._count) if skip is None else np.flatnonzero(~skip).tolist():
                own = _info_of(info, i, self._count)
                if final_info is not None and final_info[i]:
                    own = own.get("final_info", {})
                self._naming.add(
                    mapped(lambda column, i=i: column[i], rows),
                    self._begins[i], own, self._streams.item(i), self._partitions.item(i),
                )  # fmt: skip
                self._begins[i] = self._ended[i]
        elif skip is None or not skip.any():
            self._buf.extend(rows, stream=self._streams, partition=self._partitions)
        elif not skip.all():
            real = np.flatnonzero(~skip)
            self._buf.extend(take(rows, real), stream=self._streams[real], partition=self._partitions[real])


def host_flags(values: Any, count: int) -> Mask:
    return np.broadcast_to(to_numpy(values).reshape(-1), count).astype(bool)


def plain_floats(reward: Any) -> Any:
    """A buffer stores these as float32, unless its `reward` is declared otherwise."""
    return to_numpy(reward).astype(np.float64).tolist()


def _info_of(info: Any, i: int, count: int) -> dict[str, Any]:
    """One environment's. Beside each key, `_key` says which environments have it."""
    if isinstance(info, list):
        return dict(info[i])
    return {
        key: _info_of(own, i, count) if isinstance(own, Mapping) else info[key][i]
        for key, own in info.items()
        if not str(key).startswith("_")
        and (isinstance(own, Mapping) or (np.iterable(own) and len(info[key]) == count))
        and (f"_{key}" not in info or info[f"_{key}"][i])
    }


def _one_each(argument: str, names: Any, count: int) -> NDArray[Any]:
    """An array of `count` stream or partition names: integers if they all are, else objects."""
    each = [names] * count if isinstance(names, int | str | np.integer) else list(names)
    if len(each) != count:
        raise ValueError(f"{argument} has {len(each)} names, but there are {count} environments.")
    each = [name.item() if isinstance(name, np.generic) else name for name in each]
    return np.array(each, np.int64 if all(isinstance(name, int) for name in each) else object)
