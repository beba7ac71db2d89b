/* Which tokens end generation. Files often fail to say, so llama.cpp also goes by spelling. */
#include "tokenizer/vocab.h"

/* A role goes to the token that its key names, or else to the first of its spellings. */
static const struct {
    const char *key, *old_key;
    bool stops;
    const char *spellings[9];
} roles[] = {
    {GGML_KEY("fim_pre_token_id"),
     GGML_KEY("prefix_token_id"),
     false,
     {"<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim\u2581begin\uff5c>", "<PRE>",
      "\u2581<PRE>", "<|code_prefix|>", "<|prefix|>"}},
    {GGML_KEY("fim_suf_token_id"),
     GGML_KEY("suffix_token_id"),
     false,
     {"<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim\u2581hole\uff5c>", "<SUF>",
      "\u2581<SUF>", "<|code_suffix|>", "<|suffix|>"}},
    {GGML_KEY("fim_mid_token_id"),
     GGML_KEY("middle_token_id"),
     false,
     {"<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim\u2581end\uff5c>", "<MID>",
      "\u2581<MID>", "<|code_middle|>", "<|middle|>"}},
    {GGML_KEY("fim_pad_token_id"),
     NULL,
     true,
     {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"}},
    {GGML_KEY("fim_rep_token_id"),
     NULL,
     true,
     {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}},
    {GGML_KEY("fim_sep_token_id"), NULL, true, {"<|file_sep|>"}},
    {GGML_KEY("eot_token_id"), NULL, true, {NULL}},
    {GGML_KEY("eom_token_id"), NULL, true, {NULL}},
};

static const char *const always_stop[] = {
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<end_of_utterance>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "</s>",
    "[EOS]",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "[e~[",
};

static const char *const always_shown[] = {"<|start|>", "<|channel|>", "<|message|>",
                                           "<|constrain|>"};

static int32_t spelled(const QuernVocab *v, const char *spelling) {
    return qn_index_find(&v->index, text_of(spelling));
}

static bool has(const QuernVocab *v, const char *spelling) {
    return spelled(v, spelling) != NO_TOKEN;
}

/* Without `retype`, a token of ordinary text stays one, however it is spelled. */
static void give_role(QuernVocab *v, int32_t id, TokenType type, bool stops, bool retype) {
    if (id == NO_TOKEN || (!retype && v->types[id] == TOKEN_NORMAL)) return;
    if (retype) v->types[id] = type;
    v->flags[id] = (v->flags[id] & ~TOKEN_STOPS) | (stops ? TOKEN_STOPS : 0);
}

void qn_mark_stops(QuernVocab *v, const Gguf *gguf, bool retype) {
    for (size_t i = 0; i < COUNT(roles); i++) {
        int32_t id = qn_vocab_key_id(v, gguf, roles[i].key, NO_TOKEN);
        if (roles[i].old_key) id = qn_vocab_key_id(v, gguf, roles[i].old_key, id);
        if (id != NO_TOKEN && roles[i].stops) v->flags[id] |= TOKEN_STOPS;
        const bool named = id != NO_TOKEN;
        for (const char *const *spelling = roles[i].spellings; id == NO_TOKEN && *spelling;) {
            id = spelled(v, *spelling++);
            give_role(v, id, TOKEN_CONTROL, roles[i].stops, retype);
        }
        const bool is_text = !named && id != NO_TOKEN && v->types[id] == TOKEN_NORMAL;
        if (i < N_INFILL_ROLES) v->infill[i] = is_text ? NO_TOKEN : id;
    }
    for (size_t i = 0; i < COUNT(always_stop); i++)
        give_role(v, spelled(v, always_stop[i]), TOKEN_CONTROL, true, retype);
    for (size_t i = 0; i < COUNT(always_shown); i++)
        give_role(v, spelled(v, always_shown[i]), TOKEN_USER, false, retype);
    if (v->eos != NO_TOKEN) v->flags[v->eos] |= TOKEN_STOPS;

    if ((has(v, "<|call|>") || has(v, "<|calls|>")) &&
        (has(v, "<|return|>") || has(v, "<|flush|>")))
        give_role(v, spelled(v, "<|end|>"), TOKEN_USER, false, retype);
    if (has(v, "<|tool_response>")) give_role(v, spelled(v, "</s>"), TOKEN_NORMAL, false, retype);

    qn_flag_listed(v, gguf, GGML_KEY("eos_token_ids"), TOKEN_STOPS); /* Ollama's list */
}
