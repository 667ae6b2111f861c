"""Every public name and argument is documented and has a place on the site, and the examples are right.

`make docs` checks the built pages against the same names.
"""

import ast
import doctest
import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from tests.distributed.sharded import fake_ray

ROOT = Path(__file__).parents[1]
PACKAGE = Path(rdb.__file__).parent
SURFACE = (ROOT / "tests" / "public_api.txt").read_text()
PUBLIC = re.findall(r"(?m)^replaydb[\w.]+", SURFACE)
NAMES = [name for name in PUBLIC if not name.endswith("__")]


def mentions(doc, name):
    """As an entry of Args or Attributes, or as code in a sentence."""
    return re.search(rf"(?m)^    \**{name}:|`{name}(=[^`]*)?`", doc.partition("\nExamples:")[0]) is not None


def own_doc(value):
    """What `help` shows, unless that is a dataclass's made-up one or comes from another library."""
    doc = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and doc.startswith(f"{value.__name__}(") else doc


def doc_of_member(kind, member):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("replaydb")]
    values = [vars(base)[member] for base in ours if member in vars(base)]
    described = (
        value for value in values if callable(value) or isinstance(value, property | cached_property)
    )
    return next(filter(None, map(own_doc, described)), "")


def with_referred(doc):
    """A docstring may leave its arguments to another, as in "As `Buffer.sample`"."""
    referred = re.findall(r"(?:\A[Aa]s|are\s+as\s+for)\s+`((?:Buffer|Sampler)[\w.]*)`", doc)
    others = (with_referred(inspect.getdoc(resolve(name))) for name in referred)
    return "\n".join([doc.partition("\nExamples:")[0], *others])


def resolve(name):
    return pkgutil.resolve_name(name if name.startswith("replaydb") else f"replaydb.{name}")


def undocumented(name):
    owner, _, member = name.rpartition(".")
    if owner in PUBLIC:
        kind = resolve(owner)
        value, doc = getattr(kind, member, None), doc_of_member(kind, member)
        if not doc:
            return [] if any(mentions(own_doc(base), member) for base in kind.__mro__) else [name]
    else:
        value = resolve(name)
        if not callable(value):
            return []  # A constant's docstring is only in the source, where the site's build looks.
        if not (doc := own_doc(value)):
            return [name]
        if inspect.isclass(value):
            made_by_users = f"\n{name}(" in SURFACE
            if not made_by_users or "not public" in (value.__init__.__doc__ or ""):
                return []
            value = value.__init__ if inspect.isfunction(value.__init__) else None
    arguments = set(inspect.signature(value).parameters if callable(value) else ()) - {"self", "_", "__"}
    return [f"{name}({each})" for each in arguments if not mentions(with_referred(doc), each)]


def test_every_public_name_and_argument_is_documented():
    assert [missing for name in NAMES for missing in undocumented(name)] == []


def test_every_public_name_has_a_place_on_the_site():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    shown = set(re.findall(r"(?m)^::: (\S+)$", pages))
    with_members = shown - set(re.findall(r"(?m)^::: (\S+)\n.*members: false", pages))
    again = {"replaydb.formats.export_to", "replaydb.formats.import_from"}  # Shown as replaydb's.
    assert [
        name for name in NAMES if name not in shown | again and name.rpartition(".")[0] not in with_members
    ] == []


@pytest.mark.parametrize(
    ("stub", "kind"),
    [
        ("_kernels/write/writer.pyi", "Buffer"),
        ("distributed/_processes/outbox.pyi", "distributed.Connection"),
    ],
)
def test_help_shows_for_native_methods_what_editors_and_the_site_do(stub, kind):
    functions = [
        node for node in ast.walk(ast.parse((PACKAGE / stub).read_text())) if hasattr(node, "returns")
    ]
    in_stub = {node.name: ast.get_docstring(node) for node in functions if node.name in ("add", "extend")}
    assert in_stub == {name: inspect.getdoc(getattr(resolve(kind), name)) for name in ("add", "extend")}


def docstrings():
    """Read from the source, so that none is missed and no extra is imported to find them."""
    for path in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")]):
        if re.search(r">>> |```|docs/", text := path.read_text(encoding="utf-8")):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    yield f"{path.stem}.{getattr(node, 'name', '')}", ast.get_docstring(node) or ""


DOCSTRINGS = list(docstrings())


@pytest.mark.parametrize("doc", [pytest.param(doc, id=name) for name, doc in DOCSTRINGS if ">>> " in doc])
def test_an_example_prints_what_it_shows(doc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "ShardedBuffer(" in doc:
        fake_ray.run_actors_here(monkeypatch)
    example = doctest.DocTestParser().get_doctest(doc, {"np": np, "rdb": rdb}, "example", None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_no_docstring_has_code_in_a_fence_where_it_would_not_run():
    assert [name for name, doc in DOCSTRINGS if "```" in doc] == []
