"""The trajectories of the imitation library: an Arrow folder, and before that a `.npz` file or a pickle."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaydb.formats._media.parquet import arrow, values_of
from replaydb.formats._pickles.inert import Inert, plain_data
from replaydb.formats._session import remembered
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Arrays, Dataset, Part, Run
from replaydb.formats._shapes.views import numbers_in, raised_at
from replaydb.formats._source import FormatError, Importer
from replaydb.formats._trees.opening import check_downloaded, open_tree, tree_if
from replaydb.formats._trees.pickled import is_pickle, pickled, tree_of

_TIME_LIMIT = "TimeLimit.truncated"
_IN_TUPLES = ("acts", "obs", "rews", "infos")  # Its first trajectories were named tuples.


def _detect(path: Path) -> bool:
    if tree := tree_if(path, "npz"):
        return {"obs", "acts", "indices", "terminal"} <= set(tree.names())
    if is_pickle(path):
        found = pickled(path).value
        first = found[0] if isinstance(found, list | tuple) and found else None
        return type(first) is Inert and first.kind.startswith("imitation.") and ".Trajectory" in first.kind
    info = path / "dataset_info.json"
    is_saved = info.is_file() and (path / "state.json").is_file()
    return is_saved and all(name in info.read_bytes() for name in (b'"obs"', b'"acts"', b'"terminal"'))


def _describe(path: Path, *, max_episode_steps: int | None = None) -> Dataset:
    endings: dict[Any, list[int]] = {}
    if tree_if(path, "npz"):
        parts = [Part(str(path), lambda: _flat(path, endings))]
    else:
        records = _in_folder(path) if path.is_dir() else _in_pickle(path)
        names = (f"trajectory {k} of {path}" for k in range(len(records)))
        parts = [
            Part(name, functools.partial(_episode, record, name, endings))
            for name, record in zip(names, records, strict=True)
        ]

    def notes() -> Iterator[str]:
        lengths = [length for own in endings.values() for length in own]
        if (tied := lengths.count(most := max(lengths, default=0))) > 1 and not max_episode_steps:
            yield (
                f"{tied:,} episodes terminate after {most:,} steps, the most of any, and imitation calls a "
                f"time limit terminal too. If that is one, pass max_episode_steps={most}"
            )

    return Dataset(parts, notes=notes)


def _with_flags(arrays: Arrays, ends: Any, terminal: Any, terminated_lengths: list[int]) -> Arrays:
    """`terminal` says only that the episode is over. Its last info may say that this was a time limit."""
    cut = ~terminal
    if flags := arrays.get(f"infos/{_TIME_LIMIT}") or arrays.get("infos"):
        for k, end in enumerate(ends.tolist()):
            info = flags.read(end - 1, end)[0] if 0 < end <= (flags.length or 0) else None
            flag = info.get(_TIME_LIMIT) if isinstance(info, dict) else info
            cut[k] |= isinstance(flag, bool | np.bool_) and bool(flag)
    lengths = np.diff(ends, prepend=0)
    terminated_lengths += lengths[~cut].tolist()
    last, count = ends[lengths > 0] - 1, int(ends[-1])
    flagged = {"done": raised_at(last, count), "truncated": raised_at(last[cut[lengths > 0]], count)}
    return {**arrays, **flagged}


def _flat(path: Path, endings: dict[Any, list[int]]) -> Run:
    tree = open_tree(path)
    arrays = {name: own for name, own in tree.arrays().items() if name not in ("indices", "terminal")}
    starts = numbers_in(tree.array("indices"), "indices", path, "iu")
    ends = np.append(starts, tree.array("acts").length or 0).astype(np.int64)
    terminal = numbers_in(tree.array("terminal"), "terminal", path) != 0
    if len(terminal) != len(ends):
        raise FormatError(
            f"'indices' in {path} make {len(ends):,} episodes, but 'terminal' has {len(terminal):,}."
        )
    infos = arrays["infos"].whole() if "infos" in arrays else None
    if isinstance(infos, list) and all(isinstance(own, dict | None) and not own for own in infos):
        del arrays["infos"]
    endings[path] = []
    return Run(_with_flags(arrays, ends, terminal, endings[path]), ends.tolist())


def _episode(record: Callable[[], dict[str, Any]], where: str, endings: dict[Any, list[int]]) -> Run:
    own = {name: value for name, value in record().items() if value is not None}
    terminal = own.pop("terminal", True)
    tree = tree_of(own, where)
    if not isinstance(terminal, int | np.bool_) or "obs" not in tree:
        raise FormatError(f"{where} lacks its observations, or its flag 'terminal'.")
    ends = np.array([tree.array("acts").length or 0], np.int64)
    endings[where] = []
    return layouts.episode(_with_flags(tree.arrays(), ends, np.array([bool(terminal)]), endings[where]))


def _in_pickle(path: Path) -> list[Callable[[], dict[str, Any]]]:
    def record(k: int) -> dict[str, Any]:
        own = plain_data(pickled(path).value[k])
        if isinstance(own, tuple):
            return dict(zip(_IN_TUPLES, own, strict=False))
        if not isinstance(own, dict):
            raise FormatError(f"Item {k} of {path} is not a trajectory.")
        seen = own.get("obs")
        return {**own, "obs": seen.get("_d", seen)} if isinstance(seen, dict) else own  # A `DictObs`.

    return [functools.partial(record, k) for k in range(len(pickled(path).value))]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (arrow().ArrowException, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"{path} is damaged or only partly downloaded: {error!r}.") from None


def _in_folder(path: Path) -> list[Callable[[], dict[str, Any]]]:
    check_downloaded(path / "state.json")
    with _reading(path / "state.json"):
        names = [own["filename"] for own in json.loads((path / "state.json").read_bytes())["_data_files"]]
        files = [path / Path(name).name for name in names]
    return [functools.partial(_row, file, k) for file in files for k in range(len(_table(file)))]


def _table(file: Path) -> Any:
    """Mapped, and not read."""

    def load() -> Any:
        check_downloaded(file)
        if not file.is_file():
            raise FormatError(f"{file} is missing: the download is partial.")
        with _reading(file), arrow().memory_map(str(file)) as mapped:
            mapped.seek(max(mapped.size() - 4, 0))
            if mapped.read() != bytes(4):  # Arrow takes a stream that stops between two batches for whole.
                raise FormatError(f"{file} is cut short: the download is partial.")
            mapped.seek(0)
            table = arrow().ipc.open_stream(mapped).read_all()
            table.validate(full=True)
        return table

    return remembered(file, load)


def _row(file: Path, k: int) -> dict[str, Any]:
    """Infos are jsonpickle's text, which is read as plain JSON."""
    table = _table(file)
    with _reading(file):
        cells = {name: table[name][k] for name in table.column_names}
        own = {
            name: values_of(cell.values)
            if getattr(cell, "values", None) is not None and name != "terminal"
            else cell.as_py()
            for name, cell in cells.items()
        }
        return {**own, "infos": [json.loads(text) for text in own.get("infos", ())] or None}


IMPORTER = Importer(
    "imitation",
    "trajectories with obs, acts and terminal, as an Arrow folder, a .npz file or a pickle",
    _detect,
    _describe,
)
