#include "base/topology.h"

#include "config.h"

static Topology machine;

#if QN_HAVE_HWLOC

#include <dlfcn.h>
#include <hwloc.h>

#include "base/os.h"

// clang-format off
#define EACH_CALL(X)                                                                               \
    X(topology_init) X(topology_set_flags) X(topology_set_all_types_filter)                        \
    X(topology_set_type_filter) X(topology_load) X(topology_destroy) X(get_type_depth)             \
    X(get_obj_by_depth) X(bitmap_first) X(cpukinds_get_by_cpuset)
// clang-format on

#define DECLARE(name) __typeof__(hwloc_##name) *name; // NOLINT(bugprone-macro-parentheses)
static struct {
    EACH_CALL(DECLARE)
    bool loaded;
} hwloc;

static void load(void) {
    void *library = qn_os_open_library("hwloc", 15);
#define LOAD(name) &&(hwloc.name = dlsym(library, "hwloc_" #name))
    hwloc.loaded = library EACH_CALL(LOAD);
}

static bool has_hwloc(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return hwloc.loaded;
}

void qn_topology_copy(Topology *topology, struct hwloc_topology *from) {
    topology->n_cpus = 0;
    if (!has_hwloc()) return;
    hwloc_obj_t pu = hwloc.get_obj_by_depth(from, hwloc.get_type_depth(from, HWLOC_OBJ_PU), 0);
    for (; pu && topology->n_cpus < MAX_CPUS; pu = pu->next_cousin) {
        if (pu->os_index >= MAX_CPUS) continue;
        const struct hwloc_obj *core = pu->parent->type == HWLOC_OBJ_CORE ? pu->parent : pu;
        const int node = hwloc.bitmap_first(pu->nodeset);
        topology->cpus[topology->n_cpus++] = (Cpu){
            .id = (int)pu->os_index,
            .core = hwloc.bitmap_first(core->cpuset),
            .node = MAX(node, 0),
            .kind = hwloc.cpukinds_get_by_cpuset(from, pu->cpuset, 0),
        };
    }
}

/* Caches are most of the work, and hwloc would otherwise move this thread to each CPU in turn. */
static void discover(void) {
    hwloc_topology_t found;
    if (!has_hwloc() || hwloc.topology_init(&found)) return;
    hwloc.topology_set_flags(found, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    hwloc.topology_set_all_types_filter(found, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc.topology_set_type_filter(found, HWLOC_OBJ_CORE, HWLOC_TYPE_FILTER_KEEP_ALL);
    if (!hwloc.topology_load(found)) qn_topology_copy(&machine, found);
    hwloc.topology_destroy(found);
}

#endif

const Topology *qn_topology(void) {
#if QN_HAVE_HWLOC
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, discover);
#endif
    return &machine;
}
