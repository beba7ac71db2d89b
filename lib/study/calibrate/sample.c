/* Each piece has a fixed place in its chunk, and is written as a sequence of its own, side by side
 * with many others. It is one passage, from an opener on, or several if the model ends or loops. */
#include "study/calibrate/sample.h"

#include <math.h>
#include <stdlib.h>

#include "base/math.h"
#include "base/os.h"
#include "chat/chat.h"
#include "jinja/template.h"
#include "model/embedding.h"
#include "study/calibrate/openers.h"
#include "study/calibrate/rough.h"
#include "tokenizer/vocab.h"

enum {
    MAX_PIECES = 5, /* in a chunk */
    PARTS = 16,     /* of a chunk, by which its pieces are measured */

    MAX_SLOTS = 64,
    CACHE_BYTES = 1536 << 20,

    SHORTEST_PASSAGE = 16, /* tokens that are drawn before one may end the text */
    LONGEST_REPEAT = 16,

    CHAT_TIME = 1749985200, /* for templates that give the date: one day nearly everywhere */
};

/* People's text surprises a model more than its own does, so it writes a little too freely. Only
 * tokens whose logit is further below the best than the cut are never drawn. */
#define TEMPERATURE 1.15f
#define TAIL_CUT 10.0f

typedef struct Layout {
    struct {
        TextKind kind;
        int parts;
    } pieces[MAX_PIECES];
} Layout;

/* Chunks take these in turn. Any two neighbours have every kind. */
static const Layout layouts[] = {
    {{{TEXT_PROSE, 4}, {TEXT_FOREIGN, 4}, {TEXT_MATHS, 3}, {TEXT_CHAT, 5}}},
    {{{TEXT_CODE, 8}, {TEXT_FOREIGN, 4}, {TEXT_PROSE, 4}}},
    {{{TEXT_CHAT, 6}, {TEXT_MATHS, 3}, {TEXT_FOREIGN, 4}, {TEXT_PROSE, 3}}},
    {{{TEXT_FOREIGN, 4}, {TEXT_PROSE, 4}, {TEXT_CODE, 4}, {TEXT_FOREIGN, 4}}},
    {{{TEXT_MATHS, 3}, {TEXT_CHAT, 5}, {TEXT_FOREIGN, 4}, {TEXT_CODE, 4}}},
    {{{TEXT_PROSE, 16}}},
    {{{TEXT_CODE, 4}, {TEXT_CHAT, 5}, {TEXT_MATHS, 3}, {TEXT_FOREIGN, 4}}},
    {{{TEXT_FOREIGN, 4}, {TEXT_CODE, 6}, {TEXT_PROSE, 6}}},
};

static const Layout held_layouts[] = {
    {{{TEXT_CHAT, 3}, {TEXT_MATHS, 2}, {TEXT_PROSE, 4}, {TEXT_CODE, 3}, {TEXT_FOREIGN, 4}}},
    {{{TEXT_FOREIGN, 4}, {TEXT_CODE, 3}, {TEXT_CHAT, 3}, {TEXT_MATHS, 2}, {TEXT_PROSE, 4}}},
};

typedef struct Piece {
    int32_t *tokens;
    int size;
    TextKind kind;
    bool held, opens_chunk;
    uint64_t turn; /* among those of its kind */
    uint64_t key;  /* of its random numbers */
} Piece;

/* A sequence of the context. Its numbers are places in the piece. */
typedef struct Slot {
    const Piece *piece;    /* NULL while it is free */
    int start, opener_end; /* of the passage */
    int n_run, n_filled;
    bool in_chat;
    int32_t row, drawn; /* of the batch, and the token for it */
} Slot;

typedef struct Writer {
    const Calibration *c;
    const QuernVocab *vocab;
    Chat *chat; /* NULL without a template that works */
    int32_t bos, vocab_size;
    int32_t *gap; /* an empty line, between passages */
    size_t gap_size;

    Piece *pieces;
    int n_pieces, n_begun;
    size_t n_tokens, n_written;

    QuernContext *ctx;
    Slot slots[MAX_SLOTS];
    int n_slots, spare_tokens;
    int32_t *tokens, *sequences; /* of a batch */
} Writer;

bool qn_can_write(const Source *source, const Graph *g) {
    return qn_source_predicts(source) && g->kind == MODEL_DECODER &&
           output_width(g) == g->vocab_size;
}

/* Planning */

