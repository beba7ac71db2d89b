#include "train/schedule.h"

#include <stdlib.h>
#include <string.h>

enum { LINE = 16 }; /* floats in a cache line */

typedef struct OpMarks {
    OpBuffer *latest[N_BUFFER_KINDS];
    bool wanted; /* by its layer's backward steps, or by an op that runs again for them */
    bool again;
} OpMarks;

typedef struct Planner {
    Schedule *s;
    const Pass *p;
    OpMarks *marks;
} Planner;

/* The op that writes the KV cache that an op names; -1 if it names none. */
static int cache_writer(const Graph *g, int op) {
    const CacheId id = g->ops[op].cache;
    return id && g->caches[id].kind < N_PAGE_KINDS ? g->caches[id].writer : -1;
}

/* Buffers */

static size_t width_for(const Pass *p, int op, BufferKind kind) {
    const Graph *g = p->g;
    const OpNeeds *needs = &p->nodes[op].needs;
    if (kind >= BUF_TEMP) return needs->temps[kind - BUF_TEMP];
    if (kind >= BUF_SAVED) return needs->saved[kind - BUF_SAVED];
    if (kind == BUF_OUT || kind == BUF_D_OUT)
        return op == g->n_ops - 1 ? 0 : width_of(p, g->ops[op].out); /* logits come in pieces */
    if (cache_writer(g, op) != op) return 0;
    const Heads h = g->caches[g->ops[op].cache].heads;
    return (size_t)h.n_kv * (h.size + h.value_size);
}

static void create(const Planner *plan, int op, BufferKind kind) {
    Schedule *s = plan->s;
    size_t stride = ROUND_UP(width_for(plan->p, op, kind), LINE);
    if (!stride) return;
    if (stride % (16 * LINE) == 0) stride += LINE; /* or a column would lie in a few cache sets */
    const int own_rows = kind >= BUF_SAVED ? plan->p->nodes[op].needs.rows : 0;
    OpBuffer *b = plan->marks[op].latest[kind] = &s->buffers[s->n_buffers++];
    *b = (OpBuffer){.op = op,
                    .kind = kind,
                    .first_step = s->n_steps - 1,
                    .last_step = s->n_steps - 1,
                    .stride = stride,
                    .size = stride * (own_rows ? own_rows : plan->p->max_rows)};
}

/* A gradient comes to be where it is first used. */
static void use(const Planner *plan, int op, BufferKind kind) {
    OpBuffer *b = plan->marks[op].latest[kind];
    if (b)
        b->last_step = plan->s->n_steps - 1;
    else
        create(plan, op, kind);
}

/* Steps */

static void add_forward(const Planner *plan, int op, bool wants_out) {
    const Pass *p = plan->p;
    ValueId inputs[MAX_INPUTS];
    plan->s->steps[plan->s->n_steps++] = (OpStep){.op = op, .wants_out = wants_out};
    for (int i = qn_op_inputs(&p->g->ops[op], inputs); i--;)
        if (inputs[i]) use(plan, p->producers[inputs[i]], BUF_OUT);
    for (BufferKind kind = 0; kind < N_BUFFER_KINDS; kind++)
        if (kind != BUF_D_OUT && kind != BUF_D_CACHE) create(plan, op, kind);
    if (cache_writer(p->g, op) >= 0) use(plan, cache_writer(p->g, op), BUF_CACHE);
}

static void add_backward(const Planner *plan, int op) {
    const Pass *p = plan->p;
    const ValueId *reads = p->nodes[op].needs.reads;
    const int writer = cache_writer(p->g, op);
    ValueId inputs[MAX_INPUTS];
    if (!p->nodes[op].trains) return;
    plan->s->steps[plan->s->n_steps++] = (OpStep){.op = op, .backward = true};
    for (int i = 0; i < MAX_READS; i++)
        if (reads[i]) use(plan, p->producers[reads[i]], BUF_OUT);
    for (int i = qn_op_inputs(&p->g->ops[op], inputs); i--;)
        if (has_gradient(p, inputs[i])) use(plan, p->producers[inputs[i]], BUF_D_OUT);
    if (writer >= 0 && writer != op) use(plan, writer, BUF_CACHE);
    if (writer >= 0 && p->nodes[writer].trains) use(plan, writer, BUF_D_CACHE);
    use(plan, op, BUF_D_OUT);
    for (BufferKind kind = BUF_SAVED; kind < N_BUFFER_KINDS; kind++)
        (kind < BUF_TEMP ? use : create)(plan, op, kind);
}

