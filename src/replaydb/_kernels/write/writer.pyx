"""`add` and `extend`: the base class that makes them native methods of `Buffer` and `Engine`."""

from collections.abc import Mapping, Set
from functools import partial

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from replaydb._kernels.write.append cimport append_rows
from replaydb._kernels.write.frames cimport encode_frames
from replaydb._kernels.write.intake cimport (
    Intake, clear_intake, close_intake, open_intake, refuse_missing, take_defaults, take_dict, take_item
)
from replaydb._kernels.memory.layout cimport Layout
from replaydb._kernels.write.staging cimport Placement
from replaydb._kernels.table.streams cimport checked_name
from replaydb._kernels.table.table cimport Table

from replaydb._agents import NewAgents
from replaydb._values import as_dict, as_option_array, is_dict
from replaydb.errors import SchemaError

cnp.import_array()

cdef extern from "Python.h":
    ctypedef struct PyMethodDef:
        const char* ml_name
        void* ml_meth
        int ml_flags
        const char* ml_doc
    ctypedef struct PyTypeObject:
        PyObject* tp_dict
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    Py_UCS4 PyUnicode_READ_CHAR(object text, Py_ssize_t index)
    int METH_FASTCALL, METH_KEYWORDS
    object PyDescr_NewMethod(PyTypeObject* owner, PyMethodDef* method)
    void PyType_Modified(PyTypeObject* owner)

cdef str STREAM = "stream", PARTITION = "partition", PRIORITY = "priority"
cdef object INT64 = np.dtype(np.int64)


@cython.final
cdef class Limit:
    """Where the writers of one table find its `Limiter`, which is usually None."""

    cdef public object limiter


cdef class Writer:
    cdef Table table
    cdef Limit limit
    cdef object infer_layout, make_room

    def __init__(self, Table table not None, infer_layout, make_room, Limit limit not None):
        """`infer_layout(row, many, options)` settles the fields, or adds those of new agents.

        `options` are the call's stream, partition and priority.
        `make_room()` is called when rows take too much memory.
        """
        self.table, self.infer_layout, self.make_room, self.limit = table, infer_layout, make_room, limit

    def __len__(self):
        return table_of(self).size


def extend_marked(Writer writer not None, rows, *, stream=0, partition=0, priority=None, marks=None):
    """`extend`, with BEGINS or GAP in `marks` for each row that does not continue its stream. No limit."""
    return write(writer, rows, NULL, (), stream, partition, priority, marks, True)


def write_admitted(Writer writer not None, rows, stream, partition, priority, bint many):
    return write(writer, rows, NULL, (), stream, partition, priority, None, many)


cdef inline Table table_of(Writer writer):
    if writer.table is None:
        raise TypeError("the buffer was not initialised")
    return writer.table


cdef inline int option_of(object name) except -1:
    """1, 2 or 3 for the keywords that are not fields."""
    cdef Py_ssize_t length = PyUnicode_GET_LENGTH(name)
    if length < 6 or length > 9:
        return 0
    if PyUnicode_READ_CHAR(name, 0) == "s":
        return 1 if <str>name == STREAM else 0
    if PyUnicode_READ_CHAR(name, 0) == "p":
        return 2 if <str>name == PARTITION else 3 if <str>name == PRIORITY else 0
    return 0


@cython.boundscheck(False)
cdef object call(Writer writer, PyObject** arguments, Py_ssize_t positional, PyObject* names, bint many):
    cdef PyObject* options[4]
    cdef Py_ssize_t i
    cdef tuple keywords = () if names == NULL else <tuple>names
    cdef object zero = 0
    if positional > 1:
        raise TypeError("pass the fields as keywords or as one dict, as in add(obs=obs, reward=reward)")
    options[1] = options[2] = <PyObject*>zero
    options[3] = <PyObject*>None
    for i in range(len(keywords)):
        options[option_of(keywords[i])] = arguments[positional + i]
    row = <object>arguments[0] if positional else None
    if writer.limit is not None and writer.limit.limiter is not None:
        return writer.limit.limiter.insert(partial(
            write_admitted, writer, joined(row, arguments + positional, keywords),
            <object>options[1], <object>options[2], <object>options[3], many,
        ))
    return write(
        writer, row, arguments + positional, keywords,
        <object>options[1], <object>options[2], <object>options[3], None, many,
    )


