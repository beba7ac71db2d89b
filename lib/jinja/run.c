/* A run's memory and failures, and the strings and lists that grow in it. */
#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "jinja/value.h"

enum { BLOCK_SIZE = 32 << 10 };

struct ArenaBlock {
    ArenaBlock *next;
    int64_t data[];
};

QuernStatus qn_tpl_attempt(Run *r, void (*job)(Run *r, void *arg), void *arg, QuernError *err) {
    *r = (Run){.line = 1, .err = err};
    if (!setjmp(r->escape)) job(r, arg);
    return r->status;
}

void qn_tpl_free_blocks(ArenaBlock *blocks) {
    for (ArenaBlock *next; blocks; blocks = next) {
        next = blocks->next;
        free(blocks);
    }
}

void qn_tpl_fail(Run *r, QuernStatus status, const char *format, ...) {
    char message[768];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    /* It quotes strangers' text, perhaps cut short, and goes to terminals and into JSON. */
    const String text = own(text_of(message));
    for (size_t at = 0; at < text.size; at += char_at(text, at).size) {
        const Char c = char_at(text, at);
        if (is_invalid(c) || c.code < ' ') message[at] = is_invalid(c) ? '?' : ' ';
    }
    r->status = FAIL(r->err, status, "line %d: %s", r->line, message);
    longjmp(r->escape, 1);
}

static void *new_block(Run *r, size_t size) {
    if (size > TEMPLATE_MAX_MEMORY - r->memory)
        PAST_LIMIT(r, "%d MiB of memory", TEMPLATE_MAX_MEMORY >> 20);
    ArenaBlock *block = malloc(sizeof(*block) + size);
    if (!block) qn_tpl_fail(r, QUERN_ERR_MEMORY, "out of memory");
    block->next = r->blocks;
    r->blocks = block;
    r->memory += size;
    return block->data;
}

void *qn_tpl_alloc(Run *r, size_t count, size_t size) {
    if (!checked_mul(count, size, &size)) size = SIZE_MAX;
    if (size > BLOCK_SIZE / 4) return new_block(r, size);
    size = ROUND_UP(size, sizeof(int64_t));
    if (size >= r->room) {
        r->next = new_block(r, BLOCK_SIZE);
        r->room = BLOCK_SIZE;
    }
    r->room -= size;
    r->next += size;
    return r->next - size;
}

void *qn_tpl_copy(Run *r, const void *data, size_t size) {
    void *copy = qn_tpl_alloc(r, 1, size);
    return size ? memcpy(copy, data, size) : copy;
}

void *qn_tpl_grow(Run *r, void *array, size_t count, size_t *capacity, size_t size) {
    spend(r, 1);
    if (count < *capacity) return array;
    *capacity = MAX(2 * count, 4);
    void *larger = qn_tpl_alloc(r, *capacity, size);
    return count ? memcpy(larger, array, count * size) : larger;
}

void qn_tpl_push(Run *r, List *list, Value value) {
    list->values = qn_tpl_grow(r, list->values, list->count, &list->capacity, sizeof(Value));
    list->values[list->count++] = value;
}

/* Writes at a place inside the capacity. `origin` stands in for origins that `s` has none of. */
static void write_at(const String *out, size_t at, String s, TextOrigin origin) {
    assert(at + s.size <= out->capacity);
    memcpy((char *)out->data + at, s.data, s.size);
    if (s.origins)
        memcpy((uint8_t *)out->origins + at, s.origins, s.size);
    else
        memset((uint8_t *)out->origins + at, origin, s.size);
}

static void append(Run *r, String *out, String s, TextOrigin origin) {
    if (!s.size) return;
    const size_t size = out->size + s.size;
    if (size > TEMPLATE_MAX_STRING) PAST_LIMIT(r, "%d MiB of text", TEMPLATE_MAX_STRING >> 20);
    spend(r, s.size / BYTES_COPIED);
    if (size > out->capacity) {
        const String old = *out;
        out->capacity = size + size / 2 + 16;
        out->data = qn_tpl_alloc(r, out->capacity, 2);
        out->origins = (const uint8_t *)out->data + out->capacity;
        if (old.size) write_at(out, 0, old, FROM_TEMPLATE);
    }
    write_at(out, out->size, s, origin);
    out->size = size;
}

void qn_tpl_add(Run *r, String *out, String s) {
    append(r, out, s, FROM_TEMPLATE);
}

void qn_tpl_add_as(Run *r, String *out, Text text, TextOrigin origin) {
    append(r, out, own(text), origin);
}

void qn_tpl_add_char(Run *r, String *out, int32_t code, TextOrigin origin) {
    uint8_t bytes[4];
    qn_tpl_add_as(r, out, text_at(bytes, utf8proc_encode_char(code, bytes)), origin);
}

void qn_tpl_add_copies(Run *r, String *out, String s, int64_t count) {
    for (; s.size && count > 0; count--) {
        spend(r, 1);
        qn_tpl_add(r, out, s);
    }
}

void qn_tpl_addf(Run *r, String *out, TextOrigin origin, const char *format, ...) {
    char text[512];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    spend(r, 4 + strlen(text));
    qn_tpl_add_as(r, out, text_of(text), origin);
}
