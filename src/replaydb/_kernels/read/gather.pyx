"""Copies rows out, into arrays that the caller owns."""

cimport numpy as cnp
from cpython.dict cimport PyDict_Values
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from replaydb._kernels.arrays cimport int64s
from replaydb._kernels.read.heap_reader cimport read_heap_columns
from replaydb._kernels.memory.layout cimport FIXED, MAX_DIMS, Column, Layout, is_read_from_heap
from replaydb._kernels.memory.log cimport Extent, extent_of
from replaydb._kernels.memory.arena cimport Span, ask_disk_for, next_look, read_ahead, waited_for_disk
from replaydb._kernels.native cimport copy, prefetch, row_of
from replaydb._platform.clock cimport nanoseconds
from replaydb._kernels.table.partition cimport Partition, group_of
from replaydb._kernels.memory.side cimport SideColumn, cell
from replaydb._kernels.table.table cimport Table, holder

from replaydb._images.coder import finish_reading
from replaydb._kernels.gil import kept_below
from replaydb._kernels.refusals import no_row

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        void* kind, cnp.dtype dtype, int ndim, const cnp.npy_intp* shape, void* strides, void* data, int flags, void* base
    )

cdef extern from "columns.h" nogil:
    void collect "rdb_collect" (char* target, const char* source, Py_ssize_t stride, size_t size, size_t count)
    void pick "rdb_pick" (char* target, const char** records, size_t offset, size_t size, size_t count)
    void ask_for_bytes "rdb_ask_for" (const char* address, size_t size)

cdef enum:
    RUN = 32  # Consecutive steps copied at a time.
    RUN_AHEAD = 80  # Steps between asking for one and copying it.
    AHEAD = 32  # Rows between asking for a row and copying it.
    GROUP = 16  # Rows copied a column at a time.
    LONG_COPY = 1 << 20  # Bytes worth the cost of letting other threads run.
    STRIP = 256
    MOST_IN_STRIPS = 16384  # Strips are too short to release the GIL for.
    MAX_ID_DIMS = 16


cdef struct Output:
    char* data
    Py_ssize_t offset, size
    int group


# Consecutive rows, or one row again and again, or padding. Its span covers all its records.
cdef struct Run:
    Py_ssize_t start, count, stride


cdef struct Copying:
    const Span* records
    const Run* runs  # One for each span; or NULL, where each span is one row.
    const Output* outputs
    Py_ssize_t count, output_count
    Py_ssize_t low, high  # The part of a record to prefetch.


def gather_named(Table table not None, dict columns not None, cnp.ndarray ids, bint pad=False):
    """`gather`, from and to a dict."""
    cdef list values = gather(table, PyDict_Values(columns), ids, pad)
    cdef dict named = columns.copy()  # Quicker than a dict that has to grow.
    cdef Py_ssize_t i = 0
    for key in columns:
        named[key] = values[i]
        i += 1
    return named


cpdef list gather(Table table, list columns, cnp.ndarray ids, bint pad=False, bint check=False):
    """Each column's values for `ids`, in its shape; flat lists for ragged and object columns.

    With `pad`, an id of -1 gives zeros. With `check`, unverified blocks of any kind are verified.
    """
    if table is None or columns is None:
        raise TypeError("gather needs a table and columns")
    cdef const int64_t* row_ids = int64s(ids)
    cdef Py_ssize_t count = cnp.PyArray_SIZE(ids), packed_count = 0, mutable_count = 0, start = 0, strip, k
    cdef Layout layout = table.layout
    cdef Column column
    cdef list results = [], heap_columns = None, heap_results = None
    cdef bint has_pictures = False
    if cnp.PyArray_NDIM(ids) > MAX_ID_DIMS:
        raise ValueError(f"ids may have at most {MAX_ID_DIMS} axes")
    cdef Span* records = <Span*>malloc(count * sizeof(Span) + 2 * len(columns) * sizeof(Output) + 1)
    if records == NULL:
        raise MemoryError
    cdef Output* packed = <Output*>(records + count)
    cdef Output* mutable = packed + len(columns)
    table.reading += 1
    try:
        for column in columns:
            if layout is None or (column.stored or column) is not layout.columns[column.index]:
                raise ValueError("the column is not one of this table's")
            result = allocate(column, ids) if column.kind == FIXED and column.coder is None else [None] * count
            has_pictures |= column.form is not None
            results.append(result)
            if is_read_from_heap(column):
                if heap_columns is None:
                    heap_columns, heap_results = [], []
                heap_columns.append(column)
                heap_results.append(result)
                check |= column.compress or column.kind != FIXED
            elif column.mutable_offset >= 0:
                mutable[mutable_count] = Output(
                    cnp.PyArray_BYTES(result), column.mutable_offset, column.size, column.group
                )
                mutable_count += 1
            else:
                packed[packed_count] = Output(cnp.PyArray_BYTES(result), column.offset, column.size, 0)
                packed_count += 1

        if count == 0:
            return with_pictures(columns, results, ids) if has_pictures else results
        if packed_count == len(columns) and not check and are_runs(ids, row_ids):
            gather_runs(table, row_ids, count, records, packed, packed_count, pad)
            return with_pictures(columns, results, ids) if has_pictures else results
        # In strips, the searches overlap with the cache misses. A cold batch has to be known whole.
        strip = count if table.arena.has_files or count > MOST_IN_STRIPS else STRIP
        while start < count:
            strip = min(strip, count - start)
            locate(table, row_ids + start, strip, records + start, pad, check)
            if not copy_out(records + start, NULL, strip, packed, packed_count, table.arena.has_files):
                if heap_columns and table.arena.has_files:
                    read_ahead(records, count)
            for k in range(packed_count):
                packed[k].data += strip * packed[k].size
            start += strip
        if heap_columns:
            read_heap_columns(table, heap_columns, heap_results, row_ids, records, count, check)
        if mutable_count:
            gather_mutable(table, row_ids, count, records, mutable, mutable_count)
        return with_pictures(columns, results, ids) if has_pictures else results
    finally:
        table.reading -= 1
        free(records)