cdef object add(Writer writer, PyObject** arguments, Py_ssize_t positional, PyObject* names):
    return call(writer, arguments, positional, names, False)


cdef object extend(Writer writer, PyObject** arguments, Py_ssize_t positional, PyObject* names):
    return call(writer, arguments, positional, names, True)


@cython.boundscheck(False)
cdef object write(
    Writer writer, object row, PyObject** values, tuple keywords,
    object stream, object partition, object priority, object marks, bint many,
):
    cdef Table table = table_of(writer)
    cdef Layout layout
    cdef Intake intake
    if table.write_refusal is not None or table.lock.refusal is not None:
        with table.lock:
            table.check_writable()
    if table.arena.log_bytes > table.arena.alarm:
        writer.make_room()
    layout = table.layout
    if layout is None or not table.partitions:
        # Until a first row is in, the fields are not settled.
        return write_first(writer, joined(row, values, keywords), stream, partition, priority, marks, many)

    open_intake(&intake, layout, many)
    try:
        if row is not None:
            take_dict(&intake, layout.root, joined(row, values, keywords) if len(keywords) else row)
        elif layout.root.complete is not None:
            take_agents(&intake, layout, values, keywords)
        elif not take_keywords(&intake, layout, values, keywords):
            if not layout.root.has_defaults:
                refuse_missing(layout.root, joined(row, values, keywords))
            take_defaults(&intake, layout.root)
        written = place(table, layout, &intake, stream, partition, priority, marks)
    except NewAgents:
        written = None
        writer.infer_layout(joined(row, values, keywords), many, (stream, partition, priority))
    finally:
        close_intake(&intake)
    if written is None:
        return write(writer, row, values, keywords, stream, partition, priority, marks, many)
    return written


@cython.boundscheck(False)
cdef inline int take_keywords(Intake* intake, Layout layout, PyObject** values, tuple keywords) except -1:
    """Returns whether they were every field."""
    cdef Py_ssize_t i, taken = 0
    for i in range(len(keywords)):
        if not option_of(keywords[i]):
            take_item(intake, layout.root, taken, keywords[i], <object>values[i])
            taken += 1
    return taken == len(layout.root.children) and not intake.lacks_fields


cdef int take_agents(Intake* intake, Layout layout, PyObject** values, tuple keywords) except -1:
    """No dict is built while every row has every agent."""
    if not layout.root.always_completes:
        try:
            if take_keywords(intake, layout, values, keywords):
                return 0
        except SchemaError:
            pass
        clear_intake(intake)
    return take_dict(intake, layout.root, joined(None, values, keywords))


cdef dict joined(object row, PyObject** values, tuple keywords):
    if row is not None and type(row) is not dict and not is_dict(row):
        raise SchemaError(f"a row is a dict of fields, or keywords, not {type(row).__name__}")
    cdef dict fields = {} if row is None else dict(row) if type(row) is dict else as_dict(row)
    cdef Py_ssize_t i
    for i in range(len(keywords)):
        if not option_of(keywords[i]):
            if keywords[i] in fields:
                raise SchemaError(f"field {keywords[i]!r} was given twice")
            fields[keywords[i]] = <object>values[i]
    return fields


cdef object write_first(Writer writer, dict row, stream, partition, priority, marks, bint many):
    cdef Table table = writer.table
    cdef Intake intake
    with table.lock:
        try:
            if not table.partitions:
                table.set_layout(writer.infer_layout(row, many, (stream, partition, priority)))
            if table.layout is None:
                return np.empty(0, np.int64)
            open_intake(&intake, table.layout, many)
            try:
                take_dict(&intake, table.layout.root, row)
                return place(table, table.layout, &intake, stream, partition, priority, marks)
            finally:
                close_intake(&intake)
        finally:
            if not table.partitions:
                table.set_layout(None)


