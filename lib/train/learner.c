#include "train/learner.h"

#include <stdlib.h>

#include "base/pages.h"
#include "model/family.h"
#include "run/model.h"
#include "train/schedule.h"

enum { MAX_BATCH_ROWS = 1 << 20, USUAL_ROOM = 256 << 20 };

/* Those whose gradients are tested. */
static const char *const families[] = {
    "gemma2",     "gemma3", "gemma4",    "gpt2",    "gpt-oss",    "granite",
    "granitemoe", "llama",  "phi3",      "qwen2",   "qwen3",      "qwen3moe",
    "qwen3next",  "qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe", "smollm3",
};

struct Learner {
    /* The same as the model's. It is built first, so that no refusal waits for the weights. */
    Graph graph;
    TrainedAdapter adapter;
    Schedule schedule;
    Pass pass;
    QuernModel *model;
    float *memory;
};

static QuernStatus check_family(const Source *source, QuernError *err) {
    Text family;
    char list[LIST_SIZE] = "";
    if (!qn_gguf_text(qn_gguf_key(qn_source_gguf(source), "general.architecture"), 0, &family))
        return QUERN_OK; /* building the graph will say what is wrong */
    for (size_t i = 0; i < COUNT(families); i++) {
        if (text_equal(family, text_of(families[i]))) return QUERN_OK;
        qn_list_add(list, families[i]);
    }
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: a %.*s model cannot be trained; these can: %s",
                qn_source_name(source), (int)MIN(family.size, 64), family.data, list);
}

static bool depends_on_adapter(const Pass *p, const Op *op) {
    ValueId inputs[MAX_INPUTS];
    WeightId weights[MAX_OP_WEIGHTS];
    for (int i = qn_op_inputs(op, inputs); i--;)
        if (has_gradient(p, inputs[i])) return true;
    for (int i = qn_op_tensors(op, weights); i--;)
        if (p->pairs[weights[i]].rank) return true;
    if (p->observer && op->kind == OP_EMBED) return true;
    return op->kind == OP_ATTEND && p->nodes[p->g->caches[op->cache].writer].trains;
}

static void connect_ops(Pass *p) {
    const Graph *g = p->g;
    for (int i = 0; i < g->n_ops; i++) p->producers[g->ops[i].out] = i;
    for (ValueId id = 1; id < g->n_values; id++)
        p->producers[id] = p->producers[g->values[id].whole];
    for (int i = 0; i < g->n_ops; i++) {
        p->nodes[i].trains = depends_on_adapter(p, &g->ops[i]);
        p->nodes[i].needs = p->nodes[i].steps->needs(p, &g->ops[i]);
    }
}

static QuernStatus find_ops(Pass *p, const Graph *g, int max_rows, QuernError *err) {
    *p = (Pass){.g = g,
                .nodes = calloc(g->n_ops, sizeof(OpNode)),
                .producers = calloc(g->n_values, sizeof(int)),
                .max_rows = max_rows};
    return p->nodes && p->producers ? qn_find_train_ops(p->nodes, g, err) : FAIL_MEMORY(err);
}

static QuernStatus plan(Learner *l, const Source *source, const LearnerParams *params,
                        QuernError *err) {
    if (params->max_rows < 1 || params->max_rows > MAX_BATCH_ROWS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a batch of %d tokens is not between 1 and %d",
                    params->max_rows, MAX_BATCH_ROWS);
    if (params->model.n_adapters)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a model cannot be trained under other adapters");
    TRY(check_family(source, err));
    TRY(qn_source_graph(source, &l->graph, &(ModelInfo){0}, err));

    Pass *p = &l->pass;
    const QuernStatus status = find_ops(p, &l->graph, params->max_rows, err);
    if (status) qn_error_prefix(err, qn_source_name(source));
    TRY(status);
    TRY(qn_trained_adapter_init(&l->adapter, source, p->g, params, err));
    p->pairs = l->adapter.pairs;
    connect_ops(p);
    return qn_schedule_init(&l->schedule, p, params->room ? params->room : USUAL_ROOM, err);
}

