#include "base/system.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define UNLIMITED SIZE_MAX

bool qn_system_field(const char *path, const char *label, char *value, size_t size) {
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
        !qn_system_field(path, label, value, sizeof(value)))
        return UNLIMITED;
    const long long number = strtoll(value, &end, 10), period = strtoll(end, NULL, 10);
    if (end == value || number < 0) return UNLIMITED;
    return period > 0 ? (size_t)DIV_UP(number, period) : (size_t)number * unit;
}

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

/* The lowest-numbered hardware thread on the same core as `cpu`. */
static int core_of(int cpu) {
    char path[96], list[32];
    snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
             cpu);
    return qn_system_field(path, "", list, sizeof(list)) ? (int)strtol(list, NULL, 10) : cpu;
}

int qn_default_threads(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof(allowed), &allowed)) return 1;
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) CPU_SET(core_of(cpu), &cores);
    const size_t count = CPU_COUNT(&cores), quota = qn_cgroup_cpus("");
    return (int)MIN(count, quota);
}
