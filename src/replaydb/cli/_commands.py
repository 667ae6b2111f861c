"""The subcommands and their options."""

import dataclasses
import json
from typing import Any

import click

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.remote.urls import local_path, remote_url, shown
from replaydb.cli import _episodes, _info, _report
from replaydb.cli import _wording as words
from replaydb.cli._import import import_
from replaydb.cli._terminal import not_blank, plain_messages, progress_bar, say, table
from replaydb.formats import EXPORT_FORMATS
from replaydb.formats._staging import staged_beside

# Locations stay strings, as `Path` would turn "s3://bucket" into "s3:/bucket". They are printed through
# `shown`, which hides a URL's password.
_store = click.argument("store", callback=not_blank)
_dest = click.argument("dest", callback=not_blank)
_checkpoint = click.option(
    "--checkpoint", type=click.IntRange(min=1), metavar="N", help="Read this checkpoint, not the newest."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def _conditions(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[_episodes.Condition]:
    try:
        return list(map(_episodes.Condition.parse, texts))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _json_object(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        value = None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}.") from None
    if not (text is None or isinstance(value, dict)):
        raise click.BadParameter("""give a JSON object, as in '{"env_name": "Lift", "type": 1}'.""")
    return value


_where = click.option(
    "--where",
    multiple=True,
    callback=_conditions,
    metavar="CONDITION",
    help="Only episodes that meet this, such as success=true, 'return>10' or task~cup. May be repeated.",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        with plain_messages():
            return super().invoke(ctx)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="replaydb", prog_name="replaydb")
def main() -> None:
    """Look into, check, mend and convert replay buffers.

    A STORE is a replaydb folder, or a URL such as s3://bucket/run. No command changes a store that it
    reads, and each works while a training run is writing to it.
    """


@main.command()
@_store
@_checkpoint
@_json
def info(store: str, checkpoint: int | None, as_json: bool) -> None:
    """Show what a store holds.

    Lists its rows, fields, roles, partitions, checkpoints and meta. The rows themselves are not checked, so
    this is quick however large the store is.
    """
    with rdb.open(store, checkpoint=checkpoint, readonly=True, verify=False) as buf:
        if as_json:
            click.echo(json.dumps(_info.as_json(buf, shown(store)), indent=2))
        else:
            _info.show(buf, shown(store))


@main.command()
@_store
@_checkpoint
@click.option("--partition", metavar="NAME", help="List only this partition.")
@_where
@_json
def episodes(
    store: str, checkpoint: int | None, partition: str | None, where: list[_episodes.Condition], as_json: bool
) -> None:
    """List a store's episodes, with their attrs.

    A CONDITION is a name, one of = != < <= > >= ~ (contains), and a value. The name is an attr, or first_id,
    partition, stream, length, return, terminated or complete.

    \b
    Examples:
      replaydb episodes demos
      replaydb episodes demos --where success=true --where 'length<200'
    """
    with rdb.open(store, checkpoint=checkpoint, readonly=True, verify=False) as buf:
        listed = _episodes.chosen(buf, _episodes.partition_named(buf, partition), where)
    if as_json:
        click.echo(json.dumps(_episodes.as_json(listed), indent=2))
    else:
        _episodes.show(listed)


@main.command()
@_store
@_json
def verify(store: str, as_json: bool) -> None:
    """Check every byte of every checkpoint.

    Exits with 1 if anything is damaged.
    """
    with progress_bar("Verifying") as advance:
        found = maintenance.verify(store, progress=advance)
    if as_json:
        checkpoints = [
            {"number": number, "problem": problem} for number, problem in found.checkpoints.items()
        ]
        summary = {"ok": found.ok, "bytes_checked": found.bytes_checked, "problems": found.problems}
        click.echo(json.dumps(summary | {"checkpoints": checkpoints}, indent=2))
    else:
        table(
            [(f"checkpoint {number}", problem or "intact") for number, problem in found.checkpoints.items()]
        )
        table([(problem,) for problem in found.problems if problem not in found.checkpoints.values()])
    if not found.ok:
        intact = [number for number, problem in found.checkpoints.items() if problem is None]
        raise rdb.CorruptionError(
            f"{shown(store)} is damaged. "
            + (
                f"Checkpoint {max(intact)} is the newest intact one. "
                if intact
                else "No checkpoint is intact. "
            )
            + "`replaydb repair STORE DEST` copies what is intact to a new store."
        )
    if not as_json:
        checked = f"{words.count(len(found.checkpoints), 'checkpoint')}, {words.size(found.bytes_checked)}"
        say(f"{shown(store)} is intact ({checked}).")


@main.command()
@_store
@_dest
@_json
def repair(store: str, dest: str, as_json: bool) -> None:
    """Copy what is intact to a new store.

    Writes the new store to DEST and says what was lost. STORE is left as it is.
    """
    with progress_bar("Repairing") as advance:
        done = maintenance.repair(store, dest, progress=advance)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(done), indent=2))
        return
    lost = f"Lost {words.count(done.rows_lost, 'row')}." if done.rows_lost else "None of its rows was lost."
    say(
        f"Wrote {words.count(done.rows_kept, 'row')} of checkpoint {done.checkpoint} to {shown(dest)}. {lost}"
    )
    table([(note,) for note in done.notes])