/* Takes over the source. */
static QuernStatus load(Learner *l, Source *source, QuernModelParams params, QuernError *err) {
    Pass *p = &l->pass;
    Affinity affinity;
    params.device = "cpu";
    params.context = &(QuernContextParams){.length = 1};
    TRY(qn_model_load(&l->model, source, &params, err));
    p->weights = qn_model_weights(l->model, HOST);
    TRY(qn_affinity_init(&affinity, params.threads, ALL_CORES, params.cpus, err));
    TRY(qn_model_take_pool(l->model, &p->pool, &affinity, err));
    return qn_trainer_new(&p->trainer, qn_model_device(l->model, HOST), p->pool, err);
}

static QuernStatus allocate(Learner *l, QuernError *err) {
    Pass *p = &l->pass;
    int most_rows = p->max_rows;
    for (const OpNode *node = p->nodes; node < p->nodes + p->g->n_ops; node++) {
        most_rows = MAX(most_rows, node->needs.rows);
        p->space_floats = MAX(p->space_floats, ROUND_UP(node->needs.space + 1, SPAN));
    }
    p->spaces = aligned_alloc(SPAN * sizeof(float),
                              qn_pool_threads(p->pool) * p->space_floats * sizeof(float));
    p->indexes = calloc(most_rows, sizeof(*p->indexes));
    p->places = calloc(p->max_rows, sizeof(*p->places));
    p->losses = calloc(p->max_rows, sizeof(*p->losses));
    if (!p->spaces || !p->indexes || !p->places || !p->losses) return FAIL_MEMORY(err);
    const size_t bytes = l->schedule.floats * sizeof(float);
    if ((l->memory = qn_pages_alloc(bytes))) return QUERN_OK;
    return FAIL(err, QUERN_ERR_MEMORY, "%zu MB for a batch of %d tokens: out of memory",
                bytes / 1000000, p->max_rows);
}

QuernStatus qn_learner_new(Learner **learner, Source *source, const LearnerParams *params,
                           QuernError *err) {
    Learner *l = calloc(1, sizeof(*l));
    QuernStatus status = l ? plan(l, source, params, err) : FAIL_MEMORY(err);
    if (status)
        qn_source_close(source);
    else
        status = load(l, source, params->model, err);
    if (!status) status = allocate(l, err);
    if (status) qn_learner_free(l);
    *learner = status ? NULL : l;
    return status;
}

/* All but the model, its threads and the graph. */
static void free_pass(Learner *l) {
    Pass *p = &l->pass;
    qn_pages_free(l->memory, l->schedule.floats * sizeof(float));
    free(p->losses);
    free(p->places);
    free(p->indexes);
    free(p->spaces);
    free(p->producers);
    free(p->nodes);
    if (p->trainer) qn_trainer_free(p->trainer);
    qn_schedule_free(&l->schedule);
    qn_trained_adapter_free(&l->adapter);
}

void qn_learner_free(Learner *l) {
    if (!l) return;
    free_pass(l);
    if (l->pass.pool) qn_model_return_pool(l->model, l->pass.pool);
    quern_model_close(l->model);
    qn_graph_free(&l->graph);
    free(l);
}

Parameters *qn_learner_parameters(Learner *l) {
    return &l->adapter.parameters;
}

static QuernStatus place_rows(Pass *p, const TrainBatch *batch, QuernError *err) {
    int row = 0;
    if (batch->n_rows < 1 || batch->n_rows > p->max_rows)
        return FAIL(err, QUERN_ERR_ARGUMENT, "a batch has %d tokens, not 1 to %d", batch->n_rows,
                    p->max_rows);
    for (int text = 0; text < batch->n_texts && row >= 0; text++) {
        const int32_t length = batch->lengths[text];
        if (p->g->max_positions && length > p->g->max_positions)
            return FAIL(err, QUERN_ERR_ARGUMENT, "a text has %d tokens, and the model %d positions",
                        length, p->g->max_positions);
        if (length < 1 || length > batch->n_rows - row) row = -1;
        for (int i = 0; row >= 0 && i < length; i++) p->places[row++] = (TextPlace){i, length};
    }
    if (row == batch->n_rows) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "the texts of a batch do not make up its %d tokens",
                batch->n_rows);
}

