/* The attend op: shares out queries, and merges their segments from left to right. */
#include <math.h>
#include <string.h>

#include "base/math.h"
#include "cpu.h"
#include "hadamard.h"

enum {
    MAX_SPLIT_ROWS = 16,        /* the most rows whose segments may be shared out as well */
    MAX_SPLIT_FLOATS = 1 << 18, /* of their outputs, which are kept for every segment */
    TASKS_PER_THREAD = 4,       /* fewer than this would leave threads waiting */
    SMALL_BUNDLE = 12,          /* a smaller one is slower for each query */
};

/* For one key head, queries are numbered by row and then by the heads that share it. A bundle is a
 * range of them from one sequence. */
typedef struct AttendJob {
    const CpuProgram *program;
    const Op *op;
    int group, padded_size; /* query heads for each key head; a value's floats, in whole spans */
    int key_rotation, value_rotation; /* the size of their blocks, or 0 */
    int n_queries;
    Range segments; /* that any query sees */
    float *parts;   /* when split: [key head][query][segment], a Softmax and its weighted values */

    /* A stage has a task for each key head, bundle and slice: of segments, or of a value's floats.
     */
    Range *bundles;
    int n_bundles, n_slices, slice;
} AttendJob;

typedef struct Space {
    SegmentJob segment;
    HeadRow totals[BUNDLE];
    Softmax softmax[BUNDLE];
} Space;

typedef struct Work {
    int head;
    Range queries, segments, floats;
} Work;

enum { SOFTMAX_FLOATS = sizeof(Softmax) / sizeof(float) };

static int length(Range r) {
    return r.end - r.first;
}

static size_t bundles_bytes(const CpuProgram *p, const Op *op) {
    const int group = op->attend.heads.n_query / op->attend.heads.n_kv;
    return (size_t)op_max_rows(p, op) * group * sizeof(Range);
}

static int max_split_rows(Heads h) {
    return MIN(MAX(MAX_SPLIT_FLOATS / h.n_query / h.value_size, 1), MAX_SPLIT_ROWS);
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    if (qn_cpu_attends_whole(p, op)) return qn_cpu_whole_scratch(p, op);
    const Heads h = op->attend.heads;
    const size_t parts = (size_t)MIN(op_max_rows(p, op), max_split_rows(h)) * h.n_query *
                         DIV_UP(p->bound.plan->capacity.positions, SEGMENT);
    return (ScratchSize){
        .shared = bundles_bytes(p, op) +
                  parts * (SOFTMAX_FLOATS + ROUND_UP(h.value_size, SPAN)) * sizeof(float),
        .thread = sizeof(Space),
    };
}

static const StepRow *token_of(const AttendJob *job, int query) {
    return &job->program->step->rows[step_row(job->program, job->op, query / job->group)];
}

static int query_head(const AttendJob *job, int head, int query) {
    return head * job->group + query % job->group;
}

static float *head_of(const AttendJob *job, ValueId value, int head, int query) {
    const int size = value_of(job->program, value)->width / job->op->attend.heads.n_query;
    return value_row(job->program, job->op, value, query / job->group) +
           query_head(job, head, query) * size;
}

static Range seen_by(const AttendJob *job, int query) {
    const StepRow *token = token_of(job, query);
    return (Range){seen_first(token, &job->op->attend), seen_end(token, &job->op->attend)};
}

static Range segments_of(const AttendJob *job, Range queries) {
    return (Range){seen_by(job, queries.first).first / SEGMENT,
                   DIV_UP(seen_by(job, queries.end - 1).end, SEGMENT)};
}

static float *part_of(const AttendJob *job, int head, int query, int segment) {
    const size_t index = ((size_t)head * job->n_queries + query) * job->segments.end + segment;
    return job->parts + index * (SOFTMAX_FLOATS + job->padded_size);
}

/* Later queries see more history. Bundles are taken from the two ends in turn, so that any range of
 * tasks has about the same work. */
static Work work_of(const AttendJob *job, int task) {
    const int index = task / job->n_slices, turn = index % job->n_bundles;
    const Range queries = job->bundles[turn % 2 ? turn / 2 : job->n_bundles - 1 - turn / 2];
    return (Work){
        index / job->n_bundles, queries, segments_of(job, queries), {0, job->padded_size}};
}

/* The part of `r` in a task's slice, where slices begin at `start`. It may be empty. */
static Range slice_of(const AttendJob *job, int task, int start, Range r) {
    const int first = start + task % job->n_slices * job->slice;
    return (Range){MAX(first, r.first), MIN(first + job->slice, r.end)};
}

static void round_query(QuerySpan *spans, const float *query, int size) {
    for (int d = 0; d < size; d += SPAN, spans++) {
        spans->scale = quantize_span(spans->code, query + d);
        int32_t sum = 0;
        for (int i = 0; i < SPAN; i++) sum += spans->code[i];
        spans->sum = sum;
    }
}

