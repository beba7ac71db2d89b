#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/os.h"

static const size_t HUGE_PAGE = 2 << 20;

static size_t whole_pages(size_t size) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return ROUND_UP(MAX(size, 1), page);
}

void *qn_pages_alloc(size_t size) {
    if (size > SIZE_MAX / 2) return NULL;
    size = whole_pages(size);
    char *wide = qn_os_map_pages(size + HUGE_PAGE);
    if (!wide) return NULL;

    /* Only aligned stretches can become huge pages, so trim the mapping to start on one. */
    const size_t lead = -(uintptr_t)wide % HUGE_PAGE;
    if (lead) munmap(wide, lead);
    munmap(wide + lead + size, HUGE_PAGE - lead);
    qn_os_prefer_huge_pages(wide + lead, size);
    return wide + lead;
}

void qn_pages_free(void *pages, size_t size) {
    if (pages) munmap(pages, whole_pages(size));
}

void qn_pages_divide(void *data, size_t size, size_t piece) {
    if (piece >= 8 * HUGE_PAGE) return;
    const size_t lead = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    qn_os_avoid_huge_pages((char *)data - lead, whole_pages(lead + size));
}

bool qn_pages_lock(const void *data, size_t size) {
    const size_t lead = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    return !mlock((const char *)data - lead, whole_pages(lead + size));
}
