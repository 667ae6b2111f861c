"""Environments for the peers that cannot be installed beside the others. Each is made when first needed."""

from __future__ import annotations

import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import BUILD, Unavailable

# TorchRL's compiled sum tree loads only with the PyTorch that it was built for.
TORCH_FOR_TORCHRL = ("torch==2.14.1",)
REVERB = ("dm-reverb==0.14.0", "tensorflow-cpu==2.15.1")
REVERB_PYTHONS = ("python3.11", "python3.10")


def for_torchrl() -> Path:
    """A Python with this one's packages, and a PyTorch with which TorchRL's prioritized sampler works."""
    from torchrl.data import PrioritizedSampler

    try:
        PrioritizedSampler(1, 0.6, 0.4)
    except RuntimeError:
        return _made("torchrl", sys.executable, TORCH_FOR_TORCHRL, "6 GB", inherits=True)
    return Path(sys.executable)


def for_reverb() -> Path:
    """A Python with Reverb and TensorFlow, and without replaydb."""
    is_supported = "python{}.{}".format(*sys.version_info) in REVERB_PYTHONS
    base = sys.executable if is_supported else next(filter(None, map(shutil.which, REVERB_PYTHONS)), None)
    if base is None:
        raise Unavailable(f"Reverb needs {' or '.join(REVERB_PYTHONS)} on the PATH")
    return _made("reverb", base, REVERB, "1 GB", inherits=False)


def _made(name: str, base: str, packages: Sequence[str], size: str, *, inherits: bool) -> Path:
    folder = BUILD / "environments" / name
    python, stamp = folder / "bin" / "python", folder / "made-with.txt"
    recipe = "\n".join([str(Path(base).resolve()), *packages])
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"Installing {' and '.join(packages)} ({size}) in {folder}, once only...", file=sys.stderr)
        for command in (
            [base, "-m", "venv", "--clear", folder],
            [python, "-I", "-m", "pip", "install", "--quiet", "--no-compile", *packages],
        ):
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                cause = " ".join((done.stdout + done.stderr).strip().splitlines()[-2:])
                raise Unavailable(f"{' and '.join(packages)} could not be installed: {cause}")
        stamp.write_text(recipe)
    if inherits:  # Only now, or pip would have counted this environment's packages as installed.
        (packages_folder,) = folder.glob("lib/python*/site-packages")
        line = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        (packages_folder / "inherited.pth").write_text(line)
    return python
