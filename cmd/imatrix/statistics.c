#include "statistics.h"

#include <math.h>
#include <stdlib.h>

#include "cli/json_out.h"
#include "cli/report.h"

/* A column counts as active above this. */
#define LEAST_ACTIVE 1e-5

/* Experts that met no input are left out. */
typedef struct TensorFigures {
    const ImatrixEntry *entry;
    char role[GGUF_MAX_NAME + 1]; /* "attn_q" */
    int layer;                    /* -1 outside the layers */
    size_t count;
    double sum, min, max, mean, deviation, entropy;
    double active, zd; /* shares: zd is of those more than a deviation above the mean */
    double cosine;     /* with the same tensor of the layer before, or 0 */
} TensorFigures;

/* Means over a layer's tensors, weighted by their counts. */
typedef struct LayerFigures {
    int layer;
    double sum, zd, cosine;
} LayerFigures;

typedef struct Statistics {
    TensorFigures *tensors;
    LayerFigures *layers;
    size_t n_tensors, n_layers;
} Statistics;

static bool was_reached(const ImatrixEntry *e, size_t i) {
    return e->counts[i / (e->n_sums / e->n_counts)] > 0;
}

static void measure(TensorFigures *t) {
    const ImatrixEntry *e = t->entry;
    t->min = INFINITY;
    for (size_t i = 0; i < e->n_sums; i++) {
        if (!was_reached(e, i)) continue;
        const double x = qn_imatrix_mean(e, i);
        t->count++;
        t->sum += x;
        t->min = fmin(t->min, x);
        t->max = fmax(t->max, x);
        t->active += x > LEAST_ACTIVE;
    }
    if (!t->count) return;
    const double n = (double)t->count;
    t->mean = t->sum / n;
    t->active /= n;

    double squares = 0;
    for (size_t i = 0; i < e->n_sums; i++) {
        if (!was_reached(e, i)) continue;
        const double x = qn_imatrix_mean(e, i);
        squares += (x - t->mean) * (x - t->mean);
        if (x > 0) t->entropy -= x / t->sum * log2(x / t->sum);
    }
    t->deviation = sqrt(squares / n);
    for (size_t i = 0; i < e->n_sums; i++)
        t->zd += was_reached(e, i) && qn_imatrix_mean(e, i) - t->mean > t->deviation;
    t->zd /= n;
}

static double normalized_entropy(const TensorFigures *t) {
    return t->count > 1 ? t->entropy / log2((double)t->count) : 0;
}

static double cosine_with_previous(const Imatrix *imatrix, const TensorFigures *t) {
    const ImatrixEntry *e = t->entry;
    const char *rest = t->layer > 0 ? strchr(e->name + strlen("blk."), '.') : NULL;
    if (!rest) return 0;
    char name[2 * sizeof(e->name)];
    snprintf(name, sizeof(name), "blk.%d%s", t->layer - 1, rest);
    const ImatrixEntry *previous = qn_imatrix_find(imatrix, name);
    if (!previous || previous->n_sums != e->n_sums) return 0;
    double dot = 0, own = 0, other = 0;
    for (size_t i = 0; i < e->n_sums; i++) {
        dot += e->sums[i] * previous->sums[i];
        own += e->sums[i] * e->sums[i];
        other += previous->sums[i] * previous->sums[i];
    }
    return dot > 0 ? dot / (sqrt(own) * sqrt(other)) : 0;
}

/* The word before ".weight", or else the whole name. */
static void set_role(TensorFigures *t) {
    Text name = text_of(t->entry->name);
    if (text_ends(name, TEXT(".weight"))) {
        name.size -= strlen(".weight");
        const char *dot = text_find_last(name, '.');
        if (dot) name = (Text){dot + 1, name.data + name.size - dot - 1};
    }
    snprintf(t->role, sizeof(t->role), "%.*s", (int)name.size, name.data);
}

static int by_layer(const void *a, const void *b) {
    const TensorFigures *p = a, *q = b;
    if (p->layer != q->layer) return p->layer < q->layer ? -1 : 1;
    return strcmp(p->entry->name, q->entry->name);
}

static int by_role_and_sum(const void *a, const void *b) {
    const TensorFigures *p = a, *q = b;
    const int order = strcmp(p->role, q->role);
    if (order) return order;
    return p->sum != q->sum ? (p->sum > q->sum ? -1 : 1) : by_layer(a, b);
}

