/* Which finished work a run may take over. The fingerprint goes by the contents of what the work
 * was made from, since names and times survive changes. It leaves out the release that made it: a
 * finished tensor stays sound when the method improves. */
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "format/json.h"
#include "model/source/checkpoint.h"
#include "model/source/maker.h"
#include "recipe/recipe.h"
#include "study/calibrate/balance.h"
#include "study/calibrate/internal.h"
#include "tokenizer/fields.h"
#include "tokenizer/keys.h"

enum { READ_BYTES = 1 << 20 };

typedef struct Digest {
    uLong crc, adler;
    z_off_t size;
} Digest;

#define EMPTY_DIGEST ((Digest){.adler = 1})

static void digest(Digest *d, const void *data, size_t size) {
    if (!size) return;
    d->crc = crc32_z(d->crc, data, size);
    d->adler = adler32_z(d->adler, data, size);
    d->size += (z_off_t)size;
}

static void digest_key(Digest *d, const GgufKey *key) {
    digest(d, key->name, strlen(key->name) + 1);
    if (key->type != GGUF_STRING) digest(d, key->data, key->count * qn_gguf_types[key->type].size);
    for (size_t i = 0; key->type == GGUF_STRING && i < key->count; i++)
        digest(d, ((const Text *)key->data)[i].data, ((const Text *)key->data)[i].size);
}

static QuernStatus digest_tensor(Digest *d, const Source *source, const GgufTensor *t,
                                 QuernError *err) {
    digest(d, t->name, strlen(t->name) + 1);
    digest(d, t->dims, sizeof(t->dims));
    digest(d, &t->type->id, sizeof(t->type->id));
    if (!t->size) return QUERN_OK;
    const size_t row_bytes = type_bytes(t->type, t->dims[0]);
    const int64_t step = (int64_t)DIV_UP(READ_BYTES, row_bytes);
    uint8_t *rows = malloc(step * row_bytes);
    if (!rows) return FAIL_MEMORY(err);
    for (int64_t first = 0; first < tensor_rows(t); first += step) {
        const int64_t n = MIN(step, tensor_rows(t) - first);
        qn_source_read(source, t, first, n, rows);
        digest(d, rows, n * row_bytes);
    }
    free(rows);
    return QUERN_OK;
}

/* As if the bytes of `more` had gone into `d`. */
static Digest join(Digest d, Digest more) {
    return (Digest){crc32_combine(d.crc, more.crc, more.size),
                    adler32_combine(d.adler, more.adler, more.size), d.size + more.size};
}

/* A chunk at a time goes through c->tokens, which is not filled yet. */
static Digest digest_text(const Calibration *c, int n_taken) {
    Digest d = EMPTY_DIGEST;
    for (int i = 0; i < n_taken; i++) {
        qn_spread_chunk(c->params.text, i, n_taken, c->tokens);
        digest(&d, c->tokens, c->length * sizeof(int32_t));
    }
    return d;
}

/* A sample counts by what was asked for, so that it outlasts a change in how it is written. */
static Digest digest_tokens(const Calibration *c) {
    Digest d = digest_text(c, c->params.n_text_chunks);
    if (!has_sample(c)) return d;
    const GgufKey *template = qn_gguf_key(c->model, "tokenizer.chat_template");
    if (template) digest_key(&d, template);
    digest(&d, &c->params.seed, sizeof(c->params.seed));
    return d;
}

/* `label` and `setting` set the kinds of state apart. */
static uint64_t fingerprint(const Calibration *c, const char *label, int n_chunks, bool setting,
                            Digest tokens, Digest model) {
    const int32_t settings[] = {1, n_chunks, c->length, setting};
    Digest d = EMPTY_DIGEST;
    digest(&d, label, strlen(label) + 1);
    digest(&d, settings, sizeof(settings));
    d = join(join(d, tokens), model);
    return (uint64_t)d.crc << 32 | d.adler;
}

static bool starts_with(const GgufKey *key, const char *prefix) {
    return !strncmp(key->name, prefix, strlen(prefix));
}

/* A sample is drawn with settings of its own, and has no picture. */
static bool is_unused(const GgufKey *key) {
    return starts_with(key, "general.sampling.") || starts_with(key, "pictures.");
}

