"""Drop-in replacements for five research buffers, which save to replaydb stores.

The modules are `hdf5_items`, `mtrl`, `multi_agent`, `multi_env` and `replay_memory`.
"""

import importlib
from types import ModuleType

__all__ = ["hdf5_items", "mtrl", "multi_agent", "multi_env", "replay_memory"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
