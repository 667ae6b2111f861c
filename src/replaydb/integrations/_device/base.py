"""What the two device buffers have alike: their settings, and the calls that go to the store."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from typing_extensions import Self

from replaydb._devices import room_for
from replaydb._engine.options import Stored
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.remote.urls import PathLike
from replaydb.integrations._device.layout import Layout
from replaydb.integrations._device.store import RECORD, Store
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.sampling.samplers.sampler import Sampler

_Template = TypeVar("_Template")


class OnDevice:
    _packs: ClassVar[bool]  # Whether small fields share arrays.

    def __init__(
        self, capacity: float, path: PathLike | None, num_envs: int, sampler: Sampler | None,
        roles: Mapping[str, Any] | None, keep: int | Stored | None, mirror: PathLike | None,
        checkpoint: int | None,
    ) -> None:  # fmt: skip
        options = {"roles": roles, "keep": keep, "mirror": mirror, "checkpoint": checkpoint}
        self._store = Store(capacity, path, num_envs, sampler, self._packs, **options)
        self._tracked: set[str] = set()
        self._was_meta_read = False

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a DeviceBuffer cannot be pickled or copied. Give it a path, and call checkpoint")

    @property
    def capacity(self) -> int:
        """In rows, rounded down to whole steps."""
        return self._store.capacity

    @property
    def num_envs(self) -> int:
        """How many environments step together."""
        return self._store.num_envs

    @property
    def sampler(self) -> Prioritized | None:
        """The `Prioritized` sampler, or None for uniform."""
        return self._store.sampler

    @property
    def roles(self) -> dict[str, Any]:
        """Which field has each role. Empty until the fields are known."""
        plan = self._store.plan
        return plan.roles.shown() if plan else {}

    @property
    def path(self) -> Path | None:
        """The store's directory, or None."""
        return self._store.buffer.path

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._store.buffer.closed

    @property
    def meta(self) -> Any:
        """That of the checkpoint that was loaded or written last; `{}` if there is none."""
        self._was_meta_read = True
        return self._store.buffer.meta

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The kept checkpoints, oldest first."""
        return self._store.buffer.checkpoints

    def track(self, /, **objects: Any) -> bool:
        """As `Buffer.track`: restores these objects in place, and saves them in every later checkpoint."""
        if RECORD in objects:
            raise ValueError(f"the buffer keeps its own state under {RECORD!r}: choose another name")
        resumed = self._store.buffer.track(**objects)
        self._tracked |= {name for name, value in objects.items() if value is not None}
        return resumed

    def untrack(self, *names: str) -> None:
        """As `Buffer.untrack`."""
        self._store.buffer.untrack(*(name for name in names if name != RECORD))
        self._tracked -= set(names)

    def restore(self, template: _Template) -> _Template:
        """As `Buffer.restore`: `meta` in the template's types, or the template if there is none."""
        self._was_meta_read = True
        return self._store.buffer.restore(template)

    def unpin(self, number: int) -> None:
        """As `Buffer.unpin`."""
        self._store.buffer.unpin(number)

    def wait_for_mirror(self, timeout: float | None = None) -> None:
        """As `Buffer.wait_for_mirror`."""
        self._store.buffer.wait_for_mirror(timeout)

    def close(self) -> None:
        """Finishes checkpoints in flight, and frees the store. It saves nothing more."""
        self._store.buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _described(self, *more: str) -> str:
        parts = [f"room for {self.capacity:,} rows of {self.num_envs:,} environments", *more]
        parts += ["prioritized"] * bool(self.sampler) + [f"at {self.path}"] * bool(self.path)
        return f"<DeviceBuffer: {', '.join(parts + ['closed'] * self.closed)}>"


def room_for_ring(layout: Layout, device: object) -> AbstractContextManager[None]:
    advice = "Lower the capacity, use narrower dtypes, or keep the rows on the host in an rdb.Buffer"
    return room_for(device, layout.capacity, layout.bytes_needed, advice)


def check_prioritized(sampler: Prioritized | None, what: str) -> None:
    if sampler is None:
        raise ValueError(
            f"{what} needs priorities, and this buffer keeps none: pass sampler=rdb.Prioritized()"
        )


def check_one_each(ids: tuple[int, ...], priorities: tuple[int, ...]) -> None:
    if priorities and [n for n in ids if n != 1] != [n for n in priorities if n != 1]:
        raise ValueError(f"there are ids of shape {ids}, but priorities of {priorities}")


def check_one_beta(shape: tuple[int, ...]) -> None:
    if shape not in ((), (1,)):
        raise ValueError(f"beta is one number, and cannot have the shape {shape}")


def check_mask(name: str, dtype: str) -> None:
    if dtype != "bool":
        raise TypeError(f"{name} is a mask with a bool for each environment, and cannot be of {dtype}")
