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

const Preset qn_presets[] = {
    {"F32",        0, TYPE_F32,     NULL},
    {"F16",        1, TYPE_F16,     NULL},
    {"BF16",      32, TYPE_BF16,    NULL},
    {"Q8_0",       7, TYPE_Q8_0,    NULL},
    {"Q6_K",      18, TYPE_Q6_K,    any_quant},
    {"Q5_K_M",    17, TYPE_Q5_K,    q5_k_m},
    {"Q5_K_S",    16, TYPE_Q5_K,    any_quant},
    {"Q5_1",       9, TYPE_Q5_1,    any_quant},
    {"Q5_0",       8, TYPE_Q5_0,    q5_0},
    {"Q4_K_M",    15, TYPE_Q4_K,    q4_k_m},
    {"Q4_K_S",    14, TYPE_Q4_K,    q4_k_s},
    {"Q4_1",       3, TYPE_Q4_1,    any_quant},
    {"Q4_0",       2, TYPE_Q4_0,    q4_0},
    {"IQ4_NL",    25, TYPE_IQ4_NL,  iq4},
    {"IQ4_XS",    30, TYPE_IQ4_XS,  iq4},
    {"MXFP4_MOE", 38, TYPE_Q8_0,    mxfp4_moe},
    {"Q3_K_L",    13, TYPE_Q3_K,    q3_k_l},
    {"Q3_K_M",    12, TYPE_Q3_K,    q3_k_m},
    {"Q3_K_S",    11, TYPE_Q3_K,    q3_k_s},
    {"IQ3_M",     27, TYPE_IQ3_S,   iq3_m},
    {"IQ3_S",     26, TYPE_IQ3_S,   iq3_s},
    {"IQ3_XS",    22, TYPE_IQ3_S,   iq3_xs},
    {"IQ3_XXS",   23, TYPE_IQ3_XXS, iq3_xxs},
    {"Q2_K",      10, TYPE_Q2_K,    q2_k},
    {"Q2_K_S",    21, TYPE_Q2_K,    q2_k_s},
    {"IQ2_M",     29, TYPE_IQ2_S,   iq2_s},
    {"IQ2_S",     28, TYPE_IQ2_XS,  iq2_s},
    {"IQ2_XS",    20, TYPE_IQ2_XS,  iq2_xs},
    {"IQ2_XXS",   19, TYPE_IQ2_XXS, iq2_xs},
    {"Q2_0",      41, TYPE_Q2_0,    ternary},
    {"TQ2_0",     37, TYPE_TQ2_0,   ternary},
    {"TQ1_0",     36, TYPE_TQ1_0,   ternary},
    {"IQ1_M",     31, TYPE_IQ1_M,   iq1},
    {"IQ1_S",     24, TYPE_IQ1_S,   iq1},
    {"Q1_0",      40, TYPE_Q1_0,    any_quant},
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

/* Types with blocks of 32 that are at least as precise. */
static const TypeId fallbacks[N_TYPE_IDS] = {
    [TYPE_Q6_K] = TYPE_Q8_0, [TYPE_Q5_K] = TYPE_Q5_1, [TYPE_Q4_K] = TYPE_Q5_0,
    [TYPE_Q3_K] = TYPE_Q4_0, [TYPE_Q2_K] = TYPE_Q4_0, [TYPE_Q2_0] = TYPE_Q4_0,
    [TYPE_Q1_0] = TYPE_Q4_0, [TYPE_TQ1_0] = TYPE_Q4_0, [TYPE_TQ2_0] = TYPE_Q4_0,
    [TYPE_IQ1_S] = TYPE_IQ4_NL, [TYPE_IQ1_M] = TYPE_IQ4_NL, [TYPE_IQ2_XXS] = TYPE_IQ4_NL,
    [TYPE_IQ2_XS] = TYPE_IQ4_NL, [TYPE_IQ2_S] = TYPE_IQ4_NL, [TYPE_IQ3_XXS] = TYPE_IQ4_NL,
    [TYPE_IQ3_S] = TYPE_IQ4_NL, [TYPE_IQ4_XS] = TYPE_IQ4_NL,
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

QuantRole qn_quant_role(const char *name, const int64_t *dims) {
    if (dims[1] <= 1 && dims[2] <= 1 && dims[3] <= 1) return QUANT_NEVER;
    for (size_t i = 0; i < COUNT(roles); i++)
        if (!fnmatch(roles[i].pattern, name, 0)) return roles[i].role;
    return QUANT_NEVER;
}

static unsigned conditions(const TensorFacts *t, const WeightType *base) {
    const int64_t i = t->index, n = t->count;
    const bool middle = i >= n / 8 && i < 7 * n / 8;
    return FIRST_TWO * (i < 2) | FIRST_FOUR * (i < 4) | FIRST_16TH * (i < n / 16) |
           FIRST_8TH * (i < n / 8) | EARLY_PLACE * (t->place < n / 8) | MIDDLE * middle |
           FAVOURED * (!middle || (i - n / 8) % 3 == 2) | GROUPED * (t->heads_per_kv >= 4) |
           EXPERTS * (t->n_experts >= 4) | EIGHT_EXPERTS * (t->n_experts == 8) |
           STACKED * (t->dims[2] > 1) | RAGGED * (t->dims[0] % base->block_values != 0) |
           IS_70B * t->is_70b | FALCON * t->is_falcon | (t->has_imatrix ? WEIGHTED : UNWEIGHTED);
}

const WeightType *qn_preset_type(const Preset *preset, const TensorFacts *tensor) {
    const WeightType *base = qn_type(preset->base);
    const unsigned holds = conditions(tensor, base);
    for (const Rule *r = preset->rules; r; r = r->role == QUANT_NEVER ? r->more : r + 1)
        if (r->role == tensor->role && !(r->when & ~holds)) return qn_type(r->type);
    return base;
}

const WeightType *qn_fit_type(const WeightType *type, int64_t row_length) {
    while (row_length % type->block_values)
        type = qn_type(fallbacks[type->id] ? fallbacks[type->id] : TYPE_F16);
    return type;
}
