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

/* Hands out tasks 0 to n_tasks - 1 in order, and returns when all are done. Not reentrant. */
void qn_pool_run(Pool *pool, int n_tasks, PoolTask *task, void *arg);
