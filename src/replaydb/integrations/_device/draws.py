"""Chooses rows of a ring, and makes batches of them."""

from typing import Any, NamedTuple

from replaydb.integrations._device import views
from replaydb.integrations._device.arrays import Array, Arrays, Basics, Random, Scalar
from replaydb.integrations._device.ring import (
    FAN,
    NO_ROW,
    Counters,
    Found,
    Ring,
    counters_of,
    find,
    is_steep,
    oldest_id,
    places_of,
    slots_at,
)
from replaydb.integrations._device.views import Attributes, Reading

_LEAST_SHARE = 1e-20  # Of the largest mass. Less counts as none, so that no sum loses its precision.


class Chosen(NamedTuple):
    places: Array
    slots: Array
    ids: Array
    probabilities: Array
    weights: Array


class Drawn(NamedTuple):
    """What a batch is made of."""

    values: list[Array]
    ids: Array
    probabilities: Array
    weights: Array
    attributes: Attributes


def _every_row_starts(ring: Ring, reading: Reading) -> bool:
    return not ring.layout.has_gaps and reading.steps_after == 0 and reading.stride == 1


def _starts(arrays: Arrays, ring: Ring, now: Counters, reading: Reading) -> Array:
    """For each slot, whether it holds a valid start."""
    layout, after = ring.layout, reading.steps_after
    valid = ring.numbers != NO_ROW
    if reading.stride > 1:
        valid = valid & (ring.numbers % reading.stride == 0)
    if after and reading.window is not None:
        reach = min(after * layout.num_envs, layout.capacity)
        steps = arrays.arange(0, layout.capacity // layout.num_envs)[:, None]
        has_later = places_of(layout, now, steps * layout.num_envs) < now.size - reach
        valid = (valid.reshape(-1, layout.num_envs) & has_later).reshape(-1)
        if not reading.window.cross_episodes:
            valid = valid & (arrays.xp.roll(ring.numbers, -reach, 0) >= after)
    return valid


def count(arrays: Arrays, ring: Ring, reading: Reading) -> Array:
    now = counters_of(arrays, ring)
    if _every_row_starts(ring, reading):
        return arrays.full((), now.size, arrays.index)
    return arrays.cast(_starts(arrays, ring, now, reading).sum(), arrays.index)


def can_sample(arrays: Arrays, ring: Ring, reading: Reading) -> Array:
    if ring.masses is None:
        return count(arrays, ring, reading) > 0
    return arrays.xp.amax(_masses(arrays, ring, counters_of(arrays, ring), reading)) > 0


def _masses(arrays: Arrays, ring: Ring, now: Counters, reading: Reading) -> Array:
    if ring.masses is None:
        return arrays.cast(_starts(arrays, ring, now, reading), "float32")
    masses, sampler = ring.masses, ring.layout.sampler
    if reading.steps_after or reading.stride > 1:
        masses = masses[: ring.layout.capacity] * _starts(arrays, ring, now, reading)
    if sampler is not None and is_steep(ring.layout):
        largest = arrays.xp.amax(masses)
        shares = arrays.power(masses / arrays.xp.where(largest > 0, largest, 1), sampler.alpha)
        masses = arrays.zeroed(shares, shares < _LEAST_SHARE)
    return masses


def is_even(ring: Ring, reading: Reading) -> bool:
    """Whether a draw needs only the counters."""
    return ring.masses is None and _every_row_starts(ring, reading)


def choose_evenly(arrays: Basics, ring: Ring, random: Random, size: int) -> Chosen:
    now = counters_of(arrays, ring)
    has_rows, bound = now.size > 0, now.size + (now.size == 0)
    places = random.integers(size, bound)
    return Chosen(
        places,
        slots_at(ring.layout, now, places),
        _ids_at(arrays, ring, now, places, has_rows),
        arrays.full((size,), has_rows / bound, "float32"),
        arrays.full((size,), has_rows, "float32"),
    )


def _choose_by_mass(
    arrays: Arrays, ring: Ring, random: Random, size: int, reading: Reading, beta: Any
) -> Chosen:
    xp, layout, now = arrays.xp, ring.layout, counters_of(arrays, ring)
    masses = _masses(arrays, ring, now, reading)
    slots, total = _by_mass(arrays, masses, random, size)
    places, own, has_rows = places_of(layout, now, slots), arrays.take(masses, slots), total > 0
    beta = (0.0 if layout.sampler is None else layout.sampler.beta) if beta is None else beta
    return Chosen(
        places,
        slots,
        _ids_at(arrays, ring, now, places, has_rows),
        xp.where(has_rows, own / total, 0),
        arrays.cast(xp.where(has_rows, (xp.amin(own) / own) ** beta, 0), "float32"),
    )


def _ids_at(arrays: Basics, ring: Ring, now: Counters, places: Array, has_rows: Scalar) -> Array:
    ids = arrays.as_ids(places + oldest_id(ring.layout, now))
    return ids if has_rows is True else ids * has_rows + (has_rows * 1 - 1)


def sample(arrays: Arrays, ring: Ring, random: Random, size: int, reading: Reading, beta: Any) -> Drawn:
    """With no valid start, every id is -1, every weight and probability 0, and every mask false."""
    if is_even(ring, reading):
        return read(arrays, ring, choose_evenly(arrays, ring, random, size), reading)
    return read(arrays, ring, _choose_by_mass(arrays, ring, random, size, reading, beta), reading)


def read(arrays: Arrays, ring: Ring, chosen: Chosen, reading: Reading) -> Drawn:
    rows = Found(chosen.places, chosen.slots, None if reading.window is None else chosen.ids >= 0)
    values, attributes = views.read(arrays, ring, counters_of(arrays, ring), rows, reading)
    return Drawn(values, chosen.ids, chosen.probabilities, chosen.weights, attributes)


def get(arrays: Arrays, ring: Ring, ids: Array, reading: Reading) -> Drawn:
    """An id that is no row's becomes -1, with zeros."""
    now = counters_of(arrays, ring)
    rows = find(arrays, ring, now, ids)
    values, attributes = views.read(arrays, ring, now, rows, reading)
    ones = arrays.cast(rows.is_row, "float32")
    return Drawn(values, arrays.xp.where(rows.is_row, ids, -1), ones, ones + 0, attributes)


def priorities_of(arrays: Arrays, ring: Ring, ids: Array) -> Array:
    rows = find(arrays, ring, counters_of(arrays, ring), ids)
    return arrays.xp.where(rows.is_row, arrays.take(ring.priorities, rows.slots), float("nan"))


def _by_mass(arrays: Arrays, masses: Array, random: Random, size: int) -> tuple[Array, Scalar]:
    """Slots, each with a chance in proportion to its mass; and the sum of the masses.

    The sums are made afresh for each batch, so they cannot drift, and any mask may be laid over the masses.
    Each level has a random number of its own, since a float32 cannot tell a million rows apart evenly.
    """
    xp = arrays.xp
    levels: list[Array] = []
    while not levels or len(masses) > 1:
        if spare := -len(masses) % FAN:
            masses = xp.concatenate([masses, arrays.full((spare,), 0, "float32")])
        levels.append(masses.reshape(-1, FAN))
        masses = levels[-1].sum(axis=1)
    fractions = random.fractions(len(levels), size)
    nodes = arrays.full((size,), 0, arrays.index)
    for depth, level in enumerate(reversed(levels)):
        nodes = nodes * FAN + arrays.choose(level, nodes, fractions[depth])
    return nodes, masses[0]
