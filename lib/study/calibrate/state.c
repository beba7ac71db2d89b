/* Which finished work a run may take over. The fingerprint covers what the work was made from, and
 * not the release that made it: a tensor that is finished stays sound when the method improves. */
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "study/calibrate/balance.h"
#include "study/calibrate/internal.h"

enum { READ_BYTES = 1 << 20 };

/* What became of the last norm. The numbers are part of the fingerprint. */
typedef enum NormMode {
    RESCALED_UNASKED = 0, /* the default of release 0.1.0 */
    KEPT = 1,
    RESCALED = 2,
} NormMode;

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

/* Goes by contents, since names and times survive changes. */
static QuernStatus digest_inputs(Digest *d, const Calibration *c, QuernError *err) {
    digest(d, c->tokens, (size_t)c->n_chunks * c->length * sizeof(int32_t));
    for (size_t i = 0; i < c->model->n_keys; i++) digest_key(d, &c->model->keys[i]);
    for (size_t i = 0; i < c->model->n_tensors; i++)
        TRY(digest_tensor(d, c->source, &c->model->tensors[i], err));
    return QUERN_OK;
}

static uint64_t fingerprint(const Calibration *c, NormMode mode, Digest inputs) {
    static const char salt[] = "0.1.0"; /* the same in every release */
    const int32_t settings[] = {1, c->n_chunks, c->length, (int32_t)mode};
    Digest d = EMPTY_DIGEST;
    digest(&d, salt, sizeof(salt));
    digest(&d, settings, sizeof(settings));
    return (uint64_t)crc32_combine(d.crc, inputs.crc, inputs.size) << 32 |
           adler32_combine(d.adler, inputs.adler, inputs.size);
}

/* Whether the journal has other values than the model's for this vector, which is F32 or absent. */
static bool was_rescaled(const Calibration *c, const Journal *journal, WeightId id,
                         uint32_t types_digest) {
    if (!id) return false;
    const GgufTensor *t = c->deck.graph->weights[id].origin;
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
    const Graph *g = c->deck.graph;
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

QuernStatus qn_open_state(Calibration *c, QuernError *err) {
    Digest inputs = EMPTY_DIGEST;
    TRY(digest_inputs(&inputs, c, err));
    const Migration migration = {fingerprint(c, RESCALED_UNASKED, inputs), is_still_valid, c};
    const NormMode mode = c->params.rescale_norms ? RESCALED : KEPT;
    return qn_journal_open(&c->journal, c->params.state, fingerprint(c, mode, inputs), &migration,
                           err);
}
