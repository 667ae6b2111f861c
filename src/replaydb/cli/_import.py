"""The import command, and the spelling of its options."""

import contextlib
import glob
from collections.abc import Iterator
from typing import Any

import click

import replaydb as rdb
from replaydb._store.disk.layout import IDENTITY
from replaydb._store.disk.scratch import Scratch
from replaydb._store.remote.urls import PathLike, local_path, remote_url, shown
from replaydb.cli import _wording as words
from replaydb.cli._terminal import not_blank, say
from replaydb.formats import FORMATS, preview_import
from replaydb.formats._importing import CodecWords, imported

_CODECS: dict[str, Any] = {
    "lossless": True,
    "small": "small",
    "jpeg": "jpeg",
    "video": "video",
    "none": False,
}
_COUNT = click.IntRange(min=1)


def _roles(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any] | None:
    roles: dict[str, Any] = {}
    for text in texts:
        role, equals, name = text.partition("=")
        if not equals or (role == "next" and name):
            raise click.BadParameter(f"{text!r} is not a role and a field, as reward=r or next.obs=obs2 are.")
        if role.startswith("next."):
            roles["next"] = (roles.get("next") or {}) | {role.removeprefix("next."): name or None}
        else:
            roles[role] = name or None
    return roles or None


def _renaming(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str] | None:
    pairs = [text.partition("=")[::2] for text in texts]
    if not all(all(old.split("/")) and all(new.split("/")) for old, new in pairs):
        raise click.BadParameter("give an old name and a new one, as in r=reward.")
    return dict(pairs) or None


