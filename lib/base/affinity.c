/* A process cannot know what others are running. So unless the user asks, threads are bound only in
 * ways that leave no core idle however many processes do the same. */
#include "base/affinity.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"

/* With fewer threads on one node, pinning cannot repay the time that reading the topology takes. */
enum { MIN_PINNED = 8 };

const char *const qn_numa_names[] = {"distribute", "isolate", "numactl", NULL};

QuernStatus qn_check_threads(int threads, QuernError *err) {
    if (threads >= 0 && threads <= MAX_THREADS) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%d threads: the limit is %d", threads, MAX_THREADS);
}

static QuernStatus apply_mask(Affinity *a, QuernCpus cpus, QuernError *err) {
    CpuSet mask = {0};
    if (cpus.mask) TRY(qn_add_cpu_mask(&mask, cpus.mask, err));
    if (!count_cpus(&mask)) return QUERN_OK;
    if (!count_cpus(&a->cpus))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "CPU mask: this system cannot bind threads");
    a->cpus = common_cpus(a->cpus, &mask);
    a->strict = cpus.strict;
    if (count_cpus(&a->cpus)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "CPU mask %.300s: this process may use none of those",
                cpus.mask);
}

/* Where the process was when it first asked, so that a model and its contexts agree. */
static int home_cpu(void) {
    static atomic_int home = -1;
    atomic_compare_exchange_strong(&home, &(int){-1}, qn_os_current_cpu());
    return home;
}

static void isolate(Affinity *a, const Topology *t) {
    const int home = home_cpu();
    int node = -1;
    for (const Cpu *cpu = t->cpus; cpu < t->cpus + t->n_cpus; cpu++)
        if (has_cpu(&a->cpus, cpu->id) && (node < 0 || cpu->id == home)) node = cpu->node;
    if (node < 0) return;
    CpuSet on_node = {0};
    for (const Cpu *cpu = t->cpus; cpu < t->cpus + t->n_cpus; cpu++)
        if (cpu->node == node) add_cpu(&on_node, cpu->id);
    a->cpus = common_cpus(a->cpus, &on_node);
}

static QuernStatus apply_numa(Affinity *a, const char *name, QuernError *err) {
    if (!name) return QUERN_OK;
    a->numa = 0;
    while (a->numa < NUMA_DEFAULT && strcmp(name, qn_numa_names[a->numa]) != 0) a->numa++;
    if (a->numa == NUMA_DEFAULT)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "NUMA mode '%.100s': give distribute, isolate or numactl", name);
    if (a->numa == NUMA_NUMACTL) return QUERN_OK;
    if (!qn_topology()->n_cpus && qn_os_has_nodes()) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED, "NUMA mode %s: it needs hwloc", name);
        qn_error_hint(err, "install hwloc 2.5 or later, and build quern with it");
        return QUERN_ERR_UNSUPPORTED;
    }
    if (a->numa == NUMA_ISOLATE) isolate(a, qn_topology());
    return QUERN_OK;
}

QuernStatus qn_affinity_init(Affinity *a, int threads, CoreChoice choice, QuernCpus cpus,
                             QuernError *err) {
    TRY(qn_check_threads(threads, err));
    *a = (Affinity){.threads = threads, .cpus = qn_os_affinity(), .numa = NUMA_DEFAULT};
    const int n_allowed = count_cpus(&a->cpus);
    TRY(apply_mask(a, cpus, err));
    TRY(apply_numa(a, cpus.numa, err));
    a->narrowed = count_cpus(&a->cpus) < n_allowed;
    if (threads) return QUERN_OK;

    /* Some laptops have so few performance cores that they cannot do without the others. */
    const OsCores cores = qn_os_cores(&a->cpus);
    const bool fast_only = choice == PERFORMANCE_CORES && 3 * cores.fast >= cores.all;
    a->threads = MIN(fast_only ? cores.fast : cores.all, cores.quota);
    return QUERN_OK;
}

QuernStatus qn_context_affinities(Affinity *single, Affinity *batch,
                                  const QuernContextParams *params, QuernError *err) {
    const QuernContextParams p = params ? *params : (QuernContextParams){0};
    TRY(qn_affinity_init(single, p.threads, PERFORMANCE_CORES, p.cpus, err));
    return qn_affinity_init(batch, p.batch_threads ? p.batch_threads : p.threads, ALL_CORES,
                            p.batch_cpus.mask ? p.batch_cpus : p.cpus, err);
}

bool qn_same_affinity(const Affinity *a, const Affinity *b) {
    return a->threads == b->threads && !memcmp(&a->cpus, &b->cpus, sizeof(CpuSet)) &&
           a->strict == b->strict && a->numa == b->numa;
}

/* Placing threads */

typedef struct RankedCpu {
    Cpu cpu;
    int sibling; /* how many of the usable CPUs of its core come before it */
} RankedCpu;

/* Node by node, in the order that threads take them. */
static int by_preference(const void *left, const void *right) {
    const RankedCpu *a = left, *b = right;
    if (a->cpu.node != b->cpu.node) return a->cpu.node - b->cpu.node;
    if (a->sibling != b->sibling) return a->sibling - b->sibling;
    if (a->cpu.kind != b->cpu.kind) return b->cpu.kind - a->cpu.kind;
    return a->cpu.id - b->cpu.id;
}

