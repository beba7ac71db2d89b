#include "run/head.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "model/head.h"
#include "run/context_internal.h"

/* A sequence keeps the target's states as far back as a recurrent model can be cut. Guesses start
 * in its last page, and may run on into another. */
enum { KEPT = LOGGED, GUESS_PAGES = 2 };

/* What the head knows of a sequence. */
typedef struct Trail {
    int32_t first_page; /* of those that it has written */
    int32_t ends[KEPT]; /* the length at which each state of the ring was the last; 0 for none */
} Trail;

struct Head {
    QuernContext *ctx;
    const Graph *graph;
    Plan plan;
    Executor executor;
    Step *step;
    size_t width; /* of a state */

    Trail *trails; /* by sequence */
    float *rings;  /* by sequence, KEPT states */
    float *rows;   /* a state for each row of a pass */
    float *logits;
    void *blank; /* a page of zeros */

    /* The run of guesses that it is in. */
    int32_t seq, length, tokens[ROLLBACK];
    int n_steps;
};

static float *ring_state(const Head *h, int seq, int end) {
    return h->rings + ((size_t)seq * KEPT + end % KEPT) * h->width;
}

/* The target's state after a sequence's first `end` tokens, or NULL. */
static const float *kept_state(const Head *h, int seq, int end) {
    return end && h->trails[seq].ends[end % KEPT] == end ? ring_state(h, seq, end) : NULL;
}

static void keep_state(Head *h, const StepRow *row, const float *state) {
    const int end = row->position + 1;
    memcpy(ring_state(h, row->sequence, end), state, h->width * sizeof(float));
    h->trails[row->sequence].ends[end % KEPT] = end;
}

/* The head sees a sequence as one that starts at its first written page. */
static void skip_unwritten(Head *h, StepRow *row) {
    Trail *trail = &h->trails[row->sequence];
    trail->first_page = MIN(trail->first_page, row->position / PAGE);
    row->tables[STATE_FULL] += trail->first_page;
    row->position -= trail->first_page * PAGE;
    row->joined_end -= trail->first_page * PAGE;
    row->length -= trail->first_page * PAGE;
}

/* Following the target */

/* The target's latest step, with another run of wanted rows. */
static void copy_step(Head *h, int first_wanted, int n_wanted) {
    const Step *from = h->ctx->step;
    Step *step = memcpy(h->step, from, step_bytes(from->n_rows, 0, 0, 0));
    step->n_wanted = n_wanted;
    for (int i = 0; i < n_wanted; i++) step_wanted(step)[i] = first_wanted + i;
    memcpy(step_firsts(step), step_firsts(from),
           ((size_t)from->n_sequences + from->n_pages) * sizeof(int32_t));
}

static QuernStatus read_wanted(Head *h, int first_row, int n_rows, QuernError *err) {
    const Graph *g = h->ctx->graph;
    return qn_executor_read(&h->ctx->executor, g->ops[g->n_ops - 1].linear.in, 0,
                            h->rows + first_row * h->width, n_rows * h->width * sizeof(float), err);
}

/* The target's last ops have run only for the wanted rows. They run again for all, rather than for
 * all at first, since on a GPU the logits would then differ from those of plain decoding. */
static QuernStatus read_all(Head *h, QuernError *err) {
    QuernContext *ctx = h->ctx;
    const Graph *g = ctx->graph;
    const int n_rows = ctx->step->n_rows, most = ctx->plan.capacity.wanted;
    if (ctx->step->n_wanted == n_rows) return read_wanted(h, 0, n_rows, err);

    int tail = 0;
    while (!g->values[g->ops[tail].out].wanted_only) tail++;
    QuernStatus status = QUERN_OK;
    for (int first = 0; first < n_rows && !status; first += most) {
        copy_step(h, first, MIN(most, n_rows - first));
        qn_executor_start(&ctx->executor, h->step);
        qn_execute(&ctx->executor, tail, g->n_ops - 1);
        status = read_wanted(h, first, h->step->n_wanted, err);
    }
    qn_executor_start(&ctx->executor, ctx->step);
    return status;
}

/* Each row takes the state before its own: zeros at the start of a text, as in llama.cpp. No row is
 * wanted, so the head stops once it has stored their keys and values. */
static void store_rows(Head *h) {
    const Graph *g = h->graph;
    const size_t size = h->width * sizeof(float);
    copy_step(h, 0, 0);
    for (int i = 0; i < h->step->n_rows; i++) {
        StepRow *row = &h->step->rows[i];
        float *state = h->rows + i * h->width;
        keep_state(h, row, state);
        const float *before = kept_state(h, row->sequence, row->position);
        if (before)
            memcpy(state, before, size);
        else
            memset(state, 0, size);
        skip_unwritten(h, row);
    }
    qn_executor_start(&h->executor, h->step);
    qn_executor_write(&h->executor, g->entries[ENTRY_MAIN].inputs[0], 0, h->rows,
                      h->step->n_rows * size);
    qn_execute(&h->executor, 0, g->caches[g->n_caches - 1].writer + 1);
}

