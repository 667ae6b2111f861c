import importlib
import re
import sys

import numpy as np
import pytest

from replaydb import _tensors


@pytest.mark.parametrize(
    ("extra", "library"),
    [
        ("gymnasium", "gymnasium"),
        ("pettingzoo", "pettingzoo"),
        ("sb3", "stable_baselines3"),
        ("torch", "torch"),
        ("torchrl", "torchrl"),
    ],
)
def test_an_integration_without_its_library_gives_the_install_command(monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"replaydb.integrations.{extra}", raising=False)
    with pytest.raises(ImportError, match=re.escape(f'pip install "replaydb[{extra}]"')):
        importlib.import_module(f"replaydb.integrations.{extra}")


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_conversion_without_its_library_gives_the_install_command(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=re.escape(f'pip install "replaydb[{library}]"')):
        getattr(_tensors, f"to_{library}")(np.zeros(1))
