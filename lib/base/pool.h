/* A pool of threads that share out numbered tasks. */
#pragma once

#include "base/affinity.h"
#include "base/os.h"

typedef struct Pool Pool;

/* `thread` is below qn_pool_threads(), and no two running tasks have the same one. */
typedef void PoolTask(void *arg, int task, int thread);

/* The caller counts as one of the threads; 0 asks for the default. The system places them. */
QuernStatus qn_pool_new(Pool **pool, int threads, QuernError *err);

/* A pool to run a model on, whose threads may be bound to CPUs. */
QuernStatus qn_pool_placed(Pool **pool, const Affinity *affinity, QuernError *err);

void qn_pool_free(Pool *pool);
int qn_pool_threads(const Pool *pool);
const Affinity *qn_pool_affinity(const Pool *pool);

/* The first binds the caller to the CPUs of thread 0, if the pool is bound, and the second gives it
 * back those that it had. They are worth their system calls around a whole pass or weight. */
void qn_pool_enter(Pool *pool);
void qn_pool_leave(Pool *pool);

/* Over how many NUMA nodes data should be divided for these threads; and if over several, the node
 * whose threads start on this one of n equal parts of a job. */
int qn_pool_nodes(const Pool *pool);
int qn_pool_node_of(const Pool *pool, int64_t part, int64_t n);

/* Runs tasks 0 to n - 1, and returns when all are done. Not reentrant. Of T threads, thread t
 * starts on the range from n * t / T to n * (t + 1) / T, in order, so it meets the same data in
 * each job. It then takes what is left of the others' ranges. */
void qn_pool_run(Pool *pool, int n_tasks, PoolTask *task, void *arg);

/* Likewise, but thread t starts on tasks t, t + T, t + 2T..., so that all run roughly in order. It
 * is for tasks that read through a file, or that have the longest first. */
void qn_pool_deal(Pool *pool, int n_tasks, PoolTask *task, void *arg);
