/* The last two stages for a vision file, on one tile of a made-up picture. The checkpoint's tower,
 * the file's and a fresh rounding first run whole, from the pixels to the rows that the text model
 * would get, and then side by side, each layer on the right input. */
#include <stdlib.h>

#include "base/math.h"
#include "study/check/fresh.h"
#include "study/check/outputs.h"
#include "study/check/verdict.h"
#include "vision/vision.h"

enum { COLOURS = 3, PICTURE_WIDTH = 640, PICTURE_HEIGHT = 480 };
enum { CHECKPOINT, GGUF_FILE, FRESH, N_SIDES };

typedef struct Side {
    Vision *vision;
    Hyper hyper;
    QuernContext *ctx; /* its encoder's, for running a layer at a time */
    float *out;        /* what it gave last */
} Side;

typedef struct TowerRunner {
    Check *check;
    Side sides[N_SIDES];
    atomic_bool lacked_memory; /* while rounding afresh */
    Image tile;
    int n_patches, n_rows;
} TowerRunner;

/* Slopes, edges and grain, since a tower makes little of noise alone. */
static void draw(Image *tile) {
    const int width = tile->size.width, height = tile->size.height;
    uint8_t *byte = tile->rgb;
    for (int y = 0; y < height; y++) {
        for (int x = 0; x < width; x++) {
            const uint64_t field = hash64(1 + 5 * x / width + 8 * (7 * y / height));
            const uint64_t grain = hash64((uint64_t)(y + 1) << 32 | (uint64_t)x);
            const int slopes[COLOURS] = {96 * x / width, 96 * y / height,
                                         96 * (x + y) / (width + height)};
            for (int c = 0; c < COLOURS; c++)
                *byte++ = (uint8_t)(slopes[c] + (field >> 8 * c & 127) + (grain >> 8 * c & 31));
        }
    }
}

static QuernStatus make_tile(TowerRunner *r, QuernError *err) {
    const Side *own = &r->sides[CHECKPOINT];
    const Tiling *tiling = &qn_vision_info(own->vision)->tiling;
    TilePlan plan;
    TRY(qn_plan_tiles(&plan, tiling, (ImageSize){PICTURE_WIDTH, PICTURE_HEIGHT}, err));
    TRY(qn_image_new(&r->tile, plan.tile, err));
    draw(&r->tile);
    const ImageSize blocks = tile_grid(tiling, plan.tile);
    const int merge = own->hyper.tower.merge;
    r->n_rows = blocks.width * blocks.height;
    r->n_patches = r->n_rows * merge * merge;
    return qn_check_places(&own->hyper, blocks, err);
}

/* Each row counts alike, or the few with huge activations would hide the rest. Returns the row that
 * the file has worst. */
static int32_t compare_sides(const TowerRunner *r, Agreement *a, int n_rows, int width,
                             double *worst_nmse) {
    int32_t worst = 0;
    *worst_nmse = 0;
    for (int row = 0; row < n_rows; row++) {
        const size_t at = (size_t)row * width;
        const float *wanted = r->sides[CHECKPOINT].out + at;
        const double variance = qn_row_variance(wanted, width);
        const double nmse =
            qn_mean_square_error(wanted, r->sides[GGUF_FILE].out + at, 1, width) / variance;
        a->nmse += nmse / n_rows;
        a->fresh_nmse +=
            qn_mean_square_error(wanted, r->sides[FRESH].out + at, 1, width) / variance / n_rows;
        if (nmse > *worst_nmse) worst = row;
        *worst_nmse = MAX(*worst_nmse, nmse);
    }
    return worst;
}

/* Layers */

/* Starts a pass, and runs it up to the first layer. */
static QuernStatus start_side(const TowerRunner *r, Side *side, QuernError *err) {
    const Graph *g = qn_model_graph(qn_vision_model(side->vision));
    const EntryPoint *entry = &g->entries[ENTRY_MAIN];
    const int end_op = g->n_layers ? g->layers[0].first_op : entry->end_op;
    TRY(qn_vision_start(side->vision, &r->tile, end_op, &side->ctx, err));
    return qn_pass_read(side->ctx, g->n_layers ? g->layers[0].in : entry->outputs[0], side->out, 0,
                        err);
}

static QuernStatus run_layer(Side *side, int index, const float *input, QuernError *err) {
    const Layer *layer = &qn_context_graph(side->ctx)->layers[index];
    qn_pass_write(side->ctx, layer->in, input);
    for (int op = layer->first_op; op < layer->end_op; op++) qn_pass_run(side->ctx, op);
    return qn_pass_read(side->ctx, layer->out, side->out, 0, err);
}

