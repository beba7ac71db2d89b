/* What Gemma 4's two towers share. */
#include "model/tower.h"

/* The table for x comes first. */
void qn_gemma4_position(const Hyper *h, const float *table, Patch patch, float *row) {
    const float *x = table + (size_t)patch.x * h->width;
    const float *y = table + ((size_t)h->tower.n_places + patch.y) * h->width;
    for (int i = 0; i < h->width; i++) row[i] = x[i] + y[i];
}

ValueId qn_gemma4_project(Builder *b) {
    Linear op = {.in = qn_graph_input(b->g, b->h->width), .parts = {qn_part(b, PROJECTOR)}};
    op.norm = qn_plain_norm(b, b->h->width, b->h->epsilon);
    return qn_linear(b->g, "rows", op);
}

static const Param params[] = {
    /* llama.cpp needs the key, though tiles have any size. */
    {PARAM(tower.side), "vision.image_size", NULL, 224, 0, 1 << 16, KEY_USUAL},
    {PARAM(tower.patch), "vision.patch_size", VISION("patch_size"), 16, 1, MAX_PATCH_SIDE,
     KEY_USUAL},
    {PARAM(tower.merge), "vision.projector.scale_factor", VISION("pooling_kernel_size"), 3, 1, 64},
    {PARAM(tower.n_places), NULL, VISION("position_embedding_size|") VISION("mm_posemb_size"), 1, 1,
     MAX_WIDTH},
    {PARAM(epsilon), "vision.attention.layer_norm_epsilon", VISION("rms_norm_eps"), 1e-6, 0, 1,
     KEY_USUAL},
    {PARAM(tower.n_rows), "quern.max_soft_tokens", PROCESSOR("max_soft_tokens"), 280, 1, 1 << 16},
    {PARAM(tower.resample), "quern.resample", PROCESSOR("resample"), PILLOW_BICUBIC, PILLOW_LANCZOS,
     PILLOW_BICUBIC},
    {PARAM(tower.normalizes), NULL, PROCESSOR("do_normalize"), false},
    {PARAM(tower.processor_patch), NULL, PROCESSOR("patch_size"), 16, 1, MAX_PATCH_SIDE},
    {PARAM(tower.processor_merge), NULL, PROCESSOR("pooling_kernel_size"), 3, 1, 64},
    {0},
};

static const TensorRow tensors[] = {
    {PROJECTOR, "mm.input_projection",
     "embed_vision.embedding_projection|embed_vision.multimodal_embedder.embedding_projection",
     MATRIX(width, tower.out_width)},
    {0},
};

static QuernStatus convert(Hyper *h, QuernError *err) {
    return qn_check_patches(h, "pooling_kernel_size", err);
}

static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    const GgufTensor *table = qn_gguf_tensor(gguf, "v.position_embd.weight");
    (void)err;
    if (table) h->tower.n_places = (int)MAX(MIN(table->dims[1], MAX_WIDTH), 1);
    return QUERN_OK;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    const int64_t unit = (int64_t)h->tower.patch * h->tower.merge;
    if (h->tower.n_rows * unit * unit > MAX_IMAGE_PIXELS)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "max_soft_tokens: %d squares of %d pixels a side are too large a picture",
                    h->tower.n_rows, (int)unit);
    h->tower.max_pixels = (int)(h->tower.n_rows * unit * unit);
    return QUERN_OK;
}

const Trait qn_gemma4_pictures = {
    .params = params, .tensors = tensors, .convert = convert, .inspect = inspect, .settle = settle};

int64_t qn_by_pixel(const Hyper *h, int64_t index) {
    const int64_t area = (int64_t)h->tower.patch * h->tower.patch;
    const int64_t within = index % h->tower.patch_width;
    return index - within + within % area * h->tower.colours + within / area;
}
