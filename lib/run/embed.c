#include "run/embed.h"

#include <math.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/buffer.h"
#include "base/math.h"
#include "run/context.h"
#include "tokenizer/encode.h"
#include "tokenizer/tokens.h"

enum { DEFAULT_ROWS = 512 };

struct EmbedReader {
    const Embedder *embedder;
    Encoder *encoders[2]; /* for the query and the text, so that the ids of both last */
    Buffer lowered;
};

struct Embedder {
    EmbedParams params;
    Embedding model;
    const QuernVocab *vocab;
    QuernContext *ctx;
    int max_tokens, max_positions, max_rows, width;
    bool normalizes;

    Encoded before, after; /* a text */
    EmbedReader *reader;
    EmbedTokens latest;

    /* The batch that is filling. */
    int32_t *tokens, *sequences;
    uint8_t *segments;
    bool *wanted;
    int n_rows, n_waiting;
    Embedded waiting[MAX_EMBED_BATCH];
    size_t n_taken;
    float *values; /* of one result */
};

static int result_rows(const Embedder *e, int n_tokens) {
    return e->model.pooling == POOLING_NONE ? n_tokens : 1;
}

static QuernStatus choose_limits(Embedder *e, QuernModel *model, QuernError *err) {
    const QuernContextParams *p = &e->params.context;
    const int n_added = (int)(e->before.count + e->after.count);
    e->max_positions = MIN(quern_model_context_length(model), MAX_PASS_ROWS);
    e->max_tokens = p->length ? p->length : MIN(e->model.max_tokens, e->max_positions);
    if (e->max_tokens <= n_added || e->max_tokens > e->max_positions)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%d tokens of context: the model takes %d to %d",
                    e->max_tokens, n_added + 1, e->max_positions);
    e->max_rows = MAX(p->pass_rows ? p->pass_rows : DEFAULT_ROWS, e->max_tokens);
    return QUERN_OK;
}

QuernContextParams qn_embedder_context(const EmbedParams *params, int rows) {
    QuernContextParams p = params->context;
    p.length = p.pass_rows = MIN(rows, MAX_PASS_ROWS);
    p.sequences = MAX_EMBED_BATCH;
    if (!p.key_type) p.key_type = "f32";
    if (!p.value_type) p.value_type = "f32";
    return p;
}

static QuernStatus prepare(Embedder *e, QuernModel *model, QuernError *err) {
    const Graph *g = qn_model_graph(model);
    TRY(qn_source_embedding(qn_model_source(model), &e->model, err));
    e->before.ids = qn_vocab_affix(e->vocab, false, &e->before.count);
    e->after.ids = qn_vocab_affix(e->vocab, true, &e->after.count);
    TRY(choose_limits(e, model, err));
    e->width = output_width(g);
    const bool declared =
        e->model.pooling == POOLING_RANK ? e->model.sigmoid : e->model.unit_length;
    e->normalizes = e->params.normalizing ? e->params.normalizing == NORMALIZE_ON : declared;
    /* Where the tokenizer does it, the spelling of a control token keeps its capitals. */
    if (qn_vocab_is_uncased(e->vocab)) e->model.lowercase = false;

    const QuernContextParams p = qn_embedder_context(&e->params, e->max_rows);
    TRY(quern_context_new(&e->ctx, model, &p, err));
    TRY(qn_embed_reader_new(&e->reader, e, err));

    e->tokens = calloc(e->max_rows, sizeof(*e->tokens));
    e->sequences = calloc(e->max_rows, sizeof(*e->sequences));
    e->segments = calloc(e->max_rows, sizeof(*e->segments));
    e->wanted = calloc(e->max_rows, sizeof(*e->wanted));
    e->values = calloc((size_t)result_rows(e, e->max_tokens) * e->width, sizeof(*e->values));
    return e->tokens && e->sequences && e->segments && e->wanted && e->values ? QUERN_OK
                                                                              : FAIL_MEMORY(err);
}

QuernStatus qn_embedder_new(Embedder **embedder, QuernModel *model, const QuernVocab *vocab,
                            const EmbedParams *params, QuernError *err) {
    Embedder *e = calloc(1, sizeof(*e));
    *embedder = NULL;
    if (!e) return FAIL_MEMORY(err);
    e->params = *params;
    e->vocab = vocab;
    const QuernStatus status = prepare(e, model, err);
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
    void *const blocks[] = {e->latest.ids, e->tokens, e->sequences,
                            e->segments,   e->wanted, e->values};
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    free(e);
}

