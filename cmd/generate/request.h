/* A line of --prompts: from its JSON to a generation that is ready to run. */
#pragma once

#include "common/generation.h"

typedef struct Request {
    json_t *json; /* the stop strings lie in it */
    json_t *id;   /* borrowed from it; NULL if there is none */
    Text *stops;  /* these three are empty where the flags' own apply */
    Grammar *grammar;
    Buffer biases;
    bool has_schema;
    PictureList pictures;
    Generation gen;

    /* What a batch makes of it. */
    int32_t n_computed; /* of the prompt's tokens; the others were shared */
    int64_t n_encoded;  /* of its tiles */
    double prompt_seconds;
    QuernError err; /* its status is set if the request failed */
} Request;

typedef struct RequestReader {
    Generator *g; /* gives the defaults, and gains a lexicon or a template once a line needs one */
    const Graph *graph;
    int32_t vocab_size;
} RequestReader;

/* Fills a zeroed request, which must be freed even after a failure. */
QuernStatus request_read(Request *request, RequestReader *reader, Text line, QuernError *err);
void request_free(Request *request);

static inline bool request_is_over(const Request *request) {
    return request->gen.finish || request->err.status;
}
