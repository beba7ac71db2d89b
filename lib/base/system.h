/* What the system allows this process. Each system's file answers: see os.h. */
#pragma once

#include "base/common.h"

/* The physical cores that it may run on, and no more than its cgroup's quota. */
int qn_default_threads(void);

/* How many more bytes it can touch without swapping or passing its cgroup's limit. */
size_t qn_memory_available(void);

/* How many more bytes it can map, touched or not, as under ulimit -v; SIZE_MAX for no limit. */
size_t qn_memory_mappable(void);
