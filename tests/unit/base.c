#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/half.h"
#include "base/pages.h"
#include "base/pool.h"
#include "base/thread.h"
#include "scratch.h"

TEST(every_half_survives_a_round_trip) {
    for (uint32_t h = 0; h < 0x10000; h++) {
        if (!isnan(f16_to_f32(h))) assert_int_equal(f32_to_f16(f16_to_f32(h)), h);
        if (!isnan(bf16_to_f32(h))) assert_int_equal(f32_to_bf16(bf16_to_f32(h)), h);
    }
    assert_true(f16_to_f32(0x3c00) == 1 && f16_to_f32(0x8001) == -0x1p-24f);
    assert_true(isnan(f16_to_f32(f32_to_f16(NAN))) && isnan(bf16_to_f32(f32_to_bf16(NAN))));
}

TEST(halves_round_to_nearest_even) {
    for (uint16_t h = 0; h < 0x7bff; h++) {
        const float middle = (f16_to_f32(h) + f16_to_f32(h + 1)) / 2;
        assert_int_equal(f32_to_f16(middle), h + (h & 1));
        assert_int_equal(f32_to_f16(nextafterf(middle, 0)), h);
        assert_int_equal(f32_to_f16(nextafterf(middle, INFINITY)), h + 1);
    }
    assert_int_equal(f32_to_f16(65519.0f), 0x7bff);
    assert_int_equal(f32_to_f16(-65520.0f), 0xfc00);
}

TEST(exp_and_log_agree_with_libm) {
    uint64_t seed = 1;
    for (int i = 0; i < 100000; i++) {
        const double x = random_float(&seed) * (i % 2 ? 700.0 : 2.0), y = exp(x);
        assert_true(fabs(qn_exp(x) - y) <= 1e-15 * y);
        assert_true(fabs(qn_log(y) - log(y)) <= 1e-15 * fabs(x));
    }
    assert_true(qn_exp(-INFINITY) == 0 && qn_log(0) == -INFINITY && qn_log(1) == 0);
}

TEST(pages_start_zeroed) {
    const size_t size = (5 << 20) + 3;
    char *pages = qn_pages_alloc(size);
    assert_true(pages && !pages[0] && !pages[size - 1]);
    qn_pages_free(pages, size);
    assert_null(qn_pages_alloc(SIZE_MAX));
}

TEST(cpu_masks_and_lists_mean_the_same) {
    static const char *const pairs[][2] = {
        {"0", "0x1"}, {"-3,8", "0x10f"}, {"63-65", "0x38000000000000000"}, {"5,4-4,7", "0xb0"}};
    for (size_t i = 0; i < COUNT(pairs); i++) {
        CpuSet listed = {0}, masked = {0};
        char mask[CPU_MASK_SIZE];
        assert_ok(qn_add_cpu_list(&listed, pairs[i][0], &err));
        assert_ok(qn_add_cpu_mask(&masked, pairs[i][1] + 2 * (i % 2), &err));
        assert_memory_equal(&listed, &masked, sizeof(listed));
        qn_write_cpu_mask(mask, &listed);
        assert_string_equal(mask, pairs[i][1]);
    }
    CpuSet set = {0};
    assert_ok(qn_add_cpu_list(&set, "1000-", &err));
    assert_int_equal(count_cpus(&set), MAX_CPUS - 1000);
    static const char *const bad[] = {"",    "1,",   "3-2",           "1-2-3",
                                      "0x1", "1024", "0-99999999999", " 1"};
    for (size_t i = 0; i < COUNT(bad); i++) assert_true(qn_add_cpu_list(&set, bad[i], NULL));
    assert_true(qn_add_cpu_mask(&set, "0xg", NULL) && qn_add_cpu_mask(&set, "-1", NULL));
}

typedef struct Tally {
    int runs[64];
    atomic_int busy[8];
    atomic_bool clash;
} Tally;

static void count_run(void *arg, int task, int thread) {
    Tally *tally = arg;
    if (atomic_fetch_add(&tally->busy[thread], 1)) tally->clash = true;
    tally->runs[task]++;
    atomic_fetch_sub(&tally->busy[thread], 1);
}

