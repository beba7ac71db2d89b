/* Brings weights into memory in the form that the kernels read. */
#include <stdlib.h>

#include "base/file.h"
#include "base/pages.h"
#include "cpu.h"

/* Weights share arenas so that small ones lie on huge pages too. */
struct Arena {
    uint8_t *data;
    size_t size, used;
    int holders;
};

enum { MIN_ARENA = 1 << 20, MAX_ARENA = 1 << 30, TASK_BYTES = 1 << 20, READ_BYTES = 128 << 10 };

void qn_cpu_arena_release(Arena *arena) {
    if (!arena || --arena->holders) return;
    qn_pages_free(arena->data, arena->size);
    free(arena);
}

static bool start_arena(CpuDevice *cpu, size_t at_least) {
    const size_t size = MAX(at_least, MIN(cpu->expected, MAX_ARENA) + MIN_ARENA);
    Arena *arena = malloc(sizeof(*arena));
    if (arena) *arena = (Arena){.data = qn_pages_alloc(size), .size = size, .holders = 1};
    if (!arena || !arena->data) {
        free(arena);
        return false;
    }
    qn_cpu_arena_release(cpu->arena);
    cpu->arena = arena;
    return true;
}

static uint8_t *allocate(CpuDevice *cpu, CpuWeight *w, size_t size) {
    size = ROUND_UP(size, 128);
    if ((!cpu->arena || cpu->arena->size - cpu->arena->used < size) && !start_arena(cpu, size))
        return NULL;
    w->arena = cpu->arena;
    w->arena->holders++;
    w->arena->used += size;
    return w->arena->data + w->arena->used - size;
}

/* Threads divide the outputs of a product, which may have other matrices' rows before and after
 * this one's. Row r gives output `first` + r % `rows`. */
typedef struct Outputs {
    int64_t first, rows, total;
} Outputs;

static Outputs outputs_of(const Graph *g, WeightId id, int rows) {
    for (const Op *op = g->ops; op < g->ops + g->n_ops; op++) {
        if (op->kind != OP_LINEAR) continue;
        const int n_parts = linear_parts(&op->linear);
        Outputs outputs = {.first = -1, .rows = rows};
        for (int i = 0; i < n_parts; i++) {
            if (op->linear.parts[i].weight == id) outputs.first = outputs.total;
            outputs.total += g->weights[op->linear.parts[i].weight].rows;
        }
        if (outputs.first < 0) continue;
        if (!op->linear.gated) return outputs;
        if (n_parts == 1) rows /= 2;
        break;
    }
    return (Outputs){0, rows, rows};
}

typedef struct Load {
    const Kernels *kernels;
    const Matrix *matrix;
    const WeightData *data;
    size_t row_bytes;
    int task_rows, read_rows; /* whole strips */
    uint8_t *staging;         /* read_rows for each thread */
    Outputs outputs;          /* set if the rows are divided among NUMA nodes */
} Load;

static void copy_task(void *arg, int task, int thread) {
    const Load *l = arg;
    const int first = task * l->task_rows;
    (void)thread;
    l->data->read(l->data->arg, first, MIN(l->task_rows, l->matrix->rows - first),
                  (uint8_t *)l->matrix->plain + first * l->row_bytes);
}

static void pack_rows(const Load *l, int first, int end, int thread) {
    if (l->data->mapped) {
        const uint8_t *rows = l->data->mapped + first * l->row_bytes;
        l->kernels->matrix.pack(&l->matrix->panels, first, rows, end - first);
        qn_file_release(rows, (end - first) * l->row_bytes);
        return;
    }
    uint8_t *rows = l->staging + (size_t)thread * l->read_rows * l->row_bytes;
    for (int row = first; row < end; row += l->read_rows) {
        const int n = MIN(l->read_rows, end - row);
        l->data->read(l->data->arg, row, n, rows);
        l->kernels->matrix.pack(&l->matrix->panels, row, rows, n);
    }
}

static int node_of_row(const Load *l, int row) {
    const Outputs o = l->outputs;
    return qn_pool_node_of(l->data->pool, (o.first + row % o.rows) / STRIP, DIV_UP(o.total, STRIP));
}

