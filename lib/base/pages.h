/* Large blocks of memory, straight from the system. */
#pragma once

#include <stddef.h>

/* Zeroed, page-aligned memory that costs nothing until it is touched, on huge pages where the
 * system grants them. Returns NULL on failure. */
void *qn_pages_alloc(size_t size);
void qn_pages_free(void *pages, size_t size);
