/* The inside of a Source, for the files that make one. */
#pragma once

#include <jansson.h>

#include "model/source/source.h"

/* Supplies the tensors of a source that is not a GGUF file. Each kind's struct starts with one. */
typedef struct Maker {
    /* As qn_source_mapped(), which a NULL here answers with NULL, and qn_source_read(). */
    const uint8_t *(*mapped)(const struct Maker *maker, const GgufTensor *tensor, size_t index);
    void (*read)(const struct Maker *maker, const GgufTensor *tensor, size_t index,
                 int64_t first_row, int64_t n_rows, uint8_t *out);
    void (*free)(struct Maker *maker);
} Maker;

struct Source {
    char *name;
    Gguf gguf;
    FileId *files;
    size_t n_files;
    size_t n_dropped;
    uint32_t respelled_sum; /* what the standard layout added to the sum of the keys */
    Maker *maker;
    Source *head; /* see qn_source_use_head(); owned, unless it is this one */
    bool embeds;  /* see qn_source_embed() */
};

QuernStatus qn_source_new(Source **source, const char *name, QuernError *err);
QuernStatus qn_source_add_file(Source *source, FileId id, QuernError *err);

/* Fills a new source from the folder that it is named after. */
QuernStatus qn_open_checkpoint(Source *source, unsigned flags, QuernError *err);

/* Loads another JSON file of that folder, as one of the source's inputs. An absent one gives NULL.
 */
QuernStatus qn_source_json(Source *source, const char *name, json_t **json, QuernError *err);

/* Sets general.sampling.* from that folder's generation settings. */
QuernStatus qn_convert_sampling(Source *source, int context, QuernError *err);

/* Gives up the pages of `size` bytes at `offset` in a mapped tensor, after reading them. */
void qn_release_behind(const uint8_t *tensor, size_t offset, size_t size);

/* Returns `status`, having closed and cleared the source if that is a failure. */
QuernStatus qn_source_finish(Source **source, QuernStatus status);
