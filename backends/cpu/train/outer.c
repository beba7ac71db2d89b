/* Sums of outer products as integer products (train.h), whose groups run along the rows. */
#include "graph/outer.h"

#include <stdlib.h>

#include "base/pages.h"
#include "train.h"

enum {
    DEPTH = 24,      /* groups that wait for a pass over the sums */
    TILE_GROUPS = 4, /* of two spans, which fit the nearest cache */
    TILE_SPANS = 4,  /* each way */
};

/* Each span has DEPTH groups as a left factor, first those of x and then the targets'. Those of x
 * follow once more, as right factors. */
struct Outer {
    OuterSums sums;
    TrainKernels kernels;
    Pool *pool;
    int n_spans, n_target_spans, n_groups;
    Rounded (*left)[DEPTH], (*right)[DEPTH];
};

static size_t rounded_bytes(const Outer *o) {
    return (2 * (size_t)o->n_spans + o->n_target_spans) * sizeof(*o->left);
}

QuernStatus qn_outer_new(Outer **outer, OuterSums sums, Device *cpu, Pool *pool, QuernError *err) {
    Outer *o = malloc(sizeof(*o));
    if (!o) return FAIL_MEMORY(err);
    *o = (Outer){.sums = sums,
                 .pool = pool,
                 .n_spans = DIV_UP(sums.cols, SPAN),
                 .n_target_spans = DIV_UP(sums.targets, SPAN)};
    o->left = qn_pages_alloc(rounded_bytes(o));
    if (!o->left) {
        free(o);
        return FAIL_MEMORY(err);
    }
    o->right = o->left + o->n_spans + o->n_target_spans;
    qn_cpu_train_kernels(&o->kernels, ((CpuDevice *)cpu)->kernels.isa);
    *outer = o;
    return QUERN_OK;
}

void qn_outer_free(Outer *outer) {
    if (outer) qn_pages_free(outer->left, rounded_bytes(outer));
    free(outer);
}

typedef struct RoundJob {
    const Outer *outer;
    const float *rows, *targets;
    int n_rows;
} RoundJob;

static void round_span(void *arg, int task, int thread) {
    const RoundJob *job = arg;
    const Outer *o = job->outer;
    const int n_spans = o->n_spans + o->n_target_spans;
    const int span = task % n_spans, group = task / n_spans;
    const bool is_target = span >= o->n_spans;
    const size_t stride = is_target ? o->sums.targets : o->sums.cols;
    const size_t first = (size_t)(is_target ? span - o->n_spans : span) * SPAN;
    const float *in = (is_target ? job->targets : job->rows) + group * stride * GROUP + first;
    const int height = MIN(GROUP, job->n_rows - group * GROUP);
    const size_t width = MIN(SPAN, stride - first);
    _Alignas(CACHE_LINE) float floats[GROUP * SPAN];
    (void)thread;
    if (height < GROUP || width < SPAN) memset(floats, 0, sizeof(floats));
    for (int i = 0; i < height; i++)
        memcpy(floats + i * SPAN, in + i * stride, width * sizeof(float));
    o->kernels.round(&o->left[span][o->n_groups + group], floats, NULL, false);
    if (!is_target) o->kernels.round(&o->right[span][o->n_groups + group], floats, NULL, true);
}

void qn_outer_add(Outer *o, const float *rows, const float *targets, int n_rows) {
    for (size_t first = 0; first < (size_t)n_rows;) {
        RoundJob job = {o, rows + first * o->sums.cols, targets + first * o->sums.targets,
                        MIN(n_rows - (int)first, (DEPTH - o->n_groups) * GROUP)};
        const int n_groups = DIV_UP(job.n_rows, GROUP);
        qn_pool_run(o->pool, n_groups * (o->n_spans + o->n_target_spans), round_span, &job);
        o->n_groups += n_groups;
        if (o->n_groups == DEPTH) qn_outer_flush(o);
        first += job.n_rows;
    }
}

/* For one pair of spans. */
static void store_sums(const Outer *o, float *sums, int left, int right) {
    const OuterSums *s = &o->sums;
    const bool crossed = left >= o->n_spans;
    const int top = (crossed ? left - o->n_spans : left) * SPAN;
    const FloatRows out = {crossed ? s->cross : s->square, s->cols};
    o->kernels.add_scaled(rows_from(out, top, (size_t)right * SPAN), (FloatRows){sums, SPAN},
                          MIN(SPAN, (crossed ? s->targets : s->cols) - top),
                          MIN(SPAN, s->cols - right * SPAN), 1);
}

/* The cross sums lie below the square, so one diagonal bounds both. */
static void sum_tile(void *arg, int task, int thread) {
    const Outer *o = arg;
    const int across = DIV_UP(o->n_spans, TILE_SPANS);
    const int top = task / across * TILE_SPANS, left = task % across * TILE_SPANS;
    const int height = MIN(TILE_SPANS, o->n_spans + o->n_target_spans - top);
    const int width = MIN(TILE_SPANS, o->n_spans - left);
    _Alignas(CACHE_LINE) float sums[TILE_SPANS][TILE_SPANS][SPAN * SPAN];
    (void)thread;
    for (int g = 0; left <= top && g < o->n_groups; g += TILE_GROUPS)
        for (int i = 0; i < height; i++)
            for (int j = 0; j < width && left + j <= top + i; j++) {
                const int n = MIN(TILE_GROUPS, o->n_groups - g);
                if (!g) memset(sums[i][j], 0, sizeof(sums[i][j]));
                o->kernels.multiply_rounded(sums[i][j], o->left[top + i] + g,
                                            o->right[left + j] + g, n, SPAN);
                if (g + n == o->n_groups) store_sums(o, sums[i][j], top + i, left + j);
            }
}

void qn_outer_flush(Outer *o) {
    const int down = DIV_UP(o->n_spans + o->n_target_spans, TILE_SPANS);
    if (o->n_groups) qn_pool_run(o->pool, down * DIV_UP(o->n_spans, TILE_SPANS), sum_tile, o);
    o->n_groups = 0;
}
