/* The second stage. A file of ours has two tokenizers: the checkpoint's own steps, and the standard
 * keys that llama.cpp reads. Both are checked. The standard keys cannot say everything (NFC, for
 * one), so they pass where they do as well as any could. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/math.h"
#include "model/embedding.h"
#include "study/check/stages.h"
#include "tokenizer/rwkv.h"
#include "tokenizer/vocab.h"

#define TEMPLATE_KEY "tokenizer.chat_template"

enum { MAX_PROBED_SPECIALS = 4096, N_WORDS = 20000, MAX_WORD_PART = 32 };

/* One side's tokenizer. */
typedef struct Side {
    const Gguf *gguf;
    Gguf bare;                   /* its keys without ours */
    QuernVocab *full, *standard; /* the second is NULL unless it is another reading */
} Side;

typedef struct Sides {
    Check *check;
    Side wanted, found;
    bool generates; /* an encoder has no use for end tokens */
} Sides;

static QuernStatus load_side(Side *side, const Source *source, QuernError *err) {
    side->gguf = qn_source_gguf(source);
    TRY(qn_vocab_load(&side->full, side->gguf, err));
    if (!side->full->pipeline) return QUERN_OK;
    TRY(qn_gguf_copy_keys(&side->bare, side->gguf, err));
    qn_gguf_remove(&side->bare, QUERN_KEY("version"));
    return qn_vocab_load(&side->standard, &side->bare, err);
}

static void close_side(Side *side) {
    quern_vocab_close(side->full);
    quern_vocab_close(side->standard);
    qn_gguf_close(&side->bare);
}

/* Lists */

/* Converters spell padding as they like, and some cut it off. */
static void compare_tokens(Sides *s) {
    const QuernVocab *wanted = s->wanted.full, *found = s->found.full;
    int32_t count = 0, first = 0;
    for (int32_t id = MAX(wanted->n_tokens, found->n_tokens) - 1; id >= 0; id--) {
        const bool in_both = id < wanted->n_tokens && id < found->n_tokens;
        if (in_both && text_equal(wanted->stored[id], found->stored[id])) continue;
        if (is_padding(wanted, id) &&
            (is_padding(found, id) || text_starts(found->stored[id], TEXT("[PAD"))))
            continue;
        count++;
        first = id;
    }
    s->check->result->stages[STAGE_TOKENIZER].n_checked = found->n_tokens;
    if (count && first >= MIN(wanted->n_tokens, found->n_tokens))
        qn_fault(s->check, GGML_KEY("tokens"), "the file has %d tokens, the checkpoint %d",
                 found->n_tokens, wanted->n_tokens);
    else if (count)
        qn_fault(s->check, GGML_KEY("tokens"),
                 "token %d is %s in the file, but %s in the checkpoint (%d in all differ)", first,
                 QUOTED(found->stored[first]), QUOTED(wanted->stored[first]), count);
}

static void compare_merges(Sides *s) {
    const char *name = GGML_KEY("merges");
    const GgufKey *wanted = qn_gguf_key(s->wanted.gguf, name);
    const GgufKey *found = qn_gguf_key(s->found.gguf, name);
    Text a, b;
    if (!wanted || !found) return;
    for (size_t i = 0; qn_gguf_text(wanted, i, &a) && qn_gguf_text(found, i, &b); i++) {
        if (text_equal(a, b)) continue;
        qn_fault(s->check, name, "merge %zu is %s in the file, but %s in the checkpoint", i,
                 QUOTED(b), QUOTED(a));
        return;
    }
    if (wanted->count != found->count)
        qn_fault(s->check, name, "the file has %zu merges, the checkpoint %zu", found->count,
                 wanted->count);
}

/* Special ids and templates */

static bool templates_use(const Gguf *gguf, const char *variable) {
    Text text;
    for (const GgufKey *key = gguf->keys; key < gguf->keys + gguf->n_keys; key++)
        if (text_starts(text_of(key->name), TEXT(TEMPLATE_KEY)) && qn_gguf_text(key, 0, &text) &&
            memmem(text.data, text.size, variable, strlen(variable)))
            return true;
    return false;
}

