"""Builds the sdist, and from it wheels for other platforms and Pythons, with zig as the C compiler.

python .ci/wheels.py [--targets NAME ...] [--pythons VERSION ...]
"""

import argparse
import contextlib
import functools
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ziglang
from targets import (
    BUILD,
    LINUX_X86,
    PYTHONS,
    ROOT,
    TARGETS,
    conda_environment,
    install_packages,
    run,
    say,
    tool,
)

WORK = BUILD / "wheels"
SOURCE = WORK / "source"
ZIG = Path(ziglang.__file__).with_name("zig")
# What Python's own flags would give. Unless told not to, zig adds UBSan to code that it does not optimise.
FLAGS = ["-DNDEBUG", "-fno-strict-overflow", "-fno-sanitize=undefined"]


@contextlib.contextmanager
def working_in(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


class Source:
    """The sdist, and what all its wheels share: the Python files, the metadata and Cython's C."""

    def __init__(self, output):
        say("Building the sdist, and running Cython on it")
        with tempfile.TemporaryDirectory() as folder:
            tool("build", "--quiet", "--sdist", "--no-isolation", "--outdir", folder, ROOT)
            (sdist,) = Path(folder).iterdir()
            output.mkdir(parents=True, exist_ok=True)
            self.sdist = Path(shutil.copy(sdist, output))
        # Files keep their times, so Cython redoes only what has changed.
        shutil.rmtree(SOURCE / "src", ignore_errors=True)
        SOURCE.mkdir(parents=True, exist_ok=True)
        run("tar", "-xzf", self.sdist, "--strip-components=1", cwd=SOURCE)

        self.shared = WORK / "shared"
        shutil.rmtree(self.shared, ignore_errors=True)
        self.shared.mkdir()
        commands = ["build_py", "--build-lib", self.shared, "dist_info", "--output-dir", self.shared]
        run(sys.executable, "setup.py", "--quiet", *commands, cwd=SOURCE)

        with working_in(SOURCE):
            setup = runpy.run_path("setup.py")
            kernels = setup["kernels"]()
            self.c_files = dict(zip([k.name for k in kernels], setup["translate"](kernels), strict=True))
        self.flags = [
            *FLAGS,
            *setup["GCC_FLAGS"],
            *(f"-D{name}={value}" for name, value in setup["MACROS"]),
            *(f"-I{folder}" for folder in setup["INCLUDES"]),
        ]

    def wheel(self, target, version, output, *, optimise=True):
        """Returns the wheel's path. zig keeps what it has compiled, so a second build is quick."""
        say(f"Compiling for {target.name} and Python {version}" + ("" if optimise else ", unoptimised"))
        digits = version.replace(".", "")
        flags = [*self.flags, *([] if optimise else ["-O0"]), *target_flags(target, version)]
        with tempfile.TemporaryDirectory() as name:
            tree = shutil.copytree(self.shared, Path(name, "tree"))

            def compile_kernel(module):
                path = tree / (module.replace(".", "/") + target.suffix.format(digits))
                # Windows' linker leaves other files beside its output.
                linked = Path(tempfile.mkdtemp(dir=name), path.name)
                run(ZIG, "cc", "-shared", "-s", *self.c_files[module], *flags, "-o", linked, cwd=SOURCE)
                linked.rename(path)

            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(compile_kernel, self.c_files))
            wheel = pack(tree, [f"cp{digits}-cp{digits}-{tag}" for tag in target.wheel.split(".")])
            if target.system == "linux":
                check_manylinux(wheel, target)
            output.mkdir(parents=True, exist_ok=True)
            return Path(shutil.copy(wheel, output))


@functools.cache
def numpy_headers(target):
    """They differ between platforms, but not between Pythons."""
    folder = WORK / "numpy" / target.name
    install_packages(folder, target, "{}.{}".format(*sys.version_info), "numpy>=2")
    return folder / "numpy" / "_core" / "include"


def target_flags(target, version):
    # zig's own test for AVX2 and the like always says no, so GCC's is linked.
    packages = ["libgcc-devel_linux-64"] if target == LINUX_X86 else []
    python = conda_environment(WORK / "pythons" / f"{target.name}-{version}", target, version, packages)
    flags = ["-target", target.zig, f"-I{numpy_headers(target)}", *python.glob("lib/gcc/*/*/libgcc.a")]
    if target.system == "windows":
        # Older Pythons' headers define MS_WIN64 only for Microsoft's compiler.
        library = python / "libs" / f"python{version.replace('.', '')}.lib"
        return [*flags, f"-I{python / 'include'}", "-DMS_WIN64=", library]
    flags += [f"-I{python / 'include' / f'python{version}'}", "-fPIC"]
    # The interpreter that loads a module gives it Python's functions.
    return [*flags, "-undefined", "dynamic_lookup"] if target.system == "macos" else flags


def pack(tree, tags):
    (metadata,) = tree.glob("*.dist-info")
    lines = ["Wheel-Version: 1.0", "Generator: replaydb", "Root-Is-Purelib: false"]
    (metadata / "WHEEL").write_text("".join(f"{line}\n" for line in lines + [f"Tag: {tag}" for tag in tags]))
    tool("wheel", "pack", "--dest-dir", tree.parent, tree, stdout=subprocess.DEVNULL)
    (wheel,) = tree.parent.glob("*.whl")
    return wheel


def check_manylinux(wheel, target):
    """The wheel needs no library, nor any version of one, that its tag does not promise."""
    report = json.loads(tool("auditwheel", "show", "--json", wheel, stdout=subprocess.PIPE))
    if report["overall_tag"] != target.wheel.split(".")[0]:
        sys.exit(f"FAILED: auditwheel rates {wheel.name} as {report['overall_tag']}: {report}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="*", choices=list(TARGETS))
    parser.add_argument("--pythons", nargs="*", choices=PYTHONS)
    arguments = parser.parse_args()
    output = ROOT / "dist"
    source = Source(output)
    built = [
        source.wheel(TARGETS[name], version, output)
        for name in arguments.targets or TARGETS
        for version in arguments.pythons or PYTHONS
    ]
    print(*(path.relative_to(ROOT) for path in [source.sdist, *built]), sep="\n")


if __name__ == "__main__":
    main()
