/* A picture becomes text first, its frame, and the prompt is then tokenized in one piece: Gemma 3's
 * newlines around a picture join those beside them. The frame has one anchor token for each tile,
 * which then makes way for the tile's rows. */
#include <stdio.h>
#include <stdlib.h>

#include "generate/picture.h"
#include "tokenizer/vocab.h"

typedef struct PictureSyntax {
    const char *projector;
    const char *placeholder;  /* what a template writes for a picture */
    const char *open, *close; /* the picture's first and last tokens */
    const char *frame;        /* of a whole picture, or of the overview that follows a grid */
    const char *anchor;
    const char *row;     /* the token that has the rows' ids, if they follow the anchor */
    bool template_opens; /* and closes, so that the frame does not */
} PictureSyntax;

#define FAKE "<fake_token_around_image>"

static const PictureSyntax syntaxes[] = {
    {"idefics3", "<image>", FAKE, FAKE, FAKE "<global-img><image>" FAKE, .anchor = "<image>"},
    {"gemma3", "<start_of_image>", "<start_of_image>", "<end_of_image>",
     "\n\n<start_of_image><end_of_image>\n\n", .anchor = "<start_of_image>",
     .row = "<image_soft_token>"},
    {"gemma4v", "<|image|>", "<|image>", "<image|>", "<|image><|image|><image|>",
     .anchor = "<|image|>"},
    {"gemma4uv", "<|image|>", "<|image>", "<image|>", "<|image><|image|><image|>",
     .anchor = "<|image|>"},
    {"qwen3vl_merger", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>",
     .anchor = "<|image_pad|>", .template_opens = true},
};

/* Idefics3's tags after the opening token are several tokens in some vocabularies. */
enum { MAX_LEAD = 16 };

static QuernStatus find_token(int32_t *id, const PictureLayout *l, const char *spelling,
                              QuernError *err) {
    *id = qn_index_find(&l->vocab->index, text_of(spelling));
    if (*id != NO_TOKEN) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT,
                "a tower of the kind %s is not this model's: its vocabulary lacks %s",
                l->syntax->projector, spelling);
}

QuernStatus qn_layout_init(PictureLayout *l, const VisionInfo *tower, const QuernVocab *vocab,
                           int32_t vocab_size, QuernError *err) {
    *l = (PictureLayout){
        .vocab = vocab,
        .tiling = tower->tiling,
        .flags = (tower->two_way ? TILE_TWO_WAY : 0) | (tower->has_axes ? TILE_HAS_AXES : 0),
    };
    for (size_t i = 0; i < COUNT(syntaxes); i++)
        if (!strcmp(syntaxes[i].projector, tower->projector)) l->syntax = &syntaxes[i];
    if (!l->syntax)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "projector '%s': has no layout in a prompt",
                    tower->projector);
    TRY(find_token(&l->open_id, l, l->syntax->open, err));
    TRY(find_token(&l->close_id, l, l->syntax->close, err));
    TRY(find_token(&l->anchor_id, l, l->syntax->anchor, err));

    /* Some files of Gemma 3 have no embedding for that token. transformers then takes 0 too. */
    l->row_id =
        l->syntax->row ? qn_index_find(&vocab->index, text_of(l->syntax->row)) : l->anchor_id;
    if (l->row_id == NO_TOKEN || l->row_id >= vocab_size) l->row_id = 0;
    return QUERN_OK;
}

int32_t qn_joined_rows(const VisionInfo *tower) {
    if (!tower->two_way) return 1;
    const Tiling *t = &tower->tiling;
    const int64_t pixels = tiles_vary(t->rule) ? t->max_pixels : (int64_t)t->side * t->side;
    return (int32_t)MIN(pixels / t->unit / t->unit, MAX_PASS_ROWS);
}

/* Frames */

static void add_string(Buffer *text, const char *string) {
    buffer_add(text, string, strlen(string));
}

