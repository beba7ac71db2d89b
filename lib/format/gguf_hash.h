/* SHA-256 of a file's tensors, which edits of its keys, splitting and merging leave alone. */
#pragma once

#include "format/gguf.h"

enum { HASH_DIGITS = 64 };

typedef struct Hash {
    char digits[HASH_DIGITS + 1]; /* hexadecimal, in lower case */
} Hash;

typedef void HashProgress(void *arg, size_t done, size_t total);

/* `whole` is of all the tensors' bytes in order, without padding. `each`, unless NULL, gets one for
 * each tensor. Fails if quern was built without Nettle. */
QuernStatus qn_gguf_hash(const Gguf *gguf, Hash *whole, Hash *each, HashProgress *progress,
                         void *arg, QuernError *err);

/* A manifest's line is "sha256 DIGITS FILE" or "sha256 DIGITS FILE:TENSOR". */
typedef struct ManifestLine {
    Hash hash;
    Text name; /* its data is NULL at the end of the manifest */
} ManifestLine;

/* Takes the next such line from `rest`, passing over empty ones, comments and the other hashes of
 * llama-gguf-hash. Any other line is an error. *number counts the lines. */
QuernStatus qn_manifest_next(Text *rest, size_t *number, ManifestLine *line, QuernError *err);
