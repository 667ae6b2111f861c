/* Sizes, by whole paths: Windows looks nothing up from an open folder. */
#pragma once
#include "api.h"

static inline int64_t rdb_size_in(int folder, const char *name) {
    WIN32_FILE_ATTRIBUTE_DATA found;
    wchar_t *path = rdb_wide_path(name);
    if (!path) return -errno;
    int code = GetFileAttributesExW(path, GetFileExInfoStandard, &found) ? 0 : rdb_last_errno();
    free(path);
    return code ? -code : (int64_t)found.nFileSizeHigh << 32 | found.nFileSizeLow;
}
