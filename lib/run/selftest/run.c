/* Runs a case's op by itself, with the history and the step that it needs, and compares. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/half.h"
#include "run/selftest/case.h"

enum { CUT_OFF = 7 }; /* tokens, where the history is rewound */
enum { JOINED_ROWS = 11 };

static QuernStatus open_context(CaseRun *run, const Case *c, const QuernModelParams *params,
                                QuernError *err) {
    const char *cache_type = c->heads.size ? c->type->name : NULL;
    const char *other_type = c->type->id == TYPE_F16 ? "q8_0" : "f16";
    const QuernContextParams context = {
        .length = c->sequences * (c->history + CUT_OFF) + c->rows,
        .sequences = c->sequences,
        .pass_rows = MAX(c->rows, 512),
        .threads = params->threads,
        .cpus = params->cpus,
        .key_type = cache_type,
        .value_type = c->mixed ? other_type : cache_type,
        .rollback = c->rewound,
        .bf16_inputs = c->bf16_inputs,
    };
    QuernModelParams with_context = *params;
    with_context.context = &context;
    QuernModel *model;
    TRY(qn_case_model(&model, c, &with_context, err));
    const bool placed = !*qn_model_placement(model)->notice;
    const QuernStatus status =
        !placed ? QUERN_OK : quern_context_new(&run->ctx, model, &context, err);
    quern_model_close(model);
    return status;
}

/* Runs the ops before `end_op` on rows that go round the sequences, unless those must be whole. */
static QuernStatus feed(CaseRun *run, const Case *c, int n_rows, int end_op, QuernError *err) {
    int32_t *tokens = calloc(n_rows, 2 * sizeof(int32_t) + sizeof(RopePosition) + sizeof(bool));
    if (!tokens) return FAIL_MEMORY(err);
    int32_t *sequences = tokens + n_rows;
    RopePosition *rope_positions = (RopePosition *)(sequences + n_rows);
    bool *joined = (bool *)(rope_positions + n_rows);
    for (int i = 0; i < n_rows; i++) {
        tokens[i] = (i + i / CASE_VOCAB) % CASE_VOCAB;
        sequences[i] = c->bidirectional ? i * c->sequences / n_rows : i % c->sequences;
        rope_positions[i] = (RopePosition){i / JOINED_ROWS, i / 3, i % 7};
        joined[i] = (i + 1) % JOINED_ROWS && i + 1 < n_rows;
    }
    const Batch batch = {.n_rows = n_rows,
                         .tokens = tokens,
                         .sequences = sequences,
                         .rope_positions = c->joined || c->axes ? rope_positions : NULL,
                         .joined = c->joined ? joined : NULL};
    const QuernStatus status = qn_eval_probe(run->ctx, &batch, &(Probe){.end_op = end_op}, err);
    free(tokens);
    return status;
}

QuernStatus qn_case_run(CaseRun *run, const Case *c, const QuernModelParams *params,
                        QuernError *err) {
    TRY(open_context(run, c, params, err));
    const QuernContext *ctx = run->ctx;
    if (!ctx) return QUERN_OK;
    while (qn_context_graph(ctx)->ops[run->op].kind != c->kind) run->op++;
    /* Stopping short of the op spares a long history the attention over itself. */
    const int fed = c->history + c->rewound * CUT_OFF;
    if (fed) TRY(feed(run, c, fed * c->sequences, run->op + qn_context_graph(ctx)->recurrent, err));
    for (int seq = 0; seq < c->sequences; seq++) quern_sequence_cut(run->ctx, seq, c->history);
    if (c->copied) TRY(quern_sequence_copy(run->ctx, 1, 0, err));
    if (c->whole) run->op = qn_context_graph(ctx)->n_ops - 1;
    TRY(feed(run, c, c->rows, run->op + 1, err));

    const ValueId out = qn_context_graph(ctx)->ops[run->op].out;
    const int n_rows = c->kind == OP_POOL || c->whole ? c->sequences : c->rows;
    run->n_outputs = (size_t)n_rows * qn_context_graph(ctx)->values[out].width;
    run->output = malloc(run->n_outputs * sizeof(float));
    if (!run->output) return FAIL_MEMORY(err);
    return qn_pass_read(run->ctx, out, run->output, run->n_outputs, err);
}

void qn_case_run_free(CaseRun *run) {
    quern_context_free(run->ctx);
    free(run->output);
}

/* The squared error over the reference's square that another device may have. It may multiply many
 * rows in halves, and a value on the edge of a step may enter a narrow cache on its other side. */
static double tolerance(const Case *c) {
    if (c->bf16_inputs) return 1e-9; /* only the order within a pair may differ */
    if (c->n_parts && c->type->id != TYPE_F32 && c->rows > 16) return 1e-5;
    return c->kind == OP_ATTEND && (c->type->id != TYPE_F32 || c->mixed) ? 1e-6 : 1e-9;
}

CaseResult qn_case_compare(const float *got, const float *want, size_t n_values) {
    CaseResult r = {.n_values = n_values};
    double error = 0, power = 0;
    for (size_t i = 0; i < r.n_values; i++) {
        r.different += f32_bits(got[i]) != f32_bits(want[i]);
        r.not_finite += !isfinite(want[i]) || !isfinite(got[i]);
        error += pow((double)got[i] - want[i], 2);
        power += pow(want[i], 2);
    }
    r.error = r.not_finite ? 1 : error ? fmin(error / power, 1) : 0;
    /* The inputs are finite, so a NaN on both sides would be a shared fault, not agreement. */
    r.ok = !r.not_finite && !r.different;
    r.crc = (uint32_t)crc32_z(0, (const Bytef *)got, r.n_values * sizeof(float));
    return r;
}

static bool may_use_bf16_dot(const Case *c, const char *isa) {
    DeviceInfo cpu;
    if (!c->bf16_inputs) return false;
    if (!isa && qn_device_info(0, &cpu)) isa = cpu.isa;
    return isa && !strcmp(isa, "avx512");
}

QuernStatus qn_case_check(CaseResult *result, const Case *c, const QuernModelParams *params,
                          QuernError *err) {
    const QuernModelParams scalar = {.device = "cpu", .isa = "scalar", .threads = 1};
    const bool is_cpu = !strcmp(params->device, "cpu");
    /* The CPU rounds the inputs of quantized weights and a GPU may not, which would hide its
     * faults. */
    Case own = *c;
    own.exact = !is_cpu && c->type->unpack;
    own.bf16_inputs = is_cpu && c->bf16_inputs;
    own.fixed_point = is_cpu && c->fixed_point;
    const bool same_bits = is_cpu && !may_use_bf16_dot(c, params->isa);

    CaseRun got = {0}, want = {0};
    *result = (CaseResult){.skipped = true};
    QuernStatus status = qn_case_run(&got, &own, params, err);
    if (!status && got.ctx) status = qn_case_run(&want, &own, &scalar, err);
    if (!status && got.ctx) {
        *result = qn_case_compare(got.output, want.output, want.n_outputs);
        if (!same_bits) result->ok = !result->not_finite && result->error <= tolerance(&own);
    }
    qn_case_run_free(&got);
    qn_case_run_free(&want);
    return status;
}
