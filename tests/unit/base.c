#include <ftw.h>
#include <math.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/half.h"
#include "base/pages.h"
#include "base/pool.h"
#include "base/system.h"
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
    for (int threads = 1; threads <= 8; threads *= 2) {
        Pool *pool;
        assert_ok(qn_pool_new(&pool, threads, &err));
        for (int job = 0; job < 3000; job++) {
            Tally tally = {0};
            const int n = (int)random_below(&seed, 65);
            if (job % 1000 == 999) usleep(20000); /* long enough for workers to fall asleep */
            qn_pool_run(pool, n, count_run, &tally);
            for (int i = 0; i < 64; i++) assert_int_equal(tally.runs[i], i < n);
            assert_false(tally.clash);
        }
        qn_pool_free(pool);
    }
}

static void put_deep(const char *path, const char *text) {
    char folder[PATH_MAX];
    for (const char *end = path; (end = strchr(end + 1, '/'));) {
        snprintf(folder, sizeof(folder), "%.*s", (int)(end - path), path);
        mkdir(folder, 0700);
    }
    put_text(path, text);
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind;
    return walk->level ? remove(path) : 0;
}

TEST(the_tightest_cgroup_of_either_version_counts) {
    assert_true(qn_cgroup_memory(".") == SIZE_MAX && qn_cgroup_cpus(".") == SIZE_MAX);

    put_deep("proc/self/cgroup", "0::/a/b\n");
    put_deep("sys/fs/cgroup/a/b/memory.max", "max\n");
    put_deep("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
    assert_true(qn_cgroup_memory(".") == SIZE_MAX && qn_cgroup_cpus(".") == SIZE_MAX);
    put_deep("sys/fs/cgroup/a/memory.max", "9000\n");
    put_deep("sys/fs/cgroup/a/memory.stat", "anon_thp 1\nanon 2000\nfile 5000\n");
    put_deep("sys/fs/cgroup/a/cpu.max", "250000 100000\n");
    assert_int_equal(qn_cgroup_memory("."), 7000);
    assert_int_equal(qn_cgroup_cpus("."), 3);
    put_deep("sys/fs/cgroup/a/b/memory.high", "6000\n");
    assert_int_equal(qn_cgroup_memory("."), 6000);

    /* As in a container, whose own group is mounted at the top. */
    put_deep("proc/self/cgroup", "5:cpuset:/x\n4:memory:/docker/1\n2:cpu,cpuacct:/job\n0::/\n");
    put_deep("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
    put_deep("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 500\ntotal_rss_huge 0\n");
    put_deep("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    put_deep("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    assert_int_equal(qn_cgroup_memory("."), 3500);
    assert_true(qn_cgroup_cpus(".") == SIZE_MAX);
    put_deep("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "50000\n");
    put_deep("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
    assert_int_equal(qn_cgroup_cpus("."), 1);
    put_deep("sys/fs/cgroup/memory/memory.stat", "total_rss 4001\n");
    assert_int_equal(qn_cgroup_memory("."), 0);

    assert_int_equal(nftw(".", remove_one, 8, FTW_DEPTH | FTW_PHYS), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_survives_a_round_trip),
        cmocka_unit_test(halves_round_to_nearest_even),
        cmocka_unit_test(exp_and_log_agree_with_libm),
        cmocka_unit_test(pages_start_zeroed),
        cmocka_unit_test(a_pool_runs_each_task_once),
        SCRATCH_TEST(the_tightest_cgroup_of_either_version_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
