#include "describe.h"

#include <stdio.h>
#include <string.h>

/* By general.file_type. */
static const char *const file_types[] = {
    [0] = "all F32",
    [1] = "F16",
    [2] = "Q4_0",
    [3] = "Q4_1",
    [7] = "Q8_0",
    [8] = "Q5_0",
    [9] = "Q5_1",
    [10] = "Q2_K - Medium",
    [11] = "Q3_K - Small",
    [12] = "Q3_K - Medium",
    [13] = "Q3_K - Large",
    [14] = "Q4_K - Small",
    [15] = "Q4_K - Medium",
    [16] = "Q5_K - Small",
    [17] = "Q5_K - Medium",
    [18] = "Q6_K",
    [19] = "IQ2_XXS - 2.0625 bpw",
    [20] = "IQ2_XS - 2.3125 bpw",
    [21] = "Q2_K - Small",
    [22] = "IQ3_XS - 3.3 bpw",
    [23] = "IQ3_XXS - 3.0625 bpw",
    [24] = "IQ1_S - 1.5625 bpw",
    [25] = "IQ4_NL - 4.5 bpw",
    [26] = "IQ3_S - 3.4375 bpw",
    [27] = "IQ3_S mix - 3.66 bpw",
    [28] = "IQ2_S - 2.5 bpw",
    [29] = "IQ2_M - 2.7 bpw",
    [30] = "IQ4_XS - 4.25 bpw",
    [31] = "IQ1_M - 1.75 bpw",
    [32] = "BF16",
    [36] = "TQ1_0 - 1.69 bpw ternary",
    [37] = "TQ2_0 - 2.06 bpw ternary",
    [38] = "MXFP4 MoE",
    [39] = "NVFP4",
    [40] = "Q1_0",
    [41] = "Q2_0",
};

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

void describe_model(Row *row, const Gguf *gguf) {
    int64_t size = 0, params = 0, by_type[N_TYPE_IDS] = {0};
    const WeightType *commonest = qn_type(TYPE_F32);
    for (const GgufTensor *t = gguf->tensors; t < gguf->tensors + gguf->n_tensors; t++) {
        size += (int64_t)t->size;
        params += t->dims[0] * tensor_rows(t);
        by_type[t->type->id] += t->dims[0] * tensor_rows(t);
        if (by_type[t->type->id] > by_type[commonest->id]) commonest = t->type;
    }
    row_set_int(row, "model_size", size);
    row_set_int(row, "model_n_params", params);

    Text name = {"", 0};
    char family[64], text[160];
    qn_gguf_text(qn_gguf_key(gguf, "general.architecture"), 0, &name);
    snprintf(family, sizeof(family), "%.*s", (int)MIN(name.size, sizeof(family)), name.data);

    int64_t id = -1;
    qn_gguf_int(qn_gguf_key(gguf, "general.file_type"), 0, &id);
    const char *type = (uint64_t)id < COUNT(file_types) ? file_types[id] : NULL;
    snprintf(text, sizeof(text), "%s %s %s%s", family, size_name(gguf, family),
             type ? "" : "(guessed) ", type ? type : commonest->name);
    row_set_text(row, "model_type", text);
}
