/* Shared libraries, by dlopen. */
#pragma once
#include <dlfcn.h>
#include <stddef.h>

/* From the shared library at that path, which stays loaded; or NULL. */
static inline void *rdb_exported_function(const char *library, const char *name) {
    void *loaded = dlopen(library, RTLD_NOW);
    return loaded ? dlsym(loaded, name) : NULL;
}
