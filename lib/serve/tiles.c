/* Pictures. A task's prefill stops at a tile whose rows are in no cache, and the tower then has a
 * turn between two passes. So nothing is encoded ahead, and a request that is cancelled costs at
 * most one more tile. */
#include "base/clock.h"
#include "serve/engine.h"

/* The most that a decoder holds at once: a progressive CMYK JPEG's coefficients, and the result. */
enum { BYTES_PER_PIXEL = 4 * 2 + 3 };

void qn_close_tower(Scheduler *s) {
    qn_tiles_free(s->tiles);
    qn_vision_close(s->vision);
    s->tiles = NULL;
    s->vision = NULL;
}

QuernStatus qn_scheduler_open_tower(Scheduler *s, Source *tower, const VisionParams *params,
                                    QuernError *err) {
    if (s->info.encoder || !s->params.vocab) {
        qn_source_close(tower);
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "pictures: need a decoder and its vocabulary");
    }
    TRY(qn_vision_open(&s->vision, tower, params, s->ctx, err));
    QuernStatus status = qn_layout_init(&s->layout, qn_vision_info(s->vision), s->params.vocab,
                                        s->info.vocab_size, err);
    if (!status) status = qn_tiles_new(&s->tiles, s->vision, USUAL_KEPT_ROW_BYTES, err);
    if (status) qn_close_tower(s);
    s->batch.tiles = s->tiles;
    s->info.vision = s->vision;
    s->info.layout = status ? NULL : &s->layout;
    return status;
}

QuernStatus qn_check_spans(const Scheduler *s, Prompt prompt, QuernError *err) {
    if (prompt.n_spans && !s->tiles)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "prompt: it has a picture, and there is no tower");
    const int32_t most = qn_context_capacity(s->ctx)->rows;
    for (int32_t i = 0; i < prompt.n_spans && joins_matter(qn_context_graph(s->ctx)); i++)
        if (prompt.spans[i].flags & TILE_TWO_WAY && span_rows(&prompt.spans[i]) > most)
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "prompt: a picture's %d rows must go in one pass, which takes %d",
                        span_rows(&prompt.spans[i]), most);
    return QUERN_OK;
}

/* Memory */

static size_t pixel_bytes(const Picture *picture) {
    ImageSize size = {0};
    qn_image_measure(&size, picture->file, NULL); /* as it has been before */
    const ImageSize tile = picture->plan.tile;
    return (size_t)size.width * size.height * BYTES_PER_PIXEL +
           (size_t)tile.width * tile.height * 3;
}

static size_t tile_row_bytes(const Scheduler *s, const Picture *picture) {
    const ImageSize grid = tile_grid(&s->layout.tiling, picture->plan.tile);
    return (size_t)grid.width * grid.height * qn_vision_info(s->vision)->row_width * sizeof(float);
}

size_t qn_encoding_bytes(const Scheduler *s, const Picture *picture) {
    return pixel_bytes(picture) + tile_row_bytes(s, picture);
}

static QuernStatus set_charge(Task *task, size_t *charged, size_t size) {
    qn_account_refund(task->request.account, *charged);
    *charged = 0;
    if (size) TRY(qn_account_charge(task->request.account, size, &task->error));
    *charged = size;
    return QUERN_OK;
}

/* The encoder has the pixels of one picture at a time. */
static QuernStatus charge_tile(Scheduler *s, Task *task, const Picture *picture) {
    for (int i = 0; i < s->n_running; i++)
        set_charge(s->running[i], &s->running[i]->pixel_bytes, 0);
    TRY(set_charge(task, &task->row_bytes, tile_row_bytes(s, picture)));
    return set_charge(task, &task->pixel_bytes, pixel_bytes(picture));
}

void qn_release_tiles(Scheduler *s, Task *task) {
    qn_tiles_leave(s->tiles, task->slot);
    set_charge(task, &task->pixel_bytes, 0);
    set_charge(task, &task->row_bytes, 0);
}

/* Turns */

/* The rows of a cold request have an owner that no other request has. */
PromptPiece qn_next_piece(const Scheduler *s, const Task *task, int32_t n_rows) {
    const int32_t first = cached_length(s, task);
    const int32_t unique = ~(int32_t)(task->job->serial & INT32_MAX);
    return (PromptPiece){.prompt = task->gen.sequence,
                         .pictures = task->request.pictures,
                         .first = first,
                         .end = first + n_rows,
                         .seq = task->slot,
                         .owner = task->request.cold ? unique : task->request.owner};
}

/* It looks no further than one piece can reach. */
static int32_t readable_length(const Scheduler *s, const Task *task) {
    const Prompt prompt = task->gen.sequence;
    const PromptPiece piece = qn_next_piece(s, task, qn_context_capacity(s->ctx)->rows);
    for (int32_t i = 0; i < prompt.n_spans; i++) {
        const TileSpan *span = &prompt.spans[i];
        if (span_end(span) <= piece.first) continue;
        if (span->start > piece.end || !qn_tiles_rows(s->tiles, &piece, span))
            return MAX(span->start, piece.first);
    }
    return prompt.length;
}

/* Followers count too, since a leader may be preempted before the pass. */
static void find_readable(Scheduler *s) {
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (!task->decoding) task->readable = readable_length(s, task);
    }
}

/* Of the tasks that await a tile, the one that has waited longest. Those that have other work first
 * get as much time as the last tile took. */
static Task *next_to_encode(const Scheduler *s) {
    Task *next = NULL;
    for (int i = 0; i < s->n_running; i++) {
        Task *task = s->running[i];
        if (awaits_tile(s, task)) {
            if (!next || task->last_tile < next->last_tile) next = task;
        } else if (!task->leader && s->owed_by_tower > 0) {
            return NULL;
        }
    }
    return next;
}

static QuernStatus encode(Scheduler *s, Task *task) {
    const PromptPiece piece = qn_next_piece(s, task, 1);
    const TileSpan *span = qn_prompt_next_span(piece.prompt, piece.first);
    for (size_t i = 0; i < piece.pictures.count; i++) {
        const Picture *picture = &piece.pictures.each[i];
        if (memcmp(picture->digest, span->digest, sizeof(span->digest)) != 0) continue;
        TRY(charge_tile(s, task, picture));
        break;
    }
    const double start = qn_seconds();
    if (qn_tiles_prepare(s->tiles, &piece, &task->error)) {
        qn_check_device(s, &task->error);
        return task->error.status;
    }
    const double seconds = qn_seconds() - start;
    s->owed_by_tower = seconds;
    s->stats.prompt_seconds += seconds;
    s->stats.tile_seconds += seconds;
    task->last_tile = ++s->stats.tiles;
    task->timings.n_tiles++;
    task->timings.tile_seconds += seconds;

    /* A new tile is a turn's work, but the turn lasts until its rows are in the KV cache. */
    if (piece.first >= task->reached) task->credit -= TURN_ROWS;
    task->credit = MAX(task->credit, span_end(span) - piece.first);
    return QUERN_OK;
}

void qn_encode_tile(Scheduler *s) {
    find_readable(s);
    Task *task = s->tiles ? next_to_encode(s) : NULL;
    if (!task) return;
    if (encode(s, task)) qn_task_end(s, task, FINISH_FAILED);
    find_readable(s); /* it may have displaced the rows of others */
}
