cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint16_t

from replaydb._kernels.memory.arena cimport Arena, Region


cdef enum:
    HINTS = 1024


cdef struct Extent:
    int64_t start, end
    char* data
    PyObject* region


@cython.final
@cython.no_gc
cdef class Log:
    cdef readonly int64_t start, end
    cdef Arena arena
    cdef Extent* extents
    cdef Py_ssize_t count, allocated
    cdef char* tail
    cdef Py_ssize_t room
    cdef bint guarded
    cdef uint16_t* hints  # By offset, the extent last found near it. Checked on use, so never stale.
    cdef int hint_shift

    cdef int place_part(self, int64_t start, Region region, Py_ssize_t skip, Py_ssize_t size) except -1
    cdef int open_block(self, Py_ssize_t needed) except -1
    cdef void free_evicted(self) noexcept
    cdef void truncate(self, int64_t end) noexcept
    cdef void give_back(self, int64_t end) noexcept
    cdef const char* checked(self, int64_t offset, int64_t size) except NULL
    cdef const Extent* look_up(self, int64_t offset, int64_t size) except NULL
    cdef int _make_room(self, Py_ssize_t more) except -1


cdef inline char* append(Log log, Py_ssize_t size) except NULL:
    """Adds `size` contiguous bytes (at least one), and returns them to be filled."""
    if size > log.room:
        log.open_block(size)
    return claim(log, size)


cdef inline char* claim(Log log, Py_ssize_t size) noexcept:
    """`append`, for a caller that has checked `room`."""
    log.tail += size
    log.room -= size
    log.end += size
    log.extents[log.count - 1].end = log.end
    return log.tail - size


cdef inline void drop_before(Log log, int64_t start) noexcept:
    log.start = start
    if log.count and log.extents[0].end <= start:
        log.free_evicted()


cdef inline Extent* search(Extent* extents, Py_ssize_t count, int64_t offset) noexcept nogil:
    """The last extent that starts at or before `offset`, or else the first."""
    cdef Py_ssize_t half
    while count > 1:
        half = count >> 1
        extents = extents + half if extents[half].start <= offset else extents
        count -= half
    return extents


cdef inline const char* find(Log log, int64_t offset, int64_t size) noexcept:
    """The address of a range, or NULL unless all of it is live and in one extent."""
    if log.count == 0 or offset < log.start:
        return NULL
    cdef Extent* extent = search(log.extents, log.count, offset)
    if offset < extent.start or size > extent.end - offset:
        return NULL
    return extent.data + (offset - extent.start)


cdef inline const Extent* extent_of(void* log, int64_t offset, int64_t size) except NULL:
    """The extent that holds a record, in constant time if a hint serves. Raises if there is none."""
    cdef const Extent* extent
    cdef Py_ssize_t hint
    if (<Log>log).hints != NULL:
        hint = (<Log>log).hints[offset >> (<Log>log).hint_shift & (HINTS - 1)]
        if hint < (<Log>log).count:
            extent = (<Log>log).extents + hint
            if extent.start <= offset <= extent.end - size:
                return extent
    return (<Log>log).look_up(offset, size)
