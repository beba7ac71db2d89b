/* Reading numbers, choices, sizes and lists of ids from the command line. */
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/tool.h"

/* strtod() and its kin skip leading space, and stop quietly at junk. */
static bool read_whole(const char *text, const char *end) {
    return end != text && !*end && !isspace((unsigned char)*text);
}

QuernStatus parse_integer(const char *text, int64_t min, int64_t max, int64_t *value,
                          QuernError *err) {
    char *end;
    errno = 0;
    const int64_t number = strtoll(text, &end, 10);
    if (!read_whole(text, end))
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is not a whole number", text);
    if (errno || number < min || number > max)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%.200s is not between %" PRId64 " and %" PRId64, text,
                    min, max);
    *value = number;
    return QUERN_OK;
}

QuernStatus parse_real(const char *text, double min, double max, double *value, QuernError *err) {
    char *end;
    const double number = strtod(text, &end);
    if (!read_whole(text, end) || isnan(number))
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is not a number", text);
    if (number < min || number > max)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%.200s is not between %g and %g", text, min, max);
    *value = number;
    return QUERN_OK;
}

QuernStatus parse_choice(const char *text, const char *const *choices, int32_t *index,
                         QuernError *err) {
    char list[768] = "";
    for (int32_t i = 0; choices[i]; i++) {
        if (strcmp(text, choices[i]) == 0) {
            *index = i;
            return QUERN_OK;
        }
        const size_t used = strlen(list);
        snprintf(list + used, sizeof(list) - used, "%s%s", i ? ", " : "", choices[i]);
    }
    return FAIL(err, QUERN_ERR_ARGUMENT, "'%.200s' is not one of: %s", text, list);
}

QuernStatus parse_size(void *target, const char *text, QuernError *err) {
    static const struct {
        const char *name;
        double size;
    } units[] = {{"", 1},         {"B", 1},    {"K", 1e3},      {"KB", 1e3},    {"KiB", 0x1p10},
                 {"M", 1e6},      {"MB", 1e6}, {"MiB", 0x1p20}, {"G", 1e9},     {"GB", 1e9},
                 {"GiB", 0x1p30}, {"T", 1e12}, {"TB", 1e12},    {"TiB", 0x1p40}};
    char *unit;
    const double count = strtod(text, &unit);
    for (size_t i = 0; i < COUNT(units); i++) {
        const double size = count * units[i].size;
        if (strcmp(unit, units[i].name) != 0 || !(size >= 1 && size <= 1e18)) continue;
        *(size_t *)target = (size_t)size;
        return QUERN_OK;
    }
    return FAIL(err, QUERN_ERR_ARGUMENT,
                "'%.200s' is not a size such as 350000000, 350M, 4.5GB or 4GiB", text);
}

static QuernStatus split_ids(char *list, int32_t *ids, size_t *count, QuernError *err) {
    const size_t size = strlen(list);
    if (list[0] == '[' && list[size - 1] == ']') {
        list[size - 1] = '\0';
        list++;
    }
    if (!*list) return QUERN_OK;
    for (char *item; (item = strsep(&list, ","));) {
        int64_t id;
        TRY(parse_integer(item + strspn(item, " "), INT32_MIN, INT32_MAX, &id, err));
        ids[(*count)++] = (int32_t)id;
    }
    return QUERN_OK;
}

QuernStatus parse_ids(const char *text, int32_t **ids, size_t *count, QuernError *err) {
    char *list = strdup(text);
    *ids = calloc(strlen(text) / 2 + 1, sizeof(**ids));
    *count = 0;
    const QuernStatus status = list && *ids ? split_ids(list, *ids, count, err) : FAIL_MEMORY(err);
    free(list);
    return status;
}
