/* What the system allows this process. */
#pragma once

#include "base/common.h"

/* The physical cores that it may run on, and no more than its cgroup's quota. */
int qn_default_threads(void);

/* How many more bytes it can touch without swapping or passing its cgroup's limit. */
size_t qn_memory_available(void);

/* How many more bytes it can map, touched or not, as under ulimit -v; SIZE_MAX for no limit. */
size_t qn_memory_mappable(void);

/* The memory that its cgroups, of version 1 or 2, have left, and their quota in CPUs; SIZE_MAX for
 * no limit. `root` is the folder that holds /proc and /sys: "" for the real ones. */
size_t qn_cgroup_memory(const char *root);
size_t qn_cgroup_cpus(const char *root);

/* Copies what follows `label` on the first line that starts with it, in a file of /proc or /sys. */
bool qn_system_field(const char *path, const char *label, char *value, size_t size);
