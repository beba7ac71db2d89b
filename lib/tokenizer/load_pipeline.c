/* Builds the tokenizer that tokenizer.quern.pipeline describes, as Hugging Face would run it. */
#include "tokenizer/encode.h"
#include "tokenizer/fields.h"
#include "tokenizer/vocab.h"

static unsigned added_flags(const json_t *token) {
    return (field_flag(token, "special", false) ? ADDED_SPECIAL : 0) |
           (field_flag(token, "lstrip", false) ? ADDED_LSTRIP : 0) |
           (field_flag(token, "rstrip", false) ? ADDED_RSTRIP : 0) |
           (field_flag(token, "single_word", false) ? ADDED_SINGLE_WORD : 0);
}

static void keep_text(Encoder *e, const TextStep *step, const Slice *slice) {
    (void)step;
    buffer_add(&e->model.text, slice->data, slice->size);
}

/* Runs the steps from `first` to the latest. The result lasts until the next call. */
static QuernStatus normalize(QuernVocab *v, Encoder *e, int first, Text *text, QuernError *err) {
    if (!text->size) return QUERN_OK;
    ADD_STEP(.run = keep_text);
    e->model.text.size = 0;
    pass_on(e, &v->steps[first - 1],
            &(Slice){(const uint8_t *)text->data, text->size, .flags = SLICE_TEXT_START});
    const QuernStatus status = qn_encoder_outcome(e, err);
    v->n_steps--;
    *text = text_at(e->model.text.data, e->model.text.size);
    return status;
}

/* A token that is matched after normalization is normalized itself, unless it is `verbatim`. */
static QuernStatus add_token(QuernVocab *v, Encoder *e, const json_t *token, QuernError *err) {
    const int32_t id = json_as_id(json_object_get(token, "id"), v->n_tokens);
    if (id == NO_TOKEN) return FAIL(err, QUERN_ERR_FORMAT, "added_tokens: an id is out of range");
    Text text = field_text(token, "content");
    const bool later = field_flag(token, "normalized", false);
    if (later && !field_flag(token, "verbatim", false))
        TRY(normalize(v, e, v->first_inner, &text, err));
    if (!later) v->flags[id] |= TOKEN_BREAKS;
    return qn_added_add(later ? &v->added_later : &v->added, text, id, added_flags(token), err);
}

static QuernStatus add_tokens(QuernVocab *v, QuernError *err) {
    const json_t *tokens = json_object_get(v->pipeline, "added_tokens");
    Encoder *e;
    QuernStatus status = qn_encoder_new(&e, v, NULL, 0, err);
    for (size_t i = 0; !status && i < json_array_size(tokens); i++)
        status = add_token(v, e, json_array_get(tokens, i), err);
    qn_encoder_free(e);
    return status;
}

static QuernStatus load_steps(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    ADD_STEP(.run = qn_step_added, .added = &v->added);
    ADD_STEP(.run = qn_step_units);
    TRY(qn_load_normalizer(v, gguf, err));
    TRY(add_tokens(v, err));
    if (v->added_later.tokens.size) {
        /* With no normalizer, these too can be cut out before the units are. */
        const bool early = v->n_steps == v->first_inner;
        v->n_steps -= early;
        ADD_STEP(.run = qn_step_added, .added = &v->added_later);
        if (early) ADD_STEP(.run = qn_step_units);
    }
    return qn_load_pre_tokenizer(v, gguf, err);
}

static QuernStatus load_bpe(QuernVocab *v, const Gguf *gguf, const json_t *model, QuernError *err) {
    v->whole = field_flag(model, "ignore_merges", false);
    v->word_end = field_text(model, "end_of_word_suffix");
    v->skip_missing = v->unknown == NO_TOKEN && !v->byte_fallback;
    v->from_bytes = v->steps[v->n_steps - 1].run == qn_step_spell_bytes && !v->byte_fallback &&
                    !v->word_inner.size && !v->word_end.size;
    v->n_steps -= v->from_bytes;
    TRY(qn_vocab_index(v, err));
    return qn_merges_load(v, gguf, true, err);
}