/* What comes from before the layer is kept from the forward pass. */
static void want(const Planner *plan, const Layer *layer, const ValueId *ids, int n) {
    for (int i = 0; i < n; i++)
        if (ids[i] && plan->p->producers[ids[i]] >= layer->first_op)
            plan->marks[plan->p->producers[ids[i]]].wanted = true;
}

static void add_again(const Planner *plan, const Layer *layer) {
    const Pass *p = plan->p;
    for (int op = layer->end_op; op-- > layer->first_op;) {
        const OpNode *node = &p->nodes[op];
        OpMarks *marks = &plan->marks[op];
        if (node->trains) want(plan, layer, node->needs.reads, MAX_READS);
        marks->again = marks->wanted;
        for (int i = 0; i < MAX_SAVED; i++) marks->again |= node->trains && node->needs.saved[i];

        ValueId inputs[MAX_INPUTS];
        const int writer = cache_writer(p->g, op);
        if (marks->again) want(plan, layer, inputs, qn_op_inputs(&p->g->ops[op], inputs));
        if (writer >= layer->first_op && writer != op && (marks->again || node->trains))
            plan->marks[writer].wanted = true;
    }
    for (int op = layer->first_op; op < layer->end_op; op++)
        if (plan->marks[op].again) add_forward(plan, op, plan->marks[op].wanted);
}

static void list_steps(const Planner *plan, int n_kept) {
    const Graph *g = plan->p->g;
    plan->s->n_steps = plan->s->n_buffers = 0;
    memset(plan->marks, 0, g->n_ops * sizeof(OpMarks));
    for (int op = 0; op < g->n_ops - 1; op++) add_forward(plan, op, true);
    for (int op = g->n_ops; op--;) {
        const int layer = g->ops[op].layer;
        if (layer >= 0 && layer < g->n_layers - n_kept && op == g->layers[layer].end_op - 1)
            add_again(plan, &g->layers[layer]);
        add_backward(plan, op);
    }
}

/* Places */

static int longest_first(const void *left, const void *right) {
    const OpBuffer *a = *(OpBuffer *const *)left, *b = *(OpBuffer *const *)right;
    const int longer = (b->last_step - b->first_step) - (a->last_step - a->first_step);
    return longer ? longer : (a > b) - (a < b);
}

/* Puts a buffer at the lowest offset where it meets none of those placed while it lives. */
static void place(OpBuffer *b, OpBuffer **placed) {
    b->offset = 0;
    for (const OpBuffer *other = *placed; other; other = other->next) {
        if (other->last_step < b->first_step || other->first_step > b->last_step) continue;
        if (b->offset + b->size <= other->offset) break;
        b->offset = MAX(b->offset, other->offset + other->size);
    }
    while (*placed && (*placed)->offset < b->offset) placed = &(*placed)->next;
    b->next = *placed;
    *placed = b;
}

/* Taking the long-lived first stacks them up, and leaves no holes that the others do not fit. */
static void place_buffers(Schedule *s, OpBuffer **order) {
    OpBuffer *placed = NULL;
    for (int i = 0; i < s->n_buffers; i++) order[i] = &s->buffers[i];
    qsort((void *)order, s->n_buffers, sizeof(*order), longest_first);
    s->floats = 0;
    for (int i = 0; i < s->n_buffers; i++) {
        place(order[i], &placed);
        s->floats = MAX(s->floats, order[i]->offset + order[i]->size);
    }
}

/* The last layer is always kept, since it would be the first to run again. */
static void plan_within(const Planner *plan, OpBuffer **order, size_t room) {
    int fits = 1, too_many = plan->p->g->n_layers + 1;
    for (bool settled = false; !settled;) {
        const int n_kept = (fits + too_many) / 2;
        settled = n_kept == fits;
        list_steps(plan, n_kept);
        place_buffers(plan->s, order);
        *(plan->s->floats <= room / sizeof(float) ? &fits : &too_many) = n_kept;
    }
}

QuernStatus qn_schedule_init(Schedule *s, const Pass *p, size_t room, QuernError *err) {
    const size_t most_steps = 3 * (size_t)p->g->n_ops, most_buffers = most_steps * N_BUFFER_KINDS;
    *s = (Schedule){.steps = calloc(most_steps, sizeof(OpStep)),
                    .buffers = calloc(most_buffers, sizeof(OpBuffer))};
    const Planner plan = {s, p, calloc(p->g->n_ops, sizeof(OpMarks))};
    OpBuffer **order = (OpBuffer **)calloc(most_buffers, sizeof(*order));
    const bool allocated = s->steps && s->buffers && plan.marks && order;
    if (allocated) plan_within(&plan, order, room);
    free(plan.marks);
    free((void *)order);
    return allocated ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_schedule_free(Schedule *s) {
    free(s->steps);
    free(s->buffers);
    *s = (Schedule){0};
}
