/* What a route has to say, gathered until request.c sends it. */
#include "http.h"

static int add_dumped(const char *text, size_t size, void *out) {
    buffer_add(out, text, size);
    return 0;
}

/* Nine digits bring back any float. */
static QuernStatus add_json(Request *r, json_t *value, QuernError *err) {
    const size_t flags = JSON_COMPACT | JSON_REAL_PRECISION(9);
    const bool failed = !value || json_dump_callback(value, add_dumped, &r->out, flags);
    json_decref(value);
    return failed || r->out.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

void send_raw(Request *r, const char *text) {
    buffer_add(&r->out, text, strlen(text));
}

QuernStatus send_event(Request *r, json_t *value, QuernError *err) {
    if (!value) return FAIL_MEMORY(err);
    send_raw(r, "data: ");
    TRY(add_json(r, value, err));
    send_raw(r, "\n\n");
    return QUERN_OK;
}

QuernStatus reply_json(Request *r, json_t *value, QuernError *err) {
    r->content_type = "application/json; charset=utf-8";
    return add_json(r, value, err);
}

QuernStatus reply_text(Request *r, const char *content_type, const char *text, QuernError *err) {
    r->content_type = content_type;
    send_raw(r, text);
    return r->out.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

void reply_stream(Request *r, StreamNext *next) {
    r->content_type = "text/event-stream";
    r->next = next;
}
