/* Hyper-parameters from a GGUF's keys, and into them. */
#include <string.h>

#include "model/param.h"
#include "model/tower.h"

/* Whether a key is a list with one number for all the layers. */
static bool repeats(const Hyper *h, const GgufKey *key, double *number) {
    if (key->count != (size_t)h->n_layers || !qn_gguf_real(key, 0, number)) return false;
    double other;
    for (size_t i = 1; i < key->count; i++)
        if (!qn_gguf_real(key, i, &other) || other != *number) return false;
    return true;
}

static QuernStatus take_key(Hyper *h, const Param *p, const GgufKey *key, QuernError *err) {
    const char *name = key->name;
    double n_heads; /* llama.cpp's converter lists them for a Granite 4 with no Mamba layers */
    if (p->field == FIELD(n_kv_heads) && repeats(h, key, &n_heads))
        return qn_param_take_number(h, p, name, WHOLE, n_heads, err);
    if (key->is_array) TRY(qn_param_take_length(h, p, name, key->count, err));
    for (size_t i = 0; i < key->count; i++) {
        const int index = key->is_array ? (int)i : WHOLE;
        Text text;
        double number;
        if (qn_gguf_text(key, i, &text))
            TRY(qn_param_take_choice(h, p, name, index, text, err));
        else if (qn_gguf_real(key, i, &number))
            TRY(qn_param_take_number(h, p, name, index, number, err));
        else
            return qn_param_refuse(h, p, name, err);
    }
    return QUERN_OK;
}

static QuernStatus check_agrees(const Hyper *h, const Param *p, const GgufKey *first,
                                const GgufKey *other, QuernError *err) {
    Hyper again = *h;
    TRY(take_key(&again, p, other, err));
    for (int i = 0; i < qn_param_count(h, p); i++)
        if (qn_param_value(&again, p, i) != qn_param_value(h, p, i))
            return FAIL(err, QUERN_ERR_FORMAT, "%s: disagrees with %s", other->name, first->name);
    return QUERN_OK;
}

