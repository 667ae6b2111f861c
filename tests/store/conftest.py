import os
import tempfile
from pathlib import Path

import pytest

from replaydb._store.remote import location, mirror
from tests.store.s3 import s3_server, s3_url  # noqa: F401
from tests.systems import WINDOWS

pytest.register_assert_rewrite(
    "tests.store.support", "tests.store.disk", "tests.store.scenario", "tests.store.curating"
)


@pytest.fixture(scope="module")
def ram():
    """A directory for thousands of small stores; in memory, where the system offers that."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory, ignore_cleanup_errors=WINDOWS) as path:
        yield Path(path).resolve()


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Where temporary directories go."""
    (path := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    monkeypatch.setenv("TMPDIR", str(path))
    return path


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(location, "RETRY_SECONDS", (0.001,))
    monkeypatch.setattr(mirror, "RETRY_SECONDS", (0.05, 0.05))


@pytest.fixture
def flaky(monkeypatch, tmp_path, quick_retries, temporary):
    """Has the `url` and `folder` of a store, and takes a hook as `before`."""
    fsspec = pytest.importorskip("fsspec")
    from tests.store.flaky import FlakyFileSystem

    class ForOneTest(FlakyFileSystem):
        folder = tmp_path / "remote"
        url = f"flaky://host{folder}"

        @classmethod
        def hook(cls, before):
            cls.before = staticmethod(before or FlakyFileSystem.before)

    fsspec.register_implementation("flaky", ForOneTest, clobber=True)
    return ForOneTest


@pytest.fixture(params=["s3", "flaky"])
def url(request, quick_retries, temporary):
    """An object store, and a file system with directories."""
    value = request.getfixturevalue("s3_url" if request.param == "s3" else "flaky")
    return getattr(value, "url", value)
