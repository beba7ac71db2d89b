/* Times the steps from a picture's pixels to the first token: cutting tiles, the tower, and the
 * text model's prefill of their rows. */
#include "pictures.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/math.h"
#include "harness/harness.h"
#include "harness/layouts.h"
#include "harness/settings.h"
#include "results.h"

static Axis towers, sizes;
static Axis max_tiles = {.min = 1, .max = MAX_TEST_TOKENS};
static Axis max_tokens = {.min = 1, .max = MAX_PASS_ROWS};
static bool with_limits;

#define USUAL_SIZE "1024x768"

static QuernStatus add_size(json_t *list, const char *text, QuernError *err) {
    json_auto_t *sides = json_array();
    char width[64];
    const char *height = strpbrk(text, "xX");
    snprintf(width, sizeof(width), "%.*s", (int)strcspn(text, "xX"), text);
    TRY(list_add_numbers(sides, width, 1, MAX_IMAGE_SIDE, err));
    if (height) TRY(list_add_numbers(sides, height + 1, 1, MAX_IMAGE_SIDE, err));
    if (height && json_array_size(sides) != 2)
        return FAIL(err, QUERN_ERR_ARGUMENT, "'%s': only the sides of squares may be a range",
                    text);
    for (size_t i = 0; i < json_array_size(sides) - !!height; i++) {
        const json_int_t w = json_integer_value(json_array_get(sides, i));
        const json_int_t h = json_integer_value(json_array_get(sides, i + !!height));
        if (w * h > MAX_IMAGE_PIXELS)
            return FAIL(err, QUERN_ERR_ARGUMENT, "'%s' has more than %d pixels", text,
                        MAX_IMAGE_PIXELS);
        json_array_append_new(list, json_pack("{sI sI}", "image_width", w, "image_height", h));
    }
    return QUERN_OK;
}

const Option picture_options[] = {
    {.heading = "Pictures"},
    {.names = "-mm --mmproj",
     .value = "PATHS",
     OPT_CALL(axis_add_paths, &towers),
     .complete = COMPLETE_GGUF,
     .help = "time these vision files or folders' towers, alone or before the text model"},
    {.names = "--image-size",
     LIST_OF(sizes),
     .initial = USUAL_SIZE,
     .help = "pictures, each as WIDTHxHEIGHT or the side of a square"},
    {.names = "--image-tiles",
     LIST_OF(max_tiles),
     .help = "read at most so many tiles of a picture (default: all)"},
    {.names = "--image-max-tokens",
     LIST_OF(max_tokens),
     .help = "the most tokens for a picture, where the model can vary them (default: its own)"},
    {0},
};

static const char *first_own_flag(void) {
    return first_given(CHOICES("--mmproj", "--image-size", "--image-tiles", "--image-max-tokens"));
}

bool pictures_wanted(void) {
    return first_own_flag();
}

static QuernStatus plan(json_t *rows, QuernError *err) {
    const char *other = first_given(CHOICES("-p", "-n", "-pg", "-d", "-embd", "--baseline",
                                            "--max-regression", "--save-shapes"));
    if (other)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: conflicts with %s", other, first_own_flag());
    json_auto_t *pictures = json_array();
    if (!sizes.values) TRY(axis_add(&sizes, USUAL_SIZE, err));
    for (size_t i = 0; i < json_array_size(sizes.values); i++) {
        if (!add_size(pictures, json_string_value(json_array_get(sizes.values, i)), err)) continue;
        qn_error_prefix(err, "--image-size");
        return err->status;
    }

    settings.towers = towers.values;
    TRY(settings_plan(rows, err));
    if (max_tokens.values) TRY(sweep_cross(rows, "image_max_tokens", max_tokens.values, err));
    TRY(sweep_cross(rows, NULL, pictures, err));
    return max_tiles.values ? sweep_cross(rows, "max_tiles", max_tiles.values, err) : QUERN_OK;
}

/* One row */

typedef struct PictureTest {
    Engine *engine;
    Vision *vision;
    Image picture;
    int n_tiles, tile_rows;

    /* A tile's rows, as the text model's batch. */
    float *rows;
    const float **supplied;
    int32_t *tokens;
    bool *wanted, *joined;
} PictureTest;

typedef struct StepTimes {
    double cutting, encoding, prefill;
} StepTimes;

static QuernStatus prefill(PictureTest *t, bool is_last, QuernError *err) {
    t->wanted[t->tile_rows - 1] = is_last;
    const Batch batch = {.n_rows = t->tile_rows,
                         .tokens = t->tokens,
                         .wanted = t->wanted,
                         .joined = t->joined,
                         .supplied = t->supplied};
    return qn_eval(t->engine->ctx, &batch, err);
}

