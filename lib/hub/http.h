/* HTTP through libcurl, which is opened on first use: linking it and the thirty libraries behind it
 * would slow the start of every tool. */
#pragma once

#include "base/error.h"

typedef struct Http Http;

typedef struct HttpRequest {
    const char *url;
    const char *token;       /* may be NULL; a redirect to another host, port or scheme drops it */
    uint64_t offset, length; /* asks for this range, unless the length is 0 */
    int timeout;             /* seconds without data */

    /* Sees the headers of each response, redirects included. May be NULL. */
    void (*header)(void *user, const char *name, const char *value);
    /* Takes the body of a successful response; `at` starts from 0 if the server ignores the range.
     * NULL asks for the headers alone. */
    QuernStatus (*body)(void *user, uint64_t at, const void *data, size_t size, QuernError *err);
    void *user;
} HttpRequest;

enum { MAX_HEADER_VALUE = 256 };

/* The last response of a request. A header that it lacks is empty. */
typedef struct HttpReply {
    long code;
    char content_range[MAX_HEADER_VALUE], date[MAX_HEADER_VALUE];
    char retry_after[MAX_HEADER_VALUE], rate_limit[MAX_HEADER_VALUE];
    char error_code[MAX_HEADER_VALUE], error_message[MAX_HEADER_VALUE]; /* X-Error-... */
} HttpReply;

/* A client keeps its connections between requests. */
QuernStatus qn_http_open(Http **http, QuernError *err);
void qn_http_close(Http *http);

/* Fails if the transfer does. A refusal by the server is only a status code. Messages say `what`,
 * since a URL may hold a password. */
QuernStatus qn_http_request(Http *http, const HttpRequest *request, HttpReply *reply,
                            const char *what, QuernError *err);

/* The seconds that a reply asks us to wait before the next request; negative if it does not say. */
long qn_http_delay(Http *http, const HttpReply *reply);

/* Percent-encodes all but the slashes of a path, into PATH_MAX bytes. */
QuernStatus qn_http_escape(Http *http, char *escaped, const char *path, QuernError *err);
