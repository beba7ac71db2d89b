/* Opening a vocabulary, and what its two loaders share. */
#include "tokenizer/vocab.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/pages.h"
#include "format/gguf_layouts.h"
#include "tokenizer/convert/convert.h"
#include "tokenizer/edits.h"
#include "tokenizer/encode.h"
#include "tokenizer/rwkv.h"

int32_t qn_vocab_key_id(const QuernVocab *v, const Gguf *gguf, const char *key, int32_t otherwise) {
    int64_t id;
    if (qn_gguf_int(qn_gguf_key(gguf, key), 0, &id) && id >= 0 && id < v->n_tokens) return id;
    return otherwise < v->n_tokens ? otherwise : NO_TOKEN;
}

void qn_flag_listed(QuernVocab *v, const Gguf *gguf, const char *key, TokenFlags flag) {
    const GgufKey *ids = qn_gguf_key(gguf, key);
    int64_t id;
    for (size_t i = 0; qn_gguf_int(ids, i, &id); i++)
        if (id >= 0 && id < v->n_tokens) v->flags[id] |= flag;
}

bool qn_key_flag(const Gguf *gguf, const char *key, bool otherwise) {
    int64_t value;
    return qn_gguf_int(qn_gguf_key(gguf, key), 0, &value) ? value != 0 : otherwise;
}

Text qn_key_text(const Gguf *gguf, const char *key) {
    Text text;
    return qn_gguf_text(qn_gguf_key(gguf, key), 0, &text) ? text : TEXT("");
}

QuernStatus qn_key_charsmap(const Gguf *gguf, Text *charsmap, QuernError *err) {
    const GgufKey *key = qn_gguf_key(gguf, GGML_KEY("precompiled_charsmap"));
    *charsmap = TEXT("");
    if (!key || !key->count) return QUERN_OK;
    if (key->type == GGUF_U8 || key->type == GGUF_I8) *charsmap = (Text){key->data, key->count};
    return qn_charsmap_check(*charsmap, err);
}

QuernStatus qn_vocab_add_step(QuernVocab *v, TextStep step, QuernError *err) {
    if (v->n_steps == MAX_STEPS) {
        qn_regex_free(step.regex);
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "tokenizer: has more than %d steps", MAX_STEPS);
    }
    if (step.run == qn_step_prefix)
        v->start_flags |= step.options & PREFIX_IF_FIRST ? SLICE_TEXT_START : SLICE_BEGINS;
    if (step.run == qn_step_strip || step.run == qn_step_squeeze) v->start_flags |= SLICE_BEGINS;
    v->steps[v->n_steps++] = step;
    if (step.run == qn_step_units) v->first_inner = v->n_steps;
    return QUERN_OK;
}

TextStep qn_mark_spaces(QuernVocab *v, Text mark) {
    v->space = mark;
    return (TextStep){
        .run = qn_step_replace, .find = qn_find_text, .text = TEXT(" "), .with = mark};
}

QuernStatus qn_vocab_index(QuernVocab *v, QuernError *err) {
    TRY(qn_index_init(&v->index, v->spellings, v->n_tokens, err));
    /* Of tokens that are spelled alike, the last that is not hidden counts. */
    for (unsigned hidden = 0; hidden <= TOKEN_HIDDEN; hidden += TOKEN_HIDDEN) {
        for (int32_t id = v->n_tokens - 1; id >= 0; id--) {
            if ((v->flags[id] & TOKEN_HIDDEN) != hidden) continue;
            qn_index_add(&v->index, id);
            if (!hidden) v->max_spelling = MAX(v->max_spelling, v->spellings[id].size);
        }
    }
    for (int byte = 0; byte < 256; byte++) {
        v->lone_ids[byte] = model_token(v, text_at(&(uint8_t){byte}, 1));
        char spelling[8];
        const size_t size = v->from_bytes
                                ? utf8proc_encode_char(qn_byte_char(byte), (uint8_t *)spelling)
                                : snprintf(spelling, sizeof(spelling), "<0x%02X>", byte);
        const Text text = {spelling, size};
        v->byte_ids[byte] = v->from_bytes ? model_token(v, text) : qn_index_find(&v->index, text);
    }
    return QUERN_OK;
}

