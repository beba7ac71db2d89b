/* The table of other layouts, and the few steps that undo them. No step changes a tensor's bytes.
 * Whatever no row explains is left for the family to refuse. */
#include "format/gguf_layouts.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "format/gguf_internal.h"

#define ARCHITECTURE "general.architecture"
#define SPLITTER "tokenizer.ggml.pre"
#define TOKENS "tokenizer.ggml.tokens"

/* In a key's name, a leading '~' stands for the architecture's name and its dot. */
typedef enum Action {
    BECOME = 1,    /* the architecture `name`, with all its keys */
    RENAME_KEY,    /* to `other`, unless that is there too */
    SWAP_KEYS,     /* if the file has both */
    DROP_KEYS,     /* that match the pattern */
    DROP_IF_EQUAL, /* to `number` */
    SET_TEXT,      /* to `other` */
    SET_COUNT,     /* to `number` */
    SET_SIZE,      /* to dimension `number` of the tensor `other`, if there is one */
    SET_LENGTH,    /* to that of the list `other`, if there is one */
    DEFAULT_TEXT,  /* to `other`, where the key is absent, empty or "default" */
    NAME_SPLITTER, /* likewise, in a byte-level BPE that quern did not convert */
    DEFAULT_REAL,  /* to `number`, where it is absent */
    ONE_FOR_ALL,   /* a list by layer becomes its one value; zeros are layers that have none */
    PAD_LIST,      /* with zeros, to `number` entries */
    FROM_BASE64,   /* a list of its digits becomes the bytes */
    TRIM_TOKENS,   /* the token `name` goes if it is the last, and has no row of embeddings */
    RENAME_ENDING, /* of tensors' names: `name` becomes `other` */
    DROP_TENSORS,  /* that match the pattern */
    REFUSE,        /* a tensor that matches, for the reason `other` */
} Action;

typedef struct Step {
    Action action;
    const char *name, *other;
    double number;
} Step;

enum { MAX_NAMES = 10, MAX_STEPS = 10, NAME_SIZE = 128 };

typedef struct Layout {
    const char *architectures[MAX_NAMES];
    const char *mark; /* a key, or a pattern of tensors, that the file must have */
    bool (*fits)(const Gguf *gguf);
    Step steps[MAX_STEPS];
} Layout;

/* Looking at a file */

static Text text_at_key(const GgufKey *key, size_t i) {
    Text text = TEXT("");
    qn_gguf_text(key, i, &text);
    return text;
}

static Text architecture(const Gguf *gguf) {
    return text_at_key(qn_gguf_key(gguf, ARCHITECTURE), 0);
}

/* Only for a file of one of the table's architectures, whose names are short. */
static const char *spell(char whole[NAME_SIZE], const Gguf *gguf, const char *name) {
    if (*name != '~') return name;
    const Text own = architecture(gguf);
    snprintf(whole, NAME_SIZE, "%.*s.%s", (int)own.size, own.data, name + 1);
    return whole;
}

static const GgufKey *find(const Gguf *gguf, const char *name) {
    char whole[NAME_SIZE];
    return qn_gguf_key(gguf, spell(whole, gguf, name));
}

/* 0 if there is none. */
static double number_at(const Gguf *gguf, const char *name) {
    double number = 0;
    qn_gguf_real(find(gguf, name), 0, &number);
    return number;
}

static bool says(const Gguf *gguf, const char *name, const char *word) {
    return text_equal(text_at_key(find(gguf, name), 0), text_of(word));
}

static const GgufTensor *find_tensor(const Gguf *gguf, const char *pattern) {
    for (size_t i = 0; i < gguf->n_tensors; i++)
        if (!fnmatch(pattern, gguf->tensors[i].name, 0)) return &gguf->tensors[i];
    return NULL;
}

bool qn_is_vision_file(const Gguf *gguf) {
    return says(gguf, ARCHITECTURE, TOWER_ARCHITECTURE);
}

QuernStatus qn_refuse_vision_file(const Gguf *gguf, QuernError *err) {
    if (!qn_is_vision_file(gguf)) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_FORMAT, "is a vision file, not a text model");
    qn_error_hint(err, "give it to --mmproj, beside the model that it belongs to");
    return QUERN_ERR_FORMAT;
}

