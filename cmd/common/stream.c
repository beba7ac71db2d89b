#include "common/stream.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* Whether the text ends with the first `size` bytes of a stop string. */
static bool ends_with(const TextStream *s, const Bytes *stop, size_t size) {
    return size <= s->size - s->taken && memcmp(s->text + s->size - size, stop->bytes, size) == 0;
}

QuernStatus stream_add(TextStream *s, const char *bytes, size_t size, bool marked,
                       QuernError *err) {
    if (size >= s->capacity - s->size) {
        const size_t capacity = 2 * (s->size + size) + 256;
        char *text = realloc(s->text, capacity);
        if (!text) return FAIL_MEMORY(err);
        s->text = text;
        bool *marks = realloc(s->marks, capacity * sizeof(*marks));
        if (!marks) return FAIL_MEMORY(err);
        s->marks = marks;
        s->capacity = capacity;
    }
    for (size_t i = 0; i < size && !s->stopped; i++) {
        s->marks[s->size] = marked;
        s->text[s->size++] = bytes[i];
        size_t longest = 0;
        for (const Bytes *stop = s->stops; stop != s->stops + s->n_stops; stop++)
            if (stop->size > longest && ends_with(s, stop, stop->size)) longest = stop->size;
        s->size -= longest;
        s->stopped = longest;
    }
    return QUERN_OK;
}

static size_t safe_end(const TextStream *s) {
    size_t held = 0;
    for (const Bytes *stop = s->stops; stop != s->stops + s->n_stops; stop++)
        for (size_t size = stop->size - 1; size > held; size--)
            if (ends_with(s, stop, size)) held = size;
    const size_t end = s->size - held;
    for (size_t back = 1; back < 4 && back <= end - s->taken; back++)
        if ((size_t)utf8proc_utf8class[(uint8_t)s->text[end - back]] > back)
            held = s->size - end + back;
    return s->size - held;
}

Bytes stream_take(TextStream *s, bool at_end, bool *marked) {
    const size_t start = s->taken, end = at_end || s->stopped ? s->size : safe_end(s);
    if (start == end) return (Bytes){0};
    *marked = s->marks[start];
    while (s->taken < end && (s->marks[s->taken] == *marked || (s->text[s->taken] & 0xc0) == 0x80))
        s->taken++;
    return (Bytes){s->text + start, s->taken - start};
}

void stream_free(TextStream *s) {
    free(s->text);
    free(s->marks);
}
