"""The owner's end of a ring. Each record is appended as one `add` or `extend`."""

import numpy as np

cimport numpy as cnp
from cpython.ref cimport Py_XINCREF, PyObject
from libc.math cimport isnan
from libc.stdint cimport int64_t

from replaydb._kernels.write.append cimport append_rows
from replaydb._kernels.write.frames cimport encode_frames
from replaydb._kernels.write.staging cimport Placement
from replaydb._kernels.write.intake cimport Intake, close_intake, open_intake, take_defaults
from replaydb._kernels.memory.layout cimport FIXED, Column, Layout, align8
from replaydb._kernels.table.table cimport Table
from replaydb.distributed._processes.area cimport (
    ATTENTION,
    HEAD,
    NOTE,
    RING_BYTES,
    ROWS,
    TAIL,
    Area,
    Record,
    acquire,
    release,
)

from replaydb.errors import CapacityError, SchemaError, StateError

cnp.import_array()


cdef class Inbox:
    """The subclass reads the notes, which say what the lanes stand for."""

    cdef Table table
    cdef readonly Area ring
    cdef readonly list streams, partitions  # By lane.
    cdef public object failure  # Why rows were refused, until the connection has been told.
    cdef readonly bint busy

    def __init__(self, Table table not None, Area ring not None):
        self.table, self.ring, self.streams, self.partitions = table, ring, [], []

    @property
    def pending(self):
        return self.ring.data != NULL and acquire(self.ring.word(HEAD)) != acquire(self.ring.word(TAIL))

    def take(self, make_room):
        """Takes in what has been published. Hold the buffer's lock.

        Only rows that the buffer refuses are left out. After any other error the rest waits in the ring.
        It also waits, and False is returned, in a signal handler that interrupted a read or this method.
        """
        if self.ring.data == NULL:
            return True
        cdef int64_t head = acquire(self.ring.word(HEAD)), tail = acquire(self.ring.word(TAIL))
        cdef int64_t ring_bytes = acquire(self.ring.word(RING_BYTES))
        cdef Record* record
        if head == tail:
            return True
        if self.busy or self.table.reading:
            return False
        cdef char* records = self.ring.span(0, ring_bytes)
        self.busy = True
        try:
            while tail != head:
                record = <Record*>(records + tail % ring_bytes)
                if record.kind == NOTE:
                    self._read_note((<char*>(record + 1))[:record.rows])
                elif record.kind == ROWS:
                    if self.table.arena.log_bytes > self.table.arena.alarm:
                        make_room()
                    try:
                        self.append(record)
                    except (CapacityError, SchemaError) as error:
                        self.failure = self.failure or error
                        release(self.ring.word(ATTENTION), 1)
                tail += record.size
        finally:
            self.busy = False
            release(self.ring.word(TAIL), tail)
        return True

    cdef int append(self, Record* record) except -1:
        cdef Table table = self.table
        cdef Layout layout = table.layout
        cdef Placement placement = Placement(NULL, 0, NULL, NULL, record.priority, NULL)
        cdef Intake intake
        cdef Py_ssize_t i, rows = record.rows, known = len(table.partitions)
        cdef char* at = <char*>(record + 1)
        cdef int64_t[2] few
        cdef int64_t* ids = few  # And after them, the partitions' indexes.
        if layout is None or not 0 < record.columns <= len(layout.columns):
            raise SchemaError("a connection's rows have fields that the buffer does not")
        if rows > 1:
            many = np.empty(2 * rows, np.int64)
            ids = <int64_t*>cnp.PyArray_DATA(many)
        open_intake(&intake, layout, True)
        try:
            intake.rows = rows
            if record.lane < 0:
                stream, stream_names = None, self.streams
                placement.streams, placement.partitions = <int64_t*>at, ids + rows
                for i in range(rows):
                    ids[rows + i] = table.partition_named(self.partitions[placement.streams[i]]).index
                at += 8 * rows
            else:
                stream, stream_names = self.streams[record.lane], None
                placement.partition = table.partition_named(self.partitions[record.lane]).index
            if isnan(record.priority):
                placement.priorities, placement.priority = <double*>at, -1
                at += 8 * rows
            for i in range(record.columns):
                at = point_at(&intake, <Column>layout.columns[i], at)
            if record.columns < len(layout.columns):
                take_defaults(&intake, layout.root)
            if layout.recorder is not None:
                lanes = [record.lane if record.lane >= 0 else placement.streams[i] for i in range(rows)]
                encode_frames(table, layout, &intake, [(self.partitions[k], self.streams[k]) for k in lanes])
                if layout is not table.layout:
                    raise StateError("the fields were changed while rows were being taken in")
            append_rows(table, &intake, &placement, stream, stream_names, ids)
        except BaseException:
            table.forget_partitions(known)
            raise
        finally:
            close_intake(&intake)
        return 0


cdef inline char* point_at(Intake* intake, Column column, char* at) except NULL:
    """Returns where the next column starts."""
    cdef int64_t size
    intake.values[column.index].size = column.size
    if column.kind == FIXED and column.coder is None:
        intake.values[column.index].data, intake.values[column.index].owner = at, <PyObject*>column
        Py_XINCREF(<PyObject*>column)  # A value without an owner counts as left out.
        return at + align8(intake.rows * column.size)
    cdef list values = []
    for _ in range(intake.rows):
        size = (<int64_t*>at)[0]
        values.append((at + 8)[:size])
        at += 8 + align8(size)
    if column.coder is not None:
        values = column.coder.unpacked(values)
    intake.values[column.index].owner = <PyObject*>values
    Py_XINCREF(<PyObject*>values)
    return at
