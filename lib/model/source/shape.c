/* Models of well-known shapes with seeded random weights. Speed depends on shapes and types, not on
 * what the weights mean, so these stand in for large files in benchmarks.
 *
 * Each type gets one pool of random blocks, and a row is a copy of a stretch of it. */
#include <math.h>
#include <stdlib.h>

#include "base/half.h"
#include "base/math.h"
#include "model/family.h"
#include "model/source/maker.h"
#include "recipe/recipe.h"

typedef struct Shape {
    const char *family;
    int n_layers, width, ffn_width, n_heads, n_kv_heads, head_size, vocab;
    bool tied;
    bool biased;   /* it has every bias that its family allows */
    bool has_head; /* for multi-token prediction */
    int n_experts, n_chosen;
    const char *layers; /* of a hybrid: M is recurrent, * attends and - only feeds forward */
    int n_ssd_groups;
    int n_delta_heads; /* of values, in Qwen3.5's recurrent layers */
    int window;
    int query_rank, value_size; /* of latent attention */
    int n_shared;
} Shape;

const char *const qn_shape_names[] = {
    "llama-1b",         "llama-7b",       "llama-8b",          "llama-0.2b",
    "llama-shallow",    "qwen3-0.6b",     "qwen3-moe",         "qwen3.5-0.8b",
    "qwen3.5-0.8b-mtp", "qwen3.5-9b",     "qwen3.5-9b-mtp",    "qwen3.5-moe",
    "qwen3-next-moe",   "gpt-oss-20b",    "gpt-oss-moe",       "rwkv6-shallow",
    "rwkv7-shallow",    "mamba2-shallow", "granite-h-shallow", "nemotron-h-shallow",
    "lfm2-shallow",     "glm-4.7-flash",  "deepseek-v2-lite",  NULL};

// clang-format off
static const Shape shapes[COUNT(qn_shape_names) - 1] = {
    /* family  layers width    ffn heads KV size   vocab  tied */
    {"llama",     16, 2048,  8192, 32,  8,  64, 128256, .tied = true},  /* Llama 3.2 1B */
    {"llama",     32, 4096, 11008, 32, 32, 128,  32000, .tied = false}, /* Llama 2 7B */
    {"llama",     32, 4096, 14336, 32,  8, 128, 128256, .tied = false}, /* Llama 3.1 8B */
    /* No published model: a quick one for sweeps over types, with little in its output matrix. */
    {"llama",      8, 1536,  4096, 24,  6,  64,   8192, .tied = false},
    /* Two layers of Llama 3.2 1B, so that a long context fills quickly. */
    {"llama",      2, 2048,  8192, 32,  8,  64,  16384, .tied = true},

    /* Each "moe" is four layers, with a vocabulary cut to match: of Qwen3-30B-A3B, Qwen3.5-35B-A3B
     * and gpt-oss-20b. */
    {"qwen3",     28, 1024,  3072, 16,  8, 128, 151936, .tied = true},
    {"qwen3moe",   4, 2048,   768, 32,  4, 128,  16384, .n_experts = 128, 8},
    {"qwen35",    24, 1024,  3584,  8,  2, 256, 248320, .tied = true, .n_delta_heads = 16},
    {"qwen35",    24, 1024,  3584,  8,  2, 256, 248320, .tied = true, .n_delta_heads = 16,
     .has_head = true},
    {"qwen35",    32, 4096, 12288, 16,  4, 256, 248320, .n_delta_heads = 32},
    {"qwen35",    32, 4096, 12288, 16,  4, 256, 248320, .n_delta_heads = 32, .has_head = true},
    {"qwen35moe",  4, 2048,   512, 16,  2, 256,  24576, .n_experts = 256, 8, .n_delta_heads = 32},
    /* Four layers of Qwen3-Next-80B-A3B, with a quarter of its experts. */
    {"qwen3next",  4, 2048,   512, 16,  2, 256,  16384, .n_experts = 128, 10, .n_delta_heads = 32},
    {"gpt-oss",   24, 2880,  2880, 64,  8,  64, 201088, .n_experts = 32, 4, .window = 128,
     .biased = true},
    {"gpt-oss",    4, 2880,  2880, 64,  8,  64,  32768, .n_experts = 32, 4, .window = 128,
     .biased = true},

    /* Six layers of RWKV-6 1.6B and of RWKV-7 1.5B, with a vocabulary cut to match. */
    {"rwkv6",      6, 2048,  7168, 32, 32,  64,  16384, .tied = false},
    {"rwkv7",      6, 2048,  8192, 32, 32,  64,  16384, .tied = false},

    /* A few layers of Mamba-2 1.3B, Granite 4.0 H Micro, Nemotron-H 8B and LFM2 1.2B, with a
     * vocabulary cut to match. */
    {"mamba2",        12, 2048,     0,  0, 0,   0, 12544, .tied = true, .n_ssd_groups = 1},
    {"granitehybrid",  6, 2048,  8192, 32, 8,  64, 15104, .tied = true, .layers = "MMMMM*", 1},
    {"nemotron_h",     5, 4096, 21504, 32, 8, 128, 12544, .layers = "M-M*-", 8},
    {"lfm2",           6, 2048,  8192, 32, 8,  64, 24576, .tied = true, .layers = "MM*MM*"},

    /* Six layers of GLM-4.7-Flash and of DeepSeek-V2-Lite, and a vocabulary cut to match. */
    {"deepseek2",  6, 2048,  1536, 20,  1, 256,  19712, .n_experts = 64, 4, .query_rank = 768,
     .value_size = 256, .n_shared = 1},
    {"deepseek2",  6, 2048,  1408, 16,  1, 192,  22784, .n_experts = 64, 6, .value_size = 128,
     .n_shared = 2},
};
// clang-format on

