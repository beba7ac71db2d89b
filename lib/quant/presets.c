/* Each preset as a list of rules, and the patterns that give a tensor its role. */
#include "quant/presets.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* What may be true of a tensor or its model. */
enum {
    ALWAYS = 0,
    FIRST_TWO = 1 << 0,
    FIRST_FOUR = 1 << 1,
    FIRST_16TH = 1 << 2,
    FIRST_8TH = 1 << 3,
    MIDDLE = 1 << 4,   /* in neither the first nor the last eighth */
    FAVOURED = 1 << 5, /* all but two of every three in the middle */
    GROUPED = 1 << 6,  /* four or more query heads to a KV head */
    EXPERTS = 1 << 7,  /* four or more */
    EIGHT_EXPERTS = 1 << 8,
    STACKED = 1 << 9, /* it has a third dimension */
    RAGGED = 1 << 10, /* the base type's blocks do not fit its rows */
    IS_70B = 1 << 11,
    FALCON = 1 << 12,
    WEIGHTED = 1 << 13, /* there is an importance matrix */
    UNWEIGHTED = 1 << 14,
    EARLY_PLACE = 1 << 15, /* its place is under an eighth of the number of layers */
};

/* The first rule that has the tensor's role, and whose conditions all hold, gives its type. A list
 * ends with an empty rule, or one that goes on in another list. */
typedef struct PresetRule {
    QuantRole role;
    unsigned when;
    TypeId type;
    const struct PresetRule *more;
} Rule;

// clang-format off
#define RULE(role, when, type) {QUANT_##role, when, TYPE_##type, NULL}
#define THEN(list) {.more = (list)}
#define END {0}

static const Rule any_quant[] = {
    RULE(OUTPUT, FALCON, Q8_0), RULE(OUTPUT, RAGGED, Q8_0), RULE(OUTPUT, ALWAYS, Q6_K),
    RULE(VALUE, EIGHT_EXPERTS, Q8_0), RULE(KEY, EIGHT_EXPERTS, Q8_0), END};

/* Mixtures of eight experts share one attention block, so more bits there cost little. */
#define MIXTRAL_V RULE(VALUE, EIGHT_EXPERTS, Q8_0)
#define MIXTRAL MIXTRAL_V, RULE(ATTN_OUT, EIGHT_EXPERTS, Q5_K), RULE(VALUE, IS_70B, Q5_K)

static const Rule ternary[] = {RULE(EMBEDDING, ALWAYS, Q4_K), THEN(any_quant)};

static const Rule q4_0[] = {RULE(DOWN, FIRST_8TH | WEIGHTED, Q4_1), THEN(any_quant)};
static const Rule q5_0[] = {RULE(DOWN, FIRST_8TH | WEIGHTED, Q5_1), THEN(any_quant)};

static const Rule q2_k[] = {
    MIXTRAL, RULE(VALUE, GROUPED, Q4_K), RULE(VALUE, ALWAYS, Q3_K), RULE(DOWN, ALWAYS, Q3_K),
    RULE(ATTN_OUT, FALCON, Q2_K), RULE(ATTN_OUT, ALWAYS, Q3_K), THEN(any_quant)};
static const Rule q2_k_s[] = {
    MIXTRAL_V, RULE(VALUE, GROUPED | IS_70B, Q5_K), RULE(VALUE, GROUPED, Q4_K),
    RULE(DOWN, FIRST_8TH, Q4_K), THEN(any_quant)};
static const Rule q3_k_s[] = {MIXTRAL, THEN(any_quant)};
static const Rule q3_k_m[] = {
    MIXTRAL, RULE(VALUE, FIRST_TWO, Q5_K), RULE(VALUE, ALWAYS, Q4_K), RULE(DOWN, FIRST_16TH, Q5_K),
    RULE(DOWN, FAVOURED, Q4_K), RULE(DOWN, FALCON, Q3_K), RULE(DOWN, ALWAYS, Q4_K),
    RULE(ATTN_OUT, FALCON, Q3_K), RULE(ATTN_OUT, ALWAYS, Q4_K), THEN(any_quant)};
