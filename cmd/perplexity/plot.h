/* The picture of a ladder: each file's mean divergence against its size. */
#pragma once

#include "base/output.h"
#include "results.h"

/* Writes SVG and commits the file. `base` names what at least one result was compared with. */
QuernStatus write_plot(OutputFile *file, const Result *results, size_t count, const char *base,
                       QuernError *err);
