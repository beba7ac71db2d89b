/* os.h for Linux with glibc. */
#include "base/os_linux.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

#define UNLIMITED SIZE_MAX

/* Copies what follows `label` on the first line that starts with it. */
static bool read_field(const char *path, const char *label, char *value, size_t size) {
    FILE *file = fopen(path, "re");
    if (!file) return false;
    char line[1024];
    bool found = false;
    while (!found && fgets(line, sizeof(line), file)) found = !strncmp(line, label, strlen(label));
    fclose(file);
    if (!found) return false;
    line[strcspn(line, "\n")] = '\0';
    return (size_t)snprintf(value, size, "%s", line + strlen(label)) < size;
}

/* A number, or a quota over its period; UNLIMITED where the file, label or number is missing. */
static size_t read_number(const char *folder, const char *name, const char *label, size_t unit) {
    char path[PATH_MAX], value[64], *end;
    if ((size_t)snprintf(path, sizeof(path), "%s/%s", folder, name) >= sizeof(path) ||
        !read_field(path, label, value, sizeof(value)))
        return UNLIMITED;
    const long long number = strtoll(value, &end, 10), period = strtoll(end, NULL, 10);
    if (end == value || number < 0) return UNLIMITED;
    return period > 0 ? (size_t)DIV_UP(number, period) : (size_t)number * unit;
}

/* What this process is allowed */

static size_t left_of(size_t limit, size_t used) {
    if (limit == UNLIMITED || used == UNLIMITED) return limit;
    return limit > used ? limit - used : 0;
}

/* What one cgroup allows, given its folder. Cached files can be dropped, so they do not count. */
typedef size_t CgroupLimit(const char *folder);

static size_t memory_v1(const char *folder) {
    return left_of(read_number(folder, "memory.limit_in_bytes", "", 1),
                   read_number(folder, "memory.stat", "total_rss ", 1));
}

static size_t memory_v2(const char *folder) {
    const size_t most = read_number(folder, "memory.max", "", 1);
    const size_t throttled = read_number(folder, "memory.high", "", 1);
    return left_of(MIN(most, throttled), read_number(folder, "memory.stat", "anon ", 1));
}

static size_t cpus_v1(const char *folder) {
    const size_t quota = read_number(folder, "cpu.cfs_quota_us", "", 1);
    const size_t period = read_number(folder, "cpu.cfs_period_us", "", 1);
    return quota == UNLIMITED || period == UNLIMITED || !period ? UNLIMITED : DIV_UP(quota, period);
}

static size_t cpus_v2(const char *folder) {
    return read_number(folder, "cpu.max", "", 1);
}

/* The tightest limit of a group and those above it. A container may see its own group at the top of
 * the mount, so the folders on the way need not exist. */
static size_t tightest(const char *root, const char *mount, const char *group, CgroupLimit *limit) {
    char folder[PATH_MAX];
    const size_t top = snprintf(folder, sizeof(folder), "%s/sys/fs/cgroup/%s", root, mount);
    if (top + strlen(group) >= sizeof(folder)) return UNLIMITED;
    size_t least = UNLIMITED;
    for (char *end = stpcpy(folder + top, group); end; end = strrchr(folder + top, '/')) {
        *end = '\0';
        const size_t own = limit(folder);
        least = MIN(least, own);
    }
    return least;
}

static bool lists(char *controllers, const char *wanted) {
    for (const char *name; (name = strsep(&controllers, ","));)
        if (!strcmp(name, wanted)) return true;
    return false;
}

/* Each line of the file is ID:CONTROLLERS:GROUP, with no controllers in version 2. */
static size_t cgroup_limit(const char *root, const char *controller, CgroupLimit *v1,
                           CgroupLimit *v2) {
    char line[PATH_MAX];
    snprintf(line, sizeof(line), "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    size_t least = UNLIMITED;
    while (file && fgets(line, sizeof(line), file)) {
        char *group = line;
        line[strcspn(line, "\n")] = '\0';
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group) continue;
        size_t own = UNLIMITED;
        if (!*controllers)
            own = tightest(root, "", group, v2);
        else if (lists(controllers, controller))
            own = tightest(root, controller, group, v1);
        least = MIN(least, own);
    }
    if (file) fclose(file);
    return least;
}

size_t qn_cgroup_memory(const char *root) {
    return cgroup_limit(root, "memory", memory_v1, memory_v2);
}

size_t qn_cgroup_cpus(const char *root) {
    return cgroup_limit(root, "cpu", cpus_v1, cpus_v2);
}

