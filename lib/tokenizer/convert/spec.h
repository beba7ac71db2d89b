/* A tokenizer on its way from a checkpoint's files to GGUF keys. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/fields.h"

typedef struct SpecToken {
    Text text; /* NULL data for an id that nothing has */
    double score;
    TokenType type;
} SpecToken;

typedef enum SpecKind {
    SPEC_BPE,
    SPEC_SPM,
    SPEC_WORDPIECE,
    SPEC_UNIGRAM,
    SPEC_GEMMA4, /* SPM, but llama.cpp goes by its merges */
    SPEC_RWKV,
} SpecKind;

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
typedef struct TokenizerSpec {
    SpecKind kind;
    Buffer tokens; /* of SpecToken, by id */
    Buffer merges; /* pairs of int32_t */
    Buffer charsmap;
    bool masks_nul;  /* a noncharacter stands for a zero in the JSON's keys */
    Buffer unmasked; /* those keys with their zeros; or RWKV's tokens, escaped */
    bool from_sentencepiece, has_merges, byte_level, space_prefix, squeezes_spaces;
    bool doubles_separator;             /* between the two texts of a pair */
    int32_t bos, eos, unknown, padding; /* as far as the tokenizer's own file says */
    json_t *pipeline;                   /* with "model", "added_tokens", "before" and "after" */
    json_t *bert;                       /* its BertNormalizer */
    json_t *settings[N_SETTINGS];       /* NULL for a file that is absent */
} TokenizerSpec;

static inline int32_t spec_size(const TokenizerSpec *spec) {
    return BUFFER_COUNT(spec->tokens, SpecToken);
}

static inline SpecToken *spec_tokens(const TokenizerSpec *spec) {
    return (SpecToken *)spec->tokens.data;
}

/* Sets a token, leaving a gap before it if need be. */
QuernStatus qn_spec_set(TokenizerSpec *spec, int64_t id, SpecToken token, QuernError *err);

/* The last token with this spelling, as added ones come last and win; or NO_TOKEN. */
int32_t qn_spec_find(const TokenizerSpec *spec, Text text);

/* Makes a token an added one. `flags` is an object with its "special", "lstrip" and so on. */
QuernStatus qn_spec_add(TokenizerSpec *spec, int32_t id, Text text, const json_t *flags,
                        QuernError *err);

/* Parses a tokenizer.json, whose keys, unlike those that Jansson reads, may hold zeros. */
QuernStatus qn_spec_parse(TokenizerSpec *spec, json_t **tokenizer, Text text, const char *path,
                          QuernError *err);

QuernStatus qn_spec_from_json(TokenizerSpec *spec, json_t *tokenizer, QuernError *err);
QuernStatus qn_spec_from_sentencepiece(TokenizerSpec *spec, Text model, QuernError *err);
QuernStatus qn_spec_from_rwkv(TokenizerSpec *spec, Text file, QuernError *err);

/* For RWKV's, in the place of qn_spec_apply_settings() and qn_spec_write_ids(). */
QuernStatus qn_spec_name_rwkv_tokens(TokenizerSpec *spec, int64_t n_rows, QuernError *err);
QuernStatus qn_spec_write_rwkv_ids(const TokenizerSpec *spec, Gguf *gguf, QuernError *err);

/* Applies the settings that change the ids of a text. `n_rows` is as for qn_tokenizer_convert(). */
QuernStatus qn_spec_apply_settings(TokenizerSpec *spec, int64_t n_rows, QuernError *err);

/* What the tokenizer's settings give for a name such as "eos_token"; may be NULL. */
json_t *qn_spec_named(const TokenizerSpec *spec, const char *name);

/* Writes the tokens, their scores and types, the merges and the kind. */
QuernStatus qn_spec_write(const TokenizerSpec *spec, Gguf *gguf, QuernError *err);

/* Writes the ids that the settings give a role, and lists the "stops" in the pipeline. */
QuernStatus qn_spec_write_ids(TokenizerSpec *spec, Gguf *gguf, QuernError *err);
