"""Says why a batch cannot be drawn or read, or a row has no room."""

from collections.abc import Sequence

from replaydb._kernels.rule import ANY_ROW, StartRule
from replaydb.errors import CapacityError, NotEnoughRows


def too_few(
    partition: int | str | None, rule: StartRule, candidates: int, drawable: int, needed: int
) -> NotEnoughRows:
    """`candidates` are the valid starts, and `drawable` those of them with a chance."""
    where = "the buffer" if partition is None else f"partition {partition!r}"
    what = "rows" if rule.of_view() == ANY_ROW else "valid window starts"
    what = "whole episodes" if rule.whole_episodes else what
    if rule.waiting:
        return NotEnoughRows(
            f"{where} has {candidates:,} {what} that the queue has yet to give, not {needed:,}"
        )
    if candidates == 0:
        return NotEnoughRows(f"{where} {_lack(rule)}")
    what += " with a priority above 0" * (drawable < candidates)
    if drawable == 0:
        return NotEnoughRows(f"{where} has no {what}: raise a priority, or the sampler's eps")
    return NotEnoughRows(f"{where} has {drawable:,} {what}, and drawing without replacement needs {needed:,}")


def _lack(rule: StartRule) -> str:
    if rule.whole_episodes:
        return "has no episode that has ended and lost no row: add rows, or call end_episode()"
    if rule.before:
        return (
            'has no valid start: no row has every step that the offsets ask for. Add rows, or use pad="edge"'
        )
    if rule.stride > 1:
        return "has no valid window start at a multiple of the stride: add rows, or use a shorter Window"
    if rule.after:
        return (
            "has no valid window start: no stream has that many consecutive steps in one episode. "
            'Add rows; or use a shorter Window, pad=True or cross_episodes=True; or give Offsets pad="edge"'
        )
    return "is empty: add rows before sampling"


def no_partition(name: int | str, state: str, filled: Sequence[int | str]) -> NotEnoughRows:
    listed = f"{list(filled[:20])}{' and more' if len(filled) > 20 else ''}"
    return NotEnoughRows(f"partition {name!r} is {state}; those with rows are {listed}")


def no_row(row_id: int) -> KeyError:
    if row_id == -1:
        return KeyError(
            "no row has id -1, which `steps` and `step_ids` give where there is no step: leave it out"
        )
    return KeyError(f"no row has id {row_id}: it was evicted or removed, or never added")


def too_heavy() -> ValueError:
    return ValueError("the priorities are too large for this sampler's alpha")


def no_room(partition: int | str, capacity: int | None) -> CapacityError:
    return CapacityError(
        f"no room for a row in partition {partition!r}: the partitions named in partition_capacity hold all "
        f"{capacity:,} rows. Raise the capacity with resize()"
    )
