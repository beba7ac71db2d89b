/* Reading the fields of a tokenizer's JSON. Each accepts NULL and things of the wrong type. */
#pragma once

#include "format/json.h"
#include "tokenizer/tokens.h"

static inline Text json_as_text(const json_t *json) {
    return json_is_string(json) ? (Text){json_string_value(json), json_string_length(json)}
                                : TEXT("");
}

static inline Text field_text(const json_t *object, const char *name) {
    return json_as_text(json_object_get(object, name));
}

static inline bool field_is(const json_t *object, const char *name, const char *value) {
    return text_equal(field_text(object, name), text_of(value));
}

static inline bool field_flag(const json_t *object, const char *name, bool otherwise) {
    const json_t *value = json_object_get(object, name);
    return json_is_boolean(value) ? json_is_true(value) : otherwise;
}

/* NO_TOKEN unless it is a whole number from 0 to below `limit`. */
static inline int32_t json_as_id(const json_t *json, int64_t limit) {
    int64_t id;
    return qn_json_int(json, &id) && id >= 0 && id < limit ? (int32_t)id : NO_TOKEN;
}

static inline bool json_is_absent(const json_t *json) {
    return !json || json_is_null(json);
}

/* For "%.*s" in messages. */
#define SHOWN(text) (int)MIN((text).size, 80), (text).data
