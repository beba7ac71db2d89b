/* What all vision towers share: their keys, and their processors' settings. */
#include "model/tower.h"

#include "format/json.h"
#include "model/source/maker.h"

enum { MAX_TILE_SIDE = 1 << 13, COLOURS = 3 };

static const Param params[] = {
    {PARAM(tower.is_present), "has_vision_encoder", NULL, true, .need = KEY_USUAL},
    {PARAM(n_layers), "vision.block_count", VISION("num_hidden_layers"), 0, 1, MAX_LAYERS,
     KEY_REQUIRED},
    {PARAM(width), "vision.embedding_length", VISION("hidden_size"), 0, 1, MAX_WIDTH, KEY_REQUIRED},
    {PARAM(ffn_width), "vision.feed_forward_length", VISION("intermediate_size"), 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(n_heads), "vision.attention.head_count", VISION("num_attention_heads"), 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(epsilon), "vision.attention.layer_norm_epsilon", VISION("layer_norm_eps"), 0, 0, 1,
     KEY_REQUIRED},
    {PARAM(tower.side), "vision.image_size", VISION("image_size"), 0, 1, MAX_TILE_SIDE,
     KEY_REQUIRED},
    {PARAM(tower.patch), "vision.patch_size", VISION("patch_size"), 0, 1, MAX_PATCH_SIDE,
     KEY_REQUIRED},
    {PARAM(tower.out_width), "vision.projection_dim", "text_config.hidden_size", 0, 1, MAX_WIDTH,
     KEY_REQUIRED},
    {PARAM(tower.colours), NULL, VISION("num_channels"), COLOURS, COLOURS, COLOURS},

    {PARAM(tower.mean), "vision.image_mean", PROCESSOR("image_mean"), 0.5, -1e3, 1e3, KEY_USUAL,
     .length = COLOURS},
    {PARAM(tower.std), "vision.image_std", PROCESSOR("image_std"), 0.5, 1e-6, 1e3, KEY_USUAL,
     .length = COLOURS},
    {PARAM(tower.normalizes), NULL, PROCESSOR("do_normalize"), true},
    {ONLY(BOOL), NULL, PROCESSOR("do_resize"), 1, 1, 1},
    {ONLY(BOOL), NULL, PROCESSOR("do_rescale"), 1, 1, 1},
    {ONLY(REAL), NULL, PROCESSOR("rescale_factor"), 0, 0.99999 / 255, 1.00001 / 255},

    /* llama.cpp has no keys for these. */
    {PARAM(tower.version), "quern.version", NULL, 1, 1, 1, KEY_USUAL},
    {PARAM(tower.resample), "quern.resample", PROCESSOR("resample"), PILLOW_BILINEAR,
     PILLOW_LANCZOS, PILLOW_BICUBIC},
    {0},
};

static QuernStatus convert(Hyper *h, QuernError *err) {
    (void)err;
    for (int i = 0; !h->tower.normalizes && i < COLOURS; i++) {
        h->tower.mean[i] = 0;
        h->tower.std[i] = 1;
    }
    return QUERN_OK;
}

const Trait qn_tower = {.params = params, .convert = convert};

static QuernStatus settle_tiles(Hyper *h, QuernError *err) {
    const Tower *tower = h->family->tower;
    const int merge = h->tower.merge, per_side = h->tower.side / h->tower.patch;
    const bool is_fixed = tower->rule == TILING_SQUARE || tower->rule == TILING_GRID;
    if (is_fixed && (!per_side || per_side % merge))
        return FAIL(err, QUERN_ERR_FORMAT, "a tile's %d patches a side are not blocks of %d",
                    per_side, merge);
    if (is_fixed) h->tower.n_positions = per_side * per_side;

    const int n_joined = tower->averages ? 1 : merge * merge;
    if (h->width > MAX_WIDTH / n_joined)
        return FAIL(err, QUERN_ERR_FORMAT, "%d patches of %d values are wider than %d", n_joined,
                    h->width, MAX_WIDTH);
    h->tower.two = 2;
    h->tower.block_width = n_joined * h->width;
    h->tower.patch_width = COLOURS * h->tower.patch * h->tower.patch;
    return QUERN_OK;
}

const Trait qn_tiles = {.settle = settle_tiles};

ValueId qn_embed_patches(Builder *b, WeightId kernel) {
    const ValueId pixels = qn_graph_input(b->g, b->h->tower.patch_width);
    const ValueId positions = qn_graph_input(b->g, b->h->width);
    const LinearPart part = {.weight = kernel, .bias = qn_weight(b, PATCH_BIAS)};
    return qn_linear(b->g, "embeddings",
                     (Linear){.in = pixels, .parts = {part}, .residual = positions});
}

static const Param layer_params[] = {
    {PARAM(tower.uses_gelu), "use_gelu", NULL, true, .need = KEY_USUAL},
    {ONLY(BOOL), "use_silu", NULL, 0, 0, 0},
    {ONLY(CHOICE), NULL, VISION("hidden_act|") VISION("hidden_activation"),
     .choices = "gelu_pytorch_tanh|gelu_new"},
    {0},
};

static QuernStatus settle_layers(Hyper *h, QuernError *err) {
    if (!h->tower.uses_gelu)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "clip.use_gelu: false is not supported");
    return qn_settle_heads(h, err);
}

const Trait qn_tower_layers = {.params = layer_params, .settle = settle_layers};