enum { POOL_VALUES = 1 << 20, SAMPLE_VALUES = 4096 };
static const float WEIGHT_DEVIATION = 0.02f;

typedef struct Random {
    Maker maker;
    uint8_t *pools[N_TYPE_IDS];
} Random;

/* Uniform, but on a grid that leaves out zero and what a half would hold as a subnormal. */
static float random_weight(uint64_t seed) {
    const float step = WEIGHT_DEVIATION * sqrtf(3) / 128;
    return ((float)(hash64(seed) % 256) - 127.5f) * step;
}

static void fill_floats(uint8_t *pool, const WeightType *type) {
    for (size_t i = 0; i < POOL_VALUES; i++) {
        const float value = random_weight(i);
        const uint16_t half = type->id == TYPE_F16 ? f32_to_f16(value) : f32_to_bf16(value);
        memcpy(pool + i * type->block_bytes, type->id == TYPE_F32 ? (const void *)&value : &half,
               type->block_bytes);
    }
}

static void set_scales(uint8_t *pool, const WeightType *type, size_t n_values, float d, float min) {
    const ScaleBytes *s = &type->scales;
    const uint16_t halves[2] = {f32_to_f16(d), f32_to_f16(min)};
    for (size_t at = 0; at < type_bytes(type, n_values); at += type->block_bytes) {
        uint8_t *block = pool + at;
        if (s->d >= 0) memcpy(block + s->d, &halves[0], sizeof(uint16_t));
        if (s->min) memcpy(block + s->min, &halves[1], sizeof(uint16_t));
        for (int i = s->first; i < s->first + s->count; i++)
            block[i] = (block[i] & s->keep) | s->set;
    }
}

typedef struct Moments {
    float mean, deviation;
} Moments;

static Moments try_scales(uint8_t *pool, const WeightType *type, float d, float min) {
    float values[SAMPLE_VALUES];
    double sum = 0, squares = 0;
    set_scales(pool, type, SAMPLE_VALUES, d, min);
    qn_decode(type, values, pool, SAMPLE_VALUES);
    for (size_t i = 0; i < SAMPLE_VALUES; i++) {
        sum += values[i] / SAMPLE_VALUES;
        squares += values[i] * values[i] / SAMPLE_VALUES;
    }
    return (Moments){(float)sum, (float)sqrt(MAX(squares - sum * sum, 0))};
}

