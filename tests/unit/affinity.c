/* Placing threads and weights, on machines that hwloc makes up. The linker sends the system's calls
 * here, so the machine that runs the tests does not matter. */
#include <hwloc.h>
#include <stdatomic.h>
#include <string.h>

#include "graphs.h"

static Topology machine;
static ThreadPlace places[MAX_THREADS];
static _Thread_local CpuSet own_cpus;
static atomic_int n_discoveries, bound_to[MAX_CPUS], tasks_on_node[4], n_preferring;

// NOLINTBEGIN(bugprone-reserved-identifier)
const Topology *__wrap_qn_topology(void);
bool __wrap_qn_os_has_nodes(void), __wrap_qn_os_prefer_node(int node);
CpuSet __wrap_qn_os_affinity(void);
OsCores __wrap_qn_os_cores(const CpuSet *cpus);
int __wrap_qn_os_current_cpu(void);
void __wrap_qn_os_set_affinity(const CpuSet *cpus), __wrap_qn_os_prefer_no_node(void);

const Topology *__wrap_qn_topology(void) {
    n_discoveries++;
    return &machine;
}

bool __wrap_qn_os_has_nodes(void) {
    return !machine.n_cpus || machine.cpus[machine.n_cpus - 1].node > 0;
}

OsCores __wrap_qn_os_cores(const CpuSet *cpus) {
    CpuSet all = {0}, fast = {0};
    for (const Cpu *cpu = machine.cpus; cpu < machine.cpus + machine.n_cpus; cpu++) {
        if (has_cpu(cpus, cpu->id)) add_cpu(&all, cpu->core);
        if (has_cpu(cpus, cpu->id) && cpu->kind) add_cpu(&fast, cpu->core);
    }
    return (OsCores){MAX(count_cpus(&all), 1), count_cpus(&fast), MAX_CPUS};
}

CpuSet __wrap_qn_os_affinity(void) {
    return own_cpus;
}

void __wrap_qn_os_set_affinity(const CpuSet *cpus) {
    own_cpus = *cpus;
    for (int cpu = 0; cpu < MAX_CPUS && count_cpus(cpus) == 1; cpu++)
        bound_to[cpu] += has_cpu(cpus, cpu);
}

int __wrap_qn_os_current_cpu(void) {
    return 200;
}

bool __wrap_qn_os_prefer_node(int node) {
    tasks_on_node[node]++;
    n_preferring++;
    return true;
}

void __wrap_qn_os_prefer_no_node(void) {
    n_preferring--;
}
// NOLINTEND(bugprone-reserved-identifier)

static CpuSet listed(const char *list) {
    CpuSet set = {0};
    assert_ok(qn_add_cpu_list(&set, list, &err));
    return set;
}

static void assert_cpus(CpuSet set, const char *list) {
    const CpuSet expected = listed(list);
    assert_memory_equal(&set, &expected, sizeof(set));
}

/* The machine has only the CPUs in `present`, and those in `slow`, if any, are efficiency cores. */
static void make_machine(const char *description, const char *present, const char *slow) {
    hwloc_topology_t t;
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    assert_false(hwloc_topology_init(&t) || hwloc_topology_set_synthetic(t, description) ||
                 hwloc_topology_load(t) || hwloc_bitmap_list_sscanf(set, present) ||
                 hwloc_topology_restrict(t, set, 0));
    if (slow) {
        assert_false(hwloc_bitmap_list_sscanf(set, slow) ||
                     hwloc_cpukinds_register(t, set, 0, 0, NULL, 0));
        hwloc_bitmap_andnot(set, hwloc_topology_get_topology_cpuset(t), set);
        assert_false(hwloc_cpukinds_register(t, set, 1, 0, NULL, 0));
    }
    qn_topology_copy(&machine, t);
    hwloc_bitmap_free(set);
    hwloc_topology_destroy(t);
    own_cpus = listed(present);
    assert_int_equal(machine.n_cpus, count_cpus(&own_cpus));
    n_discoveries = 0;
}

/* Core c has CPUs 2c and 2c + 1. */
static void two_sockets(void) {
    make_machine("pack:2 numa:1 l3:8 core:8 pu:2", "0-255", NULL);
}