cdef object place(Table table, Layout layout, Intake* intake, stream, partition, priority, marks):
    """Returns the id or ids; or None, having done nothing, if another thread has changed the fields."""
    cdef Placement placement = Placement(NULL, 0, NULL, NULL, -1, NULL)
    cdef cnp.ndarray ids = None, streams, partitions = None, priorities, marked
    cdef list stream_names = None, partition_names = None
    cdef int64_t only_id
    cdef Py_ssize_t known
    if intake.many:
        ids = cnp.PyArray_EMPTY(1, <cnp.npy_intp*>&intake.rows, cnp.NPY_INT64, 0)
        if is_sequence(stream):
            streams, stream_names = coded(stream, STREAM, intake.rows)
            placement.streams = <int64_t*>cnp.PyArray_DATA(streams)
        if is_sequence(partition):
            partitions, partition_names = coded(partition, PARTITION, intake.rows)
            placement.partitions = <int64_t*>cnp.PyArray_DATA(partitions)
        if marks is not None:
            marked = per_row(np.array(marks, np.int64), "marks", intake.rows)
            placement.marks = <int64_t*>cnp.PyArray_DATA(marked)
    if not placement.streams and type(stream) is not int:
        stream = checked_name(stream, STREAM)
    if type(priority) is float:
        placement.priority = priority
        table.check_priority(placement.priority)
    elif priority is not None:
        priorities = checked_priorities(table, priority, intake.rows)
        if cnp.PyArray_NDIM(priorities) == 0:
            placement.priority = priorities.item()
        else:
            placement.priorities = <double*>cnp.PyArray_DATA(priorities)

    if layout.recorder is not None:
        encode_frames(table, layout, intake, list(zip(
            names_by_row(partition, placement.partitions, partition_names, intake.rows, PARTITION),
            names_by_row(stream, placement.streams, stream_names, intake.rows, STREAM),
        )))

    table.lock.acquire()
    known = len(table.partitions)
    try:
        if layout is not table.layout:
            return None
        if partitions is not None:
            index_partitions(table, <int64_t*>placement.partitions, intake.rows, partition_names)
        elif intake.rows:
            placement.partition = table.partition_named(partition).index
        append_rows(
            table, intake, &placement, stream, stream_names,
            &only_id if ids is None else <int64_t*>cnp.PyArray_DATA(ids),
        )
    except BaseException:
        table.forget_partitions(known)
        raise
    finally:
        table.lock.release()
    return only_id if ids is None else ids


def check_options(Table table not None, Py_ssize_t rows, bint many, stream, partition, priority):
    """Raises what `place` would for them."""
    for names, role in ((stream, STREAM), (partition, PARTITION)):
        if many and is_sequence(names):
            coded(names, role, rows)
        else:
            checked_name(names, role)
    if priority is not None:
        checked_priorities(table, priority, rows)


cpdef cnp.ndarray checked_priorities(Table table, object priority, Py_ssize_t rows):
    """One for each row, or one without axes."""
    cdef cnp.ndarray priorities = as_priorities(priority)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(priorities)):
        table.check_priority((<double*>cnp.PyArray_DATA(priorities))[i])
    return per_row(priorities, PRIORITY, rows) if cnp.PyArray_NDIM(priorities) else priorities


cdef list names_by_row(object only, const int64_t* codes, list names, Py_ssize_t rows, str role):
    if codes == NULL:
        return [checked_name(only, role)] * rows
    return [codes[i] if names is None else names[codes[i]] for i in range(rows)]


cdef inline bint is_sequence(object names) except -1:
    if type(names) is cnp.ndarray:
        return cnp.PyArray_NDIM(names) > 0
    if type(names) is int or isinstance(names, (str, bytes)):
        return False
    if isinstance(names, (Mapping, Set)):  # They have no order by row.
        return False
    return hasattr(names, "__len__") and getattr(names, "ndim", 1) > 0


cdef cnp.ndarray per_row(cnp.ndarray values, str role, Py_ssize_t rows):
    if cnp.PyArray_SIZE(values) != rows or cnp.PyArray_DIM(values, 0) != rows:
        raise ValueError(
            f"{role} must be one value or one for each of the {rows} rows, but has shape {np.shape(values)}"
        )
    return values


