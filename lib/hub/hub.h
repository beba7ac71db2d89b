/* Fetching models from the Hugging Face hub into the cache that huggingface_hub uses. */
#pragma once

#include "base/error.h"

typedef enum HubKind { HUB_ANY, HUB_CHECKPOINT, HUB_GGUF } HubKind;

typedef struct HubParams {
    HubKind kind;      /* what the caller can use; the other kind is not downloaded */
    bool vocab_only;   /* leave out a checkpoint's weights, and a GGUF's later shards */
    bool offline;      /* use only the cache, as with HF_HUB_OFFLINE */
    const char *file;  /* if set, a GGUF file's name to take in the place of the spec's type */
    const char *token; /* if set, it replaces the environment's */
    bool head; /* fetch the prediction head that lies beside that model; without one, *path is "" */
    bool tower; /* likewise, its vision file */

    /* Called often while a file downloads, last with done == total; never for a cached file. */
    void (*progress)(void *user, const char *file, uint64_t done, uint64_t total);
    /* Called before each wait for a busy hub, and when the cache serves in the place of the hub. */
    void (*warn)(void *user, const char *message);
    /* Sees a checkpoint's other files before its weights are downloaded, and may refuse it. */
    QuernStatus (*vet)(void *user, const char *folder, QuernError *err);
    void *user;
} HubParams;

/* `spec` is "OWNER/NAME" or "OWNER/NAME:TYPE". Sets *path, which the caller frees, to a GGUF file
 * (the first shard) or a checkpoint folder. A malformed spec is QUERN_ERR_ARGUMENT. A build without
 * libcurl finds only what is cached. `params` may be NULL. */
QuernStatus qn_hub_fetch(char **path, const char *spec, const HubParams *params, QuernError *err);
