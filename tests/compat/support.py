"""Shared by the tests of the drop-in classes. `test_defect_<n>` is item n of a list in docs/migration.md."""

import resource
from contextlib import contextmanager

import pytest


@contextmanager
def failing_disk():
    """Expects the body to raise because no file can grow past a few bytes."""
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
    return "mes données/run 1/", [
        base / "mes données" / "run 1",
        str(base / "mes données/run 1"),
        "~/mes données/run 1",
    ]
