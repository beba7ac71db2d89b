/* HTTP for the routes: a request arrives whole and parsed, and leaves with one reply. Each
 * connection has a thread, so a route may block. */
#pragma once

#include <jansson.h>

#include "access.h"
#include "base/buffer.h"
#include "serve/budget.h"

typedef struct Http Http;
typedef struct Request Request;

/* A failure becomes an error reply: 400 if the status blames the request, or else 500, unless
 * REFUSE() named a code. */
typedef QuernStatus Handler(Request *r, QuernError *err);

/* A route. */
typedef struct Endpoint {
    const char *method;
    const char *path; /* a final "*" stands for the rest, which is left in `tail` */
    Handler *handle;
    bool public; /* it needs no key */
} Endpoint;

/* Adds the next events to a stream, waiting for them if need be, and sets *done after the last. */
typedef QuernStatus StreamNext(Request *r, bool *done, QuernError *err);

struct Request {
    json_t *json;     /* the body of a POST: an object, and empty if there was none */
    const char *tail; /* see Endpoint */
    int32_t key;      /* the number of the caller's; it owns what the request caches or saves */
    Account account;  /* see memory.h */
    int code;
    json_t *details; /* more fields for an error reply */

    /* For the route. `release` is called when the request ends, however it does. */
    void *state;
    void (*release)(void *state);

    struct Client *client;
    const Endpoint *route;
    const char *origin, *content_type;
    char method[16], path[64]; /* for messages, so perhaps cut short */
    Buffer body, out;
    size_t sent;
    size_t reading, out_charged; /* bytes */
    bool too_large, unread, counted, done;
    StreamNext *next;
    double start;
};

#define REFUSE(r, http_code, err, ...)                                                             \
    ((r)->code = (http_code), FAIL(err, QUERN_ERR_ARGUMENT, __VA_ARGS__))

/* These take over the value. NULL is taken to mean that memory ran out. */
QuernStatus reply_json(Request *r, json_t *value, QuernError *err);
QuernStatus send_event(Request *r, json_t *value, QuernError *err);

/* Turns an item of a list into its text, which takes a tenth of the memory. The result is good only
 * for one list in a reply. It takes over the value, and passes NULL on. */
json_t *frozen(json_t *item);

/* This adds to what earlier calls gave. */
QuernStatus reply_text(Request *r, const char *content_type, const char *text, QuernError *err);
void reply_stream(Request *r, StreamNext *next);

/* Adds to a stream as it is. */
void send_raw(Request *r, const char *text);

/* A parameter from the URL, or NULL. */
const char *query_value(const Request *r, const char *name);

/* Fails if the client has left, or the server can wait no longer. Call it while waiting. */
QuernStatus check_wanted(Request *r, QuernError *err);

typedef struct HttpParams {
    const char *host, *prefix;
    int32_t port, max_connections;
    int32_t timeout; /* seconds that a client may keep us waiting */
    size_t max_body;
    Access *access;
    const Endpoint *routes; /* ends with {0} */
} HttpParams;

/* Only HTTP_SERVING lets new requests through. */
typedef enum HttpPhase { HTTP_LOADING, HTTP_SERVING, HTTP_DRAINING, HTTP_STOPPING } HttpPhase;

QuernStatus http_start(Http **http, const HttpParams *params, QuernError *err);
void http_set_phase(Http *http, HttpPhase phase);
const char *http_url(const Http *http);
int http_port(const Http *http);
bool http_is_local(const Http *http); /* whether it listens on loopback alone */

/* Drops the clients that have run out of time, and returns the number of requests in progress.
 * Call it a few times a second. */
int http_patrol(Http *http);

/* Ends every request and connection. Accepts NULL. */
void http_stop(Http *http);
