"""Has a call's lossy fields encoded. That runs Python code, and so signal handlers: nothing may be staged."""

from functools import partial

import numpy as np

from replaydb._kernels.native cimport ROW_BITS
from replaydb._kernels.memory.layout cimport Column
from replaydb._kernels.table.partition cimport Partition, is_hole

from replaydb._kernels.read.gather import gather


cdef int encode_frames(Table table, Layout layout, Intake* intake, list places) except -1:
    """`places` has the names of each row's partition and stream."""
    cdef Column column
    values = {
        column.index: <list>intake.values[column.index].owner for column in layout.columns if column.coder is not None
    }
    layout.recorder.encode(values, places, partial(latest_frames, table))
    return 0


def latest_frames(Table table not None, tuple place not None, Py_ssize_t index):
    """A column's frames in a stream's last row, if that is live."""
    cdef Partition partition
    cdef Py_ssize_t stream
    with table.lock:
        partition = table.by_name.get(place[0])
        stream = -1 if partition is None else partition.streams.indexes.get(place[1], -1)
        if stream < 0:
            return ()
        last = partition.streams.states[stream].last
        if not partition.first <= last < partition.end or is_hole(partition, last):
            return ()
        column = (<Column?>table.layout.columns[index]).read_as(None)
        return gather(table, [column], np.array([<long long>partition.index << ROW_BITS | last], np.int64))[0][0]
