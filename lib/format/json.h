/* Reading JSON as people save it: with any line ends, and with or without a byte-order mark.
 *
 * Every number becomes a Jansson real, because tokenizers save integers of 31 digits. So test with
 * json_is_number() and read with json_number_value() or qn_json_int(), never json_integer_value().
 * Strings may hold zeros. Release the result with json_decref(). */
#pragma once

#include <jansson.h>

#include "base/error.h"
#include "base/text.h"

enum { JSON_MAX_BYTES = 256 << 20, JSON_MAX_VALUES = 10000000 };

/* Reads a file that holds one object. A failure names the file and line, and sets *json to NULL. */
QuernStatus qn_json_load(json_t **json, const char *path, QuernError *err);

/* The same for `name` inside `folder`, except that an absent file gives NULL and no failure. */
QuernStatus qn_json_load_optional(json_t **json, const char *folder, const char *name,
                                  QuernError *err);

/* Parses an object or an array from memory; `what` names it in messages. Unlike the functions
 * above, which keep the last of a repeated key as Python does, this refuses one. */
QuernStatus qn_json_parse(json_t **json, const void *text, size_t size, const char *what,
                          QuernError *err);

/* A value takes up to 80 times the memory of its text, so this comes before parsing. */
QuernStatus qn_json_check_shape(Text text, size_t max_values, size_t max_depth, const char *what,
                                QuernError *err);

/* Its `data` is NULL for anything but a string. */
static inline Text text_of_json(const json_t *string) {
    return (Text){json_string_value(string), json_string_length(string)};
}

/* Returns false unless `json` is a whole number that a double holds exactly. Accepts NULL. */
bool qn_json_int(const json_t *json, int64_t *value);

/* The same, but it also takes a string of digits, as some checkpoints save a token's id. */
bool qn_json_digits(const json_t *json, int64_t *value);

/* A key of a checkpoint's settings. A model that also sees or hears may keep it in "text_config".
 */
const json_t *qn_model_setting(const json_t *config, const char *name);

/* Jansson goes on after some failed allocations, with bytes missing. After this call, one failure
 * makes its thread's next ones fail too, until a parse has reported it. The setting is the whole
 * process's, so it is for main() to make. */
void qn_json_guard_memory(void);