cdef tuple coded(object names, str role, Py_ssize_t rows):
    """A private int64 array of the names; or of indexes into a list, where they are not all plain ints."""
    if type(names) is cnp.ndarray and (<cnp.ndarray>names).descr is INT64:
        return per_row(cnp.PyArray_Copy(names), role, rows), None
    if hasattr(names, "detach") or isinstance(names, np.ndarray):
        names = as_option_array(names, role)
    if isinstance(names, np.ndarray) and names.dtype.kind in "iu" and names.dtype != np.uint64:
        return per_row(np.array(names, np.int64, order="C"), role, rows), None
    cdef dict codes = {}
    indexes = [
        codes.setdefault(
            name if type(name) is str or type(name) is int else checked_name(name, role), len(codes)
        )
        for name in (names.tolist() if hasattr(names, "tolist") else names)
    ]
    return per_row(np.array(indexes, np.int64), role, rows), [checked_name(name, role) for name in codes]


cdef int index_partitions(Table table, int64_t* codes, Py_ssize_t rows, list names) except -1:
    cdef Py_ssize_t i
    cdef int64_t previous = 0, index = 0
    for i in range(rows):
        if i == 0 or codes[i] != previous:
            previous = codes[i]
            index = table.partition_named(previous if names is None else names[previous]).index
        codes[i] = index
    return 0


cpdef cnp.ndarray as_priorities(object priorities):
    """A private float64 copy."""
    array = priorities if type(priorities) is cnp.ndarray else as_option_array(priorities, "priorities")
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise ValueError(f"priorities must be real numbers, not {array.dtype} values")
    return array.astype(np.float64, "C")


# A `def` with **fields would build a dict on every call, which costs as much as storing the row.
# `help` shows these docs, and editors those in writer.pyi. A test keeps the two equal.
cdef PyMethodDef[2] METHODS
METHODS[0] = PyMethodDef(
    b"add", <void*>add, METH_FASTCALL | METH_KEYWORDS,
    b"add($self, row=None, /, *, stream=0, partition=0, priority=None, **fields)\n--\n\n"
    b"""Stores one row, and returns its id. The values are copied.

The first row sets the fields, and later rows must have the same. `Field` says which values are
accepted, and `Episode` where episodes end.

Args:
    row: The fields as a dict, which may nest. A TensorDict or a Tianshou batch will do.
    stream: Which environment the row is from. Give each environment its own.
    partition: Which task or source of data it belongs to.
    priority: For a buffer that keeps priorities. By default, the highest now in the buffer.
    **fields: The fields as keywords, instead of `row` or beside it.

Raises:
    SchemaError: A field is missing or unknown, or a value does not fit. Nothing is stored.
    CapacityError: The limits in `partition_capacity` leave the row no room.

Examples:
    >>> buf = rdb.Buffer(1000)
    >>> buf.add(obs=np.zeros(4), action=1, reward=0.5, next_obs=np.ones(4), terminated=False)
    0""",
)
METHODS[1] = PyMethodDef(
    b"extend", <void*>extend, METH_FASTCALL | METH_KEYWORDS,
    b"extend($self, rows=None, /, *, stream=0, partition=0, priority=None, **fields)\n--\n\n"
    b"""Stores many rows, as `add` would in order, and returns their ids as int64 `[rows]`.

Args:
    rows: The fields as a dict, each `[rows, ...]`. A ragged or object field is a list.
    stream: One name, or one for each row. A step of n environments is `stream=np.arange(n)`.
    partition: One name, or one for each row.
    priority: One number, or one for each row.
    **fields: The fields as keywords, instead of `rows` or beside it.

Raises:
    SchemaError: As for `add`, or the fields differ in their number of rows. Nothing is stored.

Examples:
    >>> buf = rdb.Buffer(1000)
    >>> buf.extend(obs=np.zeros((3, 4)), reward=np.ones(3), stream=np.arange(3)).tolist()
    [0, 1, 2]""",
)
(<dict>(<PyTypeObject*>Writer).tp_dict).update(
    add=PyDescr_NewMethod(<PyTypeObject*>Writer, &METHODS[0]),
    extend=PyDescr_NewMethod(<PyTypeObject*>Writer, &METHODS[1]),
)
PyType_Modified(<PyTypeObject*>Writer)