static const Rule q3_k_l[] = {
    MIXTRAL_V, RULE(VALUE, ALWAYS, Q5_K), RULE(DOWN, FALCON, Q4_K), RULE(DOWN, ALWAYS, Q5_K),
    RULE(ATTN_OUT, FALCON, Q4_K), RULE(ATTN_OUT, EIGHT_EXPERTS, Q3_K), RULE(ATTN_OUT, ALWAYS, Q5_K),
    THEN(any_quant)};
static const Rule q4_k_s[] = {
    MIXTRAL, RULE(VALUE, FIRST_FOUR, Q5_K), RULE(DOWN, FALCON, Q4_K), RULE(DOWN, FIRST_8TH, Q5_K),
    THEN(any_quant)};
static const Rule q4_k_m[] = {
    MIXTRAL_V, RULE(VALUE, FAVOURED, Q6_K), RULE(DOWN, FIRST_16TH, Q6_K),
    RULE(DOWN, FAVOURED | FALCON, Q5_K), RULE(DOWN, FAVOURED, Q6_K), THEN(q3_k_s)};
static const Rule q5_k_m[] = {
    MIXTRAL_V, RULE(VALUE, FAVOURED, Q6_K), RULE(DOWN, FAVOURED, Q6_K), THEN(any_quant)};

static const Rule iq4[] = {
    MIXTRAL_V, RULE(VALUE, GROUPED, Q5_K), RULE(DOWN, FIRST_8TH | UNWEIGHTED, Q5_K),
    RULE(ATTN_OUT, EIGHT_EXPERTS, Q5_K), THEN(any_quant)};
static const Rule iq3_s[] = {
    MIXTRAL_V, RULE(VALUE, GROUPED | IS_70B, Q5_K), RULE(VALUE, GROUPED, Q4_K),
    RULE(ATTN_OUT, EIGHT_EXPERTS, Q5_K), THEN(any_quant)};
static const Rule iq3_m[] = {
    MIXTRAL, RULE(VALUE, ALWAYS, Q4_K), RULE(DOWN, FIRST_8TH, Q4_K),
    RULE(DOWN, FAVOURED | EIGHT_EXPERTS, Q4_K), RULE(ATTN_OUT, FALCON, IQ3_S),
    RULE(ATTN_OUT, ALWAYS, Q4_K), THEN(any_quant)};
static const Rule iq3_xs[] = {
    RULE(KEY, EIGHT_EXPERTS, Q8_0), RULE(KEY, ALWAYS, IQ3_XXS), RULE(QUERY, ALWAYS, IQ3_XXS),
    RULE(GATE_UP, MIDDLE, IQ3_XXS), THEN(iq3_s)};

#define SMALL_OUTPUT RULE(OUTPUT, FALCON, Q8_0), RULE(OUTPUT, RAGGED, Q8_0), RULE(OUTPUT, ALWAYS, Q5_K)

static const Rule iq3_xxs[] = {
    SMALL_OUTPUT, RULE(EMBEDDING, ALWAYS, IQ3_S), MIXTRAL_V, RULE(VALUE, GROUPED | IS_70B, Q5_K),
    RULE(VALUE, GROUPED, Q4_K), RULE(VALUE, UNWEIGHTED, IQ3_S), RULE(KEY, EIGHT_EXPERTS, Q8_0),
    RULE(KEY, ALWAYS, IQ2_S), RULE(QUERY, ALWAYS, IQ2_S), RULE(DOWN, FIRST_8TH | UNWEIGHTED, Q4_K),
    RULE(DOWN, UNWEIGHTED, Q3_K), RULE(ATTN_OUT, FALCON, IQ3_XXS),
    RULE(ATTN_OUT, EIGHT_EXPERTS, Q5_K), RULE(ATTN_OUT, ALWAYS, IQ3_S), END};