static void compare_id(Sides *s, const char *key, bool matters) {
    int64_t wanted, found;
    if (qn_gguf_int(qn_gguf_key(s->wanted.gguf, key), 0, &wanted) &&
        qn_gguf_int(qn_gguf_key(s->found.gguf, key), 0, &found) && wanted != found)
        (matters ? qn_fault : qn_note)(s->check, key,
                                       "it is %lld in the file, but %lld in the checkpoint",
                                       (long long)found, (long long)wanted);
}

/* A file may leave an id to a default or to the token's spelling, but a template needs it. */
static void require_id(Sides *s, const char *key, const char *variable, int32_t wanted,
                       int32_t found) {
    if (wanted != NO_TOKEN && wanted != found && !qn_gguf_key(s->found.gguf, key) &&
        templates_use(s->wanted.gguf, variable))
        qn_fault(s->check, key, "the key is missing; it should be %d", wanted);
}

static void compare_special_ids(Sides *s) {
    const QuernVocab *wanted = s->wanted.full, *found = s->found.full;

    /* Converters differ in which of several end tokens they call EOS. */
    const bool any_end_serves = s->generates && quern_token_ends_text(wanted, found->eos) &&
                                !templates_use(s->wanted.gguf, "eos_token");
    compare_id(s, GGML_KEY("bos_token_id"), true);
    compare_id(s, GGML_KEY("eos_token_id"), !any_end_serves);
    compare_id(s, GGML_KEY("unknown_token_id"), true);
    compare_id(s, GGML_KEY("seperator_token_id"), true);
    compare_id(s, GGML_KEY("padding_token_id"), false);
    compare_id(s, GGML_KEY("mask_token_id"), false);
    require_id(s, GGML_KEY("bos_token_id"), "bos_token", wanted->bos, found->bos);
    require_id(s, GGML_KEY("eos_token_id"), "eos_token", wanted->eos, found->eos);
}

/* What counts is which tokens end a text, whichever key or spelling makes them. */
static void compare_ends(Sides *s) {
    const QuernVocab *wanted = s->wanted.full, *found = s->found.full;
    const QuernVocab *standard = found->pipeline ? NULL : s->wanted.standard;
    for (int32_t id = 0; id < MIN(wanted->n_tokens, found->n_tokens); id++) {
        const bool ends = quern_token_ends_text(found, id);
        if (ends == quern_token_ends_text(wanted, id)) continue;
        if (ends && standard && quern_token_ends_text(standard, id))
            qn_note(s->check, "end tokens",
                    "llama.cpp takes token %d %s for an end by its spelling, in any file", id,
                    QUOTED(wanted->stored[id]));
        else
            qn_fault(s->check, "end tokens", "token %d %s ends a text in the %s, but not in the %s",
                     id, QUOTED(wanted->stored[id]), ends ? "file" : "checkpoint",
                     ends ? "checkpoint" : "file");
    }
}

static void compare_affix(Sides *s, const char *key, const char *place, const TokenList *wanted,
                          const TokenList *found) {
    if (!wanted->count == !found->count) return;
    qn_fault(s->check, key, "the %s puts token %d %s a text, and the %s none",
             found->count ? "file" : "checkpoint", (found->count ? found : wanted)->ids[0], place,
             found->count ? "checkpoint" : "file");
}

static void compare_template(Sides *s, const char *name, Text wanted) {
    Text found;
    if (text_equal(wanted, TEXT(RWKV_TEMPLATE))) return; /* each converter supplies its own */
    if (!qn_gguf_text(qn_gguf_key(s->found.gguf, name), 0, &found)) {
        qn_fault(s->check, name, "the checkpoint has this template, and the file lacks it");
        return;
    }
    size_t at = 0;
    while (at < MIN(wanted.size, found.size) && wanted.data[at] == found.data[at]) at++;
    if (at < MAX(wanted.size, found.size))
        qn_fault(s->check, name, "from byte %zu it is %s in the file, but %s in the checkpoint", at,
                 QUOTED(((Text){found.data + at, found.size - at})),
                 QUOTED(((Text){wanted.data + at, wanted.size - at})));
}

