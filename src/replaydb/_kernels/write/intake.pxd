from cpython.ref cimport PyObject

from replaydb._kernels.memory.layout cimport Layout, Node, Value

cdef enum:
    FEW_COLUMNS = 16


cdef union Scalar:
    double real
    char raw[8]


# One call's values. It lives on the caller's stack, so reading a row needs no lock.
cdef struct Intake:
    Value* values
    Scalar* scalars
    Py_ssize_t columns
    Py_ssize_t rows  # How many each field holds; -1 until the first is seen.
    bint many
    bint lacks_fields  # They may have defaults.
    Value few_values[FEW_COLUMNS]
    Scalar few_scalars[FEW_COLUMNS]


cdef int open_intake(Intake* intake, Layout layout, bint many) except -1
cdef void clear_intake(Intake* intake) noexcept
cdef void close_intake(Intake* intake) noexcept
cdef int take_item(Intake* intake, Node node, Py_ssize_t position, object key, object value) except -1
cdef int take_dict(Intake* intake, Node node, object row) except -1
cdef int refuse_missing(Node node, object given) except -1
cdef int take_defaults(Intake* intake, Node root) except -1
