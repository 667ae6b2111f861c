/* Threads that join in a piece of work if they wake in time.
 *
 * The caller starts at once and never waits for a thread that has not begun, so asking for help costs little
 * even when every core is busy. An executor's hand-over costs about as much as decoding a whole Atari batch.
 */
#pragma once
#include "clock.h"
#include "compiler.h"
#ifdef _WIN32
#include "windows/threading.h"
#else
#include "posix/threading.h"
#endif

typedef void (*rdb_work)(void *);

enum { RDB_ALERT_NANOSECONDS = 100000 };

static struct {
    rdb_mutex mutex;
    rdb_condition wake;
    rdb_work work;
    void *context;
    int threads, wanted, alerted, in_use;
    int64_t working, pieces;  /* The second counts the pieces of work that have been offered. */
} rdb_helpers = {.mutex = RDB_NEW_MUTEX, .wake = RDB_NEW_CONDITION};

/* Until work is offered, or for a short time. The mutex is let go meanwhile. */
static void rdb_stay_awake(void) {
    const int64_t pieces = rdb_acquire(&rdb_helpers.pieces), until = rdb_nanoseconds() + RDB_ALERT_NANOSECONDS;
    rdb_helpers.alerted--;
    rdb_unlock(&rdb_helpers.mutex);
    while (rdb_acquire(&rdb_helpers.pieces) == pieces && rdb_nanoseconds() < until) rdb_yield();
    rdb_lock(&rdb_helpers.mutex);
}

static rdb_thread_result rdb_help(void *unused) {
    for (;;) {
        rdb_lock(&rdb_helpers.mutex);
        while (!rdb_helpers.wanted) {
            if (rdb_helpers.alerted) rdb_stay_awake();
            else rdb_wait(&rdb_helpers.wake, &rdb_helpers.mutex);
        }
        rdb_helpers.wanted--;
        rdb_increase(&rdb_helpers.working, 1);
        rdb_unlock(&rdb_helpers.mutex);
        rdb_helpers.work(rdb_helpers.context);
        rdb_increase(&rdb_helpers.working, -1);
    }
    return 0;
}

static void rdb_forget_helpers(void) {
    rdb_reset(&rdb_helpers.mutex, &rdb_helpers.wake);
    rdb_helpers.threads = rdb_helpers.wanted = rdb_helpers.alerted = rdb_helpers.in_use = 0;
    rdb_helpers.working = 0;
}

/* For work that is nearly ready. A thread takes about as long to wake as a batch's frames take to find. */
static void rdb_alert_helpers(int count) {
    rdb_lock(&rdb_helpers.mutex);
    count = rdb_helpers.in_use ? 0 : count < rdb_helpers.threads ? count : rdb_helpers.threads;
    rdb_helpers.alerted = count;
    rdb_unlock(&rdb_helpers.mutex);
    for (int i = 0; i < count; i++) rdb_wake_one(&rdb_helpers.wake);
}

/* Runs `work(context)` here and on up to `count` other threads, which share it out by `rdb_take`. */
static void rdb_run_with_help(rdb_work work, void *context, int count) {
    int helped = 0;
    if (count > 0) {
        rdb_lock(&rdb_helpers.mutex);
        if (!rdb_helpers.in_use) {
            while (rdb_helpers.threads < count && rdb_start_thread(rdb_help)) rdb_helpers.threads++;
            rdb_helpers.work = work;
            rdb_helpers.context = context;
            rdb_helpers.wanted = count;
            rdb_helpers.alerted = 0;
            helped = rdb_helpers.in_use = 1;
        }
        rdb_unlock(&rdb_helpers.mutex);
        if (helped) rdb_increase(&rdb_helpers.pieces, 1);
        for (int i = 0; helped && i < count; i++) rdb_wake_one(&rdb_helpers.wake);
    }
    work(context);
    if (!helped) return;
    rdb_lock(&rdb_helpers.mutex);
    rdb_helpers.wanted = 0;
    rdb_unlock(&rdb_helpers.mutex);
    while (rdb_acquire(&rdb_helpers.working)) rdb_yield();
    rdb_lock(&rdb_helpers.mutex);
    rdb_helpers.in_use = 0;
    rdb_unlock(&rdb_helpers.mutex);
}

#define rdb_prepare_helpers() rdb_after_fork(rdb_forget_helpers)
