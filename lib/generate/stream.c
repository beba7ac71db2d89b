#include "generate/stream.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "tokenizer/unicode.h"

/* Whether the text ends with the first `size` bytes of a stop string. */
static bool ends_with(const TextStream *s, const Text *stop, size_t size) {
    return size <= s->size - s->taken && memcmp(s->text + s->size - size, stop->data, size) == 0;
}

static void add_byte(TextStream *s, char byte, bool marked) {
    const bool is_blank = byte == ' ' || byte == '\t';
    if (s->indent_owed && !is_blank) {
        s->stopped = true;
        return;
    }
    if (byte == '\n')
        s->indent_owed = s->min_indent;
    else if (s->indent_owed)
        s->indent_owed--;
    s->has_newline |= byte == '\n';
    s->marks[s->size] = marked;
    s->text[s->size++] = byte;

    /* Of the stop strings that end here, the longest is cut off. */
    size_t longest = 0;
    for (size_t i = 0; i < s->n_stops; i++) {
        const Text *stop = &s->stops[i];
        if (stop->size <= longest || !ends_with(s, stop, stop->size)) continue;
        longest = stop->size;
        s->stop = stop;
    }
    s->size -= longest;
    s->stopped = longest > 0;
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

/* The longest end of the text that a stop string starts with. */
static size_t partial_stop(const TextStream *s) {
    size_t longest = 0;
    for (size_t i = 0; i < s->n_stops; i++) {
        const Text *stop = &s->stops[i];
        assert(stop->size > 0);
        for (size_t size = MIN(stop->size - 1, s->size - s->taken); size > longest; size--)
            if (ends_with(s, stop, size)) longest = size;
    }
    return longest;
}

/* The bytes before `end` of a UTF-8 character that is not complete there. */
static size_t partial_character(const TextStream *s, size_t end) {
    size_t partial = 0;
    for (size_t back = 1; back < 4 && back <= end - s->taken; back++) {
        const size_t whole = (uint8_t)utf8proc_utf8class[(uint8_t)s->text[end - back]];
        if (whole > back) partial = back;
    }
    return partial;
}

Text qn_stream_take(TextStream *s, bool at_end, bool *marked) {
    const size_t start = s->taken;
    size_t end = s->size;
    if (!at_end && !s->stopped) {
        end -= partial_stop(s);
        end -= partial_character(s, end);
    }
    assert(start <= end);
    if (start == end) return (Text){0};

    *marked = s->marks[start];
    while (s->taken < end && (s->marks[s->taken] == *marked || is_continuation(s->text[s->taken])))
        s->taken++;
    return (Text){s->text + start, s->taken - start};
}

void qn_stream_forget(TextStream *s) {
    if (!s->taken) return;
    const size_t gone = s->taken - 1;
    s->size -= gone;
    s->taken -= gone;
    memmove(s->text, s->text + gone, s->size);
    memmove(s->marks, s->marks + gone, s->size * sizeof(*s->marks));
}

void qn_stream_free(TextStream *s) {
    free(s->text);
    free(s->marks);
}
