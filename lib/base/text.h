#pragma once

#include <string.h>

#include "base/common.h"

/* Bytes that need not be terminated, and may hold zeros. */
typedef struct Text {
    const char *data;
    size_t size;
} Text;

#define TEXT(literal) ((Text){literal, sizeof(literal) - 1})

static inline Text text_of(const char *string) {
    return (Text){string, strlen(string)};
}

static inline Text text_at(const uint8_t *data, size_t size) {
    return (Text){(const char *)data, size};
}

static inline bool text_starts(Text text, Text prefix) {
    return text.size >= prefix.size &&
           (!prefix.size || !memcmp(text.data, prefix.data, prefix.size));
}

static inline bool text_ends(Text text, Text suffix) {
    return text.size >= suffix.size &&
           text_starts((Text){text.data + text.size - suffix.size, suffix.size}, suffix);
}

static inline bool text_equal(Text a, Text b) {
    return a.size == b.size && text_starts(a, b);
}

/* The last such byte, or NULL. */
static inline const char *text_find_last(Text text, char byte) {
    for (size_t i = text.size; i--;)
        if (text.data[i] == byte) return text.data + i;
    return NULL;
}

/* Less the byte-order mark that some editors put at the start of UTF-8. */
static inline Text without_bom(Text text) {
    return text_starts(text, TEXT("\xef\xbb\xbf")) ? (Text){text.data + 3, text.size - 3} : text;
}
