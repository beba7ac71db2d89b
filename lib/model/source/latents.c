/* Older files of latent attention expand the latent with one matrix, attn_kv_b, which has each
 * head's rows for its key and then those for its value. ik_llama.cpp's have the two halves as well,
 * each as one matrix for all heads. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "model/family.h"
#include "model/source/derived.h"

#define JOINED ".attn_kv_b.weight"

typedef struct Latents {
    Derived derived;
    int64_t n_heads, rank, plain_size, value_size;
} Latents;

static bool is_joined(const GgufTensor *t) {
    return text_ends(text_of(t->name), TEXT(JOINED));
}

static bool is_keys(const GgufTensor *t) {
    return text_ends(text_of(t->name), TEXT(".attn_k_b.weight"));
}

static void put_weight(const WeightType *type, uint8_t *out, float value) {
    const uint16_t half = type->id == TYPE_BF16 ? f32_to_bf16(value) : f32_to_f16(value);
    memcpy(out, type->id == TYPE_F32 ? (const void *)&value : &half, type->block_bytes);
}

/* Gives n rows of a head's attn_k_b, which are columns of attn_kv_b. */
static void read_keys(const Latents *l, const GgufTensor *joined, int64_t head_start,
                      const WeightType *type, int64_t first, int64_t n, uint8_t *out) {
    const Source *base = l->derived.base;
    const WeightType *from = joined->type;
    const uint8_t *mapped = qn_source_mapped(base, joined);
    const int64_t start = first - first % from->block_values;
    const int64_t end = ROUND_UP(first + n, from->block_values);
    for (int64_t col = 0; col < l->plain_size; col++) {
        double stored[MAX_HEAD_SIZE]; /* the widest type */
        float values[MAX_HEAD_SIZE];
        const uint8_t *row = (const uint8_t *)stored;
        if (mapped)
            row = mapped + (head_start + col) * type_bytes(from, l->rank);
        else
            qn_source_read(base, joined, head_start + col, 1, stored);
        qn_decode(from, values + start, row + type_bytes(from, start), end - start);
        for (int64_t i = 0; i < n; i++)
            put_weight(type, out + (i * l->plain_size + col) * type->block_bytes,
                       values[first + i]);
    }
}

static void read_tensor(const Maker *maker, const GgufTensor *t, size_t index, int64_t first_row,
                        int64_t n_rows, uint8_t *out) {
    const Latents *l = (const Latents *)maker;
    const GgufTensor *origin = l->derived.origins[index];
    if (!is_joined(origin)) {
        qn_source_read(l->derived.base, origin, first_row, n_rows, out);
        return;
    }
    for (int64_t row = first_row, n; row < first_row + n_rows; row += n) {
        const int64_t head_start = row / t->dims[1] * (l->plain_size + l->value_size);
        const int64_t first = row % t->dims[1];
        n = MIN(first_row + n_rows - row, t->dims[1] - first);
        if (is_keys(t))
            read_keys(l, origin, head_start, t->type, first, n, out);
        else
            qn_source_read(l->derived.base, origin, head_start + l->plain_size + first, n, out);
        out += n * type_bytes(t->type, t->dims[0]);
    }
}

static const uint8_t *mapped_tensor(const Maker *maker, const GgufTensor *t, size_t index) {
    const Derived *d = (const Derived *)maker;
    (void)t;
    return is_joined(d->origins[index]) ? NULL : qn_source_mapped(d->base, d->origins[index]);
}

/* Takes the file's own half if it has one. The keys' would have to be quantized anew, across the
 * file's blocks, so they are kept in F16 instead. */
static QuernStatus add_half(Source *source, const GgufTensor *joined, bool of_keys,
                            QuernError *err) {
    const Latents *l = (const Latents *)source->maker;
    GgufTensor half = {.type = joined->type,
                       .n_dims = 3,
                       .dims = {of_keys ? l->plain_size : l->rank,
                                of_keys ? l->rank : l->value_size, l->n_heads, 1}};
    snprintf(half.name, sizeof(half.name), "%.*s.attn_%c_b.weight",
             (int)(strlen(joined->name) - strlen(JOINED)), joined->name, of_keys ? 'k' : 'v');
    const GgufTensor *own = qn_gguf_tensor(&l->derived.base->gguf, half.name);
    if (own) {
        TRY(qn_check_shape(own->name, 2, (int64_t[]){own->dims[0], tensor_rows(own)}, 2,
                           (int64_t[]){half.dims[0], tensor_rows(&half)}, err));
        half.type = own->type;
        return qn_derive_tensor(source, &half, own, own, err);
    }
    const int64_t dims[GGUF_MAX_DIMS] = {l->rank, l->n_heads * (l->plain_size + l->value_size), 1,
                                         1};
    const int n_dims = MAX(joined->n_dims, 2);
    TRY(qn_check_shape(joined->name, n_dims, joined->dims, n_dims, dims, err));
    if (!multiplies(joined->type))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: a matrix cannot have type %s", joined->name,
                    joined->type->name);
    if (of_keys && joined->type->unpack) half.type = qn_type(TYPE_F16);
    return qn_derive_tensor(source, &half, joined, joined, err);
}

/* Whether a tensor is a half that add_half() takes. */
static bool has_joined(const Gguf *gguf, const GgufTensor *t) {
    const Text ending = TEXT(".attn_v_b.weight");
    if (!is_keys(t) && !text_ends(text_of(t->name), ending)) return false;
    char name[2 * sizeof(t->name)];
    snprintf(name, sizeof(name), "%.*s" JOINED, (int)(strlen(t->name) - ending.size), t->name);
    return qn_gguf_tensor(gguf, name);
}

static QuernStatus add_tensors(Source *source, const Gguf *base, QuernError *err) {
    for (const GgufTensor *t = base->tensors; t < base->tensors + base->n_tensors; t++) {
        if (is_joined(t)) {
            TRY(add_half(source, t, true, err));
            TRY(add_half(source, t, false, err));
        } else if (!has_joined(base, t)) {
            TRY(qn_derive_tensor(source, t, t, t, err));
        }
    }
    return QUERN_OK;
}

QuernStatus qn_refuse_joined_latents(const Gguf *gguf, QuernError *err) {
    if (!qn_gguf_tensor(gguf, "blk.0" JOINED)) return QUERN_OK;
    qn_error_set(
        err, QUERN_ERR_UNSUPPORTED,
        "blk.0" JOINED
        ": a file with this tensor can be run and quantized, but not calibrated, merged or pruned");
    qn_error_hint(err, "convert the checkpoint again with quern-convert");
    return QUERN_ERR_UNSUPPORTED;
}

QuernStatus qn_source_split_latents(Source **source, QuernError *err) {
    const Source *base = *source;
    Hyper h;
    /* Loading will report what is wrong with the keys. */
    if (!qn_gguf_tensor(&base->gguf, "blk.0" JOINED) || qn_hyper_from_gguf(&h, &base->gguf, NULL) ||
        !h.latent.rank)
        return QUERN_OK;
    TRY(qn_derive(source, "", sizeof(Latents), err));
    (*source)->name[strlen(base->name)] = '\0'; /* to the user it is the same model */
    Latents *l = (Latents *)(*source)->maker;
    *l = (Latents){l->derived, h.n_heads, h.latent.rank, h.latent.plain_size, h.latent.value_size};
    l->derived.maker.mapped = mapped_tensor;
    l->derived.maker.read = read_tensor;
    const QuernStatus status = add_tensors(*source, &base->gguf, err);
    if (status) qn_error_prefix(err, base->name);
    return status;
}