static QuernStatus compare_layers(TowerRunner *r, QuernError *err) {
    CheckResult *result = r->check->result;
    const Side *own = &r->sides[CHECKPOINT];
    const int n_layers = qn_model_graph(qn_vision_model(own->vision))->n_layers;
    result->layers = calloc(n_layers + 1, sizeof(LayerResult));
    if (!result->layers) return FAIL_MEMORY(err);
    result->n_layers = n_layers + 1;
    for (int layer = -1; layer < n_layers; layer++) {
        /* The checkpoint goes last, since its output replaces the right input. */
        for (int i = N_SIDES; i--;)
            TRY(layer < 0 ? start_side(r, &r->sides[i], err)
                          : run_layer(&r->sides[i], layer, own->out, err));
        double worst;
        compare_sides(r, &result->layers[layer + 1].agreement, r->n_patches, own->hyper.width,
                      &worst);
        qn_check_progress(r->check, n_layers + layer + 3, 2 * n_layers + 2);
    }
    return QUERN_OK;
}

/* The three towers */

static QuernStatus open_side(TowerRunner *r, int which, QuernError *err) {
    const CheckParams *p = r->check->params;
    Side *side = &r->sides[which];
    Source *source;
    if (which == FRESH)
        TRY(qn_source_afresh(&source, r->check, &r->lacked_memory, err));
    else
        TRY(qn_source_open(&source, which == CHECKPOINT ? p->checkpoint : p->file, SOURCE_VISION,
                           err));
    TRY(qn_vision_open(&side->vision, source, &(VisionParams){.model = p->model}, NULL, err));
    return qn_tower_hyper(&side->hyper, qn_source_gguf(source), err);
}

static bool can_run_beside(const Side *own, const Side *file) {
    const Hyper *a = &own->hyper, *b = &file->hyper;
    return a->family == b->family && a->n_layers == b->n_layers && a->width == b->width &&
           a->tower.patch == b->tower.patch && a->tower.merge == b->tower.merge &&
           a->tower.side == b->tower.side && a->tower.n_positions == b->tower.n_positions &&
           a->tower.n_places == b->tower.n_places &&
           qn_vision_info(own->vision)->row_width == qn_vision_info(file->vision)->row_width;
}

static QuernStatus run_all(TowerRunner *r, QuernError *err) {
    const Side *own = &r->sides[CHECKPOINT];
    QuernError cause;
    TRY(open_side(r, CHECKPOINT, err));
    if (open_side(r, GGUF_FILE, &cause)) return qn_give_up(r->check, &cause, err);
    if (!can_run_beside(own, &r->sides[GGUF_FILE])) {
        qn_error_set(&cause, QUERN_ERR_FORMAT, "the file cannot take the checkpoint's tiles");
        return qn_give_up(r->check, &cause, err);
    }

    TRY(open_side(r, FRESH, err));
    TRY(make_tile(r, err));
    const int row_width = qn_vision_info(own->vision)->row_width;
    const size_t n_floats =
        MAX((size_t)r->n_patches * own->hyper.width, (size_t)r->n_rows * row_width);
    for (int i = 0; i < N_SIDES; i++)
        if (!(r->sides[i].out = calloc(n_floats, sizeof(float)))) return FAIL_MEMORY(err);

    /* Encoding comes first, since it refuses a tile that a tower has no positions for. */
    Check *c = r->check;
    LogitsResult *l = &c->result->logits;
    qn_check_begin(c, STAGE_ACTIVATIONS);
    for (int i = 0; i < N_SIDES; i++) {
        qn_check_progress(c, i, 2 * N_SIDES);
        TRY(qn_vision_encode(r->sides[i].vision, &r->tile, r->sides[i].out, err));
    }
    l->worst_position = compare_sides(r, &l->agreement, r->n_rows, row_width, &l->worst_nmse);
    c->result->stages[STAGE_LOGITS].n_checked = r->n_rows;
    TRY(compare_layers(r, err));
    if (r->lacked_memory) return FAIL_MEMORY(err);
    qn_judge_layers(c, &(Reference){.n_tokens = r->n_patches}, false);
    qn_judge_logits(c, &(Reference){.n_tokens = r->n_rows}, false);
    return QUERN_OK;
}

QuernStatus qn_check_tower(Check *c, QuernError *err) {
    TowerRunner *r = calloc(1, sizeof(*r));
    if (!r) return FAIL_MEMORY(err);
    r->check = c;
    const QuernStatus status = run_all(r, err);
    for (int i = 0; i < N_SIDES; i++) {
        qn_vision_close(r->sides[i].vision);
        free(r->sides[i].out);
    }
    qn_image_free(&r->tile);
    free(r);
    return status;
}
