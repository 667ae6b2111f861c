"""Compiles the Cython kernels. Everything else is declared in pyproject.toml."""

import os
import shlex
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("src/replaydb")
JOBS = os.cpu_count() or 1

extensions = [
    Extension(
        ".".join(source.relative_to("src").with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include(), str(PACKAGE / "_kernels"), str(PACKAGE / "_platform")],
        depends=[str(header) for header in PACKAGE.rglob("*.h")],
        # Built against NumPy 2, the kernels also load on 1.24, whose C API is that of 1.23.
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_23_API_VERSION"),
        ],
        # No fused multiply-add: the same seed must draw the same rows on every CPU.
        extra_compile_args=["-O3", "-g0", "-ffp-contract=off", *shlex.split(os.environ.get("CFLAGS", ""))],
    )
    for source in sorted(PACKAGE.rglob("*.pyx"))
]

if __name__ == "__main__":
    setup(
        ext_modules=cythonize(
            extensions,
            build_dir="build/cython",
            include_path=["src"],
            compiler_directives={"language_level": 3, "cdivision": True, "auto_pickle": False},
        ),
        options={"build_ext": {"parallel": JOBS}},
    )
