/* The commands of quern-gguf. Each returns an exit status, and has reported any failure. */
#pragma once

#include "cli/report.h"
#include "format/gguf_write.h"
#include "model/source/source.h"

/* `all` lifts the limit on how much of a long value is listed. */
int show_file(const char *path, bool all);
int show_key(const char *path, const char *name);

int verify_file(const char *path);

/* Prints that a file passed a check or why not, and gives the exit status for that. */
int report_verdict(const char *path, QuernStatus status, QuernError *err);

/* `paths` ends with NULL. */
int hash_files(const char *const *paths, bool per_tensor);
int check_hashes(const char *const *paths, const char *manifest);

typedef struct SplitLimits {
    size_t tensors, bytes; /* in one shard */
    bool bare_first;       /* the first shard holds only keys */
} SplitLimits;

typedef struct RewriteParams {
    const SplitLimits *limits; /* NULL for one file */
    bool dry_run, deletes_shards;
} RewriteParams;

int rewrite_file(const char *input, const char *output, RewriteParams params);

/* Writes the keys and tensors of an opened file, and prints the names that it got. */
QuernStatus write_files(const Gguf *gguf, const char *output, GgufWriteParams params, bool dry_run,
                        QuernError *err);
QuernStatus report_files(const Gguf *gguf, const char *output, GgufWriteParams params,
                         QuernError *err);

typedef struct EditParams {
    const char *output; /* NULL to replace the file */
    bool removes;       /* the words are KEY, and not KEY=VALUE */
    bool force, dry_run;
} EditParams;

/* `words` ends with NULL. The first function checks their form, and must come first. */
int check_edits(const char *const *words, bool removes);
int edit_file(const char *path, const char *const *words, const EditParams *params);

/* Refuses an edit after which the model, its vocabulary or a chat template would not load. */
QuernStatus check_still_loads(const Source *before, const Source *after, QuernError *err);
