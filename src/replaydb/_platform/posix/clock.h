/* The monotonic clock. */
#pragma once
#include <stdint.h>
#include <time.h>
#include <unistd.h>

static inline int64_t rdb_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline void rdb_sleep_microseconds(int count) { usleep(count); }
