#pragma once

#include <stddef.h>

/* Reads \n, \r, \t, \', \", \\ and \xHH in place, as llama.cpp's --escape does, and returns the new
 * size. Any other backslash stays. */
size_t unescape(char *text, size_t size);
