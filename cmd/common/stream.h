/* Generated text on its way out. It holds back what may yet become a stop string or a whole
 * character, so that the result does not depend on where tokens cut the text. */
#pragma once

#include "base/error.h"

typedef struct Bytes {
    char *bytes;
    size_t size;
} Bytes;

typedef struct TextStream {
    const Bytes *stops; /* none is empty */
    size_t n_stops;
    char *text; /* all of it so far, without the stop string */
    size_t size, capacity, taken;
    bool stopped;
} TextStream;

/* Adds bytes, up to the first place where a stop string is complete. */
QuernStatus stream_add(TextStream *stream, const char *bytes, size_t size, QuernError *err);

/* The new bytes that are safe to show; at the end, all that are left. */
Bytes stream_take(TextStream *stream, bool at_end);

void stream_free(TextStream *stream);