/* The table */

static bool is_llama3(const Gguf *gguf) {
    return text_equal(text_at_key(find(gguf, TOKENS), 128009), TEXT("<|eot_id|>"));
}

/* Ollama, known by its head_dim, gives rope the width over the heads, whatever their size is. */
static bool misstates_rope(const Gguf *gguf) {
    const double size = number_at(gguf, "~attention.head_dim");
    return size && size != number_at(gguf, "~rope.dimension_count");
}

static bool is_ollamas_gemma3(const Gguf *gguf) {
    return find(gguf, "~rope.local.freq_base") || find(gguf, "~mm.tokens_per_image") ||
           find(gguf, "tokenizer.ggml.add_padding_token") || find_tensor(gguf, "v.*");
}

static bool is_ollamas_1b(const Gguf *gguf) {
    return is_ollamas_gemma3(gguf) && number_at(gguf, "~block_count") == 26;
}

static bool is_ollamas_4b_to_27b(const Gguf *gguf) {
    const double depth = number_at(gguf, "~block_count");
    return is_ollamas_gemma3(gguf) && (depth == 34 || depth == 48 || depth == 62);
}

static bool has_gemma4_splitter(const Gguf *gguf) {
    return says(gguf, "tokenizer.ggml.model", "llama") && says(gguf, SPLITTER, "gemma4");
}

static bool scales_no_rope(const Gguf *gguf) {
    return !number_at(gguf, "~rope.scaling.factor") &&
           (says(gguf, "~rope.scaling.type", "") || says(gguf, "~rope.scaling.type", "default"));
}

static bool has_original_context(const Gguf *gguf) {
    return number_at(gguf, "~rope.scaling.original_context_length") != 0;
}

static bool has_experts(const Gguf *gguf) {
    return number_at(gguf, "~expert_count") != 0;
}

static bool swaps_up_and_down(const Gguf *gguf) {
    const GgufTensor *down = qn_gguf_tensor(gguf, "v.blk.0.ffn_down.weight");
    return down && down->dims[0] != down->dims[1] &&
           (double)down->dims[0] == number_at(gguf, "~vision.embedding_length");
}

