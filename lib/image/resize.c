/* A resize filters along rows and then down columns, and rounds to a byte after each. Rows are
 * pulled through the whole chain one at a time. On the way they are three planes of int16_t, which
 * compilers turn into the multiply-adds that every vector unit has. */
#include "image/resize.h"

#include <math.h>
#include <stdlib.h>

enum {
    LANES = 8,  /* the taps along a row are padded to a multiple of this */
    BLOCK = 32, /* and its planes to a multiple of this */
    MIN_BAND_ROWS = 32,
    MAX_WEIGHT_BITS = 22,
};

/* Filters, of a distance that is not negative */

static double triangle(double x) {
    return x < 1 ? 1 - x : 0;
}

/* Keys's, with a = -0.5. */
static double cubic(double x) {
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* By Taylor's series about the nearest integer, since libm's sine differs between machines. */
static double sinc(double x) {
    if (x == 0) return 1;
    const int turns = (int)(x + 0.5);
    const double angle = (x - turns) * M_PI;
    double series = 1;
    for (int n = 20; n; n -= 2) series = 1 - series * (angle * angle * (1.0 / (n * (n + 1))));
    return (turns % 2 ? -angle : angle) * series / (x * M_PI);
}

static double lanczos(double x) {
    return x < 3 ? sinc(x) * sinc(x / 3) : 0;
}

typedef struct Kernel {
    double radius;
    double (*at)(double distance);
} Kernel;

static const Kernel kernels[] = {
    [FILTER_BILINEAR] = {1, triangle},
    [FILTER_BICUBIC] = {2, cubic},
    [FILTER_LANCZOS] = {3, lanczos},
};
static const Kernel identity = {0.5, triangle};

/* Weights */

typedef struct Span {
    int first, count;
} Span;

/* How the pixels that are wanted along one axis are made. */
typedef struct Axis {
    bool unchanged;
    Span in, out;     /* that are read, and wanted */
    Span *taps;       /* for each that is wanted, counted from the first that is read */
    int16_t *weights; /* `stride` for each, in fixed point; zeros past its taps */
    int stride, max_taps, bits;
} Axis;

/* The input pixels of one output pixel, with their weights. The order of the operations is the
 * reference's, since a last bit can decide how a weight is rounded. */
static Span weigh(double *weights, const Kernel *kernel, int from, int to, int index) {
    const double scale = (double)from / to, stretch = MAX(scale, 1), shrink = 1 / stretch;
    const double center = scale * (index + 0.5), support = kernel->radius * stretch;
    const int first = MAX((int)(center - support + 0.5), 0);
    const int count = MIN((int)(center + support + 0.5), from) - first;
    double sum = 0;
    for (int k = 0; k < count; k++)
        sum += weights[k] = kernel->at(fabs((first + k - center + 0.5) * shrink));
    for (int k = 0; k < count; k++) weights[k] /= sum;
    return (Span){first, count};
}

static bool plan_axis(Axis *axis, Filter filter, int from, int to, Span out) {
    const Kernel *kernel = from == to ? &identity : &kernels[filter];
    double *exact = calloc((size_t)(2 * kernel->radius) * DIV_UP(from, to) + 2, sizeof(*exact));
    if (!exact) return false;
    *axis = (Axis){.unchanged = from == to, .out = out, .max_taps = 1};

    /* Weights get as many bits as the largest leaves them, of all pixels and not only the wanted.
     */
    double largest = 0;
    for (int i = 0; i < to; i++) {
        const Span taps = weigh(exact, kernel, from, to, i);
        for (int k = 0; k < taps.count; k++) largest = MAX(largest, exact[k]);
        axis->max_taps = MAX(axis->max_taps, taps.count);
    }
    while (axis->bits < MAX_WEIGHT_BITS && (int)(0.5 + largest * (2 << axis->bits)) <= INT16_MAX)
        axis->bits++;

    axis->stride = ROUND_UP(axis->max_taps, LANES);
    axis->taps = calloc(out.count, sizeof(*axis->taps));
    axis->weights = calloc((size_t)out.count * axis->stride, sizeof(*axis->weights));
    const bool allocated = axis->taps && axis->weights;
    for (int i = 0; i < out.count && allocated; i++) {
        const Span taps = weigh(exact, kernel, from, to, out.first + i);
        if (!i) axis->in.first = taps.first;
        axis->taps[i] = (Span){taps.first - axis->in.first, taps.count};
        axis->in.count = axis->taps[i].first + taps.count;
        for (int k = 0; k < taps.count; k++)
            axis->weights[i * axis->stride + k] =
                (int16_t)(exact[k] * (1 << axis->bits) + copysign(0.5, exact[k]));
    }
    free(exact);
    return allocated;
}

/* Rows */

typedef struct Row {
    int16_t *planes;
    size_t pitch; /* from one plane to the next */
} Row;

static inline int16_t to_level(int32_t sum, int bits) {
    const int16_t level = (int16_t)((sum + (1 << (bits - 1))) >> bits);
    return MIN(MAX(level, 0), 255);
}

static void filter_along(Row out, Row in, const Axis *x) {
    if (x->unchanged) {
        for (int c = 0; c < 3; c++)
            memcpy(out.planes + c * out.pitch, in.planes + c * in.pitch,
                   x->out.count * sizeof(int16_t));
        return;
    }
    const int stride = x->stride & -LANES; /* which it is; the compiler then leaves out a tail */
    const int bits = x->bits;
    for (int i = 0; i < x->out.count; i++) {
        const int16_t *weights = x->weights + i * stride, *from = in.planes + x->taps[i].first;
        int32_t red = 0, green = 0, blue = 0;
        for (int k = 0; k < stride; k++) {
            red += weights[k] * from[k];
            green += weights[k] * from[in.pitch + k];
            blue += weights[k] * from[2 * in.pitch + k];
        }
        out.planes[i] = to_level(red, bits);
        out.planes[out.pitch + i] = to_level(green, bits);
        out.planes[2 * out.pitch + i] = to_level(blue, bits);
    }
}

/* The last rows that were filtered along. Row n lies in place n % max_taps. */
static Row ring_row(Row ring, const Axis *y, int n) {
    return (Row){ring.planes + n % y->max_taps * 3 * ring.pitch, ring.pitch};
}

static void filter_down(Row out, Row ring, const Axis *y, int index) {
    const Span taps = y->taps[index];
    const int16_t *weights = y->weights + index * y->stride;
    const int first_place = taps.first % y->max_taps, bits = y->bits;
    for (int c = 0; c < 3; c++)
        for (size_t left = 0; left < ring.pitch; left += BLOCK) {
            int32_t sums[BLOCK] = {0};
            for (int k = 0, place = first_place; k < taps.count; k++) {
                const int16_t *from = ring.planes + (3 * place + c) * ring.pitch + left;
                for (int i = 0; i < BLOCK; i++) sums[i] += weights[k] * from[i];
                if (++place == y->max_taps) place = 0;
            }
            int16_t *to = out.planes + c * out.pitch + left;
            for (int i = 0; i < BLOCK; i++) to[i] = to_level(sums[i], bits);
        }
}

/* The chain */

typedef struct Stage {
    Axis x, y;
} Stage;

/* A range of the result's rows, which one thread makes. */
typedef struct Band {
    Row inputs[MAX_RESIZES + 1]; /* of each stage, and then the last one's output */
    Row rings[MAX_RESIZES];
    int next_rows[MAX_RESIZES]; /* that each ring is to take in */
} Band;

typedef struct Chain {
    const Image *image;
    Image *result;
    Stage stages[MAX_RESIZES];
    Band *bands;
    int n_stages, n_bands;
} Chain;

static void read_row(Row out, const Image *image, const Stage *first, int index) {
    const size_t y = first->y.in.first + index;
    const uint8_t *rgb = image->rgb + 3 * (y * image->size.width + first->x.in.first);
    const int width = first->x.in.count;
    for (int x = 0; x < width; x++)
        for (int c = 0; c < 3; c++) out.planes[c * out.pitch + x] = rgb[3 * x + c];
}

/* Fills a stage's input with one row. A stage asks for its rows in order. */
static void pull_row(const Chain *chain, Band *band, int stage, int index) {
    if (!stage) {
        read_row(band->inputs[0], chain->image, chain->stages, index);
        return;
    }
    const int s = stage - 1;
    const Axis *x = &chain->stages[s].x, *y = &chain->stages[s].y;
    const Span taps = y->taps[index];
    for (int n = MAX(band->next_rows[s], taps.first); n < taps.first + taps.count; n++) {
        pull_row(chain, band, s, n);
        filter_along(ring_row(band->rings[s], y, n), band->inputs[s], x);
        band->next_rows[s] = n + 1;
    }
    filter_down(band->inputs[stage], band->rings[s], y, index);
}

static void make_band(void *arg, int task, int thread) {
    (void)thread;
    const Chain *chain = arg;
    Band *band = &chain->bands[task];
    const ImageSize size = chain->result->size;
    const Row row = band->inputs[chain->n_stages];
    const int end = size.height * (task + 1) / chain->n_bands;
    for (int y = size.height * task / chain->n_bands; y < end; y++) {
        pull_row(chain, band, chain->n_stages, y);
        uint8_t *rgb = chain->result->rgb + 3 * (size_t)y * size.width;
        for (int x = 0; x < size.width; x++)
            for (int c = 0; c < 3; c++) rgb[3 * x + c] = (uint8_t)row.planes[c * row.pitch + x];
    }
}

static bool allocate_rows(Row *row, int width, int n_rows) {
    row->pitch = ROUND_UP(width, BLOCK);
    row->planes = calloc(3 * row->pitch * n_rows, sizeof(*row->planes));
    return row->planes;
}

static bool allocate_band(Band *band, const Chain *chain) {
    for (int s = 0; s < chain->n_stages; s++) {
        const Axis *x = &chain->stages[s].x, *y = &chain->stages[s].y;
        /* The padding of the last pixel's taps lies past the end of the row. */
        if (!allocate_rows(&band->inputs[s], x->in.count + x->stride, 1)) return false;
        if (!allocate_rows(&band->rings[s], x->out.count, y->max_taps)) return false;
    }
    return allocate_rows(&band->inputs[chain->n_stages], chain->result->size.width, 1);
}

/* From the crop backwards, since each stage says what it needs of the one before. */
static bool plan_chain(Chain *chain, const Resizing *resizing) {
    Span x = {resizing->left, resizing->crop.width}, y = {resizing->top, resizing->crop.height};
    for (int s = chain->n_stages; s--;) {
        Stage *stage = &chain->stages[s];
        const ImageSize from = s ? resizing->sizes[s - 1] : chain->image->size,
                        to = resizing->sizes[s];
        if (!plan_axis(&stage->x, resizing->filter, from.width, to.width, x)) return false;
        if (!plan_axis(&stage->y, resizing->filter, from.height, to.height, y)) return false;
        x = stage->x.in;
        y = stage->y.in;
    }
    if (!(chain->bands = calloc(chain->n_bands, sizeof(*chain->bands)))) return false;
    for (int b = 0; b < chain->n_bands; b++)
        if (!allocate_band(&chain->bands[b], chain)) return false;
    return true;
}

static void free_chain(Chain *chain) {
    for (int b = 0; b < chain->n_bands && chain->bands; b++) {
        for (int s = 0; s <= chain->n_stages; s++) free(chain->bands[b].inputs[s].planes);
        for (int s = 0; s < chain->n_stages; s++) free(chain->bands[b].rings[s].planes);
    }
    free(chain->bands);
    for (int s = 0; s < MAX_RESIZES; s++) {
        free(chain->stages[s].x.taps);
        free(chain->stages[s].x.weights);
        free(chain->stages[s].y.taps);
        free(chain->stages[s].y.weights);
    }
}

QuernStatus qn_image_resize(Image *result, const Image *image, const Resizing *resizing, Pool *pool,
                            QuernError *err) {
    TRY(qn_image_new(result, resizing->crop, err));
    /* Neighbouring bands both compute the rows that they share, so there are few. */
    const int threads = pool ? qn_pool_threads(pool) : 1;
    Chain chain = {.image = image,
                   .result = result,
                   .n_stages = resizing->n_sizes,
                   .n_bands = MIN(threads, DIV_UP(resizing->crop.height, MIN_BAND_ROWS))};
    const bool planned = plan_chain(&chain, resizing);
    if (planned && pool)
        qn_pool_run(pool, chain.n_bands, make_band, &chain);
    else if (planned)
        for (int b = 0; b < chain.n_bands; b++) make_band(&chain, b, 0);
    free_chain(&chain);
    if (planned) return QUERN_OK;
    qn_image_free(result);
    return FAIL_MEMORY(err);
}
