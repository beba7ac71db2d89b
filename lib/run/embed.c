/* Running texts. An encoder takes each whole, and pools it in its graph. A decoder gives a row for
 * each token, which are pooled here, so that a long text can take many passes. */
#include "run/embed.h"

#include <stdlib.h>

#include "base/math.h"
#include "run/context.h"
#include "run/embed_internal.h"

/* Each of a decoder's sequences may have a recurrent state, of many megabytes. The last is for a
 * long text. */
enum { DEFAULT_ROWS = 512, DECODER_SEQUENCES = 17, LONG_SEQUENCE = DECODER_SEQUENCES - 1 };

/* The rows that a text has given so far. */
typedef struct Pooled {
    Buffer rows;
    double *sums; /* in their place, for a decoder's mean */
} Pooled;

struct Embedder {
    EmbedParams params;
    Embedding model;
    TextFormat format;
    QuernContext *ctx;
    int pass_rows;    /* that short texts are packed into */
    int output_width; /* of the graph */
    int width;        /* of a result */
    bool normalizes;

    EmbedReader *reader;
    EmbedTokens latest;

    /* The batch that is filling, and after it room for a piece of a long text. */
    int32_t *tokens, *sequences;
    uint8_t *segments;
    bool *wanted;
    int n_rows, n_waiting;
    Embedded waiting[MAX_EMBED_BATCH];
    size_t n_taken;
    Pooled short_text, long_text;
};

static int result_rows(const Embedder *e, int n_tokens) {
    return e->model.pooling == POOLING_NONE ? n_tokens : 1;
}

static int pass_rows(const EmbedParams *params) {
    return params->context.pass_rows ? MIN(params->context.pass_rows, MAX_PASS_ROWS) : DEFAULT_ROWS;
}

QuernContextParams qn_embedder_context(const EmbedParams *params, const Embedding *model) {
    QuernContextParams p = params->context;
    const int longest = p.length ? p.length : model->max_tokens;
    if (!p.key_type) p.key_type = "f32";
    if (!p.value_type) p.value_type = "f32";
    p.pass_rows = pass_rows(params);
    p.sequences = model->causal ? DECODER_SEQUENCES : MAX_EMBED_BATCH;
    if (!model->causal)
        p.length = p.pass_rows = MIN(MAX(longest, p.pass_rows), MAX_PASS_ROWS);
    else if (p.length) /* a long text, and a pass of short ones beside it */
        p.length = MIN(p.length, MAX_CONTEXT - p.pass_rows) + p.pass_rows;
    return p;
}

/* By default a decoder takes as long a text as there is memory for. */
static QuernStatus choose_limits(Embedder *e, QuernModel *model, QuernError *err) {
    TextFormat *f = &e->format;
    const int n_added = (int)(f->before.count + f->after.count);
    const int most = MIN(quern_model_context_length(model),
                         e->model.causal ? MAX_CONTEXT - MAX_PASS_ROWS : MAX_PASS_ROWS);
    f->max_tokens = e->params.context.length;
    if (!f->max_tokens) f->max_tokens = MIN(e->model.max_tokens, most);
    if (!e->params.context.length && e->model.causal) {
        const QuernContextParams p = qn_embedder_context(&e->params, &e->model);
        Capacity fitting;
        TRY(qn_capacity_for(&fitting, model, &p, err));
        f->max_tokens = MIN(f->max_tokens, fitting.tokens);
    }
    if (f->max_tokens <= n_added || f->max_tokens > most)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%d tokens of context: the model takes %d to %d",
                    f->max_tokens, n_added + 1, most);
    e->params.context.length = f->max_tokens;

    /* An encoder's pass holds its longest text, but to fill one that long only takes memory. */
    e->pass_rows = pass_rows(&e->params);
    if (!e->model.causal) e->pass_rows = MAX(e->pass_rows, MIN(f->max_tokens, DEFAULT_ROWS));
    return QUERN_OK;
}

static QuernStatus choose_width(Embedder *e, const Graph *g, QuernError *err) {
    const int dimensions = e->params.dimensions;
    e->output_width = output_width(g);
    e->width = e->model.yes_no ? 1 : e->output_width;
    if (dimensions) TRY(qn_check_dimensions(&e->model, e->width, dimensions, err));
    const bool shortens = dimensions && dimensions < e->width;
    if (shortens) e->width = dimensions;
    const bool declared =
        e->model.pooling == POOLING_RANK ? e->model.sigmoid : e->model.unit_length || shortens;
    e->normalizes = e->params.normalizing ? e->params.normalizing == NORMALIZE_ON : declared;
    return QUERN_OK;
}