static Affinity affinity_for(int threads, CoreChoice choice, QuernCpus cpus) {
    Affinity a;
    assert_ok(qn_affinity_init(&a, threads, choice, cpus, &err));
    return a;
}

static bool place(int threads, QuernCpus cpus) {
    const Affinity a = affinity_for(threads, PERFORMANCE_CORES, cpus);
    return qn_place_threads(places, &a);
}

static QuernCpus pinned_to(const char *list) {
    static char mask[CPU_MASK_SIZE];
    const CpuSet set = listed(list);
    qn_write_cpu_mask(mask, &set);
    return (QuernCpus){.mask = mask, .strict = true};
}

static void assert_threads_have(int threads, const char *list) {
    CpuSet all = {0};
    for (int t = 0; t < threads; t++)
        for (size_t i = 0; i < COUNT(all.words); i++) all.words[i] |= places[t].cpus.words[i];
    assert_cpus(all, list);
}

static const QuernCpus ANYWHERE = {0};

TEST(a_full_machine_gets_a_thread_on_each_core) {
    two_sockets();
    assert_int_equal(affinity_for(0, PERFORMANCE_CORES, ANYWHERE).threads, 128);
    assert_true(place(0, ANYWHERE));
    for (int t = 0; t < 128; t++) {
        assert_int_equal(count_cpus(&places[t].cpus), 2);
        assert_true(has_cpu(&places[t].cpus, 2 * t) && has_cpu(&places[t].cpus, 2 * t + 1));
        assert_int_equal(places[t].node, t / 64);
    }
}

TEST(fewer_threads_are_bound_only_to_nodes_and_only_evenly) {
    two_sockets();
    assert_true(place(16, ANYWHERE));
    for (int t = 0; t < 16; t++) assert_cpus(places[t].cpus, t < 8 ? "0-127" : "128-255");
    assert_false(place(1, ANYWHERE) || place(3, ANYWHERE));
    assert_true(place(3, (QuernCpus){.numa = "distribute"}));
    assert_true(places[1].node == 0 && places[2].node == 1);
    assert_false(place(16, (QuernCpus){.numa = "numactl"}));

    const QuernCpus isolated = {.numa = "isolate"};
    assert_int_equal(affinity_for(0, ALL_CORES, isolated).threads, 64);
    assert_true(place(5, isolated));
    for (int t = 0; t < 5; t++) assert_cpus(places[t].cpus, "128-255");
}

TEST(pinning_takes_each_core_before_any_sibling) {
    two_sockets();
    assert_true(place(4, pinned_to("0-255")));
    assert_threads_have(4, "0,2,128,130");
    assert_true(place(5, pinned_to("0-3,128,130")));
    assert_threads_have(5, "0-2,128,130");
    assert_true(place(6, pinned_to("0-3,128,130")));
    assert_threads_have(6, "0-3,128,130");
}

TEST(performance_cores_come_first) {
    make_machine("numa:1 core:8 pu:2", "0,2,4,6,8-15", "0-6");
    assert_int_equal(affinity_for(0, PERFORMANCE_CORES, ANYWHERE).threads, 4);
    assert_int_equal(affinity_for(0, ALL_CORES, ANYWHERE).threads, 8);
    assert_false(place(0, ANYWHERE)); /* a second process needs the other cores */
    assert_int_equal(n_discoveries, 0);
    assert_true(place(5, pinned_to("0-15")));
    assert_threads_have(5, "0,8,10,12,14");
    assert_int_equal(affinity_for(0, PERFORMANCE_CORES, pinned_to("0-9")).threads, 5);
    assert_true(place(8, ANYWHERE));
    assert_cpus(places[0].cpus, "8-9");
    assert_cpus(places[7].cpus, "6");
}

TEST(unequal_nodes_get_unequal_shares) {
    make_machine("numa:3 core:12 pu:1", "0-15,24-31", NULL);
    assert_true(place(12, ANYWHERE));
    for (int t = 0; t < 12; t++)
        assert_cpus(places[t].cpus, t < 6 ? "0-11" : t < 8 ? "12-15" : "24-31");
}