QuernStatus qn_head_follow(Head *h, QuernError *err) {
    const Step *step = h->ctx->step;
    h->n_steps = 0;
    if (!borrows_caches(h->graph)) {
        TRY(read_all(h, err));
        store_rows(h);
        return QUERN_OK;
    }
    for (int i = 0; i < step->n_rows; i++) /* a state from before a cut is not this token's */
        h->trails[step->rows[i].sequence].ends[(step->rows[i].position + 1) % KEPT] = 0;
    if (step->n_wanted) TRY(read_wanted(h, 0, step->n_wanted, err));
    for (int i = 0; i < step->n_wanted; i++)
        keep_state(h, &step->rows[step_wanted(step)[i]], h->rows + i * h->width);
    return QUERN_OK;
}

void qn_head_copy_page(Head *h, StateKind kind, int to, int from) {
    qn_executor_copy(&h->executor, kind, to, from);
}

void qn_head_copy_sequence(Head *h, int32_t to, int32_t from) {
    h->n_steps = 0;
    h->trails[to] = h->trails[from];
    memcpy(ring_state(h, to, 0), ring_state(h, from, 0), KEPT * h->width * sizeof(float));
}

/* The pages hold what other texts left, which must not show even in the number of hits. */
void qn_head_forget(Head *h, int32_t seq) {
    const Cache *cache = &h->ctx->cache;
    const int32_t *pages = cache_table(cache, STATE_FULL, seq);
    h->n_steps = 0;
    h->trails[seq] = (Trail){.first_page = cache->lengths[seq] / PAGE};
    for (CacheId id = 1; id < h->graph->n_caches && !borrows_caches(h->graph); id++) {
        const Backend *backend = cache_device(&h->executor, id)->backend;
        const size_t size = cache_unit(&h->plan, h->graph, id);
        for (int i = 0; i < DIV_UP(cache->lengths[seq], PAGE); i++)
            backend->write(h->executor.caches[id], pages[i] * size, h->blank, size);
    }
}

/* Guessing */

static StepRow *start_step(Head *h, int position, int turned_for) {
    Step *step = h->step;
    *step = (Step){.n_rows = 1, .n_wanted = 1, .n_sequences = 1};
    step_wanted(step)[0] = step_firsts(step)[0] = 0;
    step->rows[0] = (StepRow){.token = h->tokens[h->n_steps],
                              .sequence = h->seq,
                              .position = position,
                              .rope_position = rope_position_of(&h->ctx->cache, h->seq, turned_for),
                              .joined_end = position + 1,
                              .length = position + 1,
                              .next = -1};
    return step->rows;
}

static void add_pages(Step *step, const int32_t *pages, int n_pages) {
    memcpy(step_pages(step) + step->n_pages, pages, n_pages * sizeof(int32_t));
    step->n_pages += n_pages;
}

static void describe_own_guess(Head *h) {
    const int32_t *pages = cache_table(&h->ctx->cache, STATE_FULL, h->seq);
    const int32_t spare = h->ctx->plan.capacity.pages[STATE_FULL];
    const int position = h->length + h->n_steps, n_full = h->length / PAGE;
    if (!h->n_steps && h->length % PAGE)
        qn_executor_copy(&h->executor, STATE_FULL, spare, pages[n_full]);
    StepRow *row = start_step(h, position, position);
    add_pages(h->step, pages, n_full);
    add_pages(h->step, (int32_t[GUESS_PAGES]){spare, spare + 1}, GUESS_PAGES);
    skip_unwritten(h, row);
}

/* An assistant stores nothing. All its guesses stand at the next position, and see the same keys.
 */
static void describe_borrowed_guess(Head *h) {
    const Cache *cache = &h->ctx->cache;
    StepRow *row = start_step(h, h->length - 1, h->length);
    for (int kind = 0; kind < cache->n_kinds; kind++) {
        row->tables[kind] = h->step->n_pages;
        add_pages(h->step, cache_table(cache, kind, h->seq), DIV_UP(h->length, PAGE));
    }
}

static bool has_frequent_logits(const Graph *g) {
    return g->entries[ENTRY_MAIN].n_outputs > HEAD_FREQUENT_LOGITS;
}