static QuernStatus read_tiles(PictureTest *t, int n_tiles, StepTimes *times, QuernError *err) {
    const Tiling *tiling = &qn_vision_info(t->vision)->tiling;
    if (t->engine->ctx) quern_sequence_drop(t->engine->ctx, 0);
    for (int i = 0; i < n_tiles; i++) {
        Image tile;
        const double start = qn_seconds();
        QuernStatus status =
            qn_cut_tile(&tile, tiling, &t->picture, i, qn_vision_pool(t->vision), err);
        const double cut = qn_seconds();
        if (!status) status = qn_vision_encode(t->vision, &tile, t->rows, err);
        const double encoded = qn_seconds();
        qn_image_free(&tile);
        TRY(status);
        if (t->engine->ctx) TRY(prefill(t, i == n_tiles - 1, err));
        times->cutting += cut - start;
        times->encoding += encoded - cut;
        times->prefill += qn_seconds() - encoded;
    }
    return QUERN_OK;
}

static QuernStatus time_test(PictureTest *t, Row *row, double *ns, QuernError *err) {
    StepTimes sum = {0};
    if (!settings.no_warmup) {
        harness_progress("warmup run", 0);
        TRY(read_tiles(t, 1, &(StepTimes){0}, err));
    }
    for (int i = 0; i < settings.repetitions; i++) {
        const double before = sum.encoding;
        harness_progress("picture run", i + 1);
        TRY(read_tiles(t, t->n_tiles, &sum, err));
        ns[i] = round(1e9 * (sum.encoding - before));
    }
    note_samples(row, ns, (size_t)settings.repetitions, t->n_tiles * t->tile_rows);

    const double to_mean_ms = 1e3 / settings.repetitions;
    row_set_real(row, "tile_ms", sum.encoding * to_mean_ms / t->n_tiles);
    row_set_real(row, "cut_ms", sum.cutting * to_mean_ms);
    if (!t->engine->ctx) return QUERN_OK;
    row_set_real(row, "prefill_ms", sum.prefill * to_mean_ms);
    row_set_real(row, "first_token_ms", (sum.cutting + sum.encoding + sum.prefill) * to_mean_ms);
    return QUERN_OK;
}

/* Of the encoder and the projector, whose keys and values are floats. */
static QuernStatus note_tower_ceiling(const PictureTest *t, Row *row, DeviceLimits limits,
                                      QuernError *err) {
    const Source *source = qn_model_source(qn_vision_model(t->vision));
    Hyper h;
    TRY(qn_tower_hyper(&h, qn_source_gguf(source), err));
    Graph graphs[2] = {0};
    const QuernStatus status = qn_tower_graphs(source, &h, &graphs[0], &graphs[1], err);
    const int n_rows[] = {t->tile_rows * h.tower.merge * h.tower.merge, t->tile_rows};
    const bool on_cpu = !strcmp(quern_model_device(qn_vision_model(t->vision)), "cpu");
    graphs[0].fixed_point = qn_model_graph(qn_vision_model(t->vision))->fixed_point;
    Cost cost = {0};
    for (size_t i = 0; i < COUNT(graphs); i++) {
        CostModel model = {&graphs[i], sizeof(float), sizeof(float), limits};
        /* A vector holds twice as many 16-bit integers as floats. */
        if (graphs[i].fixed_point && on_cpu) model.limits.f32_macs_per_second *= 2;
        if (!status) cost_add_pass(&cost, &model, 0, n_rows[i], n_rows[i]);
        qn_graph_free(&graphs[i]);
    }
    if (!status) note_ceiling(row, &cost, limits, t->tile_rows);
    return status;
}

/* Finds the tiles from the tower's settings, since the text model's context has to come first. */
static QuernStatus plan_tiles(PictureTest *t, const Source *source, Row *row, bool *two_way,
                              QuernError *err) {
    const VisionParams params = {.max_rows = row_int(row, "image_max_tokens")};
    VisionInfo info;
    TilePlan plan;
    t->picture.size = (ImageSize){row_int(row, "image_width"), row_int(row, "image_height")};
    TRY(qn_vision_describe(&info, source, &params, err));
    TRY(qn_plan_tiles(&plan, &info.tiling, t->picture.size, err));
    const ImageSize grid = tile_grid(&info.tiling, plan.tile);
    t->n_tiles = max_tiles.values ? MIN(plan.n_tiles, row_int(row, "max_tiles")) : plan.n_tiles;
    t->tile_rows = grid.width * grid.height;
    *two_way = info.two_way;
    row_set_int(row, "n_tiles", t->n_tiles);
    row_set_int(row, "tile_width", plan.tile.width);
    row_set_int(row, "tile_height", plan.tile.height);
    row_set_int(row, "n_tokens", (int64_t)t->n_tiles * t->tile_rows);
    return QUERN_OK;
}