#define UNDER_3_BITS(raised)                                                                       \
    SMALL_OUTPUT, RULE(EMBEDDING, ALWAYS, raised), RULE(VALUE, GROUPED, Q4_K),                     \
    RULE(VALUE, EXPERTS, Q4_K), RULE(VALUE, ALWAYS, raised), RULE(KEY, EIGHT_EXPERTS, Q4_K),       \
    RULE(DOWN, EARLY_PLACE, raised), RULE(ATTN_OUT, EIGHT_EXPERTS, Q5_K)

static const Rule iq2_s[] = {UNDER_3_BITS(IQ3_S), RULE(ATTN_OUT, ALWAYS, IQ3_S), END};
static const Rule iq2_xs[] = {UNDER_3_BITS(Q2_K), END};
static const Rule iq1[] = {UNDER_3_BITS(Q2_K), RULE(ATTN_OUT, ALWAYS, IQ2_XXS), END};

static const Rule mxfp4_moe[] = {
    RULE(OTHER, STACKED, MXFP4), RULE(VALUE, STACKED, MXFP4), RULE(GATE_UP, STACKED, MXFP4),
    RULE(DOWN, STACKED, MXFP4), END};

/* Help texts list presets, and their types, in this order. */
const Preset qn_presets[] = {
    {"F32",        0, TYPE_F32,     NULL,      .label = "all F32"},
    {"F16",        1, TYPE_F16,     NULL,      .label = "F16"},
    {"BF16",      32, TYPE_BF16,    NULL,      .label = "BF16"},
    {"Q8_0",       7, TYPE_Q8_0,    NULL,      .label = "Q8_0"},
    {"Q6_K",      18, TYPE_Q6_K,    any_quant, .label = "Q6_K"},
    {"Q5_K_M",    17, TYPE_Q5_K,    q5_k_m,    .label = "Q5_K - Medium"},
    {"Q5_K_S",    16, TYPE_Q5_K,    any_quant, .label = "Q5_K - Small"},
    {"Q5_1",       9, TYPE_Q5_1,    any_quant, .label = "Q5_1"},
    {"Q5_0",       8, TYPE_Q5_0,    q5_0,      .label = "Q5_0"},
    {"Q4_K_M",    15, TYPE_Q4_K,    q4_k_m,    .label = "Q4_K - Medium"},
    {"Q4_K_S",    14, TYPE_Q4_K,    q4_k_s,    .label = "Q4_K - Small"},
    {"Q4_1",       3, TYPE_Q4_1,    any_quant, .label = "Q4_1"},
    {"Q4_0",       2, TYPE_Q4_0,    q4_0,      .label = "Q4_0"},
    {"IQ4_NL",    25, TYPE_IQ4_NL,  iq4,       .label = "IQ4_NL - 4.5 bpw"},
    {"IQ4_XS",    30, TYPE_IQ4_XS,  iq4,       .label = "IQ4_XS - 4.25 bpw"},
    {"MXFP4_MOE", 38, TYPE_Q8_0,    mxfp4_moe, .label = "MXFP4 MoE", .namesake = TYPE_MXFP4},
    {"NVFP4",     39, TYPE_NVFP4,   any_quant, .label = "NVFP4"},
    {"Q3_K_L",    13, TYPE_Q3_K,    q3_k_l,    .label = "Q3_K - Large"},
    {"Q3_K_M",    12, TYPE_Q3_K,    q3_k_m,    .label = "Q3_K - Medium"},
    {"Q3_K_S",    11, TYPE_Q3_K,    q3_k_s,    .label = "Q3_K - Small"},
    {"IQ3_M",     27, TYPE_IQ3_S,   iq3_m,     .label = "IQ3_S mix - 3.66 bpw"},
    {"IQ3_S",     26, TYPE_IQ3_S,   iq3_s,     .label = "IQ3_S - 3.4375 bpw"},
    {"IQ3_XS",    22, TYPE_IQ3_S,   iq3_xs,    .label = "IQ3_XS - 3.3 bpw"},
    {"IQ3_XXS",   23, TYPE_IQ3_XXS, iq3_xxs,   .label = "IQ3_XXS - 3.0625 bpw"},
    {"Q2_K",      10, TYPE_Q2_K,    q2_k,      .label = "Q2_K - Medium"},
    {"Q2_K_S",    21, TYPE_Q2_K,    q2_k_s,    .label = "Q2_K - Small"},
    {"IQ2_M",     29, TYPE_IQ2_S,   iq2_s,     .label = "IQ2_M - 2.7 bpw"},
    {"IQ2_S",     28, TYPE_IQ2_XS,  iq2_s,     .label = "IQ2_S - 2.5 bpw"},
    {"IQ2_XS",    20, TYPE_IQ2_XS,  iq2_xs,    .label = "IQ2_XS - 2.3125 bpw"},
    {"IQ2_XXS",   19, TYPE_IQ2_XXS, iq2_xs,    .label = "IQ2_XXS - 2.0625 bpw"},
    {"Q2_0",      41, TYPE_Q2_0,    ternary,   .label = "Q2_0"},
    {"TQ2_0",     37, TYPE_TQ2_0,   ternary,   .label = "TQ2_0 - 2.06 bpw ternary"},
    {"TQ1_0",     36, TYPE_TQ1_0,   ternary,   .label = "TQ1_0 - 1.69 bpw ternary"},
    {"IQ1_M",     31, TYPE_IQ1_M,   iq1,       .label = "IQ1_M - 1.75 bpw"},
    {"IQ1_S",     24, TYPE_IQ1_S,   iq1,       .label = "IQ1_S - 1.5625 bpw"},
    {"Q1_0",      40, TYPE_Q1_0,    any_quant, .label = "Q1_0"},
    {0},
};

