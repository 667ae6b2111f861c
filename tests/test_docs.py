"""The code in the docs runs, and their links lead somewhere.

A page's Python blocks run in order, in one namespace and one folder. They run in this process, which spares
importing torch and JAX for each page. A comment on the line above a fence changes that:

    <!-- test: script -->    It runs alone, as a program of its own.
    <!-- test: ray -->       The page's blocks with this mark are one program, with no network but loopback.
    <!-- test: commands -->  On a console block: each `$ replaydb` line runs.
    <!-- file: train.py -->  It is appended to that file, which a later block must name.
"""

import gc
import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from click.testing import CliRunner

from benchmarks import isolation
from replaydb._store.format.manifest import FEATURES
from replaydb.cli import main
from tests.marks import needs_cpprb, needs_tianshou

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"(?ms)^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$")
MARKS = {"python": r"|test: script|test: ray|file: \w+\.py", "console": r"|test: commands"}
OTHER_LABELS = {"json", "sh", "text", "toml", "yaml"}
LOOKS_LIKE_PYTHON = re.compile(
    r"(?m)^\s*(>>> |import \w|from [\w.]+ import |def \w+\(|(with |\w+ = )?(rdb|buf)\.\w+\()"
)


class Block(NamedTuple):
    mark: str
    label: str
    code: str
    line: int


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_in(text):
    return [
        Block(found[1] or "", found[2], found[3], text.count("\n", 0, found.start(3)))
        for found in FENCE.finditer(text)
    ]


def pages_with(is_wanted):
    pages = [page for page in PAGES if any(map(is_wanted, blocks_in(text_of(page))))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with(lambda block: block.label == "python" or block.mark)
def test_a_pages_code_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setitem(sys.modules, "ray", None)  # A block that lacks its mark fails, and starts nothing.
    namespace, blocks = {"__name__": "__main__"}, blocks_in(text_of(page))
    peers = {"from tianshou": needs_tianshou, "import cpprb": needs_cpprb}
    lacking = {line: mark.kwargs["reason"] for line, mark in peers.items() if mark.args[0]}
    left_out = {block: reason for block in blocks for line, reason in lacking.items() if line in block.code}
    try:
        for block in blocks:
            if block not in left_out:
                run(block, page, namespace)
    finally:
        namespace.clear()
        gc.collect()  # Buffers that were left open close now, in their own folder.
    if left_out:
        pytest.skip(f"{'. '.join(left_out.values())}. The other blocks passed")


def run(block, page, namespace):
    if block.mark.startswith("file: "):
        with open(block.mark.removeprefix("file: "), "a", encoding="utf-8") as file:
            file.write(block.code)
    elif block.mark == "test: commands":
        for command in re.findall(r"(?m)^\$ (.*)", block.code):
            program, *arguments = shlex.split(command, comments=True)
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("replaydb", 0), result.output
    elif block.mark == "test: script":
        Path("script.py").write_text(block.code, encoding="utf-8")
        done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    elif block.label == "python" and not block.mark:
        exec(compile("\n" * block.line + block.code, page, "exec"), namespace)


@pages_with(lambda block: block.mark == "test: ray")
def test_a_pages_code_for_ray_runs(page, tmp_path):
    if reason := isolation.unavailable():
        pytest.skip(reason)
    start = f"import os\nfrom benchmarks import isolation\nisolation.enter()\nos.chdir({str(tmp_path)!r})\n"
    code = "".join(block.code for block in blocks_in(text_of(page)) if block.mark == "test: ray")
    done = isolation.run([sys.executable, "-c", start + code], timeout=280)
    assert done.returncode == 0, done.stderr


def escapes_in(text):
    """What might be Python, and would not be run; or would start Ray outside its namespace."""
    blocks = blocks_in(text)
    for block in blocks:
        if block.label not in OTHER_LABELS | MARKS.keys() or not re.fullmatch(
            MARKS.get(block.label, ""), block.mark
        ):
            yield f"line {block.line}: the label {block.label!r} with the mark {block.mark!r}"
        elif block.label != "python" and LOOKS_LIKE_PYTHON.search(block.code):
            yield f"line {block.line}: Python under the label {block.label!r}"
        elif (
            block.label == "python"
            and block.mark != "test: ray"
            and re.search(r"import ray\b|ShardedBuffer\(", block.code)
        ):
            yield f"line {block.line}: Ray without its mark"
        elif block.mark.startswith("file: "):
            name = block.mark.removeprefix("file: ")
            if not any(f'"{name}"' in later.code for later in blocks if later.line > block.line):
                yield f"line {block.line}: nothing runs {name}"
    rest = FENCE.sub("", text)
    yield from re.findall(r"(?m)^[\s>]*(?:```|~~~).*|<pre.*|<!-- (?:test|file).*", rest)
    yield from (code for code in re.findall(r"\n\n((?:    .*\n)+)", rest) if LOOKS_LIKE_PYTHON.search(code))


def test_no_code_escapes_being_run():
    assert [(page.name, escape) for page in PAGES for escape in escapes_in(text_of(page))] == []


@pytest.mark.parametrize(
    "text",
    [
        "```py\nx = 1\n```\n",
        "```\nx = 1\n```\n",
        "```python title='a'\nx = 1\n```\n",
        "~~~python\nx = 1\n~~~\n",
        "- item\n\n    ```python\n    x = 1\n    ```\n",
        "Text.\n\n    import replaydb\n",
        "```text\nbuf.add(x=1)\n```\n",
        "<!-- test: skip -->\n```python\nx = 1\n```\n",
        "<!-- test: script -->\n\n```python\nx = 1\n```\n",
        "<!-- file: unused.py -->\n```python\nx = 1\n```\n",
        "<!-- test: script -->\n```python\nimport ray\n```\n",
    ],
)
def test_each_way_of_escaping_is_noticed(text):
    assert list(escapes_in(text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), f"{page.name} links to {target}"
        if heading.startswith("replaydb."):  # `make docs` checks that the member has an entry of its own.
            shown = re.findall(r"(?m)^::: (\S+)", text_of(path))
            assert {heading, heading.rpartition(".")[0]} & set(shown), f"{target} has no {heading}"
            pkgutil.resolve_name(heading)
        elif heading:
            titles = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", text_of(path)))
            assert heading in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    readme = text_of(PAGES[0])
    assert [page.name for page in DOCS.glob("*.md") if f"docs/{page.name}" not in readme] == []


def test_the_format_page_has_every_feature():
    names = re.findall(r"(?m)^\| (`.*?`) \|", text_of(DOCS / "format.md").partition("\n## Features")[2])
    assert [name for name in FEATURES if f"`{name}`" not in "".join(names)] == []


def test_troubleshooting_quotes_messages_that_the_source_has():
    files = [path for path in (ROOT / "src").rglob("*.py*") if path.suffix in (".py", ".pyx")]
    source = re.sub(r"""["']\n\s*f?["']""", "", "".join(map(text_of, files)))  # Joins split strings.
    messages = re.findall(r"(?m)^\| `([^`]+)` \|", text_of(DOCS / "troubleshooting.md"))
    assert len(messages) > 30
    assert [part for message in messages for part in message.split(" ... ") if part not in source] == []
