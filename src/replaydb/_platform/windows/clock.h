/* The performance counter. */
#pragma once
#include "api.h"

static inline int64_t rdb_nanoseconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return now.QuadPart / rate.QuadPart * 1000000000 + now.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

/* The shortest sleep can take 16 ms, so less than a millisecond only lets other threads run. */
static inline void rdb_sleep_microseconds(int count) {
    if (count < 1000) SwitchToThread();
    else Sleep(count / 1000);
}
