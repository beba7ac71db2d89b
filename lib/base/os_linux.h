/* The parts of os_linux.c that tests call. */
#pragma once

#include "base/os.h"

/* The memory that this process's cgroups, of version 1 or 2, have left, and their quota in CPUs;
 * SIZE_MAX for no limit. `root` is the folder that holds /proc and /sys: "" for the real ones. */
size_t qn_cgroup_memory(const char *root);
size_t qn_cgroup_cpus(const char *root);

OsCores qn_cores_under(const char *root, const CpuSet *cpus);