/* Rows that see each other go in one pass, whatever the batch sizes are. */
static QuernStatus start_text(const PictureTest *t, const Row *row, bool two_way, QuernError *err) {
    json_auto_t *widened = json_copy((Row *)row);
    for (const char *const *size = CHOICES("n_batch", "n_ubatch"); two_way && *size; size++)
        row_set_int(widened, *size, MAX(row_int(row, *size), t->tile_rows));
    return engine_start(t->engine, widened, (int64_t)t->n_tiles * t->tile_rows, 1, err);
}

static QuernStatus load_tower(PictureTest *t, Row *row, QuernError *err) {
    const char *path = row_text(row, "mmproj_filename");
    if (!path) {
        qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: has no vision tower",
                     row_text(row, "model_filename"));
        qn_error_hint(err, "name its vision file with --mmproj");
        return QUERN_ERR_ARGUMENT;
    }
    Source *source;
    bool two_way;
    TRY(qn_source_open(&source, path, SOURCE_VISION, err));
    QuernStatus status = plan_tiles(t, source, row, &two_way, err);
    if (!status && t->engine->model) status = start_text(t, row, two_way, err);
    if (!status) return engine_load_tower(t->engine, &t->vision, source, row, err);
    qn_source_close(source);
    return status;
}

static QuernStatus make_inputs(PictureTest *t, QuernError *err) {
    const VisionInfo *info = qn_vision_info(t->vision);
    const size_t n = (size_t)t->tile_rows;
    t->rows = calloc(n, info->row_width * sizeof(float));
    t->supplied = calloc(n, sizeof(*t->supplied));
    t->tokens = calloc(n, sizeof(*t->tokens));
    t->wanted = calloc(n, sizeof(bool));
    t->joined = calloc(n, sizeof(bool));
    if (!t->rows || !t->supplied || !t->tokens || !t->wanted || !t->joined) return FAIL_MEMORY(err);
    for (size_t i = 0; i < n; i++) {
        t->supplied[i] = t->rows + i * info->row_width;
        t->joined[i] = info->two_way && i + 1 < n;
    }

    const ImageSize size = t->picture.size;
    TRY(qn_image_new(&t->picture, size, err));
    for (size_t i = 0; i < (size_t)3 * size.width * size.height; i++)
        t->picture.rgb[i] = (uint8_t)hash64(i);
    return QUERN_OK;
}

static QuernStatus run_test(PictureTest *t, Row *row, double *samples, QuernError *err) {
    TRY(load_tower(t, row, err));
    TRY(make_inputs(t, err));
    TRY(time_test(t, row, samples, err));
    engine_note_memory(t->engine, row, row_int(row, "n_tokens"));
    if (!with_limits) return QUERN_OK;
    DeviceLimits limits;
    TRY(engine_tower_limits(t->vision, row, &limits, err));
    return note_tower_ceiling(t, row, limits, err);
}

static QuernStatus measure(Engine *engine, Row *row, QuernError *err) {
    PictureTest t = {.engine = engine};
    double *samples = calloc((size_t)settings.repetitions, sizeof(*samples));
    const QuernStatus status = samples ? run_test(&t, row, samples, err) : FAIL_MEMORY(err);
    qn_vision_close(t.vision);
    qn_image_free(&t.picture);
    free(t.rows);
    free(t.supplied);
    free(t.tokens);
    free(t.wanted);
    free(t.joined);
    free(samples);
    return status;
}

static void place(Panel *panels, Row *row) {
    char size[CELL_SIZE];
    picture_cell(size, row, NULL);
    row_set_text(row, "picture", size);
    json_array_append(panels[0].rows, row);
    if (!isnan(row_real(row, "first_token_ms"))) json_array_append(panels[1].rows, row);
}

int pictures_run(bool want_limits) {
    const Benchmark benchmark = {
        .sheet = {.layout = &picture_layout, .limits = want_limits},
        .name = picture_cell,
        .measure = measure,
        .dimensions = plot_dimensions,
        .panels = {{"Vision tower", "tokens per second", "avg_ts", "stddev_ts", NULL},
                   {"Time to the first token", "milliseconds", "first_token_ms", "", NULL}},
        .place = place,
    };
    QuernError err = {0};
    json_auto_t *rows = json_array();
    with_limits = want_limits;
    return plan(rows, &err) ? report_usage_error(&err) : harness_run(&benchmark, rows);
}
