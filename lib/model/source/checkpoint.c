/* A Hugging Face folder, seen as the GGUF that it converts to. Opening it only matches tensors to
 * the family's rows. */
#include "model/source/checkpoint.h"

#include <assert.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "format/json.h"
#include "model/param.h"
#include "model/source/maker.h"
#include "model/source/origin.h"
#include "model/tower.h"
#include "quant/presets.h"
#include "tokenizer/convert/convert.h"

typedef struct Checkpoint {
    Maker maker;
    Hyper hyper;
    Safetensors set;
    Fp8Config fp8;
    const WeightType *fp8_type; /* what FP8 matrices become */
    bool *claimed;              /* for each of the set's tensors */
    Origin *origins;
    size_t n_origins;
    unsigned flags; /* SourceFlags */
    int n_declared; /* prediction layers, by config.json */
    bool has_head;
    QuernError head_fault;
} Checkpoint;

static const uint8_t *mapped_tensor(const Maker *maker, const GgufTensor *t, size_t index) {
    return qn_origin_mapped(&((const Checkpoint *)maker)->origins[index], t);
}

static void read_tensor(const Maker *maker, const GgufTensor *t, size_t index, int64_t first_row,
                        int64_t n_rows, uint8_t *out) {
    const Checkpoint *c = (const Checkpoint *)maker;
    qn_origin_read(&c->origins[index], &c->hyper, t, first_row, n_rows, out);
}

static void drop_origins(Checkpoint *c, size_t n_kept) {
    for (; c->n_origins > n_kept; c->n_origins--) {
        Origin *o = &c->origins[c->n_origins - 1];
        free(o->pieces);
        free(o->fp8);
        free(o->computed);
    }
}

static void free_checkpoint(Maker *maker) {
    Checkpoint *c = (Checkpoint *)maker;
    drop_origins(c, 0);
    qn_safetensors_close(&c->set);
    free(c->claimed);
    free(c->origins);
    free(c);
}

/* Finding tensors by name */

static const SafeTensor *claim_named(Checkpoint *c, const char *name) {
    const SafeTensor *t = NULL;
    Text prefix;
    for (int i = 0; !t && (prefix = qn_spelling(c->hyper.family->prefix, i)).data; i++) {
        char whole[2 * CHECKPOINT_NAME_SIZE];
        snprintf(whole, sizeof(whole), "%.*s%s", (int)prefix.size, prefix.data, name);
        t = qn_safetensors_find(&c->set, whole);
    }
    if (!t) t = qn_safetensors_find(&c->set, name);
    if (t) c->claimed[t - c->set.tensors] = true;
    return t;
}

/* What may follow a row's name: the usual ending, and then an older one. */
typedef const char *const Endings[2][2];
static Endings weight_endings = {{".weight", ""}, {".gamma", ".weight"}};
static Endings bias_endings = {{".bias", "_bias"}, {".beta", ".bias"}};
static Endings code_endings = {{"_blocks", "_blocks"}}, scale_endings = {{"_scales", "_scales"}};

static const SafeTensor *claim(Checkpoint *c, Text pattern, int layer, int expert,
                               Endings endings) {
    const SafeTensor *t = NULL;
    for (int i = 0; !t && i < 2 && endings[i][0]; i++) {
        char name[CHECKPOINT_NAME_SIZE];
        qn_spell_name(name, sizeof(name), pattern, layer, expert, endings[i]);
        t = claim_named(c, name);
        if (t || !c->has_head || layer != c->hyper.n_layers) continue;
        const int used = snprintf(name, sizeof(name), "mtp."); /* whose layers count from 0 */
        qn_spell_name(name + used, sizeof(name) - used, pattern, 0, expert, endings[i]);
        t = claim_named(c, name);
    }
    return t;
}

static QuernStatus refuse_missing(Text pattern, int layer, int expert, Endings endings,
                                  QuernError *err) {
    char name[CHECKPOINT_NAME_SIZE];
    qn_spell_name(name, sizeof(name), pattern, layer, expert, endings[0]);
    return FAIL(err, QUERN_ERR_FORMAT, "%s: the tensor is missing", name);
}

