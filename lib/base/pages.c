#include "base/pages.h"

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
