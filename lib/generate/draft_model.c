/* Guesses with a smaller model and the target's own sampler. The sampler's noise is fixed by the
 * position and the token, so two models that agree on the probabilities also agree on the draw. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "generate/drafter.h"
#include "run/context.h"

/* A model that was not asked for a while reads only this much of what it missed. The gap makes its
 * guesses a little worse, but bounds the price of asking again. */
enum { MAX_LAG = 32, CHUNK = 512 };

/* How far a sequence of the draft's context has got in its text. */
typedef struct Place {
    int32_t n_read;            /* positions of the text, with any that it skipped */
    int32_t n_sure;            /* of those, the ones that were no guesses */
    int32_t unsure[MAX_DRAFT]; /* the guesses that it read after the sure tokens */
} Place;

typedef struct ModelDrafter {
    Drafter base;
    QuernContext *ctx;
    int32_t room;      /* in a sequence */
    int32_t most_read; /* when it starts on a text */
    int32_t n_ids;     /* that both models have */
    float *logits;     /* as many as the target has */
    Place places[];    /* by sequence */
} ModelDrafter;

/* Cuts off the guesses that proved wrong, and returns where in the text to go on reading. */
static int32_t rewind_to_text(ModelDrafter *m, const Turn *turn, int32_t end) {
    const Place *p = &m->places[turn->seq];
    int32_t same = MIN(p->n_sure, end - 1);
    while (same < MIN(p->n_read, end - 1) && p->unsure[same - p->n_sure] == turn->tokens[same])
        same++;
    const int32_t n_wrong = p->n_read - same;
    const int32_t length = quern_sequence_length(m->ctx, turn->seq) - n_wrong;
    const int32_t first = length > 0 ? MAX(same, end - MAX_LAG) : MAX(end - m->most_read, 0);
    const bool was_cut = quern_sequence_cut(m->ctx, turn->seq, length) == length;
    if (was_cut && length + (end - first) <= m->room) return first;

    /* A model with a shorter context than the target's starts over from the latest text. */
    quern_sequence_drop(m->ctx, turn->seq);
    return MAX(end - MIN(DIV_UP(m->room, 2), m->most_read), 0);
}

static QuernStatus read_tokens(ModelDrafter *m, const Turn *turn, int32_t first, int32_t end,
                               QuernError *err) {
    int32_t tokens[CHUNK], sequences[CHUNK];
    QuernBatch batch = {.tokens = tokens, .sequences = sequences};
    for (; first < end; first += batch.n_rows) {
        batch.n_rows = MIN(CHUNK, end - first);
        for (int i = 0; i < batch.n_rows; i++) {
            tokens[i] = turn->tokens[first + i] < m->n_ids ? turn->tokens[first + i] : 0;
            sequences[i] = turn->seq;
        }
        TRY(quern_eval(m->ctx, &batch, err));
    }
    return QUERN_OK;
}

/* The rows of a picture are of no use to another model, nor is a long run of placeholders. */
static QuernStatus read_text(ModelDrafter *m, const Turn *turn, int32_t first, int32_t end,
                             QuernError *err) {
    for (int32_t i = 0; i < turn->n_spans; i++) {
        TRY(read_tokens(m, turn, first, turn->spans[i].start, err));
        first = MAX(first, span_end(&turn->spans[i]));
    }
    return read_tokens(m, turn, first, end, err);
}

static void forget(ModelDrafter *m, int32_t seq) {
    quern_sequence_drop(m->ctx, seq);
    m->places[seq] = (Place){0};
}

/* Sets *rows to the number read, which is 0 if other sequences have left no room. */
static QuernStatus catch_up(ModelDrafter *m, const Turn *turn, int depth, int *rows,
                            QuernError *err) {
    assert(depth <= MAX_DRAFT);
    const int32_t end = turn->n_tokens + depth;
    const int32_t first = rewind_to_text(m, turn, end);
    const QuernStatus status = read_text(m, turn, first, end, err);
    Place *p = &m->places[turn->seq];
    *p = (Place){.n_read = end, .n_sure = turn->n_tokens};
    memcpy(p->unsure, turn->tokens + turn->n_tokens, depth * sizeof(int32_t));
    *rows = status ? 0 : end - first;
    if (status) forget(m, turn->seq);
    return status == QUERN_ERR_FULL ? QUERN_OK : status;
}

