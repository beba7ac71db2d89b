/* Earlier results, ours or llama-bench's, to compare new ones with. */
#pragma once

#include "base/file.h"
#include "harness/row.h"

/* Reads JSON or JSONL, or several such outputs one after another, into a new array of the rows
 * that hold a result. */
QuernStatus baseline_read(json_t **rows, FileId *id, const char *path, QuernError *err);

/* Sets baseline_ts, baseline_stddev_ts, ratio, ratio_low and ratio_high in a row that has run.
 * Returns false if the baseline has no result for its model, test and settings. */
bool baseline_compare(const json_t *baseline, Row *row);