size_t qn_memory_available(void) {
    const size_t system = read_number("/proc", "meminfo", "MemAvailable:", 1024);
    const size_t group = qn_cgroup_memory("");
    return MIN(system, group);
}

static size_t left_of_rlimit(int resource, const char *label) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) || limit.rlim_cur == RLIM_INFINITY) return UNLIMITED;
    return left_of(limit.rlim_cur, read_number("/proc/self", "status", label, 1024));
}

size_t qn_memory_mappable(void) {
    enum { NEVER_OVERCOMMIT = 2 };
    const size_t space = left_of_rlimit(RLIMIT_AS, "VmSize:");
    const size_t data = left_of_rlimit(RLIMIT_DATA, "VmData:");
    size_t commit = UNLIMITED;
    if (read_number("/proc/sys/vm", "overcommit_memory", "", 1) == NEVER_OVERCOMMIT)
        commit = left_of(read_number("/proc", "meminfo", "CommitLimit:", 1024),
                         read_number("/proc", "meminfo", "Committed_AS:", 1024));
    return MIN(MIN(space, data), commit);
}

/* The machine */

static size_t cpu_number(const char *root, int cpu, const char *name) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof(folder), "%s/sys/devices/system/cpu/cpu%d", root, cpu);
    return read_number(folder, name, "", 1);
}

/* Empty if the file is missing. */
static CpuSet read_list(const char *root, const char *name) {
    char path[PATH_MAX], list[1024];
    CpuSet set = {0};
    snprintf(path, sizeof(path), "%s%s", root, name);
    if (read_field(path, "", list, sizeof(list))) qn_add_cpu_list(&set, list, NULL);
    return set;
}

/* Intel lists its efficiency cores. Elsewhere they have a small share of the best core's capacity.
 */
OsCores qn_cores_under(const char *root, const CpuSet *cpus) {
    enum { FULL_CAPACITY = 1024 };
    const CpuSet atoms = read_list(root, "/sys/devices/cpu_atom/cpus");
    CpuSet all = {0}, fast = {0};
    for (int cpu = 0; cpu < MAX_CPUS; cpu++) {
        if (!has_cpu(cpus, cpu)) continue;
        const size_t first = cpu_number(root, cpu, "topology/thread_siblings_list");
        const int core = first < MAX_CPUS ? (int)first : cpu;
        if (has_cpu(&all, core)) continue;
        add_cpu(&all, core);
        if (!has_cpu(&atoms, cpu) && cpu_number(root, cpu, "cpu_capacity") > FULL_CAPACITY * 2 / 3)
            add_cpu(&fast, core);
    }
    const size_t quota = qn_cgroup_cpus(root);
    return (OsCores){MAX(count_cpus(&all), 1), count_cpus(&fast), (int)MIN(quota, MAX_CPUS)};
}

OsCores qn_os_cores(const CpuSet *cpus) {
    return qn_cores_under("", cpus);
}

int qn_default_threads(void) {
    const CpuSet allowed = qn_os_affinity();
    const OsCores cores = qn_os_cores(&allowed);
    return MIN(cores.all, cores.quota);
}

bool qn_os_has_nodes(void) {
    const CpuSet nodes = read_list("", "/sys/devices/system/node/has_cpu");
    return count_cpus(&nodes) > 1;
}

bool qn_os_cpu_name(char *name, size_t size) {
    return read_field("/proc/cpuinfo", "model name\t: ", name, size);
}

bool qn_os_has_arm_dotprod(void) {
#ifdef __aarch64__
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

static bool exists(const char *root, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s%s", root, name);
    return !access(path, F_OK);
}

/* Finds a card that has no driver. A line is a device's address, its vendor and id, its resources
 * and its driver. NVIDIA also makes bridges, and a card may be set aside for a virtual machine. */
static bool nvidia_on_the_bus(const char *root) {
    char line[512];
    snprintf(line, sizeof(line), "%s/proc/bus/pci/devices", root);
    FILE *file = fopen(line, "re");
    if (!file) return false;
    bool found = false;
    while (!found && fgets(line, sizeof(line), file))
        found = strstr(line, "\t10de") == line + 4 && !strstr(line, "\tpcieport") &&
                !strstr(line, "\tvfio");
    fclose(file);
    return found;
}

/* On a machine with no display, NVIDIA's device node may appear only on first use. Under WSL every
 * card is behind one node, and Windows provides the driver's library. */
OsGpus qn_os_gpus(const char *root) {
    if (exists(root, "/dev/dxg"))
        return (OsGpus){.any = true, .nvidia = exists(root, "/usr/lib/wsl/lib/libcuda.so.1")};
    const bool nvidia = exists(root, "/proc/driver/nvidia") || exists(root, "/dev/nvidiactl") ||
                        nvidia_on_the_bus(root);
    return (OsGpus){.any = nvidia || exists(root, "/dev/dri"), .nvidia = nvidia};
}

/* Memory */

void *qn_os_map_pages(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

void qn_os_prefer_huge_pages(void *pages, size_t size) {
    madvise(pages, size, MADV_HUGEPAGE);
}

void qn_os_avoid_huge_pages(void *pages, size_t size) {
    madvise(pages, size, MADV_NOHUGEPAGE);
}

void qn_os_drop_pages(void *pages, size_t size) {
    madvise(pages, size, MADV_DONTNEED);
}

/* A policy on the pages themselves would split their mapping, and a process has only so many. */
bool qn_os_prefer_node(int node) {
    int policy;
    if (node >= MAX_CPUS || syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) ||
        policy != MPOL_DEFAULT)
        return false;
    CpuSet nodes = {0};
    add_cpu(&nodes, node);
    return !syscall(SYS_set_mempolicy, MPOL_PREFERRED, nodes.words, MAX_CPUS + 1UL);
}

void qn_os_prefer_no_node(void) {
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0UL);
}

