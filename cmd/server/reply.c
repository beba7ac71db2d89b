/* What a route has to say, gathered until request.c sends it. */
#include <stdlib.h>

#include "body.h"
#include "http.h"

/* Nine digits bring back any float. */
enum { DUMP_FLAGS = JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(9) };

/* Starts the string of a frozen item. It is in no other, since it is not UTF-8. */
static const Text FROZEN = {"\xff", 1};

static int add_to_buffer(const char *text, size_t size, void *buffer) {
    buffer_add(buffer, text, size);
    return 0;
}

json_t *frozen(json_t *item) {
    Buffer text = {0};
    buffer_add(&text, FROZEN.data, FROZEN.size);
    const bool failed = json_dump_callback(item, add_to_buffer, &text, DUMP_FLAGS) || text.failed;
    json_decref(item);
    json_t *string = failed ? NULL : json_stringn_nocheck((char *)text.data, text.size);
    free(text.data);
    return string;
}

/* An error has to be sent even when the account refuses all else, so small replies are free. */
static int add_to_reply(const char *text, size_t size, void *request) {
    enum { STEP = 64 << 10 };
    Request *r = request;
    const size_t due = (r->out.size + size) / STEP * STEP;
    if (due > r->out_charged) {
        r->out.failed |= qn_account_charge(&r->account, due - r->out_charged, NULL) != QUERN_OK;
        r->out_charged = due;
    }
    if (!r->out.failed) buffer_add(&r->out, text, size);
    return r->out.failed;
}

void send_raw(Request *r, const char *text) {
    add_to_reply(text, strlen(text), r);
}

static bool is_frozen(const json_t *value) {
    return text_starts(text_of_json(value), FROZEN);
}

static void dump(Request *r, json_t *value);

/* Frozen items are let go at once, so that the reply is never held twice. */
static void dump_list(Request *r, json_t *list) {
    send_raw(r, "[");
    for (size_t i = 0; i < json_array_size(list) && !r->out.failed; i++) {
        json_t *item = json_array_get(list, i);
        if (i) send_raw(r, ",");
        dump(r, item);
        if (is_frozen(item)) json_array_set_new(list, i, json_null());
    }
    send_raw(r, "]");
}

static void dump_object(Request *r, json_t *object) {
    const char *key, *separator = "";
    json_t *value;
    send_raw(r, "{");
    json_object_foreach(object, key, value) {
        json_t *name = json_string_nocheck(key);
        send_raw(r, separator);
        dump(r, name);
        json_decref(name);
        send_raw(r, ":");
        dump(r, value);
        separator = ",";
    }
    send_raw(r, "}");
}

static void dump(Request *r, json_t *value) {
    const Text text = text_of_json(value);
    if (json_is_array(value))
        dump_list(r, value);
    else if (json_is_object(value))
        dump_object(r, value);
    else if (is_frozen(value))
        add_to_reply(text.data + FROZEN.size, text.size - FROZEN.size, r);
    else if (!value || json_dump_callback(value, add_to_reply, r, DUMP_FLAGS))
        r->out.failed = true;
}

static QuernStatus add_json(Request *r, json_t *value, QuernError *err) {
    dump(r, value);
    json_decref(value);
    return r->out.failed ? FAIL_MEMORY(err) : QUERN_OK;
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
