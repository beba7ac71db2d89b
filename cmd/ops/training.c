/* Runs a case of training on seeded operands. */
#include "ops/training.h"

#include <stdlib.h>

#include "base/math.h"

struct TrainRun {
    TrainCase c;
    Device *cpu;
    Pool *pool;
    Trainer *trainer;
    DeviceWeight *weight;

    /* All the operands, of which every float is compared: a stray write is a difference too. */
    float *floats;
    size_t n_floats;

    FloatRows in, out;
    Gemm gemm;
    int32_t lengths[2];
    TextAttention attention;
    AttentionGradients gradients;
};

/* Before there are floats, this only counts them. */
static FloatRows take(TrainRun *run, int rows, int cols) {
    const FloatRows taken = {run->floats ? run->floats + run->n_floats : NULL, cols};
    run->n_floats += ROUND_UP((size_t)rows * cols, 16);
    return taken;
}

static void lay_out_attention(TrainRun *run) {
    const TrainCase *c = &run->c;
    const Heads h = c->heads;
    TextAttention *a = &run->attention;
    AttentionGradients *g = &run->gradients;
    run->lengths[0] = c->rows - c->second_text;
    run->lengths[1] = c->second_text;
    *a = (TextAttention){.heads = h,
                         .scale = 0.3f,
                         .score_limit = c->limited ? 1.5f : 0,
                         .window = c->window,
                         .sinks = c->sinks ? take(run, 1, h.n_query).data : NULL,
                         .lengths = run->lengths,
                         .n_texts = c->second_text ? 2 : 1};
    a->log_sums = take(run, c->rows, h.n_query).data;
    FloatRows *const operands[][2] = {{&a->queries, &g->queries},
                                      {&a->keys, &g->keys},
                                      {&a->values, &g->values},
                                      {&a->out, &g->out}};
    const int widths[] = {h.n_query * h.size, h.n_kv * h.size, h.n_kv * h.value_size,
                          h.n_query * h.value_size};
    for (size_t i = 0; i < 2 * COUNT(widths); i++)
        *operands[i / 2][i % 2] = take(run, c->rows, widths[i / 2]);
}

static void lay_out(TrainRun *run) {
    const TrainCase *c = &run->c;
    run->n_floats = 0;
    if (c->heads.size) {
        lay_out_attention(run);
        return;
    }
    run->in = c->a_transposed ? take(run, c->cols, c->rows) : take(run, c->rows, c->cols);
    run->out = take(run, c->rows, c->step == STEP_SLOPES ? 2 * c->cols : c->outputs);
    if (c->step != STEP_GEMM) return;
    run->gemm = (Gemm){
        .a = run->in,
        .b = c->b_transposed ? take(run, c->outputs, c->cols) : take(run, c->cols, c->outputs),
        .c = run->out,
        .a_transposed = c->a_transposed,
        .b_transposed = c->b_transposed,
        .m = c->rows,
        .n = c->outputs,
        .k = c->cols,
        .scale = 0.7f,
    };
}

static QuernStatus load_weight(TrainRun *run, QuernError *err) {
    const TrainCase *c = &run->c;
    /* The CPU packs only what an op multiplies. */
    const Weight weight = {.type = c->type,
                           .cols = c->cols,
                           .rows = c->first_output + c->outputs,
                           .uses = c->unpacked ? USE_LOOKUP : USE_MATRIX};
    const size_t size = weight.rows * type_bytes(c->type, c->cols);
    uint8_t *blocks = malloc(size);
    if (!blocks) return FAIL_MEMORY(err);
    qn_case_blocks(blocks, size, c->type, &(uint64_t){0});
    const QuernStatus status =
        qn_case_weight(&run->weight, run->cpu, run->pool, &weight, blocks, err);
    free(blocks);
    return status;
}

QuernStatus train_run_new(TrainRun **out, const TrainCase *c, const QuernModelParams *params,
                          QuernError *err) {
    TrainRun *run = *out = calloc(1, sizeof(*run));
    if (!run) return FAIL_MEMORY(err);
    run->c = *c;
    TRY(qn_device_open(&run->cpu, params, 0, err));
    TRY(qn_pool_new(&run->pool, params->threads, err));
    TRY(qn_trainer_new(&run->trainer, run->cpu, run->pool, err));
    lay_out(run);
    run->floats = aligned_alloc(64, run->n_floats * sizeof(float));
    if (!run->floats) return FAIL_MEMORY(err);
    lay_out(run);
    /* Uniform, with a few outliers. */
    for (size_t i = 0; i < run->n_floats; i++)
        run->floats[i] = ((float)(hash64(i) >> 40) * 0x1p-23f - 1) * (i % 97 ? 1.0f : 9.0f);
    if (c->step == STEP_CAUSAL_BACKWARD) return qn_train_attend(run->trainer, &run->attention, err);
    return c->step == STEP_PRODUCT || c->step == STEP_TRANSPOSED ? load_weight(run, err) : QUERN_OK;
}

void train_run_free(TrainRun *run) {
    if (!run) return;
    qn_trainer_free(run->trainer);
    qn_pool_free(run->pool);
    if (run->weight) run->cpu->backend->weight_free(run->cpu, run->weight);
    if (run->cpu) run->cpu->backend->close(run->cpu);
    free(run->floats);
    free(run);
}

/* With no activation, the values then go through the exponential. */
static void run_slopes(const TrainRun *run) {
    const int n = run->c.cols;
    const Curve curve = {.limit = run->c.activation == ACT_XIELU ? -0.1f : 0.8f, 1.7f, 0.8f, 0.6f};
    for (int row = 0; row < run->c.rows; row++) {
        float *out = run->out.data + row * run->out.stride;
        qn_train_activate(run->trainer, out, out + n, run->in.data + row * run->in.stride, n,
                          run->c.activation, curve);
        if (run->c.activation == ACT_NONE) out[n] = qn_train_exp(run->trainer, out, n, 1);
    }
}

QuernStatus train_run_step(TrainRun *run, QuernError *err) {
    const TrainCase *c = &run->c;
    Trainer *t = run->trainer;
    const WeightProduct product = {.weight = run->weight,
                                   .first_output = c->first_output,
                                   .n_outputs = c->outputs,
                                   .in = run->in,
                                   .out = run->out,
                                   .n_rows = c->rows,
                                   .rough = c->rough};
    switch (c->step) {
    case STEP_PRODUCT: return qn_train_product(t, &product, err);
    case STEP_TRANSPOSED: return qn_train_transposed(t, &product, err);
    case STEP_GEMM: return qn_train_gemm(t, &run->gemm, err);
    case STEP_CAUSAL: return qn_train_attend(t, &run->attention, err);
    case STEP_CAUSAL_BACKWARD:
        return qn_train_attend_backward(t, &run->attention, &run->gradients, err);
    default: run_slopes(run); return QUERN_OK;
    }
}

static QuernStatus run_once(TrainRun **run, const TrainCase *c, const QuernModelParams *params,
                            QuernError *err) {
    TRY(train_run_new(run, c, params, err));
    return train_run_step(*run, err);
}

QuernStatus train_case_check(CaseResult *result, const TrainCase *c, const QuernModelParams *params,
                             QuernError *err) {
    const QuernModelParams scalar = {.device = "cpu", .isa = "scalar", .threads = 1};
    TrainRun *got = NULL, *want = NULL;
    QuernStatus status = run_once(&got, c, params, err);
    if (!status) status = run_once(&want, c, &scalar, err);
    if (!status) *result = qn_case_compare(got->floats, want->floats, want->n_floats);
    train_run_free(got);
    train_run_free(want);
    return status;
}
