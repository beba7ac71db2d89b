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
    char *text;  /* all of it so far, without the stop string */
    bool *marks; /* one for each byte */
    size_t size, capacity, taken;
    bool stopped;
} TextStream;

/* Adds bytes, up to the first place where a stop string is complete. */
QuernStatus stream_add(TextStream *stream, const char *bytes, size_t size, bool marked,
                       QuernError *err);

/* The next of the new bytes that are safe to show, which at the end all are. They are whole
 * characters whose first bytes have one mark; call it until it gives none. */
Bytes stream_take(TextStream *stream, bool at_end, bool *marked);

void stream_free(TextStream *stream);
