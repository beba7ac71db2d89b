/* Runs the stages in order, and collects their findings. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "model/embedding.h"
#include "model/head.h"
#include "model/source/checkpoint.h"
#include "model/source/derive.h"
#include "model/source/maker.h"
#include "model/source/override.h"
#include "model/source/peft.h"
#include "model/tower.h"
#include "study/check/reference.h"
#include "tokenizer/tokens.h"

void qn_check_begin(Check *c, Stage stage) {
    c->stage = stage;
    c->result->stages[stage].ran = true;
}

void qn_check_progress(const Check *c, double done, double total) {
    if (c->params->progress) c->params->progress(c->params->arg, c->stage, done, total);
}

PRINTF_LIKE(3, 0)
static void add_finding(Findings *list, const char *name, const char *format, va_list args) {
    if (list->count++ >= MAX_FINDINGS) return;
    Finding *finding = &list->kept[list->count - 1];
    snprintf(finding->name, sizeof(finding->name), "%s", name);
    vsnprintf(finding->detail, sizeof(finding->detail), format, args);
}

void qn_fault(Check *c, const char *name, const char *format, ...) {
    va_list args;
    va_start(args, format);
    add_finding(&c->result->stages[c->stage].faults, name, format, args);
    va_end(args);
}

void qn_doubt(Check *c, const char *name, const char *format, ...) {
    va_list args;
    va_start(args, format);
    add_finding(&c->result->stages[c->stage].doubts, name, format, args);
    va_end(args);
}

void qn_note(Check *c, const char *name, const char *format, ...) {
    va_list args;
    va_start(args, format);
    add_finding(&c->result->stages[c->stage].notes, name, format, args);
    va_end(args);
}

QuernStatus qn_fault_from(Check *c, const char *name, const QuernError *cause, QuernError *err) {
    if (cause->status != QUERN_ERR_FORMAT && cause->status != QUERN_ERR_UNSUPPORTED) {
        if (err) *err = *cause;
        return cause->status;
    }
    char what[sizeof(((Finding *)0)->name)];
    const char *why = cause->message;
    const size_t length = strcspn(why, ": ");
    if (why[length] == ':' && why[length + 1] == ' ' && length < sizeof(what)) {
        snprintf(what, sizeof(what), "%.*s", (int)length, why);
        name = what;
        why += length + 2;
    }
    qn_fault(c, name, "%s", why);
    return QUERN_OK;
}

QuernStatus qn_give_up(Check *c, const QuernError *cause, QuernError *err) {
    for (Stage stage = 0; stage < STAGE_ACTIVATIONS; stage++)
        if (c->result->stages[stage].faults.count) return QUERN_OK;
    qn_check_begin(c, STAGE_ACTIVATIONS);
    return qn_fault_from(c, "model", cause, err);
}

const char *qn_quote(char *out, size_t size, Text text) {
    size_t shown = MIN(text.size, size - sizeof("\"\"..."));
    while (shown && shown < text.size && (text.data[shown] & 0xc0) == 0x80) shown--;
    snprintf(out, size, "\"%.*s\"%s", (int)shown, shown ? text.data : "",
             shown < text.size ? "..." : "");
    return out;
}

static QuernStatus open_adapter(Check *c, QuernError *err) {
    Source *base;
    TRY(qn_source_base(&base, c->params->base, err));
    const QuernStatus status = qn_source_peft(&c->checkpoint, c->params->checkpoint, base, err);
    qn_source_close(base);
    return status;
}

static QuernStatus open_sources(Check *c, QuernError *err) {
    const CheckParams *p = c->params;
    struct stat info;
    const char *misplaced = NULL;
    if (!stat(p->file, &info) && S_ISDIR(info.st_mode)) misplaced = p->file;
    if (!stat(p->checkpoint, &info) && !S_ISDIR(info.st_mode)) misplaced = p->checkpoint;
    if (misplaced) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: %s", misplaced,
                     misplaced == p->checkpoint ? "not a folder" : "a folder, not a GGUF file");
        qn_error_hint(err, "name the folder with config.json first, and then the GGUF file");
        return QUERN_ERR_ARGUMENT;
    }
    TRY(qn_source_open(&c->file, p->file, 0, err));
    if (p->base) return open_adapter(c, err);
    if (p->is_vision) return qn_source_open(&c->checkpoint, p->checkpoint, SOURCE_VISION, err);
    TRY(qn_source_split_latents(&c->file, err));
    unsigned flags = SOURCE_VOCAB; /* a file may leave out the prediction head, or the rest */
    if (qn_source_has_mtp_layer(c->file))
        flags |= qn_source_is_head(c->file) ? SOURCE_HEAD_ONLY : SOURCE_HEAD;
    Hyper h;
    if (!qn_hyper_from_gguf(&h, qn_source_gguf(c->file), NULL) && h.ssm.fused)
        flags |= SOURCE_FUSED_SSM;
    TRY((p->vocab_only ? qn_source_settings : qn_source_open)(&c->checkpoint, p->checkpoint, flags,
                                                              err));
    return p->keys ? qn_source_override(c->checkpoint, p->keys, err) : QUERN_OK;
}

