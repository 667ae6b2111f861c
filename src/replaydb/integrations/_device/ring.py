"""The ring, and how it changes. Row `id` lies in slot `id % capacity`, and its next step `num_envs` later."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from replaydb._store.format.teams import Flag
from replaydb.integrations._device.arrays import Array, Arrays, Basics, Scalar, Span
from replaydb.integrations._device.layout import Layout

NO_ROW = -1  # In place of a step number.
MOST_STEPS = 2**31 - 2  # An episode's step numbers stay here, and do not wrap around.
FAN = 32  # Masses are summed so many at a time.
_MOST_MASS = 1e28  # So that a billion of them still have a sum.
_INTERRUPTIONS = (KeyboardInterrupt, SystemExit)  # What signal handlers raise.
_STEEP_ALPHA = 1.5  # Above it, the powers of ordinary priorities may lie beyond a float32.


@dataclass(frozen=True, eq=False, repr=False)
class Ring:
    """
    Attributes:
        counters: Those of `Counters`.
        numbers: For each slot, its row's step number in its episode.
        coming: For each environment, the step number of its next row, unless that row says otherwise.
        priorities: For each slot, and for some more that stay 0. Updates that miss go to the last.
        masses: Likewise. A row's chance is in proportion to its mass, or to a power of it: `is_steep`.
    """

    layout: Layout
    blocks: tuple[Array, ...]
    counters: Array
    numbers: Array
    coming: Array
    priorities: Array | None
    masses: Array | None

    def __repr__(self) -> str:
        fields = ", ".join(f"{c.name}: {c.dtype}{list(c.shape) or ''}" for c in self.layout.columns)
        return f"<Ring for {self.layout.capacity:,} rows of {self.layout.num_envs:,} environments: {fields}>"


class Counters(NamedTuple):
    head: Scalar  # The slot at which the next step begins.
    size: Scalar  # The rows held, with those that were skipped.
    steps: Scalar  # Ever added. In 32 bits, this wraps around.
    refused: Scalar  # Priorities that were not finite.


def counters_of(arrays: Basics, ring: Ring) -> Counters:
    return Counters(*arrays.scalars(ring.counters))


def mass_slots(layout: Layout) -> int:
    return (layout.capacity // FAN + 1) * FAN


def empty(arrays: Arrays, layout: Layout) -> Ring:
    priorities = [arrays.full((mass_slots(layout),), 0, "float32") if layout.sampler else None for _ in "pm"]
    return Ring(
        layout,
        tuple(
            [
                arrays.full((layout.capacity, *layout.block_shape(own)), 0, layout.columns[own[0]].dtype)
                for own in layout.blocks
            ]
        ),
        arrays.full((len(Counters._fields),), 0, arrays.index),
        arrays.full((layout.capacity,), NO_ROW, "int32"),
        arrays.full((layout.num_envs,), 0, "int32"),
        *priorities,
    )


def is_raised(arrays: Basics, flag: Flag, values: Array) -> Array:
    """`values` lack the flag's own axes."""
    if flag.negated:
        return values == 0
    if values.dtype == arrays.boolean:
        return values
    return (values != 0) & (values == values)


def written(arrays: Basics, ring: Ring, span: Span, values: Sequence[Array]) -> tuple[Array, ...]:
    blocks = list(ring.blocks)
    for value, (number, start) in zip(values, ring.layout.places, strict=True):
        blocks[number] = arrays.write(blocks[number], span, value, start)
    return tuple(blocks)


class _Step(NamedTuple):
    """One whose values have been written, and what is still to be set for it."""

    span: Span
    blocks: tuple[Array, ...]
    counters: Counters
    numbers: Array
    coming: Array
    priorities: Array | None
    masses: Array | None


def extended(
    arrays: Basics, ring: Ring, values: Sequence[Array], priority: Array | None, skip: Array | None
) -> Ring:
    """With one more step, whose values have their columns' shapes and dtypes."""
    step = None
    try:
        step = _staged(arrays, ring, values, priority, skip)
        return _committed(arrays, ring, step)
    except _INTERRUPTIONS:  # The oldest step may be half overwritten. Either half can be done twice.
        _committed(arrays, ring, step or _staged(arrays, ring, values, priority, skip))
        raise


