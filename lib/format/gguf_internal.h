/* What the GGUF reader and writer share with the in-memory form. */
#pragma once

#include "format/gguf.h"

#define GGUF_ALIGNMENT_KEY "general.alignment"
#define GGUF_SHARD_KEY "split.no"
#define GGUF_SHARDS_KEY "split.count"
#define GGUF_TOTAL_KEY "split.tensors.count"

enum {
    GGUF_HEADER_BYTES = 24,
    GGUF_MAX_ENTRIES = 1 << 20, /* keys, and tensors */
    GGUF_MAX_KEY_NAME = 65535,
    GGUF_MAX_STRINGS = 1 << 24, /* in one array */
    GGUF_MAX_LENGTH = 1 << 30,  /* of a string, or an array of numbers */
    GGUF_MAX_ALIGNMENT = 1 << 24,
    GGUF_MAX_SHARDS = 65535,
};

/* Memory that lasts until the Gguf is closed, or NULL. */
void *qn_gguf_alloc(Gguf *gguf, size_t size);

/* Like qn_gguf_set(), for a name and value that already last as long as the Gguf. */
QuernStatus qn_gguf_adopt(Gguf *gguf, GgufKey key, QuernError *err);

/* Call it after renaming keys or tensors where they stand. Those whose names were emptied go. After
 * a failure, for a name that two have, the Gguf can only be closed. */
QuernStatus qn_gguf_reindex(Gguf *gguf, QuernError *err);

/* The length of the "-00001-of-00003.gguf" that ends `path`, or 0. */
size_t qn_gguf_shard_suffix(const char *path, size_t *shard, size_t *n_shards);
