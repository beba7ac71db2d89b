/* Decodes and tiles the pictures on standard input, each of which follows a line with its length.
 *
 *     image-probe decode
 *     image-probe tiles THREADS TILING
 *     image-probe plan THREADS TILING     takes lines of a width and a height instead
 *
 * TILING is the numbers of a Tiling: rule, filter, side, longest_edge, no_splitting, unit,
 * min_pixels and max_pixels. Each answer is a line with "error" and a message, or with the width,
 * height, tiles, rows and columns. The pixels follow it.
 */
#include <stdio.h>
#include <stdlib.h>

#include "image/tiling.h"

static Tiling tiling;
static Pool *pool;

static void print_plan(TilePlan plan) {
    printf("%d %d %d %d %d\n", plan.tile.width, plan.tile.height, plan.n_tiles, plan.rows,
           plan.columns);
}

static void print_pixels(const Image *image) {
    fwrite(image->rgb, 3, (size_t)image->size.width * image->size.height, stdout);
}

static QuernStatus print_tiles(const Image *image, ImageSize size, QuernError *err) {
    TilePlan plan;
    TRY(qn_plan_tiles(&plan, &tiling, size, err));
    print_plan(plan);
    for (int i = 0; image && i < plan.n_tiles; i++) {
        Image tile;
        TRY(qn_cut_tile(&tile, &tiling, image, i, pool, err));
        print_pixels(&tile);
        qn_image_free(&tile);
    }
    return QUERN_OK;
}

static QuernStatus print_picture(Text file, bool tiled, QuernError *err) {
    ImageSize size;
    Image image;
    TRY(qn_image_measure(&size, file, err));
    TRY(qn_image_decode(&image, file, err));
    if (size.width != image.size.width || size.height != image.size.height) abort();
    QuernStatus status = QUERN_OK;
    if (tiled) {
        status = print_tiles(&image, size, err);
    } else {
        print_plan((TilePlan){.n_tiles = 1, .tile = size});
        print_pixels(&image);
    }
    qn_image_free(&image);
    return status;
}

static QuernStatus answer(const char *command, char *line, QuernError *err) {
    const int first = (int)strtol(line, &line, 10);
    if (!strcmp(command, "plan"))
        return print_tiles(NULL, (ImageSize){first, (int)strtol(line, NULL, 10)}, err);
    char *file = malloc(MAX(first, 1));
    if (!file) exit(printf("error out of memory\n") < 0);
    const Text read = {file, fread(file, 1, first, stdin)};
    const QuernStatus status = print_picture(read, !strcmp(command, "tiles"), err);
    free(file);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 2 && argc != 11) return 2;
    int n[9];
    for (int i = 2; i < argc; i++) n[i - 2] = (int)strtol(argv[i], NULL, 10);
    if (argc == 11) {
        tiling = (Tiling){.rule = n[1],
                          .filter = n[2],
                          .side = n[3],
                          .longest_edge = n[4],
                          .no_splitting = n[5],
                          .unit = n[6],
                          .min_pixels = n[7],
                          .max_pixels = n[8]};
        if (n[0] && qn_pool_new(&pool, n[0], NULL)) return 1;
    }
    QuernError err;
    for (char line[64]; fgets(line, sizeof(line), stdin);)
        if (answer(argv[1], line, &err)) printf("error %s\n", err.message);
    if (pool) qn_pool_free(pool);
    return 0;
}