/* Only Idefics3 has a grid. */
static void write_frame(Buffer *text, const PictureSyntax *syntax, const TilePlan *plan) {
    for (int row = 1; row <= plan->rows; row++) {
        for (int column = 1; column <= plan->columns; column++) {
            char tag[48];
            snprintf(tag, sizeof(tag), "<row_%d_col_%d>", row, column);
            add_string(text, syntax->open);
            add_string(text, tag);
            add_string(text, syntax->anchor);
        }
        add_string(text, row < plan->rows ? "\n" : "\n\n");
    }
    add_string(text, syntax->frame);
}

static void free_frames(PictureFrames *f) {
    for (size_t i = 0; i < f->count; i++) free((char *)f->each[i].data);
    free(f->each);
}

/* Free them even after a failure. */
static QuernStatus make_frames(PictureFrames *f, const PictureLayout *l, Pictures pictures,
                               QuernError *err) {
    const PictureSyntax *syntax = l->syntax;
    *f = (PictureFrames){
        .placeholder = text_of(syntax->placeholder),
        .before = text_of(syntax->template_opens ? syntax->open : ""),
        .after = text_of(syntax->template_opens ? syntax->close : ""),
        .each = calloc(pictures.count + 1, sizeof(Text)),
    };
    if (!f->each) return FAIL_MEMORY(err);
    for (size_t i = 0; i < pictures.count; i++) {
        Buffer text = {0};
        write_frame(&text, syntax, &pictures.each[i].plan);
        f->each[f->count++] = text_at(text.data, text.size);
        if (text.failed) return FAIL_MEMORY(err);
    }
    return QUERN_OK;
}

/* Rows */

PictureTotals qn_picture_totals(const PictureLayout *l, Pictures pictures) {
    PictureTotals totals = {0};
    for (size_t i = 0; i < pictures.count; i++) {
        const TilePlan *plan = &pictures.each[i].plan;
        const ImageSize grid = tile_grid(&l->tiling, plan->tile);
        totals.tiles += plan->n_tiles;
        totals.rows += (size_t)plan->n_tiles * grid.width * grid.height;
    }
    return totals;
}

static QuernStatus check_rows(size_t rows, size_t max_tokens, QuernError *err) {
    const size_t limit = max_tokens ? MIN(max_tokens, MAX_CONTEXT) : MAX_CONTEXT;
    if (rows <= limit) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FULL,
                "prompt: the %zu tokens of its pictures exceed the context of %zu", rows, limit);
}

/* The tokens at the end of a prompt that belong to a tile which comes next. */
static int32_t lead_of(const PictureLayout *l, const Prompt *p, int tile) {
    const int32_t since = p->length - (p->n_spans ? span_end(&p->spans[p->n_spans - 1]) : 0);
    if (tile) return since;
    for (int32_t lead = 1; lead <= MIN(since, MAX_LEAD); lead++)
        if (p->ids[p->length - lead] == l->open_id) return lead;
    return 0;
}

static void add_tile(Prompt *p, const PictureLayout *l, const Picture *picture, int tile,
                     bool is_closed) {
    if (l->syntax->row) p->ids[p->length++] = l->anchor_id;
    const ImageSize grid = tile_grid(&l->tiling, picture->plan.tile);
    TileSpan span = {.start = p->length,
                     .width = grid.width,
                     .height = grid.height,
                     .tile = tile,
                     .lead = lead_of(l, p, tile),
                     .trail = is_closed && tile == picture->plan.n_tiles - 1,
                     .flags = l->flags};
    memcpy(span.digest, picture->digest, sizeof(span.digest));
    p->spans[p->n_spans++] = span;
    while (p->length < span_end(&span)) p->ids[p->length++] = l->row_id;
}

