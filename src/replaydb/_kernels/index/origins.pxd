from libc.stdint cimport int64_t, uint32_t

from replaydb._kernels.memory.side cimport note_change
from replaydb._kernels.native cimport BEGINS
from replaydb._kernels.table.partition cimport NEXT_LOST, ORIGIN_BITS, Origin, Partition, origin_at
from replaydb._kernels.table.streams cimport Course
from replaydb._kernels.table.table cimport Table


cpdef int curate(Table table, Partition partition) except -1
cdef int64_t place_from(Partition partition, int64_t number) noexcept


cdef inline Origin next_origin(Course* course, uint32_t word, int64_t number) noexcept:
    """Moves a stream on by one row."""
    if word & BEGINS:
        course.episode, course.steps = number, 0
    elif course.episode < 0:
        course.episode = number
    course.steps += 1
    return Origin(number, course.episode, (course.steps - 1) << ORIGIN_BITS)


cdef inline void lose_next_step(Partition partition, int64_t place) noexcept:
    if partition.first <= place < partition.end:
        origin_at(partition, place).step |= NEXT_LOST
        note_change(partition.origins, place)