static QuernStatus allocate(Embedder *e, QuernError *err) {
    const size_t rows =
        e->model.causal ? 2 * e->pass_rows : MAX(e->pass_rows, e->format.max_tokens);
    e->tokens = calloc(rows, sizeof(*e->tokens));
    e->sequences = calloc(rows, sizeof(*e->sequences));
    e->segments = calloc(rows, sizeof(*e->segments));
    e->wanted = calloc(rows, sizeof(*e->wanted));
    if (!e->tokens || !e->sequences || !e->segments || !e->wanted) return FAIL_MEMORY(err);
    if (!e->model.causal || e->model.pooling != POOLING_MEAN) return QUERN_OK;
    e->short_text.sums = calloc(e->output_width, sizeof(double));
    e->long_text.sums = calloc(e->output_width, sizeof(double));
    return e->short_text.sums && e->long_text.sums ? QUERN_OK : FAIL_MEMORY(err);
}

static QuernStatus prepare(Embedder *e, QuernModel *model, const QuernVocab *vocab,
                           QuernError *err) {
    const Graph *g = qn_model_graph(model);
    TRY(qn_source_embedding(qn_model_source(model), &e->model, err));
    /* Where the tokenizer does it, the spelling of a control token keeps its capitals. */
    if (qn_vocab_is_uncased(vocab)) e->model.lowercase = false;
    e->format = (TextFormat){.model = &e->model,
                             .vocab = vocab,
                             .vocab_size = g->vocab_size,
                             .truncate = e->params.truncate,
                             .literal = e->params.literal};
    TRY(qn_text_format_init(&e->format, qn_model_source(model), err));
    TRY(choose_limits(e, model, err));
    TRY(choose_width(e, g, err));

    const QuernContextParams p = qn_embedder_context(&e->params, &e->model);
    TRY(quern_context_new(&e->ctx, model, &p, err));
    TRY(qn_embed_reader_new(&e->reader, e, err));
    return allocate(e, err);
}

QuernStatus qn_embedder_new(Embedder **embedder, QuernModel *model, const QuernVocab *vocab,
                            const EmbedParams *params, QuernError *err) {
    Embedder *e = calloc(1, sizeof(*e));
    *embedder = NULL;
    if (!e) return FAIL_MEMORY(err);
    e->params = *params;
    const QuernStatus status = prepare(e, model, vocab, err);
    if (status)
        qn_embedder_free(e);
    else
        *embedder = e;
    return status;
}

void qn_embedder_free(Embedder *e) {
    if (!e) return;
    quern_context_free(e->ctx);
    qn_embed_reader_free(e->reader);
    qn_text_format_free(&e->format);
    void *const blocks[] = {e->latest.ids,      e->tokens,
                            e->sequences,       e->segments,
                            e->wanted,          e->short_text.rows.data,
                            e->short_text.sums, e->long_text.rows.data,
                            e->long_text.sums};
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    free(e);
}

int qn_embedder_width(const Embedder *e) {
    return e->width;
}

int qn_embedder_max_tokens(const Embedder *e) {
    return e->format.max_tokens;
}

const TextFormat *qn_embedder_format(const Embedder *e) {
    return &e->format;
}

/* Pooling */

static bool is_wanted(const Embedder *e, int position, int n_tokens) {
    const PoolingType pooling = e->model.pooling;
    if (pooling == POOLING_NONE || (e->model.causal && pooling == POOLING_MEAN)) return true;
    return position == (e->model.causal && pooling == POOLING_CLS ? 0 : n_tokens - 1);
}

static void start_text(const Embedder *e, Pooled *p) {
    p->rows.size = 0;
    p->rows.failed = false;
    if (p->sums) memset(p->sums, 0, e->output_width * sizeof(*p->sums));
}

/* Takes the wanted ones among some rows of the latest batch. */
static void collect(const Embedder *e, Pooled *p, int first_row, int n_rows) {
    for (int i = first_row; i < first_row + n_rows; i++) {
        const float *row = quern_logits(e->ctx, i);
        if (row && !p->sums) buffer_add(&p->rows, row, e->output_width * sizeof(*row));
        for (int j = 0; row && p->sums && j < e->output_width; j++) p->sums[j] += row[j];
    }
}

/* Leaves a result's values at the start of the row. */
static void finish_row(const Embedder *e, float *row) {
    if (e->model.pooling != POOLING_RANK) {
        if (e->normalizes) qn_make_unit(row, e->output_width);
        qn_shorten_vector(&e->model, row, e->output_width, e->width, e->normalizes);
        return;
    }
    if (e->model.yes_no) row[0] -= row[1];
    for (int i = 0; e->normalizes && i < e->width; i++) row[i] = (float)(1 / (1 + qn_exp(-row[i])));
}

