#include "baseline.h"

#include <string.h>

#include "harness/records.h"
#include "harness/stats.h"

/* Data frames write 512 back as 512.0. */
static void restore_integers(Row *row) {
    for (void *at = json_object_iter(row); at; at = json_object_iter_next(row, at)) {
        const json_t *value = json_object_iter_value(at);
        const double real = json_real_value(value);
        if (json_is_real(value) && real == trunc(real) && fabs(real) < 0x1p53)
            json_object_iter_set_new(row, at, json_integer((json_int_t)real));
    }
}

static QuernStatus add_result(json_t *rows, Row *row, QuernError *err) {
    static const char *const needed[] = {"n_prompt", "n_gen", "avg_ts"};
    restore_integers(row);
    for (size_t i = 0; i < COUNT(needed); i++) {
        const json_t *value = json_object_get(row, needed[i]);
        if (!json_is_number(value) && !json_is_null(value))
            return FAIL(err, QUERN_ERR_FORMAT, "not benchmark results: a row has no number for %s",
                        needed[i]);
    }
    if (!(row_real(row, "avg_ts") > 0)) return QUERN_OK; /* an error row */
    if (!json_object_get(row, "n_depth")) row_set_int(row, "n_depth", 0);
    return json_array_append(rows, row) ? FAIL_MEMORY(err) : QUERN_OK;
}

static QuernStatus add_results(json_t *rows, const json_t *records, QuernError *err) {
    for (size_t i = 0; i < json_array_size(records); i++)
        TRY(add_result(rows, json_array_get(records, i), err));
    return json_array_size(rows) ? QUERN_OK : FAIL(err, QUERN_ERR_FORMAT, "holds no results");
}

QuernStatus baseline_read(json_t **rows, FileId *id, const char *path, QuernError *err) {
    json_auto_t *records = json_array(), *results = json_array();
    TRY(records_read(records, id, path, "save a baseline with -o json or -o jsonl", err));
    if (add_results(results, records, err)) return records_blame(path, err);
    *rows = json_incref(results);
    return QUERN_OK;
}

static bool same_file_name(const Row *a, const Row *b) {
    const char *x = row_text(a, "model_filename"), *y = row_text(b, "model_filename");
    return x && y && !strcmp(file_name_of(x), file_name_of(y));
}

/* A setting that is left out, off or an empty mask gives null. */
static const json_t *setting(const Row *row, const char *field) {
    const json_t *value = json_object_get(row, field);
    const char *text = json_string_value(value);
    return !value || json_is_false(value) || (text && !strcmp(text, "0x0")) ? json_null() : value;
}

/* How well an old row stands for a new one; 0 if it does not. */
static int likeness(const Row *old, const Row *row) {
    static const char *const required[] = {"n_prompt", "n_gen",  "n_depth", "n_batch",
                                           "n_ubatch", "type_k", "type_v",  "n_threads"};
    static const char *const preferred[] = {"model_filename", "isa", "backends", "devices",
                                            "n_gpu_layers"};
    static const char *const optional[] = {"n_threads_batch", "numa",           "cpu_mask",
                                           "cpu_strict",      "cpu_mask_batch", "cpu_strict_batch",
                                           "bf16_inputs"};
    for (size_t i = 0; i < COUNT(required); i++)
        if (json_object_get(old, required[i]) && !rows_agree(old, row, required[i])) return 0;

    const bool same_name = same_file_name(old, row);
    if (!same_name &&
        !(rows_agree(old, row, "model_size") && rows_agree(old, row, "model_n_params")))
        return 0;
    int score = 1 + same_name;
    for (size_t i = 0; i < COUNT(preferred); i++)
        score = 2 * score + rows_agree(old, row, preferred[i]);
    for (size_t i = 0; i < COUNT(optional); i++)
        score = 2 * score + json_equal(setting(old, optional[i]), setting(row, optional[i]));
    return score;
}

static Summary speed(const Row *row) {
    const double stddev = row_real(row, "stddev_ts");
    const size_t n = json_array_size(json_object_get(row, "samples_ts"));
    return (Summary){row_real(row, "avg_ts"), stddev, stddev >= 0 ? n : 0};
}

bool baseline_compare(const json_t *baseline, Row *row) {
    const Row *best = NULL;
    int best_score = 0;
    for (size_t i = 0; i < json_array_size(baseline); i++) {
        const Row *old = json_array_get(baseline, i);
        const int score = likeness(old, row);
        /* Of a sweep over flags that quern lacks, the fastest is the one to beat. */
        if (score > best_score ||
            (best && score == best_score && speed(old).mean > speed(best).mean)) {
            best = old;
            best_score = score;
        }
    }
    if (!best) return false;

    const Ratio ratio = ratio_of_means(speed(row), speed(best));
    row_set_real(row, "baseline_ts", speed(best).mean);
    row_set_real(row, "baseline_stddev_ts", speed(best).stddev);
    row_set_real(row, "ratio", ratio.value);
    row_set_real(row, "ratio_low", ratio.low);
    row_set_real(row, "ratio_high", ratio.high);
    return true;
}
