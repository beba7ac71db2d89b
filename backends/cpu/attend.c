/* The attend op: shares out queries, and merges their segments from left to right. */
#include <math.h>
#include <string.h>

#include "cpu.h"

enum {
    BUNDLE = 48,          /* queries that go over a segment while it is in cache */
    MAX_SPLIT_ROWS = 16,  /* the most rows whose segments may be shared out as well */
    TASKS_PER_THREAD = 4, /* fewer bundles than this would leave threads waiting */
};

/* For one key head, queries are numbered by row and then by the heads that share it. A bundle is a
 * range of them from one sequence. */
typedef struct AttendJob {
    const CpuProgram *program;
    const Op *op;
    int group, padded_size; /* query heads for each key head; a value's floats, in whole spans */
    Range *bundles;
    int n_bundles, n_queries, n_segments;
    float *parts; /* when split: [key head][query][segment], a Softmax and its weighted values */
} AttendJob;

typedef struct Space {
    SegmentJob tile;
    HeadRow queries[BUNDLE], totals[BUNDLE];
    Softmax softmax[BUNDLE];
    Range seen[BUNDLE];
} Space;

typedef struct Work {
    int head;
    Range queries;
} Work;

enum { SOFTMAX_FLOATS = sizeof(Softmax) / sizeof(float) };

static size_t bundles_bytes(const CpuProgram *p, const Op *op) {
    const int group = op->attend.heads.n_query / op->attend.heads.n_kv;
    return (size_t)op_max_rows(p, op) * DIV_UP(group, BUNDLE) * sizeof(Range);
}

static ScratchSize scratch(const CpuProgram *p, const Op *op) {
    const Heads h = op->attend.heads;
    const size_t parts = (size_t)MIN(op_max_rows(p, op), MAX_SPLIT_ROWS) * h.n_query *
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
    const Heads h = job->op->attend.heads;
    const int size = value == job->op->out ? h.value_size : h.size;
    return value_row(job->program, job->op, value, query / job->group) +
           query_head(job, head, query) * size;
}

static Range seen_by(const AttendJob *job, int query) {
    const StepRow *token = token_of(job, query);
    const int end = seen_end(token, &job->op->attend);
    const int window = job->op->attend.window;
    return (Range){window ? MAX(end - window, 0) : 0, end};
}

static Range segments_of(const AttendJob *job, Work w) {
    return (Range){seen_by(job, w.queries.first).first / SEGMENT,
                   DIV_UP(seen_by(job, w.queries.end - 1).end, SEGMENT)};
}

static float *part_of(const AttendJob *job, int head, int query, int segment) {
    const size_t index = ((size_t)head * job->n_queries + query) * job->n_segments + segment;
    return job->parts + index * (SOFTMAX_FLOATS + job->padded_size);
}

/* Later queries see more history, so they go first. */
static Work work_of(const AttendJob *job, int index) {
    return (Work){index / job->n_bundles,
                  job->bundles[job->n_bundles - 1 - index % job->n_bundles]};
}

static void load_queries(const AttendJob *job, Work w, Space *space) {
    const Attend *op = &job->op->attend;
    for (int i = 0; i < w.queries.end - w.queries.first; i++) {
        const float *in = head_of(job, op->in, w.head, w.queries.first + i);
        for (int d = 0; d < op->heads.size; d++) space->queries[i][d] = in[d] * op->scale;
        space->seen[i] = seen_by(job, w.queries.first + i);
    }
}

/* A sink starts the softmax off with one score. */
static void clear_totals(const AttendJob *job, Work w, Space *space) {
    const float *sinks = vector_of(job->program, job->op->attend.sinks);
    for (int i = 0; i < w.queries.end - w.queries.first; i++) {
        const int head = query_head(job, w.head, w.queries.first + i);
        space->softmax[i] = sinks ? (Softmax){sinks[head], 1} : (Softmax){-INFINITY, 0};
        memset(space->totals[i], 0, job->padded_size * sizeof(float));
    }
}

static void apply_gate(const AttendJob *job, int head, int query, float *restrict out) {
    const Attend *op = &job->op->attend;
    const float *gates = value_row(job->program, job->op, op->gates, query / job->group);
    float gate[MAX_HEAD_SIZE] = {0};
    memcpy(gate, gates + (2 * query_head(job, head, query) + 1) * op->heads.size,
           op->heads.size * sizeof(float));
    job->program->kernels->activate(gate, NULL, job->padded_size, ACT_SIGMOID, (Curve){0});
    for (int d = 0; d < op->heads.size; d++) out[d] *= gate[d];
}

