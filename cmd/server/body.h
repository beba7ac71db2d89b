/* Reading a request's JSON. */
#pragma once

#include "cli/json_out.h"
#include "format/json.h"
#include "tokenizer/tokens.h"

enum { MAX_NESTING = 64, MAX_VALUES = 1 << 20 };

/* Gives an object, which is empty if the body is. Integers stay integers. */
QuernStatus parse_body(json_t **json, const uint8_t *body, size_t size, QuernError *err);

/* An object being read. The first failure is kept, and later calls do nothing, so that a reader
 * can check once. A field that is absent or null leaves its variable alone. */
typedef struct Fields {
    const json_t *json;
    QuernError *err;
    QuernStatus status;
} Fields;

/* Records "name: why". */
void field_fails(Fields *f, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);

/* Each gives NULL for a field that is absent, or wrong. */
const json_t *get_any(const Fields *f, const char *name);
const json_t *get_typed(Fields *f, const char *name, json_type type);

/* Each says whether it set the variable. */
bool get_flag(Fields *f, const char *name, bool *value);
bool get_long(Fields *f, const char *name, int64_t *value);
bool get_int(Fields *f, const char *name, int32_t min, int32_t max, int32_t *value);
bool get_real(Fields *f, const char *name, double min, double max, float *value);
bool get_text(Fields *f, const char *name, Text *value);
bool get_choice(Fields *f, const char *name, const char *const *choices, int32_t *index);

/* A string, or a list of at most `most`. Release the result with free(). */
Text *get_texts(Fields *f, const char *name, size_t most, size_t *count);

void field_is_needed(Fields *f, const char *name);

/* Whether a value is anything but absent, null, false, 0 or empty. */
bool asks_for_something(const json_t *value);
