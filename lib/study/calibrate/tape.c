/* Running one op over every chunk of a tape, with only its weights loaded. */
#include "study/calibrate/tape.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/pages.h"
#include "study/calibrate/blas.h"
#include "study/inputs.h"

/* The op that fills the cache that `op` reads, or NULL. The cache holds one chunk, so that op runs
 * again for each. */
static const Op *cache_filler(const Graph *g, const Op *op) {
    if (!op->cache || g->caches[op->cache].kind >= N_PAGE_KINDS) return NULL;
    const Op *writer = &g->ops[g->caches[op->cache].writer];
    return writer == op ? NULL : writer;
}

static void mark_reads(const OpRunner *runner, const Op *op, int index) {
    ValueId inputs[MAX_INPUTS];
    for (int i = op ? qn_op_inputs(op, inputs) : 0; i--;)
        runner->last_reads[runner->graph->values[inputs[i]].whole] = index;
}

QuernStatus qn_op_runner_open(OpRunner *runner, const Source *source, int chunk_length, int threads,
                              bool bf16_inputs, QuernError *err) {
    *runner = (OpRunner){0};
    threads = MIN(threads ? threads : qn_default_threads(), MAX_BLAS_THREADS);
    TRY(qn_model_bare(&runner->model, source, &(QuernModelParams){.threads = threads}, err));
    const Graph *g = runner->graph = qn_model_graph(runner->model);
    if (has_entry(g, ENTRY_ENCODER))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "calibration: an encoder-decoder is not supported; an imatrix is");
    const QuernContextParams params = {.length = chunk_length,
                                       .pass_rows = chunk_length,
                                       .threads = threads,
                                       .bf16_inputs = bf16_inputs};
    TRY(quern_context_new(&runner->ctx, runner->model, &params, err));
    runner->pool = qn_context_pool(runner->ctx);
    runner->last_reads = calloc(g->n_values, sizeof(int));
    if (!runner->last_reads) return FAIL_MEMORY(err);
    for (int i = 0; i < g->n_ops; i++) {
        mark_reads(runner, &g->ops[i], i);
        mark_reads(runner, cache_filler(g, &g->ops[i]), i);
    }
    runner->last_reads[main_output(g)] = g->n_ops;
    return QUERN_OK;
}

void qn_op_runner_close(OpRunner *runner) {
    free(runner->last_reads);
    quern_context_free(runner->ctx);
    quern_model_close(runner->model);
    *runner = (OpRunner){0};
}

QuernStatus qn_tape_init(Tape *tape, const OpRunner *runner, int n_chunks, int length,
                         QuernError *err) {
    *tape = (Tape){
        .runner = runner,
        .tokens = calloc((size_t)n_chunks * length, sizeof(int32_t)),
        .n_chunks = n_chunks,
        .length = length,
        .values = calloc(runner->graph->n_values, sizeof(float *)),
    };
    return tape->tokens && tape->values ? QUERN_OK : FAIL_MEMORY(err);
}

static size_t width_of(const Tape *tape, ValueId value) {
    return tape->runner->graph->values[value].width;
}

static size_t value_bytes(const Tape *tape, ValueId value) {
    return tape_rows(tape) * width_of(tape, value) * sizeof(float);
}

void qn_tape_forget(Tape *tape, int op) {
    for (ValueId value = 1; value < tape->runner->graph->n_values; value++) {
        if (!tape->values[value] || tape->runner->last_reads[value] > op) continue;
        qn_pages_free(tape->values[value], value_bytes(tape, value));
        tape->values[value] = NULL;
    }
}

void qn_tape_free(Tape *tape) {
    if (tape->values) qn_tape_forget(tape, tape->runner->graph->n_ops);
    free(tape->values);
    free(tape->tokens);
    *tape = (Tape){0};
}

static QuernStatus make_room(Tape *tape, ValueId value, QuernError *err) {
    if (!tape->values[value]) tape->values[value] = qn_pages_alloc(value_bytes(tape, value));
    if (tape->values[value]) return QUERN_OK;
    return FAIL(err, QUERN_ERR_MEMORY, "the activations of %zu tokens: out of memory",
                tape_rows(tape));
}

QuernStatus qn_tape_copy(Tape *to, const Tape *from, ValueId value, QuernError *err) {
    TRY(make_room(to, value, err));
    memcpy(to->values[value], from->values[value], value_bytes(to, value));
    return QUERN_OK;
}

const float *qn_tape_read(const Tape *tape, ValueId id, size_t first_row, int n_rows,
                          float *space) {
    const Value *value = &tape->runner->graph->values[id];
    assert(tape->values[value->whole] && first_row + n_rows <= tape_rows(tape));
    const size_t stride = width_of(tape, value->whole);
    const float *rows = tape->values[value->whole] + first_row * stride + value->first;
    if (value->whole == id) return rows;
    for (size_t row = 0; row < (size_t)n_rows; row++)
        memcpy(space + row * value->width, rows + row * stride, value->width * sizeof(float));
    return space;
}

int qn_op_weights(const Op *op, WeightId ids[MAX_PARTS]) {
    int n = 0;
    if (op->kind == OP_EMBED) {
        ids[n++] = op->embed.tokens;
        if (op->embed.positions) ids[n++] = op->embed.positions;
        if (op->embed.segments) ids[n++] = op->embed.segments;
    }
    for (; has_matrices(op) && n < linear_parts(&op->linear); n++)
        ids[n] = op->linear.parts[n].weight;
    return n;
}

