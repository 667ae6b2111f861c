"""An *area* is shared memory with no name. The kernel frees it when its last process closes it or dies."""

import os

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.errno cimport errno
from libc.string cimport memcpy

from replaydb._platform.shared_pages cimport (
    close_shared,
    create_shared,
    discard_shared,
    map_shared,
    process_id,
    unmap_shared,
)

from replaydb._platform import shared_objects
from replaydb.errors import StateError

cdef Py_ssize_t GRAIN = 1 << 20  # A multiple of every page size. Pages take memory only once written.


cdef int raise_errno() except -1:
    cdef int code = errno
    raise OSError(code, f"shared memory: {os.strerror(code)}")


@cython.final
cdef class Area:
    """It grows as it is used, by one process at a time, and never shrinks: no access can fault."""

    def __cinit__(self, int fd=-1):
        """Takes over a descriptor, or makes a new area."""
        self.fd, self.process = fd, process_id()
        if fd < 0:
            self.fd = create_shared() if shared_objects.HAS_MEMFD else shared_objects.create()
            if self.fd < 0:
                raise_errno()
        self.span(0, 0)

    def __dealloc__(self):
        if self.data != NULL and self.process == process_id():
            unmap_shared(self.data, self.size)
        if self.fd >= 0:
            close_shared(self.fd)

    def close(self):
        if self.data != NULL and self.process == process_id():  # A forked child does not inherit the mapping.
            unmap_shared(self.data, self.size)
        if self.fd >= 0:
            close_shared(self.fd)
        self.data, self.size, self.fd = NULL, 0, -1

    cdef int64_t* word(self, int index) except NULL:
        if self.data == NULL:
            raise StateError("the connection is closed")
        if not 0 <= index < HEADER_BYTES // 8:
            raise IndexError(index)
        return <int64_t*>self.data + index

    cdef char* span(self, Py_ssize_t offset, Py_ssize_t size) except NULL:
        """Bytes after the header. Earlier pointers into the area are void afterwards."""
        cdef Py_ssize_t needed = HEADER_BYTES + offset + size
        cdef void* data
        if offset < 0 or size < 0:
            raise IndexError(offset)
        if needed > self.size:
            if self.fd < 0:
                raise StateError("the connection is closed")
            needed = (max(needed, 2 * self.size) + GRAIN - 1) // GRAIN * GRAIN
            data = map_shared(self.fd, needed)
            if data == NULL:
                raise_errno()
            if self.data != NULL:
                unmap_shared(self.data, self.size)
            self.data, self.size = <char*>data, needed
        return self.data + HEADER_BYTES + offset

    def reserve(self, Py_ssize_t size):
        self.span(0, size)

    def discard_beyond(self, Py_ssize_t size):
        """Gives back the memory that something unusually large took."""
        size = (HEADER_BYTES + size + GRAIN - 1) // GRAIN * GRAIN
        if size < self.size:
            discard_shared(self.data + size, self.size - size)

    def load(self, int index):
        return acquire(self.word(index))

    def store(self, int index, int64_t value):
        release(self.word(index), value)

    def add(self, int index, int64_t by):
        increase(self.word(index), by)

    cpdef int add_if_below(self, int index, int64_t by, int limit_index) except -1:
        """Returns whether the word was below the other, and so has been increased."""
        cdef int64_t* word = self.word(index)
        cdef int64_t seen = acquire(word)
        while seen < acquire(self.word(limit_index)):
            if swap_if(word, seen, seen + by):
                return True
            seen = acquire(word)
        return False

    def write(self, Py_ssize_t offset, source):
        cdef Py_buffer view
        PyObject_GetBuffer(source, &view, PyBUF_SIMPLE)
        try:
            memcpy(self.span(offset, view.len), view.buf, view.len)
        finally:
            PyBuffer_Release(&view)

    def read_into(self, Py_ssize_t offset, target):
        cdef Py_buffer view
        PyObject_GetBuffer(target, &view, PyBUF_WRITABLE)
        try:
            memcpy(view.buf, self.span(offset, view.len), view.len)
        finally:
            PyBuffer_Release(&view)
        return target