def _compression(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    """The import's `fields` and `compress`."""
    fields, for_all = {}, []
    for text in texts:
        name, equals, how = text.rpartition("=")
        if not equals and text.partition(":")[0] not in ("jpeg", "video", "lossless", "none"):
            name, how = text, "lossless"
        codec, colon, quality = how.partition(":")
        if codec not in _CODECS or (colon and not quality.isdecimal()):
            raise click.BadParameter(
                f"{how!r} is not one of {', '.join(_CODECS)}, or a quality as in jpeg:95."
            )
        try:
            field = rdb.Field(compress=_CODECS[codec], quality=int(quality) if colon else None)
        except rdb.SchemaError as error:
            raise click.BadParameter(f"{error}.") from None
        if name in ("", "*"):
            for_all.append((text, field))
        else:
            fields[name] = field
    return {"fields": fields, "compress": CodecWords(for_all)}


def _partition(_: click.Context, __: click.Parameter, text: str | None) -> int | str | None:
    return int(text) if text and text.removeprefix("-").isdecimal() else text


@click.command("import")
@click.argument("paths", metavar="SOURCE... DEST", nargs=-1, required=True, callback=not_blank)
@click.option(
    "--dry-run", is_flag=True, help="Say what would be imported, and write nothing. DEST may be left out."
)
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    metavar="FORMAT",
    help=f"One of {', '.join(FORMATS)}.  [default: detected]",
)
@click.option("--name", help="Which buffer to read, where SOURCE holds several.")
@click.option(
    "--compress",
    multiple=True,
    callback=_compression,
    metavar="FIELD[=HOW]",
    help="Keep this field lossless, small, jpeg, video or none; jpeg:95 sets a quality. Just jpeg, video, "
    "lossless or none, or '*=HOW', is for every image. May be repeated.",
)
@click.option(
    "--standard-names",
    is_flag=True,
    help="Call the fields obs, action, reward, next_obs, terminated and truncated.",
)
@click.option(
    "--rename",
    multiple=True,
    callback=_renaming,
    metavar="OLD=NEW",
    help="Rename a field or group. May be repeated.",
)
@click.option(
    "--exclude", multiple=True, metavar="FIELD", help="Leave out a field, group or pattern. May be repeated."
)
@click.option(
    "--role",
    "roles",
    multiple=True,
    callback=_roles,
    metavar="ROLE=FIELD",
    help="Which field means what, as reward=r or next.obs=obs2; done= turns one off. May be repeated.",
)
@click.option("--partition", callback=_partition, metavar="NAME", help="Put every row in this partition.")
@click.option(
    "--rows", type=_COUNT, metavar="N", help="Read only the first N rows, as of a part-filled array."
)
@click.option("--skip-bad", is_flag=True, help="Leave out episodes and files that cannot be read.")
@click.option(
    "--max-episode-steps",
    type=_COUNT,
    metavar="N",
    help="The environment's time limit, for a file without timeouts.",
)
@click.option("--add-next", is_flag=True, help="Take missing next observations from the following rows.")
@click.option(
    "--episodes", metavar="PATTERN", help="The groups or files that are each an episode, as 'data/demo_*'."
)
@click.option("--episode-ends", metavar="ARRAY", help="The array that says at which row each episode ends.")
@click.option(
    "--axes",
    type=click.Choice(["episode,step", "step,env", "env,step"]),
    help="What the arrays' first two axes are.",
)
@click.option("--num-envs", type=_COUNT, metavar="N", help="The rows are those of N environments in turn.")
@click.option(
    "--reset-row",
    is_flag=True,
    help="Row 0 is the reset; actions and rewards lie with the observation they led to.",
)
@click.option("--mask", metavar="NAME", help="Read only the demonstrations in this mask (robomimic).")
@click.option(
    "--opencv/--no-opencv",
    default=None,
    help="Whether OpenCV made the JPEG frames (aloha).  [default: it did]",
)
@click.option("--split", metavar="NAME", help="Read only this split (rlds).")
@click.option(
    "--last-step/--no-last-step",
    default=None,
    help="Whether an episode's last step is a row, or only its final observation (rlds).  [default: a row]",
)
@click.option("--checkpoint", type=click.IntRange(min=0), metavar="N", help="Read only this one (dopamine).")
@click.option(
    "--move-rewards/--no-move-rewards",
    default=None,
    help="Whether an early file's rewards go to the row before (d3rlpy).  [default: they do]",
)
@click.option(
    "--tolerance-s",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="How far a video frame may lie from its row's time (lerobot).",
)
def import_(paths: tuple[str, ...], dry_run: bool, compress: dict[str, Any], **options: Any) -> None:
    """Make a store from a dataset or another buffer's files.

    Each SOURCE is a local file, folder, archive or glob, and is never changed. DEST must be new or empty, and
    appears only if the import succeeds.

    \b
    Examples:
      replaydb import hopper-medium-v2.hdf5 hopper --standard-names
      replaydb import aloha_episodes/ aloha --compress video
      replaydb import rollouts.h5 --episodes 'run_*' --dry-run
    """
    given = {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != ()
    }
    given |= {name: False for name in ("opencv", "last_step", "move_rewards") if options[name] is False}
    given |= {"axes": tuple(options["axes"].split(","))} if options["axes"] else {}
    given |= compress
    *sources, dest = paths
    if dry_run and (not sources or _is_a_source(dest)):
        sources.append(dest)
    if not sources:
        raise click.UsageError("Missing argument 'DEST'.")
    for source in filter(remote_url, sources):
        raise ValueError(f"Cannot import straight from {shown(source)}. Copy it to this machine first.")
    local = [local_path(source) for source in sources]
    if dry_run:
        click.echo(str(preview_import(local, **given)))
        say("Nothing was written.")
        return
    with _local(dest) as folder:
        buf, summary = imported(local, folder, **given)
        with buf:
            if remote_url(dest):
                buf.save(dest, meta=buf.meta or None)
            held = f"{words.count(len(buf), 'row')} in {words.count(len(buf.partitions), 'partition')}"
    click.echo(str(summary))
    say(f"Imported {held} to {shown(dest)}.")


def _is_a_source(last: str) -> bool:
    """A destination is new, empty or a store."""
    path = None if remote_url(last) else local_path(last)
    if path is None or not path.is_dir():
        return path is not None and (path.exists() or bool(glob.glob(str(path), recursive=True)))
    return any(path.iterdir()) and not (path / IDENTITY).exists()


@contextlib.contextmanager
def _local(dest: str) -> Iterator[PathLike]:
    if not remote_url(dest):
        yield local_path(dest)
        return
    with Scratch() as scratch:
        yield scratch.path
