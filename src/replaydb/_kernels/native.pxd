from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef extern from "native.h" nogil:
    void prefetch "rdb_prefetch" (const void* address)
    int lowest_bit "rdb_lowest_bit" (uint64_t word)
    int count_bits "rdb_count_bits" (uint64_t word)
    uint64_t load64 "rdb_load64" (const char* source)
    uint32_t load32 "rdb_load32" (const char* source)
    void store64 "rdb_store64" (char* target, uint64_t value)
    void store32 "rdb_store32" (char* target, uint32_t value)
    void copy "rdb_copy" (char* target, const char* source, size_t size)
    bint equal "rdb_equal" (const char* a, const char* b, size_t size)
    uint64_t multiply_high "rdb_multiply_high" (uint64_t a, uint64_t b)
    void touch "rdb_touch" (const char* address)

cdef enum:
    # An id is `partition index << ROW_BITS | row number`.
    ROW_BITS = 46

    # A step word is `stream index << STEP_BITS | flags`.
    STEP_BITS = 4
    BEGINS = 1  # The row begins an episode.
    GAP = 2  # The row does not follow its stream's previous one.
    ENDS = 4  # The row's flags end the episode.
    TERMINATED = 8  # They end it by termination.

    # A mark is BEGINS or GAP; or, on a new stream's first row, `steps that its episode has lost << STEP_BITS | this`.
    CONTINUES = 4
    # Where rows have origins, CONTINUES gives any row's step number: in a new episode if it comes with BEGINS.
    LOSES_NEXT = 8  # The step after it will not come.
    FOLLOWS = 16  # Without CONTINUES: it is its episode's next step, even if an update has changed its values.


cdef inline int64_t row_of(int64_t row_id) noexcept nogil:
    return row_id & ((<int64_t>1 << ROW_BITS) - 1)