/* Each row sees what the rows above it have left. */
static const Layout layouts[] = {
    /* Architectures under other names. */
    {{"gptoss"},
     .steps = {{REFUSE, "blk.*.ffn_gate_up_exps.*", .other = "its gates and ups take turns"},
               {BECOME, .name = "gpt-oss"},
               {DEFAULT_TEXT, "~rope.scaling.type", .other = "yarn"},
               {SET_SIZE, "~feed_forward_length", "blk.0.ffn_gate_exps.weight", 1},
               {SET_SIZE, "~expert_feed_forward_length", "blk.0.ffn_gate_exps.weight", 1},
               {NAME_SPLITTER, SPLITTER, .other = "gpt-4o"},
               {RENAME_ENDING, ".attn_out.weight", .other = ".attn_output.weight"},
               {RENAME_ENDING, ".attn_out.bias", .other = ".attn_output.bias"},
               {RENAME_ENDING, ".attn_sinks", .other = ".attn_sinks.weight"},
               {RENAME_ENDING, ".ffn_norm.weight", .other = ".post_attention_norm.weight"}}},
    {{"glm4moelite"},
     .steps = {{BECOME, .name = "deepseek2"},
               {SWAP_KEYS, "~attention.key_length", .other = "~attention.key_length_mla"},
               {SWAP_KEYS, "~attention.value_length", .other = "~attention.value_length_mla"},
               {SET_COUNT, "~attention.head_count_kv", .number = 1},
               {SET_TEXT, SPLITTER, .other = "glm4"}}},
    {{"nemotron_h_omni"}, .fits = has_experts, .steps = {{BECOME, .name = "nemotron_h_moe"}}},
    {{"nemotron_h_omni"}, .steps = {{BECOME, .name = "nemotron_h"}}},
    {{"gemma3"},
     "dense.0.weight",
     .steps = {{BECOME, .name = "gemma-embedding"},
               {DROP_KEYS, .name = "~attention.causal"},
               {RENAME_ENDING, "dense.0.weight", .other = "dense_2.weight"},
               {RENAME_ENDING, "dense.1.weight", .other = "dense_3.weight"},
               {RENAME_ENDING, "norm.weight", .other = "output_norm.weight"},
               {SET_SIZE, "~dense_2_feat_in", "dense_2.weight", 0},
               {SET_SIZE, "~dense_2_feat_out", "dense_2.weight", 1},
               {SET_SIZE, "~dense_3_feat_in", "dense_3.weight", 0},
               {SET_SIZE, "~dense_3_feat_out", "dense_3.weight", 1}}},

    /* Gemma. The first files have no scaling, and give the 1B model Gemma 2's limit. */
    {{"gemma3"},
     .fits = is_ollamas_4b_to_27b,
     .steps = {{DEFAULT_TEXT, "~rope.scaling.type", .other = "linear"},
               {DEFAULT_REAL, "~rope.scaling.factor", .number = 8}}},
    {{"gemma3"},
     .fits = is_ollamas_1b,
     .steps = {{DROP_IF_EQUAL, "~final_logit_softcapping", .number = 30}}},
    {{"gemma3", "gemma-embedding"},
     .fits = is_ollamas_gemma3,
     .steps = {{RENAME_KEY, "~rope.global.freq_base", .other = "~rope.freq_base"},
               {DEFAULT_REAL, "~rope.freq_base", .number = 1e6},
               {DEFAULT_REAL, "~attention.layer_norm_rms_epsilon", .number = 1e-6}}},
    {{"gemma3", "gemma-embedding"}, .steps = {{TRIM_TOKENS, .name = "<image_soft_token>"}}},
    {{"gemma4"},
     .fits = has_gemma4_splitter,
     .steps = {{SET_TEXT, "tokenizer.ggml.model", .other = "gemma4"}}},
    {{"gemma4"},
     .steps = {{RENAME_ENDING, ".ffn_gate_inp.per_expert_scale", .other = ".ffn_down_exps.scale"}}},

    /* Llama's kin. */
    {{"llama"}, .fits = misstates_rope, .steps = {{DROP_KEYS, .name = "~rope.dimension_count"}}},
    {{"llama"}, .fits = is_llama3, .steps = {{NAME_SPLITTER, SPLITTER, .other = "llama-bpe"}}},
    {{"mistral3"},
     .fits = scales_no_rope,
     .steps = {{DROP_KEYS, .name = "~rope.scaling.type"},
               {DROP_KEYS, .name = "~rope.scaling.factor"}}},
    {{"mistral3"},
     .steps = {{RENAME_KEY, "~rope.scaling_beta", .other = "~attention.temperature_scale"},
               {RENAME_KEY, "~rope.scaling.mscale_all_dim",
                .other = "~rope.scaling.yarn_log_multiplier"},
               {DROP_IF_EQUAL, "~rope.scaling.mscale", .number = 1},
               {DROP_KEYS, .name = "~image_token_index"},
               {DROP_KEYS, .name = "~spatial_merge_size"},
               {NAME_SPLITTER, SPLITTER, .other = "tekken"}}},
    {{"mistral3"},
     "~rope.scaling.beta_fast",
     has_original_context,
     .steps = {{DEFAULT_REAL, "~attention.temperature_scale", .number = 0.1},
               {RENAME_KEY, "~rope.scaling.beta_fast", .other = "~rope.scaling.yarn_beta_fast"},
               {RENAME_KEY, "~rope.scaling.beta_slow", .other = "~rope.scaling.yarn_beta_slow"}}},
    {{"granite", "granitemoe"}, .steps = {{ONE_FOR_ALL, .name = "~attention.head_count_kv"}}},

    {{"qwen3vl", "qwen3vlmoe"},
     "~vision.block_count",
     .steps = {{RENAME_KEY, "~rope.mrope_section", .other = "~rope.dimension_sections"},
               {PAD_LIST, "~rope.dimension_sections", .number = 4},
               {SET_LENGTH, "~n_deepstack_layers", .other = "~vision.deepstack_visual_indexes"},
               {SET_SIZE, "~expert_feed_forward_length", "blk.0.ffn_gate_exps.weight", 1},
               {NAME_SPLITTER, SPLITTER, .other = "qwen2"}}},

    /* Hybrids. */
    {{"qwen35", "qwen35moe", "qwen3next"},
     .steps = {{ONE_FOR_ALL, .name = "~attention.head_count_kv"},
               {RENAME_ENDING, ".ssm_dt", .other = ".ssm_dt.bias"},
               {DROP_TENSORS, .name = "mtp.*"}}},
    {{"qwen35", "qwen35moe"}, .steps = {{PAD_LIST, "~rope.dimension_sections", .number = 4}}},
    {{"lfm2", "lfm2moe"},
     "output_norm.weight",
     .steps = {{RENAME_ENDING, "output_norm.weight", .other = "token_embd_norm.weight"},
               {SET_SIZE, "~feed_forward_length", "blk.0.ffn_gate.weight", 1}}},
    {{"lfm2", "lfm2moe"}, .steps = {{NAME_SPLITTER, SPLITTER, .other = "lfm2"}}},
    {{"nemotron_h_moe"},
     .steps = {{SET_SIZE, "~moe_latent_size", "blk.*.ffn_latent_in.weight", 1},
               {RENAME_ENDING, ".ffn_latent_in.weight", .other = ".ffn_latent_down.weight"},
               {RENAME_ENDING, ".ffn_latent_out.weight", .other = ".ffn_latent_up.weight"},
               {DROP_TENSORS, .name = "mtp.*"}}},

    {{"bert"}, .steps = {{FROM_BASE64, .name = "tokenizer.ggml.precompiled_charsmap"}}},

    /* llama.cpp's older vision files. */
    {{TOWER_ARCHITECTURE},
     .fits = swaps_up_and_down,
     .steps = {{RENAME_ENDING, ".ffn_up.weight", .other = ".swapped.weight"},
               {RENAME_ENDING, ".ffn_up.bias", .other = ".swapped.bias"},
               {RENAME_ENDING, ".ffn_down.weight", .other = ".ffn_up.weight"},
               {RENAME_ENDING, ".ffn_down.bias", .other = ".ffn_up.bias"},
               {RENAME_ENDING, ".swapped.weight", .other = ".ffn_down.weight"},
               {RENAME_ENDING, ".swapped.bias", .other = ".ffn_down.bias"}}},

    /* Encoders of images and sound, in the file of the text model. */
    {{"gemma3", "gemma4", "mistral3", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "lfm2",
      "nemotron_h", "nemotron_h_moe"},
     "[av].*",
     .steps = {{DROP_TENSORS, .name = "[av].*"},
               {DROP_TENSORS, .name = "mm.*"},
               {DROP_TENSORS, .name = "model.vision_tower.*"},
               {DROP_KEYS, .name = "~vision.*"},
               {DROP_KEYS, .name = "~audio.*"},
               {DROP_KEYS, .name = "~mm.*"}}},
};

