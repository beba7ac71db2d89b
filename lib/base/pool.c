/* Each thread has a share of a job's tasks, on a cache line of its own, and steals from the others
 * once that has run out, first on its own NUMA node. No word is written by every thread.
 *
 * A job ends when its tasks are done, not when every thread has checked in. A thread that the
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

/* The tasks of one thread: those up to `last`, `stride` apart. */
typedef struct Share {
    atomic_int unclaimed, unfinished;
    atomic_uint job; /* changes with each job that has tasks here */

    /* A thread reads these only after claiming a task, so they cannot be stale. */
    int last, stride;
    PoolTask *task;
    void *arg;
} Share;

typedef struct Worker {
    alignas(CACHE_LINE) Share share;
    alignas(CACHE_LINE) Pool *pool;
    pthread_t id;
} Worker;

struct Pool {
    Affinity affinity;
    ThreadPlace *places; /* one for each thread */
    bool is_bound;
    int n_threads, n_nodes;
    atomic_bool closing;

    alignas(CACHE_LINE) atomic_uint offered; /* the latest job whose shares are all in place */

    alignas(CACHE_LINE) atomic_int sleepers;
    unsigned n_jobs;
    int n_started;
    CpuSet callers_cpus;
    pthread_mutex_t lock;
    pthread_cond_t wake;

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

/* Runs tasks from the front of a share until it has none. */
static void drain(Share *share, int thread) {
    int done = 0;
    for (int left; (left = atomic_fetch_sub(&share->unclaimed, 1)) > 0;) {
        share->task(share->arg, share->last - (left - 1) * share->stride, thread);
        done++;
        if (left == 1) break;
    }
    if (done) atomic_fetch_sub(&share->unfinished, done);
}

/* Looks before it claims, since a look leaves the line in its owner's cache. */
static void steal(Pool *pool, int thread, int nth) {
    const int victim = nth_victim(&pool->places[thread], thread, pool->n_threads, nth);
    Share *share = &pool->workers[victim].share;
    if (atomic_load(&share->unclaimed) > 0) drain(share, thread);
}

static bool has_news(Worker *worker, unsigned seen) {
    return atomic_load(&worker->share.job) != seen || atomic_load(&worker->pool->closing);
}

static void wait_for_news(Worker *worker, unsigned seen) {
    Pool *pool = worker->pool;
    for (unsigned round = 0; round < SPINS + YIELDS; round++) {
        if (has_news(worker, seen)) return;
        relax(round);
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (!has_news(worker, seen)) pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

/* Adding 0 is the fence: a thread that counts itself later sees all that was stored before. */
static void wake_sleepers(Pool *pool) {
    if (!atomic_fetch_add(&pool->sleepers, 0)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *work(void *arg) {
    Worker *worker = arg;
    Pool *pool = worker->pool;
    const int thread = (int)(worker - pool->workers);
    if (pool->is_bound) qn_os_set_affinity(&pool->places[thread].cpus);
    for (unsigned seen = 0;;) {
        wait_for_news(worker, seen);
        if (atomic_load(&pool->closing)) return NULL;
        seen = atomic_load(&worker->share.job);
        drain(&worker->share, thread);
        for (unsigned round = 0; atomic_load(&pool->offered) == seen - 1; round++) relax(round);
        /* The pause lets a short stage end before everyone has looked at everyone. */
        for (int nth = 1; nth < pool->n_threads && !has_news(worker, seen); nth++) {
            steal(pool, thread, nth);
            relax(0);
        }
    }
}

/* The stores only release, so that those to many threads overlap. */
static void offer(Pool *pool, int thread, int first, int count, int stride, PoolTask *task,
                  void *arg) {
    Share *share = &pool->workers[thread].share;
    share->last = first + (count - 1) * stride;
    share->stride = stride;
    share->task = task;
    share->arg = arg;
    atomic_store_explicit(&share->unfinished, count, memory_order_relaxed);
    atomic_store_explicit(&share->unclaimed, count, memory_order_release);
    atomic_store_explicit(&share->job, pool->n_jobs, memory_order_release);
}

static void run_job(Pool *pool, int n_tasks, bool dealt, PoolTask *task, void *arg) {
    const int threads = pool->n_threads;
    if (n_tasks <= 1 || threads == 1) {
        for (int i = 0; i < n_tasks; i++) task(arg, i, 0);
        return;
    }
    pool->n_jobs++;
    for (int t = threads - 1; t >= 0; t--) {
        const int first = dealt ? t : (int)((int64_t)n_tasks * t / threads);
        const int count = dealt ? DIV_UP(n_tasks - t, threads)
                                : (int)((int64_t)n_tasks * (t + 1) / threads) - first;
        if (count) offer(pool, t, first, count, dealt ? threads : 1, task, arg);
    }
    atomic_store_explicit(&pool->offered, pool->n_jobs, memory_order_release);
    wake_sleepers(pool);

    for (int nth = 0; nth < threads; nth++) steal(pool, 0, nth);
    unsigned round = 0;
    for (int t = 0; t < threads; t++)
        while (atomic_load(&pool->workers[t].share.unfinished)) relax(round++);
}

void qn_pool_run(Pool *pool, int n_tasks, PoolTask *task, void *arg) {
    run_job(pool, n_tasks, false, task, arg);
}

void qn_pool_deal(Pool *pool, int n_tasks, PoolTask *task, void *arg) {
    run_job(pool, n_tasks, true, task, arg);
}

/* Takes over `places`. */
static QuernStatus start(Pool **out, const Affinity *affinity, ThreadPlace *places, bool is_bound,
                         QuernError *err) {
    const int threads = affinity->threads;
    Pool *pool = aligned_alloc(CACHE_LINE, sizeof(Pool) + threads * sizeof(Worker));
    if (!pool) {
        free(places);
        return FAIL_MEMORY(err);
    }
    *pool = (Pool){.affinity = *affinity,
                   .places = places,
                   .is_bound = is_bound,
                   .n_threads = threads,
                   .n_started = 1,
                   .lock = PTHREAD_MUTEX_INITIALIZER,
                   .wake = PTHREAD_COND_INITIALIZER};
    for (int t = 0; t < threads; t += places[t].n_on_node) pool->n_nodes++;
    for (int t = 0; t < threads; t++) pool->workers[t] = (Worker){.pool = pool};

    for (; pool->n_started < threads; pool->n_started++) {
        Worker *worker = &pool->workers[pool->n_started];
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

QuernStatus qn_pool_new(Pool **pool, int threads, QuernError *err) {
    TRY(qn_check_threads(threads, err));
    if (!threads) threads = qn_default_threads();
    ThreadPlace *places = calloc(threads, sizeof(*places));
    if (!places) return FAIL_MEMORY(err);
    for (int t = 0; t < threads; t++) places[t].n_on_node = threads;
    return start(pool, &(Affinity){.threads = threads}, places, false, err);
}

QuernStatus qn_pool_placed(Pool **pool, const Affinity *affinity, QuernError *err) {
    ThreadPlace *places = calloc(affinity->threads, sizeof(*places));
    if (!places) return FAIL_MEMORY(err);
    const bool is_bound = qn_place_threads(places, affinity);
    return start(pool, affinity, places, is_bound, err);
}

void qn_pool_free(Pool *pool) {
    if (!pool) return;
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->n_started; i++) pthread_join(pool->workers[i].id, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool->places);
    free(pool);
}

int qn_pool_threads(const Pool *pool) {
    return pool->n_threads;
}

const Affinity *qn_pool_affinity(const Pool *pool) {
    return &pool->affinity;
}

void qn_pool_enter(Pool *pool) {
    if (!pool->is_bound) return;
    pool->callers_cpus = qn_os_affinity();
    qn_os_set_affinity(&pool->places[0].cpus);
}

void qn_pool_leave(Pool *pool) {
    if (pool->is_bound) qn_os_set_affinity(&pool->callers_cpus);
}

int qn_pool_nodes(const Pool *pool) {
    return pool->affinity.numa == NUMA_NUMACTL ? 1 : pool->n_nodes;
}

int qn_pool_node_of(const Pool *pool, int64_t part, int64_t n) {
    return pool->places[((part + 1) * pool->n_threads - 1) / n].node;
}