TEST(a_pool_runs_each_task_once) {
    uint64_t seed = 2;
    for (int threads = 1; threads <= 8; threads += 1 + threads / 3) {
        Pool *pool;
        assert_ok(qn_pool_new(&pool, threads, &err));
        for (int job = 0; job < 3000; job++) {
            Tally tally = {0};
            const int n = (int)random_below(&seed, 65);
            if (job % 1000 == 999) usleep(20000); /* long enough for workers to fall asleep */
            (job % 3 ? qn_pool_run : qn_pool_deal)(pool, n, count_run, &tally);
            for (int i = 0; i < 64; i++) assert_int_equal(tally.runs[i], i < n);
            assert_false(tally.clash);
        }
        qn_pool_free(pool);
    }
}

enum { N_THREADS = 3, N_ROUNDS = 4 };

typedef struct Lockstep {
    atomic_int started;
    int counts[N_THREADS], tasks[N_THREADS][N_ROUNDS];
} Lockstep;

/* A task waits until every thread has one, so that none runs out and steals. */
static void keep_step(void *arg, int task, int thread) {
    Lockstep *l = arg;
    const int round = l->counts[thread]++;
    l->tasks[thread][round] = task;
    l->started++;
    while (l->started < (round + 1) * N_THREADS) sched_yield();
}

TEST(a_thread_starts_on_its_own_tasks) {
    Pool *pool;
    assert_ok(qn_pool_new(&pool, N_THREADS, &err));
    Lockstep ranges = {0}, dealt = {0};
    qn_pool_run(pool, N_THREADS * N_ROUNDS, keep_step, &ranges);
    qn_pool_free(pool);
    assert_ok(qn_pool_new(&pool, N_THREADS, &err));
    qn_pool_deal(pool, N_THREADS * N_ROUNDS, keep_step, &dealt);
    qn_pool_free(pool);
    for (int t = 0; t < N_THREADS; t++)
        for (int i = 0; i < N_ROUNDS; i++) {
            assert_int_equal(ranges.tasks[t][i], t * N_ROUNDS + i);
            assert_int_equal(dealt.tasks[t][i], i * N_THREADS + t);
        }
}

typedef struct Stall {
    int task, n_tasks;
    atomic_int done;
} Stall;

static void stall_one(void *arg, int task, int thread) {
    Stall *s = arg;
    (void)thread;
    while (task == s->task && s->done < s->n_tasks - 1) sched_yield();
    s->done++;
}

TEST(others_finish_the_share_of_a_stalled_thread) {
    Pool *pool;
    assert_ok(qn_pool_new(&pool, N_THREADS, &err));
    for (int task = 0; task < 12; task++) {
        Stall stall = {.task = task, .n_tasks = 12};
        qn_pool_run(pool, stall.n_tasks, stall_one, &stall);
        assert_int_equal(stall.done, stall.n_tasks);
    }
    qn_pool_free(pool);
}

static void *post_often(void *semaphore) {
    for (int i = 0; i < 1000; i++) qn_semaphore_post(semaphore);
    return NULL;
}

TEST(a_semaphore_counts_every_post) {
    Semaphore s = SEMAPHORE_INIT(1);
    pthread_t thread;
    assert_int_equal(qn_thread_start(&thread, post_often, &s), 0);
    for (int i = 0; i < 500; i++) {
        qn_semaphore_wait(&s);
        assert_true(qn_semaphore_wait_for(&s, 100));
    }
    pthread_join(thread, NULL);
    assert_true(qn_semaphore_wait_for(&s, 0));
    assert_false(qn_semaphore_wait_for(&s, 0.001));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_survives_a_round_trip),
        cmocka_unit_test(halves_round_to_nearest_even),
        cmocka_unit_test(exp_and_log_agree_with_libm),
        cmocka_unit_test(pages_start_zeroed),
        cmocka_unit_test(cpu_masks_and_lists_mean_the_same),
        cmocka_unit_test(a_pool_runs_each_task_once),
        cmocka_unit_test(a_thread_starts_on_its_own_tasks),
        cmocka_unit_test(others_finish_the_share_of_a_stalled_thread),
        cmocka_unit_test(a_semaphore_counts_every_post),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
