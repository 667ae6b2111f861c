"""Shared by the tests of the drop-in classes. `test_defect_<n>` is item n of a list in docs/migration.md."""

import multiprocessing
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.systems import WINDOWS


@contextmanager
def failing_disk():
    """Expects the body to raise because no file can grow past a few bytes."""
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def spellings(base, monkeypatch):
    """One folder with a space and accents, as a path to write to and as the other ways to name it."""
    monkeypatch.chdir(base)
    monkeypatch.setenv("HOME", str(base))
    monkeypatch.setenv("USERPROFILE", str(base))
    return "mes données/run 1/", [
        base / "mes données" / "run 1",
        str(base / "mes données/run 1"),
        "~/mes données/run 1",
    ]


each_release = pytest.mark.parametrize("release", ["1.0", "1.1"])


def released(name, destination, release):
    """A copy of what that release's class saved. Its test says what that holds."""
    folder = "released" if release == "1.0" else f"released-{release}"
    return shutil.copytree(Path(__file__).parent / folder / name, destination / name)


def in_forked_child(function):
    """What `function` returns there."""
    if WINDOWS:
        pytest.skip("Windows has no fork")
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(function()))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        child.join()


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
