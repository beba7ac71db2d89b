/* Escapes: reading those that users type, and writing their text so that it stays text. */
#pragma once

#include <stdio.h>

/* Reads \n, \r, \t, \', \", \\ and \xHH in place, as llama.cpp's --escape does, and returns the new
 * size. Any other backslash stays. */
size_t unescape(char *text, size_t size);

typedef enum Syntax { SYNTAX_CSV, SYNTAX_SQL, SYNTAX_MARKDOWN, SYNTAX_XML } Syntax;

/* Writes valid UTF-8, with U+FFFD for what the syntax cannot hold or a terminal would obey, and
 * adds no quotes around it. Returns the number of characters; with a NULL `out` it only counts
 * them. */
int write_escaped(FILE *out, const char *text, Syntax syntax);
