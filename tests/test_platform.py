"""Calls that differ between operating systems are made only in `_platform`."""

import ast
import re
from pathlib import Path

import pytest

import replaydb

PACKAGE = Path(replaydb.__file__).parent
SOURCES = (".py", ".pyx", ".pxd", ".h")

# What each of these modules has that works alike on Linux, macOS and Windows. Add to it with care.
PORTABLE = {
    "os": "PathLike SEEK_CUR SEEK_END R_OK W_OK access curdir environ fsdecode fsencode fspath fstat getpid "
    "listdir path scandir sep stat_result strerror urandom",
    "signal": "NSIG SIGINT SIGTERM default_int_handler getsignal signal",
    "socket": "SHUT_RDWR gethostname",
    "time": "localtime monotonic perf_counter sleep strftime time time_ns",
}
PORTABLE_HEADERS = "errno limits math stddef stdint stdlib string Python pythread"
SYSTEM_MODULES = "_winapi ctypes fcntl grp mmap msvcrt platform posix pwd resource select selectors termios"


def any_of(words):
    return f"(?:{'|'.join(words.split())})"


RULES = [
    *(rf"(?<![\w.]){module}\.(?!{any_of(names)}\b)[A-Za-z_]\w*" for module, names in PORTABLE.items()),
    *(
        rf"^\s*(?:import {module} as|from {module} import (?!(?:{any_of(names)}(?:, )?)+$))"
        for module, names in PORTABLE.items()
    ),
    rf"^\s*(?:from|c?import) {any_of(SYSTEM_MODULES)}\b",
    r"^\s*from libc\.(?:signal|stdio|time)\b",
    rf"(?:#\s*include <|extern from \"<)(?!{any_of(PORTABLE_HEADERS)}\.h>).*",
    r"(?:#\s*include|extern from) \"(?:sys/\w+|unistd|fcntl|pthread|dlfcn|sched|signal|time|windows)\.h",
    r"\b(?:sys\.platform|__linux__|__APPLE__|_WIN32|\w*dir_fd|st_[ug]id|hardlink_to)\b",
    r"^class .*\((?:Posix|Windows)Path\)",
    # Python.h declares these, so C needs no header of its own for them.
    r"(?<![\w.])(?:mmap|munmap|madvise|fsync|flock|p(?:read|write)v?|usleep|nanosleep|clock_gettime|syscall"
    r"|sysconf|getrusage|ftruncate|sched_\w+|pthread_\w+) ?\(",
]
SYSTEM_CALL = re.compile("|".join(RULES), re.MULTILINE)


def test_nothing_else_makes_system_calls():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*") if path.suffix in SOURCES]
    found = {path.as_posix(): SYSTEM_CALL.findall((PACKAGE / path).read_text("utf-8")) for path in paths}
    assert found["_platform/posix/locks.py"] and found["_platform/windows/pages.h"]
    assert {path: calls for path, calls in found.items() if calls and not path.startswith("_platform/")} == {}


def calls_in_sources():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call):
                yield path.name, ast.unparse(node.func), ast.unparse(node)


def test_no_range_has_the_default_integer():
    """It has 32 bits in NumPy 1.26 on Windows: too few for ids and offsets."""
    ranges = [(name, call) for name, function, call in calls_in_sources() if function == "np.arange"]
    assert ranges
    assert [(name, call) for name, call in ranges if not re.search(r"dtype=|np\.\w+\d\d|\d\.0", call)] == []


@pytest.mark.parametrize(
    "line",
    [
        "    import fcntl",
        "from os import fsync",
        "import os as system",
        "os.register_at_fork(after_in_child=f)",
        "flags = os.O_DIRECTORY",
        "socket.AF_UNIX",
        "time.clock_gettime(0)",
        "path.stat().st_uid",
        "if sys.platform == 'linux':",
        "from posix.mman cimport madvise",
        'cdef extern from "<sys/stat.h>":',
        'cdef extern from "unistd.h":',
        "    #include <pthread.h>",
        "#ifdef __linux__",
        "static void nap(void) { usleep(5); }",
    ],
)
def test_the_check_notices(line):
    assert SYSTEM_CALL.search(line)
