#include "sweep.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define BAD_LIST(err, ...) FAIL(err, QUERN_ERR_ARGUMENT, __VA_ARGS__)

static QuernStatus append(json_t *list, json_t *value, QuernError *err) {
    if (json_array_append_new(list, value)) return FAIL_MEMORY(err);
    if (json_array_size(list) > MAX_SWEEP) return BAD_LIST(err, "more than %d values", MAX_SWEEP);
    return QUERN_OK;
}

/* Unlike strtoll() alone, takes no space or plus sign. It saturates, and callers check the range.
 */
static bool read_number(const char **at, long long *value) {
    if (!isdigit((unsigned char)(*at)[**at == '-'])) return false;
    char *end;
    *value = strtoll(*at, &end, 10);
    *at = end;
    return true;
}

typedef struct Range {
    long long first, last, step;
    bool multiplies;
} Range;

static bool read_range(const char *at, const char *end, Range *range) {
    *range = (Range){.step = 1};
    if (!read_number(&at, &range->first)) return false;
    range->last = range->first;
    if (at == end) return true;
    if (*at++ != '-' || !read_number(&at, &range->last)) return false;
    if (at == end) return true;
    if (*at != '+' && *at != '*') return false;
    range->multiplies = *at++ == '*';
    return read_number(&at, &range->step) && at == end;
}

static QuernStatus add_range(json_t *list, const char *item, int size, int min, int max,
                             QuernError *err) {
    Range r;
    if (!read_range(item, item + size, &r))
        return BAD_LIST(err, "'%.*s' is not a number or a range (A-B, A-B+STEP, A-B*FACTOR)", size,
                        item);
    if (r.first > r.last) return BAD_LIST(err, "the range '%.*s' runs backwards", size, item);
    if (r.first < min || r.last > max)
        return BAD_LIST(err, "'%.*s' is not between %d and %d", size, item, min, max);
    if (r.multiplies ? r.step < 2 || r.first < 1 : r.step < 1)
        return BAD_LIST(err, "the range '%.*s' never grows", size, item);

    const long long step = MIN(r.step, UINT32_MAX); /* passes any int, and cannot overflow */
    for (long long v = r.first; v <= r.last; v = r.multiplies ? v * step : v + step)
        TRY(append(list, json_integer(v), err));
    return QUERN_OK;
}

QuernStatus list_add_numbers(json_t *list, const char *text, int min, int max, QuernError *err) {
    for (;; text++) {
        const size_t size = strcspn(text, ",");
        TRY(add_range(list, text, (int)size, min, max, err));
        text += size;
        if (!*text) return QUERN_OK;
    }
}

static QuernStatus add_word(json_t *list, const char *word, size_t size, const char *const *choices,
                            QuernError *err) {
    if (!size) return BAD_LIST(err, "the list has an empty item");
    if (!choices) return append(list, json_stringn_nocheck(word, size), err);

    char known[512] = "";
    for (; *choices; choices++) {
        if (strlen(*choices) == size && !strncasecmp(*choices, word, size))
            return append(list, json_string(*choices), err);
        const size_t used = strlen(known);
        snprintf(known + used, sizeof(known) - used, "%s%s", used ? ", " : "", *choices);
    }
    return BAD_LIST(err, "'%.*s' is not one of %s", (int)size, word, known);
}

QuernStatus list_add_words(json_t *list, const char *text, const char *const *choices,
                           QuernError *err) {
    for (;; text++) {
        const size_t size = strcspn(text, ",");
        TRY(add_word(list, text, size, choices, err));
        text += size;
        if (!*text) return QUERN_OK;
    }
}

/* The length of the longest run of items that names a file, or else that of the first item. */
static size_t first_path(const char *text) {
    char path[4096];
    size_t best = strcspn(text, ",");
    for (size_t size = best; text[size];) {
        size += 1 + strcspn(text + size + 1, ",");
        if (size >= sizeof(path)) break;
        snprintf(path, sizeof(path), "%.*s", (int)size, text);
        if (!access(path, F_OK)) best = size;
    }
    return best;
}

QuernStatus list_add_paths(json_t *list, const char *text, QuernError *err) {
    for (;; text++) {
        const size_t size = first_path(text);
        TRY(add_word(list, text, size, NULL, err));
        text += size;
        if (!*text) return QUERN_OK;
    }
}

bool list_has(const json_t *list, const char *word) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!strcmp(json_string_value(json_array_get(list, i)), word)) return true;
    return false;
}

QuernStatus sweep_cross(json_t *rows, const char *field, const json_t *list, QuernError *err) {
    const size_t n_values = json_array_size(list), n = json_array_size(rows) * n_values;
    if (n > MAX_SWEEP) return BAD_LIST(err, "the sweep has more than %d rows", MAX_SWEEP);

    json_auto_t *crossed = json_array();
    for (size_t i = 0; i < n; i++) {
        Row *row = json_copy(json_array_get(rows, i / n_values));
        json_t *value = json_array_get(list, i % n_values);
        TRY(append(crossed, row, err));
        if (field ? json_object_set(row, field, value) : json_object_update(row, value))
            return FAIL_MEMORY(err);
    }
    json_array_clear(rows);
    return json_array_extend(rows, crossed) ? FAIL_MEMORY(err) : QUERN_OK;
}

bool sweep_varies(const json_t *rows, const char *field) {
    const json_t *first = NULL;
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *value = json_object_get(json_array_get(rows, i), field);
        if (first && value && !json_equal(first, value)) return true;
        if (!first) first = value;
    }
    return false;
}

bool sweep_has(const json_t *rows, const char *field) {
    for (size_t i = 0; i < json_array_size(rows); i++)
        if (json_object_get(json_array_get(rows, i), field)) return true;
    return false;
}
