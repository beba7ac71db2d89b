/* What the tools' pictures have in common. */
#pragma once

#include <stdio.h>

/* Opens the picture, with the classes title, value, soft, grid and ink. It brings its own
 * background, so it reads on a page of either shade. */
void svg_begin(FILE *out, int width, size_t height);

/* A guess, since the reader's font is not known. */
double svg_text_width(const char *text);

/* Text too long for `room` is set smaller, unless that is 0. */
void svg_text(FILE *out, double x, double y, double room, const char *attributes, const char *text);

/* The least of 1, 2 or 5 times a power of ten that is no less than `least`. */
double svg_round_step(double least);
