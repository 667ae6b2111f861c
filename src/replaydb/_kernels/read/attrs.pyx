"""The loops over episodes' attrs, which are a dict for each. A table may have millions."""

cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t

from replaydb._kernels.arrays cimport data_of, doubles, int64s, vector

cnp.import_array()


def look_up(dict by_key not None, cnp.ndarray keys not None, missing):
    cdef const int64_t* wanted = int64s(keys)
    cdef Py_ssize_t i
    return [by_key.get(wanted[i], missing) for i in range(cnp.PyArray_SIZE(keys))]


def values_of(each, tuple names not None):
    """A list for each name, with None where a dict lacks it. Each dict is fetched from memory only once."""
    cdef list lists = [[] for _ in names]
    cdef dict attrs
    cdef Py_ssize_t k
    for attrs in each:
        for k in range(len(names)):
            (<list>lists[k]).append(attrs.get(names[k]))
    return lists


def as_numbers(list values not None):
    """An array, if the values are all bools, all floats, or all ints of 64 bits. Else None."""
    cdef Py_ssize_t i, count = len(values)
    cdef int overflow
    cdef cnp.ndarray array
    cdef char* flags
    cdef double* floats
    cdef int64_t* ints
    kind = type(values[0]) if count else None
    for value in values:
        if type(value) is not kind:
            return None
    if kind is bool:
        array = vector(count, cnp.NPY_BOOL)
        flags = <char*>data_of(array, cnp.NPY_BOOL)
        for i in range(count):
            flags[i] = values[i] is True
    elif kind is float:
        array = vector(count, cnp.NPY_FLOAT64)
        floats = doubles(array)
        for i in range(count):
            floats[i] = PyFloat_AS_DOUBLE(values[i])
    elif kind is int:
        array = vector(count, cnp.NPY_INT64)
        ints = int64s(array)
        for i in range(count):
            ints[i] = PyLong_AsLongLongAndOverflow(values[i], &overflow)
            if overflow:
                return None
    else:
        return None
    return array


def kinds_of(list values not None):
    """The set of their types."""
    cdef set kinds = set()
    last = None
    for value in values:
        if type(value) is not last:
            last = type(value)
            kinds.add(last)
    return kinds
