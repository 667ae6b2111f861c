"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import graphlib
import re
from pathlib import Path

import replaydb

PACKAGE = Path(replaydb.__file__).parent
TREES = {
    path: ast.parse(path.read_text()) for path in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")])
}
# Underscores that are part of a public interface: named tuples', and the frame of a warning.
PUBLIC_UNDERSCORES = {"_replace", "_asdict", "_make", "_fields", "_getframe"}


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def package_of(path):
    return path.relative_to(PACKAGE).parts[0]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_UNDERSCORES


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node).startswith("self._"):
            yield getattr(node, "attr", None)


def imports_of(path):
    """Wherever they stand: in functions, under TYPE_CHECKING, and in Cython."""
    pattern = r"(?m)^\s*from (replaydb[\w.]*) c?import (\([^)]*\)|.*)|^\s*import (replaydb[\w.]*)"
    for module, names, plain in re.findall(pattern, path.read_text()):
        yield module or plain, re.findall(r"\w+", re.sub(r" as \w+|#.*", "", names))


SOURCES = [path for path in sorted(PACKAGE.rglob("*.p[xy]*")) if path.suffix in (".py", ".pyx", ".pxd")]
MODULES = {module_of(path) for path in SOURCES}


def test_no_package_reaches_into_anothers_private_attributes():
    own = {}
    for path, tree in TREES.items():
        own.setdefault(package_of(path), set()).update(names_defined(tree))
    ours = set().union(*own.values())
    reaches = [
        f"{module_of(path)}:{node.lineno} {node.attr}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and is_private(node.attr)
        and node.attr in ours - own[package_of(path)]
    ]
    assert reaches == []


def test_no_private_name_is_imported():
    imported = [
        f"{module_of(path)}: {module}.{name}"
        for path in SOURCES
        for module, names in imports_of(path)
        for name in names
        if is_private(name) and f"{module}.{name}" not in MODULES
    ]
    assert imported == []


def test_no_method_is_replaced_on_an_instance():
    """mypy refuses it, unless it is told not to or the assignment is disguised."""
    disguises = r"method-assign|\.__class__ = |vars\(\w*(buffer|engine|loader)\)|MethodType"
    assert [module_of(path) for path in SOURCES if re.search(disguises, path.read_text())] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {}
    for path in SOURCES:
        for module, names in imports_of(path):
            targets = {f"{module}.{name}" if f"{module}.{name}" in MODULES else module for name in names}
            graph.setdefault(module_of(path), set()).update((targets or {module}) - {module_of(path)})
    graphlib.TopologicalSorter(graph).prepare()


def test_the_architecture_page_names_every_folder():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    diagram = page.split("```text")[1].split("```")[0]
    folders = {path.parent.name for path in PACKAGE.rglob("__init__.py")} - {"replaydb"}
    assert set(re.findall(r"(\w+)/", diagram)) == folders
