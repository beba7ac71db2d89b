/* A tile to its rows: patches are cut on the host, and go through the encoder and the projector. */
#include <stdlib.h>

#include "vision/internal.h"

enum { COLOURS = 3, LEVELS = 256 };

/* The encoder's inputs, with a row for each patch. */
typedef struct Patches {
    const Vision *vision;
    const Image *tile;
    ImageSize blocks;
    int per_block, count;
    float values[COLOURS][LEVELS]; /* what each byte becomes */
    float *pixels, *positions;
    RopePosition *places;
    bool *wanted;
} Patches;

static void cut_patch(const Patches *p, Patch patch, float *out) {
    const Hyper *h = &p->vision->hyper;
    const size_t side = h->tower.patch, stride = (size_t)COLOURS * p->tile->size.width;
    const uint8_t *line = p->tile->rgb + patch.y * side * stride + patch.x * side * COLOURS;
    for (size_t y = 0; y < side; y++, line += stride)
        for (size_t x = 0; x < side; x++, out++)
            for (size_t c = 0; c < COLOURS; c++)
                out[c * side * side] = p->values[c][line[x * COLOURS + c]];
}

static void cut_block(void *arg, int block, int thread) {
    const Patches *p = arg;
    const Hyper *h = &p->vision->hyper;
    const int merge = h->tower.merge;
    (void)thread;
    for (int i = 0; i < p->per_block; i++) {
        const size_t row = (size_t)block * p->per_block + i;
        const Patch patch = {.x = block % p->blocks.width * merge + i % merge,
                             .y = block / p->blocks.width * merge + i / merge,
                             .grid = {p->blocks.width * merge, p->blocks.height * merge}};
        cut_patch(p, patch, p->pixels + row * h->tower.patch_width);
        h->family->tower->position(h, p->vision->positions, patch, p->positions + row * h->width);
        p->places[row] = (RopePosition){.y = patch.y, .x = patch.x};
        p->wanted[row] = true;
    }
}

static QuernStatus cut_patches(Patches *p, QuernError *err) {
    const Hyper *h = &p->vision->hyper;
    const size_t n = p->count;
    p->pixels = malloc(n * h->tower.patch_width * sizeof(float));
    p->positions = malloc(n * h->width * sizeof(float));
    p->places = malloc(n * sizeof(*p->places));
    p->wanted = malloc(n * sizeof(bool));
    if (!p->pixels || !p->positions || !p->places || !p->wanted) return FAIL_MEMORY(err);
    for (int c = 0; c < COLOURS; c++)
        for (int level = 0; level < LEVELS; level++) p->values[c][level] = pixel_value(h, c, level);

    Pool *pool = qn_vision_pool(p->vision);
    qn_pool_enter(pool);
    qn_pool_run(pool, p->count / p->per_block, cut_block, p);
    qn_pool_leave(pool);
    return QUERN_OK;
}

/* Tiles may differ in size a thousandfold, so the context follows the one at hand. */
static QuernStatus fit_context(Vision *v, int n_patches, QuernError *err) {
    const int length = v->encoding ? quern_context_length(v->encoding) : 0;
    if (n_patches <= length && 2 * n_patches > length) return QUERN_OK;
    const QuernContextParams params = encoder_params(n_patches);
    quern_context_free(v->encoding);
    const QuernStatus status =
        qn_context_within(&v->encoding, v->encoder, &params, v->projecting, err);
    if (status == QUERN_ERR_MEMORY) qn_error_hint(err, "the tile has %d patches", n_patches);
    return status;
}

static QuernStatus run_encoder(Vision *v, Patches *p, int end_op, QuernError *err) {
    TRY(fit_context(v, p->count, err));
    TRY(cut_patches(p, err));
    const Batch batch = {.n_rows = p->count,
                         .wanted = p->wanted,
                         .inputs = {p->pixels, p->positions},
                         .rope_positions = p->places};
    quern_sequence_drop(v->encoding, 0);
    return qn_eval_probe(v->encoding, &batch, &(Probe){.end_op = end_op}, err);
}

/* Gemma 4's means are large and share an offset, so a GPU's halves could not hold them. */
static void standardize(const Vision *v, float *mean) {
    const int width = v->hyper.width;
    const float scale = v->hyper.tower.mean_scale;
    for (int i = 0; scale && i < width; i++) mean[i] *= scale;
    for (int i = 0; v->mean_biases && i < width; i++) mean[i] -= v->mean_biases[i];
    for (int i = 0; v->mean_scales && i < width; i++) mean[i] *= v->mean_scales[i];
}