main.add_command(import_)


@main.command()
@_store
@_dest
@click.option(
    "--format", type=click.Choice(EXPORT_FORMATS), help="The format to write.  [default: from DEST]"
)
@_checkpoint
@click.option("--partition", metavar="NAME", help="Export only this partition.")
@_where
@click.option(
    "--field", "fields", multiple=True, metavar="FIELD", help="Export only these fields. May be repeated."
)
@click.option("--exclude", multiple=True, metavar="FIELD", help="Leave this field out. May be repeated.")
@click.option("--overwrite", is_flag=True, help="Replace DEST if it is an existing file.")
@click.option(
    "--env", metavar="ID", help="The Gymnasium environment whose spaces and spec to record (minari)."
)
@click.option("--dataset-id", metavar="ID", help="The dataset's id (minari).  [default: from DEST]")
@click.option(
    "--fps",
    type=click.FloatRange(min=0, min_open=True),
    metavar="RATE",
    help="Steps a second (lerobot, mp4).  [default: the imported dataset's, or from timestamp, or 30]",
)
@click.option("--task", metavar="TEXT", help="The task of episodes that have none (lerobot).")
@click.option("--robot-type", metavar="NAME", help="The kind of robot (lerobot).")
@click.option(
    "--video", is_flag=True, default=None, help="Encode lossless and JPEG cameras as video too (lerobot)."
)
@click.option(
    "--env-args", callback=_json_object, metavar="JSON", help="env_name, type and env_kwargs (robomimic)."
)
def export(
    store: str,
    dest: str,
    checkpoint: int | None,
    partition: str | None,
    where: list[_episodes.Condition],
    fields: tuple[str, ...],
    **options: Any,
) -> None:
    """Write a store as a dataset, or its cameras as a video.

    The end of DEST tells the format: .npz, .mp4, .hdf5 or .h5 (d4rl), or a version such as -v0 (minari).
    For lerobot and robomimic, give --format.

    \b
    Examples:
      replaydb export runs/sac/replay pendulum.hdf5
      replaydb export demos good.npz --where success=true
      replaydb export demos pick_cube --format lerobot --fps 30
      replaydb export demos episode.mp4 --where first_id=320
      replaydb export runs/sac/replay ~/.minari/datasets/pendulum/sac-v0 --env Pendulum-v1
    """
    given = {option: value for option, value in options.items() if value is not None}
    with rdb.open(store, checkpoint=checkpoint, readonly=True) as buf:
        name = _episodes.partition_named(buf, partition)
        source: rdb.Buffer | rdb.Subset = buf
        if where:
            if not (listed := _episodes.chosen(buf, name, where)):
                raise ValueError("No episode meets every condition. `replaydb episodes STORE` lists them.")
            source = buf.select([episode for episode, _ in listed])
        rows = rdb.export_to(source, dest, partition=name, fields=fields or None, **given)
    say(f"Exported {words.count(rows, 'row')} to {shown(dest)}.")


@main.command()
@_store
@click.option(
    "-o",
    "--output",
    callback=not_blank,
    default="report.html",
    show_default=True,
    metavar="FILE",
    help="The page to write.",
)
@_checkpoint
@click.option(
    "--sample",
    type=click.IntRange(min=1),
    default=1_000_000,
    show_default=True,
    metavar="ROWS",
    help="How many rows the histograms read. Wide fields read fewer.",
)
@click.option("--all", "read_all", is_flag=True, help="Read every row, and check its bytes first.")
def report(store: str, output: str, checkpoint: int | None, sample: int, read_all: bool) -> None:
    """Write an HTML page about a store.

    The page is one file that needs no network: episode returns and lengths, attrs, frames, point clouds,
    rows by partition, fields and sizes, histograms with NaN and infinity counts, priorities and checkpoints.
    """
    if remote_url(output) or ((target := local_path(output)).exists() and not target.is_file()):
        raise ValueError(
            f"Cannot write the page to {shown(output)}. Give a local file, as in -o report.html."
        )
    with (
        rdb.open(store, checkpoint=checkpoint, readonly=True, verify=read_all) as buf,
        staged_beside(target) as staging,
        progress_bar("Reading") as advance,
    ):
        page = _report.render(buf, shown(store), sample=None if read_all else sample, progress=advance)
        staging.write_text(page, encoding="utf-8")
    say(f"Wrote {output} ({words.size(target.stat().st_size)}).")