static QuernStatus check_list(const QuernVocab *v, const GgufKey *key, bool of_strings,
                              QuernError *err) {
    if (!key || ((key->type == GGUF_STRING) == of_strings && key->count >= (size_t)v->n_tokens))
        return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: should hold %d %s", key->name, v->n_tokens,
                of_strings ? "strings" : "numbers");
}

static QuernStatus load_tokens(QuernVocab *v, const Gguf *gguf, bool ours, QuernError *err) {
    const GgufKey *tokens = qn_gguf_key(gguf, GGML_KEY("tokens"));
    TRY(qn_refuse_vision_file(gguf, err));
    if (!tokens || tokens->type != GGUF_STRING || !tokens->count)
        return FAIL(err, QUERN_ERR_FORMAT, "has no vocabulary (%s)", GGML_KEY("tokens"));
    if (tokens->count > MAX_TOKENS)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "has %zu tokens; the limit is %d", tokens->count,
                    MAX_TOKENS);
    v->n_tokens = tokens->count;
    const GgufKey *spellings = ours ? qn_gguf_key(gguf, QUERN_KEY("tokens")) : NULL;
    const GgufKey *scores = ours ? qn_gguf_key(gguf, QUERN_KEY("scores")) : NULL;
    const GgufKey *types = qn_gguf_key(gguf, GGML_KEY("token_type"));
    v->inexact_sums = scores;
    if (!scores) scores = qn_gguf_key(gguf, GGML_KEY("scores"));
    TRY(check_list(v, spellings, true, err));
    TRY(check_list(v, scores, false, err));
    TRY(check_list(v, types, false, err));
    v->stored = tokens->data;
    v->spellings = spellings ? spellings->data : tokens->data;

    v->types = malloc(v->n_tokens);
    v->flags = calloc(v->n_tokens, 1);
    v->scores = calloc(v->n_tokens, sizeof(*v->scores));
    if (!v->types || !v->flags || !v->scores) return FAIL_MEMORY(err);
    for (int32_t id = 0; id < v->n_tokens; id++) {
        int64_t type = TOKEN_NORMAL;
        qn_gguf_int(types, id, &type);
        v->types[id] = type >= TOKEN_NORMAL && type <= TOKEN_BYTE ? type : TOKEN_UNUSED;
        if (scores) qn_gguf_real(scores, id, &v->scores[id]);
    }
    return QUERN_OK;
}

/* An unknown character costs more than any token. */
static double unknown_score(const QuernVocab *v) {
    double lowest = 0;
    for (int32_t id = 0; id < v->n_tokens; id++)
        if (v->pipeline ? !(v->flags[id] & TOKEN_HIDDEN) : v->types[id] == TOKEN_NORMAL)
            lowest = MIN(lowest, v->scores[id]);
    return v->pipeline ? lowest - 10 : (float)(lowest - 10);
}

static QuernStatus load(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    const bool ours = qn_gguf_key(gguf, QUERN_KEY("version"));
    TRY(load_tokens(v, gguf, ours, err));
    TRY((ours ? qn_load_pipeline : qn_load_ggml)(v, gguf, err));
    /* llama.cpp's WordPiece files may set the key to mean their one separator. */
    v->doubles_separator =
        v->model != qn_wordpiece && qn_key_flag(gguf, GGML_KEY("add_sep_token"), true);
    v->uncased = qn_key_flag(gguf, GGML_KEY("normalizer.lowercase"), false);
    qn_flag_listed(v, gguf, GGML_KEY("suppress_tokens"), TOKEN_SUPPRESSED);
    qn_added_finish(&v->added);
    qn_added_finish(&v->added_later);
    if (v->model == qn_unigram) v->unknown_score = unknown_score(v);
    if (v->unknown != NO_TOKEN) v->flags[v->unknown] &= ~TOKEN_BREAKS;
    TRY(qn_plan_cuts(v, err));
    TRY(qn_vocab_add_step(v, (TextStep){.run = qn_step_model}, err));
    return qn_pieces_build(v, err);
}

