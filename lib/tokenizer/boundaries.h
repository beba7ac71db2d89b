/* Places where a reader would divide a text. White space stays with what comes before it. */
#pragma once

#include "base/text.h"

/* The best comes first. All but the last lie between graphemes, and so never inside CRLF. */
typedef enum Boundary {
    BOUNDARY_PARAGRAPH, /* after a blank line or a form feed */
    BOUNDARY_LINE,
    BOUNDARY_SENTENCE,
    BOUNDARY_CLAUSE,
    BOUNDARY_WORD,   /* after white space */
    BOUNDARY_SPACE,  /* on either side of any white space */
    BOUNDARY_SYMBOL, /* before or after what is neither a letter nor a digit */
    BOUNDARY_GRAPHEME,
    BOUNDARY_CHARACTER,
    N_BOUNDARIES,
} Boundary;

/* The first or the last boundary of a kind that is above `after` and at most `until`, or 0. The
 * ends of the text are none. */
size_t qn_first_boundary(Text text, Boundary kind, size_t after, size_t until);
size_t qn_last_boundary(Text text, Boundary kind, size_t after, size_t until);
