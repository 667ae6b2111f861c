# The loops over a run of rows that staging copies together.
from libc.stdint cimport int64_t, uint8_t, uint32_t

from replaydb._kernels.memory.layout cimport Copy, Layout, Pair, Value
from replaydb._kernels.native cimport STEP_BITS, store32
from replaydb._kernels.table.streams cimport Stream, Streams

cdef extern from "columns.h":
    void scatter "rdb_scatter" (char* target, size_t stride, const char* source, size_t size, size_t count)
    void compare_and_replace "rdb_compare_and_replace" (
        uint8_t* differs, char** expected, size_t offset, const char* current, const char* following,
        size_t size, size_t count,
    )
    void ask_for "rdb_ask_for" (const char* address, size_t size)

cdef extern from "uncached.h":
    enum:
        MOST_PARTS "RDB_MOST_PARTS"
        LINE "RDB_LINE"
        WIDEST "RDB_WIDEST"
    ctypedef struct Part "rdb_part":
        const char* source "from"
        const char* following
        size_t offset, size
    ctypedef struct Outflow "rdb_outflow":
        Part* copies
        Part* pairs
        Part main
        size_t copy_count, pair_count, width, current_at, following_at
    bint can_bypass_cache "rdb_can_bypass_cache" ()
    bint bypassing_cache_pays "rdb_bypassing_cache_pays" ()
    void open_outflow "rdb_open_outflow" (Outflow* outflow, char* target)
    void flow "rdb_flow" (Outflow* outflow, size_t first, size_t count, char** expected, uint8_t* differs)
    void close_outflow "rdb_close_outflow" (Outflow* outflow)

cdef enum:
    RUN = 32  # Rows staged together: few enough to stay in the first-level cache.


cdef inline bint are_steady(Streams streams, const int64_t* names, Py_ssize_t count) noexcept:
    """Whether they name adjacent streams, each within an episode, as most of a vector step's do."""
    cdef int64_t i, first = names[0], odd_name = 0
    if not 0 <= first <= streams.numbered_count - count or not streams.numbered[first]:
        return False
    cdef const int* numbered = streams.numbered + first
    cdef int k, odd = 0
    for i in range(count):
        odd_name |= names[i] ^ (first + i)
    for k in range(<int>count):
        odd |= numbered[k] ^ (numbered[0] + k)
    if odd_name or odd:
        return False
    cdef const Stream* states = streams.states + numbered[0] - 1
    for i in range(count):
        odd |= states[i].pending | states[i].digested
    return not odd


cdef inline bint any_set(const uint8_t* marks) noexcept:
    cdef uint8_t seen = 0
    cdef int i
    for i in range(RUN):
        seen |= marks[i]
    return seen


cdef inline void go_on(Stream* states, uint32_t index, char* words, int64_t row, int count) noexcept:
    """Gives each of those streams a row that neither begins nor ends an episode."""
    cdef int i
    for i in range(count):
        store32(words + 4 * i, (index + i) << STEP_BITS)
    for i in range(count):
        states[i].last, states[i].changed = row + i, True


cdef inline void copy_columns(
    Layout layout, const Value* values, Py_ssize_t at, Py_ssize_t count, char* records, char** expected,
    uint8_t* differs,
) noexcept:
    """Between one column and the next, it asks for a share of the memory that the next run will need."""
    cdef Py_ssize_t k, width = layout.width, share = RUN * width // (layout.copy_count + layout.pair_count) + 1
    cdef const Copy* part
    cdef const Pair* pair
    for k in range(layout.copy_count):
        part = layout.copies + k
        ask_for(records + RUN * width + k * share, share)
        ask_for(values[part.column].data + (at + RUN) * part.size, RUN * part.size)
        scatter(records + part.offset, width, values[part.column].data + at * part.size, part.size, count)
    for k in range(layout.pair_count):
        pair = layout.pairs + k
        ask_for(records + RUN * width + (layout.copy_count + k) * share, share)
        compare_and_replace(
            differs, expected, pair.offset, values[pair.current].data + at * pair.size,
            values[pair.following].data + at * pair.size, pair.size, count,
        )


cdef inline bint prepare_outflow(Outflow* outflow, Layout layout, const Value* values) noexcept:
    """Returns whether these records can go through it. They cannot if the widest pair is cast to be compared."""
    cdef Py_ssize_t k, covered = 0
    cdef const Copy* part
    cdef const Pair* pair
    cdef const Pair* main = NULL
    cdef Part compared
    for k in range(layout.pair_count):
        if main == NULL or layout.pairs[k].size > main.size:
            main = layout.pairs + k
    if main == NULL or main.size < LINE or layout.width > WIDEST:
        return False
    if max(layout.copy_count, layout.pair_count) > MOST_PARTS:
        return False
    outflow.width, outflow.copy_count, outflow.pair_count = layout.width, 0, 0
    for k in range(layout.copy_count):
        part = layout.copies + k
        covered += part.size
        if part.column == main.current:
            outflow.current_at = part.offset
        elif part.column == main.following:
            outflow.following_at = part.offset
        else:
            outflow.copies[outflow.copy_count] = Part(values[part.column].data, NULL, part.offset, part.size)
            outflow.copy_count += 1
    for k in range(layout.pair_count):
        pair = layout.pairs + k
        compared = Part(values[pair.current].data, values[pair.following].data, pair.offset, pair.size)
        if pair == main:
            outflow.main = compared
        else:
            outflow.pairs[outflow.pair_count] = compared
            outflow.pair_count += 1
    return covered == layout.width and outflow.copy_count == layout.copy_count - 2


cdef inline bint any_flag_bytes(
    Layout layout, const Value* values, Py_ssize_t start, Py_ssize_t count
) noexcept:
    cdef const Value* value
    cdef Py_ssize_t k, i
    cdef char seen = 0
    for k in range(layout.flag_count):
        value, seen = values + layout.flags[k].column, seen | layout.flags[k].negated
        for i in range(start * value.size, (start + count) * value.size):
            seen |= value.data[i]
    return seen != 0