static int n_experts_of(const Hyper *h, const TensorRow *row) {
    const Field last = row->dims[3] ? row->dims[3] : row->dims[2];
    return last && !(row->flags & KERNEL) ? hyper_int(h, last) : 1;
}

/* Fills in the pieces of the first spelling that the checkpoint has, if it has any. */
static QuernStatus claim_pieces(Checkpoint *c, const Slot *slot, Origin *o, QuernError *err) {
    const char *const(*endings)[2] = slot->is_bias ? bias_endings : weight_endings;
    const int layer = slot->stored_layer;
    Text name;
    for (int i = 0; (name = qn_spelling(slot->row->checkpoint_name, i)).data; i++) {
        o->pieces[0] = claim(c, name, layer, 0, endings);
        /* MXFP4 experts have codes and scales apart. */
        if (!o->pieces[0] && slot->n_dims == 3 && !(o->flags & BY_HEADS)) {
            o->pieces[0] = claim(c, name, layer, 0, code_endings);
            if (!o->pieces[0]) continue;
            o->scales = claim(c, name, layer, 0, scale_endings);
            if (!o->scales) return refuse_missing(name, layer, 0, scale_endings, err);
        }
        if (!o->pieces[0]) continue;
        o->n_pieces = 1;
        if (o->flags & BARE_TRANSPOSED && text_ends(name, TEXT("$"))) o->flags |= TRANSPOSED;
        if (!memchr(name.data, '@', name.size) && !memchr(name.data, '{', name.size))
            return QUERN_OK;
        o->flags &= ~(FIRST_OF_TWO | SECOND_OF_TWO | BY_TURNS);
        for (; o->n_pieces < n_experts_of(&c->hyper, slot->row); o->n_pieces++)
            if (!(o->pieces[o->n_pieces] = claim(c, name, layer, o->n_pieces, endings)))
                return refuse_missing(name, layer, o->n_pieces, endings, err);
        return QUERN_OK;
    }
    return QUERN_OK;
}

static const SafeTensor *claim_weight(Checkpoint *c, Role role) {
    for (Slot slot = {0}; qn_next_slot(&c->hyper, &slot) && slot.layer < 0;) {
        if (slot.row->role != role) continue;
        const SafeTensor *found = NULL;
        (void)claim_pieces(c, &slot, &(Origin){.pieces = &found}, NULL); /* one piece cannot fail */
        return found;
    }
    return NULL;
}

static bool same_tensor(const SafeTensor *a, const SafeTensor *b) {
    if (!a->type || a->type != b->type || a->size != b->size) return false;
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
static const SafeTensor *tie(Checkpoint *c, const Slot *slot, const SafeTensor *stored) {
    if (slot->row->role == TOKEN_EMBD) return stored ? stored : claim_weight(c, OUTPUT);
    const SafeTensor *embeddings = claim_weight(c, TOKEN_EMBD);
    if (!slot->optional) return stored ? stored : embeddings;
    return stored && embeddings && !same_tensor(embeddings, stored) ? stored : NULL;
}

static bool needs_no_output(const Embedding *e) {
    return e->headless || (e->pooling != POOLING_DECLARED && e->pooling != POOLING_RANK);
}

static QuernStatus find_pieces(Checkpoint *c, const Slot *slot, Origin *o, QuernError *err) {
    const bool is_output = slot->row->role == OUTPUT && !slot->is_bias;
    TRY(claim_pieces(c, slot, o, err));
    if (c->hyper.config.tied && (is_output || slot->row->role == TOKEN_EMBD)) {
        o->pieces[0] = tie(c, slot, o->pieces[0]);
        o->n_pieces = o->pieces[0] != NULL;
    } else if (is_output && !o->n_pieces && needs_no_output(&c->hyper.embedding)) {
        c->hyper.embedding.headless = true;
    } else if (is_output && !o->n_pieces) {
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: the tensor is missing, and tie_word_embeddings is not set",
                    slot->checkpoint_name);
    }
    if (o->n_pieces || slot->optional) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: the tensor is missing", slot->checkpoint_name);
}

