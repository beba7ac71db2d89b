#pragma once

#include "model/source/source.h"

/* name.c. Each writes PATH_MAX bytes. */

/* Fills in {ftype} and its kin. */
QuernStatus fill_pattern(char *path, const char *pattern, const char *type, QuernError *err);

/* Names a file in `folder` from the card's keys, by the GGUF naming convention. `type` and `kind`,
 * such as "LoRA", may be NULL. */
QuernStatus name_by_keys(char *path, const char *folder, const Gguf *keys, const char *type,
                         const char *kind, QuernError *err);

/* adapter.c */

bool is_peft_folder(const char *folder);

/* Opens a PEFT folder against its base: the repository `base_id`, else the path `base`, else what
 * its settings name. Returns an exit status. Close both sources even on failure. */
int open_adapter(Source **adapter, Source **base_model, const char *folder, const char *base,
                 const char *base_id);
