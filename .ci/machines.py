"""The Pythons that `make platforms` tests: how each is installed, and started."""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from stacks import floors
from targets import (
    BUILD,
    HOST,
    LINUX_ARM,
    LINUX_X86,
    ROOT,
    WINDOWS,
    conda_environment,
    install_packages,
    run,
    say,
)

TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis"]
# What the core tests use beside them. The short form goes without.
MORE_PACKAGES = [
    "av",
    "cloudpickle",
    "fsspec",
    "h5py",
    "jinja2",
    "matplotlib",
    "pillow",
    "scipy",
    "simplejpeg",
]
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"]


@functools.cache
def confinement():
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*ONLY_LOOPBACK, "true"], stderr=subprocess.DEVNULL).returncode == 0:
            return ONLY_LOOPBACK
    say("NOTE: 'unshare -rn' and 'ip' cannot make a loopback-only network, so the tests run on this one")
    return []


def install_from_debian(needs):
    """`needs` has a package for each program or file."""
    missing = [package for need, package in needs.items() if not (shutil.which(need) or os.path.isfile(need))]
    if not missing:
        return
    command = ["apt-get", "install", "--yes", "-qq", "--no-install-recommends", *missing]
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit(f"FAILED: tools are missing. On Debian or Ubuntu, run: sudo {shlex.join(command)}")
    say(f"Installing {' '.join(missing)}")
    run("apt-get", "update", "-qq")
    patiently = ["-o", "DPkg::Lock::Timeout=300"]  # A new machine may be installing its updates.
    run(*command, *patiently, env={"DEBIAN_FRONTEND": "noninteractive"}, stdout=subprocess.DEVNULL)


class Machine:
    name = version = None
    target = HOST
    why_not = None  # Why this computer cannot run it.

    def __init__(self):
        self.prefix = BUILD / "platforms" / self.name
        self.python = self.prefix / "bin" / f"python{self.version}"
        self.packages = self.prefix / "lib" / f"python{self.version}" / "site-packages"
        self.needs = {}
        self.settings = {
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Compiling each import again is slow under an emulator.
            "PYTHONNOUSERSITE": "1",
            "PYTHONPATH": "",  # The wheel is tested, never the checkout.
        }

    def install(self, wheel, packages):
        conda_environment(self.prefix, self.target, self.version)
        self.add("--reinstall-package", "replaydb", wheel, *packages)

    def add(self, *requirements):
        install_packages(self.packages, self.target, self.version, *requirements)

    @contextlib.contextmanager
    def started(self):
        yield

    def path(self, path):
        """As its Python would write it."""
        return str(path)

    def launch(self, *command, log, env=None):
        """Returns whether it ended well."""
        settings = os.environ | self.settings | (env or {})
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
        return subprocess.run([*confinement(), *command], cwd=ROOT, env=settings, **streams).returncode == 0

    def run_python(self, *arguments, **options):
        return self.launch(self.python, *arguments, **options)


class Oldest(Machine):
    """The oldest Python, with the lowest version that is allowed of Gymnasium and of each dependency."""

    name, version = "oldest", "3.10"

    def install(self, wheel, packages):
        super().install(wheel, [*floors(wheel, ["gymnasium"]).values(), *packages])


class CondaForge(Machine):
    """With conda-forge's build of Python and of each dependency."""

    name, version = "conda-forge", "3.13"

    def install(self, wheel, packages):
        names = [{"xxhash": "python-xxhash"}.get(name, name) for name in floors(wheel, [])]
        conda_environment(self.prefix, self.target, self.version, names)
        self.add("--no-deps", "--reinstall-package", "replaydb", wheel)
        self.add(*packages)


class Arm(Machine):
    """Under QEMU, unless this computer is one."""

    name, version, target = "arm", "3.13", LINUX_ARM
    LIBRARIES = "/usr/aarch64-linux-gnu"

    def __init__(self):
        super().__init__()
        if self.target != HOST:
            self.emulated, self.python = self.python, self.python.with_name("python-under-qemu")
            self.settings["REPLAYDB_TEST_QEMU"] = "1"
            self.needs = {
                "qemu-aarch64": "qemu-user",
                f"{self.LIBRARIES}/lib/libc.so.6": "libc6-arm64-cross",
                f"{self.LIBRARIES}/lib/libstdc++.so.6": "libstdc++6-arm64-cross",
            }

    def install(self, wheel, packages):
        super().install(wheel, packages)
        if self.target != HOST:
            # With -0, `sys.executable` is this script, so a child process is emulated too.
            command = (
                f'qemu-aarch64 -cpu neoverse-n1 -L {self.LIBRARIES} -0 "$0" {shlex.quote(str(self.emulated))}'
            )
            self.python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            self.python.chmod(0o755)


class Windows(Machine):
    """Under Wine."""

    name, version, target = "windows", "3.12", WINDOWS
    why_not = None if HOST == LINUX_X86 else "Wine needs an x86-64 processor"

    def __init__(self):
        super().__init__()
        self.python, self.packages = self.prefix / "python.exe", self.prefix / "Lib" / "site-packages"
        self.needs = {"wine": "wine"}
        self.settings |= {
            "WINEDEBUG": "-all",
            # NumPy needs Microsoft's C library. The rest would download Mono and Gecko, show windows,
            # slow every `stat` down, or take Python's questions about the machine, which Wine cannot answer.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;"
            "mscoree,mshtml,winemenubuilder.exe,winedbg.exe,mountmgr.sys,wbemprox=",
            "WINEPATH": f"{self.path(self.prefix)};{self.path(self.prefix / 'Library' / 'bin')}",
        }

    def install(self, wheel, packages):
        super().install(wheel, packages)
        # Wine 8 aborts in CopyFile2. Without it, `shutil` copies as it does elsewhere.
        (self.packages / "wine.pth").write_text("import _winapi; del _winapi.CopyFile2\n")

    @contextlib.contextmanager
    def started(self):
        # Wine's folder has a link to the root directory, which is best kept out of a checkout.
        # Every process waits while Wine flushes a file, so the tests' files are in memory.
        with (
            tempfile.TemporaryDirectory(prefix="replaydb-wine-") as folder,
            tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as files,
        ):
            self.settings |= {"WINEPREFIX": folder, "TMPDIR": files}
            try:
                if not self.launch("wine", "winecfg", "-v", "win10", log=subprocess.DEVNULL):
                    sys.exit("FAILED: Wine does not start")
                yield
            finally:
                for option in ("--kill", "--wait"):
                    self.launch("wineserver", option, log=subprocess.DEVNULL)

    def path(self, path):
        return "Z:" + str(Path(path)).replace("/", "\\")

    def run_python(self, *arguments, **options):
        # Under Wine, Python does not start if its output is a file.
        through_a_pipe = ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | cat', "bash"]
        return self.launch(*through_a_pipe, "wine", self.python, *arguments, **options)


MACHINES = {machine.name: machine for machine in (Arm, Windows, Oldest, CondaForge)}  # The slowest first.