static QuernStatus load_weight(const Tape *tape, WeightId id, QuernError *err) {
    const WeightOverride *override = tape->overrides ? &tape->overrides[id] : NULL;
    if (!override || !override->bytes) return qn_model_load_weight(tape->runner->model, id, err);
    const Weight *w = &tape->runner->graph->weights[id];
    TRY(qn_model_replace_weight(tape->runner->model, id, override->type, override->bytes, err));
    if (override->mapped)
        qn_file_release(override->bytes, w->rows * type_bytes(override->type, w->cols));
    return QUERN_OK;
}

/* Vectors stay in memory, but a matrix's norm may differ from tape to tape. */
static QuernStatus load_norm(const Tape *tape, const Op *op, QuernError *err) {
    if (op->kind != OP_LINEAR || op->out != main_output(tape->runner->graph)) return QUERN_OK;
    if (op->linear.norm.weight) TRY(load_weight(tape, op->linear.norm.weight, err));
    return op->linear.norm.bias ? load_weight(tape, op->linear.norm.bias, err) : QUERN_OK;
}

typedef struct ChunkRun {
    Tape *tape;
    const Op *op;
    size_t first_row; /* of the chunk */
} ChunkRun;

static void run_op(const ChunkRun *turn, const Op *op, size_t row) {
    const Tape *tape = turn->tape;
    QuernContext *ctx = tape->runner->ctx;
    ValueId inputs[MAX_INPUTS];
    for (int i = qn_op_inputs(op, inputs); i--;) {
        if (!inputs[i]) continue;
        const ValueId whole = tape->runner->graph->values[inputs[i]].whole;
        qn_pass_write(ctx, whole, tape->values[whole] + row * width_of(tape, whole));
    }
    qn_pass_run(ctx, (int)(op - tape->runner->graph->ops));
}

static QuernStatus run_pass(void *arg, int first_row, QuernError *err) {
    const ChunkRun *turn = arg;
    QuernContext *ctx = turn->tape->runner->ctx;
    const Op *filler = cache_filler(turn->tape->runner->graph, turn->op);
    const ValueId out = turn->op->out;
    const size_t row = turn->first_row + first_row, width = width_of(turn->tape, out);
    if (filler) run_op(turn, filler, row);
    run_op(turn, turn->op, row);
    return qn_pass_read(ctx, out, turn->tape->values[out] + row * width, 0, err);
}

static QuernStatus run_chunks(Tape *tape, const Op *op, QuernError *err) {
    const OpRunner *runner = tape->runner;
    bool *wanted = malloc(tape->length);
    if (!wanted) return FAIL_MEMORY(err);
    memset(wanted, runner->graph->values[op->out].wanted_only, tape->length);
    ChunkRun turn = {tape, op, 0};
    const Probe probe = {.end_op = runner->graph->n_ops, .run = run_pass, .arg = &turn};
    QuernStatus status = QUERN_OK;
    for (; !status && turn.first_row < tape_rows(tape); turn.first_row += tape->length) {
        const Batch batch = {
            .n_rows = tape->length, .tokens = tape->tokens + turn.first_row, .wanted = wanted};
        quern_sequence_drop(runner->ctx, 0);
        status = qn_eval_probe(runner->ctx, &batch, &probe, err);
    }
    free(wanted);
    return status;
}

/* The weights of an op that a bare model does not hold. */
static int list_matrices(const Graph *g, const Op *op, WeightId ids[MAX_OP_WEIGHTS]) {
    const int n_weights = qn_op_tensors(op, ids);
    int n = 0;
    for (int i = 0; i < n_weights; i++)
        if (ids[i] && g->weights[ids[i]].uses != USE_VECTOR) ids[n++] = ids[i];
    return n;
}

/* Fixed point is twice as fast as floats, and loses far less than any quantized type. Quantized
 * weights keep the arithmetic that they will run with. */
static bool may_round(const OpRunner *runner, const WeightId *ids, int n) {
    const bool bf16_inputs = qn_context_capacity(runner->ctx)->bf16_inputs;
    for (int i = 0; i < n; i++) {
        const WeightType *type = runner->graph->weights[ids[i]].type;
        if (type->unpack || (type->id == TYPE_BF16 && !bf16_inputs)) return false;
    }
    return !runner->exact;
}

QuernStatus qn_tape_run(Tape *tape, int index, QuernError *err) {
    const Op *op = &tape->runner->graph->ops[index];
    WeightId ids[MAX_OP_WEIGHTS];
    const int n = list_matrices(tape->runner->graph, op, ids);
    TRY(make_room(tape, op->out, err));
    TRY(load_norm(tape, op, err));
    for (int i = 0; i < n; i++) TRY(load_weight(tape, ids[i], err));
    qn_model_allow_fixed_point(tape->runner->model, may_round(tape->runner, ids, n));
    TRY(run_chunks(tape, op, err));
    for (int i = 0; i < n; i++) qn_model_drop_weight(tape->runner->model, ids[i]);
    return QUERN_OK;
}

QuernStatus qn_tape_play(Tape *tape, int first, int end, QuernError *err) {
    for (int op = first; op < end; op++) {
        TRY(qn_tape_run(tape, op, err));
        qn_tape_forget(tape, op);
    }
    return QUERN_OK;
}
