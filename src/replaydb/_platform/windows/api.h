/* The Windows API, and its errors and paths in the form that the kernels use. */
#pragma once
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <windows.h>

#ifndef _WIN64
#error "replaydb maps whole stores, so it needs a 64-bit Python"
#endif

static inline int rdb_last_errno(void) {
    switch (GetLastError()) {
        case ERROR_FILE_NOT_FOUND: case ERROR_PATH_NOT_FOUND: return ENOENT;
        case ERROR_ACCESS_DENIED: case ERROR_SHARING_VIOLATION: case ERROR_WRITE_PROTECT: return EACCES;
        case ERROR_FILE_EXISTS: case ERROR_ALREADY_EXISTS: return EEXIST;
        case ERROR_DISK_FULL: case ERROR_HANDLE_DISK_FULL: case ERROR_DISK_QUOTA_EXCEEDED: return ENOSPC;
        case ERROR_NOT_ENOUGH_MEMORY: case ERROR_OUTOFMEMORY: case ERROR_COMMITMENT_LIMIT: return ENOMEM;
        case ERROR_INVALID_HANDLE: return EBADF;
        case ERROR_INVALID_PARAMETER: case ERROR_INVALID_NAME: case ERROR_FILE_INVALID: return EINVAL;
        default: return EIO;
    }
}

/* From what `os.fsencode` gives. The caller frees it. NULL sets errno. */
static inline wchar_t *rdb_wide_path(const char *path) {
    int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
    wchar_t *wide = length ? malloc(length * sizeof(wchar_t)) : NULL;
    if (wide) MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
    else errno = length ? ENOMEM : EINVAL;
    return wide;
}
