"""Imports optional dependencies on use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises an `ImportError` that gives the install command."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which could not be imported ({error}). "
            f'Install it with: pip install "replaydb[{extra}]"'
        ) from error
