/* Ops on any number of devices, and the threads that they share. */
#include <string.h>

#include "backends/gpu/record.h"
#include "stateful.h"

enum { TOKENS = 90, GPU = 1, MOST_OPS = 32 };

static void run_text(QuernModel *model, float logits[TOKENS][VOCAB]) {
    const QuernContextParams params = {2 * TOKENS, .sequences = 2, .pass_rows = 20};
    QuernContext *ctx = context_for(model, params);
    int32_t tokens[TOKENS], sequences[TOKENS];
    bool wanted[TOKENS];
    for (int i = 0; i < TOKENS; i++) {
        tokens[i] = i * 7 % VOCAB;
        sequences[i] = i >= 70 && i % 2;
        wanted[i] = i >= 30;
    }
    memset(logits, 0, sizeof(float[TOKENS][VOCAB]));
    for (int first = 0, n = 70; first < TOKENS; first += n, n = TOKENS - first) {
        const QuernBatch batch = {n, tokens + first, sequences + first, .wanted = wanted + first};
        assert_ok(quern_eval(ctx, &batch, &err));
        for (int i = 0; i < n; i++)
            if (wanted[first + i]) memcpy(logits[first + i], quern_logits(ctx, i), sizeof(*logits));
        assert_ok(quern_sequence_copy(ctx, 1, 0, &err));
    }
    quern_context_free(ctx);
}

static void start_placement(Placement *p, Maker *m, int n_devices) {
    assert_ok(qn_graph_finish(&m->g, stateful_graph(m, MIXED), &err));
    assert_true(m->g.n_ops <= MOST_OPS);
    assert_ok(qn_placement_init(p, &m->g, &(QuernModelParams){.device = "cpu"}, &err));
    while (p->n_devices < n_devices) assert_ok(qn_placement_add(p, "cpu", &err));
}

static void free_maker(Maker *m) {
    qn_graph_free(&m->g);
    for (int i = 0; i < m->n_data; i++) free(m->data[i]);
}

/* The CPU stands in for each device. They share no buffer, so every value has to be carried. */
TEST(any_placement_gives_the_same_bits) {
    static float expected[TOKENS][VOCAB], got[TOKENS][VOCAB];
    run_text(stateful_model(MIXED, NULL), expected);
    uint64_t seed = 1;
    for (int n_devices = 2; n_devices <= MAX_DEVICES; n_devices++) {
        Maker m = {0};
        Placement p;
        start_placement(&p, &m, n_devices);
        uint8_t op_devices[MOST_OPS];
        for (int i = 0; i < m.g.n_ops; i++) {
            op_devices[i] = n_devices - 1 - random_below(&seed, MIN(n_devices, 5));
            const CacheId cache = m.g.ops[i].cache;
            if (cache) op_devices[i] = op_devices[m.g.caches[cache].writer];
        }
        QuernModel *model;
        assert_ok(qn_place_ops(&p, &m.g, op_devices, &err));
        assert_ok(qn_model_placed(&model, &m.g, &p, NULL, &err));
        free_maker(&m);
        run_text(model, got);
        assert_memory_equal(got, expected, sizeof(got));
    }
}

static const char *refused_name;

static bool refuse_by_name(const Graph *g, const Op *op, QuernError *why) {
    (void)g;
    if (!strstr(op->name, refused_name)) return true;
    qn_error_set(why, QUERN_ERR_UNSUPPORTED, "it cannot run %s", op->name);
    return false;
}

static const Backend picky = {.supports = refuse_by_name};

/* Each place is a digit for each op. The layers are a delta, a scan and three of attention, of
 * which the last reads the cache of the first. */
