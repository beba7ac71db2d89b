/* Writing a GGUF file as a stream: the header first, then the tensors' bytes in order. The file,
 * or the whole set of shards, appears on commit or not at all. */
#pragma once

#include "format/gguf.h"

typedef struct GgufWriter GgufWriter;

typedef struct GgufWriteParams {
    const FileId *inputs; /* files that no output may replace */
    size_t n_inputs;

    /* For a split file, how many tensors each shard takes; an opened Gguf has its own in
     * shard_tensors and n_files. "a.gguf" or "a" then becomes "a-00001-of-00003.gguf" and so on.
     * With no shards one file is written, named as given. */
    const size_t *shard_tensors;
    size_t n_shards;
    bool first_shard_only; /* it has the keys; the others are left as they are */
} GgufWriteParams;

/* Checks that every file can be written and has room. `gguf` gives the keys, the alignment and the
 * tensors' records, and must stay unchanged until the writer is closed. `params` may be NULL. */
QuernStatus qn_gguf_writer_open(GgufWriter **writer, const Gguf *gguf, const char *path,
                                const GgufWriteParams *params, QuernError *err);

/* Takes the next bytes of tensor data, without padding. A piece may end anywhere. */
QuernStatus qn_gguf_writer_append(GgufWriter *writer, const void *data, size_t size,
                                  QuernError *err);

/* Fails unless every tensor is complete. */
QuernStatus qn_gguf_writer_commit(GgufWriter *writer, QuernError *err);

/* Replaces no file until those of every writer are safely on the disk. */
QuernStatus qn_gguf_writer_commit_all(GgufWriter *const *writers, size_t n_writers,
                                      QuernError *err);

/* Always the last call; it discards what was not committed. Accepts NULL. */
void qn_gguf_writer_close(GgufWriter *writer);

/* The size of `gguf` written as one file. */
size_t qn_gguf_file_size(const Gguf *gguf);

/* The size of a shard, counted from 0, that would hold these tensors. */
size_t qn_gguf_shard_size(const Gguf *gguf, size_t shard, size_t first_tensor, size_t n_tensors);
