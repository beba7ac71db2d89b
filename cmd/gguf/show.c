/* quern-gguf show: a file's keys and tensors, as a listing or as JSON. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/json_out.h"
#include "commands.h"

enum { BRIEF_ELEMENTS = 5, BRIEF_BYTES = 60, MAX_NAME_COLUMN = 48 };

typedef char Digits[32];

/* Spells a number or a boolean; a real gets the fewest digits that read back the same. */
static const char *spell(Digits out, const GgufKey *key, size_t i) {
    int64_t whole;
    double real;
    if (qn_gguf_int(key, i, &whole)) {
        if (key->type == GGUF_BOOL) return whole ? "true" : "false";
        snprintf(out, sizeof(Digits), "%" PRId64, whole);
    } else if (key->type == GGUF_U64) {
        uint64_t large;
        memcpy(&large, (const char *)key->data + i * sizeof(large), sizeof(large));
        snprintf(out, sizeof(Digits), "%" PRIu64, large);
    } else if (qn_gguf_real(key, i, &real)) {
        for (int digits = 6; digits <= 17; digits++) {
            snprintf(out, sizeof(Digits), "%.*g", digits, real);
            if ((key->type == GGUF_F32 ? strtof(out, NULL) : strtod(out, NULL)) == real) break;
        }
    }
    return out;
}

static json_t *element_json(const GgufKey *key, size_t i) {
    Text text;
    int64_t whole;
    if (qn_gguf_text(key, i, &text)) return json_bytes(text.data, text.size);
    if (qn_gguf_int(key, i, &whole))
        return key->type == GGUF_BOOL ? json_boolean(whole) : json_integer(whole);
    Digits digits;
    const double real = strtod(spell(digits, key, i), NULL);
    return key->type != GGUF_U64 && isfinite(real) ? json_real(real) : json_string(digits);
}

static json_t *value_json(const GgufKey *key) {
    if (!key->is_array) return element_json(key, 0);
    json_t *array = json_array();
    for (size_t i = 0; i < key->count; i++) list_add(&array, element_json(key, i));
    return array;
}

static json_t *keys_json(const Gguf *gguf) {
    json_t *keys = json_object();
    for (size_t i = 0; keys && i < gguf->n_keys; i++) {
        const GgufKey *key = &gguf->keys[i];
        json_t *name = json_text(key->name);
        json_t *entry = json_pack("{s:s+, s:o}", "type", qn_gguf_types[key->type].name,
                                  key->is_array ? "[]" : "", "value", value_json(key));
        if (json_object_set_new(keys, json_string_value(name), entry)) {
            json_decref(keys);
            keys = NULL;
        }
        json_decref(name);
    }
    return keys;
}

static json_t *tensors_json(const Gguf *gguf) {
    json_t *tensors = json_array();
    const GgufTensor *t = gguf->tensors;
    for (size_t shard = 0; shard < gguf->n_files; shard++) {
        for (size_t i = 0; i < gguf->shard_tensors[shard]; i++, t++) {
            json_t *dims = json_array();
            for (int d = 0; d < t->n_dims; d++) list_add(&dims, json_integer(t->dims[d]));
            json_t *entry = json_pack("{s:o, s:s, s:o, s:I, s:I, s:I}", "name", json_text(t->name),
                                      "type", t->type->name, "dims", dims, "size",
                                      (json_int_t)t->size, "shard", (json_int_t)shard, "offset",
                                      (json_int_t)(t->data - gguf->files[shard].data));
            list_add(&tensors, entry);
        }
    }
    return tensors;
}

typedef struct Totals {
    int64_t params, weight_bytes, file_bytes;
} Totals;

static Totals add_up(const Gguf *gguf) {
    Totals totals = {0};
    for (size_t i = 0; i < gguf->n_files; i++) totals.file_bytes += (int64_t)gguf->files[i].size;
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        totals.params += gguf->tensors[i].dims[0] * tensor_rows(&gguf->tensors[i]);
        totals.weight_bytes += (int64_t)gguf->tensors[i].size;
    }
    return totals;
}

static json_t *file_json(const Gguf *gguf, const char *path) {
    json_t *files = json_array();
    for (size_t i = 0; i < gguf->n_files; i++) {
        char shard[PATH_MAX];
        const bool split =
            gguf->n_files > 1 && !qn_gguf_shard_path(shard, path, i, gguf->n_files, NULL);
        list_add(&files, json_text(split ? shard : path));
    }
    const Totals totals = add_up(gguf);
    return json_pack("{s:o, s:I, s:I, s:o, s:o}", "files", files, "size",
                     (json_int_t)totals.file_bytes, "n_params", (json_int_t)totals.params, "keys",
                     keys_json(gguf), "tensors", tensors_json(gguf));
}

static void print_element(const GgufKey *key, size_t i, size_t limit, const char *quote) {
    Text text;
    if (!qn_gguf_text(key, i, &text)) {
        fputs(spell((Digits){0}, key, i), stdout);
        return;
    }
    size_t size = MIN(text.size, limit);
    while (size && size < text.size && (text.data[size] & 0xc0) == 0x80) size--;
    fputs(quote, stdout);
    print_escaped(stdout, text.data, size);
    fputs(quote, stdout);
    if (size < text.size) printf("... (%zu bytes)", text.size);
}

