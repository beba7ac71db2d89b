/* Writing users' text so that it stays text. */
#pragma once

#include <stdio.h>

typedef enum Syntax { SYNTAX_CSV, SYNTAX_SQL, SYNTAX_MARKDOWN, SYNTAX_XML } Syntax;

/* Writes valid UTF-8, with U+FFFD for what the syntax cannot hold, and adds no quotes around it.
 * Returns the number of characters; with a NULL `out` it only counts them. */
int write_escaped(FILE *out, const char *text, Syntax syntax);
