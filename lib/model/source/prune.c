/* A model without some of its layers. Much goes by a layer's number besides its tensors' names:
 * lists in the keys, intervals of windows and of attention, shared caches, and Gemma 4's inputs for
 * each layer. */
#include <stdio.h>

#include "model/param.h"
#include "model/source/derived.h"

typedef struct Pruned {
    Derived derived;
    Hyper old;
    int kept[MAX_LAYERS]; /* the old number of each layer that stays */
    int n_kept, n_run;    /* the second leaves out prediction layers */
} Pruned;

/* The new number, or -1. */
static int renumber(const Pruned *p, int old_layer) {
    for (int i = 0; i < p->n_kept; i++)
        if (p->kept[i] == old_layer) return i;
    return -1;
}

/* Tensors */

/* A tensor with fewer columns or rows than its origin has a slice of those for each layer. */
static void read_pruned(const Maker *maker, const GgufTensor *t, size_t index, int64_t first_row,
                        int64_t n_rows, uint8_t *out) {
    const Pruned *p = (const Pruned *)maker;
    const Source *base = p->derived.base;
    const GgufTensor *origin = p->derived.origins[index];
    if (t->size == origin->size) {
        qn_source_read(base, origin, first_row, n_rows, out);
        return;
    }
    const int width = p->old.layer_input.width;
    if (t->dims[0] == origin->dims[0]) {
        for (int64_t row = first_row; row < first_row + n_rows; row++) {
            qn_source_read(base, origin, (int64_t)p->kept[row / width] * width + row % width, 1,
                           out);
            out += type_bytes(t->type, t->dims[0]);
        }
        return;
    }
    const uint8_t *mapped = qn_source_mapped(base, origin);
    const size_t slice = type_bytes(t->type, width), old_row = slice * p->old.n_layers;
    for (int64_t row = first_row; row < first_row + n_rows; row++)
        for (int i = 0; i < p->n_run; i++, out += slice)
            memcpy(out, mapped + row * old_row + p->kept[i] * slice, slice);
    qn_release_behind(mapped, first_row * old_row, n_rows * old_row);
}

static const uint8_t *mapped_pruned(const Maker *maker, const GgufTensor *t, size_t index) {
    const Derived *d = (const Derived *)maker;
    const GgufTensor *origin = d->origins[index];
    return t->size == origin->size ? qn_source_mapped(d->base, origin) : NULL;
}

static QuernStatus narrow_slices(const Pruned *p, GgufTensor *like, const GgufTensor *origin,
                                 QuernError *err) {
    const int width = p->old.layer_input.width;
    if (!strcmp(like->name, "per_layer_model_proj.weight"))
        like->dims[1] = (int64_t)p->n_run * width;
    if (strcmp(like->name, "per_layer_token_embd.weight") != 0) return QUERN_OK;
    like->dims[0] = (int64_t)p->n_run * width;
    if (width % like->type->block_values == 0 && qn_source_mapped(p->derived.base, origin))
        return QUERN_OK;
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: cannot be cut between layers as it is stored",
                 like->name);
    qn_error_hint(err, "start from an f16 or bf16 GGUF file");
    return QUERN_ERR_UNSUPPORTED;
}

static QuernStatus list_tensors(Source *source, const Pruned *p, QuernError *err) {
    const Gguf *base = &p->derived.base->gguf;
    for (const GgufTensor *t = base->tensors; t < base->tensors + base->n_tensors; t++) {
        GgufTensor like = *t;
        const int old_layer = qn_tensor_layer(t->name), layer = renumber(p, old_layer);
        if (old_layer >= 0 && layer < 0) continue;
        if (layer >= 0)
            snprintf(like.name, sizeof(like.name), "blk.%d%s", layer,
                     t->name + 4 + strspn(t->name + 4, "0123456789"));
        TRY(narrow_slices(p, &like, t, err));
        TRY(qn_derive_tensor(source, &like, t, t, err));
    }
    return QUERN_OK;
}

/* Keys */

static QuernStatus set_count(Gguf *gguf, const Pruned *p, const char *ending, int count,
                             QuernError *err) {
    char name[KEY_SIZE];
    snprintf(name, sizeof(name), "%s.%s", p->old.family->name, ending);
    return qn_gguf_set_u32(gguf, name, count, err);
}

