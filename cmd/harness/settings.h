/* The options that both benchmarks take, and the sweep that they describe. */
#pragma once

#include "cli/tool.h"
#include "sweep.h"

enum { MAX_TEST_TOKENS = 1 << 24 };

/* An option that takes a list of numbers or of words. */
typedef struct Axis {
    const char *field;
    const char *initial;
    int min, max;               /* for numbers */
    const char *const *choices; /* for words */
    json_t *values;             /* owned by settings_free() */
} Axis;

/* An OptionCall whose target is an Axis. */
QuernStatus axis_add(void *axis, const char *text, QuernError *err);
#define LIST_OF(axis) .value = "LIST", OPT_CALL(axis_add, &(axis))

/* The same for paths. */
QuernStatus axis_add_paths(void *axis, const char *text, QuernError *err);

/* The values that were given, or else the initial ones. */
json_t *axis_values(Axis *axis);

/* The first of these flags that was given, or NULL. */
const char *first_given(const char *const *names);

typedef struct Settings {
    int32_t context, repetitions, delay;
    int32_t format, error_format;
    bool no_warmup, progress, extra_fields;
    const char *plot;
    const json_t *towers; /* paths; each goes with every model, or stands alone if there is none */
} Settings;

extern Settings settings;
extern const Option sweep_options[], output_options[];

/* Fills an empty array with a row for each combination of the shared options. The model varies
 * slowest, so that each is loaded once. Every failure is a usage error. */
QuernStatus settings_plan(json_t *rows, QuernError *err);

/* Fails for a type of llama.cpp's that quern lacks. */
QuernStatus check_cache_type(const char *flag, const char *name, QuernError *err);

/* A row's load_mode. */
#define MAPPED "mmap"
#define LOCKED "mmap+mlock"

/* Where a planned row's threads run, and whether two rows have as many in the same places. */
QuernCpus row_cpus(const Row *row);
QuernCpus row_batch_cpus(const Row *row);
bool rows_share_threads(const Row *a, const Row *b);

void settings_free(void);

#define LISTS_HELP                                                                                 \
    "A LIST is values parted by commas, or a repeated flag, and every combination runs. A number " \
    "may be a range: A-B, A-B+STEP or A-B*FACTOR."

#define FAILURES_HELP                                                                              \
    "A configuration that fails becomes a row with an error and no results; the others run, and "  \
    "the exit status is 1. After an interrupt the output is complete and valid, and holds the "    \
    "rows that had finished."
