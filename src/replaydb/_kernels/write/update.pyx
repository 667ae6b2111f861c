"""Changes to rows already stored: priorities and mutable fields. Evicted ids are skipped."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from replaydb._kernels.arrays cimport doubles, int64s, vector
from replaydb._kernels.memory.layout cimport FIXED, Column
from replaydb._kernels.native cimport copy, prefetch, row_of, store64
from replaydb._kernels.table.partition cimport Partition, group_of, mutable_cell
from replaydb._kernels.index.pools cimport set_window_priority
from replaydb._kernels.index.victims cimport Victims
from replaydb._kernels.memory.side cimport SideColumn, cell, note_change
from replaydb._kernels.table.table cimport Table, holder, mass_of
from replaydb._kernels.table.tree cimport FAN

from replaydb._kernels.refusals import no_row

cnp.import_array()

cdef enum:
    AHEAD = 8  # Rows between asking for a leaf and writing it.


def update_priorities(Table table not None, cnp.ndarray ids, cnp.ndarray priorities):
    """Returns how many of the ids were live."""
    cdef const int64_t* row_ids = int64s(ids)
    cdef const double* values = doubles(priorities)
    cdef Py_ssize_t i, changed = 0, count = cnp.PyArray_SIZE(ids)
    cdef int64_t row
    cdef void* found
    if cnp.PyArray_SIZE(priorities) != count:
        raise ValueError(f"there are {count} ids but {cnp.PyArray_SIZE(priorities)} priorities")
    table.check_priority(0)
    for i in range(count):
        if not 0 <= values[i] < 100:  # Nothing smaller can overflow.
            table.check_priority(values[i])
    for i in range(-AHEAD, count):
        found = holder(table, row_ids[i + AHEAD]) if i + AHEAD < count else NULL
        if found != NULL:
            row = row_ids[i + AHEAD] & ((<Partition>found).slots - 1)
            prefetch((<Partition>found).peaks.levels[0] + row)
            prefetch((<Partition>found).peaks.levels[1] + row // FAN)
            prefetch((<Partition>found).masses.levels[0] + row)
            prefetch((<Partition>found).masses.levels[1] + row // FAN)
        found = holder(table, row_ids[i]) if i >= 0 else NULL
        if found != NULL:
            row = row_of(row_ids[i])
            (<Partition>found).set_priority(row, values[i], mass_of(table, values[i]))
            note_change((<Partition>found).priorities, row)
            if (<Partition>found).victims is not None:
                (<Victims>(<Partition>found).victims).rescore(<Partition>found, row)
            changed += 1
    table.highest_known = False
    if changed:
        set_window_priority(table)
    table.version, table.rewrites = table.version + changed, table.rewrites + changed
    return changed


def read_priorities(Table table not None, cnp.ndarray ids):
    cdef const int64_t* row_ids = int64s(ids)
    cdef cnp.ndarray result = vector(cnp.PyArray_SIZE(ids), cnp.NPY_FLOAT64)
    cdef Py_ssize_t i
    cdef void* found
    table.check_priority(0)
    for i in range(cnp.PyArray_SIZE(ids)):
        found = holder(table, row_ids[i])
        if found == NULL:
            raise no_row(row_ids[i])
        doubles(result)[i] = (<double*>cell((<Partition>found).priorities, row_of(row_ids[i])))[0]
    return result.reshape((<object>ids).shape)


def update_fields(Table table not None, cnp.ndarray ids, dict values not None):
    """`values` has, by mutable column, an array or a list of byte strings with one entry per id."""
    cdef const int64_t* row_ids = int64s(ids)
    cdef Py_ssize_t i, changed = 0, count = cnp.PyArray_SIZE(ids)
    cdef Column column
    cdef cnp.ndarray array
    cdef void* found
    cdef char* target
    cdef list staged = []
    for column, value in values.items():
        if column not in table.layout.mutable_columns or len(value) != count:
            raise ValueError(f"field {column.name!r} needs {count} values, and to be mutable")
        array = store_in_heaps(table, column, row_ids, value) if column.kind != FIXED else value
        size = 8 if column.kind != FIXED else column.size
        if not cnp.PyArray_ISCARRAY_RO(array) or array.nbytes != count * size:
            raise ValueError(f"field {column.name!r} was given the wrong number of bytes")
        staged.append((column, array))
    for i in range(count):
        found = holder(table, row_ids[i])
        if found == NULL:
            continue
        for column, array in staged:
            target = mutable_cell(<Partition>found, column, row_of(row_ids[i]))
            if column.kind != FIXED:
                store64(target, (<int64_t*>cnp.PyArray_DATA(array))[i])
            else:
                copy(target, cnp.PyArray_BYTES(array) + i * column.size, column.size)
            note_change(<SideColumn>group_of(<Partition>found, column.group), row_of(row_ids[i]))
        changed += 1
    table.version, table.rewrites = table.version + changed, table.rewrites + changed
    return changed


cdef cnp.ndarray store_in_heaps(Table table, Column column, const int64_t* row_ids, list values):
    cdef cnp.ndarray offsets = vector(len(values), cnp.NPY_INT64)
    cdef Py_ssize_t i
    cdef void* found
    cdef bytes value
    for i in range(len(values)):
        found, value = holder(table, row_ids[i]), <bytes?>values[i]
        if found != NULL:
            int64s(offsets)[i] = (<Partition>found).heap.store_once(column, value, len(value))
    return offsets