/* Steps on keys */

static QuernStatus become(Gguf *gguf, const char *name, QuernError *err) {
    const Text old = architecture(gguf);
    for (GgufKey *key = gguf->keys; key < gguf->keys + gguf->n_keys; key++) {
        if (!text_starts(text_of(key->name), old) || key->name[old.size] != '.') continue;
        const size_t size = strlen(name) + strlen(key->name + old.size) + 1;
        char *renamed = qn_gguf_alloc(gguf, size);
        if (!renamed) return FAIL_MEMORY(err);
        snprintf(renamed, size, "%s%s", name, key->name + old.size);
        key->name = renamed;
    }
    TRY(qn_gguf_reindex(gguf, err));
    return qn_gguf_set_string(gguf, ARCHITECTURE, name, err);
}

static QuernStatus copy_key(Gguf *gguf, GgufKey key, const char *name, QuernError *err) {
    key.name = name;
    return qn_gguf_set(gguf, key, err);
}

static QuernStatus move_key(Gguf *gguf, const GgufKey *key, const Step *step, QuernError *err) {
    char whole[NAME_SIZE];
    const char *name = spell(whole, gguf, step->other);
    const GgufKey first = *key, *there = qn_gguf_key(gguf, name);
    if (!there != (step->action == RENAME_KEY)) return QUERN_OK;
    if (there)
        TRY(copy_key(gguf, *there, first.name, err));
    else
        qn_gguf_remove(gguf, first.name);
    return copy_key(gguf, first, name, err);
}

