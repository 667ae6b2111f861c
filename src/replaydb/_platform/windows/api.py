"""The Windows calls that Python does not offer."""

import ctypes
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from typing import Any

assert sys.platform == "win32"

# Error codes.
INVALID_FUNCTION, ACCESS_DENIED, SHARING_VIOLATION, LOCK_VIOLATION = 1, 5, 32, 33
NOT_SAME_DEVICE, NOT_SUPPORTED, INVALID_PARAMETER, TOO_MANY_LINKS = 17, 50, 87, 1142
NOT_OFFERED = {INVALID_FUNCTION, NOT_SUPPORTED, INVALID_PARAMETER}

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)  # Our own, so that others' declarations stay.


def _declared(name: str, *arguments: Any, result: Any = BOOL, failure: int | None = 0) -> Callable[..., Any]:
    """The function, which raises `OSError` when it fails."""

    def checked(returned: Any, *_: object) -> Any:
        if returned == failure:
            raise ctypes.WinError(ctypes.get_last_error())
        return returned

    function = getattr(_kernel, name)
    function.argtypes, function.restype, function.errcheck = arguments, result, checked
    return function  # type: ignore[no-any-return]


class Overlapped(ctypes.Structure):
    _fields_ = (("internal", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


class MemoryStatus(ctypes.Structure):
    _fields_ = (("length", DWORD), ("load", DWORD), ("total", ctypes.c_uint64), ("rest", ctypes.c_uint64 * 6))


create_file = _declared(
    "CreateFileW",
    LPCWSTR,
    DWORD,
    DWORD,
    LPVOID,
    DWORD,
    DWORD,
    HANDLE,
    result=HANDLE,
    failure=HANDLE(-1).value,
)
close_handle = _declared("CloseHandle", HANDLE)
flush_file_buffers = _declared("FlushFileBuffers", HANDLE)
move_file = _declared("MoveFileExW", LPCWSTR, LPCWSTR, DWORD)
lock_file = _declared("LockFileEx", HANDLE, DWORD, DWORD, DWORD, DWORD, ctypes.POINTER(Overlapped))
unlock_file = _declared("UnlockFileEx", HANDLE, DWORD, DWORD, DWORD, ctypes.POINTER(Overlapped))
_memory_status = _declared("GlobalMemoryStatusEx", ctypes.POINTER(MemoryStatus))


def physical_bytes() -> int:
    status = MemoryStatus(length=ctypes.sizeof(MemoryStatus))
    _memory_status(status)
    return int(status.total)


def has_long_paths() -> bool:
    """Whether paths may pass 260 characters as they are, which takes a setting that is off by default."""
    are_enabled = getattr(ctypes.WinDLL("ntdll"), "RtlAreLongPathsEnabled", None)
    return are_enabled is not None and bool(are_enabled() & 0xFF)
