"""Writes a buffer or a store as a dataset that other programs read."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from replaydb._progress import Bar
from replaydb._store.remote.urls import local_path, remote_url, shown
from replaydb._values import as_flag
from replaydb.buffer import Buffer, engine_of
from replaydb.buffer import open as open_store
from replaydb.formats import _npz
from replaydb.formats._datasets import d4rl, lerobot_export, minari_export, mp4_export, robomimic_export
from replaydb.formats._excerpt import Excerpt, Exporter
from replaydb.formats._source import FormatError, check_options
from replaydb.formats._staging import staged_beside
from replaydb.sampling.readable import Readable, Subset

_WRITERS = d4rl, lerobot_export, minari_export, mp4_export, _npz, robomimic_export
EXPORTERS: dict[str, Exporter] = {module.EXPORTER.name: module.EXPORTER for module in _WRITERS}

EXPORT_FORMATS = tuple(EXPORTERS)
"""The names that `export_to` takes as `format`."""


def export_to(
    source: Buffer | Subset | str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    partition: int | str | None = None,
    fields: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    overwrite: bool = False,
    **options: Any,
) -> int:
    """Writes rows as a dataset for other programs, one whole episode after another.

    An episode with rows missing from its middle is written as several, so that no reader joins them. `dest`
    appears only if the export succeeds. Other threads' calls on the buffer wait until it is done.
    docs/datasets.md#exporting says what each field becomes.

    Args:
        source: A `Buffer`, a `Subset`, or the path or URL of a store, which may have a live writer.
        dest: The local file to write, or for LeRobot and Minari the dataset's folder.
        format: `"d4rl"`, `"lerobot"`, `"minari"`, `"mp4"`, `"npz"` or `"robomimic"`. By default it follows
            from how `dest` ends: `.hdf5` or `.h5` (D4RL), a version such as `-v0` (Minari), `.mp4` or `.npz`.
        partition: Exports only this one.
        fields: Exports only these, by top-level or flat name.
        exclude: Leaves these fields out.
        overwrite: Replaces an existing file. A folder is never replaced.
        **options: Those below, each for its format.

    Keyword Args:
        fps (float): For LeRobot and MP4, the steps a second. By default that of the imported dataset, or what
            a `timestamp` field in seconds tells, or else 30 with a warning.
        task (str): For LeRobot, the task of episodes that have none.
        robot_type (str): For LeRobot. By default that of the imported dataset.
        video (bool): For LeRobot, encodes JPEG and lossless cameras as H.264 too. That is smaller, and loses
            a little.
        env_args (dict): For robomimic, how it makes the environment for rollouts. By default the imported
            file's.
        env (Env | str): For Minari, an environment, a vector environment or an id. The spaces and spec of a
            single environment are recorded, without `Record` or `RecordVector`, so that
            `recover_environment()` works. A warning names anything that Gymnasium cannot make again. Without
            it the spaces are those of the imported dataset, or else unbounded ones, with `Discrete` for
            integer actions.
        dataset_id (str): For Minari. By default `dest` relative to Minari's root, or else its last part.

    Returns:
        How many rows were written.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(obs=np.zeros((6, 3)), done=np.arange(6) % 3 == 2)
        >>> rdb.export_to(buf, "demos.npz")
        6
    """
    if remote_url(dest):
        raise ValueError(f"Cannot export straight to {shown(dest)}. Export to a local path, then copy that.")
    target = local_path(dest)
    exporter = _find_exporter(target, format)
    check_options(exporter.name, exporter.write, 3, options)
    _check_minari_options(**options)
    _check_free(target, exporter, as_flag(overwrite, "overwrite"))
    with ExitStack() as stack:
        rows = (
            source if isinstance(source, Readable) else stack.enter_context(open_store(source, readonly=True))
        )
        if isinstance(buf := rows.buffer if isinstance(rows, Subset) else rows, Buffer):
            stack.enter_context(engine_of(buf).lock)
        excerpt = Excerpt(rows, partition, fields, exclude)
        layout = "{l_bar}{bar}| {elapsed}<{remaining}"
        total = len(excerpt.ids) * len(excerpt.fields)
        bar = stack.enter_context(Bar(None, "Exporting", total, leave=False, disable=None, bar_format=layout))
        excerpt.advance = bar.update
        with staged_beside(target) as staging:
            exporter.write(excerpt, staging, target, **options)
        return len(excerpt.ids)


def _find_exporter(target: Path, format: str | None) -> Exporter:
    if format is None:
        format = next((name for name, exporter in EXPORTERS.items() if exporter.claims(target)), None)
    if format is None:
        raise FormatError(
            f"The name {target.name!r} does not tell the format. End it in .npz, .mp4, .hdf5 (d4rl) or a "
            f"version such as -v0 (minari), or pass format (--format): {', '.join(EXPORTERS)}."
        )
    if not isinstance(format, str) or format not in EXPORTERS:
        raise FormatError(f"Cannot export to the format {format!r}. The formats are: {', '.join(EXPORTERS)}.")
    return EXPORTERS[format]


def _check_minari_options(env: Any = None, dataset_id: Any = None, **_: Any) -> None:
    if not (env is None or isinstance(env, str) or hasattr(env, "observation_space")):
        raise TypeError(f"env is a Gymnasium environment or its id, not {env!r}")
    if not (dataset_id is None or isinstance(dataset_id, str)):
        raise TypeError(f"dataset_id is a str, such as 'pendulum/expert-v0', not {dataset_id!r}")


def _check_free(target: Path, exporter: Exporter, overwrite: bool) -> None:
    if not target.exists():
        return
    if exporter.is_folder:
        if not target.is_dir() or any(target.iterdir()):
            raise FileExistsError(
                f"{target} already exists and is not an empty folder. Export to a new path."
            )
    elif not target.is_file():
        raise FileExistsError(f"{target} exists and is not a plain file. Give the name of a file to write.")
    elif not overwrite:
        raise FileExistsError(f"{target} already exists. Choose a new path, or pass overwrite (--overwrite).")
