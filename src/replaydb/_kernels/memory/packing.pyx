"""Copies live bytes out of blocks that hold little else, so that memory follows the rows.

Eviction frees whole blocks, which is enough while rows leave in the order in which they came. But a rare
partition's rows outlive the others on their page, and a partition that has shrunk has blocks too large for it.
"""

from cpython.ref cimport Py_XDECREF, Py_XINCREF, PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from replaydb._kernels.memory.log cimport Extent, Log
from replaydb._kernels.memory.arena cimport HUGE_PAGE

cdef enum:
    SMALL_BLOCK = 512  # A log would only take another like it.


cdef int pack_logs(Arena arena, list logs) except -1:
    """Leaves the logs in at most 1.5 times their live bytes, a page, and a few small blocks each."""
    cdef Log log
    cdef Block block
    cdef Py_ssize_t i, held = 0, live = 0
    for log in logs:
        for i in range(first_in_memory(log), log.count):
            owner(log, i).live = -1
    for log in logs:
        for i in range(first_in_memory(log), log.count):
            block = owner(log, i)
            if block.live < 0:
                block.live = 0
                held += block.size * (block.size > SMALL_BLOCK)
            block.live += live_bytes(log, i)
            live += live_bytes(log, i)
    if 2 * (held - HUGE_PAGE) <= 3 * live:
        return 0
    for log in logs:
        for i in range(first_in_memory(log), log.count):
            block = owner(log, i)
            if block.size > SMALL_BLOCK and 2 * block.size > 3 * block.live:
                if <void*>block != arena.huge_page.page:
                    move_out(log, i)
    return 0


cdef bint is_stranded(Block share) noexcept:
    """Whether it is a share of a scratch file that few others still use."""
    cdef Block page = share.page
    return page is not None and <void*>page != page.arena.scratch_page.page and page.shared < page.size // 2


cdef Py_ssize_t first_in_memory(Log log) noexcept:
    """Extents in files come first, and may be very many."""
    cdef Py_ssize_t i = log.count
    while i and type(<object>log.extents[i - 1].region) is Block and not owner(log, i - 1).in_file:
        i -= 1
    return i


cdef inline Block owner(Log log, Py_ssize_t i):
    """The block that can be freed: an extent's own, or the page that this is a share of."""
    cdef Block block = <Block>log.extents[i].region
    return block if block.page is None else block.page


cdef inline int64_t live_bytes(Log log, Py_ssize_t i) noexcept:
    return log.extents[i].end - max(log.extents[i].start, log.start)


cdef int move_out(Log log, Py_ssize_t i) except -1:
    """To a block of its own: on a shared page it would outlive its neighbours again."""
    cdef Extent old = log.extents[i]
    cdef int64_t size = live_bytes(log, i)
    cdef Block block = log.arena.allocate(max(size, 1), False, True)
    memcpy(block.data, old.data + (old.end - old.start - size), size)
    Py_XINCREF(<PyObject*>block)
    log.extents[i] = Extent(old.end - size, old.end, block.data, <PyObject*>block)
    if i == log.count - 1:
        log.room = 0
    Py_XDECREF(old.region)
    return 0