/* Checking their shapes */

typedef struct Dims {
    int count;
    int64_t sizes[SAFE_MAX_DIMS];
} Dims;

static void add_dim(Dims *dims, int64_t size) {
    assert(dims->count < SAFE_MAX_DIMS);
    dims->sizes[dims->count++] = size;
}

/* Dimensions of one, as a convolution has, do not count. */
static QuernStatus check_dims(const SafeTensor *t, Dims wanted, QuernError *err) {
    int i = 0, j = 0;
    for (;; i++, j++) {
        while (i < t->n_dims && t->shape[i] == 1) i++;
        while (j < wanted.count && wanted.sizes[j] == 1) j++;
        if (i == t->n_dims || j == wanted.count || t->shape[i] != wanted.sizes[j]) break;
    }
    if (i == t->n_dims && j == wanted.count) return QUERN_OK;
    return qn_check_shape(t->name, t->n_dims, t->shape, wanted.count, wanted.sizes, err);
}

static QuernStatus check_bytes(const SafeTensor *t, Dims wanted, QuernError *err) {
    TRY(check_dims(t, wanted, err));
    size_t size = 1;
    for (int i = 0; i < wanted.count; i++) size *= wanted.sizes[i];
    if (!strcmp(t->dtype, "U8") && t->size == size) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: has %zu bytes of %s, but MXFP4 needs %zu of U8",
                t->name, t->size, t->dtype, size);
}

static QuernStatus check_mxfp4(const Origin *o, Dims dims, QuernError *err) {
    if (o->cols % SPAN || o->n_pieces > 1)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: MXFP4 needs stacked rows that divide into %d values", o->pieces[0]->name,
                    SPAN);
    add_dim(&dims, o->stored_rows);
    add_dim(&dims, o->cols / SPAN);
    TRY(check_bytes(o->scales, dims, err));
    add_dim(&dims, SPAN / 2);
    return check_bytes(o->pieces[0], dims, err);
}

static QuernStatus check_pieces(const Origin *o, bool is_vector, int n_experts, QuernError *err) {
    Dims dims = {0};
    const int n_joined = o->flags & BY_HEADS ? n_experts : 1;
    if (o->n_pieces < n_experts / n_joined) add_dim(&dims, n_experts);
    if (o->scales) return check_mxfp4(o, dims, err);
    if (o->flags & FLAT) {
        add_dim(&dims, o->stored_rows * o->cols);
    } else if (o->flags & IN_ROWS && o->pieces[0]->n_dims == 2 && o->pieces[0]->shape[1]) {
        const int64_t length = o->pieces[0]->shape[1];
        add_dim(&dims, o->rows % length ? o->rows : o->rows / length);
        add_dim(&dims, o->rows % length ? 1 : length);
    } else {
        add_dim(&dims, n_joined * (o->flags & TRANSPOSED ? o->stored_cols : o->stored_rows));
        if (!is_vector) add_dim(&dims, o->flags & TRANSPOSED ? o->stored_rows : o->cols);
    }
    for (int i = 0; i < o->n_pieces; i++) {
        if (!o->fp8 || !o->fp8[i].codes) TRY(qn_safetensors_usable(o->pieces[i], err));
        TRY(check_dims(o->pieces[i], dims, err));
    }
    return QUERN_OK;
}

static bool is_transposed_stack(const Origin *o) {
    const SafeTensor *t = o->pieces[0];
    return o->flags & MAYBE_TRANSPOSED && t->n_dims == 3 && t->shape[2] != o->cols;
}