/* malloc() keeps a word beside each block. */
size_t qn_os_block_size(void *block) {
    return malloc_usable_size(block) + sizeof(size_t);
}

void qn_os_return_large_blocks(int size) {
    mallopt(M_MMAP_THRESHOLD, size);
}

void qn_os_reset_peak_memory(void) {
    FILE *file = fopen("/proc/self/clear_refs", "w");
    if (!file) return;
    fputs("5", file);
    fclose(file);
}

size_t qn_os_peak_memory(void) {
    const size_t peak = read_number("/proc/self", "status", "VmHWM:", 1024);
    return peak == UNLIMITED ? 0 : peak;
}

bool qn_os_is_lost_page(const siginfo_t *info) {
    return info->si_code == BUS_ADRERR;
}

const char *qn_os_mapped_file(const void *address) {
    static char line[PATH_MAX + 128];
    const uintptr_t at = (uintptr_t)address;
    const char *path = NULL;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return NULL;
    while (!path && fgets(line, sizeof(line), maps)) {
        char *rest;
        line[strcspn(line, "\n")] = '\0';
        if (strtoumax(line, &rest, 16) <= at && at < strtoumax(rest + 1, &rest, 16))
            path = strchr(rest, '/');
    }
    fclose(maps);
    return path;
}

/* Files */

/* Without /proc it could never be named. */
int qn_os_open_unnamed(const char *folder, mode_t mode) {
    if (access("/proc/self/fd", X_OK)) return -1;
    return open(folder, O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
}

int qn_os_name_file(int fd, const char *path) {
    char self[32];
    snprintf(self, sizeof(self), "/proc/self/fd/%d", fd);
    return linkat(AT_FDCWD, self, AT_FDCWD, path, AT_SYMLINK_FOLLOW);
}

int qn_os_reserve(int fd, size_t size) {
    return fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)size);
}

void qn_os_start_sync(int fd) {
    sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE);
}

int qn_os_sync(int fd) {
    return fsync(fd);
}

int qn_os_sync_data(int fd) {
    return fdatasync(fd);
}

/* Threads */

/* The kernel takes a mask as an array of words. */
CpuSet qn_os_affinity(void) {
    CpuSet cpus;
    return sched_getaffinity(0, sizeof(cpus), (cpu_set_t *)&cpus) ? (CpuSet){0} : cpus;
}

void qn_os_set_affinity(const CpuSet *cpus) {
    sched_setaffinity(0, sizeof(*cpus), (const cpu_set_t *)cpus);
}

int qn_os_current_cpu(void) {
    return sched_getcpu();
}

size_t qn_os_thread_stack(void) {
    return 0;
}

bool qn_os_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline) {
    const struct timespec end = timespec_of(deadline);
    return !pthread_cond_clockwait(cond, lock, CLOCK_MONOTONIC, &end);
}

/* The rest */

bool qn_os_peer_has_left(int socket) {
    struct pollfd peer = {.fd = socket, .events = POLLRDHUP};
    return poll(&peer, 1, 0) > 0;
}

void *qn_os_open_library(const char *name, int version) {
    char file[PATH_MAX];
    snprintf(file, sizeof(file), "lib%s.so.%d", name, version);
    return dlopen(file, RTLD_NOW);
}

void qn_os_sort(void *items, size_t count, size_t size, OsCompare *compare, void *arg) {
    qsort_r(items, count, size, compare, arg);
}
