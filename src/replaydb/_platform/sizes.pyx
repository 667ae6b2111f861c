"""The sizes of many files at once. Beside a busy thread, taking the GIL back after each could cost 5 ms."""

import os

from libc.errno cimport errno
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from posix.stat cimport struct_stat

cdef extern from "<sys/stat.h>" nogil:
    int fstatat(int folder, const char* name, struct_stat* status, int flags)


cdef struct File:
    const char* name
    int64_t size


def sizes_in(int folder, names):
    """For each name in an open folder, its size; or its errno, negated."""
    cdef list encoded = [os.fsencode(name) for name in names]
    cdef Py_ssize_t i, count = len(encoded)
    cdef File* files = <File*>calloc(count + 1, sizeof(File))
    cdef struct_stat status
    if files == NULL:
        raise MemoryError
    try:
        for i in range(count):
            files[i].name = <bytes>encoded[i]
        with nogil:
            for i in range(count):
                files[i].size = status.st_size if fstatat(folder, files[i].name, &status, 0) == 0 else -errno
        return [files[i].size for i in range(count)]
    finally:
        free(files)
