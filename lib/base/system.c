#include "base/system.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* A number, or a quota over its period; SIZE_MAX where the file, label or number is missing. */
static size_t read_number(const char *path, const char *label, size_t unit) {
    char value[64], *end;
    if (!qn_system_field(path, label, value, sizeof(value))) return SIZE_MAX;
    const size_t number = strtoull(value, &end, 10);
    const size_t period = strtoull(end, NULL, 10);
    if (end == value) return SIZE_MAX;
    return period ? DIV_UP(number, period) : number * unit;
}

/* The tightest limit on this process's cgroup and those above it. */
static size_t cgroup_limit(const char *name) {
    char group[512], path[600];
    size_t limit = SIZE_MAX;
    if (!qn_system_field("/proc/self/cgroup", "0::", group, sizeof(group))) return limit;
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        *end = '\0';
        snprintf(path, sizeof(path), "/sys/fs/cgroup%s/%s", group, name);
        const size_t own = read_number(path, "", 1);
        limit = MIN(limit, own);
    }
    return limit;
}

size_t qn_memory_available(void) {
    const size_t system = read_number("/proc/meminfo", "MemAvailable:", 1024);
    const size_t limit = cgroup_limit("memory.max"),
                 held = read_number("/proc/self/status", "RssAnon:", 1024);
    return held < limit ? MIN(system, limit - held) : MIN(system, limit);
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
    const size_t count = CPU_COUNT(&cores), quota = cgroup_limit("cpu.max");
    return (int)MIN(count, quota);
}
