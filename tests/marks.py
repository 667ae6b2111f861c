"""Skips for test dependencies that some supported Python lacks."""

import sys

import pytest

needs_tianshou = pytest.mark.skipif(sys.version_info < (3, 11), reason="Tianshou 2 needs Python 3.11")
