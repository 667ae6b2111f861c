/* What helpers.h needs of threads, by pthreads. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>

typedef pthread_mutex_t rdb_mutex;
typedef pthread_cond_t rdb_condition;
typedef void *rdb_thread_result;

#define RDB_NEW_MUTEX PTHREAD_MUTEX_INITIALIZER
#define RDB_NEW_CONDITION PTHREAD_COND_INITIALIZER
#define rdb_lock pthread_mutex_lock
#define rdb_unlock pthread_mutex_unlock
#define rdb_wait pthread_cond_wait
#define rdb_wake_one pthread_cond_signal
#define rdb_yield sched_yield
#define rdb_after_fork(action) pthread_atfork(NULL, NULL, action)

static inline void rdb_reset(rdb_mutex *mutex, rdb_condition *condition) {
    pthread_mutex_init(mutex, NULL);
    pthread_cond_init(condition, NULL);
}

/* Returns whether it has started. Signals go to other threads. */
static inline int rdb_start_thread(rdb_thread_result (*run)(void *)) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int started = pthread_create(&thread, NULL, run, NULL) == 0;
    if (started) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}
