/* The general.* keys that say what a model is and where it comes from, as llama.cpp's converter
 * writes them. They are set on export, and are no part of a Source: what users save from a folder,
 * such as a slot, must not depend on its README.md or its name. */
#pragma once

#include "base/buffer.h"
#include "model/source/source.h"

typedef struct CardParams {
    bool skip_card;       /* take only the two below, and need no source */
    const char *metadata; /* a JSON file of keys that replace the card's, or NULL */
    const char *name;     /* replaces general.name, or NULL */
} CardParams;

/* Sets them in `keys` for a checkpoint or a PEFT folder, and does nothing for a GGUF file. The
 * FileId of each file that it reads is appended to `inputs`. Either of the last may be NULL. */
QuernStatus add_card_keys(Gguf *keys, const Source *source, const CardParams *params,
                          Buffer *inputs, QuernError *err);
