/* A Hugging Face folder, seen as the GGUF that it converts to. Opening it only matches tensors to
 * the family's rows; each transform happens as rows are read, so nothing is held in memory. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "format/json.h"
#include "format/safetensors.h"
#include "model/family.h"
#include "model/maker.h"
#include "quant/presets.h"
#include "text/convert.h"

/* Where one tensor of the GGUF comes from. */
typedef struct Origin {
    const TensorRow *row;
    const SafeTensor *stored;
    float *computed; /* if nothing is stored */
    bool transposed, reordered;
} Origin;

typedef struct Checkpoint {
    Maker maker;
    Hyper hyper;
    Safetensors set;
    bool *claimed; /* for each of the set's tensors */
    Origin *origins;
    size_t n_origins;
} Checkpoint;

/* Reading */

static const uint8_t *mapped_tensor(const Maker *maker, const GgufTensor *t, size_t index) {
    const Origin *o = &((const Checkpoint *)maker)->origins[index];
    const bool as_is = o->stored && o->stored->type == t->type && !o->transposed && !o->reordered;
    return as_is && (uintptr_t)o->stored->data % t->type->block_bytes == 0 ? o->stored->data : NULL;
}

/* A tensor either keeps its type or is widened to F32. */
static void copy_value(uint8_t *out, const WeightType *to, const uint8_t *in,
                       const WeightType *from) {
    float value;
    if (to->id != TYPE_F32) {
        memcpy(out, in, sizeof(uint16_t));
        return;
    }
    if (from != to) qn_decode(from, &value, in, 1);
    memcpy(out, from == to ? (const void *)in : &value, sizeof(value));
}

static int64_t stored_row(const Checkpoint *c, const Origin *o, int64_t row) {
    return o->reordered ? o->row->source_row(&c->hyper, row) : row;
}

/* Takes a band of rows at a time, so that each cache line is fetched once. */
static void read_transposed(const Checkpoint *c, const Origin *o, const GgufTensor *t,
                            int64_t first, int64_t n_rows, uint8_t *out) {
    enum { BAND = 32 };
    const WeightType *from = o->stored->type;
    const int64_t cols = t->dims[0], rows = t->dims[1];
    for (int64_t band = 0; band < n_rows; band += BAND)
        for (int64_t col = 0; col < cols; col++)
            for (int64_t i = band; i < MIN(band + BAND, n_rows); i++) {
                const int64_t at = col * rows + stored_row(c, o, first + i);
                copy_value(out + (i * cols + col) * t->type->block_bytes, t->type,
                           o->stored->data + at * from->block_bytes, from);
            }
    /* Any range of rows touches every page, and they will be needed again until the last. */
    if (first + n_rows == rows) qn_file_release(o->stored->data, o->stored->size);
}

static void read_rows(const Checkpoint *c, const Origin *o, const WeightType *to, int64_t cols,
                      int64_t first, int64_t n_rows, uint8_t *out) {
    const WeightType *from = o->stored->type;
    const size_t in_size = type_bytes(from, cols), out_size = type_bytes(to, cols);
    for (int64_t i = 0; i < n_rows; i++, out += out_size) {
        const uint8_t *in = o->stored->data + stored_row(c, o, first + i) * in_size;
        if (to == from)
            memcpy(out, in, out_size);
        else
            for (int64_t col = 0; col < cols; col++)
                copy_value(out + col * to->block_bytes, to, in + col * from->block_bytes, from);
    }
    qn_release_behind(o->stored->data, first * in_size, n_rows * in_size);
}

static void read_tensor(const Maker *maker, const GgufTensor *t, size_t index, int64_t first_row,
                        int64_t n_rows, uint8_t *out) {
    const Checkpoint *c = (const Checkpoint *)maker;
    const Origin *o = &c->origins[index];
    if (o->computed)
        memcpy(out, o->computed, n_rows * t->size);
    else if (o->transposed)
        read_transposed(c, o, t, first_row, n_rows, out);
    else if (t->n_dims == 1) /* a bias moves like its weight's rows, so read it as a column */
        read_rows(c, o, t->type, 1, 0, n_rows * t->dims[0], out);
    else
        read_rows(c, o, t->type, t->dims[0], first_row, n_rows, out);
}

