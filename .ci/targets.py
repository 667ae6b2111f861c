"""The platforms that replaydb is built for, and how to get a Python and packages for each."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]


@dataclass(frozen=True)
class Target:
    """A platform, under the name that each tool has for it."""

    name: str
    zig: str
    conda: str
    uv: str
    wheel: str
    suffix: str  # Of an extension module, with {} for the Python version.

    @property
    def system(self):
        return self.name.split("-")[0]


def _linux(machine, conda):
    return Target(
        name=f"linux-{machine}",
        zig=f"{machine}-linux-gnu.2.17",
        conda=conda,
        uv=f"{machine}-manylinux_2_28",
        wheel=f"manylinux_2_17_{machine}.manylinux2014_{machine}",
        suffix=f".cpython-{{}}-{machine}-linux-gnu.so",
    )


def _macos(name, machine, conda):
    return Target(
        name=f"macos-{name}",
        zig=f"{machine}-macos.11.0",
        conda=conda,
        uv=f"{machine}-apple-darwin",
        wheel=f"macosx_11_0_{name}",
        suffix=".cpython-{}-darwin.so",
    )


LINUX_X86 = _linux("x86_64", "linux-64")
LINUX_ARM = _linux("aarch64", "linux-aarch64")
WINDOWS = Target(
    name="windows-x86_64",
    zig="x86_64-windows-gnu",
    conda="win-64",
    uv="x86_64-pc-windows-msvc",
    wheel="win_amd64",
    suffix=".cp{}-win_amd64.pyd",
)
MACOS_ARM = _macos("arm64", "aarch64", "osx-arm64")
MACOS_X86 = _macos("x86_64", "x86_64", "osx-64")
TARGETS = {target.name: target for target in (LINUX_X86, LINUX_ARM, WINDOWS, MACOS_ARM, MACOS_X86)}
HOST = TARGETS.get(f"{sys.platform}-{platform.machine()}")  # None, unless it is Linux.


def say(text):
    print(f"== {text}", flush=True)


def run(*command, env=None, **options):
    words = [str(part) for part in command]
    finished = subprocess.run(words, env=os.environ | (env or {}), **options)
    if finished.returncode:
        sys.exit(f"FAILED, with status {finished.returncode}: {' '.join(words)}")
    return finished.stdout


def tool(*arguments, **options):
    """Runs a module of the `wheels` dependency group."""
    return run(sys.executable, "-m", *arguments, **options)


def conda_environment(prefix, target, version, packages=()):
    """Installs conda-forge's Python for any platform, unless it is there. Nothing in it is run."""
    build = "*_cpython" if version in ("3.10", "3.11", "3.12") else f"*_cp3{version[2:]}"  # With a GIL.
    specs = [f"python={version}.*={build}", *packages]
    record = prefix / "made-with.txt"
    if record.exists() and record.read_text().splitlines() == specs:
        return prefix
    if not shutil.which("micromamba"):
        sys.exit("FAILED: micromamba, which fetches each platform's Python, is not on PATH.")
    shutil.rmtree(prefix, ignore_errors=True)
    settings = {
        "MAMBA_ADD_PIP_AS_PYTHON_DEPENDENCY": "false",
        "CONDA_OVERRIDE_GLIBC": "2.28",
        "CONDA_OVERRIDE_OSX": "11.0",
    }
    source = ["--override-channels", "--channel", "conda-forge", "--platform", target.conda]
    run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, *source, *specs, env=settings)
    record.write_text("\n".join(specs))
    return prefix


def install_packages(folder, target, version, *requirements):
    """Unpacks wheels for any platform into a folder."""
    where = ["--target", folder, "--python-platform", target.uv, "--python-version", version]
    options = ["--quiet", "--python", sys.executable, "--only-binary", ":all:"]
    tool("uv", "pip", "install", *options, *where, *requirements, cwd=ROOT)
