"""Settings and fixtures for the whole suite.

Property tests are derandomized and quick. REPLAYDB_TEST_SCALE=20 runs twenty times as many examples, from a
fresh seed each time.
"""

import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(
    "tests.buffer.support",
    "tests.buffer.checks",
    "tests.buffer.reads",
    "tests.buffer.subjects",
    "tests.model",
    "tests.platforms.killing",
    "tests.roles.games",
)

os.environ["NUMBA_DISABLE_JIT"] = "1"  # Tianshou would compile for ten seconds.

_SCALE = int(os.environ.get("REPLAYDB_TEST_SCALE", "1"))

settings.register_profile(
    "replaydb",
    max_examples=100 * _SCALE,
    derandomize=_SCALE == 1,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
)
settings.load_profile("replaydb")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that both workers end together."""
    longest = ("test_state_machine.py", "test_cluster.py", "test_training_examples.py")
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture
def tiny_chunks():
    """Makes a few rows fill a chunk, spill to a file and roll a segment."""
    from tests.buffer.support import TINY, tuned

    with tuned(TINY):
        yield


@pytest.fixture(params=["default chunks", "tiny chunks"])
def any_chunks(request):
    """Runs a test at both chunk sizes."""
    if request.param == "tiny chunks":
        request.getfixturevalue("tiny_chunks")