TEST(threads_stay_inside_the_process_and_the_mask) {
    two_sockets();
    own_cpus = listed("120-139");
    assert_true(place(0, ANYWHERE));
    assert_threads_have(10, "120-139");
    assert_true(places[3].node == 0 && places[4].node == 1);
    QuernCpus loose = pinned_to("130-");
    loose.strict = false;
    assert_true(place(2, loose));
    assert_cpus(places[1].cpus, "130-139");
    Affinity a;
    assert_int_equal(qn_affinity_init(&a, 1, ALL_CORES, pinned_to("0-119"), NULL),
                     QUERN_ERR_ARGUMENT);
    assert_int_equal(qn_affinity_init(&a, 1, ALL_CORES, (QuernCpus){.numa = "all"}, NULL),
                     QUERN_ERR_ARGUMENT);
}

TEST(masks_work_without_hwloc_but_nodes_do_not) {
    machine.n_cpus = 0;
    own_cpus = listed("0-15");
    assert_false(place(16, ANYWHERE));
    assert_true(place(3, pinned_to("4-9")));
    assert_threads_have(3, "4-6");
    Affinity a;
    assert_int_equal(qn_affinity_init(&a, 1, ALL_CORES, (QuernCpus){.numa = "isolate"}, NULL),
                     QUERN_ERR_UNSUPPORTED);
}

static void assert_steals_nearby_first(int thread, int threads) {
    bool seen[MAX_THREADS] = {0}, left_node = false;
    for (int nth = 0; nth < threads; nth++) {
        const int victim = nth_victim(&places[thread], thread, threads, nth);
        assert_true(victim >= 0 && victim < threads && !seen[victim] && (nth || victim == thread));
        const bool is_near = places[victim].node == places[thread].node;
        assert_false(is_near && left_node);
        left_node = !is_near;
        seen[victim] = true;
    }
}

/* Where a thread may use fewer cores than the process, copies of the process must be able to fill
 * every core before they overfill those. */
TEST(no_default_crowds_some_cores_while_others_idle) {
    uint64_t seed = 1;
    make_machine("numa:4 core:6 pu:2", "0-47", NULL);
    for (int trial = 0; trial < 2000; trial++) {
        own_cpus = (CpuSet){{hash64(seed++) >> 16 | 1}};
        const int threads = 1 + (int)random_below(&seed, 50);
        const int n_cores = affinity_for(0, ALL_CORES, ANYWHERE).threads;
        const bool is_bound = place(threads, ANYWHERE);
        for (int t = 0; t < threads; t++) {
            const CpuSet *set = &places[t].cpus, inside = common_cpus(own_cpus, set);
            assert_true(count_cpus(set) && count_cpus(&inside) == count_cpus(set));
            assert_steals_nearby_first(t, threads);
            if (!is_bound) continue;
            int sharers = 0;
            for (int u = 0; u < threads; u++)
                sharers += !memcmp(set, &places[u].cpus, sizeof(*set));
            const int cores = __wrap_qn_os_cores(set).all;
            const int excess = abs(sharers * n_cores - threads * cores);
            assert_true(!excess || (2 * threads > n_cores && excess < n_cores));
        }
    }
}

enum { COLS = 4096, ROWS = 32 }; /* of Q8_0, so that a strip is a task */

/* The first product has parts of so many strips. */
static QuernModel *model_of(const int strips[MAX_PARTS], bool gated, QuernModelParams params) {
    Maker m = {.seed = 1};
    const ValueId x = qn_embed(&m.g, "x", (Embed){.tokens = weight(&m, TYPE_Q8_0, COLS, ROWS)});
    Linear op = {.in = x, .gated = gated};
    for (int i = 0; i < MAX_PARTS && strips[i] > 0; i++)
        op.parts[i].weight = weight(&m, TYPE_Q8_0, COLS, strips[i] * ROWS);
    Linear last = {.in = qn_linear(&m.g, "wide", op)};
    last.parts[0].weight = weight(&m, TYPE_Q8_0, MAX(m.g.values[last.in].width, 1), ROWS);
    assert_ok(qn_graph_finish(&m.g, qn_linear(&m.g, "logits", last), &err));
    QuernModel *model;
    assert_ok(qn_model_from_graph(&model, &m.g, &params, &err));
    for (int i = 0; i < m.n_data; i++) free(m.data[i]);
    return model;
}

