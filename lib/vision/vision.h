/* A vision tower with its projector: a second model, which turns a tile of a picture into rows that
 * the text model takes in the place of tokens' embeddings. */
#pragma once

#include "model/tower.h"
#include "run/context.h"

typedef struct Vision Vision;

typedef struct VisionParams {
    QuernModelParams model;     /* its device and threads; a GPU gets all its layers, or none */
    int32_t min_rows, max_rows; /* of a picture, where the family can vary them; 0 for its own */
} VisionParams;

typedef struct VisionInfo {
    const char *projector; /* clip.projector_type */
    Tiling tiling;
    int row_width; /* an embedding, and then what is added after each of the first layers */
    bool two_way;  /* a tile's rows are joined, and so go in one pass */
    bool has_axes; /* RoPE turns them by their places in the tile */
    size_t bytes;  /* about what its weights and the encoding of its largest tile take */
} VisionInfo;

/* What qn_vision_info() will give, but for row_width. It reads no weights, so that a prompt can be
 * laid out before there is a context. */
QuernStatus qn_vision_describe(VisionInfo *info, const Source *tower, const VisionParams *params,
                               QuernError *err);

/* Takes over `tower`, even on failure. It is a vision file, or a folder opened with SOURCE_VISION.
 * Refuses one that does not fit the text model. Without `beside` it fits any, and has threads of
 * its own; otherwise it takes turns with that context, on its threads, and must be closed first. */
QuernStatus qn_vision_open(Vision **vision, Source *tower, const VisionParams *params,
                           const QuernContext *beside, QuernError *err);
void qn_vision_close(Vision *vision);

/* Any thread may call these two. The second is a checksum of the weights and of all the settings
 * that decide a tile's rows, and reads the weights. */
const VisionInfo *qn_vision_info(const Vision *vision);
uint32_t qn_vision_identity(const Vision *vision);

Pool *qn_vision_pool(const Vision *vision); /* for cutting tiles */
const QuernModel *
qn_vision_model(const Vision *vision); /* the encoder, for its device and notice */

/* The rows of a tile form a grid of this size, and come row after row. */
static inline ImageSize tile_grid(const Tiling *tiling, ImageSize tile) {
    return (ImageSize){tile.width / tiling->unit, tile.height / tiling->unit};
}

/* Refuses a grid with a side that the tower has no positions for. */
QuernStatus qn_check_places(const Hyper *h, ImageSize blocks, QuernError *err);

/* Writes those rows, each of row_width floats. */
QuernStatus qn_vision_encode(Vision *vision, const Image *tile, float *rows, QuernError *err);

/* Runs only the encoder's ops before `end_op`, and lends its context until the next tile, for
 * qn_pass_run() and its kin. */
QuernStatus qn_vision_start(Vision *vision, const Image *tile, int end_op, QuernContext **ctx,
                            QuernError *err);
