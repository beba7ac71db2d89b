/* The first stage. Both sides' keys are read as a model that is about to run would read them, so
 * defaults and older spellings are no difference. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model/embedding.h"
#include "model/tower.h"
#include "study/check/stages.h"
#include "tokenizer/tokens.h"

#define ARCHITECTURE "general.architecture"
#define SAMPLING "general.sampling."

enum { VALUE_SIZE = 72 };

/* Leaves one way to say each thing, by clearing the settings that have no effect. */
static void simplify(Hyper *h) {
    struct RopeSettings *rope = &h->rope;
    if (rope->factor == 1) rope->scaling = ROPE_LINEAR;
    if (!rope->original_context) rope->original_context = h->context;
    if (!rope->beta_fast || rope->scaling != ROPE_YARN) rope->beta_fast = 32;
    if (!rope->beta_slow || rope->scaling != ROPE_YARN) rope->beta_slow = 1;
    if (rope->scaling != ROPE_YARN) rope->truncate = true;

    if (!h->experts.count) h->experts.shared_width = 0;

    bool any = false;
    for (int i = 0; i < h->n_layers; i++) any |= h->slides[i];
    if (!any || h->window >= h->context) h->window = 0;
}

static bool has_key(const Gguf *gguf, const Hyper *h, const Param *p) {
    char name[KEY_SIZE];
    for (int i = 0; qn_param_key(name, h, p, i); i++)
        if (qn_gguf_key(gguf, name)) return true;
    return false;
}

/* Converters round some reals at different steps. */
static bool same_number(double a, double b, bool real) {
    return a == b || (real && fabs(a - b) <= 1e-6 * fabs(a));
}

static const char *spell_value(char out[VALUE_SIZE], const Param *p, double value) {
    if (p->kind == PARAM_BOOL || p->kind == PARAM_LAYERS) return value ? "true" : "false";
    if (p->kind == PARAM_CHOICE)
        return qn_quote(out, VALUE_SIZE, qn_spelling(p->choices, (int)value));
    snprintf(out, VALUE_SIZE, p->kind == PARAM_INT || p->kind == PARAM_INTS ? "%.0f" : "%.7g",
             value);
    return out;
}

static bool uses_original_context(const Check *c, const Hyper *h) {
    for (Slot slot = {0}; qn_next_slot(h, &slot) && slot.layer < 0;)
        if (slot.row->role == ROPE_LONG_FREQS &&
            qn_gguf_tensor(qn_source_gguf(c->checkpoint), slot.name))
            return true;
    return h->rope.scaling == ROPE_YARN;
}

/* Other stages see to some fields, and some count only beside others. */
static bool is_exempt(const Check *c, const Hyper *wanted, const Param *p) {
    if (p->field == FIELD(rope.original_context)) return !uses_original_context(c, wanted);
    if (p->field == FIELD(slides)) return !wanted->window && !wanted->local.rope_base;
    return p->field == FIELD(vocab) || p->field == FIELD(n_mtp_layers);
}

/* llama.cpp leaves to its command line what happens to an encoder's output, and how many tokens a
 * picture may have. It has no keys for how a model takes pictures, which change no text. */
static bool may_be_absent(const Param *p) {
    return text_starts(text_of(p->key), TEXT("embedding.")) ||
           text_starts(text_of(p->key), TEXT("/pictures.")) ||
           p->field == FIELD(tower.min_pixels) || p->field == FIELD(tower.max_pixels) ||
           p->field == FIELD(tower.n_rows);
}

static void compare_param(Check *c, const Hyper *wanted, const Hyper *found, const Param *p) {
    char name[KEY_SIZE], entry[32] = "";
    if (!p->field || !qn_param_key(name, wanted, p, 0) || is_exempt(c, wanted, p)) return;
    c->result->stages[STAGE_METADATA].n_checked++;
    const int count = MIN(qn_param_count(wanted, p), qn_param_count(found, p));
    const bool real = p->kind == PARAM_REAL || p->kind == PARAM_REALS;
    int i = 0;
    while (i < count &&
           same_number(qn_param_value(wanted, p, i), qn_param_value(found, p, i), real))
        i++;
    if (i == count) return;

    const bool present = has_key(qn_source_gguf(c->file), found, p);
    const bool optional = !present && may_be_absent(p);
    if (count > 1) snprintf(entry, sizeof(entry), "entry %d is ", i);
    (optional ? qn_note
              : qn_fault)(c, name, "%s%s %s, but %s by the checkpoint's settings", entry,
                          spell_value((char[VALUE_SIZE]){0}, p, qn_param_value(found, p, i)),
                          present ? "in the file" : "since the file lacks the key",
                          spell_value((char[VALUE_SIZE]){0}, p, qn_param_value(wanted, p, i)));
}

