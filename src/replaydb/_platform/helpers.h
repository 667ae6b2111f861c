/* Threads that join in a piece of work if they wake in time.
 *
 * The caller starts at once and never waits for a thread that has not begun, so asking for help costs little
 * even when every core is busy. An executor's hand-over costs about as much as decoding a whole Atari batch.
 */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

typedef void (*rdb_work)(void *);

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    rdb_work work;
    void *context;
    int threads, wanted, in_use;
    atomic_int working;
} rdb_helpers = {.mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static void *rdb_help(void *unused) {
    for (;;) {
        pthread_mutex_lock(&rdb_helpers.mutex);
        while (!rdb_helpers.wanted) pthread_cond_wait(&rdb_helpers.wake, &rdb_helpers.mutex);
        rdb_helpers.wanted--;
        rdb_helpers.working++;
        pthread_mutex_unlock(&rdb_helpers.mutex);
        rdb_helpers.work(rdb_helpers.context);
        rdb_helpers.working--;
    }
    return unused;
}

static void rdb_forget_helpers(void) {
    pthread_mutex_init(&rdb_helpers.mutex, NULL);
    pthread_cond_init(&rdb_helpers.wake, NULL);
    rdb_helpers.threads = rdb_helpers.wanted = rdb_helpers.in_use = rdb_helpers.working = 0;
}

static void rdb_start_helpers(int count) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (rdb_helpers.threads < count && pthread_create(&thread, NULL, rdb_help, NULL) == 0) {
        pthread_detach(thread);
        rdb_helpers.threads++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Runs `work(context)` here and on up to `count` other threads, which share it out by `rdb_take`. */
static void rdb_run_with_help(rdb_work work, void *context, int count) {
    int helped = 0;
    if (count > 0) {
        pthread_mutex_lock(&rdb_helpers.mutex);
        if (!rdb_helpers.in_use) {
            if (rdb_helpers.threads < count) rdb_start_helpers(count);
            rdb_helpers.work = work;
            rdb_helpers.context = context;
            rdb_helpers.wanted = count;
            helped = rdb_helpers.in_use = 1;
        }
        pthread_mutex_unlock(&rdb_helpers.mutex);
        for (int i = 0; helped && i < count; i++) pthread_cond_signal(&rdb_helpers.wake);
    }
    work(context);
    if (!helped) return;
    pthread_mutex_lock(&rdb_helpers.mutex);
    rdb_helpers.wanted = 0;
    pthread_mutex_unlock(&rdb_helpers.mutex);
    while (rdb_helpers.working) sched_yield();
    pthread_mutex_lock(&rdb_helpers.mutex);
    rdb_helpers.in_use = 0;
    pthread_mutex_unlock(&rdb_helpers.mutex);
}

#define rdb_take(counter, amount) __atomic_fetch_add((counter), (amount), __ATOMIC_RELAXED)
#define rdb_prepare_helpers() pthread_atfork(NULL, NULL, rdb_forget_helpers)
