#include "study/calibrate/rehearsal.h"

#include <math.h>
#include <stdlib.h>

#include "study/calibrate/rough.h"
#include "study/divergence.h"

static void forget(WeightOverride *rounded) {
    free((void *)rounded->bytes);
    *rounded = (WeightOverride){0};
}

static QuernStatus round_weight(const Survey *s, WeightOverride *rounded, WeightId id,
                                const WeightType *const *types, QuernError *err) {
    const Weight *w = &s->graph->weights[id];
    const size_t tensor = tensor_of(s->c, id);
    const WeightType *type =
        qn_is_priced(s, id) && is_fitted(s->c, types, id) ? types[tensor] : NULL;
    if (type == rounded->type) return QUERN_OK;
    forget(rounded);
    if (!type) return QUERN_OK;
    const OpRunner *runner = &s->c->runner;
    const float *importance = w->uses & USE_MATRIX ? s->prices[tensor]->importance : NULL;
    uint8_t *blocks;
    const QuernStatus status =
        qn_round_roughly(&blocks, runner->model, id, type, importance, runner->pool, err);
    *rounded = (WeightOverride){.type = type, .bytes = blocks};
    return status;
}

/* An encoder gives no probabilities, so there the squared distance stands in. */
static double divergence(const Graph *g, const Tape *original, const Tape *tape) {
    const int width = output_width(g);
    const float *base = original->values[main_output(g)], *tested = tape->values[main_output(g)];
    double sum = 0;
    for (size_t row = 0; row < tape_rows(tape); row++, base += width, tested += width) {
        if (g->kind == MODEL_ENCODER) {
            for (int i = 0; i < width; i++)
                sum += (double)(base[i] - tested[i]) * (base[i] - tested[i]);
        } else {
            const Softmax p = qn_softmax(base, width), q = qn_softmax(tested, width);
            sum += qn_kl_divergence(&p, &q, -INFINITY);
        }
    }
    return sum / (double)tape_rows(tape);
}

static QuernStatus play(const Survey *s, Rehearsal *runs, int n, int op, WeightOverride *rounded,
                        const Tape *original, QuernError *err) {
    const Graph *g = s->graph;
    WeightId ids[MAX_PARTS];
    const int n_weights = qn_op_weights(&g->ops[op], ids);
    for (Rehearsal *run = runs; run < runs + n; run++) {
        for (int i = 0; i < n_weights; i++)
            TRY(round_weight(s, &rounded[ids[i]], ids[i], run->types, err));
        run->tape.overrides = rounded;
        const QuernStatus status = qn_tape_play(&run->tape, op, op + 1, err);
        run->tape.overrides = NULL;
        TRY(status);
        if (op < g->n_ops - 1) continue;
        run->divergence = divergence(g, original, &run->tape);
        qn_tape_forget(&run->tape, g->n_ops);
    }
    for (int i = 0; i < n_weights; i++) forget(&rounded[ids[i]]);
    return QUERN_OK;
}

QuernStatus qn_rehearse(const Survey *s, Rehearsal *runs, int n, int first, const Tape *original,
                        const char *stage, QuernError *err) {
    const Graph *g = s->graph;
    WeightOverride *rounded = calloc(g->n_weights, sizeof(WeightOverride));
    if (!rounded) return FAIL_MEMORY(err);
    QuernStatus status = QUERN_OK;
    for (int op = first; !status && op < g->n_ops; op++) {
        if (stage)
            qn_calibration_progress(s->c, stage, qn_ops_work(g, first, op),
                                    qn_ops_work(g, first, g->n_ops));
        status = play(s, runs, n, op, rounded, original, err);
    }
    for (WeightId id = 1; id < g->n_weights; id++) forget(&rounded[id]);
    free(rounded);
    return status;
}
