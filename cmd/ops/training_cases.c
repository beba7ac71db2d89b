/* Which cases of training there are, and what they are called and cost. */
#include <stdio.h>

#include "ops/training.h"

const char *const train_step_names[N_TRAIN_STEPS] = {"product", "transposed", "gemm",
                                                     "causal",  "causal_bwd", "slopes"};

#define SIZE(r, c, o) .rows = (r), .cols = (c), .outputs = (o)
#define PRODUCT(...) .step = STEP_PRODUCT, SIZE(__VA_ARGS__)
#define TRANSPOSED(...) .step = STEP_TRANSPOSED, SIZE(__VA_ARGS__)
#define GEMM(m, n, k, a, b)                                                                        \
    .step = STEP_GEMM, SIZE(m, k, n), .a_transposed = (a), .b_transposed = (b)
/* Each of these is also run backward. */
#define CAUSAL(n, ...) .step = STEP_CAUSAL, .rows = (n), .heads = {__VA_ARGS__}

/* Columns are rounded up to whole blocks of each type. */
static const TrainCase checked[] = {
    {PRODUCT(5, 70, 45), .first_output = 23},
    {PRODUCT(97, 270, 20), .first_output = 23, .rough = true},
    {PRODUCT(96, 30, 9), .first_output = 60, .rough = true, .unpacked = true},

    {TRANSPOSED(1, 1, 1)},
    {TRANSPOSED(7, 290, 270), .first_output = 77},
    {TRANSPOSED(45, 40, 33), .first_output = 5, .unpacked = true},

    {GEMM(1, 1, 1, false, false)},
    {GEMM(41, 8, 530, false, true)},
    {GEMM(41, 1030, 5, false, true)},
    {GEMM(41, 16, 530, false, false)},
    {GEMM(41, 300, 140, false, false)},
    {GEMM(8, 528, 41, true, false)},
    {GEMM(530, 7, 41, true, false)},
    {GEMM(50, 33, 9, true, true)},

    {CAUSAL(1, 1, 1, 2, 2)},
    {CAUSAL(140, 4, 2, 32, 32), .second_text = 33},
    {CAUSAL(140, 3, 1, 18, 10), .window = 70, .limited = true},
    {CAUSAL(70, 2, 2, 20, 40), .window = 3, .sinks = true},
    {CAUSAL(35, 1, 1, 512, 512)},
};

/* Sizes at which the types make no difference, and which would be slow with them all. */
static const TrainCase tall[] = {
    {PRODUCT(650, 32, 40)},
    {PRODUCT(650, 32, 40), .rough = true},
    {TRANSPOSED(650, 32, 40)},
};

/* Those of SmolLM2-135M and 1.7B at rank 8, and an expert of Qwen3-30B-A3B. */
static const TrainCase timed[] = {
    {PRODUCT(512, 576, 1536)},
    {PRODUCT(512, 576, 1536), .rough = true},
    {PRODUCT(512, 2048, 8192)},
    {PRODUCT(512, 2048, 8192), .rough = true},
    {TRANSPOSED(512, 576, 1536)},
    {TRANSPOSED(512, 1536, 576)},
    {TRANSPOSED(512, 2048, 8192)},
    {TRANSPOSED(32, 2048, 768)},
    {GEMM(512, 8, 1536, false, true)},
    {GEMM(512, 1536, 8, false, true)},
    {GEMM(1536, 8, 512, true, false)},
    {GEMM(512, 8, 8192, false, true)},
    {GEMM(512, 8192, 8, false, true)},
    {GEMM(8192, 8, 512, true, false)},
    {GEMM(512, 256, 2048, false, true)},
    {GEMM(256, 2048, 512, true, false)},
    {CAUSAL(512, 9, 3, 64, 64)},
    {CAUSAL(512, 32, 32, 64, 64)},
    {.step = STEP_SLOPES, .rows = 512, .cols = 1536, .activation = ACT_SILU},
};

static bool has_weights(const TrainCase *c) {
    return c->step == STEP_PRODUCT || c->step == STEP_TRANSPOSED;
}

static bool visit_as(TrainCase c, const WeightType *type, TrainVisit *visit, void *arg) {
    c.type = type;
    c.cols = ROUND_UP(c.cols, type->block_values);
    if (!visit(&c, arg)) return false;
    if (c.step != STEP_CAUSAL) return true;
    c.step = STEP_CAUSAL_BACKWARD;
    return visit(&c, arg);
}

bool each_train_case(CaseSet set, TrainVisit *visit, void *arg) {
    const TrainCase *list = set == CASES_TIMED ? timed : checked;
    const size_t count = set == CASES_TIMED ? COUNT(timed) : COUNT(checked);
    for (int id = 0; id < N_TYPE_IDS; id++) {
        const WeightType *type = qn_type(id);
        for (const TrainCase *c = list; type && c < list + count; c++) {
            const bool takes = has_weights(c) ? multiplies(type) : id == TYPE_F32;
            if (takes && (!c->rough || type->unpack) && !visit_as(*c, type, visit, arg))
                return false;
        }
    }
    if (set == CASES_TIMED) return true;
    for (size_t i = 0; i < COUNT(tall); i++)
        if (!visit_as(tall[i], qn_type(TYPE_Q8_0), visit, arg)) return false;
    for (TrainCase c = {.step = STEP_SLOPES, .rows = 2, .cols = 77}; c.activation < N_ACTIVATIONS;
         c.activation++)
        if (!visit_as(c, qn_type(TYPE_F32), visit, arg)) return false;
    return true;
}

void train_case_describe(const TrainCase *c, char *text, size_t size) {
    const Heads h = c->heads;
    if (has_weights(c))
        snprintf(text, size, "rows=%d cols=%d outputs=%d from=%d%s%s", c->rows, c->cols, c->outputs,
                 c->first_output, c->rough ? " rough" : "", c->unpacked ? " unpacked" : "");
    else if (c->step == STEP_GEMM)
        snprintf(text, size, "rows=%d n=%d k=%d a%s b%s", c->rows, c->outputs, c->cols,
                 c->a_transposed ? "'" : "", c->b_transposed ? "'" : "");
    else if (c->step == STEP_SLOPES)
        snprintf(text, size, "rows=%d cols=%d%s", c->rows, c->cols,
                 qn_case_activations[c->activation]);
    else
        snprintf(text, size, "rows=%d heads=%d/%dx%d values=%d window=%d%s%s%s", c->rows, h.n_query,
                 h.n_kv, h.size, h.value_size, c->window, c->second_text ? " two-texts" : "",
                 c->sinks ? " sinks" : "", c->limited ? " limited" : "");
}

CaseCost train_case_cost(const TrainCase *c) {
    const Heads h = c->heads;
    const double rows = c->rows, cols = c->cols, outputs = c->outputs;
    if (c->step == STEP_SLOPES) return (CaseCost){rows * cols * sizeof(float), 0};
    if (!h.size)
        return (CaseCost){outputs * (double)type_bytes(c->type, c->cols) +
                              rows * (cols + outputs) * sizeof(float),
                          rows * cols * outputs};
    const int per_score =
        c->step == STEP_CAUSAL ? h.size + h.value_size : 3 * h.size + 2 * h.value_size;
    return (CaseCost){rows * (h.n_query + h.n_kv) * (h.size + h.value_size) * sizeof(float),
                      rows * (rows + 1) / 2 * h.n_query * per_score};
}