/* The first pattern that matches a name gives its role. */
static const struct { const char *pattern; QuantRole role; } roles[] = {
    {"*_norm.weight",                QUANT_NEVER},
    {"*ffn_gate_inp.weight",         QUANT_NEVER},
    {"*ffn_gate_tid2eid.weight",     QUANT_NEVER},
    {"position_embd.weight",         QUANT_NEVER},
    {"token_types.weight",           QUANT_NEVER},
    {"*attn_rel_b.weight",           QUANT_NEVER},
    {"*ssm_conv1d*",                 QUANT_NEVER},
    {"*shortconv.conv.weight",       QUANT_NEVER},
    {"*indexer.[kq]_proj.weight",    QUANT_NEVER},
    {"*altup*",                      QUANT_NEVER},
    {"*laurel*",                     QUANT_NEVER},
    {"*per_layer_model_proj*",       QUANT_NEVER},
    {"*time_mix_[wvag][012].weight", QUANT_NEVER},
    {"*time_mix_decay_w[12].weight", QUANT_NEVER},
    {"*time_mix_first.weight",       QUANT_NEVER},
    {"*time_mix_lerp_fused.weight",  QUANT_NEVER},
    {"*.position_embd*",             QUANT_NEVER},
    {"*.patch_embd*",                QUANT_NEVER},
    {"mm.input_projection.weight",   QUANT_NEVER}, /* llama.cpp transposes Gemma 3's as it runs */
    {"*.patch_merger*",              QUANT_NEVER},
    {"*.rel_pos*",                   QUANT_NEVER},
    {"*sam.pos_embd*",               QUANT_NEVER},
    {"*sam.neck.*",                  QUANT_NEVER},
    {"*sam.net_*",                   QUANT_NEVER},
    {"*a.rvq.codebook*",             QUANT_NEVER},
    {"*mm.a.code_embd*",             QUANT_NEVER},
    {"output.weight",                QUANT_OUTPUT},
    {"token_embd.weight",            QUANT_EMBEDDING},
    {"per_layer_token_embd.weight",  QUANT_EMBEDDING},
    {"*attn_q.weight",               QUANT_QUERY},
    {"*attn_k.weight",               QUANT_KEY},
    {"*attn_v.weight",               QUANT_VALUE},
    {"*attn_qkv.weight",             QUANT_VALUE},
    {"*attn_kv_b.weight",            QUANT_VALUE},
    {"*attn_output.weight",          QUANT_ATTN_OUT},
    {"*ffn_gate*weight",             QUANT_GATE_UP},
    {"*ffn_up*weight",               QUANT_GATE_UP},
    {"*ffn_down*weight",             QUANT_DOWN},
    {"*weight",                      QUANT_OTHER},
};
// clang-format on