TEST(a_refused_op_runs_on_the_cpu_and_is_named) {
    static const struct {
        const char *refused, *places, *notice;
    } cases[] = {
        {"no op", "1 111 111 111 111 111 1", ""},
        {"embeddings", "0 111 111 111 111 111 1", "it cannot run embeddings"},
        {"logits", "1 111 111 111 111 111 0", "it cannot run logits"},
        {"scan", "1 111 101 111 111 111 1", "leaves some ops to the CPU: it cannot run blk.1.scan"},
        {"conv", "1 001 111 111 111 111 1", "it cannot run blk.0.conv"},
        {"blk.3.heads", "1 111 111 111 001 111 1", "it cannot run blk.3.heads"},
        {"step", "1 111 000 111 111 111 1", "4 of 5 layers and the CPU runs the rest"},
        {"blk.4.heads", "1 111 111 000 111 000 1", "3 of 5 layers"},
        {".out", "1 000 000 000 000 000 1", "0 of 5 layers and the CPU runs the rest: it cannot"},
        {"no op", "1 111 111 001 001 001 1", "cannot run attention over a q4_0 cache"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        Maker m = {0};
        Placement p;
        start_placement(&p, &m, 2);
        p.devices[GPU].backend = &picky;
        refused_name = cases[i].refused;
        const TypeId values = strstr(cases[i].notice, "q4_0") ? TYPE_Q4_0 : TYPE_F16;
        const Capacity capacity = {.key_type = qn_type(TYPE_F16), .value_type = qn_type(values)};
        assert_ok(qn_offload(&p, &m.g, m.g.n_layers, &capacity, &err));
        char places[2 * MOST_OPS] = "", *end = places;
        for (int op = 0; op < m.g.n_ops; op++) {
            if (op && m.g.ops[op].layer != m.g.ops[op - 1].layer) *end++ = ' ';
            *end++ = (char)('0' + p.op_devices[op]);
        }
        assert_string_equal(places, cases[i].places);
        assert_int_equal(!*p.notice, !*cases[i].notice);
        assert_non_null(strstr(p.notice, cases[i].notice));
        assert_ok(qn_placement_check_cache(&p, &m.g, &capacity, &err));
        qn_placement_free(&p);
        free_maker(&m);
    }
}

TEST(a_cache_that_its_device_lacks_is_refused) {
    Maker m = {0};
    Placement p;
    start_placement(&p, &m, 2);
    p.devices[GPU].backend = &picky;
    refused_name = "no op";
    Capacity capacity = {.key_type = qn_type(TYPE_F16), .value_type = qn_type(TYPE_F16)};
    assert_ok(qn_offload(&p, &m.g, m.g.n_layers, &capacity, &err));
    capacity.key_type = qn_type(TYPE_Q4_0);
    QuernError err;
    assert_int_equal(qn_placement_check_cache(&p, &m.g, &capacity, &err), QUERN_ERR_UNSUPPORTED);
    assert_non_null(strstr(err.message, "cannot keep a q4_0 cache"));
    qn_placement_free(&p);
    free_maker(&m);
}

TEST(an_impossible_placement_is_refused) {
    static const struct {
        uint8_t op_devices[MOST_OPS];
        const char *message;
    } cases[] = {
        {{2}, "embeddings: there is no device 2"},
        {{1}, "cpu: it cannot run embeddings"},
        {{0, 1}, "blk.0.delta: it shares a cache with blk.0.conv, on another device"},
    };
    Maker m = {0};
    Placement p;
    start_placement(&p, &m, 2);
    p.devices[GPU].backend = &picky;
    refused_name = "embeddings";
    for (size_t i = 0; i < COUNT(cases); i++) {
        QuernError err;
        assert_int_not_equal(qn_place_ops(&p, &m.g, cases[i].op_devices, &err), QUERN_OK);
        assert_string_equal(err.message, cases[i].message);
    }
    qn_placement_free(&p);
    free_maker(&m);
}

TEST(each_range_of_ops_keeps_its_own_recordings) {
    enum { RANGES = 100 };
    static Recording recordings[RANGES * N_SHAPES];
    OpRange ranges[RANGES];
    for (int i = 0; i < RANGES; i++) ranges[i] = (OpRange){3 * i, 3 * i + 2};
    const Bindings bound = {.ranges = ranges, .n_ranges = RANGES};
    uint64_t ticket = 0;
    for (int round = 0; round < 2; round++)
        for (int n_rows = 1; n_rows <= N_SHAPES; n_rows++)
            for (int i = 0; i < RANGES; i++) {
                const Shape shape = {ranges[i].first, ranges[i].end, .n_rows = n_rows};
                Recording *found = &recordings[qn_gpu_find(&bound, recordings, shape)];
                assert_int_equal(qn_gpu_is_current(found, shape, 0), round);
                *found = (Recording){shape, .ticket = ++ticket};
            }
}

TEST(contexts_share_threads_only_if_they_take_turns) {
    QuernModel *model = stateful_model(SLIDING, NULL), *draft = stateful_model(RECURRENT, NULL);
    const QuernContextParams params = {.length = 8};
    QuernContext *first, *second, *beside, *apart;
    Pool *loaders;
    Affinity usual;
    assert_ok(qn_affinity_init(&usual, 0, ALL_CORES, (QuernCpus){0}, &err));
    assert_ok(qn_model_take_pool(model, &loaders, &usual, &err));
    qn_model_return_pool(model, loaders);
    assert_ok(quern_context_new(&first, model, &params, &err));
    assert_ok(quern_context_new(&second, model, &params, &err));
    assert_ok(qn_context_beside(&beside, draft, &params, first, &err));
    const QuernContextParams more = {.length = 8, .threads = qn_pool_threads(loaders) + 1};
    assert_ok(qn_context_beside(&apart, draft, &more, first, &err));
    assert_ptr_equal(qn_context_pool(first), loaders);
    assert_ptr_equal(qn_context_pool(beside), loaders);
    assert_ptr_not_equal(qn_context_pool(second), loaders);
    assert_int_equal(qn_pool_threads(qn_context_pool(apart)), more.threads);
    for (QuernContext **ctx = (QuernContext *[]){beside, apart, first, second, NULL}; *ctx; ctx++)
        quern_context_free(*ctx);
    quern_model_close(model);
    quern_model_close(draft);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_placement_gives_the_same_bits),
        cmocka_unit_test(a_refused_op_runs_on_the_cpu_and_is_named),
        cmocka_unit_test(a_cache_that_its_device_lacks_is_refused),
        cmocka_unit_test(an_impossible_placement_is_refused),
        cmocka_unit_test(each_range_of_ops_keeps_its_own_recordings),
        cmocka_unit_test(contexts_share_threads_only_if_they_take_turns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
