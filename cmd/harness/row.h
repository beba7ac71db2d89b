/* A row is one configuration and, once it has run, its results: a JSON object keyed by the names
 * of the output's fields. Its strings hold any bytes, since paths do, until they are written. */
#pragma once

#include <jansson.h>
#include <math.h>

#include "base/common.h"

typedef json_t Row;

static inline int row_int(const Row *row, const char *field) {
    return (int)json_integer_value(json_object_get(row, field));
}

static inline bool row_is_true(const Row *row, const char *field) {
    return json_is_true(json_object_get(row, field));
}

/* NAN if the row lacks it. */
static inline double row_real(const Row *row, const char *field) {
    const json_t *value = json_object_get(row, field);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

/* NULL if the row lacks it. */
static inline const char *row_text(const Row *row, const char *field) {
    return json_string_value(json_object_get(row, field));
}

static inline void row_set_int(Row *row, const char *field, int64_t value) {
    json_object_set_new(row, field, json_integer(value));
}

/* JSON has no NAN or infinity, so those leave the field unset. */
static inline void row_set_real(Row *row, const char *field, double value) {
    if (isfinite(value)) json_object_set_new(row, field, json_real(value));
}

static inline void row_set_text(Row *row, const char *field, const char *value) {
    json_object_set_new(row, field, json_string_nocheck(value));
}

/* Turns a field's 0 or 1 into false or true, if the row has it. */
static inline void row_make_boolean(Row *row, const char *field) {
    if (json_object_get(row, field))
        json_object_set_new(row, field, json_boolean(row_int(row, field)));
}

static inline bool rows_agree(const Row *a, const Row *b, const char *field) {
    return json_equal(json_object_get(a, field), json_object_get(b, field));
}

/* A field that both lack counts as the same, as `isa` is on a GPU. */
static inline bool rows_same(const Row *a, const Row *b, const char *field) {
    return json_object_get(a, field) == json_object_get(b, field) || rows_agree(a, b, field);
}
