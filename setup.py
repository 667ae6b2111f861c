"""Compiles the Cython kernels. Everything else is declared in pyproject.toml."""

import os
import shlex
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path("src/replaydb")
C_FILES = Path("build/cython")
JOBS = min(os.cpu_count() or 1, 16)  # A cluster's node may show hundreds of cores to a small job.

INCLUDES = [str(PACKAGE / "_kernels"), str(PACKAGE / "_platform")]
# Built against NumPy 2, the kernels also load on 1.24, whose C API is that of 1.23.
MACROS = [("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION"), ("NPY_TARGET_VERSION", "NPY_1_23_API_VERSION")]
# `binding` gives every module its own copy of a function class, which is slow to compile and not needed.
DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False, "binding": False}

GCC_FLAGS = [
    "-O3",
    "-g0",
    "-ffp-contract=off",  # No fused multiply-add: the same seed must draw the same rows on every CPU.
    "-fsigned-char",  # As on x86. Linux on Arm differs.
    # What runs once, at import, is not optimised. GCC and Clang each skip the other's word for that.
    "-DCYTHON_SMALL_CODE=__attribute__((cold,optimize(0),optnone))",
    "-Wno-attributes",
]
# Since Visual Studio 2022, /fp:precise has no fused multiply-add.
MSVC_FLAGS = ["/O2", "/fp:precise", "/std:c11"]


def kernels():
    return [
        Extension(
            ".".join(source.relative_to("src").with_suffix("").parts),
            [source.as_posix()],
            include_dirs=[numpy.get_include(), *INCLUDES],
            depends=[header.as_posix() for header in PACKAGE.rglob("*.h")],
            define_macros=MACROS,
        )
        for source in sorted(PACKAGE.rglob("*.pyx"))
    ]


def translate(extensions):
    """Returns the sources of each, as C."""
    for c_file in C_FILES.rglob("*.c"):
        if c_file.stat().st_mtime < Path("setup.py").stat().st_mtime:
            c_file.unlink()  # Cython does not notice a change of directives.
    translated = cythonize(
        extensions,
        build_dir=str(C_FILES),
        include_path=["src"],
        compiler_directives=DIRECTIVES,
        nthreads=JOBS,
    )
    return [extension.sources for extension in translated]


class BuildKernels(build_ext):
    """Runs Cython only when there is something to compile, so that an sdist and pip's questions are quick."""

    def build_extensions(self):
        flags = MSVC_FLAGS if self.compiler.compiler_type == "msvc" else GCC_FLAGS
        for extension, sources in zip(self.extensions, translate(self.extensions), strict=True):
            extension.sources = sources
            extension.extra_compile_args = [*flags, *shlex.split(os.environ.get("CFLAGS", ""))]
        super().build_extensions()


if __name__ == "__main__":
    setup(
        ext_modules=kernels(),
        cmdclass={"build_ext": BuildKernels},
        options={"build_ext": {"parallel": JOBS}},
    )
