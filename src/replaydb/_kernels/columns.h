/* Loops over one column of a run of rows, for `extend` and for reading. */
#pragma once
#include <stddef.h>

#include "native.h"

/* A second copy of a function, chosen when the module loads on a processor that can run it. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
#define RDB_ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define RDB_ALSO_FOR_AVX2
#endif

/* Runs `body` with `chunk` as the vector type to move, and `chunks` of them before a last, overlapping one.
 * Where that number is small it is a constant, so that the compiler unrolls the loop. */
#define RDB_BY_CHUNKS(size, body)                                                      \
    switch (((size) - 1) / 32) {                                                       \
        case 0: { typedef rdb_pair chunk; const size_t chunks = 1; body } break;       \
        case 1: { typedef rdb_quad chunk; const size_t chunks = 1; body } break;       \
        case 2: { typedef rdb_quad chunk; const size_t chunks = 2; body } break;       \
        case 3: { typedef rdb_quad chunk; const size_t chunks = 3; body } break;       \
        default: { typedef rdb_quad chunk; const size_t chunks = ((size) - 1) / 32; body } \
    }

/* Copies `count` adjacent values to places `stride` apart. */
RDB_ALSO_FOR_AVX2
static void rdb_scatter(char *to, size_t stride, const char *from, size_t size, size_t count) {
    if (size >= 16) {
        RDB_BY_CHUNKS(size, for (const size_t last = size - sizeof(chunk); count; count--) {
            for (size_t k = 0; k < chunks; k++) ((chunk *)to)[k] = ((const chunk *)from)[k];
            *(chunk *)(to + last) = *(const chunk *)(from + last);
            to += stride;
            from += size;
        })
    } else if (size == 4) {
        for (; count; count--, to += stride, from += 4) memcpy(to, from, 4);
    } else if (size == 1) {
        for (; count; count--, to += stride, from++) *to = *from;
    } else {
        for (; count; count--, to += stride, from += size) rdb_copy(to, from, size);
    }
}

/* The other way: copies `count` values that lie `stride` apart, side by side. */
RDB_ALSO_FOR_AVX2
static void rdb_collect(char *to, const char *from, ptrdiff_t stride, size_t size, size_t count) {
    if (size >= 16) {
        RDB_BY_CHUNKS(size, for (const size_t last = size - sizeof(chunk); count; count--) {
            for (size_t k = 0; k < chunks; k++) ((chunk *)to)[k] = ((const chunk *)from)[k];
            *(chunk *)(to + last) = *(const chunk *)(from + last);
            to += size;
            from += stride;
        })
    } else if (size == 8) {
        for (; count; count--, to += 8, from += stride) memcpy(to, from, 8);
    } else if (size == 4) {
        for (; count; count--, to += 4, from += stride) memcpy(to, from, 4);
    } else if (size == 1) {
        for (; count; count--, to++, from += stride) *to = *from;
    } else {
        for (; count; count--, to += size, from += stride) rdb_copy(to, from, size);
    }
}

/* The same from records that may lie anywhere. */
RDB_ALSO_FOR_AVX2
static void rdb_pick(char *to, const char *const *from, size_t offset, size_t size, size_t count) {
    const char *const *end = from + count;
    if (size >= 16) {
        RDB_BY_CHUNKS(size, for (const size_t last = size - sizeof(chunk); from < end; from++, to += size) {
            for (size_t k = 0; k < chunks; k++) ((chunk *)to)[k] = ((const chunk *)(*from + offset))[k];
            *(chunk *)(to + last) = *(const chunk *)(*from + offset + last);
        })
    } else if (size == 4) {
        for (; from < end; from++, to += 4) memcpy(to, *from + offset, 4);
    } else if (size == 1) {
        for (; from < end; from++, to++) *to = (*from)[offset];
    } else {
        for (; from < end; from++, to += size) rdb_copy(to, *from + offset, size);
    }
}

/* For each i in turn: notes in `differs` whether `current` is not `*expected`, then expects `following`. */
RDB_ALSO_FOR_AVX2
static void rdb_compare_and_replace(
    uint8_t *differs, char *const *expected, size_t offset, const char *current, const char *following,
    size_t size, size_t count
) {
#ifndef RDB_MSVC  /* It has no operators on vectors. */
    if (size >= 16) {
        RDB_BY_CHUNKS(size, for (size_t i = 0; i < count; i++, current += size, following += size) {
            const size_t last = size - sizeof(chunk);
            char *old = expected[i] + offset;
            chunk differ = *(chunk *)(old + last) ^ *(const chunk *)(current + last);
            uint64_t any = 0;
            for (size_t k = 0; k < chunks; k++) {
                differ |= ((chunk *)old)[k] ^ ((const chunk *)current)[k];
                ((chunk *)old)[k] = ((const chunk *)following)[k];
            }
            *(chunk *)(old + last) = *(const chunk *)(following + last);
            for (size_t k = 0; k < sizeof(chunk) / 8; k++) any |= differ[k];
            differs[i] |= any != 0;
        })
        return;
    }
#endif
    for (size_t i = 0; i < count; i++, current += size, following += size) {
        differs[i] |= memcmp(expected[i] + offset, current, size) != 0;
        rdb_copy(expected[i] + offset, following, size);
    }
}

/* Prefetches into the second-level cache, which can wait for more lines at once than the first. */
static inline void rdb_ask_for(const char *address, size_t size) {
    for (size_t at = 0; at < size && at < 2048; at += 64) {
        rdb_fetch_far(address + at);
        rdb_keep_loop();
    }
}
