/* What a model's keys say about its vectors or scores. */
#include "model/embedding.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>

#include "model/pooling.h"
#include "model/source/maker.h"

const char *const qn_pooling_names[] = {"none", "mean", "cls", "last", "rank", NULL};

/* Gathering makes config.json's "embedding". llama.cpp ignores the keys of that name. */
#define SETTING(name) PARAM(embedding.name), "embedding." #name, "embedding." #name

const Param qn_embedding_params[] = {
    {PARAM(embedding.pooling), "pooling_type", "embedding.pooling", POOLING_DECLARED, POOLING_NONE,
     POOLING_RANK},
    {PARAM(embedding.unit_length), "embedding.unit_length|normalize_embeddings",
     "embedding.unit_length", true},
    {SETTING(sigmoid)},
    {SETTING(lowercase)},
    {SETTING(max_tokens), 0, 1, MAX_VOCAB},
    {SETTING(matryoshka)},
    {SETTING(headless)},
    {SETTING(skipped_token), -1, 0, MAX_VOCAB},
    {PARAM(embedding.n_labels), NULL, "embedding.n_labels", 0, 0, MAX_WIDTH},
    {0},
};

static const Family *family_of(const Source *source) {
    const Family *family;
    Text name;
    if (!qn_gguf_text(qn_gguf_key(&source->gguf, "general.architecture"), 0, &name)) return NULL;
    return qn_family_named(&family, name, NULL) ? NULL : family;
}

static const GgufKey *own_key(const Source *source, const Family *family, const char *ending) {
    char name[KEY_SIZE];
    snprintf(name, sizeof(name), "%s.%s", family->name, ending);
    return qn_gguf_key(&source->gguf, name);
}

/* llama.cpp's converter drops a reranker's output matrix, and its file then looks like a tied one.
 * Ours keeps the matrix, and notes which of its rows the classifier repeats. */
static bool is_headless(const Source *source, const Family *family) {
    int64_t flag;
    if (qn_gguf_int(own_key(source, family, "embedding.headless"), 0, &flag) && flag) return true;
    return family->gather == qn_gather_reranker &&
           qn_gguf_tensor(&source->gguf, "cls.output.weight") &&
           !own_key(source, family, "embedding.yes_token");
}

bool qn_source_predicts(const Source *source) {
    const Family *family = family_of(source);
    return !family || !(source->embeds || family->encoder || is_headless(source, family));
}

QuernStatus qn_source_need_decoder(const Source *source, QuernError *err) {
    if (qn_source_predicts(source)) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: is an encoder, which does not predict text",
                 source->name);
    qn_error_hint(err, "quern-embed gives its vectors or scores");
    return QUERN_ERR_UNSUPPORTED;
}

QuernStatus qn_source_embed(Source *source, PoolingType pooling, QuernError *err) {
    const Family *family = family_of(source);
    source->embeds = true;
    if (!family || pooling == POOLING_DECLARED) return QUERN_OK;
    char name[KEY_SIZE];
    snprintf(name, sizeof(name), "%s.pooling_type", family->name);
    return qn_gguf_set_u32(&source->gguf, name, pooling, err);
}

/* llama.cpp's files have no key for it. */
static bool has_matryoshka_name(const Gguf *gguf) {
    static const char *const patterns[] = {"*qwen3?embedding*", "*nomic?embed?text?v1.5*"};
    char name[256];
    Text text;
    if (!qn_gguf_text(qn_gguf_key(gguf, "general.name"), 0, &text)) return false;
    snprintf(name, sizeof(name), "%.*s", (int)MIN(text.size, sizeof(name) - 1), text.data);
    for (size_t i = 0; i < COUNT(patterns); i++)
        if (!fnmatch(patterns[i], name, FNM_CASEFOLD)) return true;
    return false;
}

static bool answers_yes_or_no(const Source *source, const Hyper *h) {
    const GgufKey *labels = own_key(source, h->family, "classifier.output_labels");
    Text yes, no;
    return h->embedding.n_labels == 2 && qn_gguf_text(labels, 0, &yes) &&
           qn_gguf_text(labels, 1, &no) && text_equal(yes, TEXT("yes")) &&
           text_equal(no, TEXT("no"));
}

static QuernStatus read_embedding(const Source *source, Embedding *e, QuernError *err) {
    Hyper h;
    TRY(qn_hyper_from_gguf(&h, &source->gguf, err));
    const bool has_encoder = h.family->encoder || h.t5.n_encoding;
    if (qn_source_predicts(source) || (h.embedding.pooling == POOLING_DECLARED && !has_encoder)) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED,
                     "is a %s language model, not an encoder, and declares no pooling",
                     h.family->name);
        qn_error_hint(err, "choose one with --pooling: last, mean, cls or none");
        return QUERN_ERR_UNSUPPORTED;
    }
    TRY(qn_settle_pooling(&h, err));
    *e = h.embedding;
    if (!e->max_tokens || e->max_tokens > h.context) e->max_tokens = h.context;
    if (!own_key(source, h.family, "embedding.matryoshka"))
        e->matryoshka |= has_matryoshka_name(&source->gguf);
    e->causal = !has_encoder;
    e->yes_no = e->causal && e->pooling == POOLING_RANK && answers_yes_or_no(source, &h);
    if (e->yes_no) e->n_labels = 1;
    return QUERN_OK;
}

QuernStatus qn_source_embedding(const Source *source, Embedding *embedding, QuernError *err) {
    const QuernStatus status = read_embedding(source, embedding, err);
    if (status) qn_error_prefix(err, source->name);
    return status;
}

/* Shorter vectors */

QuernStatus qn_check_dimensions(const Embedding *e, int width, int dimensions, QuernError *err) {
    if (e->pooling == POOLING_RANK)
        return FAIL(err, QUERN_ERR_ARGUMENT, "dimensions: the model gives scores, not vectors");
    if (dimensions > width)
        return FAIL(err, QUERN_ERR_ARGUMENT, "dimensions: the model's vectors have only %d", width);
    if (dimensions == width || e->matryoshka) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT,
                 "dimensions: the model's vectors have %d, and nothing says that it was trained "
                 "for shorter ones",
                 width);
    qn_error_hint(err, "if it was, give --override-kv ARCHITECTURE.embedding.matryoshka=bool:true");
    return QUERN_ERR_ARGUMENT;
}

void qn_make_unit(float *row, int width) {
    double squares = 0;
    for (int i = 0; i < width; i++) squares += (double)row[i] * row[i];
    const double length = MAX(sqrt(squares), 1e-12);
    for (int i = 0; i < width; i++) row[i] = (float)(row[i] / length);
}

/* With no weights, and PyTorch's usual epsilon. */
static void layer_norm(float *row, int width) {
    double mean = 0, variance = 0;
    for (int i = 0; i < width; i++) mean += (double)row[i] / width;
    for (int i = 0; i < width; i++) variance += (row[i] - mean) * (row[i] - mean) / width;
    const double size = sqrt(variance + 1e-5);
    for (int i = 0; i < width; i++) row[i] = (float)((row[i] - mean) / size);
}

void qn_shorten_vector(const Embedding *e, float *row, int width, int dimensions,
                       bool unit_length) {
    if (dimensions == width) return;
    if (e->centers) layer_norm(row, width);
    if (unit_length) qn_make_unit(row, dimensions);
}