static void plan_chunk(Writer *w, int32_t *chunk, uint64_t number, bool held, uint64_t *turns) {
    const Layout *layout =
        held ? &held_layouts[number % COUNT(held_layouts)] : &layouts[number % COUNT(layouts)];
    const uint64_t key = hash64(hash64(w->c->params.seed) + 2 * number + held);
    int start = 0;
    if (w->bos >= 0) chunk[start++] = w->bos;
    for (int i = 0, parts = 0; parts < PARTS; i++) {
        const TextKind kind = layout->pieces[i].kind;
        parts += layout->pieces[i].parts;
        const int end = w->c->length * parts / PARTS;
        if (end <= start) continue;
        w->pieces[w->n_pieces++] = (Piece){.tokens = chunk + start,
                                           .size = end - start,
                                           .kind = kind,
                                           .held = held,
                                           .opens_chunk = !i,
                                           .turn = turns[kind]++,
                                           .key = hash64(key + i)};
        w->n_tokens += end - start;
        start = end;
    }
}

static int longer_first(const void *a, const void *b) {
    return ((const Piece *)b)->size - ((const Piece *)a)->size;
}

static QuernStatus plan(Writer *w, int32_t *const *chunks, int n_chunks, int n_held,
                        QuernError *err) {
    uint64_t turns[N_TEXT_KINDS] = {0}, held_turns[N_TEXT_KINDS] = {0};
    w->pieces = calloc(n_chunks, MAX_PIECES * sizeof(Piece));
    if (!w->pieces) return FAIL_MEMORY(err);
    for (int i = 0; i < n_chunks - n_held; i++) plan_chunk(w, chunks[i], i, false, turns);
    for (int i = 0; i < n_held; i++) plan_chunk(w, chunks[n_chunks - 1 - i], i, true, held_turns);
    /* So that the batches stay full to the end. */
    qsort(w->pieces, w->n_pieces, sizeof(Piece), longer_first);
    return QUERN_OK;
}

/* As many sequences as the memory allows, which changes only the speed. Each has room for a piece a
 * little longer than the mean. */
static QuernContextParams context_params(const Calibration *c) {
    const size_t memory = MIN(qn_memory_available(), qn_memory_mappable());
    const size_t spare = memory - MIN(memory, qn_rough_bytes(c->runner.graph));
    const size_t limit = MIN(spare / 4, CACHE_BYTES);
    QuernContextParams p = {.threads = c->params.threads};
    for (p.sequences = MIN(MAX_SLOTS, c->n_chunks * MAX_PIECES);; p.sequences--) {
        p.length = MAX(c->length, p.sequences * c->length / 3);
        if (p.sequences == 1 || qn_model_cache_bytes(c->runner.model, &p, p.length) <= limit)
            return p;
    }
}

size_t qn_sample_bytes(const Calibration *c) {
    const Graph *g = c->runner.graph;
    const QuernContextParams p = context_params(c);
    /* Logits lie in the pass and in the context's outputs. */
    const size_t logits = 3 * (size_t)p.sequences * g->vocab_size * sizeof(float);
    return qn_rough_bytes(g) + qn_model_cache_bytes(c->runner.model, &p, p.length) + logits;
}

/* Opening a passage */

static json_t *new_messages(const char *system, const char *user) {
    if (!system) return json_pack("[{ssss}]", "role", "user", "content", user);
    return json_pack("[{ssss}{ssss}]", "role", "system", "content", system, "role", "user",
                     "content", user);
}

static QuernStatus tokenize_chat(const Writer *w, const char *system, const char *user,
                                 bool reasons, int32_t **ids, size_t *n_ids) {
    json_t *messages = new_messages(system, user);
    json_t *variables = json_pack("{si}", TEMPLATE_TIME, CHAT_TIME);
    const ChatRequest request = {
        .messages = messages, .variables = variables, .closes_reasoning = !reasons};
    ChatPrompt prompt;
    QuernError ignored;
    const QuernStatus status = messages && variables
                                   ? qn_chat_prompt(w->chat, &request, &prompt, &ignored)
                                   : QUERN_ERR_MEMORY;
    json_decref(messages);
    json_decref(variables);
    if (status && status != QUERN_ERR_MEMORY && system)
        return tokenize_chat(w, NULL, user, reasons, ids, n_ids);
    TRY(status);
    *ids = prompt.ids;
    *n_ids = prompt.n_ids;
    prompt.ids = NULL;
    qn_chat_prompt_free(&prompt);
    return QUERN_OK;
}

