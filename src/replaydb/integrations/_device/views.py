"""Reads rows from a ring: plain, with n-step returns, or as windows."""

from typing import Any, NamedTuple

from replaydb._store.format.teams import DONE_ALONE, TERMINATED_FLAG
from replaydb.errors import SchemaError
from replaydb.integrations._device.arrays import Array, Arrays
from replaydb.integrations._device.layout import Layout
from replaydb.integrations._device.ring import Counters, Found, Ring, is_raised, oldest_id, taken, wrapped
from replaydb.sampling.views.nstep import NStep
from replaydb.sampling.views.window import Window

Attributes = dict[str, Array]


class Reading(NamedTuple):
    window: Window | None = None
    returns: NStep | None = None

    @property
    def steps_after(self) -> int:
        """That a valid start must have."""
        return 0 if self.window is None or self.window.pad else self.window.length - 1

    @property
    def stride(self) -> int:
        return 1 if self.window is None else self.window.stride


def reading_of(layout: Layout, view: Any) -> Reading:
    if view is None:
        return Reading()
    views = list(view) if isinstance(view, (list, tuple)) else [view]
    windows = [each for each in views if type(each) is Window]
    returns = [each for each in views if type(each) is NStep]
    if len(windows) > 1 or len(returns) > 1 or len(windows) + len(returns) < len(views):
        raise ValueError(
            f"a DeviceBuffer takes rdb.NStep(...), rdb.Window(...) or a list of one of each, not {view!r}. "
            "For other views, use rdb.Buffer and its to_device"
        )
    if views and layout.agents_end_apart:
        raise SchemaError(
            "a DeviceBuffer has no views where each agent has flags of its own. Store one flag for the "
            "environment, or use rdb.Buffer and its to_device"
        )
    if returns and not layout.rewards:
        raise SchemaError(
            f"NStep needs a field 'reward' of numbers; the buffer has {[c.name for c in layout.columns]}. If "
            "it has another name, declare that: roles={'reward': name}"
        )
    if windows and windows[0].cross_episodes and layout.has_gaps:
        raise ValueError(
            "cross_episodes=True needs every step of every environment, and this buffer skips some. Make "
            "the environments reset in the same step"
        )
    return Reading(windows[0] if windows else None, returns[0] if returns else None)


def read(
    arrays: Arrays, ring: Ring, now: Counters, rows: Found, reading: Reading
) -> tuple[list[Array], Attributes]:
    """A value for each column. What is no row reads as zeros."""
    attributes: Attributes = {}
    own: Attributes = {}
    fields = range(len(ring.layout.columns))
    if reading.window is not None:
        rows, attributes = _window(arrays, ring, now, rows, reading.window)
    if reading.returns is None:
        found = taken(arrays, ring, fields, rows.slots)
    else:
        found, own = _returns(arrays, ring, now, rows, reading.returns)
    values = [found[index] for index in fields]
    if rows.is_row is not None:
        values = [_only(arrays, rows.is_row, value) for value in values]
        own = {name: _only(arrays, rows.is_row, value) for name, value in own.items()}
    return values, {**attributes, **own}


def _only(arrays: Arrays, kept: Array, values: Array) -> Array:
    return arrays.where(_widened(kept, values), values, arrays.xp.zeros_like(values[(slice(1),) * kept.ndim]))


def _widened(array: Array, like: Array) -> Array:
    return array.reshape((*array.shape, *[1] * (like.ndim - array.ndim)))


def _moved(layout: Layout, slots: Array, offsets: Array) -> Array:
    return wrapped(layout, slots + (offsets * layout.num_envs % layout.capacity - layout.capacity))


