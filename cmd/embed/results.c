/* Writing vectors and scores, and keeping the best ones for --top. */
#include "results.h"

#include <math.h>
#include <stdlib.h>

#include "cli/json_out.h"
#include "format/npy.h"

/* Less than the numbers of a vector take in JSON, with their nine digits and their commas. */
enum { JSON_BYTES_PER_VALUE = 10 };

typedef struct ScoredLine {
    float score;
    size_t index;
    json_t *record;
} ScoredLine;

QuernStatus results_begin(Results *r, int64_t n_rows, QuernError *err) {
    r->texts = json_array();
    if (!r->texts) return FAIL_MEMORY(err);
    const int n_dims = r->scores && r->width == 1 ? 1 : 2;
    if (r->npy) return qn_npy_begin(r->file, n_dims, (int64_t[]){n_rows, r->width}, err);
    if (r->top || r->llama_format || !n_rows) return QUERN_OK;
    return qn_output_reserve(r->file, (size_t)n_rows * r->width * JSON_BYTES_PER_VALUE, err);
}

QuernStatus results_expect(Results *r, Text text, QuernError *err) {
    if (!r->scores || r->npy || r->llama_format) return QUERN_OK;
    return json_array_append_new(r->texts, json_bytes(text.data, text.size)) ? FAIL_MEMORY(err)
                                                                             : QUERN_OK;
}

/* JSON. Jansson's functions take NULL for a value that could not be made, and fail in turn. */

static json_t *list_of(const float *values, int count) {
    json_t *list = json_array();
    for (int i = 0; i < count; i++) list_add(&list, json_real(values[i]));
    return list;
}

static json_t *record_of(Results *r, const Embedded *x) {
    json_t *record = json_pack("{sI si}", "index", (json_int_t)x->index, "n_tokens", x->n_tokens);
    int failed = x->n_cut && json_object_set_new(record, "n_cut", json_integer(x->n_cut));
    if (r->scores) {
        failed |= x->width == 1
                      ? json_object_set_new(record, "score", json_real(x->values[0]))
                      : json_object_set_new(record, "scores", list_of(x->values, x->width));
        failed |= json_object_set(record, "text", json_array_get(r->texts, 0));
        json_array_remove(r->texts, 0);
    } else if (r->nested) {
        json_t *rows = json_array();
        for (int i = 0; i < x->n_rows; i++)
            failed |=
                json_array_append_new(rows, list_of(x->values + (size_t)i * x->width, x->width));
        failed |= json_object_set_new(record, "embedding", rows);
    } else {
        failed |= json_object_set_new(record, "embedding", list_of(x->values, x->width));
    }
    if (!failed) return record;
    json_decref(record);
    return NULL;
}

static QuernStatus write_record(Results *r, const json_t *record, QuernError *err) {
    char *line = dump_json(record, JSON_REAL_PRECISION(9)); /* gives any float back exactly */
    if (!line) return FAIL_MEMORY(err);
    r->bytes.size = 0;
    buffer_add(&r->bytes, line, strlen(line));
    free(line);
    buffer_add(&r->bytes, "\n", 1);
    if (r->bytes.failed) return FAIL_MEMORY(err);
    return qn_output_write(r->file, r->bytes.data, r->bytes.size, err);
}

/* Ranking */

static int better_first(const void *x, const void *y) {
    const ScoredLine *a = x, *b = y;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

static void keep_best(Results *r, size_t count) {
    ScoredLine *all = (ScoredLine *)r->best.data;
    const size_t n = BUFFER_COUNT(r->best, ScoredLine);
    if (n) qsort(all, n, sizeof(*all), better_first);
    for (size_t i = count; i < n; i++) json_decref(all[i].record);
    r->best.size = MIN(n, count) * sizeof(*all);
}

static QuernStatus rank(Results *r, ScoredLine entry, QuernError *err) {
    buffer_add(&r->best, &entry, sizeof(entry));
    if (r->best.failed) return FAIL_MEMORY(err);
    json_incref(entry.record);
    if (BUFFER_COUNT(r->best, ScoredLine) >= 2 * r->top) keep_best(r, r->top);
    return QUERN_OK;
}

/* Both have unit length. */
static float cosine(const float *a, const float *b, int width) {
    double sum = 0;
    for (int i = 0; i < width; i++) sum += (double)a[i] * b[i];
    return (float)sum;
}

/* Powers are taken of shares of the largest value, so that no p overflows. */
static void normalize(float *to, const float *from, int width, int norm) {
    enum { INT16_RANGE = 32760 };
    double largest = 0, sum = 0;
    for (int i = 0; i < width; i++) largest = fmax(largest, fabsf(from[i]));
    for (int i = 0; norm != NORM_INT16 && i < width; i++)
        sum += pow(fabsf(from[i]) / largest, norm);
    const double length = largest * (norm == NORM_INT16 ? 1.0 / INT16_RANGE : pow(sum, 1.0 / norm));
    for (int i = 0; i < width; i++) to[i] = largest ? (float)(from[i] / length) : 0;
}

QuernStatus results_take(Results *r, const Embedded *result, QuernError *err) {
    Embedded x = *result;
    float score;
    if (r->query) {
        score = cosine(r->query, x.values, x.width);
        x.values = &score;
        x.width = 1;
    }
    x.index = r->n_texts++;
    r->n_tokens += x.n_tokens;
    if (x.n_cut) r->n_cut++;
    r->n_rows += x.n_rows;
    const size_t n_values = (size_t)x.n_rows * x.width;
    for (size_t i = 0; i < n_values; i++)
        if (!isfinite(x.values[i]))
            return FAIL(err, QUERN_ERR_FORMAT, "the model: gives values that are not finite");

    if (r->norm != NORM_NONE) {
        float *scaled = buffer_reuse(&r->scaled, n_values * sizeof(float));
        if (!scaled) return FAIL_MEMORY(err);
        for (size_t at = 0; at < n_values; at += x.width)
            normalize(scaled + at, x.values + at, x.width, r->norm);
        x.values = scaled;
    }

    if (r->llama_format) return llama_format_take(r, &x, err);
    if (r->npy) return qn_output_write(r->file, x.values, n_values * sizeof(float), err);
    json_auto_t *record = record_of(r, &x);
    if (!record) return FAIL_MEMORY(err);
    return r->top ? rank(r, (ScoredLine){x.values[0], x.index, record}, err)
                  : write_record(r, record, err);
}

QuernStatus results_end(Results *r, QuernError *err) {
    keep_best(r, r->top);
    for (size_t i = 0; i < BUFFER_COUNT(r->best, ScoredLine); i++)
        TRY(write_record(r, ((const ScoredLine *)r->best.data)[i].record, err));
    if (r->llama_format) TRY(llama_format_end(r, err));
    return qn_output_commit(r->file, err);
}

void results_free(Results *r) {
    keep_best(r, 0);
    json_decref(r->texts);
    qn_output_close(r->file);
    free(r->best.data);
    free(r->bytes.data);
    free(r->scaled.data);
    free(r->vectors.data);
    free(r->query);
}
