/* What GCC and Clang say in one way and Microsoft's compiler in another.
 *
 * With -DRDB_MSVC -fms-extensions, Clang compiles Microsoft's forms, so that they can be tested without it.
 */
#pragma once
#include <stdint.h>

#if defined(_MSC_VER) && !defined(__clang__) && !defined(RDB_MSVC)
#define RDB_MSVC
#endif

#ifndef RDB_MSVC

#define RDB_ALWAYS_INLINE inline __attribute__((always_inline))
#define rdb_keep_loop() __asm__ volatile("")
#define rdb_fetch_near(address) __builtin_prefetch((address), 0)
#define rdb_fetch_far(address) __builtin_prefetch((address), 0, 2)
#define rdb_lowest_bit(word) __builtin_ctzll(word)
#define rdb_count_bits(word) __builtin_popcountll(word)

static inline uint64_t rdb_multiply_high(uint64_t a, uint64_t b) {
    return (uint64_t)(((unsigned __int128)a * b) >> 64);
}

/* Bytes that move as one, at any address. */
typedef uint64_t rdb_pair __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint64_t rdb_quad __attribute__((vector_size(32), aligned(1), may_alias));

/* Atomic operations on 64-bit words. `take` gives the old value, and `increase` the new. */
#define rdb_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define rdb_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define rdb_take(word, amount) __atomic_fetch_add(word, amount, __ATOMIC_RELAXED)
#define rdb_increase(word, by) __atomic_add_fetch(word, by, __ATOMIC_ACQ_REL)
#define rdb_swap_if(word, old, value) __sync_bool_compare_and_swap(word, old, value)

#else

#include <intrin.h>

#define RDB_ALWAYS_INLINE __inline
#define rdb_keep_loop() ((void)0)
#ifdef _M_ARM64
#define rdb_fetch_near(address) __prefetch(address)
#define rdb_fetch_far(address) __prefetch(address)
#else
#define rdb_fetch_near(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#define rdb_fetch_far(address) _mm_prefetch((const char *)(address), _MM_HINT_T1)
#endif
#define rdb_multiply_high(a, b) __umulh(a, b)

static inline int rdb_lowest_bit(uint64_t word) {
    unsigned long index;
    _BitScanForward64(&index, word);
    return (int)index;
}

/* Not __popcnt64, which not every processor has. */
static inline int rdb_count_bits(uint64_t word) {
    word -= word >> 1 & 0x5555555555555555;
    word = (word & 0x3333333333333333) + (word >> 2 & 0x3333333333333333);
    return (int)(((word + (word >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56);
}

typedef struct { char bytes[16]; } rdb_pair;
typedef struct { char bytes[32]; } rdb_quad;

#define rdb_take(word, amount) _InterlockedExchangeAdd64((volatile __int64 *)(word), amount)
#define rdb_acquire(word) rdb_take(word, 0)
#define rdb_release(word, value) ((void)_InterlockedExchange64((volatile __int64 *)(word), value))

static inline int64_t rdb_increase(int64_t *word, int64_t by) { return rdb_take(word, by) + by; }

static inline int rdb_swap_if(int64_t *word, int64_t old, int64_t value) {
    return _InterlockedCompareExchange64((volatile __int64 *)word, value, old) == old;
}

#endif
