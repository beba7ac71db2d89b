/* One request, from its headers to the end of its reply. */
#include <poll.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/os.h"
#include "body.h"
#include "cli/json_out.h"
#include "daemon.h"
#include "memory.h"

enum { REPLY_BLOCK = 16 << 10, LINGER_SECONDS = 2 };

static const char *header(const Request *r, const char *name) {
    return MHD_lookup_connection_value(r->client->connection, MHD_HEADER_KIND, name);
}

const char *query_value(const Request *r, const char *name) {
    return MHD_lookup_connection_value(r->client->connection, MHD_GET_ARGUMENT_KIND, name);
}

QuernStatus check_wanted(Request *r, QuernError *err) {
    memory_end_reading(r);
    if (r->client->http->phase == HTTP_STOPPING)
        return REFUSE(r, 503, err, "the server is shutting down");
    return qn_os_peer_has_left(r->client->socket) ? REFUSE(r, 499, err, "the client has left")
                                                  : QUERN_OK;
}

/* Replies */

static const char *error_type(int code, QuernStatus status) {
    switch (code) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 500: return "server_error";
    case 501: return "not_supported_error";
    case 503: return "unavailable_error";
    default:
        return status == QUERN_ERR_FULL ? "exceed_context_size_error" : "invalid_request_error";
    }
}

static json_t *describe_error(Request *r, const QuernError *err) {
    if (r->code == MHD_HTTP_OK)
        r->code = err->status == QUERN_ERR_IO || err->status == QUERN_ERR_MEMORY ? 500 : 400;
    char message[sizeof(err->message) + sizeof(err->hint) + 2];
    snprintf(message, sizeof(message), "%s%s%s", err->message, *err->hint ? "; " : "", err->hint);
    if (r->code == 500) report_warning("%s: %s", r->path, message);
    json_t *error = json_pack("{si so ss}", "code", r->code, "message", json_text(message), "type",
                              error_type(r->code, err->status));
    if (r->details) json_object_update(error, r->details);
    return json_pack("{so}", "error", error);
}

static void drop_reply(Request *r) {
    free(r->out.data);
    r->out = (Buffer){0};
}

/* Once a stream has begun, a failure can only be its last event. */
static void fill_stream(Request *r) {
    QuernError err;
    await_client(r->client, false);
    r->out.size = r->sent = 0;
    while (!r->out.size && !r->done) {
        memory_charge_json(r);
        const QuernStatus status = memory_outcome(r, r->next(r, &r->done, &err), &err);
        memory_charge_json(NULL);
        if (!status) continue;
        drop_reply(r);
        r->done = true;
        r->out.failed |= send_event(r, describe_error(r, &err), NULL) != QUERN_OK;
    }
}

static ssize_t read_reply(void *arg, uint64_t position, char *block, size_t room) {
    (void)position;
    Request *r = arg;
    if (r->next && r->sent == r->out.size) fill_stream(r);
    await_client(r->client, true);
    if (r->out.failed) return MHD_CONTENT_READER_END_WITH_ERROR;
    const size_t size = MIN(room, r->out.size - r->sent);
    if (!size) return MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(block, r->out.data + r->sent, size);
    r->sent += size;
    return (ssize_t)size;
}

static bool add_headers(const Request *r, struct MHD_Response *response) {
    const bool asks_first = r->origin && !strcmp(r->method, "OPTIONS");
    const char *const headers[][2] = {
        {"Content-Type", r->content_type},
        {"X-Content-Type-Options", "nosniff"},
        {"Cache-Control", "no-store"},
        {"X-Accel-Buffering", r->next ? "no" : NULL}, /* or nginx holds the events back */
        {"Allow", r->code == 405 ? r->route->method : NULL},
        {"WWW-Authenticate", r->code == 401 ? "Bearer" : NULL},
        {"Retry-After", r->code == 503 ? "1" : NULL},
        {"Access-Control-Allow-Origin", r->origin},
        {"Vary", r->origin ? "Origin" : NULL},
        {"Access-Control-Allow-Methods", asks_first ? "GET, POST" : NULL},
        {"Access-Control-Allow-Headers",
         asks_first ? header(r, "Access-Control-Request-Headers") : NULL},
    };
    for (size_t i = 0; i < COUNT(headers); i++)
        if (headers[i][1] && *headers[i][1] &&
            !MHD_add_response_header(response, headers[i][0], headers[i][1]))
            return false;
    return true;
}