static QuernStatus read_key(Hyper *h, const Param *p, const Gguf *gguf, QuernError *err) {
    char name[KEY_SIZE];
    const GgufKey *first = NULL;
    for (int i = 0; qn_param_key(name, h, p, i); i++) {
        const GgufKey *key = qn_gguf_key(gguf, name);
        if (!key) continue;
        /* As in llama.cpp, a list of layers overrides an interval. */
        if (first && p->kind != PARAM_LAYERS) TRY(check_agrees(h, p, first, key, err));
        if (first) continue;
        TRY(take_key(h, p, key, err));
        first = key;
    }
    if (first || p->need != KEY_REQUIRED || !qn_param_key(name, h, p, 0)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: the key is missing", name);
}

/* Most files leave the vocabulary's size to be seen from the embeddings. */
static QuernStatus find_vocab(Hyper *h, const Gguf *gguf, QuernError *err) {
    const GgufTensor *embeddings = qn_gguf_tensor(gguf, "token_embd.weight");
    if (!embeddings) return FAIL(err, QUERN_ERR_FORMAT, "token_embd.weight: the tensor is missing");
    const int64_t rows = embeddings->dims[1];
    if (rows < 1 || rows > MAX_VOCAB)
        return FAIL(err, QUERN_ERR_FORMAT, "token_embd.weight: %lld rows is not between 1 and %d",
                    (long long)rows, MAX_VOCAB);
    const GgufKey *tokens = qn_gguf_key(gguf, "tokenizer.ggml.tokens");
    if (tokens && tokens->count != (size_t)rows)
        return FAIL(err, QUERN_ERR_FORMAT, "token_embd.weight: %lld rows for %zu tokens",
                    (long long)rows, tokens->count);
    if (!h->vocab) h->vocab = (int)rows;
    return QUERN_OK;
}

/* A file's block_count includes its multi-token prediction layers. */
static QuernStatus drop_mtp_layers(Hyper *h, const Gguf *gguf, QuernError *err) {
    if (h->family->assists) return QUERN_OK; /* it has no others */
    const Param mtp_layers = {PARAM(n_mtp_layers), MTP_LAYERS_KEY, .max = h->n_layers - 1};
    TRY(read_key(h, &mtp_layers, gguf, err));
    h->n_layers -= h->n_mtp_layers;
    return QUERN_OK;
}

QuernStatus qn_hyper_from_gguf(Hyper *h, const Gguf *gguf, QuernError *err) {
    Text name;
    const Family *family;
    TRY(qn_refuse_vision_file(gguf, err));
    if (qn_gguf_text(qn_gguf_key(gguf, "general.type"), 0, &name) &&
        !text_equal(name, TEXT("model")))
        return FAIL(err, QUERN_ERR_FORMAT, "general.type is '%.*s', not a model",
                    (int)MIN(name.size, 64), name.data);
    if (!qn_gguf_text(qn_gguf_key(gguf, "general.architecture"), 0, &name))
        return FAIL(err, QUERN_ERR_FORMAT, "general.architecture: the key is missing");
    TRY(qn_family_named(&family, name, err));
    return qn_hyper_of_family(h, family, gguf, err);
}

QuernStatus qn_hyper_of_family(Hyper *h, const Family *family, const Gguf *gguf, QuernError *err) {
    qn_hyper_init(h, family);
    for (ParamWalk w = {0}; qn_next_param(h, &w);) TRY(read_key(h, w.param, gguf, err));
    if (!family->tower) {
        TRY(drop_mtp_layers(h, gguf, err));
        TRY(find_vocab(h, gguf, err));
    }
    for (const Trait *const *trait = family->traits; *trait; trait++)
        if ((*trait)->inspect) TRY((*trait)->inspect(h, gguf, err));
    TRY(qn_hyper_settle(h, err));
    return qn_check_unread_keys(h, gguf, err);
}

/* Whether this one number gives all of a row's values. */
static bool stands_for(const Hyper *h, const Param *p, double number) {
    for (int i = 0; i < qn_param_count(h, p); i++) {
        const double value = value_from_number(p, number, i);
        if ((float)qn_param_value(h, p, i) != (float)value) return false;
    }
    return true;
}

/* Finds the one number that llama.cpp wants in place of a list, if there is one. Where it requires
 * a pattern of layers, it wants the list. */
static bool shorten(const Hyper *h, const Param *p, int *number) {
    if (p->kind == PARAM_INTS && !p->length) {
        *number = hyper_int(h, p->field);
    } else if (p->kind == PARAM_LAYERS && p->need != KEY_REQUIRED) {
        int first_false = 0;
        while (first_false < h->n_layers && qn_param_value(h, p, first_false)) first_false++;
        *number = first_false + 1;
    } else {
        return false;
    }
    return stands_for(h, p, *number);
}

static QuernStatus write_key(const Hyper *h, const Param *p, Gguf *gguf, QuernError *err) {
    static const GgufType types[] = {
        [PARAM_INT] = GGUF_U32,       [PARAM_REAL] = GGUF_F32,    [PARAM_BOOL] = GGUF_BOOL,
        [PARAM_CHOICE] = GGUF_STRING, [PARAM_LAYERS] = GGUF_BOOL, [PARAM_INTS] = GGUF_I32,
        [PARAM_REALS] = GGUF_F32};
    char name[KEY_SIZE];
    if (!p->field || !qn_param_key(name, h, p, 0) ||
        (p->need == KEY_RARE && stands_for(h, p, p->fallback)))
        return QUERN_OK;
    int number;
    if (shorten(h, p, &number)) {
        qn_param_key(name, h, p, 1); /* the second spelling, if any, is the number's */
        return qn_gguf_set_u32(gguf, name, number, err);
    }
    GgufKey key = {name, types[p->kind], is_list(p), qn_param_count(h, p),
                   (const char *)h + p->field};
    if (is_list(p) && !p->length) key.count += h->n_mtp_layers;
    Text choice;
    if (p->kind == PARAM_CHOICE) {
        choice = qn_spelling(p->choices, hyper_int(h, p->field));
        key.data = &choice;
    }
    return qn_gguf_set(gguf, key, err);
}

QuernStatus qn_hyper_write(const Hyper *h, Gguf *gguf, QuernError *err) {
    TRY(qn_gguf_set_string(gguf, "general.architecture", h->family->name, err));
    const Tower *tower = h->family->tower;
    TRY(qn_gguf_set_string(gguf, "general.type", tower ? "mmproj" : "model", err));
    if (tower) TRY(qn_gguf_set_string(gguf, PROJECTOR_KEY, tower->projector, err));
    for (ParamWalk w = {0}; qn_next_param(h, &w);) TRY(write_key(h, w.param, gguf, err));
    if (!h->n_mtp_layers) return QUERN_OK;

    char name[KEY_SIZE];
    qn_param_key(name, h, &(Param){.key = "block_count"}, 0);
    TRY(qn_gguf_set_u32(gguf, name, h->n_layers + h->n_mtp_layers, err));
    qn_param_key(name, h, &(Param){.key = MTP_LAYERS_KEY}, 0);
    return qn_gguf_set_u32(gguf, name, h->n_mtp_layers, err);
}
