/* Checking a LoRA adapter against its model, and adding its pairs of matrices to the graph. */
#include "model/adapter.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "model/family.h"
#include "model/source/peft.h"
#include "tokenizer/tokens.h"

enum { SUFFIX = sizeof(".lora_a") - 1 };

static QuernStatus expect_key(const Gguf *file, const char *name, Text wanted, QuernError *err) {
    Text found;
    if (!qn_gguf_text(qn_gguf_key(file, name), 0, &found))
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: the key is missing, and an adapter for this model has '%.*s'", name,
                    (int)MIN(wanted.size, 64), wanted.data);
    if (text_equal(found, wanted)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: is '%.*s', but an adapter for this model has '%.*s'",
                name, (int)MIN(found.size, 64), found.data, (int)MIN(wanted.size, 64), wanted.data);
}

/* Another key of an adapter could be another rule for its scale, or for where it applies. */
static QuernStatus check_key(const GgufKey *key, QuernError *err) {
    static const char *const known[] = {"type",
                                        "lora.alpha",
                                        "lora.rank",
                                        "lora.task_name",
                                        "lora.prompt_prefix",
                                        "alora.invocation_tokens",
                                        "lora.lacks_tower"};
    const Text prefix = TEXT("adapter.");
    if (!text_starts(text_of(key->name), prefix)) return qn_check_foreign_key(key, err);
    for (size_t i = 0; i < COUNT(known); i++)
        if (!strcmp(key->name + prefix.size, known[i])) return QUERN_OK;
    return qn_refuse_key(key, "the key is not supported in an adapter", err);
}

static QuernStatus read_keys(const Gguf *file, const Gguf *model, double *alpha, QuernError *err) {
    static const char trigger[] = "adapter.alora.invocation_tokens";
    Text family = TEXT("");
    qn_gguf_text(qn_gguf_key(model, "general.architecture"), 0, &family);
    TRY(expect_key(file, "general.type", TEXT("adapter"), err));
    TRY(expect_key(file, "adapter.type", TEXT("lora"), err));
    TRY(expect_key(file, "general.architecture", family, err));
    for (size_t i = 0; i < file->n_keys; i++) {
        /* Some writers repeat the base model's settings, and it is the base's own that count. */
        const Text name = text_of(file->keys[i].name);
        const bool of_base = text_starts(name, family) && name.data[family.size] == '.';
        if (!of_base) TRY(check_key(&file->keys[i], err));
    }
    const GgufKey *key = qn_gguf_key(file, trigger);
    if (key && key->count)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "%s: an adapter that starts partway through the text is not supported",
                    trigger);
    key = qn_gguf_key(file, "adapter.lora.alpha");
    *alpha = 0;
    if (!key || (qn_gguf_real(key, 0, alpha) && isfinite(*alpha))) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: not a finite number", key->name);
}

static QuernStatus check_half(const GgufTensor *t, const GgufTensor *base, int64_t cols,
                              int64_t rows, QuernError *err) {
    const int64_t wanted[GGUF_MAX_DIMS] = {cols, rows, base->dims[2], base->dims[3]};
    const int n_dims = MAX(2, MAX(t->n_dims, base->n_dims));
    TRY(qn_check_shape(t->name, n_dims, t->dims, n_dims, wanted, err));
    if (!multiplies(t->type))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: a matrix cannot have type %s", t->name,
                    t->type->name);
    if (MAX(cols, tensor_rows(t)) <= INT32_MAX) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: has over %d rows or columns", t->name, INT32_MAX);
}

static QuernStatus check_pair(const LoraPair *pair, QuernError *err) {
    const GgufTensor *base = pair->base, *a = pair->a, *b = pair->b;
    const int64_t rank = b->dims[0], cols = base->dims[0], rows = base->dims[1];
    if (rank < 1 || rank > MAX_LORA_RANK)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: a rank of %lld is not between 1 and %d",
                    b->name, (long long)rank, MAX_LORA_RANK);
    const bool is_table = pair->is_table;
    TRY(check_half(a, base, is_table ? rank : cols, is_table ? rows : rank, err));
    return check_half(b, base, rank, is_table ? cols : rows, err);
}