static QuernStatus check_token(int32_t token, int n_tokens, QuernError *err) {
    if (token >= 0 && token < n_tokens) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "token %d is outside the vocabulary of %d", token,
                n_tokens);
}

static QuernStatus run(Learner *l, const TrainBatch *batch, bool for_gradient, double *loss,
                       QuernError *err) {
    Pass *p = &l->pass;
    bool has_targets = false;
    *loss = 0;
    TRY(place_rows(p, batch, err));
    for (int row = 0; row < batch->n_rows; row++) {
        TRY(check_token(batch->tokens[row], p->g->vocab_size, err));
        if (batch->targets[row] != -1)
            TRY(check_token(batch->targets[row], output_width(p->g), err));
        has_targets |= batch->targets[row] != -1;
        p->losses[row] = 0;
    }
    if (!has_targets) return QUERN_OK;

    p->batch = batch;
    p->for_gradient = for_gradient;
    p->err = err;
    /* An observer may load weights, which enters the pool too. */
    if (!p->observer) qn_pool_enter(p->pool);
    const QuernStatus status = qn_schedule_run(&l->schedule, p, l->memory);
    if (!p->observer) qn_pool_leave(p->pool);
    for (int row = 0; row < batch->n_rows; row++) *loss += p->losses[row];
    return status;
}

QuernStatus qn_learner_loss(Learner *l, const TrainBatch *batch, double *loss, QuernError *err) {
    return run(l, batch, false, loss, err);
}

QuernStatus qn_learner_backward(Learner *l, const TrainBatch *batch, float weight, double *loss,
                                QuernError *err) {
    l->pass.weight = weight;
    return run(l, batch, true, loss, err);
}

/* Observing */

bool qn_can_observe(const QuernModel *model) {
    return !check_family(qn_model_source(model), NULL) &&
           !qn_find_train_ops(NULL, qn_model_graph(model), NULL);
}

static QuernStatus plan_observing(Learner *l, const QuernModel *model, int n_rows,
                                  const Observer *observer, QuernError *err) {
    Pass *p = &l->pass;
    TRY(find_ops(p, qn_model_graph(model), n_rows, err));
    p->observer = observer;
    p->pairs = l->adapter.pairs = calloc(p->g->n_weights, sizeof(TrainedPair));
    if (!p->pairs) return FAIL_MEMORY(err);
    connect_ops(p);
    return qn_schedule_init(&l->schedule, p, USUAL_ROOM, err);
}

QuernStatus qn_observing_bytes(const QuernModel *model, int32_t n_rows, size_t *bytes,
                               QuernError *err) {
    Learner l = {0};
    const Observer nobody = {0};
    const QuernStatus status = plan_observing(&l, model, n_rows, &nobody, err);
    *bytes = l.schedule.floats * sizeof(float);
    free_pass(&l);
    return status;
}

QuernStatus qn_observe(QuernModel *model, Pool *pool, const TrainBatch *batch,
                       const Observer *observer, QuernError *err) {
    Learner l = {0};
    double loss;
    QuernStatus status = plan_observing(&l, model, batch->n_rows, observer, err);
    l.pass.weights = qn_model_weights(model, HOST);
    l.pass.pool = pool;
    TrainBatch drawn = *batch;
    drawn.targets = batch->tokens; /* any that are in the vocabulary */
    if (!status) status = qn_trainer_new(&l.pass.trainer, qn_model_device(model, HOST), pool, err);
    if (!status) status = allocate(&l, err);
    if (!status) status = qn_learner_backward(&l, &drawn, 1, &loss, err);
    free_pass(&l);
    return status;
}