static Method method_of(const Check *c) {
    const Gguf *file = qn_source_gguf(c->file);
    if (c->params->calibrated || qn_gguf_key(file, "quantize.calibration.chunks_count"))
        return METHOD_CALIBRATED;
    for (const GgufKey *key = file->keys; key < file->keys + file->n_keys; key++)
        if (text_starts(text_of(key->name), TEXT("quantize.imatrix."))) return METHOD_IMPORTANCE;
    return METHOD_PLAIN;
}

/* llama.cpp's file of a reranker gives only scores, so those are what is compared. */
static QuernStatus follow_reranker(Check *c, QuernError *err) {
    Gguf *keys = &c->checkpoint->gguf;
    if (!qn_gguf_key(keys, "qwen3.embedding.yes_token") || qn_source_predicts(c->file))
        return QUERN_OK;
    return qn_gguf_set_bool(keys, "qwen3.embedding.headless", true, err);
}

static QuernStatus run_tower_stages(Check *c, QuernError *err) {
    TRY(qn_check_metadata(c, err));
    TRY(qn_check_tensors(c, err));
    return qn_check_tower(c, err);
}

static void note_tower(Check *c) {
    c->result->omits_tower =
        !c->params->tower_apart && qn_checkpoint_has_tower(c->params->checkpoint);
    if (c->result->omits_tower)
        qn_note(c, "vision_config", "the tower is not checked; --mmproj takes its file");
}

static QuernStatus run_stages(Check *c, Reference *reference, QuernError *err) {
    TRY(open_sources(c, err));
    c->result->method = method_of(c);
    const QuernModelParams *model = &c->params->model;
    Affinity affinity;
    TRY(qn_affinity_init(&affinity, model->threads, ALL_CORES, model->cpus, err));
    TRY(qn_pool_placed(&c->pool, &affinity, err));
    if (c->params->vocab_only) return qn_check_tokenizer(c, err);
    if (c->params->base) {
        qn_check_adapter_keys(c);
        return qn_check_tensors(c, err);
    }
    if (c->params->is_vision) return run_tower_stages(c, err);
    TRY(follow_reranker(c, err));
    const bool runs = !qn_source_is_head(c->checkpoint); /* a head needs its model for that */
    if (runs || c->params->n_references) TRY(qn_reference_open(reference, c, err));
    TRY(qn_check_metadata(c, err));
    TRY(qn_check_tokenizer(c, err));
    TRY(qn_check_tensors(c, err));
    if (runs) note_tower(c);
    return runs ? qn_check_activations(c, reference, err) : QUERN_OK;
}

QuernStatus qn_check(const CheckParams *params, CheckResult *result, QuernError *err) {
    Check c = {.params = params, .result = result};
    Reference reference = {0};
    memset(result, 0, sizeof(*result));
    result->is_vision = params->is_vision;
    const QuernStatus status = run_stages(&c, &reference, err);
    qn_reference_close(&reference);
    qn_pool_free(c.pool);
    qn_source_close(c.checkpoint);
    qn_source_close(c.file);
    return status;
}

void qn_check_free(CheckResult *result) {
    free(result->tensors);
    free(result->layers);
    result->tensors = NULL;
    result->layers = NULL;
}