/* A layer that shares a cache reads that of the last one of its kind that has its own. */
static QuernStatus prune_sharing(Gguf *gguf, const Pruned *p, QuernError *err) {
    const int first_shared = p->old.n_layers - p->old.n_kv_shared;
    int n_shared = 0;
    for (int i = 0; i < p->n_run; i++) n_shared += p->kept[i] >= first_shared;
    for (int layer = first_shared; n_shared && layer < p->old.n_layers; layer++) {
        Hyper room;
        const int owner = layer - qn_layer_hyper(&p->old, layer, &room)->layers_back;
        if (renumber(p, owner) < 0)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "layer %d: later layers read its KV cache",
                        owner);
    }
    return set_count(gguf, p, "attention.shared_kv_layers", n_shared, err);
}

static QuernStatus prune_list(Gguf *gguf, const Pruned *p, GgufKey key, QuernError *err) {
    Text items[MAX_LAYERS]; /* the widest kind of element */
    const size_t size = qn_gguf_types[key.type].size;
    for (int i = 0; i < p->n_kept; i++)
        memcpy((char *)items + i * size, (const char *)key.data + p->kept[i] * size, size);
    key.data = items;
    key.count = p->n_kept;
    return qn_gguf_set(gguf, key, err);
}

static bool has_interval(const Param *param, const bool *pattern, int n, int interval) {
    for (int i = 0; i < n; i++)
        if (pattern[i] != (value_from_number(param, interval, i) != 0)) return false;
    return true;
}

/* The interval that stands for a pattern, or 0. */
static int find_interval(const Param *param, const bool *pattern, int n) {
    int first_false = 0;
    while (first_false < n && pattern[first_false]) first_false++;
    return has_interval(param, pattern, n, first_false + 1) ? first_false + 1 : 0;
}

static bool has_both_kinds(const bool *pattern, int n) {
    return memchr(pattern, true, n) && memchr(pattern, false, n);
}

/* Which layers slide, or are recurrent. The key's first spelling takes a list, and its last an
 * interval. */
static QuernStatus prune_pattern(Gguf *gguf, const Pruned *p, const Param *param, QuernError *err) {
    const bool *old = (const bool *)((const char *)&p->old + param->field);
    bool pattern[MAX_LAYERS] = {0};
    for (int i = 0; i < p->n_run; i++) pattern[i] = old[p->kept[i]];
    const int interval = find_interval(param, pattern, p->n_run);
    const int old_interval = find_interval(param, old, p->old.n_layers);

    char list_name[KEY_SIZE], interval_name[KEY_SIZE];
    qn_param_key(list_name, &p->old, param, 0);
    const bool has_two_names = qn_param_key(interval_name, &p->old, param, 1);
    /* llama.cpp gives each kind a cache, and aborts if one has no layers. */
    if (param->fallback != 0 && has_both_kinds(old, p->old.n_layers) &&
        !has_both_kinds(pattern, p->n_run))
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: llama.cpp needs a layer of each kind to stay",
                    list_name);

    const GgufKey *key = qn_gguf_key(gguf, list_name);
    /* Where a family has a usual interval and one key, llama.cpp passes over a list in it. */
    const bool takes_list = has_two_names || param->need == KEY_REQUIRED || param->fallback == 0;
    if (!takes_list && old_interval && !interval) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED,
                     "%s: the layers that stay have no regular pattern, which llama.cpp needs",
                     list_name);
        qn_error_hint(err, "prune runs of %d layers, or the last ones", old_interval);
        return QUERN_ERR_UNSUPPORTED;
    }
    if (key && key->is_array && (takes_list || !interval)) return prune_list(gguf, p, *key, err);
    const bool was_list = key && key->is_array;
    if (!was_list && has_interval(param, pattern, p->n_run, old_interval)) return QUERN_OK;
    if (!interval || param->need == KEY_REQUIRED)
        return qn_gguf_set(gguf, (GgufKey){list_name, GGUF_BOOL, true, p->n_kept, pattern}, err);
    qn_gguf_remove(gguf, list_name);
    return qn_gguf_set_u32(gguf, has_two_names ? interval_name : list_name, interval, err);
}

static QuernStatus prune_param(Gguf *gguf, const Pruned *p, const Param *param, QuernError *err) {
    if (!is_list(param) || param->length || !param->key) return QUERN_OK;
    const bool is_unused = param->field == FIELD(slides) && !p->old.window;
    if (param->kind == PARAM_LAYERS && param->field && !is_unused)
        return prune_pattern(gguf, p, param, err);
    char name[KEY_SIZE];
    for (int i = 0; qn_param_key(name, &p->old, param, i); i++) {
        const GgufKey *key = qn_gguf_key(gguf, name);
        if (key && key->is_array) TRY(prune_list(gguf, p, *key, err));
    }
    return QUERN_OK;
}

