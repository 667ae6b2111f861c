from replaydb._kernels.memory.arena cimport Arena, Block


cdef int pack_logs(Arena arena, list logs) except -1
cdef bint is_stranded(Block share) noexcept


cdef inline bint packing_is_due(Arena arena) noexcept:
    """Looking costs a visit to every block, so it waits until a fair part of them has come or gone."""
    return arena.turnover > max(arena.log_bytes // 8, 1 << 20)
