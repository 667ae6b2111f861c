"""Fuzzes the readers, with the kernels built under AddressSanitizer and UBSan.

python -m tests.fuzz --seconds 300 [--seed N] [TARGET ...]
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "fuzz"
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def build():
    """A second copy of the package, so that the one in src/ stays fast."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", BUILD / "src", ignore=ignored, dirs_exist_ok=True)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy2(ROOT / name, BUILD)
    flags = {"CFLAGS": f"{SANITIZE} -O0 -g1 -w", "LDFLAGS": SANITIZE, "CC": "gcc"}
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=BUILD, env=os.environ | flags, check=True, stdout=subprocess.DEVNULL)


def runtime(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0, help="the first case; each case is repeatable alone")
    arguments = parser.parse_args()
    build()
    environment = {
        "PYTHONPATH": os.pathsep.join([str(BUILD / "src"), str(ROOT)]),
        "PYTHONMALLOC": "malloc",
        "OMP_NUM_THREADS": "1",
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:max_allocation_size_mb=512:malloc_context_size=2",
    }
    command = [sys.executable, "-m", "tests.fuzz.cases", str(arguments.seconds), str(arguments.seed)]
    sys.exit(subprocess.run([*command, *arguments.targets], env=os.environ | environment).returncode)


if __name__ == "__main__":
    main()
