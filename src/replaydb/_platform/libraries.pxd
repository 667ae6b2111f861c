cdef extern from "libraries.h":
    void* exported_function "rdb_exported_function" (const char* library, const char* name)
