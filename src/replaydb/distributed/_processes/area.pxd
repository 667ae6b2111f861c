cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t

cdef extern from "compiler.h" nogil:
    int64_t acquire "rdb_acquire" (int64_t* word)
    void release "rdb_release" (int64_t* word, int64_t value)
    int64_t increase "rdb_increase" (int64_t* word, int64_t by)
    bint swap_if "rdb_swap_if" (int64_t* word, int64_t old, int64_t value)

cpdef enum:
    HEADER_BYTES = 256  # Words that are read and written atomically. The rest follows.

    # A *ring* is an area that one connection fills with records, round and round, and the owner empties.
    # The connection writes a record and then moves HEAD; the owner takes it and moves TAIL.
    HEAD = 0
    RING_BYTES = 1  # Changes only while the ring is empty.
    TAIL = 16
    ATTENTION = 24  # The owner has closed, or has something to report before it takes more rows.
    FIELD_CHANGES = 25  # How often the owner's fields have changed.

    # A rate limit's words, which all connections see.
    INSERTED = 0
    ALLOWED = 16

cdef enum:
    ROWS = 0
    NOTE = 1  # A *note* is `rows` bytes for Python to read: new lanes, or the end of an episode.
    PADDING = 2  # To the end of the ring: a record never wraps.


# Followed by a lane for each row if `lane` is -1, a priority for each if `priority` is NaN, and the columns.
# A variable value is its length and its bytes. Everything starts at a multiple of 8 bytes.
cdef struct Record:
    int64_t size  # A multiple of this struct's.
    int64_t rows
    double priority  # Negative for none.
    int16_t kind
    int16_t columns  # As many as the connection knew of. Later ones come after them, and have defaults.
    int32_t lane  # A *lane* is a connection's number for one stream in one partition.


@cython.final
cdef class Area:
    cdef readonly int fd
    cdef char* data
    cdef Py_ssize_t size
    cdef int process
    cdef object __weakref__

    cdef int64_t* word(self, int index) except NULL
    cpdef int add_if_below(self, int index, int64_t by, int limit_index) except -1
    cdef char* span(self, Py_ssize_t offset, Py_ssize_t size) except NULL
