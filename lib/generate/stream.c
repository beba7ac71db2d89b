#include "generate/stream.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* Whether the text ends with the first `size` bytes of a stop string. */
static bool ends_with(const TextStream *s, const Text *stop, size_t size) {
    return size <= s->size - s->taken && memcmp(s->text + s->size - size, stop->data, size) == 0;
}

static void add_byte(TextStream *s, char byte, bool marked) {
    s->stopped = s->indent_owed && byte != ' ' && byte != '\t';
    if (s->stopped) return;
    s->indent_owed = byte == '\n' ? s->min_indent : s->indent_owed - (s->indent_owed > 0);
    s->has_newline |= byte == '\n';
    s->marks[s->size] = marked;
    s->text[s->size++] = byte;

    size_t longest = 0;
    for (size_t i = 0; i < s->n_stops; i++) {
        const Text *stop = &s->stops[i];
        if (stop->size <= longest || !ends_with(s, stop, stop->size)) continue;
        longest = stop->size;
        s->stop = stop;
    }
    s->size -= longest;
    s->stopped = longest;
}

QuernStatus qn_stream_add(TextStream *s, Text bytes, bool marked, QuernError *err) {
    if (bytes.size >= s->capacity - s->size) {
        const size_t capacity = 2 * (s->size + bytes.size) + 256;
        char *text = realloc(s->text, capacity);
        if (!text) return FAIL_MEMORY(err);
        s->text = text;
        bool *marks = realloc(s->marks, capacity * sizeof(*marks));
        if (!marks) return FAIL_MEMORY(err);
        s->marks = marks;
        s->capacity = capacity;
    }
    for (size_t i = 0; i < bytes.size && !s->stopped; i++) add_byte(s, bytes.data[i], marked);
    return QUERN_OK;
}

static size_t safe_end(const TextStream *s) {
    size_t held = 0;
    for (size_t i = 0; i < s->n_stops; i++)
        for (size_t size = MIN(s->stops[i].size - 1, s->size - s->taken); size > held; size--)
            if (ends_with(s, &s->stops[i], size)) held = size;
    const size_t end = s->size - held;
    for (size_t back = 1; back < 4 && back <= end - s->taken; back++)
        if ((size_t)utf8proc_utf8class[(uint8_t)s->text[end - back]] > back)
            held = s->size - end + back;
    return s->size - held;
}

Text qn_stream_take(TextStream *s, bool at_end, bool *marked) {
    const size_t start = s->taken, end = at_end || s->stopped ? s->size : safe_end(s);
    if (start == end) return (Text){0};
    *marked = s->marks[start];
    while (s->taken < end && (s->marks[s->taken] == *marked || (s->text[s->taken] & 0xc0) == 0x80))
        s->taken++;
    return (Text){s->text + start, s->taken - start};
}

void qn_stream_free(TextStream *s) {
    free(s->text);
    free(s->marks);
}
