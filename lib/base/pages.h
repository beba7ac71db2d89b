/* Large blocks of memory, straight from the system. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Zeroed, page-aligned memory that costs nothing until it is touched, on huge pages where the
 * system grants them. Returns NULL on failure. */
void *qn_pages_alloc(size_t size);
void qn_pages_free(void *pages, size_t size);

/* How many more bytes this process can touch without swapping or passing its cgroup's limit. */
size_t qn_memory_available(void);

/* Copies what follows `label` on the first line that starts with it, in a file of /proc or /sys. */
bool qn_system_field(const char *path, const char *label, char *value, size_t size);
