/* A model with LoRA adapters merged into its weights. Each sum has one order and no fused
 * multiply-add, so the bits depend on neither the CPU nor on which rows are read together. */
#include <stdlib.h>

#include "model/adapter.h"
#include "model/embedding.h"
#include "model/source/derived.h"
#include "quant/lanes.h"

enum {
    STRIP = MAX_BLOCK_VALUES, /* columns at a time, whose part of `right` stays in the cache */
    TILE = 8,                 /* vectors of sums that stay in registers */
};

/* Row r of a matrix gains scale * left[r] * right. Each expert has its own `right`. */
typedef struct Update {
    struct Update *next;
    size_t rank;
    float scale;
    float *right; /* rank rows of the tensor's width; it follows `left` */
    float left[]; /* a row of rank values for each of the tensor's */
} Update;

typedef struct Merged {
    Derived derived;
    Update **updates; /* for each tensor, in the adapters' order */
    size_t n_updates;
} Merged;

static void release(Derived *self) {
    Merged *m = (Merged *)self;
    for (size_t i = 0; i < m->n_updates; i++) {
        for (Update *update = m->updates[i], *next; update; update = next) {
            next = update->next;
            free(update);
        }
    }
    free(m->updates);
}

/* `right` starts at the first of the n columns, and has rows of `width`. */
static void add_update(float *values, size_t n, const Update *update, const float *left,
                       const float *right, size_t width) {
    const size_t step = (size_t)TILE * LANES;
    size_t c = 0;
    for (; c + step <= n; c += step) {
        Floats sums[TILE] = {0};
        for (size_t k = 0; k < update->rank; k++) {
#pragma GCC unroll 8
            for (size_t v = 0; v < TILE; v++)
                sums[v] += left[k] * load_floats(right + k * width + c + v * LANES);
        }
        for (size_t v = 0; v < TILE; v++) {
            float *at = values + c + v * LANES;
            store_floats(at, load_floats(at) + update->scale * sums[v]);
        }
    }
    for (; c < n; c++) {
        float sum = 0;
        for (size_t k = 0; k < update->rank; k++) sum += left[k] * right[k * width + c];
        values[c] += update->scale * sum;
    }
}

/* Reading cannot fail, so it cannot allocate. The stored rows go to the end of `out`, where the
 * floats overtake them only once they are decoded. */
static void read_floats(const Source *base, const GgufTensor *t, int64_t first_row, int64_t n_rows,
                        uint8_t *out) {
    const size_t count = n_rows * t->dims[0];
    uint8_t *stored = out + count * sizeof(float) - type_bytes(t->type, count);
    qn_source_read(base, t, first_row, n_rows, stored);
    for (size_t at = 0; stored != out && at < count; at += STRIP) {
        float values[STRIP];
        const size_t n = MIN(count - at, STRIP);
        qn_decode(t->type, values, stored + type_bytes(t->type, at), n);
        memcpy(out + at * sizeof(float), values, n * sizeof(float));
    }
}

static void read_merged(const Maker *maker, const GgufTensor *t, size_t index, int64_t first_row,
                        int64_t n_rows, uint8_t *out) {
    const Merged *m = (const Merged *)maker;
    const GgufTensor *origin = m->derived.origins[index];
    if (!m->updates[index]) {
        qn_source_read(m->derived.base, origin, first_row, n_rows, out);
        return;
    }
    read_floats(m->derived.base, origin, first_row, n_rows, out);
    const size_t width = t->dims[0];
    for (size_t column = 0; column < width; column += STRIP) {
        const size_t n = MIN(width - column, STRIP);
        for (int64_t i = 0; i < n_rows; i++) {
            const size_t row = first_row + i, expert = row / t->dims[1];
            float values[STRIP]; /* `out` need not be aligned */
            uint8_t *place = out + (i * width + column) * sizeof(float);
            memcpy(values, place, n * sizeof(float));
            for (const Update *u = m->updates[index]; u; u = u->next)
                add_update(values, n, u, u->left + row * u->rank,
                           u->right + expert * u->rank * width + column, width);
            memcpy(place, values, n * sizeof(float));
        }
    }
}

static const uint8_t *mapped_merged(const Maker *maker, const GgufTensor *t, size_t index) {
    const Merged *m = (const Merged *)maker;
    (void)t;
    return m->updates[index] ? NULL : qn_source_mapped(m->derived.base, m->derived.origins[index]);
}

static size_t count_values(const GgufTensor *t) {
    return t->dims[0] * tensor_rows(t);
}

