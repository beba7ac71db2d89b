#pragma once

#include "format/json.h"

/* card_yaml.c */

/* The front matter of a README.md as an object, or NULL if it has none. Every scalar but null stays
 * a string, so that `no` is Norwegian and 1.10 a version. An alias shares its anchor's value. */
QuernStatus parse_front_matter(json_t **json, Text readme, QuernError *err);

/* card_names.c */

enum { MODEL_ID_SIZE = 256 };

/* What "OWNER/NAME" says by the GGUF naming convention. An empty string is a part that it lacks. */
typedef struct ModelId {
    char name[2 * MODEL_ID_SIZE], organization[2 * MODEL_ID_SIZE]; /* as titles */
    char basename[2 * MODEL_ID_SIZE], finetune[2 * MODEL_ID_SIZE];
    char version[2 * MODEL_ID_SIZE], size_label[2 * MODEL_ID_SIZE];
} ModelId;

/* `n_weights` tells a size from a context length: it is 0 if unknown, and for an adapter minus the
 * count of those that it adapts. An id that is too long, or not UTF-8, has no parts. */
QuernStatus parse_model_id(ModelId *parts, const char *id, int64_t n_weights, QuernError *err);