static QuernStatus deliver(const Embedder *e, Pooled *p, Embedded result, QuernError *err) {
    for (int i = 0; p->sums && i < e->output_width; i++)
        buffer_add(&p->rows, &(float){(float)(p->sums[i] / result.n_tokens)}, sizeof(float));
    if (p->rows.failed) return FAIL_MEMORY(err);
    float *values = (float *)p->rows.data;
    for (size_t i = 0; i < (size_t)result.n_rows; i++) {
        finish_row(e, values + i * e->output_width);
        memmove(values + i * e->width, values + i * e->output_width, e->width * sizeof(float));
    }
    result.values = values;
    return e->params.sink(e->params.arg, &result, err);
}

/* Running */

static Embedded describe(Embedder *e, const EmbedTokens *tokens) {
    return (Embedded){.index = e->n_taken++,
                      .n_tokens = tokens->count,
                      .n_cut = tokens->n_cut,
                      .n_rows = result_rows(e, tokens->count),
                      .width = e->width};
}

/* Writes the rows from `first` to `end` of a text after those that wait. */
static void write_rows(Embedder *e, const EmbedTokens *tokens, int first, int end, int sequence) {
    for (int i = first, row = e->n_rows; i < end; i++, row++) {
        e->tokens[row] = tokens->ids[i];
        e->sequences[row] = sequence;
        e->segments[row] = i >= tokens->n_first;
        e->wanted[row] = is_wanted(e, i, tokens->count);
    }
    qn_sequence_expect(e->ctx, sequence, tokens->count);
}

static QuernStatus run_rows(Embedder *e, int first, int n_rows, QuernError *err) {
    const Batch batch = {.n_rows = n_rows,
                         .tokens = e->tokens + first,
                         .sequences = e->sequences + first,
                         .wanted = e->wanted + first,
                         .segments = e->model.n_segments > 1 ? e->segments + first : NULL};
    return qn_eval(e->ctx, &batch, err);
}

bool qn_embedder_is_long(const Embedder *e, const EmbedTokens *tokens) {
    return e->model.causal && tokens->count > e->pass_rows;
}

bool qn_embedder_put(Embedder *e, const EmbedTokens *tokens) {
    const int most = e->model.causal ? LONG_SEQUENCE : MAX_EMBED_BATCH;
    if (e->n_waiting == most || (e->n_waiting && tokens->count > e->pass_rows - e->n_rows))
        return false;
    write_rows(e, tokens, 0, tokens->count, e->n_waiting);
    e->n_rows += tokens->count;
    e->waiting[e->n_waiting++] = describe(e, tokens);
    return true;
}

QuernStatus qn_embedder_flush(Embedder *e, QuernError *err) {
    if (!e->n_waiting) return QUERN_OK;
    QuernStatus status = run_rows(e, 0, e->n_rows, err);
    for (int i = 0, row = 0; i < e->n_waiting; row += e->waiting[i++].n_tokens) {
        start_text(e, &e->short_text);
        if (!status) collect(e, &e->short_text, row, e->waiting[i].n_tokens);
        if (!status) status = deliver(e, &e->short_text, e->waiting[i], err);
        quern_sequence_drop(e->ctx, i);
    }
    e->n_rows = e->n_waiting = 0;
    return status;
}

QuernStatus qn_embedder_advance(Embedder *e, const EmbedTokens *tokens, int *n_done,
                                QuernError *err) {
    const int n_rows = MIN(tokens->count - *n_done, e->pass_rows);
    if (!*n_done) {
        quern_sequence_drop(e->ctx, LONG_SEQUENCE);
        start_text(e, &e->long_text);
    }
    write_rows(e, tokens, *n_done, *n_done + n_rows, LONG_SEQUENCE);
    TRY(run_rows(e, e->n_rows, n_rows, err));
    collect(e, &e->long_text, 0, n_rows);
    *n_done += n_rows;
    return *n_done < tokens->count ? QUERN_OK : deliver(e, &e->long_text, describe(e, tokens), err);
}

QuernStatus qn_embedder_add(Embedder *e, const Text *query, Text text, QuernError *err) {
    TRY(qn_embed_read(e->reader, &(EmbedInput){.query = query, .text = text}, &e->latest, err));
    if (!qn_embedder_is_long(e, &e->latest)) {
        while (!qn_embedder_put(e, &e->latest)) TRY(qn_embedder_flush(e, err));
        return QUERN_OK;
    }
    TRY(qn_embedder_flush(e, err));
    for (int n_done = 0; n_done < e->latest.count;)
        TRY(qn_embedder_advance(e, &e->latest, &n_done, err));
    return QUERN_OK;
}

QuernStatus qn_embedder_check(Embedder *e, const Text *query, Text text, int *n_rows,
                              QuernError *err) {
    TRY(qn_embed_read(e->reader, &(EmbedInput){.query = query, .text = text}, &e->latest, err));
    *n_rows = result_rows(e, e->latest.count);
    return QUERN_OK;
}