static void assert_strips_on_nodes(QuernModel *model, WeightId id, int strips, const char *counts) {
    uint64_t seed = 1;
    void *rows = random_rows(&seed, TYPE_Q8_0, COLS, strips * ROWS, 1);
    for (int node = 0; node < 4; node++) tasks_on_node[node] = 0;
    assert_ok(qn_model_replace_weight(model, id, qn_type(TYPE_Q8_0), rows, &err));
    for (int node = 0; node < 4; node++) assert_int_equal(tasks_on_node[node], counts[node] - '0');
    assert_int_equal(n_preferring, 0);
    free(rows);
}

TEST(a_strip_lies_on_the_node_whose_threads_start_on_it) {
    make_machine("numa:4 core:1 pu:1", "0-3", NULL);
    DeviceInfo cpu;
    if (qn_device_info(0, &cpu) && !strcmp(cpu.isa, "scalar")) skip(); /* it packs nothing */
    QuernModel *model = model_of((int[]){5, 2, 1}, false, (QuernModelParams){0});
    assert_strips_on_nodes(model, 2, 5, "2210");
    assert_strips_on_nodes(model, 3, 2, "0011");
    assert_strips_on_nodes(model, 4, 1, "0001");
    quern_model_close(model);

    model = model_of((int[]){4, 4, 0}, true, (QuernModelParams){0});
    assert_strips_on_nodes(model, 3, 4, "1111");
    quern_model_close(model);

    model = model_of((int[]){4, 0, 0}, true, (QuernModelParams){0});
    assert_strips_on_nodes(model, 2, 4, "0202");
    quern_model_close(model);

    model = model_of((int[]){4, 0, 0}, false, (QuernModelParams){.cpus.numa = "numactl"});
    assert_strips_on_nodes(model, 2, 4, "0000");
    quern_model_close(model);
}

TEST(each_kind_of_pass_has_its_threads_and_frees_the_caller) {
    make_machine("numa:1 core:8 pu:1", "0-7", NULL);
    for (int cpu = 0; cpu < 8; cpu++) bound_to[cpu] = 0;
    QuernModel *model = model_of((int[]){4, 0, 0}, false, (QuernModelParams){.threads = 1});
    QuernContext *ctx =
        context_for(model, (QuernContextParams){.length = 8,
                                                .threads = 2,
                                                .cpus = {.mask = "0x6", .strict = true},
                                                .batch_threads = 3,
                                                .batch_cpus = {.mask = "f0", .strict = true}});
    const int32_t tokens[] = {1, 2};
    assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = 2, .tokens = tokens}, &err));
    assert_true(bound_to[4] && !bound_to[1]);
    assert_cpus(own_cpus, "0-7");
    bound_to[4] = 0;
    assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = 1, .tokens = tokens}, &err));
    assert_true(bound_to[1] && !bound_to[4]);
    assert_cpus(own_cpus, "0-7");
    quern_context_free(ctx);
    assert_true(bound_to[2] == 1 && bound_to[5] == 1 && bound_to[6] == 1);
    assert_false(bound_to[0] || bound_to[3] || bound_to[7]);
}

/* Otherwise the pages that it packs could lie on a node outside the mask. */
TEST(the_caller_loads_weights_inside_the_mask) {
    make_machine("numa:2 core:4 pu:1", "0-7", NULL);
    bound_to[5] = 0;
    const QuernModelParams params = {.threads = 1, .cpus = {.mask = "0x20", .strict = true}};
    quern_model_close(model_of((int[]){4, 0, 0}, false, params));
    assert_true(bound_to[5]);
    assert_cpus(own_cpus, "0-7");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_machine_gets_a_thread_on_each_core),
        cmocka_unit_test(fewer_threads_are_bound_only_to_nodes_and_only_evenly),
        cmocka_unit_test(pinning_takes_each_core_before_any_sibling),
        cmocka_unit_test(performance_cores_come_first),
        cmocka_unit_test(unequal_nodes_get_unequal_shares),
        cmocka_unit_test(threads_stay_inside_the_process_and_the_mask),
        cmocka_unit_test(masks_work_without_hwloc_but_nodes_do_not),
        cmocka_unit_test(no_default_crowds_some_cores_while_others_idle),
        cmocka_unit_test(a_strip_lies_on_the_node_whose_threads_start_on_it),
        cmocka_unit_test(each_kind_of_pass_has_its_threads_and_frees_the_caller),
        cmocka_unit_test(the_caller_loads_weights_inside_the_mask),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
