/* Generated text on its way out. It holds back what may yet become a stop string or a whole
 * character, so that the result does not depend on where tokens cut the text. */
#pragma once

#include "format/gguf.h"

typedef struct TextStream {
    const Text *stops; /* none is empty */
    size_t n_stops;
    size_t min_indent; /* a line after the first with fewer spaces and tabs ends after them */

    char *text;  /* all of it so far, without the stop string */
    bool *marks; /* one for each byte; quern-speculative marks accepted drafts, to colour them */
    size_t size, capacity, taken;
    size_t indent_owed; /* blanks that the current line still lacks of min_indent */
    bool has_newline;
    bool stopped;
    const Text *stop; /* that stopped it; NULL if it was the indentation */
} TextStream;

/* Adds bytes, up to the first place where the text stops. */
QuernStatus qn_stream_add(TextStream *stream, Text bytes, bool marked, QuernError *err);

/* The next of the new bytes that are safe to show, which at the end all are. They are whole
 * characters whose first bytes have one mark; call it until it gives none. */
Text qn_stream_take(TextStream *stream, bool at_end, bool *marked);

/* Lets go of the text that was taken, but for its last byte. */
void qn_stream_forget(TextStream *stream);

void qn_stream_free(TextStream *stream);