static QuernStatus prune_keys(Gguf *gguf, const Pruned *p, QuernError *err) {
    TRY(set_count(gguf, p, "block_count", p->n_kept, err));
    if (p->old.n_mtp_layers) TRY(set_count(gguf, p, MTP_LAYERS_KEY, p->n_kept - p->n_run, err));
    if (p->old.experts.n_dense) {
        int n_dense = 0;
        for (int i = 0; i < p->n_kept; i++) n_dense += p->kept[i] < p->old.experts.n_dense;
        TRY(set_count(gguf, p, "leading_dense_block_count", n_dense, err));
    }
    if (p->old.n_kv_shared) TRY(prune_sharing(gguf, p, err));
    for (ParamWalk w = {0}; qn_next_param(&p->old, &w);) TRY(prune_param(gguf, p, w.param, err));
    return QUERN_OK;
}

/* The attention scale of Gemma 3 goes by the depth alone in llama.cpp, whatever a key says. */
static QuernStatus usual_scale(const Gguf *gguf, float *scale, QuernError *err) {
    Gguf keys = {0};
    Hyper h;
    QuernStatus status = qn_gguf_copy_keys(&keys, gguf, err);
    qn_gguf_remove(&keys, "gemma3.attention.scale");
    for (size_t i = 0; i < gguf->n_tensors && !status; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        status = qn_gguf_add_tensor(&keys, t->name, t->type, t->n_dims, t->dims, err);
    }
    if (!status) status = qn_hyper_from_gguf(&h, &keys, err);
    if (!status) *scale = h.attention_scale;
    qn_gguf_close(&keys);
    return status;
}

/* Some families leave settings to be known from the number of layers. */
static QuernStatus check_depth(const Gguf *gguf, const Pruned *p, QuernError *err) {
    Hyper h;
    float scale, old_scale;
    TRY(qn_hyper_from_gguf(&h, gguf, err));
    const int every = h.rwkv.rescale_every;
    for (int i = 0; every && i < p->n_run; i++)
        if (p->kept[i] / every != i / every)
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "rescale_every_n_layers: layer %d has weights scaled for its place, and "
                        "cannot become layer %d",
                        p->kept[i], i);
    for (int i = 0; h.embedding.global_every && i < p->n_run; i++)
        if (h.slides[i] != p->old.slides[p->kept[i]])
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "layer %d: would %s a window; prune runs of %d layers, or the last ones",
                        p->kept[i], h.slides[i] ? "gain" : "lose", h.embedding.global_every);
    TRY(usual_scale(gguf, &scale, err));
    TRY(usual_scale(&p->derived.base->gguf, &old_scale, err));
    if (scale == old_scale && h.rope.factor == p->old.rope.factor) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "a %s model's %s is known from its depth, and would change with %d layers",
                h.family->name, scale == old_scale ? "RoPE scaling" : "attention scale", p->n_run);
}

static QuernStatus check_loads(const Source *source, QuernError *err) {
    Graph graph = {0};
    const QuernStatus status = qn_source_graph(source, &graph, &(ModelInfo){0}, err);
    qn_graph_free(&graph);
    return status;
}

static QuernStatus choose_layers(Pruned *p, const bool *pruned, QuernError *err) {
    if (p->old.t5.n_encoding)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "the layers of an encoder-decoder, or of its encoder, cannot be pruned");
    if (p->old.rwkv.value_rank && pruned[0])
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "layer 0: every later layer mixes in its values");
    const int n_layers = p->old.n_layers + p->old.n_mtp_layers;
    for (int layer = 0; layer < MAX_LAYERS; layer++) {
        if (layer >= n_layers && pruned[layer])
            return FAIL(err, QUERN_ERR_ARGUMENT, "layer %d: the model's layers are 0 to %d", layer,
                        n_layers - 1);
        if (layer >= n_layers || pruned[layer]) continue;
        p->kept[p->n_kept++] = layer;
        p->n_run += layer < p->old.n_layers;
    }
    return p->n_run ? QUERN_OK : FAIL(err, QUERN_ERR_ARGUMENT, "no layer would be left");
}

QuernStatus qn_source_prune(Source **source, const bool *pruned, QuernError *err) {
    TRY(check_loads(*source, err));
    TRY(qn_derive(source, "pruned", sizeof(Pruned), err));
    Pruned *p = (Pruned *)(*source)->maker;
    p->derived.maker.mapped = mapped_pruned;
    p->derived.maker.read = read_pruned;
    TRY(qn_hyper_from_gguf(&p->old, &p->derived.base->gguf, err));
    TRY(choose_layers(p, pruned, err));
    TRY(prune_keys(&(*source)->gguf, p, err));
    TRY(list_tensors(*source, p, err));
    TRY(check_depth(&(*source)->gguf, p, err));
    return check_loads(*source, err);
}