static const Param rope_params[] = {
    {ONLY(CHOICE), NULL, VISION("rope_parameters.rope_type|") VISION("rope_parameters.type"),
     .choices = "default|axial"},
    {ONLY(GIVEN), NULL, VISION("rope_scaling")},
    {0},
};

const Trait qn_axial_rope = {.params = rope_params};

static QuernStatus check_same(const char *name, int value, int wanted, QuernError *err) {
    if (value == wanted) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, PROCESSOR("%s: is %d, and the tower takes %d"), name, value,
                wanted);
}

QuernStatus qn_check_patches(const Hyper *h, const char *merge_name, QuernError *err) {
    TRY(check_same("patch_size", h->tower.processor_patch, h->tower.patch, err));
    return check_same(merge_name, h->tower.processor_merge, h->tower.merge, err);
}

QuernStatus qn_check_tile_side(const Hyper *h, const char *name, int side, QuernError *err) {
    if (side == h->tower.side) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                PROCESSOR("%s: %d is not supported, only the tower's image_size of %d"), name, side,
                h->tower.side);
}

Tiling qn_tower_tiling(const Hyper *h) {
    static const Filter filters[] = {[PILLOW_LANCZOS] = FILTER_LANCZOS,
                                     [PILLOW_BILINEAR] = FILTER_BILINEAR,
                                     [PILLOW_BICUBIC] = FILTER_BICUBIC};
    Tiling tiling = {.rule = h->family->tower->rule,
                     .filter = filters[h->tower.resample],
                     .side = h->tower.side,
                     .longest_edge = h->tower.longest_edge,
                     .no_splitting = h->tower.longest_edge && !h->tower.splits,
                     .unit = h->tower.patch * h->tower.merge,
                     .min_pixels = h->tower.min_pixels,
                     .max_pixels = h->tower.max_pixels};
    memcpy(tiling.mean, h->tower.mean, sizeof(tiling.mean));
    memcpy(tiling.std, h->tower.std, sizeof(tiling.std));
    return tiling;
}

/* Checkpoints */

bool qn_checkpoint_has_tower(const char *path) {
    json_t *config;
    if (qn_json_load_optional(&config, path, "config.json", NULL)) return false;
    const bool found = json_is_object(json_object_get(config, "vision_config"));
    json_decref(config);
    return found;
}

/* One number stands for all colours. */
static QuernStatus list_colours(json_t *settings, const char *name, QuernError *err) {
    json_t *value = qn_config_get(settings, name);
    if (!value || json_array_size(value) == COLOURS) return QUERN_OK;
    if (json_array_size(value) == 1) value = json_array_get(value, 0);
    if (!json_is_number(value))
        return FAIL(err, QUERN_ERR_FORMAT, PROCESSOR("%s: not a number for each colour"), name);
    return json_object_set_new(settings, name, json_pack("[OOO]", value, value, value))
               ? FAIL_MEMORY(err)
               : QUERN_OK;
}

/* As in transformers, settings inside processor_config.json come before a file of their own. */
static QuernStatus load_processor(json_t **settings, Source *source, QuernError *err) {
    json_t *whole;
    TRY(qn_source_json(source, "processor_config.json", &whole, err));
    *settings = json_incref(qn_config_get(whole, "image_processor"));
    json_decref(whole);
    if (!*settings) TRY(qn_source_json(source, "preprocessor_config.json", settings, err));
    if (json_is_object(*settings)) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_FORMAT, "%s: has no settings of an image processor", source->name);
    qn_error_hint(err, "copy preprocessor_config.json from the model that it was made from");
    return QUERN_ERR_FORMAT;
}

QuernStatus qn_gather_processor(json_t *config, Source *source, QuernError *err) {
    json_t *settings = NULL;
    QuernStatus status = load_processor(&settings, source, err);
    if (!status) status = list_colours(settings, "image_mean", err);
    if (!status) status = list_colours(settings, "image_std", err);
    if (!status && json_object_set(config, "image_processor", settings)) status = FAIL_MEMORY(err);
    json_decref(settings);
    return status;
}

/* Files */

bool qn_is_audio_tensor(const char *name) {
    return text_starts(text_of(name), TEXT("a.")) || text_starts(text_of(name), TEXT("mm.a."));
}

QuernStatus qn_tower_hyper(Hyper *h, const Gguf *gguf, QuernError *err) {
    if (!qn_is_vision_file(gguf)) {
        qn_error_set(err, QUERN_ERR_FORMAT, "is not a vision file");
        qn_error_hint(err,
                      "those are mostly named mmproj-*.gguf; quern-convert --mmproj writes one");
        return QUERN_ERR_FORMAT;
    }
    int64_t sees;
    if (!qn_gguf_int(qn_gguf_key(gguf, "clip.has_vision_encoder"), 0, &sees) || !sees)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "has no vision encoder");

    /* A file that also hears has a projector for each sense. */
    Text name;
    if (!qn_gguf_text(qn_gguf_key(gguf, PROJECTOR_KEY), 0, &name) &&
        !qn_gguf_text(qn_gguf_key(gguf, "clip.vision.projector_type"), 0, &name))
        return FAIL(err, QUERN_ERR_FORMAT, PROJECTOR_KEY ": the key is missing");
    const Family *family;
    TRY(qn_tower_named(&family, name, err));
    return qn_hyper_of_family(h, family, gguf, err);
}

QuernStatus qn_tower_graphs(const Source *source, const Hyper *h, Graph *encoder, Graph *projector,
                            QuernError *err) {
    TRY(qn_build_graph(source, h, NULL, encoder, err));
    return qn_build_graph_by(h->family->tower->project, source, h, NULL, projector, err);
}
