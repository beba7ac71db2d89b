/* A job ends when its tasks are done, not when every thread has checked in. A thread that the
 * system has set aside therefore delays nobody unless it holds a task, which keeps the pool usable
 * when threads outnumber cores. */
#include "base/pool.h"

#include <errno.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/thread.h"

/* A waiting thread spins first, since the stages of a step follow within microseconds. It then
 * offers its core to others for about a millisecond, and at last sleeps. */
enum { SPINS = 256, YIELDS = 2048, CACHE_LINE = 128 };

typedef struct Worker {
    Pool *pool;
    pthread_t id;
} Worker;

struct Pool {
    /* A thread reads the job only after claiming one of its tasks, so it cannot be stale. */
    alignas(CACHE_LINE) atomic_int unclaimed;
    int n_tasks;
    PoolTask *task;
    void *arg;

    alignas(CACHE_LINE) atomic_int unfinished;

    alignas(CACHE_LINE) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int n_threads;
    Worker workers[]; /* slot 0 stands for the caller */
};

static void relax(unsigned round) {
    if (round >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_tasks(Pool *pool, int thread) {
    int done = 0;
    for (int left; (left = atomic_fetch_sub(&pool->unclaimed, 1)) > 0; done++)
        pool->task(pool->arg, pool->n_tasks - left, thread);
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static bool has_news(Pool *pool) {
    return atomic_load(&pool->unclaimed) > 0 || atomic_load(&pool->closing);
}

static void wait_for_news(Pool *pool) {
    for (unsigned round = 0; round < SPINS + YIELDS; round++) {
        if (has_news(pool)) return;
        relax(round);
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    if (!has_news(pool)) pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void wake_sleepers(Pool *pool) {
    if (!atomic_load(&pool->sleepers)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *work(void *arg) {
    const Worker *worker = arg;
    Pool *pool = worker->pool;
    while (!atomic_load(&pool->closing)) {
        wait_for_news(pool);
        run_tasks(pool, (int)(worker - pool->workers));
    }
    return NULL;
}

void qn_pool_run(Pool *pool, int n_tasks, PoolTask *task, void *arg) {
    if (n_tasks <= 1 || pool->n_threads == 1) {
        for (int i = 0; i < n_tasks; i++) task(arg, i, 0);
        return;
    }
    pool->n_tasks = n_tasks;
    pool->task = task;
    pool->arg = arg;
    atomic_store_explicit(&pool->unfinished, n_tasks, memory_order_relaxed);
    atomic_store(&pool->unclaimed, n_tasks);
    wake_sleepers(pool);
    run_tasks(pool, 0);
    for (unsigned round = 0; atomic_load(&pool->unfinished); round++) relax(round);
}

QuernStatus qn_pool_new(Pool **out, int threads, QuernError *err) {
    if (threads < 0 || threads > MAX_THREADS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%d threads: the limit is %d", threads, MAX_THREADS);
    if (!threads) threads = qn_default_threads();
    Pool *pool =
        aligned_alloc(CACHE_LINE, ROUND_UP(sizeof(Pool) + threads * sizeof(Worker), CACHE_LINE));
    if (!pool) return FAIL_MEMORY(err);
    *pool =
        (Pool){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER, .n_threads = 1};

    for (; pool->n_threads < threads; pool->n_threads++) {
        Worker *worker = &pool->workers[pool->n_threads];
        worker->pool = pool;
        const int cause = qn_thread_start(&worker->id, work, worker);
        if (cause) {
            qn_pool_free(pool);
            errno = cause;
            return FAIL_ERRNO(err, "starting %d threads", threads);
        }
    }
    *out = pool;
    return QUERN_OK;
}

void qn_pool_free(Pool *pool) {
    if (!pool) return;
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->n_threads; i++) pthread_join(pool->workers[i].id, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int qn_pool_threads(const Pool *pool) {
    return pool->n_threads;
}