/* Picks the d that gives the usual spread, and the min that centres the weights. */
static void fill_blocks(uint8_t *pool, const WeightType *type) {
    for (size_t at = 0; at < type_bytes(type, POOL_VALUES); at += sizeof(uint64_t)) {
        const uint64_t bits = hash64(at);
        memcpy(pool + at, &bits, sizeof(bits));
    }
    const Moments codes = try_scales(pool, type, 1, 0);
    const float d = MAX(WEIGHT_DEVIATION / codes.deviation, 0x1p-14f);
    const float min = type->has_min ? -d * codes.mean / try_scales(pool, type, 0, 1).mean : 0;
    set_scales(pool, type, POOL_VALUES, d, min);
}

static QuernStatus make_pool(Random *random, const WeightType *type, QuernError *err) {
    if (random->pools[type->id]) return QUERN_OK;
    uint8_t *pool = random->pools[type->id] = malloc(type_bytes(type, POOL_VALUES));
    if (!pool) return FAIL_MEMORY(err);
    (type->unpack ? fill_blocks : fill_floats)(pool, type);
    return QUERN_OK;
}

static float vector_value(const char *name, uint64_t seed) {
    const float weight = random_weight(seed), gain = 1 + 5 * weight;
    if (strstr(name, "norm.") || strstr(name, "_norm_2.") || strstr(name, "_ln.")) return gain;
    /* A recurrent state must fade, but not so fast that products of its decays are subnormal. */
    return strstr(name, ".ssm_a") ? -gain / 16 : weight;
}

static void read_random(const Maker *maker, const GgufTensor *t, size_t index, int64_t first_row,
                        int64_t n_rows, uint8_t *out) {
    const uint64_t seed = (uint64_t)index << 32;
    if (t->n_dims == 1 || t->dims[0] == 1 || strstr(t->name, "ssm_norm.")) {
        for (int64_t i = 0; i < n_rows * t->dims[0]; i++) {
            const float value = vector_value(t->name, seed + first_row * t->dims[0] + i);
            memcpy(out + i * sizeof(value), &value, sizeof(value));
        }
        return;
    }
    const uint8_t *pool = ((const Random *)maker)->pools[t->type->id];
    const size_t row_size = type_bytes(t->type, t->dims[0]);
    for (int64_t i = 0; i < n_rows; i++) {
        const size_t start = hash64(seed + first_row + i) % (POOL_VALUES - t->dims[0]);
        memcpy(out + i * row_size, pool + type_bytes(t->type, start), row_size);
    }
}

static void free_random(Maker *maker) {
    Random *random = (Random *)maker;
    for (int i = 0; i < N_TYPE_IDS; i++) free(random->pools[i]);
    free(random);
}

/* What all sizes of Qwen3.5 have in common. */
static void set_delta_net(Hyper *h, int n_heads) {
    h->ssm.taps = 4;
    h->ssm.state = 128;
    h->ssm.n_keys = 16;
    h->ssm.n_values = n_heads;
    h->ssm.inner = n_heads * h->ssm.state;
    h->experts.shared_width = h->ffn_width;
    h->rope.dims = h->head_size / 4;
    memcpy(h->rope.sections, (int[]){11, 11, 10, 0}, sizeof(h->rope.sections));
}

static void set_hybrid(Hyper *h, const Shape *shape) {
    for (int i = 0; shape->layers && i < h->n_layers; i++) {
        h->each.kv_heads[i] = shape->layers[i] == '*' ? shape->n_kv_heads : 0;
        h->each.ffn_width[i] = shape->layers[i] == '-' ? shape->ffn_width : 0;
    }
    h->ssm.taps = shape->n_ssd_groups ? 4 : 3;
    h->ssm.state = 128;
    h->ssm.inner = 2 * h->width;
    h->ssm.n_heads = h->ssm.inner / 64;
    h->ssm.n_groups = shape->n_ssd_groups;
    h->rope.applied = false;
}

static void set_latents(Hyper *h, const Shape *shape) {
    h->head_size = 64;
    h->latent.rank = 512;
    h->latent.query_rank = shape->query_rank;
    h->latent.head_size = shape->head_size;
    h->latent.value_size = shape->value_size;
    h->experts.n_shared = shape->n_shared;
    h->experts.gating = GATING_SOFTMAX;
}

static bool has_tensor(const Shape *shape, const Slot *slot) {
    if (slot->is_bias) return !slot->optional || shape->biased;
    if (slot->row->role == MTP_NORM) return true;
    return slot->row->role == OUTPUT ? !shape->tied : !slot->optional;
}