static void free_checkpoint(Maker *maker) {
    Checkpoint *c = (Checkpoint *)maker;
    for (size_t i = 0; i < c->n_origins; i++) free(c->origins[i].computed);
    qn_safetensors_close(&c->set);
    free(c->claimed);
    free(c->origins);
    free(c);
}

/* Matching tensors to rows */

static const SafeTensor *claim(Checkpoint *c, const Slot *slot) {
    char name[2 * sizeof(slot->checkpoint_name)];
    snprintf(name, sizeof(name), "%s%s", c->hyper.family->prefix, slot->checkpoint_name);
    const SafeTensor *t = qn_safetensors_find(&c->set, name);
    if (!t) t = qn_safetensors_find(&c->set, slot->checkpoint_name);
    if (t) c->claimed[t - c->set.tensors] = true;
    return t;
}

static const SafeTensor *claim_weight(Checkpoint *c, Role role) {
    for (Slot slot = {0}; qn_next_slot(&c->hyper, &slot);)
        if (slot.row->role == role) return claim(c, &slot);
    return NULL;
}

static bool same_tensor(const SafeTensor *a, const SafeTensor *b) {
    if (a->type != b->type || a->size != b->size) return false;
    for (size_t at = 0, step; at < a->size; at += step) {
        step = MIN(a->size - at, (size_t)4 << 20);
        const bool same = !memcmp(a->data + at, b->data + at, step);
        qn_release_behind(a->data, at, step);
        qn_release_behind(b->data, at, step);
        if (!same) return false;
    }
    return true;
}

/* Tied weights may be saved under either name or both. Like transformers, we keep two that differ.
 */
static QuernStatus find_stored(Checkpoint *c, const Slot *slot, const SafeTensor **stored,
                               QuernError *err) {
    const bool tied = c->hyper.config.tied;
    const bool is_output = slot->row->role == OUTPUT && !slot->is_bias;
    *stored = claim(c, slot);
    if (tied && slot->row->role == TOKEN_EMBD && !*stored) *stored = claim_weight(c, OUTPUT);
    if (tied && is_output && *stored) {
        const SafeTensor *embeddings = claim_weight(c, TOKEN_EMBD);
        if (!embeddings || same_tensor(embeddings, *stored)) *stored = NULL;
    }
    if (!*stored && is_output && !tied)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: the tensor is missing, and tie_word_embeddings is not set",
                    slot->checkpoint_name);
    if (*stored || slot->optional) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: the tensor is missing", slot->checkpoint_name);
}

static QuernStatus add_stored(Checkpoint *c, Gguf *gguf, const Slot *slot, QuernError *err) {
    const TensorRow *row = slot->row;
    Origin o = {.row = row,
                .transposed = row->flags & TRANSPOSED && !slot->is_bias,
                .reordered = row->source_row};
    TRY(find_stored(c, slot, &o.stored, err));
    if (!o.stored) return QUERN_OK;
    TRY(qn_safetensors_usable(o.stored, err));

    int64_t shape[GGUF_MAX_DIMS];
    for (int i = 0; i < slot->n_dims; i++)
        shape[i] = slot->dims[o.transposed ? i : slot->n_dims - 1 - i];
    TRY(qn_check_shape(o.stored->name, o.stored->n_dims, o.stored->shape, slot->n_dims, shape,
                       err));

    const bool widened = slot->n_dims == 1 || row->flags & KEEP_F32;
    c->origins[c->n_origins++] = o;
    return qn_gguf_add_tensor(gguf, slot->name, widened ? qn_type(TYPE_F32) : o.stored->type,
                              slot->n_dims, slot->dims, err);
}

static QuernStatus add_computed(Checkpoint *c, Gguf *gguf, const Slot *slot, QuernError *err) {
    float *values = calloc(slot->dims[0], sizeof(float));
    if (!values) return FAIL_MEMORY(err);
    if (!slot->row->compute(&c->hyper, values)) {
        free(values);
        return QUERN_OK;
    }
    c->origins[c->n_origins++] = (Origin){.row = slot->row, .computed = values};
    return qn_gguf_add_tensor(gguf, slot->name, qn_type(TYPE_F32), 1, slot->dims, err);
}

static bool is_ignored(const Family *family, const char *name) {
    const size_t size = strlen(name);
    for (const char *const *ending = family->ignored; *ending; ending++)
        if (size >= strlen(*ending) && !strcmp(name + size - strlen(*ending), *ending)) return true;
    return false;
}