static QuernStatus default_text(Gguf *gguf, const char *name, const char *text, QuernError *err) {
    const bool unset = says(gguf, name, "") || says(gguf, name, "default");
    return unset ? qn_gguf_set_string(gguf, name, text, err) : QUERN_OK;
}

static QuernStatus drop_keys(Gguf *gguf, const char *pattern, QuernError *err) {
    for (size_t i = 0; i < gguf->n_keys; i++)
        if (!fnmatch(pattern, gguf->keys[i].name, 0)) gguf->keys[i].name = "";
    return qn_gguf_reindex(gguf, err);
}

static QuernStatus one_for_all(Gguf *gguf, const GgufKey *key, QuernError *err) {
    int64_t all = 0, value;
    for (size_t i = 0; key->is_array && i < key->count; i++) {
        if (!qn_gguf_int(key, i, &value) || (value && all && value != all)) return QUERN_OK;
        if (value) all = value;
    }
    return all > 0 && all <= UINT32_MAX ? qn_gguf_set_u32(gguf, key->name, all, err) : QUERN_OK;
}

static QuernStatus pad_list(Gguf *gguf, GgufKey key, size_t count, QuernError *err) {
    if (!key.is_array || key.count >= count || key.type == GGUF_STRING) return QUERN_OK;
    const size_t size = qn_gguf_types[key.type].size;
    void *padded = qn_gguf_alloc(gguf, count * size);
    if (!padded) return FAIL_MEMORY(err);
    memset(padded, 0, count * size);
    if (key.count) memcpy(padded, key.data, key.count * size);
    key.data = padded;
    key.count = count;
    return qn_gguf_adopt(gguf, key, err);
}

static QuernStatus from_base64(Gguf *gguf, const GgufKey *key, QuernError *err) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    if (key->type != GGUF_STRING || !key->is_array) return QUERN_OK;
    uint8_t *bytes = qn_gguf_alloc(gguf, key->count);
    if (!bytes) return FAIL_MEMORY(err);
    size_t size = 0;
    unsigned pending = 0, n_pending = 0;
    for (size_t i = 0; i < key->count && !text_equal(text_at_key(key, i), TEXT("=")); i++) {
        const Text text = text_at_key(key, i);
        const char *digit = text.size == 1 ? memchr(digits, *text.data, sizeof(digits) - 1) : NULL;
        if (!digit)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: not a list of base64 digits", key->name);
        pending = (pending & 0xff) << 6 | (unsigned)(digit - digits);
        n_pending += 6;
        if (n_pending < 8) continue;
        n_pending -= 8;
        bytes[size++] = (uint8_t)(pending >> n_pending);
    }
    return qn_gguf_adopt(gguf, (GgufKey){key->name, GGUF_U8, true, size, bytes}, err);
}

static void trim_tokens(Gguf *gguf, const char *last) {
    static const char *const lists[] = {TOKENS, "tokenizer.ggml.scores",
                                        "tokenizer.ggml.token_type"};
    const GgufTensor *embeddings = qn_gguf_tensor(gguf, "token_embd.weight");
    const size_t rows = embeddings ? embeddings->dims[1] : 0;
    if (!rows || !text_equal(text_at_key(find(gguf, TOKENS), rows), text_of(last))) return;
    for (size_t i = 0; i < COUNT(lists); i++) {
        const GgufKey *key = find(gguf, lists[i]);
        if (key && key->count == rows + 1) gguf->keys[key - gguf->keys].count = rows;
    }
}

/* Steps on tensors */

/* An ending with no dot before it is a whole name. */
static QuernStatus rename_ending(Gguf *gguf, const Step *step, QuernError *err) {
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        GgufTensor *t = &gguf->tensors[i];
        if (!text_ends(text_of(t->name), text_of(step->name))) continue;
        const size_t kept = strlen(t->name) - strlen(step->name), size = strlen(step->other) + 1;
        if ((*step->name == '.' || !kept) && kept + size <= sizeof(t->name))
            memcpy(t->name + kept, step->other, size);
    }
    return qn_gguf_reindex(gguf, err);
}