/* Also finds how many rows are stored. */
static QuernStatus check_kernel(Origin *o, const Hyper *h, const Slot *slot, QuernError *err) {
    const Field *stored = o->row->stored_dims;
    Dims dims = {0};
    for (int i = COUNT(o->row->stored_dims); i--;)
        if (stored[i]) add_dim(&dims, hyper_int(h, stored[i]));
    for (int i = slot->n_dims; !*stored && i--;) add_dim(&dims, slot->dims[i]);
    int64_t n_values = 1;
    for (int i = 0; i < dims.count; i++) n_values *= dims.sizes[i];
    o->stored_rows = n_values / o->cols;
    TRY(qn_safetensors_usable(o->pieces[0], err));
    return check_dims(o->pieces[0], dims, err);
}

static QuernStatus claim_fp8_scales(Checkpoint *c, Origin *o, QuernError *err) {
    for (int i = 0; c->fp8.enabled && i < o->n_pieces; i++) {
        if (!qn_is_fp8(o->pieces[i])) continue;
        if (!o->fp8 && !(o->fp8 = calloc(o->n_pieces, sizeof(*o->fp8)))) return FAIL_MEMORY(err);
        TRY(qn_fp8_open(&o->fp8[i], &c->fp8, &c->set, o->pieces[i], err));
        c->claimed[o->fp8[i].scales - c->set.tensors] = true;
    }
    return QUERN_OK;
}

static const WeightType *converted_type(const Checkpoint *c, const Origin *o, bool is_vector) {
    if (o->scales) return qn_type(TYPE_MXFP4);
    bool widened = is_vector || o->flags & KEEP_F32;
    widened |= o->flags & RESCALED && o->pieces[0]->type == qn_type(TYPE_F16); /* or bits go */
    for (int i = 1; i < o->n_pieces; i++) widened |= o->pieces[i]->type != o->pieces[0]->type;
    if (widened) return qn_type(TYPE_F32);
    return o->fp8 ? c->fp8_type : o->pieces[0]->type;
}

/* Matching tensors to rows. An origin is counted as soon as it owns memory. */

