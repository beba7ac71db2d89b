/* The memory and the disk that a run will need. Both peak at its end, where the state is whole and
 * the output matrix has its turn, so they are tried before it starts. */
#include <sys/mman.h>

#include "base/pages.h"
#include "study/calibrate/heads.h"
#include "study/calibrate/metric.h"
#include "study/calibrate/sample.h"
#include "study/calibrate/survey.h"
#include "study/inputs.h"
#include "train/observer.h"

enum {
    /* Rows as wide as a matrix's input or target, in batches, samples and the held tokens. */
    GATHERED_ROWS = 3584,
    THREAD_ROWS = 4 * TILE_WIDTH,

    SPARE_BYTES = 40 << 20,  /* enough for the export too */
    THREAD_BYTES = 72 << 20, /* a stack for the export, and the heap that malloc() gives a thread */
};

static size_t fitted_bytes(const Calibration *c, const WeightType *const *types, WeightId id) {
    const Weight *w = &c->runner.graph->weights[id];
    return is_fitted(c, types, id) ? w->rows * type_bytes(types[tensor_of(c, id)], w->cols) : 0;
}

/* Both tapes hold what later ops need, and the original's has this op's output too. */
static size_t tape_bytes(const Calibration *c, int index) {
    const Graph *g = c->runner.graph;
    const ValueId out = g->ops[index].out;
    size_t width = out == main_output(g) ? 0 : g->values[out].width;
    for (const Op *op = g->ops; op < g->ops + index; op++)
        if (c->runner.last_reads[op->out] >= index) width += 2 * (size_t)g->values[op->out].width;
    return width * c->n_chunks * c->length * sizeof(float);
}

/* An op is run with its weights loaded, and fitted without them. */
static size_t op_bytes(const Calibration *c, const WeightType *const *types, const Op *op) {
    const Graph *g = c->runner.graph;
    WeightId ids[MAX_PARTS];
    size_t running = 0, fitting = 0;
    for (int i = qn_op_weights(op, ids); i--;) {
        running += c->model->tensors[tensor_of(c, ids[i])].size;
        fitting += fitted_bytes(c, types, ids[i]);
    }
    if (fitting && has_matrices(op)) {
        const Weight *w = &g->weights[ids[0]];
        const size_t cols = w->cols;
        const size_t targets =
            op->kind == OP_LINEAR && op->linear.residual ? (size_t)w->rows : cols;
        const size_t moments = cols * (2 * cols + targets); /* H, its factor, and the cross sums */
        const size_t rows =
            GATHERED_ROWS * (cols + targets) + cols * THREAD_ROWS * qn_pool_threads(c->runner.pool);
        const size_t waves = qn_gives_heads(g, op) ? g->values[op->out].width * cols : 0;
        fitting += (moments + rows + waves) * sizeof(float);
    }
    return op->out == main_output(g) ? fitting : MAX(running, fitting);
}

/* Mapping pages that are never touched meets the process's limits, and costs nothing. The state's
 * records are mapped too, but do not count as data. */
static QuernStatus try_memory(const Calibration *c, size_t peak, size_t state_bytes,
                              QuernError *err) {
    peak += SPARE_BYTES + (size_t)THREAD_BYTES * (qn_pool_threads(c->runner.pool) - 1);

    void *data = qn_pages_alloc(peak);
    void *state = mmap(NULL, state_bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    qn_pages_free(data, peak);
    if (state != MAP_FAILED) munmap(state, state_bytes + 1);
    if (data && state != MAP_FAILED) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_MEMORY,
                 "calibrating on %zu tokens: out of memory: it needs %zu MiB more",
                 (size_t)c->n_chunks * c->length, DIV_UP(peak + state_bytes, 1 << 20));
    qn_error_hint(err,
                  "raise the limit on memory (ulimit -v or -d), or use fewer chunks or threads");
    return QUERN_ERR_MEMORY;
}