QuernStatus qn_vocab_load(QuernVocab **vocab, const Gguf *gguf, QuernError *err) {
    *vocab = calloc(1, sizeof(**vocab));
    if (!*vocab) return FAIL_MEMORY(err);
    const QuernStatus status = load(*vocab, gguf, err);
    if (status) {
        quern_vocab_close(*vocab);
        *vocab = NULL;
    }
    return status;
}

/* Anything else goes to the GGUF reader, which can say what a file is instead. */
static bool needs_converting(const char *path) {
    struct stat info;
    const Text name = text_of(path);
    if (stat(path, &info)) return false;
    if (S_ISDIR(info.st_mode)) return true;
    MappedFile file;
    if (text_ends(name, TEXT(".gguf")) || qn_file_map(&file, path, NULL)) return false;
    const Text start = text_at(file.data, file.size);
    const bool is_gguf = text_starts(start, TEXT("GGUF")), is_json = text_starts(start, TEXT("{"));
    qn_file_unmap(&file);
    return !is_gguf && (is_json || text_ends(name, TEXT(".json")) ||
                        text_ends(name, TEXT(".model")) || text_ends(name, TEXT(RWKV_VOCAB_FILE)));
}

static QuernStatus open_standard_keys(Gguf *gguf, const char *path, QuernError *err) {
    TRY(qn_gguf_open_keys(gguf, path, err));
    const QuernStatus status = qn_gguf_standardize(gguf, NULL, err);
    if (status) qn_error_prefix(err, path);
    return status;
}

QuernStatus quern_vocab_open(QuernVocab **vocab, const char *path, QuernError *err) {
    return qn_vocab_open(vocab, path, &(Gguf){0}, err);
}

QuernStatus qn_vocab_open(QuernVocab **vocab, const char *path, const Gguf *keys, QuernError *err) {
    Gguf gguf = {0};
    *vocab = NULL;
    QuernStatus status;
    if (!needs_converting(path))
        status = open_standard_keys(&gguf, path, err);
    else /* the first also names the splitter, which the standard keys would need */
        status =
            (keys->n_keys ? qn_tokenizer_convert : qn_tokenizer_keys)(&gguf, path, 0, NULL, err);
    if (!status) status = qn_override_tokenizer(&gguf, keys, err);
    if (!status) {
        status = qn_vocab_load(vocab, &gguf, err);
        if (status) qn_error_prefix(err, path);
    }
    if (status)
        qn_gguf_close(&gguf);
    else
        (*vocab)->gguf = gguf;
    return status;
}

void quern_vocab_close(QuernVocab *v) {
    if (!v) return;
    for (int i = 0; i < v->n_steps; i++) qn_regex_free(v->steps[i].regex);
    void *const blocks[] = {
        v->types,
        v->flags,
        v->scores,
        v->index.slots,
        v->unescaped,
        v->trie.nodes,
        v->pieces,
        v->piece_starts,
        v->added.tokens.data,
        v->added.spellings.data,
        v->added_later.tokens.data,
        v->added_later.spellings.data,
    };
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    qn_pages_free(v->merges.slots, v->merges.size);
    json_decref(v->pipeline);
    qn_gguf_close(&v->gguf);
    free(v);
}

int32_t qn_vocab_size(const QuernVocab *v) {
    return v->n_tokens;
}

int32_t qn_vocab_eos(const QuernVocab *v) {
    return v->eos;
}

bool qn_vocab_suppresses(const QuernVocab *v, int32_t id) {
    return id >= 0 && id < v->n_tokens && v->flags[id] & TOKEN_SUPPRESSED;
}

const int32_t *qn_vocab_affix(const QuernVocab *v, bool after, size_t *count) {
    const TokenList *list = after ? &v->after : &v->before;
    *count = list->count;
    return list->ids;
}

int qn_vocab_separators(const QuernVocab *v) {
    return 1 + v->doubles_separator;
}

bool qn_vocab_is_uncased(const QuernVocab *v) {
    return v->uncased;
}