static QuernStatus add_tensors(Checkpoint *c, Gguf *gguf, QuernError *err) {
    const Hyper *h = &c->hyper;
    size_t n_slots = 0;
    for (Slot slot = {0}; qn_next_slot(h, &slot);) n_slots++;
    c->origins = calloc(n_slots + 1, sizeof(Origin));
    c->claimed = calloc(c->set.n_tensors + 1, sizeof(bool));
    if (!c->origins || !c->claimed) return FAIL_MEMORY(err);

    for (Slot slot = {0}; qn_next_slot(h, &slot);)
        TRY((slot.row->compute ? add_computed : add_stored)(c, gguf, &slot, err));
    for (size_t i = 0; i < c->set.n_tensors; i++)
        if (!c->claimed[i] && !is_ignored(h->family, c->set.tensors[i].name))
            return qn_refuse_tensor(h, c->set.tensors[i].name, err);
    return QUERN_OK;
}

/* The keys */

/* Names the type that most of the weights have. */
static QuernStatus set_file_type(Gguf *gguf, QuernError *err) {
    size_t counts[N_TYPE_IDS] = {0};
    const WeightType *most = qn_type(TYPE_F32);
    for (const GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->n_tensors; t++) {
        counts[t->type->id] += t->dims[0] * tensor_rows(t);
        if (counts[t->type->id] > counts[most->id]) most = t->type;
    }
    TRY(qn_gguf_set_u32(gguf, "general.quantization_version", 2, err));
    return qn_gguf_set_u32(gguf, "general.file_type", qn_preset_named(most->name)->id, err);
}

static QuernStatus take_config(Hyper *h, json_t *config, QuernError *err) {
    if (json_object_size(json_object_get(config, "quantization_config"))) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED, "quantization_config: the weights are quantized");
        qn_error_hint(err, "start from the model's F32, F16 or BF16 checkpoint");
        return QUERN_ERR_UNSUPPORTED;
    }
    /* The older name, which transformers prefers where both are given. */
    json_t *scaling = json_object_get(config, "rope_scaling");
    if (scaling && !json_is_null(scaling) &&
        (!json_is_object(scaling) || json_object_size(scaling)) &&
        json_object_set(config, "rope_parameters", scaling))
        return FAIL_MEMORY(err);
    return qn_hyper_from_config(h, config, err);
}

static QuernStatus read_config(Source *source, Hyper *h, QuernError *err) {
    char path[PATH_MAX + 16];
    struct stat info;
    json_t *config;
    snprintf(path, sizeof(path), "%s/config.json", source->name);
    if (stat(path, &info)) {
        qn_error_set_errno(err, "%s", path);
        qn_error_hint(err, "a checkpoint folder holds config.json and *.safetensors");
        return QUERN_ERR_IO;
    }
    TRY(qn_source_add_file(source, (FileId){info.st_dev, info.st_ino}, err));
    TRY(qn_json_load(&config, path, err));
    const QuernStatus status = take_config(h, config, err);
    json_decref(config);
    if (status) qn_error_prefix(err, path);
    return status;
}

static QuernStatus add_tokenizer(Source *source, const Hyper *h, QuernError *err) {
    TokenizerFiles files = {0};
    TRY(qn_tokenizer_convert(&source->gguf, source->name, h->vocab, &files, err));
    for (size_t i = 0; i < files.count; i++) TRY(qn_source_add_file(source, files.ids[i], err));
    return QUERN_OK;
}

QuernStatus qn_open_checkpoint(Source *source, unsigned flags, QuernError *err) {
    Checkpoint *c = calloc(1, sizeof(Checkpoint));
    if (!c) return FAIL_MEMORY(err);
    c->maker = (Maker){mapped_tensor, read_tensor, free_checkpoint};
    source->maker = &c->maker;

    TRY(read_config(source, &c->hyper, err));
    TRY(qn_safetensors_open(&c->set, source->name, err));
    for (size_t i = 0; i < c->set.n_files; i++)
        TRY(qn_source_add_file(source, c->set.files[i].id, err));
    const QuernStatus status = add_tensors(c, &source->gguf, err);
    if (status) {
        qn_error_prefix(err, source->name);
        return status;
    }
    TRY(qn_hyper_write(&c->hyper, &source->gguf, err));
    TRY(set_file_type(&source->gguf, err));
    return flags & SOURCE_VOCAB ? add_tokenizer(source, &c->hyper, err) : QUERN_OK;
}
