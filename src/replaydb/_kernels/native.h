/* The few things that Cython cannot say: compiler builtins, and copies that it would not inline. */
#pragma once
#include <stdint.h>
#include <string.h>

#include "compiler.h"

/* GCC would delete a loop that does nothing but prefetch. */
#define rdb_prefetch(address) do { rdb_fetch_near(address); rdb_keep_loop(); } while (0)

static inline uint64_t rdb_load64(const char *from) { uint64_t v; memcpy(&v, from, 8); return v; }
static inline uint32_t rdb_load32(const char *from) { uint32_t v; memcpy(&v, from, 4); return v; }
static inline void rdb_store64(char *to, uint64_t v) { memcpy(to, &v, 8); }
static inline void rdb_store32(char *to, uint32_t v) { memcpy(to, &v, 4); }

/* memcpy without the call, for the short values that most rows are made of. */
static RDB_ALWAYS_INLINE void rdb_copy(char *to, const char *from, size_t size) {
    if (size >= 16) {
        if (size > 256) { memcpy(to, from, size); return; }
        size_t at = 0;
        for (; at + 16 < size; at += 16) {
            memcpy(to + at, from + at, 16);
            rdb_keep_loop();  /* Or the compiler turns the loop back into a call. */
        }
        memcpy(to + size - 16, from + size - 16, 16);
    } else if (size >= 8) {
        memcpy(to, from, 8);
        memcpy(to + size - 8, from + size - 8, 8);
    } else if (size >= 4) {
        memcpy(to, from, 4);
        memcpy(to + size - 4, from + size - 4, 4);
    } else if (size) {
        to[0] = from[0];
        to[size / 2] = from[size / 2];
        to[size - 1] = from[size - 1];
    }
}

static RDB_ALWAYS_INLINE int rdb_equal(const char *a, const char *b, size_t size) {
#ifdef RDB_MSVC
    return memcmp(a, b, size) == 0;
#else
    if (size < 16 || size > 256) return memcmp(a, b, size) == 0;
    rdb_pair differ = *(const rdb_pair *)(a + size - 16) ^ *(const rdb_pair *)(b + size - 16);
    for (size_t at = 0; at + 16 < size; at += 16)
        differ |= *(const rdb_pair *)(a + at) ^ *(const rdb_pair *)(b + at);
    return (differ[0] | differ[1]) == 0;
#endif
}

static inline void rdb_touch(const char *address) { (void)*(const volatile char *)address; }
