/* What os.h promises, whichever file keeps the promise. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/os_linux.h"
#include "scratch.h"

TEST(the_machine_has_cores_and_memory) {
    assert_in_range(qn_default_threads(), 1, sysconf(_SC_NPROCESSORS_ONLN));
    assert_in_range(qn_memory_available(), 1, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    void *block = malloc(1000);
    assert_in_range(qn_os_block_size(block), 1000, 2000);
    free(block);
}

TEST(claiming_room_leaves_a_file_empty) {
    const int fd = open("a", O_WRONLY | O_CREAT, 0600);
    assert_true(!qn_os_reserve(fd, 1 << 16) || errno == ENOTSUP);
    assert_true(!qn_os_sync(fd) && !qn_os_sync_data(fd));
    close(fd);
    assert_file_holds("a", "");
    assert_true(qn_os_sync(fd) && errno == EBADF);
}

TEST(a_wait_that_nobody_ends_reaches_its_deadline) {
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t cond = PTHREAD_COND_INITIALIZER;
    const double deadline = qn_seconds() + 0.01;
    int wakes = 0;
    pthread_mutex_lock(&lock);
    while (qn_os_wait_until(&cond, &lock, deadline)) wakes++;
    assert_true(wakes < 10 && qn_seconds() > deadline - 1e-6);
    assert_false(qn_os_wait_until(&cond, &lock, deadline));
    pthread_mutex_unlock(&lock);
}

TEST(a_peer_that_sends_has_not_left) {
    int ends[2];
    char byte;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_false(qn_os_peer_has_left(ends[0]));
    assert_int_equal(write(ends[1], "x", 1), 1);
    assert_false(qn_os_peer_has_left(ends[0]));
    assert_int_equal(recv(ends[0], &byte, 1, MSG_DONTWAIT), 1);
    shutdown(ends[1], SHUT_WR);
    assert_true(qn_os_peer_has_left(ends[0]));
    close(ends[1]);
    assert_true(qn_os_peer_has_left(ends[0]));
    close(ends[0]);
}

TEST(a_library_opens_by_name_and_version) {
    void *zlib = qn_os_open_library("z", 1);
    assert_true(zlib && dlsym(zlib, "crc32"));
    assert_null(qn_os_open_library("z", 99));
    assert_non_null(strstr(dlerror(), "libz"));
}

static int by_rank(const void *a, const void *b, void *arg) {
    const int *ranks = arg;
    return ranks[*(const int *)a] - ranks[*(const int *)b];
}

TEST(a_sort_hands_its_argument_on) {
    int items[] = {0, 1, 2, 3}, ranks[] = {7, 9, 1, 8};
    qn_os_sort(items, COUNT(items), sizeof(*items), by_rank, ranks);
    assert_memory_equal(items, ((int[]){2, 0, 3, 1}), sizeof(items));
}

#ifdef OS_LINUX
TEST(a_mapping_is_traced_to_its_file) {
    MappedFile file;
    put_text("mapped", "text");
    assert_ok(qn_file_map(&file, "mapped", &err));
    assert_string_equal(file_name_of(qn_os_mapped_file(file.data + 3)), "mapped");
    qn_file_unmap(&file);
    assert_null(qn_os_mapped_file(&file));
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

TEST(efficiency_cores_are_told_from_the_others) {
    const CpuSet cpus = {{0x3f}};
    put_deep("./sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "0-1\n");
    put_deep("./sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "0-1\n");
    OsCores cores = qn_cores_under(".", &cpus);
    assert_true(cores.all == 5 && cores.fast == 5 && cores.quota == MAX_CPUS);
    put_deep("./sys/devices/cpu_atom/cpus", "4-7\n");
    put_deep("./sys/devices/system/cpu/cpu2/cpu_capacity", "1000\n");
    put_deep("./sys/devices/system/cpu/cpu3/cpu_capacity", "446\n");
    cores = qn_cores_under(".", &cpus);
    assert_true(cores.all == 5 && cores.fast == 2);
    assert_int_equal(nftw(".", remove_one, 16, FTW_DEPTH | FTW_PHYS), 0);
}

TEST(a_thread_runs_where_it_is_bound) {
    const CpuSet before = qn_os_affinity();
    for (int cpu = 0; cpu < MAX_CPUS; cpu++) {
        if (!has_cpu(&before, cpu)) continue;
        CpuSet one = {0};
        add_cpu(&one, cpu);
        qn_os_set_affinity(&one);
        assert_int_equal(qn_os_current_cpu(), cpu);
    }
    qn_os_set_affinity(&before);
}

TEST(a_memory_policy_is_not_overridden) {
    if (!qn_os_prefer_node(0)) skip(); /* containers may forbid it */
    assert_false(qn_os_prefer_node(0));
    qn_os_prefer_no_node();
    assert_true(qn_os_prefer_node(0));
    qn_os_prefer_no_node();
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
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_machine_has_cores_and_memory),
        SCRATCH_TEST(claiming_room_leaves_a_file_empty),
        cmocka_unit_test(a_wait_that_nobody_ends_reaches_its_deadline),
        cmocka_unit_test(a_peer_that_sends_has_not_left),
        cmocka_unit_test(a_library_opens_by_name_and_version),
        cmocka_unit_test(a_sort_hands_its_argument_on),
#ifdef OS_LINUX
        SCRATCH_TEST(a_mapping_is_traced_to_its_file),
        SCRATCH_TEST(efficiency_cores_are_told_from_the_others),
        cmocka_unit_test(a_thread_runs_where_it_is_bound),
        cmocka_unit_test(a_memory_policy_is_not_overridden),
        SCRATCH_TEST(the_tightest_cgroup_of_either_version_counts),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