const Preset *qn_preset(int id) {
    for (const Preset *p = qn_presets; p->name; p++)
        if (p->id == id) return p;
    return NULL;
}

const Preset *qn_preset_named(const char *name) {
    /* Q4_K is short for Q4_K_M. */
    char medium[16], id[16];
    snprintf(medium, sizeof(medium), "%.12s_M", name);
    for (const Preset *p = qn_presets; p->name; p++) {
        snprintf(id, sizeof(id), "%d", p->id);
        if (!strcasecmp(name, p->name) || !strcmp(name, id)) return p;
        if (p->name[0] == 'Q' && !strcasecmp(medium, p->name)) return p;
    }
    return NULL;
}

const WeightType *qn_preset_namesake(const Preset *preset) {
    return qn_type(preset->namesake ? preset->namesake : preset->base);
}

const char *qn_file_type_label(int64_t id) {
    for (const Preset *p = qn_presets; p->name; p++)
        if (p->id == id) return p->label;
    return NULL;
}

QuantRole qn_quant_role(const char *name, const int64_t *dims) {
    if (dims[1] <= 1 && dims[2] <= 1 && dims[3] <= 1) return QUANT_NEVER;
    for (size_t i = 0; i < COUNT(roles); i++)
        if (!fnmatch(roles[i].pattern, name, 0)) return roles[i].role;
    return QUANT_NEVER;
}

static unsigned conditions(const TensorFacts *t, const WeightType *base) {
    const int64_t i = t->index, n = t->count;
    const bool middle = i >= n / 8 && i < 7 * n / 8;
    unsigned holds = t->has_imatrix ? WEIGHTED : UNWEIGHTED;
    if (i < 2) holds |= FIRST_TWO;
    if (i < 4) holds |= FIRST_FOUR;
    if (i < n / 16) holds |= FIRST_16TH;
    if (i < n / 8) holds |= FIRST_8TH;
    if (t->place < n / 8) holds |= EARLY_PLACE;
    if (middle) holds |= MIDDLE;
    if (!middle || (i - n / 8) % 3 == 2) holds |= FAVOURED;
    if (t->heads_per_kv >= 4) holds |= GROUPED;
    if (t->n_experts >= 4) holds |= EXPERTS;
    if (t->n_experts == 8) holds |= EIGHT_EXPERTS;
    if (t->dims[2] > 1) holds |= STACKED;
    if (t->dims[0] % base->block_values) holds |= RAGGED;
    if (t->is_70b) holds |= IS_70B;
    if (t->is_falcon) holds |= FALCON;
    return holds;
}

const WeightType *qn_preset_type(const Preset *preset, const TensorFacts *tensor) {
    const WeightType *base = qn_type(preset->base);
    const unsigned holds = conditions(tensor, base);
    for (const Rule *r = preset->rules; r; r = r->role == QUANT_NEVER ? r->more : r + 1)
        if (r->role == tensor->role && !(r->when & ~holds)) return qn_type(r->type);
    return base;
}

const WeightType *qn_fit_type(const WeightType *type, int64_t row_length) {
    while (row_length % type->block_values) type = qn_type(type->fallback);
    return type;
}
