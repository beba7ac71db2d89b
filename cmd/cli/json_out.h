/* JSON on stdout. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* A copy in which U+FFFD stands for each byte that is not part of a valid character. It is
 * terminated, and NULL if memory ran out. Release it with free(). */
char *valid_utf8(const char *bytes, size_t size, size_t *valid_size);

/* Any bytes, NUL included, as a JSON string, mended as above. NULL if memory ran out. */
json_t *json_bytes(const char *bytes, size_t size);

/* The same for a terminated string, such as a file's name. */
json_t *json_text(const char *text);

/* Appends a value, taking it over. After a failure, of either, *list is NULL. */
void list_add(json_t **list, json_t *value);

/* Likewise for an object's field. */
void object_add(json_t **object, const char *name, json_t *value);

/* json_dumps(), but it also escapes DEL and the C1 controls, which terminals obey. */
char *dump_json(const json_t *value, size_t flags);

/* Prints a value on one line and releases it. NULL is taken to mean that memory ran out. */
QuernStatus print_json(json_t *value, QuernError *err);
