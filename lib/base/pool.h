/* A pool of threads that share out numbered tasks. */
#pragma once

#include "base/error.h"
#include "base/os.h"

enum { MAX_THREADS = 1024 };

typedef struct Pool Pool;

/* `thread` is below qn_pool_threads(), and no two running tasks have the same one. */
typedef void PoolTask(void *arg, int task, int thread);

/* The caller counts as one of the threads; 0 asks for the default. */
QuernStatus qn_pool_new(Pool **pool, int threads, QuernError *err);
void qn_pool_free(Pool *pool);
int qn_pool_threads(const Pool *pool);

/* Whether qn_pool_new() would make one like it. */
static inline bool pool_has_threads(const Pool *pool, int threads) {
    return qn_pool_threads(pool) == (threads ? threads : qn_default_threads());
}

/* Runs tasks 0 to n - 1, and returns when all are done. Not reentrant. Of T threads, thread t
 * starts on the range from n * t / T to n * (t + 1) / T, in order, so it meets the same data in
 * each job. It then takes what is left of the others' ranges. */
void qn_pool_run(Pool *pool, int n_tasks, PoolTask *task, void *arg);

/* Likewise, but thread t starts on tasks t, t + T, t + 2T..., so that all run roughly in order. It
 * is for tasks that read through a file, or that have the longest first. */
void qn_pool_deal(Pool *pool, int n_tasks, PoolTask *task, void *arg);
