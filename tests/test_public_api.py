"""Pins the public names and signatures. Programs rely on every line of public_api.txt.

To add to it: python -m tests.test_public_api > tests/public_api.txt
"""

import dataclasses
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import click

import replaydb
from replaydb.cli import main

MODULES = [
    "replaydb",
    "replaydb.distributed",
    "replaydb.formats",
    "replaydb.maintenance",
    *(
        f"replaydb.{package}.{module.name}"
        for package in ("compat", "integrations")
        for module in pkgutil.iter_modules([str(Path(replaydb.__file__).parent / package)])
        if not module.name.startswith("_")
    ),
]
PROTOCOL = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}
NOT_MADE_BY_USERS = {
    "Batch",
    "Checkpoint",
    "Connection",
    "ConnectionLoader",
    "DeviceCopy",
    "Episode",
    "Handle",
    "ImportSummary",
    "Loader",
    "Repair",
    "Rows",
    "ShardedLoader",
    "ShardedWriter",
    "Subset",
    "Verification",
    "ViewSource",
}


def signature(function):
    """Without annotations, which may change."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    plain = [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]
    return str(inspect.Signature(plain))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in value.__mro__[1:-2])}"
    else:
        yield name + ("" if value.__name__ in NOT_MADE_BY_USERS else signature(value))
        ours = [base for base in value.__mro__ if base.__module__.startswith("replaydb")]
        members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
        members |= (
            {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        )
        for member in sorted(members):
            if member in PROTOCOL:
                yield f"{name}.{member}"
            elif not member.startswith("_"):
                found = getattr(value, member, None)
                yield f"{name}.{member}{signature(found) if callable(found) else ''}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in sorted(main.commands.items()):
        words = [
            p.name.upper() if isinstance(p, click.Argument) else "/".join(p.opts) for p in command.params
        ]
        yield " ".join(["$ replaydb", name, *words])


def test_the_public_surface_is_as_promised():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_importing_replaydb_loads_no_extra():
    extras = [
        "fsspec",
        "gymnasium",
        "h5py",
        "jax",
        "matplotlib",
        "minari",
        "ray",
        "stable_baselines3",
        "torch",
    ]
    code = f"import sys, replaydb, replaydb.cli, replaydb.distributed; print(sys.modules.keys() & {extras})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


if __name__ == "__main__":
    print("\n".join(surface()))
