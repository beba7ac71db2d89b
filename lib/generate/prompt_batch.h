/* From pieces of prompts to a Batch: tokens, the rows of pictures, their RoPE positions and joins.
 * A loop that reads prompts goes:
 *
 *     qn_tiles_prepare() for one piece or more; each call encodes at most one tile
 *     qn_batch_clear(), and qn_batch_add_piece() for each piece
 *     qn_batch_eval()
 *
 * So a tile is encoded only if the KV cache lacks its rows, and just before they are read. A batch
 * points into the encoder: prepare nothing between the first qn_batch_add_piece() and
 * qn_batch_eval(). */
#pragma once

#include "base/buffer.h"
#include "generate/picture.h"

/* Positions of a prompt that a sequence is to read next. */
typedef struct PromptPiece {
    Prompt prompt;
    Pictures pictures;  /* in which its spans find theirs, by digest */
    int32_t first, end; /* `first` is the sequence's length, which qn_prompt_boundary() allows */
    int32_t seq;
    int32_t owner;  /* encoded rows are never shared between owners */
    bool wants_all; /* logits for every row, and not only for the prompt's last */
} PromptPiece;

/* A tower, and the rows that it gave last. It serves one thread at a time. */
typedef struct TileEncoder TileEncoder;

/* Enough to spare a conversation's pictures a second encoding. */
enum { USUAL_KEPT_ROW_BYTES = 128 << 20 };

/* The tower must outlast it. Beside the tile that each sequence is reading, it keeps the rows of
 * those that were used last, up to `kept_bytes`. */
QuernStatus qn_tiles_new(TileEncoder **tiles, Vision *vision, size_t kept_bytes, QuernError *err);
void qn_tiles_free(TileEncoder *tiles);

/* Makes ready the first tile that the piece reaches, if there is one. `tiles` may be NULL, and then
 * any tile is an error. A failure spoils no other piece. */
QuernStatus qn_tiles_prepare(TileEncoder *tiles, const PromptPiece *piece, QuernError *err);

/* The first is for a sequence that has read its tile. The second is for one that has read its
 * prompt or gives up, and also frees the pixels of a picture that it was in the middle of. They
 * accept NULL, as the next does. */
void qn_tiles_release(TileEncoder *tiles, int32_t seq);
void qn_tiles_leave(TileEncoder *tiles, int32_t seq);

/* How many times the tower has run. */
int64_t qn_tiles_encoded(const TileEncoder *tiles);

/* The rows of a piece's tile, one after another, or NULL if they are not ready. */
const float *qn_tiles_rows(const TileEncoder *tiles, const PromptPiece *piece,
                           const TileSpan *span);

/* Zero all but the first two. */
typedef struct PromptBatch {
    QuernContext *ctx;
    TileEncoder *tiles; /* or NULL */
    int32_t n_rows;

    Buffer tokens, sequences, wanted, supplied, rope_positions, joined;
    bool has_supplied;
    uint32_t tile_flags; /* of any of its spans */
} PromptBatch;

void qn_batch_clear(PromptBatch *batch);
void qn_batch_free(PromptBatch *batch);

/* Adds a piece's rows and returns their number, which may be 0. It stops before a tile that is not
 * ready. A two-way tile goes in whole: past `end` if the piece starts with it, and otherwise not at
 * all unless it fits. Later rows of the sequence, such as drafts, get the RoPE offset of its end.
 */
int32_t qn_batch_add_piece(PromptBatch *batch, const PromptPiece *piece);

/* Also reports that a qn_batch_add_piece() ran out of memory. */
QuernStatus qn_batch_eval(PromptBatch *batch, QuernError *err);
