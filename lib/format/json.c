/* Parsing JSON with Jansson, within limits on its size, its depth and its number of values. */
#include "format/json.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "format/sniff.h"

static _Thread_local bool ran_out;

static void *allocate(size_t size) {
    void *block = ran_out ? NULL : malloc(size);
    ran_out = !block;
    return block;
}

void qn_json_guard_memory(void) {
    json_set_alloc_funcs(allocate, free);
}

QuernStatus qn_json_check_shape(Text text, size_t max_values, size_t max_depth, const char *what,
                                QuernError *err) {
    size_t depth = 0, values = 0;
    bool quoted = false;
    for (size_t i = 0; i < text.size; i++) {
        const char c = text.data[i];
        if (c == '"') {
            quoted = !quoted;
        } else if (quoted) {
            if (c == '\\') i++;
        } else if (c == '[' || c == '{') {
            depth++;
            values++;
        } else if (c == ']' || c == '}') {
            if (depth) depth--;
        } else if (c == ',') {
            values++;
        }
        if (depth > max_depth)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: is nested over %zu deep", what, max_depth);
        if (values > max_values)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: has over %zu values", what, max_values);
    }
    return QUERN_OK;
}

static QuernStatus parse(json_t **json, const void *text, size_t size, size_t flags,
                         const char *what, QuernError *err) {
    *json = NULL;
    TRY(qn_refuse_other_kind(text, size, what, "JSON text", err));
    if (size > JSON_MAX_BYTES)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: has %zu bytes of JSON; the limit is %d", what, size,
                    JSON_MAX_BYTES);
    const Text bare = without_bom((Text){text, size});
    TRY(qn_json_check_shape(bare, JSON_MAX_VALUES, JSON_PARSER_MAX_DEPTH, what, err));
    json_error_t error;
    *json =
        json_loadb(bare.data, bare.size, flags | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
    if (*json && !ran_out) return QUERN_OK;
    json_decref(*json);
    *json = NULL;
    if (ran_out || json_error_code(&error) == json_error_out_of_memory) {
        ran_out = false;
        return FAIL(err, QUERN_ERR_MEMORY, "%s: out of memory", what);
    }
    const bool cut_short = json_error_code(&error) == json_error_premature_end_of_input;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: line %d, column %d: %s JSON: %s", what, error.line,
                error.column, cut_short ? "incomplete" : "invalid", error.text);
}

QuernStatus qn_json_parse(json_t **json, const void *text, size_t size, const char *what,
                          QuernError *err) {
    return parse(json, text, size, JSON_REJECT_DUPLICATES, what, err);
}

/* Python writes an infinity as a word that JSON lacks, and Mamba-2's settings all have one. It
 * becomes a number past every limit, with as many characters, so that messages keep their columns.
 */
static void respell_infinities(char *text, size_t size) {
    static const char word[] = "Infinity", number[sizeof(word)] = "1.79e308";
    const size_t length = sizeof(word) - 1;
    bool quoted = false;
    for (size_t i = 0; i + length <= size; i++) {
        if (text[i] == '"')
            quoted = !quoted;
        else if (quoted && text[i] == '\\')
            i++;
        else if (!quoted && i && strchr("[,:- \t\r\n", text[i - 1]) &&
                 !memcmp(text + i, word, length))
            memcpy(text + i, number, length);
    }
}

static QuernStatus parse_file(json_t **json, const MappedFile *file, const char *path,
                              QuernError *err) {
    QuernStatus status = parse(json, file->data, file->size, 0, path, err);
    if (status != QUERN_ERR_FORMAT || !file->size || file->size > JSON_MAX_BYTES) return status;
    char *text = malloc(file->size);
    if (!text) return FAIL_MEMORY(err);
    respell_infinities(memcpy(text, file->data, file->size), file->size);
    if (memcmp(text, file->data, file->size) != 0)
        status = parse(json, text, file->size, 0, path, err);
    free(text);
    return status;
}

QuernStatus qn_json_load(json_t **json, const char *path, QuernError *err) {
    MappedFile file;
    *json = NULL;
    TRY(qn_file_map(&file, path, err));
    const QuernStatus status = parse_file(json, &file, path, err);
    qn_file_unmap(&file);
    if (status || json_is_object(*json)) return status;
    json_decref(*json);
    *json = NULL;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: holds a JSON array, not an object", path);
}

QuernStatus qn_json_load_optional(json_t **json, const char *folder, const char *name,
                                  QuernError *err) {
    char path[PATH_MAX];
    struct stat info;
    *json = NULL;
    TRY(qn_path(path, err, "%s/%s", folder, name));
    /* A dangling link is a damaged folder, not an absent file. */
    return lstat(path, &info) && errno == ENOENT ? QUERN_OK : qn_json_load(json, path, err);
}

bool qn_json_int(const json_t *json, int64_t *value) {
    const double number = json_number_value(json);
    if (!json_is_number(json) || fabs(number) > 0x1p53 || number != floor(number)) return false;
    *value = (int64_t)number;
    return true;
}

bool qn_json_digits(const json_t *json, int64_t *value) {
    const Text text = text_of_json(json);
    if (!text.data) return qn_json_int(json, value);
    if (!text.size || strspn(text.data, "0123456789") != text.size) return false;
    *value = strtoll(text.data, NULL, 10);
    return true;
}

const json_t *qn_model_setting(const json_t *config, const char *name) {
    const json_t *value = json_object_get(config, name);
    if (value && !json_is_null(value)) return value;
    return json_object_get(json_object_get(config, "text_config"), name);
}
