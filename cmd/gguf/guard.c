/* Whether a file that was of use before an edit still is. */
#include <fnmatch.h>
#include <stdio.h>

#include "commands.h"
#include "jinja/template.h"
#include "tokenizer/vocab.h"

static QuernStatus load_graph(const Source *source, QuernError *err) {
    Graph graph = {0};
    const QuernStatus status = qn_source_graph(source, &graph, &(ModelInfo){0}, err);
    qn_graph_free(&graph);
    return status;
}

static QuernStatus load_vocab(const Source *source, QuernError *err) {
    QuernVocab *vocab = NULL;
    TRY(qn_vocab_load(&vocab, qn_source_gguf(source), err));
    quern_vocab_close(vocab);
    return QUERN_OK;
}

typedef QuernStatus Loader(const Source *source, QuernError *err);

/* What loaded before must load after. */
static QuernStatus compare_loads(Loader *load, const Source *before, const Source *after,
                                 bool *loaded, QuernError *err) {
    const QuernStatus status = load(before, err);
    *loaded = !status;
    if (status) return status == QUERN_ERR_MEMORY ? status : QUERN_OK;
    return load(after, err);
}

static bool same_value(const GgufKey *a, const GgufKey *b) {
    if (!a || !b || a->type != b->type || a->is_array != b->is_array || a->count != b->count)
        return false;
    if (a->type != GGUF_STRING)
        return !memcmp(a->data, b->data, a->count * qn_gguf_types[a->type].size);
    Text x, y;
    for (size_t i = 0; qn_gguf_text(a, i, &x) && qn_gguf_text(b, i, &y); i++)
        if (!text_equal(x, y)) return false;
    return true;
}

static QuernStatus check_template(const GgufKey *key, QuernError *err) {
    Text text;
    Template *compiled;
    if (key->is_array || !qn_gguf_text(key, 0, &text))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is not a string", key->name);
    const QuernStatus status = qn_template_compile(&compiled, text, err);
    if (status)
        qn_error_prefix(err, key->name);
    else
        qn_template_free(compiled);
    return status;
}

static QuernStatus check_templates(const Gguf *old, const Gguf *new, QuernError *err) {
    for (const GgufKey *key = new->keys; key < new->keys + new->n_keys; key++) {
        const bool is_template = !strcmp(key->name, "tokenizer.chat_template") ||
                                 !fnmatch("tokenizer.chat_template.*", key->name, 0);
        if (is_template && !same_value(key, qn_gguf_key(old, key->name)))
            TRY(check_template(key, err));
    }
    return QUERN_OK;
}

/* As opposed to the keys that only describe a file. */
static bool is_for_loaders(const Gguf *gguf, const char *name) {
    Text family = TEXT("");
    qn_gguf_text(qn_gguf_key(gguf, "general.architecture"), 0, &family);
    const Text prefix = {name, strcspn(name, ".")};
    return text_equal(prefix, family) || text_equal(prefix, TEXT("adapter")) ||
           text_equal(prefix, TEXT("imatrix")) || !fnmatch("tokenizer.ggml.*", name, 0) ||
           !strcmp(name, "general.architecture") || !strcmp(name, "general.type");
}

/* quern takes a number in any type, but llama.cpp in one only. And of a file that quern cannot
 * load, nothing says which of its keys it can do without. */
static QuernStatus check_old_keys(const Gguf *old, const Gguf *new, bool is_known,
                                  QuernError *err) {
    for (const GgufKey *key = old->keys; key < old->keys + old->n_keys; key++) {
        const GgufKey *now = qn_gguf_key(new, key->name);
        if (!is_for_loaders(old, key->name) || same_value(key, now)) continue;
        if (now && now->type != key->type)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: llama.cpp expects the type %s", key->name,
                        qn_gguf_types[key->type].name);
        if (!is_known && (!now || text_starts(text_of(key->name), TEXT("general."))))
            return FAIL(err, QUERN_ERR_FORMAT, "%s: the file's loader may depend on this key",
                        key->name);
    }
    return QUERN_OK;
}

static QuernStatus find_damage(const Source *before, const Source *after, QuernError *err) {
    const Gguf *old = qn_source_gguf(before), *new = qn_source_gguf(after);
    bool is_known, has_vocab;
    TRY(compare_loads(load_graph, before, after, &is_known, err));
    TRY(compare_loads(load_vocab, before, after, &has_vocab, err));
    TRY(check_templates(old, new, err));
    return check_old_keys(old, new, is_known, err);
}

QuernStatus check_still_loads(const Source *before, const Source *after, QuernError *err) {
    const QuernStatus status = find_damage(before, after, err);
    if (!status || status == QUERN_ERR_MEMORY) return status;
    qn_error_prefix(err, "the edit could leave the file unusable");
    qn_error_hint(err, "nothing was changed; --force makes the edit anyway");
    return err->status = QUERN_ERR_FORMAT;
}
