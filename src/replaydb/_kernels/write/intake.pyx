"""Finds the bytes of each field in what the user passed.

Values that already have the field's dtype and shape are used where they lie. Everything else goes to
the column's Python converter, which casts it or says what is wrong.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.stdlib cimport free

from replaydb._kernels.memory.layout cimport FIXED, Column
from replaydb._kernels.memory.arena cimport grow

from replaydb._values import as_dict, is_dict
from replaydb.errors import SchemaError

cdef extern from "numpy/arrayobject.h":
    bint PyArray_CheckExact(object value)
    bint PyArray_ISCARRAY_RO(cnp.ndarray array)
    void PyArray_ScalarAsCtype(object scalar, void* target)
    bint has_scalar_type "RDB_HAS_SCALAR_TYPE" (object value, cnp.dtype dtype)

cdef extern from *:
    """
    #define RDB_HAS_SCALAR_TYPE(value, dtype) (Py_TYPE(value) == (dtype)->typeobj)
    """

cnp.import_array()


cdef int open_intake(Intake* intake, Layout layout, bint many) except -1:
    cdef Py_ssize_t i, columns = len(layout.columns)
    cdef Value* values = NULL
    intake.values, intake.scalars = intake.few_values, intake.few_scalars
    if columns > FEW_COLUMNS:
        grow(&values, 0, columns * (sizeof(Value) + sizeof(Scalar)))
        intake.values, intake.scalars = values, <Scalar*>(values + columns)
    intake.columns, intake.many, intake.rows = columns, many, -1 if many else 1
    intake.lacks_fields = False
    for i in range(columns):
        intake.values[i].owner = NULL
    return 0


cdef void close_intake(Intake* intake) noexcept:
    cdef Py_ssize_t i
    for i in range(intake.columns):
        Py_XDECREF(intake.values[i].owner)
    if intake.columns > FEW_COLUMNS:
        free(intake.values)


@cython.boundscheck(False)
@cython.wraparound(False)
cdef int take_item(Intake* intake, Node node, Py_ssize_t position, object key, object value) except -1:
    if position < len(node.seen_keys) and node.seen_keys[position] is key:
        child = node.seen_children[position]
    else:
        found = node.positions.get(key)
        if found is None and node.name and isinstance(key, (int, np.integer)) and type(key) is not bool:
            found = node.positions.get(str(int(key)))
        if found is None:
            known = ", ".join([repr(node.name + name) for name in node.positions]) or "none"
            raise SchemaError(
                f"unknown field {node.name + str(key)!r}. The first row fixed the fields: {known}"
            )
        child = node.children[found]
        if position < len(node.seen_keys):
            node.seen_keys[position], node.seen_children[position] = key, child
    if type(child) is Column:
        return take_value(intake, <Column>child, value)
    return take_items(intake, <Node>child, value)


cdef int take_dict(Intake* intake, Node node, object row) except -1:
    """A whole row. One that needs columns for agents that come or go raises `NewAgents`."""
    if node.complete is None or not (type(row) is dict or is_dict(row)):
        return take_items(intake, node, row)
    if not node.always_completes:
        try:
            take_items(intake, node, row)
            if not intake.lacks_fields:
                return 0
        except SchemaError:
            pass
        clear_intake(intake)
    return take_items(intake, node, node.complete(row, intake.many))


cdef void clear_intake(Intake* intake) noexcept:
    cdef Py_ssize_t i
    for i in range(intake.columns):
        Py_XDECREF(intake.values[i].owner)
        intake.values[i].owner = NULL
    intake.rows, intake.lacks_fields = -1 if intake.many else 1, False


cdef int take_items(Intake* intake, Node node, object row) except -1:
    cdef Py_ssize_t at = 0, taken = 0
    cdef PyObject* key
    cdef PyObject* value
    if type(row) is not dict:
        if not is_dict(row):
            what = f"field {node.name[:-1]!r}" if node.name else "a row"
            raise SchemaError(
                f"{what} must be a dict with keys {list(node.positions)}, not {type(row).__name__}"
            )
        row = as_dict(row)
    while PyDict_Next(row, &at, &key, &value):
        held = (<object>key, <object>value)  # A converter may run code that changes the dict.
        take_item(intake, node, taken, <object>key, <object>value)
        taken += 1
    if taken != len(node.children):
        if not node.has_defaults:
            refuse_missing(node, row)
        intake.lacks_fields = True
    if intake.lacks_fields and not node.name:
        take_defaults(intake, node)
    return 0


cdef int take_defaults(Intake* intake, Node node) except -1:
    """Once the call's own values have been taken, and have told how many rows there are."""
    cdef Column column
    for child in node.children:
        if type(child) is Node:
            take_defaults(intake, <Node>child)
        elif intake.values[(<Column>child).index].owner == NULL:
            column = <Column>child
            if column.defaults is None or intake.rows < 0:
                raise missing_fields(repr(column.name))
            take_value(intake, column, column.defaults(intake.rows if intake.many else None))
    return 0