/* Runs all but the logits. */
static QuernStatus take_step(Head *h, int32_t token, QuernError *err) {
    const Graph *g = h->graph;
    const size_t size = h->width * sizeof(float);
    const bool is_first = !h->n_steps;
    h->tokens[h->n_steps] = token;
    (borrows_caches(g) ? describe_borrowed_guess : describe_own_guess)(h);
    qn_executor_start(&h->executor, h->step);
    if (is_first) {
        qn_executor_write(&h->executor, g->entries[ENTRY_MAIN].inputs[0], 0,
                          kept_state(h, h->seq, h->length), size);
    } else {
        TRY(qn_executor_read(&h->executor, g->entries[ENTRY_MAIN].outputs[HEAD_STATE], 0, h->rows,
                             size, err));
        qn_executor_write(&h->executor, g->ops[0].out, 0, h->rows, size);
    }
    qn_execute(&h->executor, is_first ? 0 : 1, g->n_ops - 1 - has_frequent_logits(g));
    h->n_steps++;
    return QUERN_OK;
}

QuernStatus qn_head_guess(Head *h, int32_t seq, const int32_t *tokens, int n_tokens, bool frequent,
                          HeadGuess *guess, QuernError *err) {
    assert(n_tokens > 0 && n_tokens <= ROLLBACK);
    const Graph *g = h->graph;
    const int32_t length = h->ctx->cache.lengths[seq];
    *guess = (HeadGuess){0};
    if (!kept_state(h, seq, length)) return QUERN_OK;
    TRY(qn_check_ids(tokens, n_tokens, g->vocab_size, "a guess", err));

    const bool goes_on = seq == h->seq && length == h->length && n_tokens > h->n_steps &&
                         !memcmp(tokens, h->tokens, h->n_steps * sizeof(*tokens));
    if (!goes_on) h->n_steps = 0;
    h->seq = seq;
    h->length = length;
    guess->n_steps = n_tokens - h->n_steps;
    while (h->n_steps < n_tokens) TRY(take_step(h, tokens[h->n_steps], err));

    const int op = g->n_ops - 1 - (frequent && has_frequent_logits(g));
    qn_execute(&h->executor, op, op + 1);
    guess->logits = h->logits;
    guess->n_logits = g->values[g->ops[op].out].width;
    return qn_executor_read(&h->executor, g->ops[op].out, 0, h->logits,
                            guess->n_logits * sizeof(float), err);
}

static QuernStatus set_up(Head *h, QuernError *err) {
    const QuernContext *ctx = h->ctx;
    const QuernModel *model = qn_model_head(ctx->model);
    const Graph *g = h->graph = qn_model_graph(model);
    Capacity c = ctx->plan.capacity;
    c.wanted = 1;
    c.positions += GUESS_PAGES * PAGE;
    if (borrows_caches(g))
        c.rows = 1;
    else
        c.pages[STATE_FULL] += GUESS_PAGES;
    TRY(qn_plan_init(&h->plan, g, c, err));

    size_t page_size = 1;
    for (CacheId id = 1; id < g->n_caches; id++)
        page_size = MAX(page_size, cache_unit(&h->plan, g, id));
    h->width = g->values[g->entries[ENTRY_MAIN].inputs[0]].width;
    h->step = malloc(MAX(h->plan.step_bytes, ctx->plan.step_bytes));
    h->trails = calloc(c.sequences, sizeof(Trail));
    h->rings = calloc((size_t)c.sequences * KEPT, h->width * sizeof(float));
    h->rows = calloc(ctx->plan.capacity.rows, h->width * sizeof(float));
    h->logits = calloc(output_width(g), sizeof(float));
    h->blank = calloc(1, page_size);
    if (!h->step || !h->trails || !h->rings || !h->rows || !h->logits || !h->blank)
        return FAIL_MEMORY(err);

    h->executor.lender = &ctx->executor;
    TRY(qn_executor_init(&h->executor, model, &h->plan, ctx->pools, err));
    for (int seq = 0; seq < c.sequences; seq++) qn_head_forget(h, seq);
    return QUERN_OK;
}

QuernStatus qn_head_new(Head **head, QuernContext *ctx, QuernError *err) {
    assert(qn_model_head(ctx->model) && !ctx->head);
    Head *h = *head = calloc(1, sizeof(*h));
    if (!h) return FAIL_MEMORY(err);
    h->ctx = ctx;
    ctx->head = h;
    const QuernStatus status = set_up(h, err);
    if (!status) return QUERN_OK;
    qn_head_free(h);
    *head = NULL;
    return status;
}

void qn_head_free(Head *h) {
    if (!h) return;
    h->ctx->head = NULL;
    qn_executor_free(&h->executor);
    qn_plan_free(&h->plan);
    free(h->step);
    free(h->trails);
    free(h->rings);
    free(h->rows);
    free(h->logits);
    free(h->blank);
    free(h);
}