static void print_name(const char *name, size_t width) {
    print_escaped(stdout, name, strlen(name));
    printf("%*s", (int)(width - MIN(width, strlen(name)) + 2), "");
}

static void print_keys(const Gguf *gguf, bool all) {
    size_t width = 0;
    for (size_t i = 0; i < gguf->n_keys; i++) width = MAX(width, strlen(gguf->keys[i].name));
    for (size_t i = 0; i < gguf->n_keys; i++) {
        const GgufKey *key = &gguf->keys[i];
        const size_t shown = all ? key->count : MIN(key->count, BRIEF_ELEMENTS);
        Digits type;
        snprintf(type, sizeof(type), key->is_array ? "%s[%zu]" : "%s",
                 qn_gguf_types[key->type].name, key->count);
        print_name(key->name, MIN(width, MAX_NAME_COLUMN));
        printf("%-14s  ", type);
        for (size_t j = 0; j < shown; j++) {
            if (j) fputs(", ", stdout);
            print_element(key, j, all ? SIZE_MAX : BRIEF_BYTES, "\"");
        }
        puts(shown < key->count ? ", ..." : "");
    }
}

static void print_tensors(const Gguf *gguf) {
    size_t width = 0;
    for (size_t i = 0; i < gguf->n_tensors; i++) width = MAX(width, strlen(gguf->tensors[i].name));
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        print_name(t->name, width);
        printf("%-7s  %11zu  [", t->type->name, t->size);
        for (int d = 0; d < t->n_dims; d++) printf("%s%" PRId64, d ? ", " : "", t->dims[d]);
        puts("]");
    }
}

static void print_file(const Gguf *gguf, const char *path, bool all) {
    const Totals totals = add_up(gguf);
    print_escaped(stdout, path, strlen(path));
    printf(": %" PRId64 " bytes", totals.file_bytes);
    if (gguf->n_files > 1) printf(" in %zu shards", gguf->n_files);
    printf(", %zu keys, %zu tensors", gguf->n_keys, gguf->n_tensors);
    if (totals.params)
        printf(", %" PRId64 " weights of %.2f bits", totals.params,
               8.0 * (double)totals.weight_bytes / (double)totals.params);
    puts(gguf->n_keys ? "\n" : "");
    print_keys(gguf, all);
    if (gguf->n_tensors) putchar('\n');
    print_tensors(gguf);
}

static bool needs_17_digits(const GgufKey *key) {
    double real;
    for (size_t i = 0; key->type == GGUF_F64 && qn_gguf_real(key, i, &real); i++) {
        Digits digits;
        snprintf(digits, sizeof(digits), "%.15g", real);
        if (isfinite(real) && strtod(digits, NULL) != real) return true;
    }
    return false;
}

/* print_json(), with enough digits for every value of these keys to read back the same. */
static QuernStatus print_exact_json(json_t *value, const GgufKey *keys, size_t n_keys,
                                    QuernError *err) {
    size_t i = 0;
    while (i < n_keys && !needs_17_digits(&keys[i])) i++;
    if (i == n_keys) return print_json(value, err);
    char *line = dump_json(value, JSON_REAL_PRECISION(17));
    json_decref(value);
    if (!line) return FAIL_MEMORY(err);
    puts(line);
    free(line);
    return QUERN_OK;
}

int show_file(const char *path, bool all) {
    Gguf gguf;
    QuernError err;
    QuernStatus status = qn_gguf_open(&gguf, path, &err);
    if (!status && cli.json)
        status = print_exact_json(file_json(&gguf, path), gguf.keys, gguf.n_keys, &err);
    if (!status && !cli.json) print_file(&gguf, path, all);
    qn_gguf_close(&gguf);
    return status ? report_error(&err) : EXIT_OK;
}

static QuernStatus print_value(const GgufKey *key, QuernError *err) {
    Text text;
    if (cli.json) return print_exact_json(value_json(key), key, 1, err);
    if (!key->is_array && qn_gguf_text(key, 0, &text) && !isatty(STDOUT_FILENO)) {
        fwrite(text.data, 1, text.size, stdout);
        return QUERN_OK;
    }
    for (size_t i = 0; i < key->count; i++) {
        print_element(key, i, SIZE_MAX, "");
        putchar('\n');
    }
    return QUERN_OK;
}

int show_key(const char *path, const char *name) {
    Gguf gguf;
    QuernError err;
    if (qn_gguf_open_keys(&gguf, path, &err)) return report_error(&err);
    const GgufKey *key = qn_gguf_key(&gguf, name);
    const QuernStatus status =
        key ? print_value(key, &err)
            : FAIL(&err, QUERN_ERR_FORMAT, "%s: has no key '%s'", path, name);
    qn_gguf_close(&gguf);
    return status ? report_error(&err) : EXIT_OK;
}
