#include "describe.h"

#include <stdio.h>
#include <string.h>

#include "quant/presets.h"

/* The size names that llama.cpp knows, which go by layers and not by parameters. The first row
 * that fits wins, and a limit of 0 is none. */
static const struct SizeName {
    const char *family, *name;
    int layers, max_width, max_vocab;
} size_names[] = {
    {"gpt2", "0.1B", 12, 0, 0},     {"gpt2", "0.4B", 24, 0, 0},    {"gpt2", "0.8B", 36, 0, 0},
    {"gpt2", "1.5B", 48, 0, 0},     {"llama", "1B", 16, 0, 0},     {"llama", "1B", 22, 0, 0},
    {"llama", "3B", 26, 0, 0},      {"llama", "3B", 28, 0, 0},     {"llama", "256M", 30, 0, 0},
    {"llama", "7B", 32, 0, 39999},  {"llama", "3B", 32, 0, 49152}, {"llama", "8B", 32, 0, 0},
    {"llama", "8B", 36, 0, 0},      {"llama", "13B", 40, 0, 0},    {"llama", "34B", 48, 0, 0},
    {"llama", "30B", 60, 0, 0},     {"llama", "70B", 80, 0, 0},    {"qwen2", "1B", 24, 896, 0},
    {"qwen2", "0.5B", 24, 1024, 0}, {"qwen2", "1B", 24, 0, 0},     {"qwen2", "1.5B", 28, 1536, 0},
    {"qwen2", "7B", 28, 0, 0},      {"qwen2", "7B", 32, 0, 0},     {"qwen2", "3B", 36, 0, 0},
    {"qwen2", "4B", 40, 2560, 0},   {"qwen2", "13B", 40, 0, 0},    {"qwen2", "14B", 48, 0, 0},
    {"qwen2", "32B", 64, 0, 0},     {"qwen2", "70B", 80, 0, 0},    {"qwen3", "0.6B", 28, 1024, 0},
    {"qwen3", "1.7B", 28, 0, 0},    {"qwen3", "4B", 36, 2560, 0},  {"qwen3", "8B", 36, 0, 0},
    {"qwen3", "14B", 40, 0, 0},     {"qwen3", "32B", 64, 0, 0},
};

static const char *size_name(const Gguf *gguf, const char *family) {
    char key[96];
    snprintf(key, sizeof(key), "%s.block_count", family);
    const GgufTensor *embedding = qn_gguf_tensor(gguf, "token_embd.weight");
    int64_t layers;
    if (!embedding || !qn_gguf_int(qn_gguf_key(gguf, key), 0, &layers)) return "?B";

    for (const struct SizeName *s = size_names; s < size_names + COUNT(size_names); s++)
        if (!strcmp(s->family, family) && s->layers == layers &&
            (!s->max_width || embedding->dims[0] <= s->max_width) &&
            (!s->max_vocab || embedding->dims[1] <= s->max_vocab))
            return s->name;
    return "?B";
}

typedef struct Contents {
    int64_t size, n_params;
    char type[64];
} Contents;

static Contents contents_of(const Gguf *gguf) {
    Contents c = {0};
    int64_t by_type[N_TYPE_IDS] = {0};
    const WeightType *commonest = qn_type(TYPE_F32);
    for (const GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->n_tensors; t++) {
        c.size += (int64_t)t->size;
        c.n_params += t->dims[0] * tensor_rows(t);
        by_type[t->type->id] += t->dims[0] * tensor_rows(t);
        if (by_type[t->type->id] > by_type[commonest->id]) commonest = t->type;
    }
    int64_t id = -1;
    qn_gguf_int(qn_gguf_key(gguf, "general.file_type"), 0, &id);
    const char *type = qn_file_type_label(id);
    snprintf(c.type, sizeof(c.type), "%s%s", type ? "" : "(guessed) ",
             type ? type : commonest->name);
    return c;
}

void describe_tower(Row *row, const Gguf *gguf, const char *projector) {
    const Contents c = contents_of(gguf);
    json_object_set_new(row, "mmproj_type", json_sprintf("%s %s", projector, c.type));
    row_set_int(row, "mmproj_size", c.size);
}

void describe_model(Row *row, const Gguf *gguf) {
    const Contents c = contents_of(gguf);
    row_set_int(row, "model_size", c.size);
    row_set_int(row, "model_n_params", c.n_params);

    Text name = {"", 0};
    char family[64], text[160];
    qn_gguf_text(qn_gguf_key(gguf, "general.architecture"), 0, &name);
    snprintf(family, sizeof(family), "%.*s", (int)MIN(name.size, sizeof(family)), name.data);

    snprintf(text, sizeof(text), "%s %s %s", family, size_name(gguf, family), c.type);
    row_set_text(row, "model_type", text);
}
