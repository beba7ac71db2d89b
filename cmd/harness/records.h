/* Files of JSON records, as people really keep them. */
#pragma once

#include <jansson.h>

#include "base/file.h"

/* Reads JSON Lines, an array, or several of either joined, plain or gzipped, and appends each
 * record to `records`. `hint` is the advice for a file that is not JSON. */
QuernStatus records_read(json_t *records, FileId *id, const char *path, const char *hint,
                         QuernError *err);

/* Puts the file's name before the message just recorded, and returns its status. */
QuernStatus records_blame(const char *path, QuernError *err);