/* A sum, so that their order does not count. The tokens stand for the tokenizer. */
static Digest digest_keys(const Gguf *model) {
    uint64_t sum = 0;
    for (const GgufKey *key = model->keys; key < model->keys + model->n_keys; key++) {
        if (starts_with(key, "tokenizer.") || is_unused(key)) continue;
        Digest own = EMPTY_DIGEST;
        digest_key(&own, key);
        sum += (uint64_t)own.crc << 32 | own.adler;
    }
    Digest d = EMPTY_DIGEST;
    digest(&d, &sum, sizeof(sum));
    return d;
}

/* No work depends on a checkpoint's prediction head, so the same state serves with and without. */
static bool shows_head(const Calibration *c) {
    return qn_checkpoint_has_head(c->source) && qn_first_prediction_layer(c->model) < INT32_MAX;
}

uint32_t qn_types_digest(const Calibration *c, const WeightType *const *types) {
    uLong crc = 0;
    const int32_t end = shows_head(c) ? qn_first_prediction_layer(c->model) : INT32_MAX;
    for (size_t i = 0; i < c->model->n_tensors; i++)
        if (qn_tensor_layer(c->model->tensors[i].name) < end)
            crc = crc32_z(crc, &(Bytef){types[i]->id}, 1);
    return (uint32_t)crc;
}

/* State from release 0.1.0. Its fingerprint has every key, and it rescaled norms by default. */

/* It listed every end token that these files give in a list, and no other. */
static QuernStatus list_old_stops(json_t *stops, const Calibration *c, QuernError *err) {
    static const char *const files[] = {"config.json", "generation_config.json"};
    int failed = !stops;
    for (size_t f = 0; f < COUNT(files); f++) {
        json_t *settings;
        TRY(qn_json_load_optional(&settings, qn_source_name(c->source), files[f], err));
        const json_t *ids = qn_model_setting(settings, "eos_token_id");
        for (size_t i = 0; i < json_array_size(ids); i++) {
            const int32_t id = json_as_id(json_array_get(ids, i), c->runner.graph->vocab_size);
            if (id != NO_TOKEN) failed |= json_array_append_new(stops, json_integer(id));
        }
        json_decref(settings);
    }
    return failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* The stops are spliced into the text, since parsing and dumping it would respell its numbers. */
static QuernStatus digest_old_pipeline(Digest *d, const Calibration *c, const GgufKey *key,
                                       QuernError *err) {
    static const char field[] = "\"stops\":";
    const Text text = *(const Text *)key->data;
    const char *list = memmem(text.data, text.size, field, strlen(field));
    const char *end = list ? memchr(list, ']', text.data + text.size - list) : NULL;
    if (!end) return QUERN_OK;
    json_t *stops = json_array();
    const QuernStatus status = list_old_stops(stops, c, err);
    char *old = status ? NULL : json_dumps(stops, JSON_COMPACT);
    json_decref(stops);
    if (!old) return status ? status : FAIL_MEMORY(err);
    digest(d, key->name, strlen(key->name) + 1);
    digest(d, text.data, list + strlen(field) - text.data);
    digest(d, old, strlen(old));
    digest(d, end + 1, text.data + text.size - (end + 1));
    free(old);
    return QUERN_OK;
}

/* Keys that it wrote in another place. */
static const struct {
    const char *key, *after;
} moved[] = {
    {"gemma3.attention.scale", "gemma3.attention.sliding_window_pattern"},
    {"gemma4.expert_used_count", "gemma4.expert_count"},
};

static bool is_new_or_moved(const GgufKey *key) {
    for (size_t i = 0; i < COUNT(moved); i++)
        if (!strcmp(key->name, moved[i].key)) return true;
    return is_unused(key) || !strcmp(key->name, GGML_KEY("suppress_tokens"));
}

/* A checkpoint's keys are made as it is opened, so this undoes what has changed in them. */
static QuernStatus digest_old_keys(Digest *d, const Calibration *c, const Gguf *gguf,
                                   QuernError *err) {
    const bool is_checkpoint = c->source->maker;
    for (const GgufKey *key = gguf->keys; key < gguf->keys + gguf->n_keys; key++) {
        if (is_checkpoint && !strcmp(key->name, QUERN_KEY("pipeline")))
            TRY(digest_old_pipeline(d, c, key, err));
        else if (!is_checkpoint || !is_new_or_moved(key))
            digest_key(d, key);
        for (size_t i = 0; is_checkpoint && i < COUNT(moved); i++) {
            if (strcmp(key->name, moved[i].after) != 0) continue;
            const GgufKey *next = qn_gguf_key(gguf, moved[i].key);
            if (next) digest_key(d, next);
        }
    }
    return QUERN_OK;
}

/* Whether the journal has other values than the model's for this vector, which is F32 or absent. */
static bool was_rescaled(const Calibration *c, const Journal *journal, WeightId id,
                         uint32_t types_digest) {
    if (!id) return false;
    const GgufTensor *t = c->runner.graph->weights[id].origin;
    const uint64_t key = record_key(RECORD_BYTES, tensor_of(c, id), types_digest);
    const uint8_t *saved = qn_journal_find(journal, key, t->size);
    if (!saved) return false;
    void *original = malloc(t->size);
    if (!original) return true; /* redoing the work is always safe */
    qn_source_read(c->source, t, 0, 1, original);
    const bool differs = memcmp(saved, original, t->size) != 0;
    free(original);
    return differs;
}

/* Of work that was rescaled unasked, only an output matrix that really changed has to be redone.
 * The layers were aimed at the original's outputs either way. */
static bool is_still_valid(const void *arg, const Journal *journal, uint64_t key) {
    const Calibration *c = arg;
    const Graph *g = c->runner.graph;
    const uint32_t types_digest = key >> 32;
    if (c->params.rescale_norms) return true;
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        if (!qn_can_balance(g, op)) continue;
        const size_t matrix = tensor_of(c, op->linear.parts[0].weight);
        if (key != record_key(RECORD_BYTES, matrix, types_digest)) continue;
        return !was_rescaled(c, journal, op->linear.norm.weight, types_digest) &&
               !was_rescaled(c, journal, op->linear.norm.bias, types_digest);
    }
    return true;
}

