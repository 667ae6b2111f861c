cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef enum:
    MAX_DIMS = 32
    # Of a set of raised flags, which has a bit for each kind in format/teams.py.
    ENDING_KINDS = 15
    FIRST_KIND = 16

cdef enum Kind:
    FIXED = 0
    RAGGED = 1
    OBJECT = 2


@cython.final
cdef class Column:
    cdef readonly str name
    cdef cnp.dtype dtype
    cdef Kind kind
    cdef int index, ndim, ragged_dims
    cdef cnp.npy_intp shape[MAX_DIMS]  # -1 where ragged.
    cdef Py_ssize_t size  # Bytes in a fixed value.
    cdef readonly int group  # Which of a partition's mutable records has it.
    cdef Py_ssize_t offset  # In the row record, of the value or of its heap references; or -1.
    cdef Py_ssize_t mutable_offset  # In the mutable record, of the value or of its heap offset; or -1.
    cdef bint in_heap, is_next, is_paired
    cdef public bint quick  # Compress only in ways that read as fast as raw bytes. This is not stored.
    cdef int compress, family  # Columns of one family (x and next_x) share frames; -1 for none.
    cdef Py_ssize_t frames, frame_size, outer  # A value is `outer` runs of `frames` interleaved parts.
    cdef Py_ssize_t pixel_size  # The distance at which bytes resemble each other.
    cdef object convert, decode, defaults
    cdef readonly object coder  # Of a lossy field, whose values in a call are lists of frames; or None.
    cdef readonly object form  # Of pictures that are decoded or scaled once they have been read; or None.
    cdef Column stored  # The layout's own, if this is another way to read it.
    cdef object spec


@cython.final
cdef class Node:
    cdef str name
    cdef dict positions
    cdef list children, seen_keys, seen_children
    cdef bint has_defaults  # Somewhere below it.
    cdef object complete  # Of the root, if a row may leave agents out: `complete(row, many)` fills them in.
    cdef bint always_completes  # It has to see every row, and not only those that do not fit.


cdef struct Copy:
    int column
    Py_ssize_t offset, size


cdef struct Pair:
    int current, following
    Py_ssize_t offset, size


cdef struct Flag:
    int column, kind
    Py_ssize_t size, elements
    uint64_t mask, largest
    bint negated, by_member


# One field's values in a call: `size` bytes a row from `data`, or a list of byte strings.
cdef struct Value:
    const char* data
    Py_ssize_t size
    PyObject* owner


@cython.final
cdef class Layout:
    cdef readonly object plan
    cdef readonly list columns
    cdef readonly Py_ssize_t width
    cdef readonly Py_ssize_t mutable_width  # Of all the groups together.
    cdef readonly Py_ssize_t carried_bytes  # What each stream keeps from one row to the next.
    cdef readonly list group_widths
    cdef readonly bint has_pairs
    cdef public object recorder  # None without lossy fields.
    cdef public object boundaries  # None where the row's own flags and the pairs tell all.
    cdef Node root
    cdef list heap_current, heap_following, mutable_columns, casts
    cdef Copy* copies
    cdef Pair* pairs
    cdef Flag* flags
    cdef int copy_count, pair_count, flag_count, families
    cdef Py_ssize_t pair_bytes, most_frames
    cdef bint has_heap

    cdef int _as(self, Column column, dtype) except -1


cdef Flag flag_of(object spec) except *


cdef inline Py_ssize_t align8(Py_ssize_t size) noexcept nogil:
    return (size + 7) & ~7


cdef inline bint is_read_from_heap(Column column) noexcept:
    """A large value that has been made mutable is read from its group's record."""
    return column.in_heap and (column.kind != FIXED or column.mutable_offset < 0)


cdef inline bint is_termination(int raised) noexcept:
    """`terminated`, or `done` with no other."""
    return raised & 1 or raised == 1 << 3


cdef inline bint is_raised(const Flag* flag, const char* element) noexcept:
    cdef uint64_t bits = <unsigned char>element[0]
    if flag.size == 4:
        memcpy(&bits, element, 4)
    elif flag.size > 1:
        memcpy(&bits, element, flag.size)
    bits &= flag.mask
    return bits == 0 if flag.negated else bits - 1 < flag.largest


cdef inline int raised_in_row(Layout layout, const Value* values, Py_ssize_t i) noexcept:
    """Of the flags that end an episode for every agent."""
    cdef int k, raised = 0
    cdef const Flag* flag
    for k in range(layout.flag_count):
        flag = layout.flags + k
        raised |= is_raised(flag, values[flag.column].data + i * values[flag.column].size) << flag.kind
    return raised
