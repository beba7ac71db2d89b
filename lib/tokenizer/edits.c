#include "tokenizer/edits.h"

#include "format/gguf_value.h"
#include "tokenizer/vocab.h"

static const char *const replaced[] = {
    GGML_KEY("model"),
    GGML_KEY("pre"),
    GGML_KEY("add_space_prefix"),
    GGML_KEY("remove_extra_whitespaces"),
    GGML_KEY("precompiled_charsmap"),
    GGML_KEY("bos_token_id"),
    GGML_KEY("unknown_token_id"),
    GGML_KEY("tokens"),
    GGML_KEY("token_type"),
    GGML_KEY("merges"),
    GGML_KEY("scores"),
};

QuernStatus qn_override_tokenizer(Gguf *gguf, const Gguf *keys, QuernError *err) {
    for (size_t i = 0; i < COUNT(replaced); i++)
        if (qn_gguf_key(keys, replaced[i])) qn_gguf_remove(gguf, QUERN_KEY("version"));
    return qn_gguf_copy_keys(gguf, keys, err);
}

static bool is_kept(const Gguf *edited, const Gguf *old, const char *name) {
    return qn_gguf_same_value(qn_gguf_key(edited, name), qn_gguf_key(old, name));
}

const char *qn_honour_tokenizer_edits(Gguf *edited, const Gguf *old) {
    /* Who edits our keys too has seen to it that they agree. */
    if (!is_kept(edited, old, QUERN_KEY("version")) || !is_kept(edited, old, QUERN_KEY("pipeline")))
        return NULL;
    /* The pipeline has a BOS of its own only to put before text. */
    const bool adds_bos = qn_key_flag(edited, GGML_KEY("add_bos_token"), true);
    for (size_t i = 0; i < COUNT(replaced); i++) {
        if (!qn_gguf_key(edited, replaced[i]) || is_kept(edited, old, replaced[i])) continue;
        if (!adds_bos && !strcmp(replaced[i], GGML_KEY("bos_token_id"))) continue;
        qn_gguf_remove(edited, QUERN_KEY("version"));
        return replaced[i];
    }
    return NULL;
}