def _staged(
    arrays: Basics, ring: Ring, values: Sequence[Array], priority: Array | None, skip: Array | None
) -> _Step:
    layout, now = ring.layout, counters_of(arrays, ring)
    envs, capacity = layout.num_envs, layout.capacity
    span = arrays.span(now.head, envs)
    blocks = written(arrays, ring, span, values)
    # Read after the write, so that a compiler needs no copy of the ring as it was.
    before = arrays.span((now.head + capacity - envs) % capacity, envs)
    numbers, coming = _numbered(arrays, layout, ring.coming, values, blocks, before, skip)
    priorities, masses, refused = None, None, now.refused
    if ring.priorities is not None:
        priorities, refused = _first_priorities(arrays, ring, priority, refused)
        masses = mass_of(arrays, layout, priorities)
        if skip is not None:
            priorities, masses = arrays.zeroed(priorities, skip), arrays.zeroed(masses, skip)
    size = now.size + envs * (now.size < capacity)
    counters = Counters((now.head + envs) % capacity, size, now.steps + 1, refused)
    return _Step(span, blocks, counters, numbers, coming, priorities, masses)


def _committed(arrays: Basics, ring: Ring, step: _Step) -> Ring:
    return Ring(
        ring.layout,
        step.blocks,
        arrays.set_scalars(ring.counters, step.counters),
        arrays.write(ring.numbers, step.span, step.numbers),
        arrays.assign(ring.coming, step.coming),
        None if step.priorities is None else arrays.write(ring.priorities, step.span, step.priorities),
        None if step.masses is None else arrays.write(ring.masses, step.span, step.masses),
    )


def _numbered(
    arrays: Basics, layout: Layout, coming: Array, values: Sequence[Array], blocks: Sequence[Array],
    before: Span, skip: Array | None,
) -> tuple[Array, Array]:  # fmt: skip
    """A new step's numbers, and those of the step after it."""
    begins, ends = [], []
    if not layout.agents_end_apart:
        ends = [is_raised(arrays, flag, _flat(values[flag.column])) for flag in layout.flags]
        begins = [is_raised(arrays, flag, _flat(values[flag.column])) for flag in layout.first_flags]
        compared = [*layout.episode, *[pair[1] for pair in layout.pairs]]
        earlier = layout.parted(compared, lambda number: arrays.read(blocks[number], before))
        begins += [arrays.differ(values[index], earlier[index]) for index in layout.episode]
        for current, following, dtype in layout.pairs:
            expected = arrays.cast(earlier[following], dtype)
            begins.append(arrays.differ(arrays.cast(values[current], dtype), expected))
    numbers = arrays.zeroed(coming, _any_of(begins)) if begins else coming + 0  # A copy.
    if skip is not None:
        numbers = arrays.xp.where(skip, NO_ROW, numbers)
    after = (numbers + 1).clip(max=MOST_STEPS)
    return numbers, arrays.zeroed(after, _any_of(ends)) if ends else after


def _flat(flags: Array) -> Array:
    return flags if flags.ndim == 1 else flags.reshape(-1)


def _any_of(flags: Sequence[Array]) -> Array:
    found = flags[0]
    for each in flags[1:]:
        found = found | each
    return found


def _first_priorities(
    arrays: Basics, ring: Ring, given: Array | None, refused: Scalar
) -> tuple[Array, Scalar]:
    xp = arrays.xp
    highest = xp.amax(ring.priorities)
    default = arrays.full((ring.layout.num_envs,), xp.where(highest > 0, highest, 1), "float32")
    if given is None:
        return default, refused
    is_finite = xp.isfinite(given)
    return xp.where(is_finite, xp.abs(given), default), refused + (~is_finite).sum()


def is_steep(layout: Layout) -> bool:
    """Whether masses are held without their power, which each draw then takes relative to the largest."""
    return layout.sampler is not None and layout.sampler.alpha > _STEEP_ALPHA