/* Settings that cannot be right together fail to load, which does not say which one is wrong. */
static void compare_as_written(Check *c, const Hyper *wanted) {
    char name[KEY_SIZE];
    double a, b;
    for (ParamWalk w = {0}; qn_next_param(wanted, &w);) {
        const Param *kind = w.param->kind == PARAM_BOOL ? w.param : &(Param){.kind = PARAM_REAL};
        if (qn_param_key(name, wanted, w.param, 0) && !is_exempt(c, wanted, w.param) &&
            qn_gguf_real(qn_gguf_key(qn_source_gguf(c->checkpoint), name), 0, &a) &&
            qn_gguf_real(qn_gguf_key(qn_source_gguf(c->file), name), 0, &b) &&
            !same_number(a, b, true))
            qn_fault(c, name, "%s in the file, but %s by the checkpoint's settings",
                     spell_value((char[VALUE_SIZE]){0}, kind, b),
                     spell_value((char[VALUE_SIZE]){0}, kind, a));
    }
}

static const char *spell_key(char out[VALUE_SIZE], const GgufKey *key) {
    double number;
    Text text;
    if (!key) return "not set";
    if (qn_gguf_text(key, 0, &text)) return qn_quote(out, VALUE_SIZE, text);
    if (!qn_gguf_real(key, 0, &number)) return "not a number";
    snprintf(out, VALUE_SIZE, "%.7g", number);
    return out;
}

/* Either key may be NULL. */
static void compare_key(Check *c, const GgufKey *wanted, const GgufKey *found) {
    const char *name = (wanted ? wanted : found)->name;
    double a, b;
    Text x, y;
    c->result->stages[STAGE_METADATA].n_checked++;
    if (qn_gguf_real(wanted, 0, &a) && qn_gguf_real(found, 0, &b) && same_number(a, b, true))
        return;
    const bool is_text = qn_gguf_text(wanted, 0, &x);
    if (is_text && qn_gguf_text(found, 0, &y) && text_equal(x, y)) return;

    /* But for the order of samplers, a string only records a setting that no sampler applies. */
    const bool unused = is_text && text_starts(text_of(name), TEXT(SAMPLING)) &&
                        strcmp(name, SAMPLING "sequence") != 0;
    (unused ? qn_note : qn_fault)(c, name, "%s in the file, but %s by the checkpoint's settings",
                                  spell_key((char[VALUE_SIZE]){0}, found),
                                  spell_key((char[VALUE_SIZE]){0}, wanted));
}

/* These decide the text wherever no flag or field says otherwise. */
static void compare_sampling(Check *c) {
    const Gguf *wanted = qn_source_gguf(c->checkpoint), *found = qn_source_gguf(c->file);
    for (const GgufKey *key = wanted->keys; key < wanted->keys + wanted->n_keys; key++)
        if (text_starts(text_of(key->name), TEXT(SAMPLING)))
            compare_key(c, key, qn_gguf_key(found, key->name));
    for (const GgufKey *key = found->keys; key < found->keys + found->n_keys; key++)
        if (text_starts(text_of(key->name), TEXT(SAMPLING)) && !qn_gguf_key(wanted, key->name))
            compare_key(c, NULL, key);
}

void qn_check_adapter_keys(Check *c) {
    const Gguf *wanted = qn_source_gguf(c->checkpoint), *found = qn_source_gguf(c->file);
    qn_check_begin(c, STAGE_METADATA);
    for (const GgufKey *key = wanted->keys; key < wanted->keys + wanted->n_keys; key++)
        compare_key(c, key, qn_gguf_key(found, key->name));
}

static QuernStatus read_hyper(const Check *c, Hyper *h, const Source *source, QuernError *err) {
    return (c->params->is_vision ? qn_tower_hyper : qn_hyper_from_gguf)(h, qn_source_gguf(source),
                                                                        err);
}

/* The settings of another family cannot be compared. */
static bool names_family(Check *c, const char *key, const char *family) {
    Text name = TEXT("");
    qn_gguf_text(qn_gguf_key(qn_source_gguf(c->file), key), 0, &name);
    if (text_equal(name, text_of(family))) return true;
    qn_fault(c, key, "%s in the file, but \"%s\" by the checkpoint's model_type", QUOTED(name),
             family);
    return false;
}

QuernStatus qn_check_metadata(Check *c, QuernError *err) {
    Hyper wanted, found;
    QuernError cause;
    qn_check_begin(c, STAGE_METADATA);
    TRY(read_hyper(c, &wanted, c->checkpoint, err));
    if (!names_family(c, ARCHITECTURE, wanted.family->name)) return QUERN_OK;
    const Tower *tower = wanted.family->tower;
    const bool is_plain =
        qn_gguf_key(qn_source_gguf(c->file), PROJECTOR_KEY); /* or it also hears */
    if (tower &&
        !names_family(c, is_plain ? PROJECTOR_KEY : "clip.vision.projector_type", tower->projector))
        return QUERN_OK;
    if (read_hyper(c, &found, c->file, &cause)) {
        compare_as_written(c, &wanted);
        return qn_fault_from(c, "settings", &cause, err);
    }
    /* llama.cpp's converter gives this length to any model with Mamba-2 layers and no rope. */
    if (found.ssm.n_heads && !found.rope.applied && found.context == 1 << 20)
        found.context = wanted.context;
    simplify(&wanted);
    simplify(&found);
    for (ParamWalk w = {0}; qn_next_param(&wanted, &w);) compare_param(c, &wanted, &found, w.param);
    if (!tower && !qn_source_need_decoder(c->checkpoint, NULL)) compare_sampling(c);
    return QUERN_OK;
}