cdef int pick_columns(Layout layout, dict columns, cnp.ndarray ids, const char** records, dict values) except -1:
    """Puts `gather_named` in `values`, for a caller that has just read these records, which hold the columns."""
    cdef Column column
    for key, column in columns.items():
        if column is not layout.columns[column.index] or column.in_heap or column.mutable_offset >= 0:
            raise ValueError("the column is not in this table's records")
        values[key] = result = allocate(column, ids)
        pick(cnp.PyArray_BYTES(result), records, column.offset, column.size, cnp.PyArray_SIZE(ids))
    return 0


cdef list with_pictures(list columns, list results, cnp.ndarray ids):
    cdef list positions = [k for k in range(len(columns)) if (<Column>columns[k]).form is not None]
    forms = [(<Column>columns[k]).form for k in positions]
    for k, values in zip(positions, finish_reading(forms, [results[k] for k in positions], (<object>ids).shape)):
        results[k] = values
    return results


cdef cnp.ndarray allocate(Column column, cnp.ndarray ids):
    cdef cnp.npy_intp[MAX_DIMS + MAX_ID_DIMS] shape
    cdef int lead = cnp.PyArray_NDIM(ids)
    if lead:
        memcpy(shape, cnp.PyArray_DIMS(ids), lead * sizeof(cnp.npy_intp))
    memcpy(shape + lead, column.shape, column.ndim * sizeof(cnp.npy_intp))
    Py_INCREF(column.dtype)  # NumPy takes this reference.
    return PyArray_NewFromDescr(<void*>cnp.ndarray, column.dtype, lead + column.ndim, shape, NULL, NULL, 0, NULL)