int qn_embedder_width(const Embedder *e) {
    return e->width;
}

int qn_embedder_max_tokens(const Embedder *e) {
    return e->max_tokens;
}

/* Running */

static void normalize(const Embedder *e, float *row) {
    if (e->model.pooling == POOLING_RANK) {
        for (int i = 0; i < e->width; i++) row[i] = (float)(1 / (1 + qn_exp(-row[i])));
        return;
    }
    double squares = 0;
    for (int i = 0; i < e->width; i++) squares += (double)row[i] * row[i];
    const double length = MAX(sqrt(squares), 1e-12);
    for (int i = 0; i < e->width; i++) row[i] = (float)(row[i] / length);
}

static QuernStatus deliver(Embedder *e, Embedded result, int end_row, QuernError *err) {
    for (int i = 0; i < result.n_rows; i++) {
        float *row = e->values + (size_t)i * e->width;
        memcpy(row, quern_logits(e->ctx, end_row - result.n_rows + i), e->width * sizeof(*row));
        if (e->normalizes) normalize(e, row);
    }
    result.values = e->values;
    return e->params.sink(e->params.arg, &result, err);
}

QuernStatus qn_embedder_flush(Embedder *e, QuernError *err) {
    if (!e->n_waiting) return QUERN_OK;
    const Batch batch = {.n_rows = e->n_rows,
                         .tokens = e->tokens,
                         .sequences = e->sequences,
                         .wanted = e->wanted,
                         .segments = e->model.n_segments > 1 ? e->segments : NULL};
    QuernStatus status = qn_eval(e->ctx, &batch, err);
    for (int i = 0, end_row = 0; i < e->n_waiting; i++) {
        end_row += e->waiting[i].n_tokens;
        if (!status) status = deliver(e, e->waiting[i], end_row, err);
        quern_sequence_drop(e->ctx, i);
    }
    e->n_rows = e->n_waiting = 0;
    return status;
}

/* Taking texts */

static Text lowercase(Buffer *out, Text text) {
    out->size = 0;
    for (size_t at = 0; at < text.size;) {
        int32_t code;
        uint8_t bytes[4] = {text.data[at]};
        const ssize_t size =
            utf8proc_iterate((const uint8_t *)text.data + at, (ssize_t)(text.size - at), &code);
        buffer_add(out, bytes, size > 0 ? utf8proc_encode_char(utf8proc_tolower(code), bytes) : 1);
        at += MAX(size, 1);
    }
    return out->size ? text_at(out->data, out->size) : TEXT("");
}

QuernStatus qn_embed_reader_new(EmbedReader **reader, const Embedder *e, QuernError *err) {
    EmbedReader *r = *reader = calloc(1, sizeof(*r));
    if (!r) return FAIL_MEMORY(err);
    r->embedder = e;
    for (size_t i = 0; i < COUNT(r->encoders); i++)
        TRY(qn_encoder_new(&r->encoders[i], e->vocab, NULL,
                           e->params.literal ? 0 : QUERN_PARSE_SPECIAL, err));
    return QUERN_OK;
}

void qn_embed_reader_free(EmbedReader *r) {
    if (!r) return;
    for (size_t i = 0; i < COUNT(r->encoders); i++) qn_encoder_free(r->encoders[i]);
    free(r->lowered.data);
    free(r);
}

static QuernStatus encode(EmbedReader *r, int part, Text text, Encoded *ids, QuernError *err) {
    if (r->embedder->model.lowercase) text = lowercase(&r->lowered, text);
    if (r->lowered.failed) return FAIL_MEMORY(err);
    return qn_encode(r->encoders[part], (Chunk){text, true, true}, ids, err);
}

/* Hugging Face's "longest_first": the shorter part loses tokens only beyond half of the room. */
static void cut_to_fit(Encoded parts[2], size_t room) {
    const int shorter = parts[0].count > parts[1].count;
    parts[shorter].count = MIN(parts[shorter].count, room / 2);
    parts[!shorter].count = room - parts[shorter].count;
}