/* A page lies where it is first touched. Any thread may steal a task, so each names the node. */
static void pack_task(void *arg, int task, int thread) {
    const Load *l = arg;
    const int first = task * l->task_rows, end = MIN(first + l->task_rows, l->matrix->rows);
    const bool prefers = l->outputs.total && qn_os_prefer_node(node_of_row(l, first));
    pack_rows(l, first, end, thread);
    if (prefers) qn_os_prefer_no_node();
}

static void divide_among_nodes(Load *l, int n_nodes) {
    const Panels *p = &l->matrix->panels;
    l->outputs = outputs_of(l->data->graph, l->data->id, l->matrix->rows);
    l->task_rows = l->read_rows; /* a task goes to one node whole */
    qn_pages_divide(p->data, STREAMS * p->stream_bytes, p->stream_bytes / n_nodes);
}

static bool pack(CpuDevice *cpu, CpuWeight *w, Load *l) {
    Matrix *m = &w->matrix;
    m->panels = panels_for(m->type, cpu->kernels.matrix.panel, m->cols, ROUND_UP(m->rows, STRIP));
    m->panels.data = allocate(cpu, w, STREAMS * m->panels.stream_bytes);
    if (!m->panels.data) return false;
    const int n_nodes = qn_pool_nodes(l->data->pool);
    if (n_nodes > 1) divide_among_nodes(l, n_nodes);
    if (!l->data->mapped) {
        l->staging = malloc((size_t)qn_pool_threads(l->data->pool) * l->read_rows * l->row_bytes);
        if (!l->staging) return false;
    }
    qn_pool_run(l->data->pool, DIV_UP(m->rows, l->task_rows), pack_task, l);
    free(l->staging);
    /* Faults map their neighbours too, which brings back pages that a task had released. */
    if (l->data->mapped) qn_file_release(l->data->mapped, m->rows * l->row_bytes);
    return true;
}

static bool load_weight(CpuDevice *cpu, CpuWeight *w, unsigned uses, const WeightData *data) {
    Matrix *m = &w->matrix;
    Load l = {.kernels = &cpu->kernels,
              .matrix = m,
              .data = data,
              .row_bytes = type_bytes(m->type, m->cols)};
    l.task_rows = (int)ROUND_UP(DIV_UP(TASK_BYTES, l.row_bytes), STRIP);
    l.read_rows = (int)ROUND_UP(DIV_UP(READ_BYTES, l.row_bytes), STRIP);
    const size_t bytes = m->rows * l.row_bytes;

    if (uses & USE_MATRIX && cpu->kernels.matrix.panel &&
        (!data->mapped || bytes <= cpu->pack_budget)) {
        cpu->pack_budget -= MIN(bytes, cpu->pack_budget);
        return pack(cpu, w, &l);
    }
    m->plain = data->mapped ? data->mapped : allocate(cpu, w, bytes);
    if (m->plain && !data->mapped)
        qn_pool_run(data->pool, DIV_UP(m->rows, l.task_rows), copy_task, &l);
    return m->plain;
}

QuernStatus qn_cpu_weight_new(Device *device, DeviceWeight **out, const Weight *weight,
                              const WeightData *data, QuernError *err) {
    CpuDevice *cpu = (CpuDevice *)device;
    CpuWeight *w = calloc(1, sizeof(*w));
    if (w) w->matrix = (Matrix){.type = weight->type, .cols = weight->cols, .rows = weight->rows};
    qn_pool_enter(data->pool);
    const bool loaded = w && load_weight(cpu, w, weight->uses, data);
    qn_pool_leave(data->pool);
    if (!loaded) {
        qn_cpu_weight_free(device, (DeviceWeight *)w);
        return FAIL(err, QUERN_ERR_MEMORY, "%s: out of memory", weight->name);
    }
    cpu->expected -= MIN(cpu->expected, weight->rows * type_bytes(weight->type, weight->cols));
    *out = (DeviceWeight *)w;
    return QUERN_OK;
}

void qn_cpu_weight_free(Device *device, DeviceWeight *weight) {
    (void)device;
    if (weight) qn_cpu_arena_release(((CpuWeight *)weight)->arena);
    free(weight);
}

bool qn_cpu_weight_lock(const DeviceWeight *weight) {
    const Matrix *m = &((const CpuWeight *)weight)->matrix;
    if (m->plain) return qn_pages_lock(m->plain, m->rows * type_bytes(m->type, m->cols));
    return qn_pages_lock(m->panels.data, STREAMS * m->panels.stream_bytes);
}