static QuernStatus add_slot(Gguf *gguf, const Shape *shape, const Slot *slot, QuernError *err) {
    if (!has_tensor(shape, slot)) return QUERN_OK;
    return qn_gguf_add_tensor(gguf, slot->name, qn_type(TYPE_F32), slot->n_dims, slot->dims, err);
}

static QuernStatus describe(Gguf *gguf, const Shape *shape, QuernError *err) {
    const Family *family;
    Hyper h;
    TRY(qn_family_named(&family, (Text){shape->family, strlen(shape->family)}, err));
    qn_hyper_init(&h, family);
    h.n_layers = shape->n_layers;
    h.width = shape->width;
    h.ffn_width = shape->ffn_width;
    h.n_heads = shape->n_heads;
    h.n_kv_heads = shape->n_kv_heads;
    h.head_size = shape->head_size;
    h.vocab = shape->vocab;
    h.experts.count = shape->n_experts;
    h.experts.n_chosen = shape->n_chosen;
    h.window = shape->window;
    h.n_mtp_layers = shape->has_head;
    h.context = 32768;
    h.epsilon = 1e-5f;
    h.rope.base = 500000;
    if (shape->layers || shape->n_ssd_groups) set_hybrid(&h, shape);
    if (shape->n_delta_heads) set_delta_net(&h, shape->n_delta_heads);
    if (shape->value_size) set_latents(&h, shape);
    TRY(qn_hyper_settle(&h, err));
    TRY(qn_hyper_write(&h, gguf, err));
    for (Slot slot = {0}; qn_next_slot(&h, &slot);) TRY(add_slot(gguf, shape, &slot, err));
    for (Slot slot = {0}; qn_next_mtp_slot(&h, &slot);) TRY(add_slot(gguf, shape, &slot, err));
    return QUERN_OK;
}

static QuernStatus apply_preset(Gguf *gguf, const Preset *preset, QuernError *err) {
    const WeightType **types = calloc(gguf->n_tensors, sizeof(*types));
    /* llama-quantize makes IQ3_XXS only with an importance matrix, which changes its mixture. */
    const Recipe recipe = {.preset = preset, .has_imatrix = preset->base == TYPE_IQ3_XXS};
    const QuernStatus status =
        types ? qn_choose_types(gguf, &recipe, types, NULL, err) : FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < gguf->n_tensors; i++) {
        GgufTensor *t = &gguf->tensors[i];
        t->type = types[i];
        t->size = type_bytes(t->type, t->dims[0]) * tensor_rows(t);
    }
    free(types);
    return status ? status : qn_gguf_set_u32(gguf, "general.file_type", preset->id, err);
}

static QuernStatus fill(Source *source, const Shape *shape, const Preset *preset, QuernError *err) {
    Gguf *gguf = &source->gguf;
    Random *random = calloc(1, sizeof(Random));
    if (!random) return FAIL_MEMORY(err);
    random->maker = (Maker){.read = read_random, .free = free_random};
    source->maker = &random->maker;
    TRY(describe(gguf, shape, err));
    TRY(qn_gguf_set_string(gguf, "general.name", source->name, err));
    TRY(apply_preset(gguf, preset, err));
    for (size_t i = 0; i < gguf->n_tensors; i++)
        if (gguf->tensors[i].n_dims > 1) TRY(make_pool(random, gguf->tensors[i].type, err));
    return QUERN_OK;
}

QuernStatus qn_source_shape(Source **source, const char *shape, const char *preset,
                            QuernError *err) {
    *source = NULL;
    const Preset *types = qn_preset_named(preset);
    if (!types) return FAIL(err, QUERN_ERR_ARGUMENT, "type '%s': no such preset", preset);
    char known[LIST_SIZE] = "";
    for (size_t i = 0; i < COUNT(shapes); i++) {
        qn_list_add(known, qn_shape_names[i]);
        if (strcmp(qn_shape_names[i], shape) != 0) continue;
        TRY(qn_source_new(source, shape, err));
        return qn_source_finish(source, fill(*source, &shapes[i], types, err));
    }
    return FAIL(err, QUERN_ERR_ARGUMENT, "shape '%s' is unknown; quern has %s", shape, known);
}