static QuernStatus add_stored(Checkpoint *c, Gguf *gguf, const Slot *slot, QuernError *err) {
    const TensorRow *row = slot->row;
    const bool is_vector = slot->is_bias || !row->dims[1];
    const int n_experts = n_experts_of(&c->hyper, row);
    Origin *o = &c->origins[c->n_origins++];
    *o = (Origin){.row = row, .pieces = calloc(n_experts, sizeof(*o->pieces)), .flags = row->flags};
    if (!o->pieces) return FAIL_MEMORY(err);
    if (is_vector) o->flags &= ~TRANSPOSED;
    if (slot->is_bias || !c->hyper.family->gains_from_zero) o->flags &= ~GAIN;
    o->factor = qn_origin_factor(&c->hyper, slot);
    if (o->factor == 1) o->flags &= ~RESCALED;
    TRY(find_pieces(c, slot, o, err));
    if (!o->n_pieces) {
        free(c->origins[--c->n_origins].pieces);
        return QUERN_OK;
    }
    o->cols = is_vector ? 1 : slot->dims[0];
    o->rows = slot->dims[is_vector ? 0 : 1];
    if (o->flags & KERNEL) o->rows *= slot->dims[2] * slot->dims[3];
    if (o->flags & VALUES_MOVE) {
        o->rows *= o->cols;
        o->cols = 1;
    }
    o->stored_cols = o->cols;
    o->stored_rows = o->rows;
    if (is_transposed_stack(o)) o->flags |= TRANSPOSED;
    if (row->stored_rows)
        *(o->flags & TRANSPOSED ? &o->stored_cols : &o->stored_rows) =
            hyper_int(&c->hyper, row->stored_rows);
    if (o->flags & (FIRST_OF_TWO | SECOND_OF_TWO)) o->stored_rows *= 2;
    TRY(claim_fp8_scales(c, o, err));
    TRY(o->flags & KERNEL ? check_kernel(o, &c->hyper, slot, err)
                          : check_pieces(o, is_vector, n_experts, err));
    return qn_gguf_add_tensor(gguf, slot->name, converted_type(c, o, is_vector), slot->n_dims,
                              slot->dims, err);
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

/* For a key that the checkpoint holds as a tensor in each layer. */
static QuernStatus read_scalars(Checkpoint *c, const Param *p, QuernError *err) {
    const Text name = qn_spelling(p->config, 0);
    for (int layer = 0; layer < c->hyper.n_layers; layer++) {
        const SafeTensor *t = claim(c, name, layer, 0, weight_endings);
        if (!t) return refuse_missing(name, layer, 0, weight_endings, err);
        TRY(qn_safetensors_usable(t, err));
        TRY(check_dims(t, (Dims){1, {1}}, err));
        float value;
        qn_decode(t->type, &value, t->data, 1);
        TRY(qn_param_take_number(&c->hyper, p, t->name, layer, value, err));
    }
    return QUERN_OK;
}

bool qn_checkpoint_ignores(const Family *family, const char *name) {
    for (const char *const *ending = family->ignored; *ending; ending++) {
        char pattern[CHECKPOINT_NAME_SIZE];
        snprintf(pattern, sizeof(pattern), "*%s", *ending);
        if (!fnmatch(pattern, name, 0)) return true;
    }
    return false;
}

/* Some checkpoints number their multi-token prediction layers on from the others. */
static bool in_mtp_layer(const Checkpoint *c, const char *name) {
    const int first = c->hyper.n_layers;
    const char *layers = strstr(name, "layers.");
    const long layer = layers ? strtol(layers + strlen("layers."), NULL, 10) : -1;
    return layer >= first && layer < first + MAX(c->n_declared, c->has_head);
}

/* The prediction head. Its tensors tell whether there is one, since config.json may declare a head
 * that was dropped, as by fine-tuning, or say nothing of one that is there. */

static bool find_head(Checkpoint *c) {
    Hyper h = c->hyper;
    const SafeTensor *found = NULL;
    h.n_mtp_layers = h.n_layers < MAX_LAYERS;
    for (Slot slot = {0}; qn_next_mtp_slot(&h, &slot);)
        if (slot.row->role == MTP_IN) /* one piece cannot fail */
            (void)claim_pieces(c, &slot, &(Origin){.pieces = &found}, NULL);
    return found;
}

static QuernStatus add_head_slots(Checkpoint *c, Gguf *gguf, QuernError *err) {
    for (Slot slot = {0}; qn_next_mtp_slot(&c->hyper, &slot);) TRY(add_stored(c, gguf, &slot, err));
    return QUERN_OK;
}

/* A model works without its head, so one that is not whole is left out. */
static QuernStatus add_head(Checkpoint *c, Gguf *gguf, QuernError *err) {
    if (c->flags & SOURCE_HEAD_ONLY) return add_head_slots(c, gguf, err);
    const size_t n_origins = c->n_origins;
    Gguf trial = {0};
    const QuernStatus status = add_head_slots(c, &trial, &c->head_fault);
    qn_gguf_close(&trial);
    drop_origins(c, n_origins);
    if (status == QUERN_ERR_MEMORY) return FAIL_MEMORY(err);
    if (status) c->hyper.n_mtp_layers = 0;
    return add_head_slots(c, gguf, err);
}

static QuernStatus add_tensors(Checkpoint *c, Gguf *gguf, QuernError *err) {
    const Hyper *h = &c->hyper;
    const bool head_only = c->flags & SOURCE_HEAD_ONLY && !h->family->assists;
    c->claimed = calloc(c->set.n_tensors + 1, sizeof(bool));
    if (!c->claimed) return FAIL_MEMORY(err);
    c->has_head = find_head(c);
    if (head_only && !c->has_head) return FAIL(err, QUERN_ERR_FORMAT, "has no prediction head");
    c->hyper.n_mtp_layers = c->has_head && c->flags & (SOURCE_HEAD | SOURCE_HEAD_ONLY);

    size_t n_slots = 0;
    for (Slot slot = {0}; qn_next_slot(h, &slot);) n_slots++;
    for (Slot slot = {0}; qn_next_mtp_slot(h, &slot);) n_slots++;
    c->origins = calloc(n_slots + 1, sizeof(Origin));
    if (!c->origins) return FAIL_MEMORY(err);

    for (Slot slot = {0}; qn_next_slot(h, &slot) && !(head_only && slot.layer >= 0);)
        TRY((slot.row->compute ? add_computed : add_stored)(c, gguf, &slot, err));
    TRY(add_head(c, gguf, err));
    if (head_only) return QUERN_OK;
    for (ParamWalk w = {0}; qn_next_param(h, &w);)
        if (w.param->config && strchr(w.param->config, '#')) TRY(read_scalars(c, w.param, err));
    for (size_t i = 0; i < c->set.n_tensors; i++) {
        const char *name = c->set.tensors[i].name;
        if (c->claimed[i] || (c->fp8.enabled && qn_is_activation_scale(name))) continue;
        if (!qn_checkpoint_ignores(h->family, name) && !in_mtp_layer(c, name))
            return qn_refuse_tensor(h, name, err);
    }
    return QUERN_OK;
}

/* The keys */

/* Names the type that most of the weights have. */
static QuernStatus set_file_type(Gguf *gguf, QuernError *err) {
    size_t counts[N_TYPE_IDS] = {0};
    const WeightType *most = qn_type(TYPE_F32);
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        counts[t->type->id] += t->dims[0] * tensor_rows(t);
        if (counts[t->type->id] > counts[most->id]) most = t->type;
    }
    const Preset *preset = qn_preset_named(counts[TYPE_MXFP4] ? "MXFP4_MOE" : most->name);
    TRY(qn_gguf_set_u32(gguf, "general.quantization_version", 2, err));
    return qn_gguf_set_u32(gguf, "general.file_type", preset->id, err);
}

