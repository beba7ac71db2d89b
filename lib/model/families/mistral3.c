/* Ministral 3, and the text part of Mistral Small 3: Llama with scores that grow with position. */
#include "format/json.h"
#include "model/builder.h"

static const ClassDefault ministral_defaults[] = {
    {FIELD(n_layers), 34},  {FIELD(context), 262144},  {FIELD(vocab), 131072},
    {FIELD(width), 4096},   {FIELD(ffn_width), 14336}, {FIELD(n_heads), 32},
    {FIELD(n_kv_heads), 8}, {FIELD(epsilon), 1e-5},    {0},
};

static const ClassDefault text_defaults[] = {{FIELD(head_size), 128}, {0}};

/* The class that joins a text model to a vision tower ties its output. */
static const ClassDefault seeing_defaults[] = {
    {FIELD(head_size), 128}, {FIELD(config.tied), true}, {0}};

static const ClassDefault seeing_mistral_defaults[] = {
    {FIELD(n_layers), 32},
    {FIELD(context), 131072},
    {FIELD(vocab), 32000},
    {FIELD(epsilon), 1e-6},
    {FIELD(window), 4096},
    {FIELD(config.tied), true},
    {0},
};

static const char default_rope[] =
    "{\"rope_type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16, \"mscale\": 1,"
    "\"mscale_all_dim\": 1, \"original_max_position_embeddings\": 16384,"
    "\"llama_4_scaling_beta\": 0.1}";

static const Param params[] = {
    {ONLY(CHOICE), NULL, "model_type", .choices = "ministral3|mistral"},
    {PARAM(scale_growth), "attention.temperature_scale", "rope_parameters.llama_4_scaling_beta", 0,
     0, 1e3},
    {0},
};

static bool holds_ministral(const json_t *config) {
    const json_t *text = json_object_get(config, "text_config");
    return text_equal(text_of_json(json_object_get(text, "model_type")), TEXT("ministral3"));
}

static void adjust_mistral(Hyper *h) {
    qn_always_slide(h);
    h->scale_growth = 0;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    (void)err;
    if (!h->scale_growth || h->rope.original_context) return QUERN_OK;
    h->rope.original_context = h->config.original_context ? h->config.original_context : h->context;
    return QUERN_OK;
}

static const Trait own = {.params = params, .settle = settle};

const Family qn_mistral3 = {
    .name = "mistral3",
    .types = {{"ministral3", text_defaults, qn_always_slide, .rope = default_rope},
              {"mistral3", seeing_defaults, qn_always_slide, default_rope, holds_ministral},
              {"mistral3", seeing_mistral_defaults, .adjust = adjust_mistral}},
    .defaults = ministral_defaults,
    .prefix = TEXT_PREFIXES,
    .ignored = {"vision_tower.*", "multi_modal_projector.*"},
    .traits = {&qn_decoder, &qn_attention, &qn_silu_ffn, &qn_windows, &qn_rope, &qn_divided_yarn,
               &qn_llama3_rope, &own},
    .adjacent_rope = true,
    .forward = qn_llama_forward,
};
