/* Where a model's keys and tensors come from. A GGUF file, a checkpoint folder and a known shape
 * with random weights all look like one GGUF here, so converting, quantizing and loading each have
 * a single path. */
#pragma once

#include "format/gguf.h"
#include "graph/graph.h"

typedef struct Source Source;

typedef enum SourceFlags {
    /* For converting: a checkpoint's tokenizer comes too, and FP8 matrices are F32, not BF16. */
    SOURCE_VOCAB = 1,

    /* A checkpoint's prediction head, if it has a whole one; or that and nothing of its layers. */
    SOURCE_HEAD = 2,
    SOURCE_HEAD_ONLY = 4,

    SOURCE_FUSED_SSM = 8,  /* give a Qwen3-Next checkpoint the earlier layout of files */
    SOURCE_AS_STORED = 16, /* a GGUF file keeps its own layout, and all its tensors */

    SOURCE_VISION = 32, /* a checkpoint's tower, as its vision file, in place of the text model */
} SourceFlags;

/* Opens a GGUF file of any architecture, or a checkpoint folder of a known family. */
QuernStatus qn_source_open(Source **source, const char *path, unsigned flags, QuernError *err);

/* Seeded random weights in a known shape, of the types that a quantizing preset would give. */
QuernStatus qn_source_shape(Source **source, const char *shape, const char *preset,
                            QuernError *err);
extern const char *const qn_shape_names[]; /* ends with NULL */

void qn_source_close(Source *source);

/* The path or the shape's name, for messages. */
const char *qn_source_name(const Source *source);

const Gguf *qn_source_gguf(const Source *source);

/* How many of a file's tensors it has left out, since text does not need them. */
size_t qn_source_dropped(const Source *source);

/* A checksum of the family's keys, which hold what the weights do not: epsilons, scales, windows.
 * They count as the file spells them, so that saved slots outlast a new rule for its layout. */
uint32_t qn_source_keys_sum(const Source *source);

/* Every file that the source reads, so that no output replaces one. */
const FileId *qn_source_files(const Source *source, size_t *n_files);

/* A tensor's bytes inside a mapped file, or NULL if they have to be made by qn_source_read(). */
const uint8_t *qn_source_mapped(const Source *source, const GgufTensor *tensor);

/* Writes some rows of any tensor to `out`, in the tensor's type, and keeps no memory for them.
 * Threads may call it at once. */
void qn_source_read(const Source *source, const GgufTensor *tensor, int64_t first_row,
                    int64_t n_rows, void *out);

/* All of a tensor's values, to be released with free(); NULL if memory ran out. */
float *qn_source_floats(const Source *source, const GgufTensor *tensor);

typedef struct ModelInfo {
    char family[32];
    int32_t context_length;
} ModelInfo;

/* Checks the keys and tensors against their family's tables and builds its forward pass into a
 * zeroed graph. Each weight's origin is its GgufTensor. Free the graph even on failure. Messages
 * start with the source's name. */
QuernStatus qn_source_graph(const Source *source, Graph *graph, ModelInfo *info, QuernError *err);
