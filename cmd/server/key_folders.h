/* Each API key saves its slots in a folder of its own, as docs/slots.md describes. */
#pragma once

#include "base/file.h"

/* Writes the path of a key's folder, in PATH_MAX bytes. With `create` it makes the folder; without,
 * the path may be empty, or lead to nothing. */
QuernStatus key_folder(char *path, int32_t key, bool create, QuernError *err);

void key_folders_free(void);
