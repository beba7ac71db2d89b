/* The third stage: finds each of the checkpoint's tensors in the file, and whatever else is there.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/embedding.h"
#include "model/head.h"
#include "model/source/checkpoint.h"
#include "model/tower.h"
#include "study/check/values.h"

typedef struct TensorMatcher {
    Check *check;
    bool *claimed; /* for each of the file's tensors */
    NormRescale rescale;
    double coarsest; /* the largest typical error among the file's types */
    double done, total;
    size_t n_audio; /* tensors of a vision file that also hears */
} TensorMatcher;

/* Some converters join two tensors of experts, so that each matrix has the rows of both. */
static const GgufTensor *find_joined(const Gguf *file, const char *name, int *part) {
    static const char *const parts[] = {"ffn_gate_exps", "ffn_up_exps"};
    for (*part = 0; *part < 2; ++*part) {
        const char *at = strstr(name, parts[*part]);
        char joined[2 * GGUF_MAX_NAME];
        if (!at) continue;
        snprintf(joined, sizeof(joined), "%.*sffn_gate_up_exps%s", (int)(at - name), name,
                 at + strlen(parts[*part]));
        return qn_gguf_tensor(file, joined);
    }
    return NULL;
}

static float read_scalar(const Source *source, const GgufTensor *t) {
    double stored; /* the widest type */
    float value;
    qn_source_read(source, t, 0, 1, &stored);
    qn_decode(t->type, &value, &stored, 1);
    return value;
}

/* A tower's clamp has an infinite limit on a side that it leaves open, and that has no error to
 * measure. Returns whether this is one. */
static bool compare_open_limit(Check *c, const GgufTensor *wanted, const GgufTensor *found) {
    if (!c->params->is_vision || wanted->dims[0] * tensor_rows(wanted) != 1) return false;
    const float own = read_scalar(c->checkpoint, wanted), given = read_scalar(c->file, found);
    if (isinf(own) && given != own)
        qn_fault(c, found->name, "it is %.4g, but %.4g in the checkpoint", given, own);
    return isinf(own);
}

/* `part` is -1 unless `found` is two joined. */
static QuernStatus compare(TensorMatcher *c, const GgufTensor *wanted, const GgufTensor *found,
                           int part, QuernError *err) {
    Check *check = c->check;
    TensorPair pair = {wanted, found, wanted->dims[1], .first_row = MAX(part, 0) * wanted->dims[1]};
    int64_t dims[GGUF_MAX_DIMS];
    memcpy(dims, wanted->dims, sizeof(dims));
    if (part >= 0) dims[1] *= 2;
    c->claimed[found - qn_source_gguf(check->file)->tensors] = true;

    /* The tokenizer's stage has made sure that only padding is added or cut. */
    const GgufKey *tokens = qn_gguf_key(qn_source_gguf(check->file), "tokenizer.ggml.tokens");
    const GgufKey *own = qn_gguf_key(qn_source_gguf(check->checkpoint), "tokenizer.ggml.tokens");
    if (tokens && tokens->count && own && dims[1] == (int64_t)own->count &&
        found->dims[1] == (int64_t)tokens->count) {
        dims[1] = found->dims[1];
        pair.rows = MIN(pair.rows, dims[1]);
    }
    QuernError cause;
    const int n_dims = MAX(wanted->n_dims, found->n_dims);
    if (qn_check_shape(found->name, n_dims, found->dims, n_dims, dims, &cause))
        return qn_fault_from(check, found->name, &cause, err);
    if (compare_open_limit(check, wanted, found)) return QUERN_OK;
    pair.limits =
        qn_type_limits(found->type, check->result->method, upstream_of(found, c->coarsest));
    pair.rescale = &c->rescale;
    pair.undoes_rescale = c->rescale.count && found->type->unpack &&
                          !strcmp(c->rescale.matrix->name, "token_embd.weight") &&
                          qn_tensor_layer(found->name) == 0;
    return qn_compare_values(check, &pair, err);
}

