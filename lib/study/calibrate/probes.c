/* Pricing the tensors of a model that has no backward pass. Trials give each tensor's relative
 * errors. A probe then rounds the tensors of one role in a range of layers, and measures what their
 * errors cost. The number of probes does not grow with the layers. */
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "study/calibrate/pricer.h"
#include "study/calibrate/rehearsal.h"
#include "study/inputs.h"

enum { N_RANGES = 4 };

/* Trials */

static QuernStatus price_op(Pricer *pricer, const Tape *tape, const Op *op, QuernError *err) {
    const Graph *g = tape->runner->graph;
    const int n = (int)tape_rows(tape);
    const size_t cols = g->weights[op->linear.parts[0].weight].cols;
    const size_t width = g->values[op->linear.in].width;
    const size_t n_chosen = op->kind == OP_EXPERTS ? op->experts.n_chosen : 0;
    float *rows = calloc(n, (cols + width + 2 * n_chosen) * sizeof(float));
    Pick *picks = calloc(n, sizeof(Pick));
    QuernStatus status = rows && picks ? QUERN_OK : FAIL_MEMORY(err);
    for (int expert = 0; !status && expert < op_experts(op); expert++) {
        const float *in = qn_tape_read(tape, op->linear.in, 0, n, rows + n * cols);
        const float *routes =
            n_chosen ? qn_tape_read(tape, op->experts.routes, 0, n, rows + n * (cols + width))
                     : NULL;
        int n_picked;
        status = qn_pick_inputs(tape->runner->model, op, expert, in, routes, n, rows, picks,
                                &n_picked, err);
        if (!status && n_picked)
            status = qn_price_matrices(pricer, op, expert, (FloatRows){rows, cols}, (FloatRows){0},
                                       n_picked, n_picked, err);
    }
    free(rows);
    free(picks);
    return status;
}

static QuernStatus price_ops(const Survey *s, Pricer *pricer, Tape *tape, QuernError *err) {
    const Graph *g = s->graph;
    for (int i = 0; i < g->n_ops; i++) {
        const Op *op = &g->ops[i];
        qn_calibration_progress(s->c, "pricing types", qn_ops_work(g, 0, i),
                                qn_ops_work(g, 0, g->n_ops));
        if (op->kind == OP_EMBED)
            TRY(qn_price_table(pricer, op, tape->tokens, (FloatRows){0}, err));
        if (has_matrices(op)) TRY(price_op(pricer, tape, op, err));
        if (i < g->n_ops - 1) TRY(qn_tape_play(tape, i, i + 1, err));
    }
    qn_pricer_finish(pricer);
    return QUERN_OK;
}

QuernStatus qn_price_locally(Survey *s, QuernError *err) {
    Pricer *pricer = NULL;
    Tape tape;
    QuernStatus status = qn_survey_tape(s, s->priced, &tape, err);
    if (!status) status = qn_pricer_new(&pricer, s, err);
    if (!status) status = price_ops(s, pricer, &tape, err);
    qn_pricer_free(pricer);
    qn_tape_free(&tape);
    return status;
}

/* Probes */

typedef struct Prober {
    const Survey *s;
    Tape original; /* at the model's end, once a probe has needed it */
    Tape before;   /* has run the ops before `played` */
    int played;
    bool *probed;             /* by tensor */
    const WeightType **types; /* of the probe in hand */
} Prober;

/* A name without its layer, such as "ffn_up.weight". */
static const char *role_of(const char *name) {
    return qn_tensor_layer(name) < 0 ? name
                                     : name + strlen("blk.") + strcspn(name + strlen("blk."), ".");
}

static int range_of(const Graph *g, const char *name) {
    return (int)((int64_t)MAX(qn_tensor_layer(name), 0) * N_RANGES / MAX(g->n_layers, 1));
}

static QuernStatus measure(Prober *p, int op, double *divergence, QuernError *err) {
    const Survey *s = p->s;
    if (!p->original.values) {
        TRY(qn_survey_tape(s, s->probed, &p->original, err));
        TRY(qn_tape_play(&p->original, 0, s->graph->n_ops, err));
        TRY(qn_survey_tape(s, s->probed, &p->before, err));
    }
    TRY(qn_tape_play(&p->before, p->played, op, err));
    p->played = op;

    Rehearsal run = {.types = p->types};
    QuernStatus status = qn_survey_tape(s, s->probed, &run.tape, err);
    for (ValueId value = 1; !status && value < s->graph->n_values; value++)
        if (p->before.values[value]) status = qn_tape_copy(&run.tape, &p->before, value, err);
    if (!status) status = qn_rehearse(s, &run, 1, op, &p->original, NULL, err);
    qn_tape_free(&run.tape);
    *divergence = run.divergence;
    return status;
}

/* Of the tensors that are like this one, none is used before `op`. */
static QuernStatus probe(Prober *p, int op, const char *name, QuernError *err) {
    const Survey *s = p->s;
    const Gguf *model = s->c->model;
    double predicted = 0, measured;
    for (size_t i = 0; i < model->n_tensors; i++) {
        const char *other = model->tensors[i].name;
        const bool is_alike = s->prices[i] && !strcmp(role_of(other), role_of(name)) &&
                              range_of(s->graph, other) == range_of(s->graph, name);
        p->types[i] = is_alike ? qn_type(TRIAL_TYPE) : NULL;
        p->probed[i] |= is_alike;
        if (is_alike) predicted += s->prices[i]->costs.plain[TRIAL_TYPE];
    }
    const uint32_t digest = crc32_z(0, (const Bytef *)name, strlen(name));
    if (!qn_recall_divergence(s, digest, &measured)) {
        TRY(measure(p, op, &measured, err));
        TRY(qn_keep_divergence(s, digest, measured, err));
    }

    /* An error that no probe shows still ranks the types. */
    const float factor = predicted > 0 ? (float)(MAX(measured, 1e-12) / predicted) : 1;
    for (size_t i = 0; i < model->n_tensors; i++) {
        for (int id = 0; s->prices[i] && p->types[i] && id < N_TYPE_IDS; id++) {
            s->prices[i]->costs.calibrated[id] *= factor;
            s->prices[i]->costs.plain[id] *= factor;
        }
    }
    return QUERN_OK;
}

static QuernStatus probe_all(Prober *p, QuernError *err) {
    const Survey *s = p->s;
    const Graph *g = s->graph;
    const double total = qn_ops_work(g, 0, g->n_ops);
    for (int op = 0; op < g->n_ops; op++) {
        WeightId ids[MAX_PARTS];
        for (int i = qn_op_weights(&g->ops[op], ids); i--;) {
            if (!qn_is_priced(s, ids[i]) || p->probed[tensor_of(s->c, ids[i])]) continue;
            qn_calibration_progress(s->c, "measuring sensitivity", qn_ops_work(g, 0, op), total);
            TRY(probe(p, op, s->c->model->tensors[tensor_of(s->c, ids[i])].name, err));
        }
    }
    return QUERN_OK;
}

QuernStatus qn_probe_prices(Survey *s, QuernError *err) {
    const size_t n = s->c->model->n_tensors;
    Prober p = {.s = s,
                .probed = calloc(n, sizeof(bool)),
                .types = (const WeightType **)calloc(n, sizeof(WeightType *))};
    const QuernStatus status = p.probed && p.types ? probe_all(&p, err) : FAIL_MEMORY(err);
    qn_tape_free(&p.original);
    qn_tape_free(&p.before);
    free(p.probed);
    free((void *)p.types);
    return status;
}
