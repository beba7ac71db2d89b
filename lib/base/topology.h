/* The machine's cores and NUMA nodes, as hwloc finds them. */
#pragma once

#include "base/cpu_set.h"

typedef struct Cpu {
    int id;
    int core; /* the id of its core's first CPU */
    int node;
    int kind; /* higher for a faster kind of core */
} Cpu;

typedef struct Topology {
    int n_cpus; /* 0 without hwloc */
    Cpu cpus[MAX_CPUS];
} Topology;

/* The first call loads hwloc and has it read the machine, which takes long on a large one. */
const Topology *qn_topology(void);

/* For tests, which make up machines. */
struct hwloc_topology;
void qn_topology_copy(Topology *topology, struct hwloc_topology *from);