static float query_scale(const Attend *op, const StepRow *token) {
    const int steps = op->growth ? token->rope_position / op->growth_step : 0;
    return steps ? op->scale * (1 + op->growth * (float)qn_log(1 + steps)) : op->scale;
}

static void load_queries(const AttendJob *job, Work w, SegmentJob *s) {
    const Attend *op = &job->op->attend;
    const int size = op->heads.size, padded = ROUND_UP(size, SPAN);
    const int start = op->turned ? op->heads.value_size : size;
    History *h = &s->history;
    *h = qn_cpu_history(job->program, job->op->cache, w.head, token_of(job, w.queries.first));
    h->values += w.floats.first / SPAN * tile_bytes(h->value_type);
    h->value_size = length(w.floats);
    s->n_queries = length(w.queries);
    s->score_limit = op->score_limit;
    s->reach = op->reach;
    const float *biases = vector_of(job->program, op->biases);
    for (int i = 0; i < s->n_queries; i++) {
        const StepRow *token = token_of(job, w.queries.first + i);
        const float scale = query_scale(op, token);
        const float *in = head_of(job, op->in, w.head, w.queries.first + i);
        float *query = s->queries[i];
        for (int d = 0; d < start; d++) query[d] = in[d] * scale;
        if (op->turned) in = head_of(job, op->turned, w.head, w.queries.first + i);
        for (int d = start; d < size; d++) query[d] = in[d - start] * scale;
        for (int d = size; d < padded; d++) query[d] = 0;
        if (job->key_rotation) hadamard(query, padded, job->key_rotation);
        if (h->key_type == TYPE_Q4_0) round_query(s->query_spans[i], query, padded);
        s->seen[i] = seen_by(job, w.queries.first + i);
        if (!biases) continue;
        s->biases[i] = biases + query_head(job, w.head, w.queries.first + i) * (2 * op->reach + 1);
        s->positions[i] = token->position;
    }
}

/* A sink starts the softmax off with one score. */
static void clear_totals(const AttendJob *job, Work w, Space *space) {
    const float *sinks = vector_of(job->program, job->op->attend.sinks);
    for (int i = 0; i < length(w.queries); i++) {
        const int head = query_head(job, w.head, w.queries.first + i);
        space->softmax[i] = sinks ? (Softmax){sinks[head], 1} : (Softmax){-INFINITY, 0};
        memset(space->totals[i], 0, length(w.floats) * sizeof(float));
    }
}

static void apply_gate(const AttendJob *job, int head, int query, Range dimensions,
                       float *restrict out) {
    const Attend *op = &job->op->attend;
    const float *gates = value_row(job->program, job->op, op->gates, query / job->group) +
                         (2 * query_head(job, head, query) + 1) * op->heads.size;
    const int n = length(dimensions);
    float gate[MAX_HEAD_SIZE] = {0};
    memcpy(gate, gates + dimensions.first, n * sizeof(float));
    job->program->kernels->activate(gate, NULL, ROUND_UP(n, SPAN), ACT_SIGMOID, (Curve){0});
    for (int d = 0; d < n; d++) out[d] *= gate[d];
}

static void store_totals(const AttendJob *job, Work w, Space *space) {
    const Attend *op = &job->op->attend;
    const Range dimensions = {w.floats.first, MIN(w.floats.end, op->heads.value_size)};
    for (int i = 0; i < length(w.queries); i++) {
        const int query = w.queries.first + i;
        float *restrict out = head_of(job, job->op->out, w.head, query) + dimensions.first;
        const float scale = 1 / space->softmax[i].sum;
        if (job->value_rotation) hadamard(space->totals[i], length(w.floats), job->value_rotation);
        for (int d = 0; d < length(dimensions); d++) out[d] = space->totals[i][d] * scale;
        if (op->gates) apply_gate(job, w.head, query, dimensions, out);
    }
}

static void whole_task(void *arg, int task, int thread) {
    const AttendJob *job = arg;
    const Kernels *k = job->program->kernels;
    Work w = work_of(job, task);
    w.floats = slice_of(job, task, 0, w.floats);
    Space *space = thread_scratch(job->program, thread);
    SegmentJob *s = &space->segment;
    load_queries(job, w, s);
    clear_totals(job, w, space);
    for (s->segment = w.segments.first; s->segment < w.segments.end; s->segment++) {
        k->attend(s);
        for (int i = 0; i < s->n_queries; i++)
            k->merge(&space->softmax[i], space->totals[i], s->softmax[i], s->weighted[i],
                     length(w.floats));
    }
    store_totals(job, w, space);
}

static void segments_task(void *arg, int task, int thread) {
    const AttendJob *job = arg;
    Work w = work_of(job, task);
    w.segments = slice_of(job, task, job->segments.first, w.segments);
    if (length(w.segments) <= 0) return;
    SegmentJob *s = thread_scratch(job->program, thread);
    load_queries(job, w, s);
    for (s->segment = w.segments.first; s->segment < w.segments.end; s->segment++) {
        job->program->kernels->attend(s);
        for (int i = 0; i < s->n_queries; i++) {
            float *part = part_of(job, w.head, w.queries.first + i, s->segment);
            memcpy(part, &s->softmax[i], sizeof(Softmax));
            memcpy(part + SOFTMAX_FLOATS, s->weighted[i], job->padded_size * sizeof(float));
        }
    }
}

