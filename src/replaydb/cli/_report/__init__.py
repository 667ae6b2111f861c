"""`replaydb report`: one self-contained HTML page about a store."""

import time
from collections.abc import Callable

from replaydb._extras import require
from replaydb._store.remote.urls import local_path, remote_url
from replaydb.buffer import Buffer
from replaydb.cli import _wording as words


def render(buf: Buffer, store: str, *, sample: int | None, progress: Callable[[int, int], None]) -> str:
    require("matplotlib", "report")
    jinja2 = require("jinja2", "report")
    from replaydb.cli._report import _charts, _sections

    with _charts.style():
        sections = _sections.gather(buf, sample, progress)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        text=words.printable,
        count=words.count,
        size=words.size,
        number=words.number,
        moment=words.moment,
        traits=words.traits,
        shape=lambda field: words.shape(field).replace(" x ", " \N{MULTIPLICATION SIGN} "),
        commas="{:,}".format,
        percent="{:.1%}".format,
    )
    title = store.rstrip("/").rpartition("/")[2] if remote_url(store) else local_path(store).name
    return str(
        templates.get_template("page.html").render(sections, store=store, title=title, now=time.time())
    )