def _window(
    arrays: Arrays, ring: Ring, now: Counters, rows: Found, window: Window
) -> tuple[Found, Attributes]:
    xp, layout = arrays.xp, ring.layout
    offsets = arrays.arange(-window.before, window.length)
    places = rows.places[..., None] + offsets * layout.num_envs
    slots = _moved(layout, rows.slots[..., None], offsets)
    numbers = arrays.take(ring.numbers, slots)
    mask = (places >= 0) & (places < now.size)
    if not window.cross_episodes:
        # Two steps are of one episode if the later one's number is at least their distance.
        own = numbers[..., window.before : window.before + 1]
        mask = mask & xp.where(offsets < 0, own >= -offsets, numbers >= offsets)
    if rows.is_row is not None:
        mask = mask & rows.is_row[..., None]
    step_ids = xp.where(mask, arrays.as_ids(places + oldest_id(layout, now)), -1)
    attributes = {"mask": mask, "first": mask & (numbers == 0), "step_ids": step_ids}
    if window.pad != "edge":
        return Found(places, slots, mask), attributes
    earliest = -mask[..., : window.before].sum(axis=-1)[..., None]
    latest = mask[..., window.before + 1 :].sum(axis=-1)[..., None]
    nearest = xp.minimum(xp.maximum(offsets, earliest), latest) * layout.num_envs
    slots = (rows.slots[..., None] + nearest) % layout.capacity
    is_row = None if rows.is_row is None else xp.broadcast_to(rows.is_row[..., None], mask.shape)
    return Found(rows.places[..., None] + nearest, slots, is_row), attributes


def _returns(
    arrays: Arrays, ring: Ring, now: Counters, rows: Found, view: NStep
) -> tuple[dict[int, Array], Attributes]:
    xp, layout = arrays.xp, ring.layout
    # Steps are the first axis: a sum over a short last one is slow.
    offsets = arrays.arange(0, min(view.n, layout.capacity // layout.num_envs))
    offsets = offsets.reshape((-1, *[1] * rows.slots.ndim))
    slots = _moved(layout, rows.slots, offsets)
    is_held = rows.places < now.size - offsets * layout.num_envs
    counts = is_held & (arrays.take(ring.numbers, slots) >= arrays.cast(offsets, "int32"))
    steps = arrays.cast(counts.sum(axis=0), arrays.index)
    last = wrapped(layout, rows.slots + (xp.clip(steps, min=1) - 1) * layout.num_envs - layout.capacity)
    dtype = _sum_dtype(layout, layout.rewards[0])
    weights = view.gamma ** arrays.cast(offsets, dtype)
    discount = arrays.take(view.gamma ** arrays.cast(arrays.arange(0, len(offsets) + 1), dtype), steps)
    each_step = taken(arrays, ring, (*layout.rewards, *layout.discounts), slots)
    for index in layout.discounts:
        factors = arrays.cast(each_step[index], dtype).reshape(slots.shape)
        products = xp.cumprod(xp.where(counts & (factors == factors), factors, 1), axis=0)
        weights = weights * xp.concatenate([xp.ones_like(products[:1]), products[:-1]])
        discount = discount * products[-1]
    others = [k for k in range(len(layout.columns)) if k not in layout.rewards and k not in layout.from_last]
    values = {**taken(arrays, ring, others, rows.slots), **taken(arrays, ring, layout.from_last, last)}
    for index in layout.rewards:
        rewards = arrays.cast(each_step[index], _sum_dtype(layout, index))
        weighed = rewards * _widened(weights, rewards)
        summed = xp.where(_widened(counts, rewards), weighed, 0).sum(axis=0)
        values[index] = arrays.cast(summed, _sum_dtype(layout, index))
    return values, {
        "discount": xp.where(_terminated(arrays, layout, values, steps), 0, discount),
        "steps": steps,
    }


def _sum_dtype(layout: Layout, index: int) -> str:
    return "float64" if layout.columns[index].dtype == "float64" else "float32"


def _terminated(arrays: Arrays, layout: Layout, values: dict[int, Array], steps: Array) -> Array:
    """`done` means that only where no other flag is raised, and no field speaks of termination."""
    terminated = done = otherwise = steps < 0
    for flag in layout.flags:
        raised = is_raised(arrays, flag, values[flag.column].reshape(steps.shape))
        if flag.kind == TERMINATED_FLAG:
            terminated = terminated | raised
        elif flag.kind == DONE_ALONE:
            done = done | raised
        else:
            otherwise = otherwise | raised
    return terminated | (done & ~otherwise)
