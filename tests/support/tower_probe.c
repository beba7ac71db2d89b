/* Writes the rows of some tiles to standard output, as floats.
 *
 *     tower-probe TOWER TEXT_MODEL|- DEVICE ISA|- THREADS WIDTH HEIGHT [WIDTH HEIGHT]... < pixels
 *
 * Standard error gets a line of JSON about the tower. */
#include <stdio.h>
#include <stdlib.h>

#include "vision/vision.h"

static QuernModel *model;
static QuernContext *ctx;
static Vision *vision;

static QuernStatus encode(ImageSize size, QuernError *err) {
    const VisionInfo *info = qn_vision_info(vision);
    const ImageSize grid = tile_grid(&info->tiling, size);
    const size_t n_bytes = (size_t)3 * size.width * size.height;
    const size_t n_floats = (size_t)grid.width * grid.height * info->row_width;
    const Image tile = {size, malloc(n_bytes)};
    float *rows = calloc(n_floats + 1, sizeof(float));
    const QuernStatus status = tile.rgb && rows && fread(tile.rgb, 1, n_bytes, stdin) == n_bytes
                                   ? qn_vision_encode(vision, &tile, rows, err)
                                   : FAIL(err, QUERN_ERR_IO, "too few pixels");
    if (!status) fwrite(rows, sizeof(float), n_floats, stdout);
    free(tile.rgb);
    free(rows);
    return status;
}

static void describe(void) {
    const VisionInfo *info = qn_vision_info(vision);
    const Tiling *t = &info->tiling;
    fprintf(stderr,
            "{\"projector\": \"%s\", \"device\": \"%s\", \"identity\": %u, \"row_width\": %d, "
            "\"filter\": %d, \"side\": %d, \"unit\": %d, \"longest_edge\": %d, \"caches\": %d}\n",
            info->projector, quern_model_device(qn_vision_model(vision)),
            qn_vision_identity(vision), info->row_width, t->filter, t->side, t->unit,
            t->longest_edge, MAX(qn_model_graph(qn_vision_model(vision))->n_caches - 1, 0));
}

static int number(const char *text) {
    return (int)strtol(text, NULL, 10);
}

static QuernStatus run(int argc, char **argv, QuernError *err) {
    const VisionParams params = {.model = {.device = argv[3],
                                           .isa = strcmp(argv[4], "-") ? argv[4] : NULL,
                                           .threads = number(argv[5])}};
    if (strcmp(argv[2], "-") != 0) {
        const QuernContextParams small = {.length = 64, .threads = params.model.threads};
        TRY(quern_model_open(&model, argv[2], &params.model, err));
        TRY(quern_context_new(&ctx, model, &small, err));
    }
    Source *source;
    TRY(qn_source_open(&source, argv[1], SOURCE_VISION, err));
    TRY(qn_vision_open(&vision, source, &params, ctx, err));
    for (int i = 6; i + 1 < argc; i += 2)
        TRY(encode((ImageSize){number(argv[i]), number(argv[i + 1])}, err));
    describe();
    return QUERN_OK;
}

int main(int argc, char **argv) {
    QuernError err = {0};
    if (argc < 6) return 2;
    const QuernStatus status = run(argc, argv, &err);
    if (status) fprintf(stderr, "%s\n%s\n", err.message, err.hint);
    qn_vision_close(vision);
    quern_context_free(ctx);
    quern_model_close(model);
    return status != QUERN_OK;
}