/* Text that the vocabulary cannot spell gives no tokens. */
static QuernStatus tokenize(const Writer *w, const char *text, int32_t **ids, size_t *n_ids,
                            QuernError *err) {
    QuernError ignored;
    const QuernStatus status =
        quern_tokenize(w->vocab, text, strlen(text), 0, ids, n_ids, &ignored);
    if (status) *ids = NULL, *n_ids = 0;
    return status == QUERN_ERR_MEMORY ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus tokenize_opener(const Writer *w, Slot *s, uint64_t turn, int32_t **ids,
                                   size_t *n_ids, QuernError *err) {
    const Piece *p = s->piece;
    char text[MAX_OPENER];
    qn_opener(text, p->kind, p->held, w->c->params.seed, turn);
    s->in_chat = p->kind == TEXT_CHAT && w->chat;
    if (s->in_chat) {
        const QuernStatus status =
            tokenize_chat(w, qn_system_message(turn), text, turn % 2, ids, n_ids);
        if (status == QUERN_ERR_MEMORY) return FAIL_MEMORY(err);
        if (!status) return QUERN_OK;
        s->in_chat = false;
    }
    if (p->kind == TEXT_CHAT) qn_opener(text, TEXT_PROSE, p->held, ~w->c->params.seed, turn);
    return tokenize(w, text, ids, n_ids, err);
}

static int room_of(const Slot *s) {
    return s->piece->size - s->n_filled;
}

static void put(Writer *w, Slot *s, int32_t token) {
    s->piece->tokens[s->n_filled++] = token;
    w->n_written++;
}

/* A tokenizer may have more tokens than its model. */
static void put_known(Writer *w, Slot *s, const int32_t *ids, size_t n_ids) {
    for (size_t i = 0; i < n_ids; i++)
        if (ids[i] < w->vocab_size && ids[i] != w->bos) put(w, s, ids[i]);
}

static QuernStatus open_passage(Writer *w, Slot *s, QuernError *err) {
    const Piece *p = s->piece;
    const uint64_t random = hash64(~p->key + s->n_filled);
    int32_t *ids;
    size_t n_ids;
    TRY(tokenize_opener(w, s, s->n_filled ? random >> 32 : p->turn, &ids, &n_ids, err));
    if ((s->n_filled || !p->opens_chunk) && (size_t)room_of(s) > 4 * w->gap_size)
        put_known(w, s, w->gap, w->gap_size);
    s->start = s->n_run = s->n_filled;

    /* Of a prompt that is too long, the end counts. */
    const size_t n = MIN(n_ids, (size_t)DIV_UP(3 * room_of(s), 4));
    if (n) put_known(w, s, s->in_chat ? ids + n_ids - n : ids, n);
    free(ids);
    if (s->n_filled == s->start) put(w, s, (int32_t)(random % w->vocab_size));
    s->opener_end = s->n_filled;
    quern_sequence_drop(w->ctx, (int32_t)(s - w->slots));
    return QUERN_OK;
}

/* Going on with it */

static bool may_draw(const Writer *w, const Slot *s, int32_t id) {
    if (is_padding(w->vocab, id) || w->vocab->flags[id] & TOKEN_SUPPRESSED) return false;
    return s->n_filled - s->opener_end >= SHORTEST_PASSAGE || !quern_token_ends_text(w->vocab, id);
}

/* By Gumbel's maximum. Logits that are not finite give NO_TOKEN. */
static void draw(void *arg, int task, int thread) {
    Writer *w = arg;
    Slot *s = &w->slots[task];
    (void)thread;
    if (!s->piece) return;
    const float *logits = quern_logits(w->ctx, s->row);
    float top = -INFINITY;
    for (int32_t id = 0; id < w->vocab_size; id++)
        if (logits[id] > top && may_draw(w, s, id)) top = logits[id];

    const uint64_t key = hash64(s->piece->key + s->n_filled);
    double best = -INFINITY;
    s->drawn = NO_TOKEN;
    for (int32_t id = 0; id < w->vocab_size; id++) {
        if (logits[id] < top - TAIL_CUT || !may_draw(w, s, id)) continue;
        const double uniform = ((double)(hash64(key + id) >> 12) + 0.5) * 0x1p-52;
        const double score = (logits[id] - top) / TEMPERATURE - qn_log(-qn_log(uniform));
        if (score > best) best = score, s->drawn = id;
    }
}

static bool is_looping(const Slot *s) {
    const int32_t *tokens = s->piece->tokens;
    const int last = s->n_filled - LONGEST_REPEAT;
    for (int at = s->start; at < last; at++)
        if (!memcmp(tokens + at, tokens + last, LONGEST_REPEAT * sizeof(*tokens))) return true;
    return false;
}

/* An end token is part of a chat, but not of other text. */
static QuernStatus take_drawn(Writer *w, Slot *s, QuernError *err) {
    if (s->drawn == NO_TOKEN)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: the model's output is not finite",
                    qn_source_name(w->c->source));
    const bool ends = quern_token_ends_text(w->vocab, s->drawn);
    if (!ends || s->in_chat) put(w, s, s->drawn);
    return room_of(s) && (ends || is_looping(s)) ? open_passage(w, s, err) : QUERN_OK;
}

