/* Large blocks of memory, straight from the system. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Zeroed, page-aligned memory that costs nothing until it is touched, on huge pages where the
 * system grants them. Returns NULL on failure. */
void *qn_pages_alloc(size_t size);
void qn_pages_free(void *pages, size_t size);

/* Readies untouched bytes of such a block to be divided among NUMA nodes, in pieces of about this
 * size. A huge page lies on one node, so small pieces do without. */
void qn_pages_divide(void *data, size_t size, size_t piece);

/* Keeps the pages of any mapped bytes in memory until they are unmapped, or sets errno. */
bool qn_pages_lock(const void *data, size_t size);
