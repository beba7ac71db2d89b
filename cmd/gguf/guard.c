/* Whether a file that was of use before an edit still is. */
#include <fnmatch.h>
#include <stdio.h>

#include "chat/chat.h"
#include "commands.h"
#include "format/gguf_value.h"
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

static QuernStatus check_template(const GgufKey *key, QuernError *err) {
    Text text;
    Template *compiled;
    if (key->is_array || !qn_gguf_text(key, 0, &text))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is not a string", key->name);
    /* Plain text compiles too, such as the name of a file without its @. */
    QuernStatus status = qn_chat_check_name(text, err);
    if (!status) status = qn_template_compile(&compiled, text, err);
    if (status)
        qn_error_prefix(err, key->name);
    else
        qn_template_free(compiled);
    return status;
}

/* Loaders pass over an id that names no token, and a model without its end token never stops. */
static QuernStatus check_token_ids(const Gguf *gguf, const GgufKey *key, QuernError *err) {
    const GgufKey *tokens = qn_gguf_key(gguf, "tokenizer.ggml.tokens");
    int64_t id;
    for (size_t i = 0; tokens && qn_gguf_int(key, i, &id); i++)
        if ((uint64_t)id >= tokens->count)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: %lld is not among the ids of the %zu tokens",
                        key->name, (long long)id, (size_t)tokens->count);
    return QUERN_OK;
}

static QuernStatus check_new_values(const Gguf *old, const Gguf *new, QuernError *err) {
    for (const GgufKey *key = new->keys; key < new->keys + new->n_keys; key++) {
        if (qn_gguf_same_value(key, qn_gguf_key(old, key->name))) continue;
        if (!strcmp(key->name, "tokenizer.chat_template") ||
            !fnmatch("tokenizer.chat_template.*", key->name, 0))
            TRY(check_template(key, err));
        if (!fnmatch("tokenizer.ggml.*_token_id*", key->name, 0))
            TRY(check_token_ids(new, key, err));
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
        if (!is_for_loaders(old, key->name) || qn_gguf_same_value(key, now)) continue;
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
    TRY(check_new_values(old, new, err));
    return check_old_keys(old, new, is_known, err);
}

QuernStatus check_still_loads(const Source *before, const Source *after, QuernError *err) {
    const QuernStatus status = find_damage(before, after, err);
    if (!status || status == QUERN_ERR_MEMORY) return status;
    qn_error_prefix(err, "the edit could leave the file unusable");
    qn_error_hint(err, "nothing was changed; --force makes the edit anyway");
    return err->status = QUERN_ERR_FORMAT;
}