/* `failure` may be NULL. */
static enum MHD_Result respond(Request *r, const QuernError *failure) {
    if (failure) {
        r->next = NULL;
        drop_reply(r);
        if (reply_json(r, describe_error(r, failure), NULL)) return MHD_NO;
    }
    r->client->unanswered = false;
    await_client(r->client, true);
    struct MHD_Response *response = MHD_create_response_from_callback(
        r->next ? MHD_SIZE_UNKNOWN : r->out.size, REPLY_BLOCK, read_reply, r, NULL);
    if (!response) return MHD_NO;
    const enum MHD_Result result =
        add_headers(r, response) ? MHD_queue_response(r->client->connection, r->code, response)
                                 : MHD_NO;
    MHD_destroy_response(response);
    return result;
}

/* Admission, which needs only the headers */

static const Endpoint *find_route(Request *r, const char *url) {
    const HttpParams *params = &r->client->http->params;
    if (strncmp(url, params->prefix, strlen(params->prefix)) != 0) return NULL;
    url += strlen(params->prefix);
    for (const Endpoint *route = params->routes; route->path; route++) {
        const size_t size = strcspn(route->path, "*");
        if (strncmp(url, route->path, size) != 0 || (url[size] && !route->path[size])) continue;
        r->tail = url + size;
        return route;
    }
    return NULL;
}

/* A web page can send a POST anywhere, but its browser adds Origin. One whose own name has been
 * pointed at this machine can also read replies, but that name is in Host. */
static QuernStatus check_caller(Request *r, QuernError *err) {
    const Http *http = r->client->http;
    const char *host = header(r, "Host"), *origin = header(r, "Origin");
    if (http->loopback && host && !access_allows_host(http->params.access, host))
        return REFUSE(r, 403, err, "Host: '%.200s' is not allowed; see --allow-host", host);
    if (origin && !access_allows_origin(http->params.access, origin))
        return REFUSE(r, 403, err, "Origin: '%.200s' is not allowed; see --cors-origins", origin);
    r->origin = origin;
    return QUERN_OK;
}

static QuernStatus check_route(Request *r, const char *url, QuernError *err) {
    r->route = find_route(r, url);
    r->key = access_find_key(r->client->http->params.access, header(r, "Authorization"),
                             header(r, "X-Api-Key"));
    if (r->key == NO_KEY && !(r->route && r->route->public))
        return REFUSE(r, 401, err, "Invalid API Key");
    if (!r->route)
        return REFUSE(r, 404, err, "%.200s: there is no such route; man quern-server lists them",
                      url);
    if (strcmp(r->route->method, strcmp(r->method, "HEAD") ? r->method : "GET") != 0)
        return REFUSE(r, 405, err, "%.200s: takes %s", url, r->route->method);
    return QUERN_OK;
}

static QuernStatus refuse_size(Request *r, QuernError *err) {
    return REFUSE(r, 413, err, "body: the limit is %zu bytes; see --max-body",
                  r->client->http->params.max_body);
}

static QuernStatus admit(Request *r, const char *url, QuernError *err) {
    Http *http = r->client->http;
    TRY(check_caller(r, err));
    if (r->client->surplus)
        return REFUSE(r, 503, err, "the server has its %d connections; see --max-connections",
                      http->params.max_connections);
    if (strcmp(r->method, "OPTIONS") != 0) TRY(check_route(r, url, err));
    const char *length = header(r, "Content-Length"), *encoding = header(r, "Content-Encoding");
    if (length && strtoull(length, NULL, 10) > http->params.max_body) return refuse_size(r, err);
    if (encoding && strcasecmp(encoding, "identity") != 0)
        return REFUSE(r, 415, err, "Content-Encoding: a body may not be compressed");

    /* Counted first, so that a drain either sees this request or is seen by it. */
    http->n_requests++;
    const HttpPhase phase = http->phase;
    r->counted = phase == HTTP_SERVING;
    if (r->counted) return QUERN_OK;
    http->n_requests--;
    return REFUSE(r, 503, err, phase ? "the server is shutting down" : "Loading model");
}

