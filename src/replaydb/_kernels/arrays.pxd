# Checked access to NumPy arrays, without the code that Cython's memoryviews add to every module.
cimport numpy as cnp
from libc.stdint cimport int64_t


cdef inline void* data_of(cnp.ndarray array, int type_num) except NULL:
    if array is None or cnp.PyArray_TYPE(array) != type_num or not cnp.PyArray_ISCARRAY_RO(array):
        raise TypeError("a kernel was given an array of the wrong type or layout")
    return cnp.PyArray_DATA(array)


cdef inline int64_t* int64s(cnp.ndarray array) except NULL:
    return <int64_t*>data_of(array, cnp.NPY_INT64)


cdef inline double* doubles(cnp.ndarray array) except NULL:
    return <double*>data_of(array, cnp.NPY_FLOAT64)


cdef inline cnp.ndarray vector(cnp.npy_intp length, int type_num):
    return cnp.PyArray_EMPTY(1, &length, type_num, 0)


cdef inline cnp.ndarray matrix(cnp.npy_intp rows, cnp.npy_intp columns, int type_num):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_EMPTY(2, shape, type_num, 0)
