# cython: binding=True
# That gives `add` and `extend` signatures, which users see.
"""A connection's `add` and `extend`: they check rows as a buffer does, and write them to its ring.

One store publishes a whole call, so a process that dies leaves all of a call's rows or none.
"""

cimport numpy as cnp
from libc.math cimport NAN
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from replaydb._kernels.write.intake cimport Intake, close_intake, open_intake, take_dict
from replaydb._kernels.memory.layout cimport FIXED, Column, Layout, align8
from replaydb._kernels.table.table cimport Table
from replaydb._platform.clock cimport nanoseconds
from replaydb.distributed._processes.area cimport (
    ALLOWED,
    ATTENTION,
    HEAD,
    INSERTED,
    NOTE,
    PADDING,
    RING_BYTES,
    ROWS,
    TAIL,
    Area,
    Record,
    acquire,
    release,
)

from replaydb._kernels.write.writer import checked_priorities
from replaydb.distributed._names import joined_row
from replaydb.errors import SchemaError

cnp.import_array()

cdef int64_t CHECK_NANOSECONDS = 2_000_000
cdef int64_t RECORDS_PER_RING = 4


cdef class Adder:
    """The base class that makes `add` and `extend` native methods of `Connection`."""

    cdef Outbox outbox

    def __init__(self, Outbox outbox not None):
        self.outbox = outbox

    def add(self, row=None, /, *, stream=0, partition=0, priority=None, **fields):
        """As `Buffer.add`, but it returns None: the owner gives the row its id when it takes it in."""
        outbox_of(self).publish(joined(row, fields), stream, partition, priority, False)

    def extend(self, rows=None, /, *, stream=0, partition=0, priority=None, **fields):
        """As `Buffer.extend`, but it returns None: the owner gives the rows their ids."""
        outbox_of(self).publish(joined(rows, fields), stream, partition, priority, True)


cdef inline Outbox outbox_of(Adder adder):
    if adder.outbox is None:
        raise TypeError("the connection was not initialised")
    return adder.outbox


cdef class Outbox:
    """The connection's end of a ring. The subclass supplies the methods that talk to the owner."""

    cdef Table table  # Empty, with the owner's fields and sampler.
    cdef Area ring, counts  # The second is None without a rate limit.
    cdef int64_t check_at, tail
    cdef readonly dict _lanes  # By partition, then by stream.
    cdef public bint _needs_flush

    def __init__(self, Table table not None, Area ring not None, Area counts):
        self.table, self.ring, self.counts, self._lanes = table, ring, counts, {}

    def _note(self, bytes note not None):
        """Hold the lock."""
        cdef Record* record = self.open_record(len(note))
        record.kind, record.rows = NOTE, len(note)
        memcpy(record + 1, <const char*>note, len(note))
        self.close_record(record)

    cdef int publish(self, row, stream, partition, priority, bint many) except -1:
        cdef Table table = self.table
        cdef Intake intake
        if table.layout is None and not self._learn_fields(row, stream, partition, priority, many):
            return 0
        cdef Layout layout = table.layout  # Another thread may give the table a newer one.
        open_intake(&intake, layout, many)
        try:
            try:
                take_dict(&intake, layout.root, row)
            except SchemaError as error:
                if not self._learn_new_fields(layout, row, many, (stream, partition, priority), error):
                    raise
                layout = None
            if layout is None:
                return self.publish(row, stream, partition, priority, many)
            if layout.recorder is not None:
                pack_frames(layout, &intake)
            if type(priority) is float:
                table.check_priority(priority)
            elif priority is not None:
                priority = checked_priorities(table, priority, intake.rows)
                priority = priority if priority.ndim else priority.item()
            if not self.try_write(layout, &intake, stream, partition, priority):
                for _ in self._insert_attempts():  # Not under the lock: another thread may need to sample.
                    if self.try_write(layout, &intake, stream, partition, priority):
                        break
        finally:
            close_intake(&intake)
        return 0

    cdef int try_write(self, Layout layout, Intake* intake, stream, partition, priority) except -1:
        """Returns whether the rate limit let the rows in."""
        cdef Record* record
        cdef int64_t now = nanoseconds()
        self.table.lock.acquire()
        try:
            self.table.check_writable()
            if now > self.check_at or acquire(self.ring.word(ATTENTION)):
                self._check_owner()
                self.check_at = now + CHECK_NANOSECONDS
            lane = None
            if is_name(stream) and is_name(partition):
                streams = self._lanes.get(partition)
                if streams is not None:
                    lane = (<dict>streams).get(stream)
            if lane is None:
                lane = self._lanes_of(stream, partition, intake.rows if intake.many else None)
            if intake.rows == 0:
                return True
            record = self.open_record(payload_bytes(layout, intake, lane, priority))
            if self.counts is not None and not self.counts.add_if_below(INSERTED, intake.rows, ALLOWED):
                return False
            fill(record, layout, intake, lane, priority)
            self.close_record(record)
            if self._needs_flush:
                self._settle()
            return True
        finally:
            self.table.lock.release()

    cdef Record* open_record(self, int64_t payload) except NULL:
        """No Python code may run until it is closed: a signal handler could use or close the ring."""
        cdef int64_t unit = sizeof(Record), size = (payload + 2 * unit - 1) // unit * unit
        cdef int64_t head, ring_bytes, at, left
        cdef Record* record
        while True:
            head, ring_bytes = acquire(self.ring.word(HEAD)), acquire(self.ring.word(RING_BYTES))
            at = head % ring_bytes
            left = ring_bytes - at if at + size > ring_bytes else 0
            if RECORDS_PER_RING * size > ring_bytes:
                self._grow_ring(RECORDS_PER_RING * size)
            elif head + left + size - self.tail <= ring_bytes:
                break
            elif self.tail == acquire(self.ring.word(TAIL)):
                self.flush()
            self.tail = acquire(self.ring.word(TAIL))
        if left:
            record = <Record*>self.ring.span(at, left)
            record.size, record.kind, at = left, PADDING, 0
            self.close_record(record)
        record = <Record*>self.ring.span(at, size)
        record.size = size
        return record

    cdef inline int close_record(self, Record* record) except -1:
        cdef int64_t* head = self.ring.word(HEAD)
        release(head, head[0] + record.size)
        return 0


