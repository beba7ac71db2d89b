/* The benchmarks' arithmetic, against values from tables or worked out on paper. */
#include "check.h"

#include <stdlib.h>
#include <string.h>

#include "harness/cost.h"
#include "harness/stats.h"
#include "harness/sweep.h"

static void assert_near(double value, double expected, double tolerance) {
    if (!(fabs(value - expected) <= tolerance)) fail_msg("%.9g is not %.9g", value, expected);
}

TEST(summaries) {
    const Summary s = summarize((const double[]){2, 4, 4, 4, 5, 5, 7, 9}, 8);
    assert_near(s.mean, 5, 0);
    assert_near(s.stddev, sqrt(32.0 / 7), 1e-15);
    assert_near(summarize((const double[]){3}, 1).stddev, 0, 0);
    /* A sum of squares would lose these. */
    assert_near(summarize((const double[]){1e12 + 1, 1e12 + 2, 1e12 + 3}, 3).stddev, 1, 0);
}

TEST(quantiles) {
    double values[] = {40, 10, 30, 20};
    assert_near(quantile(values, 4, 0.5), 25, 0);
    assert_near(quantile(values, 4, 0.99), 39.7, 1e-12);
    assert_near(quantile(values, 4, 1), 40, 0);
    assert_near(quantile(values, 1, 0.99), 10, 0);
}

TEST(student_table) {
    static const double table[][2] = {{1, 12.7062}, {2, 4.3027},   {4, 2.7764},  {8, 2.3060},
                                      {30, 2.0423}, {120, 1.9799}, {1e9, 1.9600}};
    for (size_t i = 0; i < COUNT(table); i++)
        assert_near(student_95(table[i][0]), table[i][1], 5e-4);
}

TEST(ratios) {
    /* Each side has a relative variance of 0.0005, and together they have 8 degrees. */
    const Summary fast = {200, 10, 5}, slow = {100, 5, 5};
    const Ratio r = ratio_of_means(fast, slow);
    assert_near(r.value, 2, 0);
    assert_near(r.high, 2 * exp(2.3060 * sqrt(0.001)), 1e-4);
    assert_near(r.low, 1 / ratio_of_means(slow, fast).high, 1e-12);
    assert_true(isnan(ratio_of_means(fast, (Summary){100, 0, 1}).low));
    assert_near(ratio_of_means((Summary){3, 0, 2}, (Summary){2, 0, 2}).low, 1.5, 0);
}

TEST(intervals_cover_the_truth) {
    uint64_t seed = 1;
    int covered = 0;
    for (int trial = 0; trial < 5000; trial++) {
        double a[5] = {0}, b[8] = {0};
        for (int i = 0; i < 5 * 8; i++) { /* sums of uniform values are nearly normal */
            a[i % 5] += 150.0 / 8 + 4 * random_float(&seed);
            b[i % 8] += 100.0 / 5 + 2 * random_float(&seed);
        }
        const Ratio r = ratio_of_means(summarize(a, 5), summarize(b, 8));
        covered += r.low <= 1.5 && 1.5 <= r.high;
    }
    assert_in_range(covered, 4650, 4850); /* 93 to 97% */
    ;
}