static void average_blocks(const Vision *v, float *means, const float *rows, int n_blocks,
                           int per_block) {
    const int width = v->hyper.width;
    for (int block = 0; block < n_blocks; block++, means += width) {
        memset(means, 0, width * sizeof(float));
        for (int patch = 0; patch < per_block; patch++, rows += width)
            for (int i = 0; i < width; i++) means[i] += rows[i];
        for (int i = 0; i < width; i++) means[i] /= (float)per_block;
        standardize(v, means);
    }
}

/* The rows of a block's patches follow each other, so side by side they are a row already. */
static QuernStatus run_projector(Vision *v, const Patches *p, float *rows, QuernError *err) {
    const Graph *g = qn_model_graph(v->projector);
    const EntryPoint *entry = &g->entries[ENTRY_MAIN];
    Batch batch = {.n_rows = p->count / p->per_block, .wanted = p->wanted};
    for (int i = 0; i < entry->n_inputs; i++) batch.inputs[i] = qn_output(v->encoding, i, 0);
    if (v->hyper.family->tower->averages) {
        float *means = p->positions; /* which the encoder is done with */
        average_blocks(v, means, qn_output(v->encoding, 0, 0), batch.n_rows, p->per_block);
        batch.inputs[0] = means;
    }
    quern_sequence_drop(v->projecting, 0);
    TRY(qn_eval(v->projecting, &batch, err));

    for (int row = 0; row < batch.n_rows; row++) {
        for (int i = 0; i < entry->n_outputs; i++) {
            const int width = g->values[entry->outputs[i]].width;
            memcpy(rows, qn_output(v->projecting, i, row), width * sizeof(float));
            rows += width;
        }
    }
    return QUERN_OK;
}

static QuernStatus check_tile(const Tiling *t, ImageSize size, int per_block, QuernError *err) {
    const ImageSize blocks = tile_grid(t, size);
    if (!tiles_vary(t->rule) && (size.width != t->side || size.height != t->side))
        return FAIL(err, QUERN_ERR_ARGUMENT, "a tile of %d x %d pixels: the tower takes %d x %d",
                    size.width, size.height, t->side, t->side);
    if (blocks.width < 1 || blocks.height < 1 ||
        (int64_t)blocks.width * blocks.height > MAX_PASS_ROWS / per_block)
        return FAIL(err, QUERN_ERR_ARGUMENT,
                    "a tile of %d x %d pixels: the tower takes 1 to %d squares of %d", size.width,
                    size.height, MAX_PASS_ROWS / per_block, t->unit);
    return QUERN_OK;
}

QuernStatus qn_check_places(const Hyper *h, ImageSize blocks, QuernError *err) {
    const int longest = MAX(blocks.width, blocks.height) * h->tower.merge;
    if (!h->tower.n_places || longest <= h->tower.n_places) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT,
                 "a tile has a side of %d patches, and the tower has positions for %d", longest,
                 h->tower.n_places);
    qn_error_hint(err, "lower --image-max-tokens");
    return QUERN_ERR_ARGUMENT;
}

/* With an `end_op` the encoder halts there, and there are no rows. */
static QuernStatus run_tile(Vision *v, const Image *tile, int end_op, float *rows,
                            QuernError *err) {
    Patches p = {.vision = v,
                 .tile = tile,
                 .blocks = tile_grid(&v->info.tiling, tile->size),
                 .per_block = v->hyper.tower.merge * v->hyper.tower.merge};
    TRY(check_tile(&v->info.tiling, tile->size, p.per_block, err));
    TRY(qn_check_places(&v->hyper, p.blocks, err));
    p.count = p.blocks.width * p.blocks.height * p.per_block;
    QuernStatus status = run_encoder(v, &p, end_op, err);
    if (!status && rows) status = run_projector(v, &p, rows, err);
    free(p.pixels);
    free(p.positions);
    free(p.places);
    free(p.wanted);
    return status;
}

QuernStatus qn_vision_encode(Vision *v, const Image *tile, float *rows, QuernError *err) {
    return run_tile(v, tile, 0, rows, err);
}

QuernStatus qn_vision_start(Vision *v, const Image *tile, int end_op, QuernContext **ctx,
                            QuernError *err) {
    TRY(run_tile(v, tile, end_op, NULL, err));
    *ctx = v->encoding;
    return QUERN_OK;
}
