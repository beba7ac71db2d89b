/* A tokenizer on its way from a checkpoint's files to GGUF keys. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/fields.h"

typedef struct DraftToken {
    Text text; /* NULL data for an id that nothing has */
    double score;
    TokenType type;
} DraftToken;

typedef enum DraftKind {
    DRAFT_BPE,
    DRAFT_SPM,
    DRAFT_WORDPIECE,
    DRAFT_UNIGRAM,
    DRAFT_GEMMA4, /* SPM, but llama.cpp goes by its merges */
} DraftKind;

/* The settings beside a tokenizer. A bare file has none. */
typedef enum SettingsFile {
    TOKENIZER_CONFIG,
    SPECIAL_MAP,
    ADDED_TOKENS,
    MODEL_CONFIG,
    GENERATION,
    CHAT_JSON,
    N_SETTINGS
} SettingsFile;

extern const char *const qn_settings_files[N_SETTINGS];

/* Its texts point into the JSON or the mapped file that it was read from. */
typedef struct Draft {
    DraftKind kind;
    Buffer tokens; /* of DraftToken, by id */
    Buffer merges; /* pairs of int32_t */
    Buffer charsmap;
    bool masks_nul; /* a noncharacter stands for a zero in the JSON's keys */
    Buffer unmasked;
    bool from_sentencepiece, has_merges, byte_level, space_prefix, squeezes_spaces;
    bool doubles_separator;             /* between the two texts of a pair */
    int32_t bos, eos, unknown, padding; /* as far as the tokenizer's own file says */
    json_t *pipeline;                   /* with "model", "added_tokens", "before" and "after" */
    json_t *bert;                       /* its BertNormalizer */
    json_t *settings[N_SETTINGS];       /* NULL for a file that is absent */
} Draft;

static inline int32_t draft_size(const Draft *draft) {
    return BUFFER_COUNT(draft->tokens, DraftToken);
}

static inline DraftToken *draft_tokens(const Draft *draft) {
    return (DraftToken *)draft->tokens.data;
}

/* Sets a token, leaving a gap before it if need be. */
QuernStatus qn_draft_set(Draft *draft, int64_t id, DraftToken token, QuernError *err);

/* The last token with this spelling, as added ones come last and win; or NO_TOKEN. */
int32_t qn_draft_find(const Draft *draft, Text text);

/* Makes a token an added one. `flags` is an object with its "special", "lstrip" and so on. */
QuernStatus qn_draft_add(Draft *draft, int32_t id, Text text, const json_t *flags, QuernError *err);

/* Parses a tokenizer.json, whose keys, unlike those that Jansson reads, may hold zeros. */
QuernStatus qn_draft_parse(Draft *draft, json_t **tokenizer, Text text, const char *path,
                           QuernError *err);

QuernStatus qn_draft_from_json(Draft *draft, json_t *tokenizer, QuernError *err);
QuernStatus qn_draft_from_sentencepiece(Draft *draft, Text model, QuernError *err);

/* Applies the settings that change the ids of a text. `n_rows` is as for qn_tokenizer_convert(). */
QuernStatus qn_draft_apply_settings(Draft *draft, int64_t n_rows, QuernError *err);

/* What the tokenizer's settings give for a name such as "eos_token"; may be NULL. */
json_t *qn_draft_named(const Draft *draft, const char *name);

/* Writes the tokens, their scores and types, the merges and the kind. */
QuernStatus qn_draft_write(const Draft *draft, Gguf *gguf, QuernError *err);

/* Writes the ids that the settings give a role, and lists the "stops" in the pipeline. */
QuernStatus qn_draft_write_ids(Draft *draft, Gguf *gguf, QuernError *err);
