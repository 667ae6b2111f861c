/* DLLs. */
#pragma once
#include "api.h"

static inline void *rdb_exported_function(const char *library, const char *name) {
    wchar_t *path = rdb_wide_path(library);
    HMODULE loaded = path ? LoadLibraryW(path) : NULL;
    free(path);
    return loaded ? (void *)GetProcAddress(loaded, name) : NULL;
}
