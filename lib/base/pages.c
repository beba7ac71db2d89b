#include "base/pages.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/common.h"

static const size_t HUGE_PAGE = 2 << 20;

static size_t whole_pages(size_t size) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return ROUND_UP(MAX(size, 1), page);
}

void *qn_pages_alloc(size_t size) {
    if (size > SIZE_MAX / 2) return NULL;
    size = whole_pages(size);
    char *wide = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (wide == MAP_FAILED) return NULL;

    /* Only aligned stretches can become huge pages, so trim the mapping to start on one. */
    const size_t lead = -(uintptr_t)wide % HUGE_PAGE;
    if (lead) munmap(wide, lead);
    munmap(wide + lead + size, HUGE_PAGE - lead);
    madvise(wide + lead, size, MADV_HUGEPAGE);
    return wide + lead;
}

void qn_pages_free(void *pages, size_t size) {
    if (pages) munmap(pages, whole_pages(size));
}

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

/* SIZE_MAX where the file, the label or the number is missing. */
static size_t read_number(const char *path, const char *label, size_t unit) {
    char value[64], *end;
    if (!qn_system_field(path, label, value, sizeof(value))) return SIZE_MAX;
    const size_t number = strtoull(value, &end, 10);
    return end == value ? SIZE_MAX : number * unit;
}

/* The tightest limit on this process's cgroup and those above it. */
static size_t cgroup_limit(void) {
    char group[512], path[600];
    size_t limit = SIZE_MAX;
    if (!qn_system_field("/proc/self/cgroup", "0::", group, sizeof(group))) return limit;
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        *end = '\0';
        snprintf(path, sizeof(path), "/sys/fs/cgroup%s/memory.max", group);
        const size_t own = read_number(path, "", 1);
        limit = MIN(limit, own);
    }
    return limit;
}

size_t qn_memory_available(void) {
    const size_t system = read_number("/proc/meminfo", "MemAvailable:", 1024);
    const size_t limit = cgroup_limit(), held = read_number("/proc/self/status", "RssAnon:", 1024);
    return held < limit ? MIN(system, limit - held) : MIN(system, limit);
}