/* Every anchor of a frame is among the ids. So if their number is right, no other is. */
static QuernStatus add_rows(Prompt *p, const PictureLayout *l, const int32_t *ids, size_t n_ids,
                            Pictures pictures, QuernError *err) {
    const PictureTotals totals = qn_picture_totals(l, pictures);
    size_t n_anchors = 0;
    for (size_t i = 0; i < n_ids; i++) n_anchors += ids[i] == l->anchor_id;
    if (n_anchors != totals.tiles)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "prompt: it has the token %s %zu times, where its pictures need %zu",
                    l->syntax->anchor, n_anchors, totals.tiles);
    if (n_ids + totals.rows > INT32_MAX) return FAIL_MEMORY(err);
    p->ids = calloc(n_ids + totals.rows + 1, sizeof(*p->ids));
    p->spans = calloc(totals.tiles + 1, sizeof(*p->spans));
    if (!p->ids || !p->spans) {
        qn_prompt_free(p);
        return FAIL_MEMORY(err);
    }
    size_t picture = 0;
    int tile = 0;
    for (size_t i = 0; i < n_ids; i++) {
        if (ids[i] != l->anchor_id || picture == pictures.count) {
            p->ids[p->length++] = ids[i];
            continue;
        }
        add_tile(p, l, &pictures.each[picture], tile++, i + 1 < n_ids && ids[i + 1] == l->close_id);
        if (tile < pictures.each[picture].plan.n_tiles) continue;
        picture++;
        tile = 0;
    }
    return QUERN_OK;
}

/* Prompts */

static QuernStatus frame_text(Buffer *framed, Text text, const PictureFrames *frames,
                              QuernError *err) {
    const size_t n_places = qn_place_pictures(framed, NULL, text, NULL, TEXT(MEDIA_MARKER), frames);
    if (n_places && n_places != frames->count)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "prompt: the places for a picture (" MEDIA_MARKER
                    " or %s) number %zu, and the pictures %zu",
                    frames->placeholder.data, n_places, frames->count);
    if (!n_places) {
        framed->size = 0;
        for (size_t i = 0; i < frames->count; i++) qn_add_picture(framed, frames, i);
        buffer_add(framed, text.data, text.size);
    }
    return framed->failed ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus qn_layout_text(const PictureLayout *l, Text text, unsigned flags, Pictures pictures,
                           int32_t max_tokens, Prompt *prompt, QuernError *err) {
    *prompt = (Prompt){0};
    TRY(check_rows(qn_picture_totals(l, pictures).rows, max_tokens, err));
    PictureFrames frames;
    Buffer framed = {0};
    int32_t *ids = NULL;
    size_t n_ids = 0;
    QuernStatus status = make_frames(&frames, l, pictures, err);
    if (!status) status = frame_text(&framed, text, &frames, err);
    if (!status)
        status = quern_tokenize(l->vocab, (const char *)framed.data, framed.size,
                                flags | QUERN_PARSE_SPECIAL, &ids, &n_ids, err);
    if (!status) status = add_rows(prompt, l, ids, n_ids, pictures, err);
    free(ids);
    free(framed.data);
    free_frames(&frames);
    return status;
}

static QuernStatus render_framed(const PictureLayout *l, const Chat *chat, ChatRequest request,
                                 Pictures pictures, ChatPrompt *rendered, QuernError *err) {
    const size_t rows = qn_picture_totals(l, pictures).rows;
    *rendered = (ChatPrompt){.n_ids = rows};
    TRY(check_rows(rows, request.max_tokens, err));
    PictureFrames frames;
    request.pictures = &frames;
    QuernStatus status = make_frames(&frames, l, pictures, err);
    if (!status) status = qn_chat_prompt(chat, &request, rendered, err);
    free_frames(&frames);
    return status;
}

QuernStatus qn_layout_chat(const PictureLayout *l, const Chat *chat, const ChatRequest *request,
                           Pictures pictures, Prompt *prompt, ChatPrompt *rendered,
                           QuernError *err) {
    *prompt = (Prompt){0};
    TRY(pictures.count ? render_framed(l, chat, *request, pictures, rendered, err)
                       : qn_chat_prompt(chat, request, rendered, err));
    Prompt plain = {.ids = rendered->ids, .length = (int32_t)MIN(rendered->n_ids, INT32_MAX)};
    rendered->ids = NULL;
    rendered->n_ids = 0;
    if (!pictures.count || request->text_only) {
        *prompt = plain;
        return QUERN_OK;
    }
    const QuernStatus status = add_rows(prompt, l, plain.ids, plain.length, pictures, err);
    qn_prompt_free(&plain);
    if (status) qn_chat_prompt_free(rendered);
    return status;
}
