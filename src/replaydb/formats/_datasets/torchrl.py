"""TorchRL's steps: a replay buffer's `dumps`, or a rollout's `memmap` or `to_h5`."""

from pathlib import Path
from typing import Any

import numpy as np

from replaydb.formats._columns import FLAGS
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Arrays, Dataset, Part, Run
from replaydb.formats._shapes.options import optional_count
from replaydb.formats._shapes.views import check_slots, count_in, oldest_first, raised_at
from replaydb.formats._source import FormatError, Importer, rows_per_block
from replaydb.formats._table import GAP_COLUMN
from replaydb.formats._trees.opening import open_tree, tree_if
from replaydb.formats._trees.tensordict import META, memmap, open_tensordict, own_folder, read_json
from replaydb.formats._trees.tree import Tree

_STORAGE = "storage_metadata.json"
_ROLES = {role: f"next/{role}" for role in ("reward", *FLAGS)} | {"episode": "collector/traj_ids"}
_PROBED_ROWS = 16


def _storage_of(path: Path) -> Path:
    return path / "storage" if (path / "storage" / _STORAGE).is_file() else path


def _detect(path: Path) -> bool:
    if tree := tree_if(path, "hdf5"):
        return isinstance(tree.get("next"), Tree) and "next/done" in tree
    return (_storage_of(path) / _STORAGE).is_file() or (own_folder(path) / "next" / META).is_file()


def _describe(path: Path, *, num_envs: int | None = None) -> Dataset:
    num_envs, storage = optional_count(num_envs, "num_envs"), _storage_of(path)
    about = read_json(storage / _STORAGE) if (storage / _STORAGE).is_file() else None
    arrays, batch = _contents(storage, about or {})
    if len(batch) not in (1, 2) or not all(batch):
        raise FormatError(f"{path} has the batch size {list(batch)}. It needs one or two axes, and a step.")
    constants = {name: own for name, own in arrays.items() if not own.shape}
    if not (arrays := {name: own for name, own in arrays.items() if own.shape}):
        raise FormatError(f"{path} holds no tensor with a row for each step.")
    check_slots(arrays, batch, path)
    counts_steps = False
    if about is not None:
        size, head, counts_steps = _filled(storage, about, batch, arrays)
        arrays = {name: oldest_first(own, size, head) for name, own in arrays.items()}
    steps_first = len(batch) == 2 and _steps_come_first(arrays, _PROBED_ROWS, by_default=counts_steps)

    def load() -> Run:
        if len(batch) == 1:
            return Run({**arrays, **constants}, num_envs=num_envs)
        if steps_first:
            return layouts.by_step_and_env({**arrays, **constants}, path)
        merged = {name: own.merged() for name, own in arrays.items()}
        count = next(iter(merged.values())).shape[0]
        return Run(
            merged | constants | {GAP_COLUMN: raised_at(np.arange(0, count, batch[1], dtype=np.int64), count)}
        )

    return Dataset(
        [Part(str(path), load)],
        roles=_ROLES,
        capacity=None if about is None else int(np.prod(batch, dtype=np.int64)),
        may_take_turns=num_envs is None and len(batch) == 1,
    )


def _contents(path: Path, about: dict[str, Any]) -> tuple[Arrays, tuple[int, ...]]:
    """The arrays, and the leading axes that they share."""
    if about.get("len") == 0:
        raise FormatError(f"The buffer in {path} is empty.")
    if about.get("is_pytree") is True and isinstance(listed := about.get("metadata"), dict):
        names = {"/".join(Path(part).name for part in key.split(".")): own for key, own in listed.items()}
        arrays = {name: memmap(path / f"{name}.memmap", own) for name, own in names.items()}
    elif (path / "shift" / META).is_file() and (path / "is_full" / META).is_file():
        raise FormatError(
            f"{path} was packed by a checkpointer such as FlatStorageCheckpointer. Load it in TorchRL, and "
            "dump it with the default one."
        )
    else:
        arrays = (open_tree(path) if path.is_file() else open_tensordict(path)).arrays()
    if not arrays:
        raise FormatError(f"{path} holds no tensor.")
    batch = read_json(own_folder(path) / META)["shape"] if (own_folder(path) / META).is_file() else None
    if not isinstance(batch, list) or not batch:
        done = arrays.get("next/done")
        batch = done.shape[: max(len(done.shape) - 1, 1)] if done else next(iter(arrays.values())).shape[:1]
    # At the root, these speak of the step before.
    stale = {name for name in (*FLAGS, "reward") if f"next/{name}" in arrays}
    earlier = {"previous_reward": arrays["reward"]} if "reward" in stale and "reward" in arrays else {}
    return {name: own for name, own in arrays.items() if name not in stale} | earlier, tuple(batch)


def _steps_come_first(arrays: Arrays, rows: int, by_default: bool) -> bool:
    """Whether next values follow on along the first axis, in its first `rows`. Unwritten slots hold anything.

    A buffer with `ndim=2` is usually `[step, env]`, and a rollout `[env, step]`. Neither says so.
    """
    votes = 0
    for name, own in arrays.items():
        if (after := arrays.get(f"next/{name}")) and after.shape == own.shape and own.dtype.kind in "iuf":
            count = min(own.shape[0], rows, max(2, rows_per_block(own.row_bytes)))
            now, following = own.read(0, count), after.read(0, count)
            within = tuple(range(2, now.ndim))
            moved = (now != following).any(axis=within)
            votes += ((now[1:] == following[:-1]).all(axis=within) & moved[:-1]).sum()
            votes -= ((now[:, 1:] == following[:, :-1]).all(axis=within) & moved[:, :-1]).sum()
    return bool(votes > 0) if votes else by_default


def _filled(
    storage: Path, about: dict[str, Any], batch: tuple[int, ...], arrays: Arrays
) -> tuple[int, int, bool]:
    """The number of slots in use, the oldest, and whether `len` counts steps, as it does with `ndim=2`."""
    length = count_in(about, "len", storage / _STORAGE, int(np.prod(batch, dtype=np.int64)))
    file = storage.parent / "writer" / "metadata.json"
    writer = read_json(file) if file.is_file() else {}
    cursor = count_in(writer, "cursor", file, batch[0]) if "cursor" in writer else 0
    if len(batch) == 1:
        return length, cursor, False
    slots, width = batch
    if length > slots:
        counts_steps = True
    elif "cursor" in writer:
        has_wrapped = "write_count" in writer and count_in(writer, "write_count", file) >= slots
        counts_steps = cursor * width == length and not has_wrapped
    else:
        counts_steps = not length % width and _steps_come_first(arrays, length // width, by_default=False)
    return -(-length // width) if counts_steps else length, cursor, counts_steps


IMPORTER = Importer(
    "torchrl",
    "a TorchRL buffer's dumps, or a TensorDict with next/done as a folder or HDF5",
    _detect,
    _describe,
)