static WeightId add_weight(Graph *g, const GgufTensor *t) {
    return qn_graph_weight(g, t->name, t->type, (int)t->dims[0], (int)tensor_rows(t), t);
}

/* Finds the tensor that is named like `half` but ends otherwise. */
static const GgufTensor *relative(const Gguf *gguf, const GgufTensor *half, const char *ending) {
    char name[sizeof(half->name)];
    snprintf(name, sizeof(name), "%.*s%s", (int)strlen(half->name) - SUFFIX, half->name, ending);
    return qn_gguf_tensor(gguf, name);
}

static QuernStatus find_pairs(Lora *lora, const Gguf *model, float scale, QuernError *err) {
    const Gguf *file = qn_source_gguf(lora->source);
    double alpha;
    if (!isfinite(scale)) return FAIL(err, QUERN_ERR_ARGUMENT, "the scale is not a finite number");
    lora->pairs = calloc(file->n_tensors / 2 + 1, sizeof(LoraPair));
    if (!lora->pairs) return FAIL_MEMORY(err);
    TRY(read_keys(file, model, &alpha, err));
    for (size_t i = 0; i < file->n_tensors; i++) {
        const GgufTensor *t = &file->tensors[i];
        const Text name = text_of(t->name);
        /* Adapters extracted from a tuned model carry its norms, which llama.cpp skips too. */
        if (text_ends(name, TEXT("_norm.weight"))) continue;
        if (!text_ends(name, TEXT(".lora_a")) && !text_ends(name, TEXT(".lora_b")))
            return FAIL(err, QUERN_ERR_FORMAT, "%s: ends in neither .lora_a nor .lora_b", t->name);

        const GgufTensor *a = relative(file, t, ".lora_a"), *b = relative(file, t, ".lora_b");
        const GgufTensor *base = relative(model, t, "");
        if (!a || !b)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: its .lora_%c is missing", t->name,
                        a ? 'b' : 'a');
        if (!base) return FAIL(err, QUERN_ERR_FORMAT, "%s: the model has no such weight", t->name);
        if (t == b) continue;
        LoraPair pair = {.base = base, .a = a, .b = b};
        pair.is_table = !strcmp(base->name, "token_embd.weight");
        TRY(check_pair(&pair, err));
        pair.scale = (float)(alpha ? scale * alpha / (double)b->dims[0] : scale);
        lora->pairs[lora->n_pairs++] = pair;
    }
    if (lora->n_pairs) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "holds no .lora_a and .lora_b tensors");
}

QuernStatus qn_adapter_open(Lora *lora, QuernAdapter adapter, const Source *model,
                            QuernError *err) {
    struct stat info;
    const bool is_folder = !stat(adapter.path, &info) && S_ISDIR(info.st_mode);
    *lora = (Lora){0};
    TRY(is_folder ? qn_source_peft(&lora->source, adapter.path, model, err)
                  : qn_source_open(&lora->source, adapter.path, 0, err));
    const QuernStatus status = find_pairs(lora, qn_source_gguf(model), adapter.scale, err);
    if (status) qn_error_prefix(err, adapter.path);
    return status;
}

void qn_adapter_close(Lora *lora) {
    qn_source_close(lora->source);
    free(lora->pairs);
    *lora = (Lora){0};
}

void qn_adapter_attach(const Lora *lora, Graph *graph) {
    for (size_t i = 0; i < lora->n_pairs; i++) {
        const LoraPair *pair = &lora->pairs[i];
        if (pair->scale == 0) continue; /* it adds nothing, and to an op a scale of 0 means 1 */
        Adapter adapter = {.base = add_weight(graph, pair->base), .scale = pair->scale};
        adapter.a = add_weight(graph, pair->a);
        adapter.b = add_weight(graph, pair->b);
        qn_graph_adapt(graph, adapter);
    }
}

QuernStatus qn_adapter_check_used(const Lora *lora, const Graph *graph, QuernError *err) {
    for (int i = 0; i < graph->n_adapters; i++) {
        const Weight *a = &graph->weights[graph->adapters[i].a];
        if (!a->uses && qn_gguf_tensor(qn_source_gguf(lora->source), a->name) == a->origin)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: %s: the weight cannot be adapted",
                        qn_source_name(lora->source), a->name);
    }
    return QUERN_OK;
}