static void gather(Statistics *s, const Imatrix *imatrix) {
    for (size_t i = 0; i < imatrix->n_entries; i++) {
        const ImatrixEntry *e = &imatrix->entries[i];
        TensorFigures t = {.entry = e, .layer = qn_tensor_layer(e->name)};
        set_role(&t);
        measure(&t);
        t.cosine = cosine_with_previous(imatrix, &t);
        if (t.count) s->tensors[s->n_tensors++] = t;
    }
    qsort(s->tensors, s->n_tensors, sizeof(*s->tensors), by_layer);
    for (const TensorFigures *t = s->tensors, *end = t + s->n_tensors; t < end;) {
        LayerFigures l = {.layer = t->layer};
        double total = 0;
        for (; t < end && t->layer == l.layer; t++) {
            const double weight = (double)t->count;
            l.sum += weight * t->sum;
            l.zd += weight * t->zd;
            l.cosine += weight * t->cosine;
            total += weight;
        }
        if (l.layer < 0) continue;
        s->layers[s->n_layers++] =
            (LayerFigures){l.layer, l.sum / total, l.zd / total, l.cosine / total};
    }
    qsort(s->tensors, s->n_tensors, sizeof(*s->tensors), by_role_and_sum);
}

/* Scripts read llama-imatrix's rows, so these have its columns, tabs and digits. */
static void print_tables(const Statistics *s) {
    puts("Layer\tTensor              \t   Σ(Act²)\t     Min\t        Max\t     μ\t     σ\t"
         " % Active\t     N\t   Entropy\tE (norm)\t         ZD\t  CosSim");
    for (const TensorFigures *t = s->tensors; t < s->tensors + s->n_tensors; t++) {
        if (t->layer < 0)
            printf("%5s\t", "-");
        else
            printf("%5d\t", t->layer);
        print_escaped(stdout, t->role, strlen(t->role));
        printf("%*s\t%10.2f\t%8.4f\t%11.4f\t%6.2f\t%6.2f\t", MAX(20 - (int)strlen(t->role), 0), "",
               t->sum, t->min, t->max, t->mean, t->deviation);
        printf("%8.2f%%\t%6zu\t%10.4f\t%7.2f%%\t%10.2f%%\t%8.4f\n", 100 * t->active, t->count,
               t->entropy, 100 * normalized_entropy(t), 100 * t->zd, t->cosine);
    }
    puts("\nLayer\t      μΣ(Act²)\t        μZD\tμCosSim");
    for (const LayerFigures *l = s->layers; l < s->layers + s->n_layers; l++)
        printf("%5d\t%14.2f\t%10.4f%%\t%7.4f\n", l->layer, l->sum, 100 * l->zd, l->cosine);
}

static json_t *tensor_json(const TensorFigures *t) {
    return json_pack("{so so sI sf sf sf sf sf sf sf sf sf sf}", "name", json_text(t->entry->name),
                     "layer", t->layer < 0 ? json_null() : json_integer(t->layer), "n",
                     (json_int_t)t->count, "sum", t->sum, "min", t->min, "max", t->max, "mean",
                     t->mean, "stddev", t->deviation, "active", t->active, "entropy", t->entropy,
                     "entropy_norm", normalized_entropy(t), "zd", t->zd, "cossim", t->cosine);
}

static json_t *statistics_json(const Statistics *s) {
    json_t *tensors = json_array(), *layers = json_array();
    for (size_t i = 0; i < s->n_tensors; i++) list_add(&tensors, tensor_json(&s->tensors[i]));
    for (const LayerFigures *l = s->layers; l < s->layers + s->n_layers; l++)
        list_add(&layers, json_pack("{si sf sf sf}", "layer", l->layer, "sum", l->sum, "zd", l->zd,
                                    "cossim", l->cosine));
    return json_pack("{so so}", "tensors", tensors, "layers", layers);
}

QuernStatus print_statistics(const Imatrix *imatrix, QuernError *err) {
    Statistics s = {.tensors = calloc(imatrix->n_entries, sizeof(TensorFigures)),
                    .layers = calloc(imatrix->n_entries, sizeof(LayerFigures))};
    QuernStatus status = s.tensors && s.layers ? QUERN_OK : FAIL_MEMORY(err);
    if (!status) {
        gather(&s, imatrix);
        if (cli.json)
            status = print_json(statistics_json(&s), err);
        else
            print_tables(&s);
    }
    free(s.tensors);
    free(s.layers);
    return status;
}