/* A file may spell out an output that the checkpoint ties to the embeddings. */
static QuernStatus check_surplus(TensorMatcher *c, const GgufTensor *found, const Hyper *h,
                                 QuernError *err) {
    const GgufTensor *tied =
        qn_gguf_tensor(qn_source_gguf(c->check->checkpoint), "token_embd.weight");
    if (tied && !strcmp(found->name, "output.weight")) return compare(c, tied, found, -1, err);
    if (c->check->params->is_vision && qn_is_audio_tensor(found->name))
        c->n_audio++;
    else if (h && qn_is_mtp_tensor(h, found->name))
        qn_note(c->check, found->name, "the model does not use it, so it is not checked");
    else
        qn_fault(c->check, found->name, "the checkpoint has nothing that becomes this tensor");
    return QUERN_OK;
}

static QuernStatus allow_for_calibration(TensorMatcher *c, QuernError *err) {
    const Gguf *file = qn_source_gguf(c->check->file);
    for (size_t i = 0; i < file->n_tensors; i++)
        c->coarsest = MAX(c->coarsest, qn_typical_error(file->tensors[i].type));
    TRY(qn_rescale_find(&c->rescale, c->check, err));
    c->check->result->is_rescaled = c->rescale.count;
    if (c->rescale.count)
        qn_note(c->check, c->rescale.norm->name,
                "calibration has moved scale from %d of its channels to %s, so adapters of that no "
                "longer fit",
                c->rescale.count, c->rescale.matrix->name);
    return QUERN_OK;
}

static QuernStatus compare_all(TensorMatcher *c, QuernError *err) {
    const Gguf *wanted = qn_source_gguf(c->check->checkpoint),
               *file = qn_source_gguf(c->check->file);
    for (size_t i = 0; i < wanted->n_tensors; i++) c->total += (double)wanted->tensors[i].size;
    for (const GgufTensor *t = wanted->tensors; t < wanted->tensors + wanted->n_tensors; t++) {
        int part = -1;
        const GgufTensor *found = qn_gguf_tensor(file, t->name);
        if (!found) found = find_joined(file, t->name, &part);
        if (found)
            TRY(compare(c, t, found, part, err));
        else if (strcmp(t->name, "output.weight") != 0 || qn_source_predicts(c->check->checkpoint))
            qn_fault(c->check, t->name, "the checkpoint has this tensor, and the file lacks it");
        c->done += (double)t->size;
        qn_check_progress(c->check, c->done, c->total);
    }
    if (qn_checkpoint_has_head(c->check->checkpoint) && !qn_source_has_mtp_layer(c->check->file))
        qn_note(c->check, MTP_LAYERS_KEY, "the file lacks the checkpoint's prediction head");
    Hyper h;
    const bool understood = !qn_hyper_from_gguf(&h, file, NULL);
    for (size_t i = 0; i < file->n_tensors; i++)
        if (!c->claimed[i]) TRY(check_surplus(c, &file->tensors[i], understood ? &h : NULL, err));
    if (c->n_audio)
        qn_note(c->check, "a.*",
                "quern runs no encoder of sound, so its %zu tensors are not checked", c->n_audio);
    return QUERN_OK;
}

QuernStatus qn_check_tensors(Check *check, QuernError *err) {
    CheckResult *result = check->result;
    TensorMatcher c = {.check = check};
    qn_check_begin(check, STAGE_TENSORS);
    c.claimed = calloc(qn_source_gguf(check->file)->n_tensors + 1, sizeof(bool));
    result->tensors =
        calloc(qn_source_gguf(check->checkpoint)->n_tensors + 1, sizeof(TensorResult));
    QuernStatus status = c.claimed && result->tensors ? QUERN_OK : FAIL_MEMORY(err);
    if (!status) status = allow_for_calibration(&c, err);
    if (!status) status = compare_all(&c, err);
    result->stages[STAGE_TENSORS].n_checked = result->n_tensors;
    free(c.rescale.factors);
    free(c.claimed);
    return status;
}
