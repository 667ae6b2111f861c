"""What the commands print: lines, tables, progress bars, warnings and errors."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from replaydb._progress import Bar
from replaydb.cli._wording import printable
from replaydb.errors import ReplayError


def not_blank(_: click.Context, __: click.Parameter, value: Any) -> Any:
    if not value or (isinstance(value, tuple) and not all(value)):
        raise click.BadParameter("it is empty.")
    return value


def say(line: str = "") -> None:
    click.echo(printable(line))


def table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> None:
    """Prints indented columns; those in `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        )
        click.echo(("  " + "  ".join(padded)).rstrip())


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a `(done, total)` callback. The bar shows only on a terminal, once work takes a while."""
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with Bar(desc=title, total=1, disable=None, leave=False, delay=0.5, bar_format=layout) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Shows warnings and users' errors as messages, without source lines or tracebacks."""

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        click.echo(f"Warning: {_paragraph(str(message))}", err=True)

    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows takes few of a name's letters.
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            yield
        except BrokenPipeError:
            raise  # click ends quietly, as `replaydb info | head` needs
        except (ReplayError, OSError, ValueError, ImportError) as error:
            raise click.ClickException(_paragraph(_cause(error))) from error


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error)


def _paragraph(text: str) -> str:
    # Later lines are indented, so that a line break inside a name cannot pass for a message of its own.
    return "\n  ".join(printable(line) for line in text.split("\n"))
