cimport cython
from libc.stdint cimport int64_t


cdef class Region:
    cdef char* data
    cdef readonly Py_ssize_t size


cdef enum:
    HUGE_PAGE = 2 << 20


# A large block that small ones are being cut from.
cdef struct Cutting:
    void* page  # Borrowed, or NULL.
    Py_ssize_t cut


@cython.final
cdef class Arena:
    cdef readonly Py_ssize_t log_bytes, side_bytes, max_block, log_limit, side_limit
    cdef public Py_ssize_t alarm
    cdef Py_ssize_t turnover  # Bytes allocated and freed since the blocks were last packed.
    cdef bint has_files  # Some rows may have to come from disk.
    cdef bytes scratch_template
    cdef char* spare
    cdef Py_ssize_t spare_size
    cdef Cutting huge_page, scratch_page

    cdef Block log_block(self, Py_ssize_t held, Py_ssize_t needed)
    cdef Block side_block(self, Py_ssize_t size)
    cdef Block mutable_block(self, Py_ssize_t size)
    cdef Block allocate(self, Py_ssize_t size, bint in_file, bint for_log)
    cdef Block _zeros(self, Py_ssize_t size, Py_ssize_t limit)
    cdef Block _share_of_huge_page(self, Py_ssize_t size)
    cdef Block _share_of_scratch_page(self, Py_ssize_t size, Py_ssize_t page_size)


@cython.final
@cython.no_gc
cdef class Block(Region):
    cdef Arena arena
    cdef Block page  # The block that this is a share of, or None.
    cdef void* allocation  # What malloc gave, in which `data` is aligned.
    cdef Py_ssize_t shared  # How much of it is in shares that are still held.
    cdef Py_ssize_t live  # How much of it logs need, as of the last packing.
    cdef bint mapped, in_file, for_log


@cython.final
@cython.no_gc
cdef class Mapping(Region):
    cdef object __weakref__


@cython.final
cdef class Piece(Region):
    cdef Mapping mapping
    cdef bytearray unchecked
    cdef Py_ssize_t block_bytes, number
    cdef object check_block

    cdef int check(self, const char* start, Py_ssize_t size) except -1


cdef struct Span:
    const char* data
    Py_ssize_t size


cdef inline Py_ssize_t next_look(Py_ssize_t done, Py_ssize_t count) noexcept nogil:
    """When next to look at the clock: soon at first, since a cold batch shows at once."""
    return min(count, done + min(3 * done + 1, 64))


cdef bint waited_for_disk(int64_t* since) noexcept nogil
cdef void ask_disk_for(const Span* spans, Py_ssize_t count) noexcept nogil
cdef void read_ahead(const Span* spans, Py_ssize_t count) noexcept
cdef int grow(void* pointer, Py_ssize_t old_bytes, Py_ssize_t new_bytes) except -1
