#include "records.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/input.h"

enum { MAX_BYTES = 256 << 20 };

static QuernStatus syntax_error(const char *text, size_t at, const json_error_t *why,
                                const char *hint, QuernError *err) {
    int line = why->line;
    for (size_t i = 0; i < at; i++) line += text[i] == '\n';
    qn_error_set(err, QUERN_ERR_FORMAT, "line %d: not JSON: %s", line, why->text);
    qn_error_hint(err, "%s", hint);
    return QUERN_ERR_FORMAT;
}

static QuernStatus parse(json_t *records, const char *text, size_t size, const char *hint,
                         QuernError *err) {
    for (size_t at = 0;;) {
        while (at < size && isspace((unsigned char)text[at])) at++;
        if (at == size) return QUERN_OK;
        json_error_t why;
        json_auto_t *value = json_loadb(text + at, size - at, JSON_DISABLE_EOF_CHECK, &why);
        if (!value) return syntax_error(text, at, &why, hint, err);
        at += (size_t)why.position;
        if ((json_is_array(value) ? json_array_extend : json_array_append)(records, value))
            return FAIL_MEMORY(err);
    }
}

QuernStatus records_blame(const char *path, QuernError *err) {
    qn_error_prefix(err, strcmp(path, "-") ? path : "standard input");
    return err->status;
}

QuernStatus records_read(json_t *records, FileId *id, const char *path, const char *hint,
                         QuernError *err) {
    TextInput input = {0};
    char *text = NULL;
    size_t size;
    QuernStatus status = input_open(&input, path, err);
    if (!status) status = input_read_settings(&input, MAX_BYTES, &text, &size, err);
    if (!status && parse(records, text, size, hint, err)) status = records_blame(path, err);
    *id = input.id;
    free(text);
    input_close(&input);
    return status;
}
