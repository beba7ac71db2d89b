/* An interpreter for the part of Jinja that chat templates use, set up as transformers has it.
 * It remembers where each byte of its output came from. */
#pragma once

#include <jansson.h>
#include <time.h>

#include "format/gguf.h"

enum {
    TEMPLATE_MAX_SOURCE = 1 << 20,
    TEMPLATE_MAX_STRING = 16 << 20, /* the output is one */
    TEMPLATE_MAX_MEMORY = 256 << 20,
#ifdef QN_FUZZING /* where steps are slow, and reaching the limit would look like a hang */
    TEMPLATE_MAX_STEPS = 200000,
#else
    TEMPLATE_MAX_STEPS = 20000000,
#endif
    TEMPLATE_MAX_DEPTH = 500,
};

typedef struct Template Template;

/* Messages start with the line. QUERN_ERR_UNSUPPORTED names a construct that we lack, or a limit.
 */
QuernStatus qn_template_compile(Template **compiled, Text source, QuernError *err);
void qn_template_free(Template *compiled);

/* From the most trusted to the least. */
typedef enum TextOrigin { FROM_TEMPLATE, FROM_ASSISTANT, FROM_DATA } TextOrigin;

/* A place among the variables. */
typedef struct JsonPlace {
    const struct JsonPlace *up; /* NULL for the object that holds them all */
    const char *key;            /* in the value above; NULL if that is an array */
    const json_t *value;
} JsonPlace;

/* Says where a string came from. Keys are always data. */
typedef TextOrigin OriginRule(const JsonPlace *place);

/* Releasing `text` with free() releases both. */
typedef struct Rendering {
    char *text;       /* terminated */
    uint8_t *origins; /* a TextOrigin for each byte */
    size_t size;
} Rendering;

/* A variable that sets the clock of a rendering, in seconds since 1970. */
#define TEMPLATE_TIME "quern_time"

/* That variable, or else the present. */
time_t qn_template_time(const json_t *given);

/* Names are looked up in `given`, then in `own_names`, which counts as the template's. Either may
 * be NULL. Whatever would raise an exception in Python gives QUERN_ERR_ARGUMENT. Threads may render
 * one template at once. */
QuernStatus qn_template_render(const Template *compiled, const json_t *own_names,
                               const json_t *given, OriginRule *rule, Rendering *result,
                               QuernError *err);
