/* Instructions that only some processors have. */
#pragma once

#if defined(__x86_64__) && defined(__GLIBC__)
#include <immintrin.h>

#define RDB_AVX512 __attribute__((target("avx512f")))

static inline int rdb_can_bypass_cache(void) { return __builtin_cpu_supports("avx512f"); }

/* It has been measured on AMD's processors only. */
static inline int rdb_bypassing_cache_pays(void) { return rdb_can_bypass_cache() && __builtin_cpu_is("amd"); }
#else
#define rdb_can_bypass_cache() 0
#define rdb_bypassing_cache_pays() 0
#endif