static QuernStatus start(Drafter *drafter, const Turn *turn, QuernError *err) {
    int rows;
    forget((ModelDrafter *)drafter, turn->seq);
    return catch_up((ModelDrafter *)drafter, turn, 0, &rows, err);
}

static void stop(Drafter *drafter, int32_t seq) {
    forget((ModelDrafter *)drafter, seq);
}

/* The least probability of each grade. */
static const float GRADE_SHARES[] = {0, 0.15f, 0.3f, 0.45f, 0.6f, 0.75f, 0.88f, 0.96f};
const float qn_model_priors[GRADES] = {0.25f, 0.35f, 0.45f, 0.58f, 0.7f, 0.82f, 0.92f, 0.98f};

/* `total` is the softmax's sum with the token's own term at 1, and so 1 over its probability. Tiny
 * terms are left out, and the sum stops once it means the lowest grade, as a NaN does too. */
int qn_grade_guess(const float *logits, int32_t n_ids, int32_t token) {
    const float own = logits[token], least = own - 7;
    float total = 0;
    for (int32_t id = 0; id < n_ids && total * GRADE_SHARES[1] <= 1; id++)
        if (logits[id] > least) total += expf(logits[id] - own);
    int grade = COUNT(GRADE_SHARES) - 1;
    while (grade && !(total >= 1 && total * GRADE_SHARES[grade] <= 1)) grade--;
    return grade;
}

static QuernStatus guess_next(Drafter *drafter, const Turn *turn, int depth, Guess *guess,
                              QuernError *err) {
    ModelDrafter *m = (ModelDrafter *)drafter;
    *guess = (Guess){.token = -1};
    TRY(catch_up(m, turn, depth, &guess->rows, err));
    if (!guess->rows) return QUERN_OK;
    memcpy(m->logits, quern_logits(m->ctx, -1), m->n_ids * sizeof(float));
    guess->token = quern_sample(turn->sampler, m->logits, turn->tokens, turn->n_tokens + depth);
    guess->grade = qn_grade_guess(m->logits, m->n_ids, guess->token);
    return QUERN_OK;
}

static void model_free(Drafter *drafter) {
    ModelDrafter *m = (ModelDrafter *)drafter;
    quern_context_free(m->ctx);
    free(m->logits);
    free(m);
}

QuernStatus qn_model_drafter(Drafter **out, const QuernContext *target, const SpeculatorParams *p,
                             QuernError *err) {
    QuernModel *model = p->model;
    QuernContextParams params = p->context;
    const Capacity *capacity = qn_context_capacity(target);
    ModelDrafter *m = calloc(1, sizeof(*m) + capacity->sequences * sizeof(Place));
    if (!m) return FAIL_MEMORY(err);
    m->base = (Drafter){.priors = qn_model_priors,
                        .costly = true,
                        .start = start,
                        .stop = stop,
                        .guess = guess_next,
                        .free = model_free};
    m->most_read = p->most_read ? p->most_read : MAX_CONTEXT;
    *out = &m->base;

    const int32_t n_logits = qn_context_graph(target)->vocab_size;
    m->n_ids = MIN(n_logits, quern_model_vocab_size(model));
    m->logits = malloc(n_logits * sizeof(float));
    if (!m->logits) return FAIL_MEMORY(err);
    for (int32_t id = m->n_ids; id < n_logits; id++) m->logits[id] = -INFINITY;

    const int32_t trained = quern_model_context_length(model);
    m->room = trained ? MIN(capacity->positions, trained) : capacity->positions;
    if (params.length) m->room = MIN(m->room, params.length);
    params.length = (int32_t)MIN(capacity->tokens, (int64_t)m->room * capacity->sequences);
    params.sequences = capacity->sequences;
    params.rollback = true;
    TRY(qn_context_beside(&m->ctx, model, &params, target, err));
    m->room = MIN(m->room, qn_context_capacity(m->ctx)->positions);
    return QUERN_OK;
}
