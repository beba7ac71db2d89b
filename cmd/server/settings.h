/* The fields that every route which generates text has in common. */
#pragma once

#include "server.h"

/* What it points to lies in the request's JSON, or else is its own. */
typedef struct Settings {
    Sampling sampling; /* with llama.cpp's meanings, as in the flags */
    bool seeded;
    CompletionRequest completion; /* all but the prompt, the seed and the grammar */
    int32_t n;                    /* choices for each prompt */
    int32_t ping_seconds;
    bool return_tokens, timings_per_token, include_usage;
    const json_t *response_fields;

    /* At most one of the two constraints. With `any_object` the schema is NULL. */
    Text gbnf;
    const json_t *schema;
    bool any_object;
    const char *constraint; /* the field that gave it, or NULL */

    Text *stops, *breakers;
    Buffer biases;
} Settings;

/* What the flags ask for. */
Settings default_settings(void);

/* Free them even after a failure. */
QuernStatus read_settings(Settings *s, const json_t *request, QuernError *err);
void free_settings(Settings *s);

/* llama.cpp's generation_settings. */
json_t *describe_settings(const Settings *s, uint64_t seed);

/* defaults.c: gives a request what it left out. */
void defaults_apply(Settings *s);

/* sampling.c, for settings.c */
void read_sampling(Settings *s, Fields *f);
void describe_sampling(json_t **object, const Sampling *sampling);
