/* Lists of values from the command line, and their cross product. A list is a JSON array, and each
 * function that reads one appends to it, so that a repeated flag adds values. */
#pragma once

#include "base/error.h"
#include "row.h"

enum { MAX_SWEEP = 100000 }; /* values in a list, and rows in a sweep */

/* Reads "A,B,...", where each item is a number or a range: A-B, A-B+STEP or A-B*FACTOR. */
QuernStatus list_add_numbers(json_t *list, const char *text, int min, int max, QuernError *err);

/* Each word must be one of `choices`, which ends with NULL; without choices, any word will do. */
QuernStatus list_add_words(json_t *list, const char *text, const char *const *choices,
                           QuernError *err);

/* A comma separates paths unless it is part of the name of a file that exists. */
QuernStatus list_add_paths(json_t *list, const char *text, QuernError *err);

/* Accepts a NULL list. */
bool list_has(const json_t *list, const char *word);

/* Replaces each of `rows` with one row for each value of `list`, set as `field`. With no field,
 * the values are objects whose fields are all set. */
QuernStatus sweep_cross(json_t *rows, const char *field, const json_t *list, QuernError *err);

/* Whether two of the rows that have the field differ in it. */
bool sweep_varies(const json_t *rows, const char *field);

bool sweep_has(const json_t *rows, const char *field);
