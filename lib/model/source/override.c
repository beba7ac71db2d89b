#include "model/source/override.h"

#include <math.h>
#include <string.h>

#include "model/family.h"
#include "model/source/maker.h"

/* The row that reads a key, or NULL. */
static const Param *param_of(const Hyper *h, const char *key) {
    char name[KEY_SIZE];
    for (ParamWalk w = {0}; qn_next_param(h, &w);)
        for (int i = 0; qn_param_key(name, h, w.param, i); i++)
            if (!strcmp(name, key)) return w.param;
    return NULL;
}

static QuernStatus replace_key(Gguf *gguf, const Hyper *h, GgufKey key, QuernError *err) {
    const Param *p = param_of(h, key.name);
    char name[KEY_SIZE];
    for (int i = 0; p && qn_param_key(name, h, p, i); i++)
        if (strcmp(name, key.name) != 0) qn_gguf_remove(gguf, name);
    return qn_gguf_set(gguf, key, err);
}

QuernStatus qn_source_override(Source *source, const Gguf *keys, QuernError *err) {
    Gguf *gguf = &source->gguf;
    TRY(qn_gguf_copy_keys(gguf, keys, err));

    /* The keys may be there to mend the file, so only its family is trusted yet. */
    Text name;
    const Family *family;
    if (!qn_gguf_text(qn_gguf_key(gguf, "general.architecture"), 0, &name) ||
        qn_family_named(&family, name, NULL))
        return QUERN_OK; /* loading will say what is wrong */
    Hyper h;
    qn_hyper_init(&h, family);
    for (size_t i = 0; i < keys->n_keys; i++) TRY(replace_key(gguf, &h, keys->keys[i], err));
    return QUERN_OK;
}

static const char *own_key(char name[KEY_SIZE], const Hyper *h, const char *key) {
    qn_param_key(name, h, &(Param){.key = key}, 0);
    return name;
}

static RopeScaling scaling_for(const Hyper *h, const RopeOverride *rope) {
    RopeScaling scaling = h->rope.scaling;
    if (rope->factor && scaling == ROPE_NONE) scaling = ROPE_LINEAR;
    for (RopeScaling i = ROPE_NONE; rope->scaling && i <= ROPE_YARN; i++)
        if (text_equal(qn_spelling(ROPE_SCALINGS, i), text_of(rope->scaling))) scaling = i;
    if (scaling == ROPE_NONE || rope->ramp == RAMP_AS_SCALING) return scaling;
    return rope->ramp == RAMP_ON ? ROPE_YARN : ROPE_LINEAR;
}

/* The length that the model was trained on, before any scaling. */
static int32_t original_context(const Hyper *h, const RopeOverride *rope) {
    if (rope->original_context) return rope->original_context;
    if (h->rope.original_context) return h->rope.original_context;
    const double factor = h->rope.scaling == ROPE_LINEAR ? MAX(h->rope.factor, 1) : 1;
    return (int32_t)ceil(h->context / factor);
}

static QuernStatus write_rope(Gguf *gguf, const Hyper *h, const RopeOverride *rope,
                              QuernError *err) {
    const RopeScaling scaling = scaling_for(h, rope);
    const Text scaling_name = qn_spelling(ROPE_SCALINGS, scaling);
    const int32_t original = original_context(h, rope);
    const double stretched = scaling == ROPE_NONE ? 0 : (double)original * rope->factor;
    const int32_t context = MAX(h->context, (int32_t)MIN(stretched, MAX_TRAINED_CONTEXT));
    const float attn_factor = h->rope.attn_factor * (rope->attn_factor ? rope->attn_factor : 1);
    const GgufKey keys[] = {
        {"context_length", GGUF_U32, .data = &context},
        {"rope.scaling.type", GGUF_STRING, .data = &scaling_name},
        {"rope.scaling.original_context_length", GGUF_U32, .data = &original},
        {"rope.scaling.attn_factor", GGUF_F32, .data = &attn_factor},
        {"rope.freq_base", GGUF_F32, .data = rope->base ? &rope->base : NULL},
        {"rope.scaling.factor", GGUF_F32, .data = rope->factor ? &rope->factor : NULL},
        {"rope.scaling.yarn_beta_fast", GGUF_F32,
         .data = rope->beta_fast ? &rope->beta_fast : NULL},
        {"rope.scaling.yarn_beta_slow", GGUF_F32,
         .data = rope->beta_slow ? &rope->beta_slow : NULL},
    };
    char name[KEY_SIZE];
    for (size_t i = 0; i < COUNT(keys); i++) {
        GgufKey key = keys[i];
        key.name = own_key(name, h, key.name);
        if (key.data) TRY(replace_key(gguf, h, key, err));
    }

    /* These two restate settings that may have changed. */
    qn_gguf_remove(gguf, own_key(name, h, YARN_SCALE_KEY));
    if (!param_of(h, own_key(name, h, "rope.freq_base_swa"))) qn_gguf_remove(gguf, name);
    return QUERN_OK;
}

QuernStatus qn_source_override_rope(Source *source, RopeOverride rope, bool *applies,
                                    QuernError *err) {
    Hyper h;
    const QuernStatus status = qn_hyper_from_gguf(&h, &source->gguf, err);
    if (status) {
        qn_error_prefix(err, source->name);
        return status;
    }
    *applies = h.rope.pairs > 0;
    return *applies ? write_rope(&source->gguf, &h, &rope, err) : QUERN_OK;
}