QuernStatus qn_source_json(Source *source, const char *name, json_t **json, QuernError *err) {
    char path[PATH_MAX];
    FileId id;
    *json = NULL;
    TRY(qn_path(path, err, "%s/%s", source->name, name));
    if (qn_file_id(&id, path)) TRY(qn_source_add_file(source, id, err));
    return qn_json_load_optional(json, source->name, name, err);
}

static QuernStatus take_config(Source *source, Checkpoint *c, json_t *config, const char *path,
                               QuernError *err) {
    const Family *family;
    const ModelType *type;
    if (!qn_family_of_config(&family, &type, config, NULL))
        TRY((family->gather ? family->gather : qn_gather_pooled)(config, source, err));
    QuernStatus status = qn_fp8_take_config(&c->fp8, config, err);
    if (!status) status = qn_hyper_from_config(&c->hyper, config, err);
    if (status) qn_error_prefix(err, path);
    return status;
}

/* Its settings come from several files, so a fault is put down to the folder. */
static QuernStatus take_tower_config(Source *source, Checkpoint *c, json_t *config,
                                     QuernError *err) {
    const Family *family;
    const ModelType *type;
    QuernStatus status = qn_tower_of_config(&family, &type, config, err);
    if (!status) TRY(qn_gather_processor(config, source, err));
    if (!status) status = qn_fp8_take_config(&c->fp8, config, err);
    if (!status) status = qn_hyper_of_type(&c->hyper, family, type, config, err);
    if (status) qn_error_prefix(err, source->name);
    return status;
}

static QuernStatus read_config(Source *source, Checkpoint *c, bool with_weights, QuernError *err) {
    char path[PATH_MAX + 16];
    struct stat info;
    json_t *config;
    snprintf(path, sizeof(path), "%s/config.json", source->name);
    if (stat(path, &info)) {
        qn_error_set_errno(err, "%s", path);
        qn_error_hint(err, "a checkpoint folder holds config.json and *.safetensors");
        return QUERN_ERR_IO;
    }
    TRY(qn_source_add_file(source, file_id_of(&info), err));
    TRY(qn_json_load(&config, path, err));
    if (!with_weights) { /* then it is all one how they are stored */
        json_object_del(config, "quantization_config");
        json_object_del(json_object_get(config, "text_config"), "quantization_config");
    }
    const QuernStatus status = c->flags & SOURCE_VISION ? take_tower_config(source, c, config, err)
                                                        : take_config(source, c, config, path, err);
    json_decref(config);
    return status;
}

