"""The sizes of many files at once. Beside a busy thread, taking the GIL back after each could cost 5 ms."""

import os

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

cdef extern from "sizes.h" nogil:
    int64_t size_in "rdb_size_in" (int folder, const char* name)


cdef struct File:
    const char* name
    int64_t size


def sizes_in(int folder, names):
    """For each name in an open folder, its size; or its errno, negated. Windows takes whole paths."""
    cdef list encoded = [os.fsencode(name) for name in names]
    cdef Py_ssize_t i, count = len(encoded)
    cdef File* files = <File*>calloc(count + 1, sizeof(File))
    if files == NULL:
        raise MemoryError
    try:
        for i in range(count):
            files[i].name = <bytes>encoded[i]
        with nogil:
            for i in range(count):
                files[i].size = size_in(folder, files[i].name)
        return [files[i].size for i in range(count)]
    finally:
        free(files)