cdef inline bint is_name(name) noexcept:
    return type(name) is int or type(name) is str


cdef inline object joined(row, dict fields):
    if row is None:
        return fields
    return row if type(row) is dict and not fields else joined_row(row, fields)


cdef int pack_frames(Layout layout, Intake* intake) except -1:
    """The owner encodes them, since it knows each stream's last."""
    cdef Column column
    for column in layout.columns:
        if column.coder is not None:
            values = <list>intake.values[column.index].owner
            values[:] = column.coder.packed(values)
    return 0


cdef int64_t payload_bytes(Layout layout, Intake* intake, lane, priority) except -1:
    cdef Column column
    cdef int64_t size = 8 * intake.rows * (cnp.PyArray_Check(lane) + cnp.PyArray_Check(priority))
    for column in layout.columns:
        if column.kind == FIXED and column.coder is None:
            size += align8(intake.rows * column.size)
        else:
            for value in <list>intake.values[column.index].owner:
                size += 8 + align8(len(<bytes?>value))
    return size


cdef int fill(Record* record, Layout layout, Intake* intake, lane, priority) except -1:
    cdef Column column
    cdef char* at = <char*>(record + 1)
    record.kind, record.rows, record.columns = ROWS, intake.rows, len(layout.columns)
    if cnp.PyArray_Check(lane):
        record.lane, at = -1, put(at, cnp.PyArray_DATA(lane), 8 * intake.rows)
    else:
        record.lane = lane
    if cnp.PyArray_Check(priority):
        record.priority, at = NAN, put(at, cnp.PyArray_DATA(priority), 8 * intake.rows)
    else:
        record.priority = -1 if priority is None else priority
    for column in layout.columns:
        if column.kind == FIXED and column.coder is None:
            at = put(at, intake.values[column.index].data, intake.rows * column.size)
        else:
            for value in <list>intake.values[column.index].owner:
                (<int64_t*>at)[0] = len(<bytes>value)
                at = put(at + 8, <const char*><bytes>value, len(<bytes>value))
    return 0


cdef inline char* put(char* target, const void* source, Py_ssize_t size) noexcept:
    memcpy(target, source, size)
    return target + align8(size)
