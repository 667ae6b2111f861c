"""Skips for test dependencies that some supported Python lacks."""

import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

needs_tianshou = pytest.mark.skipif(sys.version_info < (3, 11), reason="Tianshou 2 needs Python 3.11")
needs_cpprb = pytest.mark.skipif(sys.version_info >= (3, 13), reason="cpprb does not build for Python 3.13")


def has(package, least):
    return Version(version(package)) >= Version(least)


def needs(package, least):
    return pytest.mark.skipif(not has(package, least), reason=f"it needs {package} {least}")


def jax_with_64_bits():
    import jax.experimental

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)
