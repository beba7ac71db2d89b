/* Draws results as SVG. */
#pragma once

#include <stdio.h>

#include "chart.h"

enum { MAX_PANELS = 4 };

/* Draws the panels that have rows, two abreast. Returns false if memory ran out. */
bool plot_write(FILE *out, const Panel panels[MAX_PANELS], const Dimension *dimensions,
                const char *caption);