cdef int refuse_missing(Node node, object given) except -1:
    raise missing_fields(", ".join([repr(node.name + name) for name in node.positions if name not in given]))


cdef object missing_fields(str names):
    return SchemaError(
        f"missing field {names}: every row needs all the fields of the first, unless it has a Field(default=)"
    )


def check_row(Layout layout not None, row, bint many):
    """Raises what `add` or `extend` would for these values. Returns how many rows they are."""
    cdef Intake intake
    open_intake(&intake, layout, many)
    try:
        take_dict(&intake, layout.root, row)
        return intake.rows
    finally:
        close_intake(&intake)


cdef inline int take_value(Intake* intake, Column column, object value) except -1:
    cdef Value* taken = intake.values + column.index
    cdef Py_ssize_t rows = 1
    if taken.owner != NULL:
        raise SchemaError(f"field {column.name!r} was given twice")
    taken.size = column.size
    if column.kind != FIXED or column.coder is not None:
        value = <list?>column.convert(value, intake.many)
        rows = len(<list>value)
    elif column.ndim == 0 and not intake.many and take_scalar(column, value, intake.scalars + column.index):
        taken.data = intake.scalars[column.index].raw
    else:
        if not fits(column, value, intake.many):
            value = convert(column, value, intake.many)
        taken.data = cnp.PyArray_BYTES(<cnp.ndarray>value)
        if intake.many:
            rows = cnp.PyArray_DIM(<cnp.ndarray>value, 0)
    taken.owner = <PyObject*>value
    Py_XINCREF(taken.owner)
    if rows != intake.rows:
        if intake.rows >= 0:
            raise SchemaError(
                f"field {column.name!r} has {rows} rows, but the fields before it have {intake.rows}"
            )
        intake.rows = rows
    return 0


cdef inline bint fits(Column column, object value, bint many) noexcept:
    if not PyArray_CheckExact(value):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    cdef int axis
    if cnp.PyArray_TYPE(array) != column.dtype.type_num or cnp.PyArray_NDIM(array) != column.ndim + many:
        return False
    for axis in range(column.ndim):
        if cnp.PyArray_DIM(array, axis + many) != column.shape[axis]:
            return False
    return PyArray_ISCARRAY_RO(array)


def viewed(value):
    """A torch or JAX array on the CPU as a NumPy one, with no copy. Anything else is left for the converter."""
    kind = type(value)
    try:
        if kind.__name__ == "Tensor" and kind.__module__ == "torch":
            return value.numpy()
        if kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax"):
            return np.asarray(value)
    except (TypeError, RuntimeError):  # It needs gradients, is on a GPU, or has a dtype that NumPy lacks.
        pass
    return value


cdef object convert(Column column, object value, bint many):
    if not PyArray_CheckExact(value):
        array = viewed(value)
        if fits(column, array, many):
            return array
    if PyArray_CheckExact(value) and cnp.PyArray_ISFLOAT(value) and column.dtype.kind == b"f":
        cast = (<cnp.ndarray>value).astype(column.dtype, "C")
        if fits(column, cast, many):
            return cast
    value = column.convert(value, many)
    if not fits(column, value, many):
        raise SchemaError(f"field {column.name!r} could not be converted")
    return value


cdef inline bint take_scalar(Column column, object value, Scalar* scalar) noexcept:
    cdef int kind = column.dtype.type_num, overflow = 0
    cdef double real
    cdef long long whole
    if isinstance(value, float):  # NumPy's float64 too.
        real = PyFloat_AS_DOUBLE(value)
    elif value is True or value is False or PyLong_CheckExact(value):
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return False
        if kind == cnp.NPY_INT64:
            (<int64_t*>scalar)[0] = whole
            return True
        if kind == cnp.NPY_INT32:
            (<int32_t*>scalar)[0] = <int32_t>whole
            return whole == <int32_t>whole
        if kind == cnp.NPY_BOOL or kind == cnp.NPY_UINT8:
            (<uint8_t*>scalar)[0] = <uint8_t>whole
            return 0 <= whole <= (1 if kind == cnp.NPY_BOOL else 255)
        if not -(1 << 24) <= whole <= 1 << 24:
            return False
        real = whole
    elif column.size <= 8 and has_scalar_type(value, column.dtype):
        PyArray_ScalarAsCtype(value, scalar)
        return True
    else:
        return False
    if kind == cnp.NPY_FLOAT64:
        scalar.real = real
        return True
    if kind == cnp.NPY_FLOAT32 and not fabs(real) > 3.4e38:  # NumPy warns about overflow.
        (<float*>scalar)[0] = <float>real
        return True
    return False