def mass_of(arrays: Basics, layout: Layout, priorities: Array) -> Array:
    assert layout.sampler is not None
    masses = priorities + layout.sampler.eps
    if is_steep(layout):
        return masses
    return arrays.xp.clip(arrays.power(masses, layout.sampler.alpha), None, _MOST_MASS)


def with_priorities(arrays: Arrays, ring: Ring, priorities: Array) -> Ring:
    """For every slot of `ring.priorities`."""
    is_spare = arrays.full((len(priorities) - len(ring.numbers),), False, "bool")
    is_row = arrays.xp.concatenate([ring.numbers != NO_ROW, is_spare])
    masses = arrays.xp.where(is_row, mass_of(arrays, ring.layout, priorities), 0)
    return replace(ring, priorities=priorities, masses=masses)


def ended(arrays: Arrays, ring: Ring, envs: Array) -> Ring:
    return replace(ring, coming=arrays.assign(ring.coming, arrays.zeroed(ring.coming, envs)))


class Found(NamedTuple):
    """Rows. Where `is_row` is false, the slot is some other row's, or nobody's."""

    places: Array  # How many older rows the ring holds.
    slots: Array
    is_row: Array | None  # None: treat them all as rows.


def taken(arrays: Arrays, ring: Ring, fields: Iterable[int], slots: Array) -> dict[int, Array]:
    return ring.layout.parted(fields, lambda number: arrays.take(ring.blocks[number], slots))


def oldest_id(layout: Layout, now: Counters) -> Scalar:
    return now.steps * layout.num_envs - now.size


def wrapped(layout: Layout, slots: Array) -> Array:
    """`slots % capacity`, for those from -capacity to capacity. A division takes several times as long."""
    return slots + (slots >> 31 & layout.capacity)


def slots_at(layout: Layout, now: Counters, places: Array) -> Array:
    return wrapped(
        layout, places + ((now.head - now.size + layout.capacity) % layout.capacity - layout.capacity)
    )


def places_of(layout: Layout, now: Counters, slots: Array) -> Array:
    return wrapped(layout, slots - (now.head - now.size + layout.capacity) % layout.capacity)


def find(arrays: Arrays, ring: Ring, now: Counters, ids: Array) -> Found:
    places = (ids - oldest_id(ring.layout, now)) & arrays.id_mask
    is_row = (ids >= 0) & (places < now.size)
    places = places * is_row
    slots = slots_at(ring.layout, now, places)
    if ring.layout.has_gaps:
        is_row = is_row & (arrays.take(ring.numbers, slots) != NO_ROW)
    return Found(places, slots, is_row)


def reprioritized(arrays: Arrays, ring: Ring, ids: Array, given: Array) -> Ring:
    """Both are flat. Rows that have gone are passed over, and so are priorities that are not finite."""
    try:
        return _reprioritized(arrays, ring, ids, given)
    except _INTERRUPTIONS:  # Midway, the slots hold no priorities.
        _reprioritized(arrays, ring, ids, given)
        raise


def _reprioritized(arrays: Arrays, ring: Ring, ids: Array, given: Array) -> Ring:
    xp, now = arrays.xp, counters_of(arrays, ring)
    found, is_finite = find(arrays, ring, now, ids), xp.isfinite(given)
    assert ring.priorities is not None and found.is_row is not None
    lands = found.is_row & is_finite
    slots = xp.where(lands, found.slots, len(ring.priorities) - 1)
    # A GPU writes in no order. So the ids first agree on the last of each one's values, in the slots.
    turns = -1 - arrays.cast(arrays.arange(0, len(ids)), "float32")
    priorities = arrays.put_least(ring.priorities, slots, turns)
    last = arrays.cast(-1 - arrays.take(priorities, slots), arrays.index)
    values = xp.where(lands, xp.abs(arrays.take(given, last)), 0)
    refused = now.refused + (found.is_row & ~is_finite).sum()
    return replace(
        ring,
        counters=arrays.set_scalars(ring.counters, (now.head, now.size, now.steps, refused)),
        priorities=arrays.put(priorities, slots, values),
        masses=arrays.put(ring.masses, slots, xp.where(lands, mass_of(arrays, ring.layout, values), 0)),
    )