/* A model that had to be read from the disk for each token would take days. */
QuernStatus qn_check_sample_room(const Calibration *c, QuernError *err) {
    const size_t need = qn_sample_bytes(c) + SPARE_BYTES;
    void *data = need <= qn_memory_available() ? qn_pages_alloc(need) : NULL;
    qn_pages_free(data, need);
    if (data) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_MEMORY, "writing a sample: out of memory: it needs %zu MiB more",
                 DIV_UP(need, 1 << 20));
    qn_error_hint(err,
                  "--calibrate TEXT --text-share 1 needs no sample, and holds one op at a time");
    return QUERN_ERR_MEMORY;
}

static QuernStatus check_memory(const Calibration *c, const WeightType *const *types,
                                size_t state_bytes, QuernError *err) {
    const Graph *g = c->runner.graph;
    size_t peak = 0;
    for (int i = 0; i < g->n_ops; i++)
        peak = MAX(peak, tape_bytes(c, i) + op_bytes(c, types, &g->ops[i]));
    return try_memory(c, peak, state_bytes, err);
}

/* Pricing has a pass's activations beside one op's weights and trials. Measuring has two sets of
 * logits. Either has an op's weights twice, as they are rounded and as they are loaded. */
QuernStatus qn_survey_check(const Survey *s, QuernError *err) {
    const Calibration *c = s->c;
    const size_t n_priced = excerpt_tokens(s->priced);
    size_t pass = 0, weights = 0, cols = 0;
    for (const Op *op = s->graph->ops; op < s->graph->ops + s->graph->n_ops; op++) {
        WeightId ids[MAX_PARTS];
        size_t bytes = 0;
        for (int i = qn_op_weights(op, ids); i--;) {
            bytes += c->model->tensors[tensor_of(c, ids[i])].size;
            if (has_matrices(op)) cols = MAX(cols, (size_t)s->graph->weights[ids[i]].cols);
        }
        weights = MAX(weights, 2 * bytes);
    }
    const bool by_gradients = qn_can_observe(c->runner.model);
    if (by_gradients)
        TRY(qn_observing_bytes(c->runner.model, (int32_t)n_priced, &pass, err));
    else
        pass = 4 * n_priced * cols * sizeof(float);
    const size_t rows = 2 * cols + GATHERED_ROWS + THREAD_ROWS * qn_pool_threads(c->runner.pool);
    const size_t n_measured = excerpt_tokens(by_gradients ? s->judged : s->probed);
    const size_t logits = 2 * n_measured * output_width(s->graph) * sizeof(float);
    return try_memory(c, weights + MAX(pass + rows * cols * sizeof(float), logits), 0, err);
}

/* Of the records that the journal, if it is open, does not have yet. */
static size_t unsaved_bytes(const Calibration *c, const WeightType *const *types) {
    const Graph *g = c->runner.graph;
    const uint32_t types_digest = qn_types_digest(c, types);
    size_t total = has_sample(c) && !c->journal ? qn_record_size(tokens_bytes(c)) : 0;
    for (WeightId id = 1; id < g->n_weights; id++) {
        if (!g->weights[id].origin || !(g->weights[id].uses & (USE_MATRIX | USE_LOOKUP))) continue;
        const size_t size = fitted_bytes(c, types, id);
        const uint64_t key = record_key(RECORD_BYTES, tensor_of(c, id), types_digest);
        if (size && !(c->journal && qn_journal_find(c->journal, key, size)))
            total += qn_record_size(size);
    }
    return total;
}

QuernStatus qn_calibration_check(const Calibration *c, const char *state,
                                 const WeightType *const *types, OutputFile **room,
                                 QuernError *err) {
    const size_t unsaved = unsaved_bytes(c, types);
    /* A file that was not read yet will at best be resumed or replaced, to its last byte. */
    size_t present = 0;
    if (!c->journal) TRY(qn_journal_check(state, &present, err));
    TRY(check_memory(c, types, unsaved, err));
    if (has_sample(c) && !c->journal && !present) TRY(qn_check_sample_room(c, err));
    return room ? qn_journal_hold_room(room, state, unsaved - MIN(present, unsaved), err)
                : QUERN_OK;
}