static void compare_templates(Sides *s) {
    const Gguf *wanted = s->wanted.gguf;
    Text text;
    for (const GgufKey *key = wanted->keys; key < wanted->keys + wanted->n_keys; key++)
        if (text_starts(text_of(key->name), TEXT(TEMPLATE_KEY)) && !key->is_array &&
            qn_gguf_text(key, 0, &text))
            compare_template(s, key->name, text);
    if (qn_gguf_key(s->found.gguf, TEMPLATE_KEY) && !qn_gguf_key(wanted, TEMPLATE_KEY))
        qn_note(s->check, TEMPLATE_KEY, "the file has a template, and the checkpoint none");
}

/* Probes */

typedef struct Ids {
    int32_t *ids;
    size_t count;
} Ids;

enum { WANTED, WANTED_STANDARD, FOUND, FOUND_STANDARD, N_READINGS };

/* Where two lists first differ; SIZE_MAX if nowhere. */
static size_t first_difference(Ids a, Ids b) {
    for (size_t i = 0; i < MIN(a.count, b.count); i++)
        if (a.ids[i] != b.ids[i]) return i;
    return a.count == b.count ? SIZE_MAX : MIN(a.count, b.count);
}

static const char *spell_id(char out[96], const QuernVocab *v, Ids list, size_t at) {
    if (at >= list.count) return "nothing";
    snprintf(out, 96, "%d %s", list.ids[at], QUOTED(v->stored[list.ids[at]]));
    return out;
}

/* Returns whether the file passes. */
static bool judge(Sides *s, const char *name, const char *subject, const Ids *ids) {
    const bool has_own = s->found.full->pipeline;
    for (int reading = FOUND; reading <= (s->found.standard ? FOUND_STANDARD : FOUND); reading++) {
        const size_t at = first_difference(ids[WANTED], ids[reading]);
        const bool standard = reading == FOUND_STANDARD || !has_own;
        if (at == SIZE_MAX) continue;
        if (standard && s->wanted.standard &&
            first_difference(ids[WANTED_STANDARD], ids[reading]) == SIZE_MAX) {
            if (!has_own)
                qn_note(s->check, name, "%s: llama.cpp's keys cannot give the checkpoint's ids",
                        subject);
            continue;
        }
        qn_fault(s->check, name, "%s: at place %zu the file gives %s%s, but the checkpoint %s",
                 subject, at, spell_id((char[96]){0}, s->found.full, ids[reading], at),
                 reading == FOUND_STANDARD ? " in llama.cpp" : "",
                 spell_id((char[96]){0}, s->wanted.full, ids[WANTED], at));
        return false;
    }
    return true;
}

/* Clears *passed on a fault. One is enough of a kind, so it then does nothing. */
static QuernStatus probe(Sides *s, const char *name, const char *subject, Text text, unsigned flags,
                         bool *passed, QuernError *err) {
    const QuernVocab *const vocabs[N_READINGS] = {s->wanted.full, s->wanted.standard, s->found.full,
                                                  s->found.standard};
    Ids ids[N_READINGS] = {0};
    QuernStatus status = QUERN_OK;
    if (!*passed) return QUERN_OK;
    for (int i = 0; i < N_READINGS && !status; i++)
        if (vocabs[i])
            status = quern_tokenize(vocabs[i], text.data, text.size, flags, &ids[i].ids,
                                    &ids[i].count, err);
    if (!status) *passed = judge(s, name, subject, ids);
    for (int i = 0; i < N_READINGS; i++) free(ids[i].ids);
    return status;
}

