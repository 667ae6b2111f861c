from posix.dlfcn cimport RTLD_NOW, dlopen, dlsym


cdef inline void* exported_function(const char* library, const char* name) noexcept:
    """From the shared library at that path, which stays loaded; or NULL."""
    cdef void* loaded = dlopen(library, RTLD_NOW)
    return dlsym(loaded, name) if loaded != NULL else NULL