static QuernStatus drop_tensors(Gguf *gguf, const char *pattern, QuernError *err) {
    for (size_t i = 0; i < gguf->n_tensors; i++)
        if (!fnmatch(pattern, gguf->tensors[i].name, 0)) *gguf->tensors[i].name = '\0';
    return qn_gguf_reindex(gguf, err);
}

static QuernStatus refuse(const Gguf *gguf, const Step *step, QuernError *err) {
    const GgufTensor *t = find_tensor(gguf, step->name);
    if (!t) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: %s, which is not supported", t->name,
                 step->other);
    qn_error_hint(err, "fetch the model again, or convert its checkpoint with quern-convert");
    return QUERN_ERR_UNSUPPORTED;
}

static QuernStatus take_step(Gguf *gguf, const Step *step, QuernError *err) {
    char whole[NAME_SIZE];
    const char *name = spell(whole, gguf, step->name);
    const GgufKey *key = qn_gguf_key(gguf, name);
    switch (step->action) {
    case BECOME: return become(gguf, name, err);
    case RENAME_KEY:
    case SWAP_KEYS: return key ? move_key(gguf, key, step, err) : QUERN_OK;
    case DROP_KEYS: return drop_keys(gguf, name, err);
    case DROP_IF_EQUAL:
        return number_at(gguf, name) == step->number ? drop_keys(gguf, name, err) : QUERN_OK;
    case NAME_SPLITTER:
        if (!says(gguf, "tokenizer.ggml.model", "gpt2") || find(gguf, "tokenizer.quern.version"))
            break;
        return default_text(gguf, name, step->other, err);
    case DEFAULT_TEXT: return default_text(gguf, name, step->other, err);
    case SET_TEXT: return qn_gguf_set_string(gguf, name, step->other, err);
    case SET_COUNT: return qn_gguf_set_u32(gguf, name, (uint32_t)step->number, err);
    case SET_SIZE: {
        const GgufTensor *t = find_tensor(gguf, step->other);
        return t ? qn_gguf_set_u32(gguf, name, t->dims[(int)step->number], err) : QUERN_OK;
    }
    case SET_LENGTH: {
        const GgufKey *list = find(gguf, step->other);
        return list ? qn_gguf_set_u32(gguf, name, list->count, err) : QUERN_OK;
    }
    case DEFAULT_REAL:
        return key ? QUERN_OK : qn_gguf_set_f32(gguf, name, (float)step->number, err);
    case ONE_FOR_ALL: return key ? one_for_all(gguf, key, err) : QUERN_OK;
    case PAD_LIST: return key ? pad_list(gguf, *key, (size_t)step->number, err) : QUERN_OK;
    case FROM_BASE64: return key ? from_base64(gguf, key, err) : QUERN_OK;
    case TRIM_TOKENS: trim_tokens(gguf, name); break;
    case RENAME_ENDING: return rename_ending(gguf, step, err);
    case DROP_TENSORS: return drop_tensors(gguf, name, err);
    case REFUSE: return refuse(gguf, step, err);
    }
    return QUERN_OK;
}

static bool has_layout(const Gguf *gguf, const Layout *layout) {
    bool named = false;
    for (int i = 0; i < MAX_NAMES && layout->architectures[i]; i++)
        named |= says(gguf, ARCHITECTURE, layout->architectures[i]);
    if (!named || (layout->fits && !layout->fits(gguf))) return false;
    return !layout->mark || find(gguf, layout->mark) || find_tensor(gguf, layout->mark);
}

QuernStatus qn_gguf_standardize(Gguf *gguf, size_t *n_dropped, QuernError *err) {
    const size_t n_tensors = gguf->n_tensors;
    const bool is_model = !find(gguf, "general.type") || says(gguf, "general.type", "model") ||
                          qn_is_vision_file(gguf);
    for (const Layout *layout = layouts; is_model && layout < layouts + COUNT(layouts); layout++) {
        if (!has_layout(gguf, layout)) continue;
        for (int i = 0; i < MAX_STEPS && layout->steps[i].action; i++)
            TRY(take_step(gguf, &layout->steps[i], err));
    }
    if (n_dropped) *n_dropped = n_tensors - gguf->n_tensors;
    return QUERN_OK;
}
