/* What the system allows this process. */
#pragma once

#include "base/common.h"

/* The physical cores that it may run on, and no more than its cgroup's quota. */
int qn_default_threads(void);

/* How many more bytes it can touch without swapping or passing its cgroup's limit. */
size_t qn_memory_available(void);

/* Copies what follows `label` on the first line that starts with it, in a file of /proc or /sys. */
bool qn_system_field(const char *path, const char *label, char *value, size_t size);