/* `model` is the calibration's own, or that without its head. */
static QuernStatus resume(Calibration *c, const Source *model, const char *state, QuernError *err) {
    const Gguf *gguf = qn_source_gguf(model);
    const bool rescales = c->params.rescale_norms;
    Digest tensors = EMPTY_DIGEST, old_keys = EMPTY_DIGEST;
    for (size_t i = 0; i < gguf->n_tensors; i++)
        TRY(digest_tensor(&tensors, model, &gguf->tensors[i], err));
    TRY(digest_old_keys(&old_keys, c, gguf, err));
    const Digest contents = join(digest_keys(gguf), tensors),
                 old_contents = join(old_keys, tensors);

    /* Earlier state is of the text alone. The setting of 0.1.0 was --keep-norms, and what that made
     * is of no use for rescaling. */
    const int n_former = c->params.n_former_chunks;
    const Digest text = digest_text(c, n_former);
    const Migration migration = {
        .fingerprints = {fingerprint(c, "0.1.0", n_former, false, text, old_contents),
                         fingerprint(c, "0.1.0", n_former, !rescales, text, old_contents),
                         fingerprint(c, "", n_former, rescales, text, contents)},
        .keeps = is_still_valid,
        .arg = c,
    };
    const uint64_t current =
        fingerprint(c, "blend", c->n_chunks, rescales, digest_tokens(c), contents);
    TRY(qn_journal_open(&c->journal, state, current, n_former ? &migration : NULL, err));
    return qn_find_tokens(c, err);
}

QuernStatus qn_calibration_resume(Calibration *c, const char *state, QuernError *err) {
    if (!shows_head(c)) return resume(c, c->source, state, err);
    Source *headless;
    TRY(qn_source_open(&headless, qn_source_name(c->source), SOURCE_VOCAB, err));
    const QuernStatus status = resume(c, headless, state, err);
    qn_source_close(headless);
    return status;
}
