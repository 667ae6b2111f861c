/* What helpers.h needs of threads, by slim locks and condition variables. */
#pragma once
#include <process.h>

#include "api.h"

typedef SRWLOCK rdb_mutex;
typedef CONDITION_VARIABLE rdb_condition;
typedef unsigned rdb_thread_result;

#define RDB_NEW_MUTEX SRWLOCK_INIT
#define RDB_NEW_CONDITION CONDITION_VARIABLE_INIT
#define rdb_lock AcquireSRWLockExclusive
#define rdb_unlock ReleaseSRWLockExclusive
#define rdb_wait(condition, mutex) SleepConditionVariableSRW(condition, mutex, INFINITE, 0)
#define rdb_wake_one WakeConditionVariable
#define rdb_yield SwitchToThread
#define rdb_after_fork(action) ((void)(action))

static inline void rdb_reset(rdb_mutex *mutex, rdb_condition *condition) {
    InitializeSRWLock(mutex);
    InitializeConditionVariable(condition);
}

static inline int rdb_start_thread(rdb_thread_result (*run)(void *)) {
    uintptr_t thread = _beginthreadex(NULL, 0, run, NULL, 0, NULL);
    if (thread) CloseHandle((HANDLE)thread);
    return thread != 0;
}