static QuernStatus add_tokenizer(Source *source, const Hyper *h, QuernError *err) {
    TokenizerFiles files = {0};
    TRY(qn_tokenizer_convert(&source->gguf, source->name, h->vocab, &files, err));
    for (size_t i = 0; i < files.count; i++) TRY(qn_source_add_file(source, files.ids[i], err));
    return QUERN_OK;
}

static QuernStatus open_weights(Source *source, Checkpoint *c, QuernError *err) {
    TRY(qn_safetensors_open(&c->set, source->name, err));
    for (int i = 0; i < MAX_DENSE && c->hyper.embedding.dense[i].out; i++)
        TRY(qn_safetensors_add_module(&c->set, source->name, i ? "3_Dense" : "2_Dense", err));
    for (size_t i = 0; i < c->set.n_files; i++)
        TRY(qn_source_add_file(source, c->set.files[i].id, err));
    const QuernStatus status = add_tensors(c, &source->gguf, err);
    if (status) qn_error_prefix(err, source->name);
    return status;
}

static QuernStatus open_folder(Source *source, unsigned flags, bool with_weights, QuernError *err) {
    Checkpoint *c = calloc(1, sizeof(Checkpoint));
    if (!c) return FAIL_MEMORY(err);
    c->maker = (Maker){mapped_tensor, read_tensor, free_checkpoint};
    c->flags = flags;
    source->maker = &c->maker;

    c->fp8_type = qn_type(flags & SOURCE_VOCAB ? TYPE_F32 : TYPE_BF16);
    TRY(read_config(source, c, with_weights, err));
    c->n_declared = c->hyper.n_mtp_layers;
    c->hyper.n_mtp_layers = 0;
    if (flags & SOURCE_FUSED_SSM) c->hyper.ssm.fused = true;
    if (with_weights) TRY(open_weights(source, c, err));
    TRY(qn_hyper_write(&c->hyper, &source->gguf, err));
    TRY(set_file_type(&source->gguf, err));
    if (flags & SOURCE_VISION) return QUERN_OK;
    const bool generates = !qn_source_need_decoder(source, NULL);
    if (generates) TRY(qn_convert_sampling(source, c->hyper.context, err));
    return flags & SOURCE_VOCAB ? add_tokenizer(source, &c->hyper, err) : QUERN_OK;
}

QuernStatus qn_open_checkpoint(Source *source, unsigned flags, QuernError *err) {
    return open_folder(source, flags, true, err);
}

QuernStatus qn_source_settings(Source **source, const char *folder, unsigned flags,
                               QuernError *err) {
    TRY(qn_source_new(source, folder, err));
    return qn_source_finish(source, open_folder(*source, flags, false, err));
}

const Hyper *qn_checkpoint_hyper(const Source *source) {
    const Maker *maker = source->maker;
    return maker && maker->free == free_checkpoint ? &((const Checkpoint *)maker)->hyper : NULL;
}

bool qn_checkpoint_has_head(const Source *source) {
    return qn_checkpoint_hyper(source) && ((const Checkpoint *)source->maker)->has_head;
}

const char *qn_checkpoint_head_fault(const Source *source) {
    if (!qn_checkpoint_has_head(source)) return NULL;
    const QuernError *fault = &((const Checkpoint *)source->maker)->head_fault;
    return fault->status ? fault->message : NULL;
}

bool qn_checkpoint_is_fp8(const Source *source, const GgufTensor *tensor) {
    if (!qn_checkpoint_hyper(source)) return false;
    const Origin *o = &((const Checkpoint *)source->maker)->origins[tensor - source->gguf.tensors];
    if (!o->fp8 || tensor->n_dims < 2 || o->flags & KEEP_F32) return false;
    for (int i = 0; i < o->n_pieces; i++)
        if (!o->fp8[i].codes) return false;
    return true;
}
