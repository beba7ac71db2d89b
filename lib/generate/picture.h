/* Pictures in prompts, in the way of each family's processor in transformers.
 *
 *     qn_layout_init(), once for a tower and a vocabulary
 *     qn_picture_init() for each file, which reads only its headers
 *     qn_layout_chat() or qn_layout_text(), for a Prompt with a span for each tile
 *
 * Nothing here needs the tower's weights, and any thread may call it. prompt_batch.h runs such a
 * prompt. */
#pragma once

#include "chat/chat.h"
#include "generate/prompt.h"
#include "vision/vision.h"

/* llama.cpp's way to place a picture in a raw prompt. */
#define MEDIA_MARKER "<__media__>"

typedef struct Picture {
    Text file;        /* borrowed, as the next is */
    const char *name; /* for messages */
    TilePlan plan;
    uint8_t digest[PICTURE_DIGEST_SIZE]; /* SHA-256, of the file and of how it is cut into tiles */
} Picture;

/* Those of a prompt, in its order. They must last as long as a tile may have to be encoded. */
typedef struct Pictures {
    const Picture *each;
    size_t count;
} Pictures;

QuernStatus qn_picture_init(Picture *picture, Text file, const char *name, const Tiling *tiling,
                            QuernError *err);

/* Decodes all of a file, to find damage before there is work to lose. */
QuernStatus qn_picture_check(Text file, const char *name, QuernError *err);

typedef struct PictureLayout {
    const struct PictureSyntax *syntax;
    const QuernVocab *vocab;
    Tiling tiling;
    uint32_t flags; /* TileFlags */
    int32_t open_id, close_id, anchor_id, row_id;
} PictureLayout;

/* Refuses a vocabulary that lacks the family's tokens. `vocab_size` is the model's. */
QuernStatus qn_layout_init(PictureLayout *layout, const VisionInfo *tower, const QuernVocab *vocab,
                           int32_t vocab_size, QuernError *err);

/* The most rows that have to go in one pass, for qn_allow_joins(). */
int32_t qn_joined_rows(const VisionInfo *tower);

typedef struct PictureTotals {
    size_t tiles, rows;
} PictureTotals;

PictureTotals qn_picture_totals(const PictureLayout *layout, Pictures pictures);

/* Tokenizes a raw prompt with the flags of quern_tokenize(), and QUERN_PARSE_SPECIAL. Each
 * MEDIA_MARKER, or placeholder of the model's own, stands for the next picture. If it has none, the
 * pictures come before the text. Pictures that alone pass `max_tokens` give QUERN_ERR_FULL; 0 is
 * for MAX_CONTEXT. The prompt is the caller's to free, and empty after a failure. */
QuernStatus qn_layout_text(const PictureLayout *layout, Text text, unsigned flags,
                           Pictures pictures, int32_t max_tokens, Prompt *prompt, QuernError *err);

/* qn_chat_prompt() for messages whose picture parts stand for these pictures. The ids go to
 * `prompt`, and not to `rendered`, whose text has one token in the place of each tile's rows.
 * Without pictures `layout` may be NULL. */
QuernStatus qn_layout_chat(const PictureLayout *layout, const Chat *chat,
                           const ChatRequest *request, Pictures pictures, Prompt *prompt,
                           ChatPrompt *rendered, QuernError *err);
