/* HTTP through libcurl, which is opened on first use: linking it and the thirty libraries behind it
 * would slow the start of every tool. */
#pragma once

#include "base/error.h"

typedef struct Http Http;

typedef struct HttpRequest {
    const char *url;
    const char *token; /* may be NULL; a redirect to another host, port or scheme drops it */
    uint64_t offset;   /* asks for the bytes from here on */

    /* Sees the headers of each response, redirects included. May be NULL. */
    void (*header)(void *user, const char *name, const char *value);
    /* Takes the body of a successful response; `at` starts from 0 if the server ignores the offset.
     * NULL asks for the headers alone. */
    QuernStatus (*body)(void *user, uint64_t at, const void *data, size_t size, QuernError *err);
    void *user;
} HttpRequest;

/* A client keeps its connections between requests. */
QuernStatus qn_http_open(Http **http, QuernError *err);
void qn_http_close(Http *http);

/* Fails if the transfer does. A refusal by the server is only a status code. */
QuernStatus qn_http_request(Http *http, const HttpRequest *request, long *code, QuernError *err);

/* Percent-encodes all but the slashes of a path, into PATH_MAX bytes. */
QuernStatus qn_http_escape(Http *http, char *escaped, const char *path, QuernError *err);