static void store_totals(const AttendJob *job, Work w, const Space *space) {
    for (int i = 0; i < w.queries.end - w.queries.first; i++) {
        float *restrict out = head_of(job, job->op->out, w.head, w.queries.first + i);
        const float scale = 1 / space->softmax[i].sum;
        for (int d = 0; d < job->op->attend.heads.value_size; d++)
            out[d] = space->totals[i][d] * scale;
        if (job->op->attend.gates) apply_gate(job, w.head, w.queries.first + i, out);
    }
}

static void add_part(const AttendJob *job, Space *space, int i, Softmax part,
                     const float *weighted) {
    job->program->kernels->merge(&space->softmax[i], space->totals[i], part, weighted,
                                 job->padded_size);
}

static void run_segment(const AttendJob *job, Work w, int segment, Space *space) {
    const CpuProgram *p = job->program;
    const History history =
        qn_cpu_history(p, job->op->cache, w.head, token_of(job, w.queries.first));
    const int n = w.queries.end - w.queries.first;
    SegmentJob *tile = &space->tile;
    tile->history = &history;
    tile->segment = segment;
    for (int first = 0; first < n; first += tile->n_queries) {
        tile->n_queries = MIN(p->kernels->query_tile, n - first);
        tile->queries = space->queries[first];
        tile->seen = space->seen + first;
        p->kernels->attend(tile);
        for (int i = 0; i < tile->n_queries; i++) {
            if (!job->parts) {
                add_part(job, space, first + i, tile->softmax[i], tile->weighted[i]);
                continue;
            }
            float *part = part_of(job, w.head, w.queries.first + first + i, segment);
            memcpy(part, &tile->softmax[i], sizeof(Softmax));
            memcpy(part + SOFTMAX_FLOATS, tile->weighted[i], job->padded_size * sizeof(float));
        }
    }
}

static void whole_task(void *arg, int task, int thread) {
    const AttendJob *job = arg;
    const Work w = work_of(job, task);
    const Range segments = segments_of(job, w);
    Space *space = thread_scratch(job->program, thread);
    load_queries(job, w, space);
    clear_totals(job, w, space);
    for (int s = segments.first; s < segments.end; s++) run_segment(job, w, s, space);
    store_totals(job, w, space);
}

static void segment_task(void *arg, int task, int thread) {
    const AttendJob *job = arg;
    const Work w = work_of(job, task / job->n_segments);
    const Range segments = segments_of(job, w);
    const int segment = task % job->n_segments;
    if (segment < segments.first || segment >= segments.end) return;
    Space *space = thread_scratch(job->program, thread);
    load_queries(job, w, space);
    run_segment(job, w, segment, space);
}

static void merge_task(void *arg, int task, int thread) {
    const AttendJob *job = arg;
    const Work w = work_of(job, task);
    const Range segments = segments_of(job, w);
    Space *space = thread_scratch(job->program, thread);
    clear_totals(job, w, space);
    for (int q = w.queries.first; q < w.queries.end; q++)
        for (int s = segments.first; s < segments.end; s++) {
            const float *part = part_of(job, w.head, q, s);
            add_part(job, space, q - w.queries.first, (Softmax){part[0], part[1]},
                     part + SOFTMAX_FLOATS);
        }
    store_totals(job, w, space);
}

static void make_bundles(AttendJob *job) {
    for (int first = 0, end; first < job->n_queries; first = end) {
        const int limit = MIN(first + BUNDLE, job->n_queries);
        const int sequence = token_of(job, first)->sequence;
        end = ROUND_UP(first + 1, job->group);
        while (end < limit && token_of(job, end)->sequence == sequence) end += job->group;
        end = MIN(end, limit);
        job->bundles[job->n_bundles++] = (Range){first, end};
        job->n_segments = MAX(job->n_segments, DIV_UP(seen_by(job, end - 1).end, SEGMENT));
    }
}

static void run(CpuProgram *p, const Op *op) {
    const Heads h = op->attend.heads;
    const int n_rows = op_rows(p, op), threads = qn_pool_threads(p->bound.pool);
    AttendJob job = {
        .program = p,
        .op = op,
        .group = h.n_query / h.n_kv,
        .padded_size = ROUND_UP(h.value_size, SPAN),
        .bundles = (Range *)p->scratch,
        .n_queries = n_rows * (h.n_query / h.n_kv),
    };
    make_bundles(&job);
    const int n_tasks = job.n_bundles * h.n_kv;
    if (threads == 1 || n_tasks >= threads * TASKS_PER_THREAD || job.n_segments == 1 ||
        n_rows > MAX_SPLIT_ROWS) {
        qn_pool_run(p->bound.pool, n_tasks, whole_task, &job);
        return;
    }
    job.parts = (float *)(p->scratch + bundles_bytes(p, op));
    qn_pool_run(p->bound.pool, n_tasks * job.n_segments, segment_task, &job);
    qn_pool_run(p->bound.pool, n_tasks, merge_task, &job);
}

const CpuOp qn_cpu_attend = {.scratch = scratch, .run = run};