static enum MHD_Result begin(void **request, struct MHD_Connection *connection, const char *url,
                             const char *method) {
    Client *client =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    Request *r = *request = client ? calloc(1, sizeof(*r)) : NULL;
    if (!r) return MHD_NO;
    *r = (Request){.client = client, .code = MHD_HTTP_OK, .start = qn_seconds()};
    memory_open(r);
    snprintf(r->method, sizeof(r->method), "%s", method);
    snprintf(r->path, sizeof(r->path), "%s", url);
    await_client(client, true);
    client->unanswered = true;
    QuernError err;
    r->unread = admit(r, url, &err) != QUERN_OK;
    return r->unread ? respond(r, &err) : MHD_YES;
}

static void drop_body(Request *r) {
    qn_account_refund(&r->account, r->body.size);
    free(r->body.data);
    r->body = (Buffer){0};
}

/* Only a POST reads its body, and so a caller without a key can make the server hold nothing. */
static void add_to_body(Request *r, const char *data, size_t size) {
    if (!r->route || strcmp(r->method, "POST") != 0) return;
    if (qn_account_charge(&r->account, size, NULL))
        drop_body(r);
    else
        buffer_add(&r->body, data, size);
}

static QuernStatus handle(Request *r, QuernError *err) {
    if (r->body.failed) return FAIL_MEMORY(err);
    const QuernStatus status = parse_body(&r->json, r->body.data, r->body.size, err);
    drop_body(r);
    return status ? status : r->route->handle(r, err);
}

static QuernStatus run_route(Request *r, QuernError *err) {
    if (r->too_large) return refuse_size(r, err);
    if (!r->route) return QUERN_OK; /* OPTIONS, which the headers answer */
    memory_begin_reading(r, r->body.size);
    memory_charge_json(r);
    const QuernStatus status = handle(r, err);
    memory_charge_json(NULL);
    memory_end_reading(r);
    return r->next && !status ? QUERN_OK : memory_outcome(r, status, err);
}

enum MHD_Result on_request(void *http, struct MHD_Connection *connection, const char *url,
                           const char *method, const char *version, const char *data, size_t *size,
                           void **request) {
    (void)version;
    Request *r = *request;
    if (!r) return begin(request, connection, url, method);
    if (*size) {
        /* A body of no stated length cannot be refused until it ends. */
        r->too_large |= *size > ((Http *)http)->params.max_body - r->body.size;
        if (!r->too_large) add_to_body(r, data, *size);
        *size = 0;
        return MHD_YES;
    }
    QuernError err;
    await_client(r->client, false);
    return respond(r, run_route(r, &err) ? &err : NULL);
}

/* Closing a socket with unread input resets it, and a client that is still sending would never
 * see why it was refused. */
static void linger(const Client *client) {
    const double end = qn_seconds() + LINGER_SECONDS;
    struct pollfd peer = {.fd = client->socket, .events = POLLIN};
    char waste[1 << 14];
    while (qn_seconds() < end && poll(&peer, 1, LINGER_SECONDS * 1000) > 0)
        if (recv(client->socket, waste, sizeof(waste), 0) <= 0) break;
}

void on_request_end(void *http, struct MHD_Connection *connection, void **request,
                    enum MHD_RequestTerminationCode why) {
    (void)connection;
    Request *r = *request;
    if (!r) return;
    *request = NULL;
    if (r->release) r->release(r->state);
    flockfile(stderr);
    report_detail("%s %s: %d in %.0f ms%s", r->method, r->path, r->code,
                  1e3 * (qn_seconds() - r->start), why ? ", cut short" : "");
    funlockfile(stderr);
    if (r->counted) ((Http *)http)->n_requests--;
    if (r->unread && !why) linger(r->client);
    await_client(r->client, true);
    memory_close(r);
    json_decref(r->json);
    json_decref(r->details);
    free(r->body.data);
    free(r->out.data);
    free(r);
}