/* Leaves the slot with a piece that is not full, or free if none is left that the cache can take.
 */
static QuernStatus refill(Writer *w, Slot *s, QuernError *err) {
    while (!s->piece || !room_of(s)) {
        if (s->piece) w->spare_tokens += s->piece->size;
        quern_sequence_drop(w->ctx, (int32_t)(s - w->slots));
        *s = (Slot){0};
        if (w->n_begun == w->n_pieces || w->pieces[w->n_begun].size > w->spare_tokens) break;
        s->piece = &w->pieces[w->n_begun++];
        w->spare_tokens -= s->piece->size;
        TRY(open_passage(w, s, err));
    }
    return QUERN_OK;
}

static QuernStatus step(Writer *w, QuernError *err) {
    int32_t n_rows = 0;
    for (int32_t seq = 0; seq < w->n_slots; seq++) {
        Slot *s = &w->slots[seq];
        TRY(refill(w, s, err));
        if (!s->piece) continue;
        const int32_t first = n_rows;
        if (s->n_run == s->start && w->bos >= 0) w->tokens[n_rows++] = w->bos;
        while (s->n_run < s->n_filled) w->tokens[n_rows++] = s->piece->tokens[s->n_run++];
        for (int32_t row = first; row < n_rows; row++) w->sequences[row] = seq;
        s->row = n_rows - 1;
    }
    if (!n_rows) return QUERN_OK;
    const QuernBatch batch = {.n_rows = n_rows, .tokens = w->tokens, .sequences = w->sequences};
    TRY(quern_eval(w->ctx, &batch, err));
    qn_pool_run(qn_context_pool(w->ctx), w->n_slots, draw, w);
    for (Slot *s = w->slots; s < w->slots + w->n_slots; s++)
        if (s->piece) TRY(take_drawn(w, s, err));
    return QUERN_OK;
}

static QuernStatus open_writer(Writer *w, QuernError *err) {
    const Calibration *c = w->c;
    const QuernContextParams params = context_params(c);
    QuernError ignored;
    if (qn_chat_open(&w->chat, w->vocab, (Text){0}, &ignored) == QUERN_ERR_MEMORY)
        return FAIL_MEMORY(err);
    TRY(tokenize(w, "\n\n", &w->gap, &w->gap_size, err));
    w->n_slots = params.sequences;
    w->spare_tokens = params.length;
    w->tokens = calloc(params.length, sizeof(int32_t));
    w->sequences = calloc(params.length, sizeof(int32_t));
    if (!w->tokens || !w->sequences) return FAIL_MEMORY(err);

    QuernModel *model;
    TRY(qn_rough_model(&model, c->source, c->runner.pool, c->params.threads, err));
    const QuernStatus status = qn_context_within(&w->ctx, model, &params, c->runner.ctx, err);
    quern_model_close(model);
    return status;
}

QuernStatus qn_write_sample(const Calibration *c, int32_t *const *chunks, int n_chunks, int n_held,
                            QuernError *err) {
    Writer w = {.c = c,
                .vocab = c->params.vocab,
                .bos = qn_opening_token(c->params.vocab),
                .vocab_size = c->runner.graph->vocab_size};
    QuernStatus status = plan(&w, chunks, n_chunks, n_held, err);
    if (!status) status = open_writer(&w, err);
    while (!status && w.n_written < w.n_tokens) {
        qn_calibration_progress(c, "writing a sample", (double)w.n_written, (double)w.n_tokens);
        status = step(&w, err);
    }
    quern_context_free(w.ctx);
    qn_chat_close(w.chat);
    free(w.gap);
    free(w.pieces);
    free(w.tokens);
    free(w.sequences);
    return status;
}