static QuernStatus load_model(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    const json_t *model = json_object_get(v->pipeline, "model");
    const int32_t size = json_as_id(json_object_get(model, "size"), v->n_tokens + 1);
    if (size == NO_TOKEN) return FAIL(err, QUERN_ERR_FORMAT, "model: its size is out of range");
    const bool only_normal = field_flag(model, "hide_reserved", false);
    for (int32_t id = 0; id < v->n_tokens; id++)
        if (id >= size || v->types[id] == TOKEN_UNUSED ||
            (only_normal && v->types[id] != TOKEN_NORMAL))
            v->flags[id] |= TOKEN_HIDDEN;
    v->unknown = json_as_id(json_object_get(model, "unk_id"), v->n_tokens);
    v->byte_fallback = field_flag(model, "byte_fallback", false);
    v->fuse_unknown = field_flag(model, "fuse_unk", false);
    v->word_inner = field_text(model, "continuing_subword_prefix");
    v->model = qn_bpe;

    const Text type = field_text(model, "type");
    if (text_equal(type, TEXT("BPE"))) return load_bpe(v, gguf, model, err);
    if (text_equal(type, TEXT("WordPiece"))) {
        int64_t limit = 100;
        qn_json_int(json_object_get(model, "max_input_chars_per_word"), &limit);
        v->model = qn_wordpiece;
        v->max_word_chars = limit;
        v->space = TEXT(SPACE_MARK);
        v->added_space = SPACE_FIRST;
    } else if (text_equal(type, TEXT("Unigram"))) {
        v->model = qn_unigram;
        v->fuse_unknown = true;
    } else if (!text_equal(type, TEXT("ScoredBPE"))) {
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "model '%.*s': is not one that quern has",
                    SHOWN(type));
    }
    return qn_vocab_index(v, err);
}

static QuernStatus read_ids(const QuernVocab *v, const char *name, TokenList *list,
                            QuernError *err) {
    const json_t *ids = json_object_get(v->pipeline, name);
    for (list->count = 0; list->count < json_array_size(ids); list->count++) {
        const int32_t id = json_as_id(json_array_get(ids, list->count), v->n_tokens);
        if (id == NO_TOKEN || list->count == MAX_AFFIX_TOKENS)
            return FAIL(err, QUERN_ERR_FORMAT,
                        "the tokens added %s text: are not up to %d valid ids", name,
                        MAX_AFFIX_TOKENS);
        list->ids[list->count] = id;
    }
    return QUERN_OK;
}

/* The standard flags have the last word, so that editing them works as it does on any file. */
static void apply_flag(TokenList *list, const Gguf *gguf, const char *key, int32_t id) {
    if (!qn_key_flag(gguf, key, list->count))
        list->count = 0;
    else if (!list->count && id != NO_TOKEN)
        *list = (TokenList){{id}, 1};
}

QuernStatus qn_load_pipeline(QuernVocab *v, const Gguf *gguf, QuernError *err) {
    int64_t version = 0;
    qn_gguf_int(qn_gguf_key(gguf, QUERN_KEY("version")), 0, &version);
    if (version != PIPELINE_VERSION)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: is %lld, but this quern reads only %d",
                    QUERN_KEY("version"), (long long)version, PIPELINE_VERSION);
    const Text text = qn_key_text(gguf, QUERN_KEY("pipeline"));
    TRY(qn_json_parse(&v->pipeline, text.data, text.size, QUERN_KEY("pipeline"), err));
    TRY(load_steps(v, gguf, err));
    TRY(load_model(v, gguf, err));

    v->bos = qn_vocab_key_id(v, gguf, GGML_KEY("bos_token_id"), NO_TOKEN);
    v->eos = qn_vocab_key_id(v, gguf, GGML_KEY("eos_token_id"), NO_TOKEN);
    TRY(read_ids(v, "before", &v->before, err));
    TRY(read_ids(v, "after", &v->after, err));
    apply_flag(&v->before, gguf, GGML_KEY("add_bos_token"), v->bos);
    apply_flag(&v->after, gguf, GGML_KEY("add_eos_token"), v->eos);

    qn_mark_stops(v, gguf, false);
    const json_t *stops = json_object_get(v->pipeline, "stops");
    for (size_t i = 0; i < json_array_size(stops); i++) {
        const int32_t id = json_as_id(json_array_get(stops, i), v->n_tokens);
        if (id != NO_TOKEN) v->flags[id] |= TOKEN_STOPS;
    }
    return QUERN_OK;
}