static void merge_task(void *arg, int task, int thread) {
    const AttendJob *job = arg;
    Work w = work_of(job, task);
    w.floats = slice_of(job, task, 0, w.floats);
    Space *space = thread_scratch(job->program, thread);
    clear_totals(job, w, space);
    for (int i = 0; i < length(w.queries); i++) {
        const int query = w.queries.first + i;
        const Range segments = segments_of(job, (Range){query, query + 1});
        for (int s = segments.first; s < segments.end; s++) {
            const float *part = part_of(job, w.head, query, s);
            job->program->kernels->merge(&space->softmax[i], space->totals[i],
                                         (Softmax){part[0], part[1]},
                                         part + SOFTMAX_FLOATS + w.floats.first, length(w.floats));
        }
    }
    store_totals(job, w, space);
}

/* Returns the size of the largest. */
static int make_bundles(AttendJob *job, int most) {
    int largest = 0;
    job->n_bundles = 0;
    job->segments = (Range){INT32_MAX, 0};
    for (int first = 0, end; first < job->n_queries; first = end) {
        const int limit = MIN(first + most, job->n_queries);
        const int sequence = token_of(job, first)->sequence;
        end = ROUND_UP(first + 1, job->group);
        while (end < limit && token_of(job, end)->sequence == sequence) end += job->group;
        end = MIN(end, limit);
        job->bundles[job->n_bundles++] = (Range){first, end};
        largest = MAX(largest, end - first);

        const Range own = segments_of(job, (Range){first, end});
        job->segments.first = MIN(job->segments.first, own.first);
        job->segments.end = MAX(job->segments.end, own.end);
    }
    return largest;
}

static int n_head_bundles(const AttendJob *job) {
    return job->op->attend.heads.n_kv * job->n_bundles;
}

/* Halves the bundles until they, each cut into so many slices, keep the threads busy. Each half
 * reads the history again, so small ones are halved only for a thread that would have no task. */
static void share_queries(AttendJob *job, int n_slices, int threads) {
    int size = make_bundles(job, BUNDLE);
    while (size > 1 && threads > 1) {
        const int wanted = size >= 2 * SMALL_BUNDLE ? threads * TASKS_PER_THREAD : threads;
        if ((int64_t)n_head_bundles(job) * n_slices >= wanted) return;
        size = make_bundles(job, DIV_UP(size, 2));
    }
}

/* Runs a stage of at least `wanted` tasks, if slices of whole units out of `total` allow it. */
static void run_slices(AttendJob *job, PoolTask *task, int total, int unit, int wanted) {
    const int n_slices = DIV_UP(wanted, MAX(n_head_bundles(job), 1));
    job->slice = MAX(total / unit / n_slices, 1) * unit;
    job->n_slices = DIV_UP(total, job->slice);
    qn_pool_run(job->program->bound.pool, n_head_bundles(job) * job->n_slices, task, job);
}

/* Threads divide key heads and bundles; where those are few, segments, which takes a second stage
 * to merge them; then the queries of a bundle; and last a value's floats, which repeats the scores.
 */
static void run(CpuProgram *p, const Op *op) {
    if (qn_cpu_attends_whole(p, op)) {
        qn_cpu_attend_whole(p, op);
        return;
    }
    const Heads h = op->attend.heads;
    const Capacity *c = &p->bound.plan->capacity;
    const int n_rows = op_rows(p, op), threads = qn_pool_threads(p->bound.pool);
    const bool latent = op->attend.turned;
    const WeightType *value_type = latent ? c->key_type : c->value_type;
    AttendJob job = {
        .program = p,
        .op = op,
        .group = h.n_query / h.n_kv,
        .padded_size = ROUND_UP(h.value_size, SPAN),
        .key_rotation = rotation_size(c->key_type->id, h.size, !latent),
        .value_rotation = rotation_size(value_type->id, h.value_size, false),
        .bundles = (Range *)p->scratch,
        .n_queries = n_rows * (h.n_query / h.n_kv),
    };
    make_bundles(&job, BUNDLE);
    const int n_segments = length(job.segments);
    const bool is_split = threads > 1 && n_head_bundles(&job) < threads * TASKS_PER_THREAD &&
                          n_segments > 1 && n_rows <= max_split_rows(h);
    if (is_split) {
        job.parts = (float *)(p->scratch + bundles_bytes(p, op));
        share_queries(&job, n_segments, threads);
        run_slices(&job, segments_task, n_segments, 1, 4 * TASKS_PER_THREAD * threads);
    }
    share_queries(&job, 1, threads);
    run_slices(&job, is_split ? merge_task : whole_task, job.padded_size, SPAN, threads);
}

const CpuOp qn_cpu_attend = {.scratch = scratch, .run = run};
