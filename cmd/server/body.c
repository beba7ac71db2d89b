#include "body.h"

#include <stdarg.h>
#include <stdlib.h>

#include "cli/tool.h"

QuernStatus parse_body(json_t **json, const uint8_t *body, size_t size, QuernError *err) {
    const Text text = size ? without_bom(text_at(body, size)) : TEXT("{}");
    TRY(qn_json_check_shape(text, MAX_VALUES, MAX_NESTING, "body", err));
    json_error_t error;
    *json = json_loadb(text.data, text.size, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (json_is_object(*json)) return QUERN_OK;
    if (*json) return FAIL(err, QUERN_ERR_FORMAT, "body: must be a JSON object");
    if (json_error_code(&error) == json_error_out_of_memory) return FAIL_MEMORY(err);
    const bool is_valid = json_error_code(&error) == json_error_numeric_overflow;
    return FAIL(err, QUERN_ERR_FORMAT, "body: line %d, column %d: %s: %s", error.line, error.column,
                is_valid ? "a number past 64 bits" : "invalid JSON", error.text);
}

void field_fails(Fields *f, const char *name, const char *format, ...) {
    if (f->status) return;
    char why[sizeof(f->err->message)];
    va_list args;
    va_start(args, format);
    vsnprintf(why, sizeof(why), format, args);
    va_end(args);
    f->status = FAIL(f->err, QUERN_ERR_ARGUMENT, "%s: %s", name, why);
}

const json_t *get_any(const Fields *f, const char *name) {
    const json_t *value = json_object_get(f->json, name);
    return f->status || json_is_null(value) ? NULL : value;
}

void field_is_needed(Fields *f, const char *name) {
    if (!get_any(f, name)) field_fails(f, name, "is required");
}

bool asks_for_something(const json_t *value) {
    return json_is_true(value) || json_number_value(value) != 0 || json_array_size(value) ||
           json_object_size(value) || json_string_length(value);
}

const json_t *get_typed(Fields *f, const char *name, json_type type) {
    static const char *const kinds[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list", [JSON_STRING] = "a string"};
    const json_t *value = get_any(f, name);
    if (!value || json_typeof(value) == type) return value;
    field_fails(f, name, "must be %s", kinds[type]);
    return NULL;
}

bool get_flag(Fields *f, const char *name, bool *value) {
    const json_t *json = get_any(f, name);
    if (json_is_boolean(json))
        *value = json_is_true(json);
    else if (json)
        field_fails(f, name, "must be true or false");
    return json && !f->status;
}

bool get_long(Fields *f, const char *name, int64_t *value) {
    const json_t *json = get_any(f, name);
    if (json_is_integer(json))
        *value = json_integer_value(json);
    else if (json && !qn_json_int(json, value))
        field_fails(f, name, "must be a whole number");
    return json && !f->status;
}

bool get_int(Fields *f, const char *name, int32_t min, int32_t max, int32_t *value) {
    int64_t number = 0;
    if (!get_long(f, name, &number)) return false;
    if (number < min || number > max)
        field_fails(f, name, "must be from %d to %d, not %lld", min, max, (long long)number);
    else
        *value = (int32_t)number;
    return !f->status;
}

bool get_real(Fields *f, const char *name, double min, double max, float *value) {
    const json_t *json = get_any(f, name);
    if (!json) return false;
    const double number = json_number_value(json);
    if (!json_is_number(json))
        field_fails(f, name, "must be a number");
    else if (number < min || number > max)
        field_fails(f, name, "must be from %g to %g, not %g", min, max, number);
    else
        *value = (float)number;
    return !f->status;
}

bool get_text(Fields *f, const char *name, Text *value) {
    const json_t *json = get_typed(f, name, JSON_STRING);
    if (json) *value = text_of_json(json);
    return json;
}

bool get_choice(Fields *f, const char *name, const char *const *choices, int32_t *index) {
    Text text;
    QuernError why;
    if (!get_text(f, name, &text)) return false;
    if (parse_choice(strlen(text.data) == text.size ? text.data : "", choices, index, &why))
        field_fails(f, name, "%s", why.message);
    return !f->status;
}

Text *get_texts(Fields *f, const char *name, size_t most, size_t *count) {
    const json_t *json = get_any(f, name);
    const size_t n = json_is_array(json) ? json_array_size(json) : json != NULL;
    *count = 0;
    if (n > most) field_fails(f, name, "has %zu items; the limit is %zu", n, most);
    if (!n || f->status) return NULL;
    Text *texts = calloc(n, sizeof(*texts));
    if (!texts) f->status = FAIL_MEMORY(f->err);
    for (size_t i = 0; texts && i < n; i++) {
        const json_t *item = json_is_array(json) ? json_array_get(json, i) : json;
        if (json_is_string(item))
            texts[(*count)++] = text_of_json(item);
        else
            field_fails(f, name, "must be a string or a list of strings");
    }
    return texts;
}