cdef int locate(
    Table table, const int64_t* ids, Py_ssize_t count, Span* records, bint pad, bint check
) except -1:
    cdef Py_ssize_t i, width = table.layout.width if table.layout is not None else 0
    cdef int64_t offset
    cdef void* partition
    cdef const Extent* extent
    for i in range(count):
        partition = holder(table, ids[i])
        if partition == NULL:
            if not (pad and ids[i] == -1):
                raise no_row(ids[i])
            records[i] = Span(NULL, 0)
            continue
        offset = row_of(ids[i]) * width
        extent = extent_of(<void*>(<Partition>partition).rows, offset, width)
        if check and (<Partition>partition).rows.guarded:
            (<Partition>partition).rows.checked(offset, width)
        records[i] = Span(extent.data + (offset - extent.start), width)
        if i < STRIP:
            prefetch(records[i].data + width // 2)
    return 0


cdef int gather_runs(
    Table table, const int64_t* ids, Py_ssize_t count, Span* spans, const Output* outputs, Py_ssize_t output_count,
    bint pad,
) except -1:
    """Finds each run of steps once, rather than each row."""
    cdef Py_ssize_t i = 0, end, most, found = 0, width = table.layout.width if table.layout is not None else 0
    cdef int64_t offset, step
    cdef void* partition
    cdef const Extent* extent
    cdef Run* runs = <Run*>malloc(count * sizeof(Run))
    if runs == NULL:
        raise MemoryError
    try:
        while i < count:
            partition, step, most = holder(table, ids[i]), 0, count - i
            if partition != NULL:
                offset = row_of(ids[i]) * width
                extent = extent_of(<void*>(<Partition>partition).rows, offset, width)
                if most > 1 and ids[i + 1] != ids[i]:
                    step, most = 1, min(most, RUN, (<Partition>partition).end - row_of(ids[i]))
                    if most * width > extent.end - offset:
                        most = (extent.end - offset) // width
            elif not (pad and ids[i] == -1):
                raise no_row(ids[i])
            end = 1
            while end < most and ids[i + end] == ids[i] + end * step:
                end += 1
            runs[found], spans[found] = Run(i, end, step * width), Span(NULL, 0)
            if partition != NULL:
                spans[found] = Span(extent.data + (offset - extent.start), (1 + (end - 1) * step) * width)
            i, found = i + end, found + 1
        copy_out(spans, runs, found, outputs, output_count, table.arena.has_files)
    finally:
        free(runs)
    return 0


cdef void gather_mutable(
    Table table, const int64_t* ids, Py_ssize_t count, Span* records, const Output* outputs, Py_ssize_t output_count
) noexcept:
    """Neighbouring outputs of one group are copied together."""
    cdef Py_ssize_t i, start = 0, stop
    cdef void* group
    while start < output_count:
        stop = start + 1
        while stop < output_count and outputs[stop].group == outputs[start].group:
            stop += 1
        for i in range(count):
            if records[i].data != NULL:
                group = group_of(<Partition>holder(table, ids[i]), outputs[start].group)
                records[i] = Span(cell(<SideColumn>group, row_of(ids[i])), (<SideColumn>group).width)
        copy_out(records, NULL, count, outputs + start, stop - start, table.arena.has_files)
        start = stop


cdef bint copy_out(
    const Span* records, const Run* runs, Py_ssize_t count, const Output* outputs, Py_ssize_t output_count,
    bint may_be_cold,
) noexcept:
    """Returns whether there was anything to copy."""
    cdef Py_ssize_t k, low = 1 << 30, high = 0
    for k in range(output_count):
        low, high = min(low, outputs[k].offset), max(high, outputs[k].offset + outputs[k].size)
    if high <= low:
        return False
    cdef Copying copying = Copying(records, runs, outputs, count, output_count, low, min(high, low + 512))
    cdef Py_ssize_t done = 0, rows = count if runs == NULL else runs[count - 1].start + runs[count - 1].count
    if rows * (high - low) < LONG_COPY or rows * (high - low) < kept_below.get():
        done = copy_while_warm(&copying, may_be_cold)
    else:
        with nogil:
            done = copy_while_warm(&copying, may_be_cold)
    if done < count:
        with nogil:
            ask_disk_for(records + done, count - done)
            copy_records(&copying, done, count)
    return True


cdef Py_ssize_t copy_while_warm(const Copying* copying, bint may_be_cold) noexcept nogil:
    cdef Py_ssize_t done = 0, stop
    cdef int64_t since = nanoseconds() if may_be_cold else 0
    for stop in range(min(AHEAD, copying.count) if copying.runs == NULL else 0):
        ask_for(copying.records[stop].data, copying.low, copying.high)
    while done < copying.count:
        stop = next_look(done, copying.count) if may_be_cold else copying.count
        copy_records(copying, done, stop)
        done = stop
        if may_be_cold and waited_for_disk(&since):
            break
    return done


cdef inline void ask_for(const char* record, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
    if record != NULL:
        while low < high - 1:
            prefetch(record + low)
            low += 64
        prefetch(record + high - 1)


cdef void copy_records(const Copying* copying, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Copying c = copying[0]  # Locals, which the stores below cannot alias.
    cdef Py_ssize_t i, k, size, count
    cdef const char* group[GROUP]
    if c.runs != NULL:
        copy_runs(&c, start, stop)
        return
    while start < stop:
        count = 0
        while count < GROUP and start + count < stop and c.records[start + count].data != NULL:
            group[count] = c.records[start + count].data
            count += 1
        for i in range(start + AHEAD, min(start + AHEAD + max(count, 1), c.count)):
            ask_for(c.records[i].data, c.low, c.high)
        for k in range(c.output_count):
            size = c.outputs[k].size
            if count:
                pick(c.outputs[k].data + start * size, group, c.outputs[k].offset, size, count)
            else:
                memset(c.outputs[k].data + start * size, 0, size)
        start += max(count, 1)


cdef inline bint are_runs(cnp.ndarray ids, const int64_t* row_ids) noexcept:
    """Whether the ids look like steps that are consecutive rows. It decides only how they are copied."""
    cdef int axes = cnp.PyArray_NDIM(ids)
    if axes < 2 or cnp.PyArray_DIM(ids, axes - 1) < 2:
        return False
    return row_ids[1] == -1 or <uint64_t>row_ids[1] - <uint64_t>row_ids[0] <= 1


cdef inline void copy_runs(const Copying* c, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t i, k, asked = start
    cdef const Run* run
    cdef const Output* output
    for i in range(start, stop):
        run = c.runs + i
        while asked < c.count and c.runs[asked].start < run.start + RUN_AHEAD:
            ask_for_run(c.records[asked], c.runs[asked].stride, c.low, c.high)
            asked += 1
        for k in range(c.output_count):
            output = c.outputs + k
            if c.records[i].data == NULL:
                memset(output.data + run.start * output.size, 0, run.count * output.size)
            else:
                collect(
                    output.data + run.start * output.size, c.records[i].data + output.offset, run.stride,
                    output.size, run.count,
                )


cdef inline void ask_for_run(Span span, Py_ssize_t stride, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
    cdef Py_ssize_t at = low
    if stride > high - low + 64:  # Whole cache lines lie unused between the rows.
        while at < span.size:
            ask_for_bytes(span.data + at, high - low)
            ask_for_bytes(span.data + at + high - low - 1, 1)
            at += stride
    elif span.size:
        while at < (span.size if stride else high):
            ask_for_bytes(span.data + at, 1)
            at += 64