typedef struct Ranking {
    RankedCpu cpus[MAX_CPUS];
    int n_cpus, n_cores;
} Ranking;

/* A CPU that the topology lacks, as all do without hwloc, counts as a core of node 0. */
static void rank_cpus(Ranking *r, const CpuSet *usable, const Topology *t) {
    int n_seen[MAX_CPUS] = {0};
    r->n_cpus = r->n_cores = 0;
    for (int id = 0; id < MAX_CPUS; id++) {
        if (!has_cpu(usable, id)) continue;
        Cpu cpu = {.id = id, .core = id};
        for (int i = 0; i < t->n_cpus; i++)
            if (t->cpus[i].id == id) cpu = t->cpus[i];
        const int sibling = n_seen[cpu.core]++;
        r->cpus[r->n_cpus++] = (RankedCpu){cpu, sibling};
        r->n_cores += !sibling;
    }
    qsort(r->cpus, r->n_cpus, sizeof(*r->cpus), by_preference);
}

/* What a thread is bound to. */
typedef enum Scope { SCOPE_CPU, SCOPE_CORE, SCOPE_NODE } Scope;

static void place_on_node(ThreadPlace *places, int first, int count, const RankedCpu *cpus,
                          int n_cpus, int n_cores, Scope scope) {
    for (int i = 0; i < count; i++) {
        const Cpu *own = &cpus[i % (scope == SCOPE_CPU ? n_cpus : n_cores)].cpu;
        ThreadPlace *place = &places[first + i];
        *place = (ThreadPlace){.node = own->node, .first_on_node = first, .n_on_node = count};
        add_cpu(&place->cpus, own->id);
        for (const RankedCpu *other = cpus; other < cpus + n_cpus; other++)
            if (scope == SCOPE_NODE || (scope == SCOPE_CORE && other->cpu.core == own->core))
                add_cpu(&place->cpus, other->cpu.id);
    }
}

/* The threads of the nodes that have the first so many cores and CPUs. */
static int threads_up_to(const Ranking *r, int threads, int cores, int cpus, Scope scope) {
    if (scope != SCOPE_CPU || threads <= r->n_cores) return DIV_UP(threads * cores, r->n_cores);
    if (threads >= r->n_cpus) return DIV_UP(threads * cpus, r->n_cpus);
    return cores + DIV_UP((threads - r->n_cores) * (cpus - cores), r->n_cpus - r->n_cores);
}

/* Gives the nodes threads in proportion to their cores, and returns whether that came out even. */
static bool spread(ThreadPlace *places, int threads, const Ranking *r, Scope scope) {
    bool even = true;
    int n_placed = 0, cores_so_far = 0;
    for (int first = 0, end; first < r->n_cpus; first = end) {
        const int node = r->cpus[first].cpu.node;
        int n_cores = 1; /* siblings come last */
        for (end = first + 1; end < r->n_cpus && r->cpus[end].cpu.node == node; end++)
            n_cores += !r->cpus[end].sibling;
        cores_so_far += n_cores;
        const int count = threads_up_to(r, threads, cores_so_far, end, scope) - n_placed;
        place_on_node(places, n_placed, count, r->cpus + first, end - first, n_cores, scope);
        n_placed += count;
        even &= threads * n_cores % r->n_cores == 0;
    }
    return even;
}

static bool keep_inside(ThreadPlace *places, const Affinity *a) {
    for (int t = 0; t < a->threads; t++)
        places[t] = (ThreadPlace){.cpus = a->cpus, .n_on_node = a->threads};
    return a->narrowed;
}

bool qn_place_threads_on(ThreadPlace *places, const Affinity *a, const Topology *topology) {
    Ranking r;
    rank_cpus(&r, &a->cpus, topology);
    if (!r.n_cores) return keep_inside(places, a);
    if (a->strict) {
        spread(places, a->threads, &r, SCOPE_CPU);
        return true;
    }
    if (!topology->n_cpus || a->numa == NUMA_NUMACTL) return keep_inside(places, a);

    /* Each core gets as many threads, so each is as busy whoever else does the same. */
    if (a->threads % r.n_cores == 0) return spread(places, a->threads, &r, SCOPE_CORE);

    /* Inside a node the system finds the idle cores. Uneven shares could fill one node while the
     * next has room, unless a second process would fill them all. */
    const bool has_nodes = r.cpus[0].cpu.node != r.cpus[r.n_cpus - 1].cpu.node;
    const bool even = spread(places, a->threads, &r, SCOPE_NODE);
    const bool takes_most = 2 * a->threads > r.n_cores;
    if (has_nodes && (even || takes_most || a->numa == NUMA_DISTRIBUTE)) return true;
    return keep_inside(places, a);
}

static bool needs_topology(const Affinity *a) {
    if (!count_cpus(&a->cpus)) return false;
    if (a->strict) return true;
    if (a->numa != NUMA_DEFAULT) return a->numa != NUMA_NUMACTL;
    if (a->threads > 1 && qn_os_has_nodes()) return true;
    return a->threads >= MIN_PINNED && a->threads % qn_os_cores(&a->cpus).all == 0;
}

bool qn_place_threads(ThreadPlace *places, const Affinity *a) {
    return needs_topology(a) ? qn_place_threads_on(places, a, qn_topology())
                             : keep_inside(places, a);
}