TEST(ranges) {
    static const char *const cases[][2] = {
        {"7", "[7]"},
        {"1-4", "[1,2,3,4]"},
        {"0-10+4,3", "[0,4,8,3]"},
        {"2-20*3", "[2,6,18]"},
        {"-1,-1-1", "[-1,-1,0,1]"},
        {"2147483646-2147483647", "[2147483646,2147483647]"},
        {"2147483647-2147483647*99999999999999999999", "[2147483647]"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        json_auto_t *list = json_array();
        assert_ok(list_add_numbers(list, cases[i][0], -1, INT32_MAX, &err));
        char *text = json_dumps(list, JSON_COMPACT);
        assert_string_equal(text, cases[i][1]);
        free(text);
    }
    static const char *const bad[] = {"",     "1,",     ",1",           " 1",
                                      "+1",   "4k",     "8-4",          "1-",
                                      "1+2",  "1-4+0",  "1-4+-1",       "1.5",
                                      "0x1",  "-2",     "1-4*1",        "0-4*2",
                                      "1-4*", "1-4+1x", "0-2000000000", "99999999999999999999"};
    for (size_t i = 0; i < COUNT(bad); i++) {
        json_auto_t *list = json_array();
        if (!list_add_numbers(list, bad[i], -1, INT32_MAX, NULL)) fail_msg("took '%s'", bad[i]);
    }
}

/* Two layers of width 64 with two heads of 32 and no feed-forward part, and 100 logits. */
static void build_graph(Graph *g, int window) {
    static const char origins[4];
    const WeightType *q8 = qn_type(TYPE_Q8_0);
    const Heads heads = {.n_query = 2, .n_kv = 1, .size = 32};
    const WeightId table = qn_graph_weight(g, "table", qn_type(TYPE_F16), 64, 100, &origins[0]);
    ValueId x = qn_embed(g, "embed", (Embed){.tokens = table});
    for (int i = 0; i < 2; i++) {
        qn_graph_begin_layer(g, x);
        const WeightId qkv = qn_graph_weight(g, "qkv", q8, 64, 128, &origins[1]);
        const WeightId out = qn_graph_weight(g, "out", q8, 64, 64, &origins[2]);
        ValueId v = qn_linear(g, "qkv", (Linear){.in = x, .parts = {{.weight = qkv}}});
        v = qn_rope_store(g, "store", (RopeStore){.in = v, .heads = heads});
        v = qn_attend(g, "attend", qn_cache_of(g, v),
                      (Attend){.in = v, .heads = heads, .scale = 1, .window = window});
        x = qn_linear(g, "out", (Linear){.in = v, .parts = {{.weight = out}}, .residual = x});
        qn_graph_end_layer(g, x);
    }
    x = qn_linear(g, "logits", (Linear){.in = x, .parts = {{.weight = table}}});
    assert_ok(qn_graph_finish(g, x, &err));
}

static Cost pass_cost(int window, int depth, int rows, bool wanted) {
    Graph g = {0};
    build_graph(&g, window);
    Cost cost = {0};
    cost_add_pass(&cost, &(CostModel){&g, 2, 2, {1e3, 4e3, 2e3}}, depth, rows, wanted);
    qn_graph_free(&g);
    return cost;
}

TEST(costs) {
    const double qkv = 64 * 128, out = 64 * 64, logits = 64 * 100, q8_bytes = 34.0 / 32;
    const double per_pair = 2 * 64, per_position = 128;

    Cost c = pass_cost(0, 9, 1, true);
    assert_near(c.bytes, 2 * (qkv + out) * q8_bytes + 2 * logits + 2 * 10 * per_position, 0);
    assert_near(c.int8_macs, 2 * (qkv + out), 0);
    assert_near(c.f32_macs, logits + 2 * 10 * per_pair, 0);
    assert_near(c.memory_seconds, c.bytes / 1e3, 0);
    assert_near(c.compute_seconds, 0, 0);

    /* The last layer stops at its cache for all rows but the wanted one. */
    c = pass_cost(0, 0, 10, true);
    assert_near(c.int8_macs, 10 * (2 * qkv + out) + out, 0);
    assert_near(c.f32_macs, logits + (55 + 10) * per_pair, 0);
    assert_near(c.compute_seconds, c.int8_macs / 4e3 + c.f32_macs / 2e3, 0);

    /* With a window of 4, the queries at positions 2 to 11 see 3, 4, 4, ... positions. */
    c = pass_cost(4, 2, 10, false);
    assert_near(c.f32_macs, (3 + 9 * 4) * per_pair, 0);
    assert_near(c.bytes, (2 * qkv + out) * q8_bytes + 12 * per_position, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(summaries),
        cmocka_unit_test(quantiles),
        cmocka_unit_test(student_table),
        cmocka_unit_test(ratios),
        cmocka_unit_test(intervals_cover_the_truth),
        cmocka_unit_test(ranges),
        cmocka_unit_test(costs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
