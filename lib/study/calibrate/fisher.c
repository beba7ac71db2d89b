/* Pricing all tensors in one backward pass. The pass takes all tokens at once, so it needs only one
 * op's weights at a time. */
#include <stdlib.h>

#include "study/calibrate/pricer.h"
#include "study/calibrate/rough.h"
#include "study/inputs.h"
#include "train/observer.h"

typedef struct FisherPass {
    const Survey *s;
    Pricer *pricer;
    Tape text;
    const Op *furthest, *latest; /* that have been run, and seen */
} FisherPass;

/* Products with bytes are twice as fast, and change a gradient by next to nothing. */
static QuernStatus load(const Survey *s, WeightId id, QuernError *err) {
    const OpRunner *runner = &s->c->runner;
    const Weight *w = &s->graph->weights[id];
    if (qn_is_priced(s, id) && w->uses & USE_MATRIX &&
        !((const GgufTensor *)w->origin)->type->unpack)
        return qn_load_roughly(runner->model, id, qn_type(TYPE_Q8_0), runner->pool, err);
    return qn_model_load_weight(runner->model, id, err);
}

/* The way back takes about five times as long as the way there. */
static void show_progress(const FisherPass *f) {
    const Graph *g = f->s->graph;
    const double done = qn_ops_work(g, 0, (int)(f->furthest - g->ops)) +
                        5 * qn_ops_work(g, (int)(f->latest - g->ops), g->n_ops);
    qn_calibration_progress(f->s->c, "pricing types", done, 6 * qn_ops_work(g, 0, g->n_ops));
}

static QuernStatus hold(void *arg, const Op *op, bool needed, QuernError *err) {
    FisherPass *f = arg;
    WeightId ids[MAX_PARTS];
    f->furthest = MAX(f->furthest, op);
    if (needed) show_progress(f);
    for (int i = qn_op_weights(op, ids); i--;) {
        if (needed)
            TRY(load(f->s, ids[i], err));
        else
            qn_model_drop_weight(f->s->c->runner.model, ids[i]);
    }
    return QUERN_OK;
}

static QuernStatus see(void *arg, const Observation *seen, QuernError *err) {
    FisherPass *f = arg;
    const Op *op = f->latest = seen->op;
    if (op->kind == OP_EMBED) return qn_price_table(f->pricer, op, f->text.tokens, seen->out, err);
    const int total = op->kind == OP_EXPERTS ? seen->n_rows : (int)tape_rows(&f->text);
    return qn_price_matrices(f->pricer, op, seen->expert, seen->in, seen->out, seen->n_rows, total,
                             err);
}

static QuernStatus observe(FisherPass *f, int32_t *lengths, QuernError *err) {
    const Survey *s = f->s;
    TRY(qn_survey_tape(s, s->priced, &f->text, err));
    TRY(qn_pricer_new(&f->pricer, s, err));
    for (int i = 0; i < s->priced.n_texts; i++) lengths[i] = s->priced.length;
    const TrainBatch batch = {.n_rows = excerpt_tokens(s->priced),
                              .n_texts = s->priced.n_texts,
                              .lengths = lengths,
                              .tokens = f->text.tokens};
    const Observer observer = {.hold = hold, .see = see, .arg = f};
    TRY(qn_observe(s->c->runner.model, s->c->runner.pool, &batch, &observer, err));
    qn_pricer_finish(f->pricer);
    return QUERN_OK;
}

QuernStatus qn_price_by_gradients(Survey *s, QuernError *err) {
    FisherPass f = {.s = s, .furthest = s->graph->ops, .latest = s->graph->ops + s->graph->n_ops};
    int32_t *lengths = calloc(s->priced.n_texts, sizeof(int32_t));
    const QuernStatus status = lengths ? observe(&f, lengths, err) : FAIL_MEMORY(err);
    qn_pricer_free(f.pricer);
    qn_tape_free(&f.text);
    free(lengths);
    return status;
}