static void append(EmbedTokens *tokens, Encoded part) {
    for (size_t i = 0; i < part.count; i++) tokens->ids[tokens->count++] = part.ids[i];
}

static QuernStatus read_parts(EmbedReader *r, const EmbedInput *in, Encoded parts[2],
                              QuernError *err) {
    if (in->ids) {
        parts[1] = (Encoded){.ids = in->ids, .count = in->n_ids};
        return qn_check_ids(in->ids, in->n_ids, qn_context_graph(r->embedder->ctx)->vocab_size,
                            "ids", err);
    }
    if (in->query) TRY(encode(r, 0, *in->query, &parts[0], err));
    return encode(r, 1, in->text, &parts[1], err);
}

QuernStatus qn_embed_read(EmbedReader *r, const EmbedInput *in, EmbedTokens *tokens,
                          QuernError *err) {
    const Embedder *e = r->embedder;
    Encoded parts[2] = {0};
    TRY(read_parts(r, in, parts, err));

    /* BERT reads "[CLS] query [SEP] text [SEP]", with the text in its second segment. RoBERTa has
     * one segment, and reads "<s> query </s> </s> text </s>". */
    const Encoded none = {0}, before = in->ids ? none : e->before,
                  after = in->ids ? none : e->after;
    const size_t n_separators = in->query && !in->ids ? qn_vocab_separators(e->vocab) : 0;
    const size_t n_added = before.count + (n_separators + 1) * after.count;
    const size_t n_tokens = n_added + parts[0].count + parts[1].count, limit = e->max_tokens;
    if (!n_tokens) return FAIL(err, QUERN_ERR_ARGUMENT, "it has 0 tokens, and needs at least 1");
    if (n_tokens > limit && (!e->params.truncate || n_added >= limit))
        return FAIL(err, QUERN_ERR_FULL, "its %zu tokens%s exceed the limit of %zu", n_tokens,
                    in->query ? ", with the query's," : "", limit);
    if (n_tokens > limit) cut_to_fit(parts, limit - n_added);

    const size_t n_kept = MIN(n_tokens, limit);
    int32_t *ids = realloc(tokens->ids, n_kept * sizeof(*ids));
    if (!ids) return FAIL_MEMORY(err);
    *tokens = (EmbedTokens){.ids = ids, .n_cut = (int)MIN(n_tokens - n_kept, INT32_MAX)};
    append(tokens, before);
    append(tokens, parts[0]);
    for (size_t i = 0; i < n_separators; i++) append(tokens, after);
    tokens->n_first = n_separators == 1 ? tokens->count : (int)n_kept;
    append(tokens, parts[1]);
    append(tokens, after);
    return QUERN_OK;
}

bool qn_embedder_put(Embedder *e, const EmbedTokens *tokens) {
    if (e->n_waiting == MAX_EMBED_BATCH || tokens->count > e->max_rows - e->n_rows) return false;
    for (int i = 0; i < tokens->count; i++, e->n_rows++) {
        e->tokens[e->n_rows] = tokens->ids[i];
        e->sequences[e->n_rows] = e->n_waiting;
        e->segments[e->n_rows] = i >= tokens->n_first;
        e->wanted[e->n_rows] = e->model.pooling == POOLING_NONE || i == tokens->count - 1;
    }
    e->waiting[e->n_waiting++] = (Embedded){
        .index = e->n_taken++,
        .n_tokens = tokens->count,
        .n_cut = tokens->n_cut,
        .n_rows = result_rows(e, tokens->count),
        .width = e->width,
    };
    return true;
}

QuernStatus qn_embedder_add(Embedder *e, const Text *query, Text text, QuernError *err) {
    TRY(qn_embed_read(e->reader, &(EmbedInput){.query = query, .text = text}, &e->latest, err));
    while (!qn_embedder_put(e, &e->latest)) TRY(qn_embedder_flush(e, err));
    return QUERN_OK;
}

QuernStatus qn_embedder_check(Embedder *e, const Text *query, Text text, int *n_rows,
                              QuernError *err) {
    TRY(qn_embed_read(e->reader, &(EmbedInput){.query = query, .text = text}, &e->latest, err));
    *n_rows = result_rows(e, e->latest.count);
    return QUERN_OK;
}
