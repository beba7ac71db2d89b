/* --imatrix, and the flags that limit it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/json_out.h"
#include "format/imatrix.h"
#include "quant/encode.h"
#include "quantize/job.h"
#include "study/importance.h"

static bool contains_any(const char *name, const StringList *parts) {
    for (size_t i = 0; i < parts->count; i++)
        if (strstr(name, parts->items[i])) return true;
    return false;
}

static bool is_weighted(const GgufTensor *t) {
    if (qn_tensor_role(t) == QUANT_NEVER || !t->size) return false;
    return flags.included.count ? contains_any(t->name, &flags.included)
                                : !contains_any(t->name, &flags.excluded);
}

static QuernStatus check_parts(const Gguf *model, const StringList *parts, const char *flag,
                               QuernError *err) {
    for (size_t p = 0; p < parts->count; p++) {
        size_t i = 0;
        while (i < model->n_tensors && !strstr(model->tensors[i].name, parts->items[p])) i++;
        if (i == model->n_tensors)
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: no tensor's name contains '%.200s'", flag,
                        parts->items[p]);
    }
    return QUERN_OK;
}

static bool is_encoded(const QuantizeJob *job, size_t tensor) {
    EACH_RUNG(rung, job) {
        const WeightType *type = rung->types[tensor];
        if (type != job->model->tensors[tensor].type && type->unpack) return true;
    }
    return false;
}

/* The matrix was made from IN, so it has the layers' numbers from before any pruning. */
static const char *entry_name(const QuantizeJob *job, const GgufTensor *t) {
    return qn_source_original(job->source, t)->name;
}

/* Embeddings and the output seldom have an entry, and what no run reaches cannot have one. */
static QuernStatus check_entries(const QuantizeJob *job, const Imatrix *imatrix, const bool *needed,
                                 size_t *n_values, QuernError *err) {
    const char *lacking = NULL;
    size_t n_lacking = 0;
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const GgufTensor *t = &job->model->tensors[i];
        if (!is_weighted(t)) continue;
        const ImatrixEntry *e = qn_imatrix_find(imatrix, entry_name(job, t));
        const size_t columns = t->dims[0] * t->dims[2];
        if (e && e->n_sums != columns) {
            qn_error_set(err, QUERN_ERR_FORMAT, "%s: has %zu values for tensor %s, which needs %zu",
                         flags.imatrix, e->n_sums, t->name, columns);
            qn_error_hint(err, "use an importance matrix made from this model");
            return QUERN_ERR_FORMAT;
        }
        if (e) *n_values += columns;
        if (e || !is_encoded(job, i)) continue;
        if (!needed[i]) {
            report_detail("%s: is quantized without importance", t->name);
            continue;
        }
        if (!lacking) lacking = entry_name(job, t);
        n_lacking++;
    }
    if (!lacking) return QUERN_OK;
    if (n_lacking == 1)
        qn_error_set(err, QUERN_ERR_FORMAT, "%s: lacks tensor %s", flags.imatrix, lacking);
    else
        qn_error_set(err, QUERN_ERR_FORMAT, "%s: lacks tensor %s and %zu more", flags.imatrix,
                     lacking, n_lacking - 1);
    qn_error_hint(err, "--exclude-weights NAME quantizes such tensors without importance");
    return QUERN_ERR_FORMAT;
}

/* An expert counts by the inputs that it meets, however few; the greatest value becomes 1. */
static void fill_columns(float *columns, const ImatrixEntry *e) {
    double top = 0;
    for (size_t i = 0; i < e->n_sums; i++) top = fmax(top, qn_imatrix_mean(e, i));
    for (size_t i = 0; i < e->n_sums; i++)
        columns[i] = top > 0 ? (float)(qn_imatrix_mean(e, i) / top) : 1;
}

/* Without its folder, so that the output is the same wherever it is made. */
static QuernStatus record_name(const char *key, const char *path, QuernError *err) {
    if (qn_gguf_key(&flags.keys, key)) return QUERN_OK;
    const char *name = file_name_of(path);
    size_t size;
    char *valid = valid_utf8(name, strlen(name), &size);
    const QuernStatus status =
        valid ? qn_gguf_set_string(&flags.keys, key, valid, err) : FAIL_MEMORY(err);
    free(valid);
    return status;
}

static QuernStatus record_count(const char *key, size_t count, QuernError *err) {
    if (!count || qn_gguf_key(&flags.keys, key)) return QUERN_OK;
    return qn_gguf_set_u32(&flags.keys, key, (uint32_t)count, err);
}

static QuernStatus take_imatrix(QuantizeJob *job, Imatrix *imatrix, bool *needed, QuernError *err) {
    size_t n_values = 0, n_used = 0, n_encoded = 0;
    TRY(check_parts(job->model, &flags.included, "--include-weights", err));
    TRY(check_parts(job->model, &flags.excluded, "--exclude-weights", err));
    TRY(qn_imatrix_merge(imatrix, flags.imatrix, err));
    TRY(qn_needed_importance(job->source, needed, err));
    TRY(check_entries(job, imatrix, needed, &n_values, err));

    float *columns = job->importance_values = calloc(n_values + 1, sizeof(float));
    if (!columns) return FAIL_MEMORY(err);
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const GgufTensor *t = &job->model->tensors[i];
        const ImatrixEntry *e =
            is_weighted(t) ? qn_imatrix_find(imatrix, entry_name(job, t)) : NULL;
        if (!e) continue;
        fill_columns(columns, e);
        job->importance[i] = columns;
        columns += e->n_sums;
        n_used++;
        if (is_encoded(job, i)) n_encoded++;
    }
    if (!n_encoded)
        report_warning(
            "--imatrix: no effect, since no tensor that it weights gets a new quantized type");

    TRY(record_name("quantize.imatrix.file", flags.imatrix, err));
    if (imatrix->n_datasets)
        TRY(record_name("quantize.imatrix.dataset", imatrix->datasets[0], err));
    TRY(record_count("quantize.imatrix.entries_count", n_used, err));
    return record_count("quantize.imatrix.chunks_count", qn_imatrix_chunks(imatrix), err);
}

/* As in llama-quantize. Embeddings and the output seldom have an entry anyway. */
static QuernStatus check_unweighted(const QuantizeJob *job, QuernError *err) {
    EACH_RUNG(rung, job) {
        for (size_t i = 0; i < job->model->n_tensors; i++) {
            const GgufTensor *t = &job->model->tensors[i];
            const WeightType *type = rung->types[i];
            const QuantRole role = qn_tensor_role(t);
            if (type == t->type || !is_iq1(type->id)) continue;
            if (role == QUANT_EMBEDDING || role == QUANT_OUTPUT) continue;
            qn_error_set(err, QUERN_ERR_ARGUMENT, "tensor %s: %s needs an importance matrix",
                         t->name, type->name);
            qn_error_hint(err, "pass --imatrix with a file from quern-imatrix, or use --calibrate");
            return QUERN_ERR_ARGUMENT;
        }
    }
    return QUERN_OK;
}

QuernStatus load_importance(QuantizeJob *job, QuernError *err) {
    if (!flags.imatrix) return flags.recipe.has_imatrix ? QUERN_OK : check_unweighted(job, err);
    if (!qn_file_id(new_input(job), flags.imatrix)) job->n_inputs--;
    Imatrix imatrix = {0};
    bool *needed = calloc(job->model->n_tensors + 1, sizeof(bool));
    const QuernStatus status = needed ? take_imatrix(job, &imatrix, needed, err) : FAIL_MEMORY(err);
    free(needed);
    qn_imatrix_free(&imatrix);
    return status;
}