/* A control token with the type of ordinary text is never found in a prompt. */
static QuernStatus probe_specials(Sides *s, QuernError *err) {
    const QuernVocab *v = s->wanted.full;
    bool passed = true;
    for (int32_t id = 0, count = 0; id < v->n_tokens && count < MAX_PROBED_SPECIALS; id++) {
        if (v->types[id] != TOKEN_CONTROL && v->types[id] != TOKEN_USER) continue;
        TRY(probe(s, GGML_KEY("token_type"), QUOTED(v->spellings[id]), v->spellings[id],
                  QUERN_PARSE_SPECIAL, &passed, err));
        count++;
    }
    return QUERN_OK;
}

static void add_letters(Buffer *words, const QuernVocab *v, uint64_t seed) {
    size_t size;
    const char *text = quern_token_text(v, (int32_t)(hash64(seed) % v->n_tokens), &size);
    for (size_t i = 0; i < MIN(size, MAX_WORD_PART); i++)
        if (isascii(text[i]) && isalpha(text[i])) buffer_add(words, text + i, 1);
}

/* Converters number scores differently, so they are compared by what they do to made-up words. */
static QuernStatus probe_words(Sides *s, bool *passed, QuernError *err) {
    Buffer words = {0};
    buffer_add(&words, "a", 1);
    for (uint64_t i = 0; i < N_WORDS; i++) {
        buffer_add(&words, " ", 1);
        const size_t start = words.size;
        add_letters(&words, s->wanted.full, 2 * i);
        add_letters(&words, s->wanted.full, 2 * i + 1);
        if (words.failed) break;
        if (words.size == start) words.size--; /* no letters, so take the space back */
    }
    const QuernStatus status = words.failed
                                   ? FAIL_MEMORY(err)
                                   : probe(s, "probe", "words made of the vocabulary",
                                           text_at(words.data, words.size), 0, passed, err);
    free(words.data);
    return status;
}

static QuernStatus compare(Sides *s, QuernError *err) {
    const QuernVocab *wanted = s->wanted.full, *found = s->found.full;
    compare_tokens(s);
    compare_merges(s);
    compare_special_ids(s);
    if (s->generates) compare_ends(s);
    compare_affix(s, GGML_KEY("add_bos_token"), "before", &wanted->before, &found->before);
    compare_affix(s, GGML_KEY("add_eos_token"), "after", &wanted->after, &found->after);
    compare_templates(s);
    TRY(probe_specials(s, err));

    bool passed = true;
    for (const ProbeText *p = qn_probe_texts; p->text; p++)
        TRY(probe(s, "probe", p->subject, text_of(p->text), 0, &passed, err));
    if (!wanted->before.count == !found->before.count &&
        !wanted->after.count == !found->after.count)
        TRY(probe(s, "probe", "the tokens around a text", TEXT("a"), QUERN_ADD_SPECIAL, &passed,
                  err));
    return probe_words(s, &passed, err);
}

static QuernStatus load_and_compare(Sides *s, QuernError *err) {
    QuernError cause;
    QuernStatus status = load_side(&s->wanted, s->check->checkpoint, err);
    if (status && (!s->wanted.full || status == QUERN_ERR_MEMORY)) return status;
    status = load_side(&s->found, s->check->file, &cause);
    /* Some tokenizers are beyond the standard keys altogether. */
    if (status && (!s->found.full || s->wanted.standard))
        TRY(qn_fault_from(s->check, "tokenizer", &cause, err));
    return s->found.full ? compare(s, err) : QUERN_OK;
}

QuernStatus qn_check_tokenizer(Check *c, QuernError *err) {
    Sides s = {.check = c, .generates = !qn_source_need_decoder(c->checkpoint, NULL)};
    qn_check_begin(c, STAGE_TOKENIZER);
    const QuernStatus status = load_and_compare(&s, err);
    close_side(&s.wanted);
    close_side(&s.found);
    return status;
}
