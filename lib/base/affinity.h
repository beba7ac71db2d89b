/* How many threads run a model, and on which CPUs and NUMA nodes. docs/threads.md has the rules. */
#pragma once

#include "base/topology.h"

enum { MAX_THREADS = 1024 };

typedef enum Numa { NUMA_DISTRIBUTE, NUMA_ISOLATE, NUMA_NUMACTL, NUMA_DEFAULT } Numa;
extern const char *const qn_numa_names[];

QuernStatus qn_check_threads(int threads, QuernError *err);

/* What a QuernCpus and a number of threads come to on this machine. */
typedef struct Affinity {
    int threads;
    CpuSet cpus;   /* those that the threads may use; empty where the system cannot bind them */
    bool narrowed; /* the process has more */
    bool strict;
    Numa numa;
} Affinity;

/* The cores that get a thread by default. Decoding waits for the slowest thread a few hundred times
 * for each token, while a prompt's long stages leave time to steal from it. */
typedef enum CoreChoice { PERFORMANCE_CORES, ALL_CORES } CoreChoice;

QuernStatus qn_affinity_init(Affinity *affinity, int threads, CoreChoice choice, QuernCpus cpus,
                             QuernError *err);

/* A context's two: for passes of one row, and for the others. `params` may be NULL. */
QuernStatus qn_context_affinities(Affinity *single, Affinity *batch,
                                  const QuernContextParams *params, QuernError *err);

bool qn_same_affinity(const Affinity *a, const Affinity *b);

/* Where one thread runs. The threads of a node have consecutive numbers. */
typedef struct ThreadPlace {
    CpuSet cpus;
    int node;
    int first_on_node, n_on_node;
} ThreadPlace;

/* Fills in a place for each thread, and returns false if they are not to be bound. The first
 * reads the machine's topology only if that could make a difference. */
bool qn_place_threads(ThreadPlace *places, const Affinity *affinity);
bool qn_place_threads_on(ThreadPlace *places, const Affinity *affinity, const Topology *topology);

/* The order in which a thread takes tasks: its own, its node's, and then the rest. Thieves start at
 * different threads, so that they do not all meet at one. */
static inline int nth_victim(const ThreadPlace *place, int thread, int threads, int nth) {
    const int first = place->first_on_node, near = place->n_on_node;
    const int turn = thread - first + nth;
    if (nth < near) return first + (turn < near ? turn : turn - near);
    return (first + near + (turn - near) % (threads - near)) % threads;
}
