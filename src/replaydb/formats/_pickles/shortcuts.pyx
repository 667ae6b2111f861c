"""Reads a whole array or NumPy scalar in one step, where protocol 4 spells it in the usual way.

A small array takes over twenty opcodes, so these are nearly all of a pickled buffer.
"""

cimport numpy as cnp
from libc.string cimport memcmp, memcpy

from replaydb.formats._pickles.values import Dtype

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void* data, cnp.dtype descr, void* base)

cdef object NDARRAY = cnp.ndarray


cdef object read_numpy_value(Cursor* cursor, list memo, skipped):
    """The value at the cursor, which moves past it. None if there is another, and then the cursor is spoilt.

    `memo` gains what the opcodes would add, with `skipped` in place of the parts that were never built.
    """
    cdef Py_ssize_t function = fetched(cursor), first_argument = fetched(cursor)
    if function < 0 or first_argument < 0 or max(function, first_argument) >= len(memo):
        return None
    if follows(cursor, b"K\x00\x85\x94", 4):
        return read_array(cursor, memo, skipped, memo[function], memo[first_argument])
    cdef Py_ssize_t size = counted(cursor, b"C", 1, b"B", 4)
    cdef const unsigned char* data = passed(cursor, size)
    if data == NULL or not follows(cursor, b"\x94\x86\x94R\x94", 5):
        return None
    cdef cnp.dtype dtype = number_dtype(memo[first_argument])
    if dtype is None or dtype.itemsize != size or getattr(memo[function], "meaning", None) != "scalar":
        return None
    scalar = PyArray_Scalar(<void*>data, dtype, NULL)
    memo += (skipped, skipped, scalar)
    return scalar


cdef object read_array(Cursor* cursor, list memo, skipped, function, kind):
    cdef cnp.npy_intp shape[3]
    cdef Py_ssize_t length, size, dtype_index
    cdef double items = 1
    cdef int axes = 0
    if fetched(cursor) < 0 or not follows(cursor, b"\x87\x94R\x94(K\x01", 7):
        return None
    while axes < 3 and (length := counted(cursor, b"K", 1, b"M", 2)) >= 0:
        shape[axes], items, axes = length, items * length, axes + 1
    if not follows(cursor, (b")", b"\x85\x94", b"\x86\x94", b"\x87\x94")[axes], 2 if axes else 1):
        return None
    dtype_index = fetched(cursor)
    if not 0 <= dtype_index < len(memo) or not follows(cursor, b"\x89", 1):
        return None
    size = counted(cursor, b"C", 1, b"B", 4)
    cdef const unsigned char* data = passed(cursor, size)
    if data == NULL or not follows(cursor, b"\x94t\x94b", 4):
        return None
    cdef cnp.dtype dtype = number_dtype(memo[dtype_index])
    if dtype is None or items * dtype.itemsize != size or getattr(kind, "meaning", None) is not NDARRAY:
        return None
    if getattr(function, "meaning", None) != "_reconstruct":
        return None
    cdef cnp.ndarray array = cnp.PyArray_SimpleNew(axes, shape, dtype.type_num)
    memcpy(cnp.PyArray_DATA(array), data, size)
    memo += (skipped, skipped, array, skipped, skipped)
    if axes:
        memo.append(skipped)
    return array


cdef object number_dtype(stand_in):
    if type(stand_in) is not Dtype:
        return None
    cdef cnp.dtype dtype = stand_in.dtype
    return dtype if cnp.PyTypeNum_ISNUMBER(dtype.type_num) and cnp.PyArray_ISNBO(dtype.byteorder) else None


cdef bint follows(Cursor* cursor, const char* expected, Py_ssize_t size) noexcept:
    if cursor.end - cursor.at < size or memcmp(cursor.at, expected, size):
        return False
    cursor.at += size
    return True


cdef const unsigned char* passed(Cursor* cursor, Py_ssize_t size) noexcept:
    """The next `size` bytes, or NULL. Python shares shorter strings than two bytes, so they need building."""
    if not 2 <= size <= cursor.end - cursor.at:
        return NULL
    cursor.at += size
    return cursor.at - size


cdef Py_ssize_t counted(Cursor* cursor, char narrow, int narrow_width, char wide, int wide_width) noexcept:
    """The number that follows one of two opcodes, or -1 if neither is next."""
    if cursor.end - cursor.at <= wide_width or (cursor.at[0] != narrow and cursor.at[0] != wide):
        return -1
    cdef int index, width = narrow_width if cursor.at[0] == narrow else wide_width
    cdef Py_ssize_t number = 0
    for index in range(width):
        number |= <Py_ssize_t>cursor.at[1 + index] << 8 * index
    cursor.at += 1 + width
    return number


cdef inline Py_ssize_t fetched(Cursor* cursor) noexcept:
    """The index that a BINGET or LONG_BINGET names, or -1."""
    return counted(cursor, b"h", 1, b"j", 4)
