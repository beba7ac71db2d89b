/* Guesses with the target's prediction head, and with its sampler, as a draft model does. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "generate/drafter.h"
#include "graph/op_table.h"
#include "model/head.h"
#include "run/head.h"

enum { RECENT = 128 }; /* tokens that show how many of a text's are rare */

typedef struct HeadDrafter {
    Drafter base;
    Head *head;
    double rare_price; /* of the logits past the frequent ones, as a share of the target's pass */
    int32_t n_finite;
    float logits[]; /* -INFINITY from n_finite on */
} HeadDrafter;

/* A small model's output matrix is most of a guess's cost, and most of it is for rare tokens. To
 * guess those too pays about where their share of the text passes their share of a pass. */
static bool has_few_rare_tokens(const HeadDrafter *d, const Turn *turn) {
    const int n = MIN(turn->n_tokens, RECENT);
    int n_rare = 0;
    for (int i = 1; i <= n; i++) n_rare += turn->tokens[turn->n_tokens - i] >= FREQUENT_IDS;
    return n_rare <= d->rare_price * n;
}

static QuernStatus guess_next(Drafter *drafter, const Turn *turn, int depth, Guess *guess,
                              QuernError *err) {
    HeadDrafter *d = (HeadDrafter *)drafter;
    HeadGuess found;
    *guess = (Guess){.token = -1};
    TRY(qn_head_guess(d->head, turn->seq, turn->tokens + turn->n_tokens - 1, 1 + depth,
                      has_few_rare_tokens(d, turn), &found, err));
    if (!found.logits) return QUERN_OK;
    memcpy(d->logits, found.logits, found.n_logits * sizeof(float));
    for (int32_t id = found.n_logits; id < d->n_finite; id++) d->logits[id] = -INFINITY;
    d->n_finite = found.n_logits;
    guess->token = quern_sample(turn->sampler, d->logits, turn->tokens, turn->n_tokens + depth);
    guess->grade = qn_grade_guess(d->logits, d->n_finite, guess->token);
    guess->rows = found.n_steps;
    return QUERN_OK;
}

static void head_free(Drafter *drafter) {
    qn_head_free(((HeadDrafter *)drafter)->head);
    free(drafter);
}

static double bytes_read(const Graph *g, int first_op) {
    OpCost cost = {0};
    for (int i = first_op; i < g->n_ops; i++)
        qn_op_add_cost(&cost, g, &g->ops[i], (Workload){.rows = 1, .length = 1});
    return cost.bytes;
}

QuernStatus qn_head_drafter(Drafter **out, QuernContext *target, QuernError *err) {
    const Graph *g = qn_model_graph(qn_model_head(qn_context_model(target)));
    const int32_t n_ids = output_width(g);
    HeadDrafter *d = calloc(1, sizeof(*d) + n_ids * sizeof(float));
    if (!d) return FAIL_MEMORY(err);
    d->base = (Drafter){
        .priors = qn_model_priors, .costly = true, .guess = guess_next, .free = head_free};
    d->n_finite = n_ids;
    d->rare_price = bytes_read(g, g->n_ops - 1) * (1 - (double)FREQUENT_IDS / n_ids) /
                    bytes_read(qn_context_graph(target), 0);
    *out = &d->base;
    return qn_head_new(&d->head, target, err);
}
