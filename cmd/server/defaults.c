/* The stop strings and the constraint of requests that bring none. */
#include <stdlib.h>

#include "common/generation.h"
#include "settings.h"

static const GenerationFlags *const given = &generation_flags;

static struct {
    Text stops[MAX_STOPS];
    const char *constraint; /* its flag or file, or NULL */
    Bytes text;
    json_t *schema; /* NULL if the text is GBNF */
} defaults;

static QuernStatus read_stops(QuernError *err) {
    if (given->stops.count > MAX_STOPS)
        return FAIL(err, QUERN_ERR_ARGUMENT, "-r: the limit is %d stop strings", MAX_STOPS);
    for (size_t i = 0; i < given->stops.count; i++) {
        defaults.stops[i] = text_of(given->stops.items[i]);
        if (!defaults.stops[i].size || defaults.stops[i].size > MAX_STOP_BYTES)
            return FAIL(err, QUERN_ERR_ARGUMENT, "-r: a string has 1 to %d bytes", MAX_STOP_BYTES);
    }
    return QUERN_OK;
}

static QuernStatus read_file(const char *path, QuernError *err) {
    TextInput input;
    TRY(input_open(&input, path, err));
    Bytes *text = &defaults.text;
    const QuernStatus status =
        input_read_settings(&input, GRAMMAR_MAX_BYTES, &text->bytes, &text->size, err);
    input_close(&input);
    return status;
}

QuernStatus defaults_read(QuernError *err) {
    TRY(read_stops(err));
    const char *path = given->grammar_file ? given->grammar_file : given->schema_file;
    const char *text = given->grammar ? given->grammar : given->schema;
    if (!path && !text) return QUERN_OK;
    defaults.constraint = path ? path : given->grammar ? "--grammar" : "--json-schema";
    TRY(path ? read_file(path, err) : generation_copy_text(&defaults.text, text, err));
    if (given->grammar || given->grammar_file) return QUERN_OK;
    return generation_parse_schema(&defaults.schema, defaults.text, defaults.constraint, err);
}

QuernStatus defaults_check(QuernError *err) {
    if (!defaults.constraint) return QUERN_OK;
    Grammar *trial = NULL;
    const Bytes text = defaults.text;
    const QuernStatus status =
        defaults.schema
            ? qn_grammar_from_schema(&trial, server.lexicon, defaults.schema, NULL, NULL, err)
            : qn_grammar_new(&trial, server.lexicon, text.bytes, text.size, err);
    if (status) qn_error_prefix(err, defaults.constraint);
    qn_grammar_free(trial);
    return status;
}

void defaults_apply(Settings *s) {
    GenerationParams *p = &s->completion.params;
    if (!p->n_stops) {
        p->stops = defaults.stops;
        p->n_stops = given->stops.count;
    }
    if (s->constraint || !defaults.constraint) return;
    s->schema = defaults.schema;
    s->constraint = s->schema ? "json_schema" : "grammar"; /* a client has no use for a path */
    if (!s->schema) s->gbnf = (Text){defaults.text.bytes, defaults.text.size};
}

void defaults_free(void) {
    free(defaults.text.bytes);
    json_decref(defaults.schema);
}