static QuernStatus decode_transposed(float *out, const GgufTensor *t, QuernError *err) {
    const size_t cols = t->dims[0], rows = t->dims[1];
    float *row = malloc(cols * sizeof(float));
    if (!row) return FAIL_MEMORY(err);
    for (size_t r = 0; r < rows; r++) {
        qn_decode(t->type, row, t->data + type_bytes(t->type, r * cols), cols);
        for (size_t c = 0; c < cols; c++) out[c * rows + r] = row[c];
    }
    free(row);
    return QUERN_OK;
}

static QuernStatus add_pair(Merged *m, const LoraPair *pair, QuernError *err) {
    const GgufTensor *left = pair->is_table ? pair->a : pair->b;
    const GgufTensor *right = pair->is_table ? pair->b : pair->a;
    Update *update =
        malloc(sizeof(Update) + (count_values(left) + count_values(right)) * sizeof(float));
    if (!update) return FAIL_MEMORY(err);
    *update = (Update){.rank = pair->b->dims[0], .scale = pair->scale};
    update->right = update->left + count_values(left);
    Update **end = &m->updates[pair->base - m->derived.base->gguf.tensors];
    while (*end) end = &(*end)->next;
    *end = update;

    qn_decode(left->type, update->left, left->data, count_values(left));
    if (pair->is_table) return decode_transposed(update->right, right, err);
    qn_decode(right->type, update->right, right->data, count_values(right));
    return QUERN_OK;
}

/* Only the graph knows which weights multiply. A model that quern cannot run is merged unchecked,
 * as the sum means the same in any architecture. */
static QuernStatus check_used(const Lora *lora, const Source *base, QuernError *err) {
    Graph graph = {0};
    qn_adapter_attach(lora, &graph);
    QuernStatus status = qn_source_graph(base, &graph, &(ModelInfo){0}, err);
    if (!status)
        status = qn_adapter_check_used(lora, &graph, err);
    else if (status != QUERN_ERR_MEMORY)
        status = QUERN_OK;
    qn_graph_free(&graph);
    return status;
}

static QuernStatus add_adapter(Source *source, Lora *lora, QuernAdapter adapter, QuernError *err) {
    Merged *m = (Merged *)source->maker;
    TRY(qn_adapter_open(lora, adapter, m->derived.base, err));
    TRY(check_used(lora, m->derived.base, err));
    for (size_t i = 0; i < lora->source->n_files; i++)
        TRY(qn_source_add_file(source, lora->source->files[i], err));
    for (const LoraPair *pair = lora->pairs; pair < lora->pairs + lora->n_pairs; pair++) {
        if (!multiplies(pair->base->type))
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %s: a weight of type %s cannot be adapted",
                        adapter.path, pair->base->name, pair->base->type->name);
        if (pair->scale != 0) TRY(add_pair(m, pair, err));
    }
    return QUERN_OK;
}

/* An encoder has no output matrix to tie. */
static bool has_tied_output(const Source *base) {
    return !qn_gguf_tensor(&base->gguf, "output.weight") && !qn_source_need_decoder(base, NULL);
}

static QuernStatus list_tensors(Source *source, QuernError *err) {
    const Merged *m = (const Merged *)source->maker;
    const Gguf *base = &m->derived.base->gguf;
    for (size_t i = 0; i < base->n_tensors; i++) {
        GgufTensor like = base->tensors[i];
        if (m->updates[i]) like.type = qn_type(TYPE_F32);
        TRY(qn_derive_tensor(source, &like, &base->tensors[i], &base->tensors[i], err));
    }
    const GgufTensor *table = qn_gguf_tensor(base, "token_embd.weight");
    if (!table || !m->updates[table - base->tensors] || !has_tied_output(m->derived.base))
        return QUERN_OK;
    GgufTensor output = *table;
    memcpy(output.name, "output.weight", sizeof("output.weight"));
    return qn_derive_tensor(source, &output, table, &base->tensors[base->n_tensors - 1], err);
}

QuernStatus qn_source_merge(Source **source, const QuernAdapter *adapters, size_t n_adapters,
                            QuernError *err) {
    TRY(qn_derive(source, "merged", sizeof(Merged), err));
    Merged *m = (Merged *)(*source)->maker;
    m->derived.maker.mapped = mapped_merged;
    m->derived.maker.read = read_merged;
    m->derived.release = release;
    const size_t n_tensors = m->derived.base->gguf.n_tensors;
    m->updates = calloc(n_tensors + 1, sizeof(*m->updates));
    if (!m->updates) return FAIL_MEMORY(err);
    m->n_updates = n_tensors + 1;
    for (size_t i = 0; i < n_adapters; i++) {
        Lora lora = {0};
        const QuernStatus status = add_adapter(*source, &lora, adapters[i], err);
        qn_adapter_close(&lora);
        TRY(status);
    }
    return list_tensors(*source, err);
}
