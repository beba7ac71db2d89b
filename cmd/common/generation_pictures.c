/* --image: the files of a prompt's pictures, and the tower that reads them. */
#include <stdlib.h>
#include <unistd.h>

#include "cli/llama.h"
#include "common/generation.h"
#include "common/vision.h"
#include "graph/devices.h"

static const GenerationFlags *const flags = &generation_flags;

/* Lists */

Pictures pictures_in(const PictureList *list) {
    return (Pictures){(const Picture *)list->each.data, BUFFER_COUNT(list->each, Picture)};
}

void pictures_keep(PictureList *list, size_t count) {
    const Pictures all = pictures_in(list);
    for (size_t i = count; i < all.count; i++) {
        free((char *)all.each[i].file.data);
        free((char *)all.each[i].name);
    }
    list->each.size = MIN(count, all.count) * sizeof(Picture);
    if (list->each.size) return;
    free(list->each.data);
    *list = (PictureList){0};
}

/* The tower */

/* The model's, which is needed before it loads. */
static int32_t n_embeddings(const Generator *g) {
    if (g->model) return quern_model_vocab_size(g->model);
    const GgufTensor *table = qn_gguf_tensor(qn_source_gguf(g->source), "token_embd.weight");
    return table ? (int32_t)MIN(table->dims[1], INT32_MAX) : 0;
}

static QuernStatus open_tower_source(Generator *g, QuernError *err) {
    if (!g->tower.source) TRY(find_tower(&g->tower.source, g->path, err));
    return g->tower.source ? QUERN_OK : lacks_tower(g->path, err);
}

static QuernStatus check_passes(const Generator *g, const VisionInfo *tower, QuernError *err) {
    const int32_t rows = qn_joined_rows(tower);
    if (!g->ctx || !joins_matter(qn_context_graph(g->ctx))) return QUERN_OK;
    const Capacity *capacity = qn_context_capacity(g->ctx);
    if (MIN(rows, g->length) <= capacity->rows) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT, "a picture takes up to %d rows of one pass, which has %d",
                 rows, capacity->rows);
    qn_error_hint(err, "give --image-max-tokens %d", rows);
    return QUERN_ERR_ARGUMENT;
}

/* Reads the tower's settings, but none of its weights. */
static QuernStatus describe_tower(Generator *g, QuernError *err) {
    if (g->tower.layout.syntax) return QUERN_OK;
    TRY(open_tower_source(g, err));
    const VisionParams params = vision_params();
    VisionInfo info;
    TRY(qn_vision_describe(&info, g->tower.source, &params, err));
    PictureLayout layout;
    TRY(qn_layout_init(&layout, &info, g->vocab, n_embeddings(g), err));
    TRY(check_passes(g, &info, err));
    g->tower.layout = layout;
    g->tower.info = info;
    warn_of_idle_bounds(&info.tiling);
    return generator_protect_model(g, g->tower.source, err);
}

void generator_allow_pictures(Generator *g) {
    enum { USUAL_JOINED_ROWS = 280 }; /* Gemma 4's, and more than Gemma 3's */
    qn_model_set_aside(g->model, g->tower.info.bytes);
    if (!joins_matter(qn_model_graph(g->model))) return;
    if (g->tower.layout.syntax) {
        qn_allow_joins(&g->engine.context, qn_joined_rows(&g->tower.info));
        if (g->logits_file) qn_model_allow_wanted(g->model, qn_joined_rows(&g->tower.info));
    } else if ((g->converses || flags->prompts_file) && may_have_tower(g->path)) {
        qn_allow_joins(&g->engine.context, MAX(USUAL_JOINED_ROWS, vision_params().max_rows));
    }
}

QuernStatus generator_load_tower(Generator *g, QuernError *err) {
    LazyTower *t = &g->tower;
    if (t->tiles || !t->layout.syntax) return QUERN_OK;
    if (!t->vision) {
        VisionParams params = vision_params();
        DeviceInfo device;
        TRY(settle_device(&params.model, &device, err));
        TRY(open_tower_source(g, err));
        Source *source = t->source;
        t->source = NULL;
        TRY(qn_vision_open(&t->vision, source, &params, g->ctx, err));
        const char *notice = qn_model_placement(qn_vision_model(t->vision))->notice;
        if (*notice) report_warning("vision tower: %s", notice);
    }
    const bool reads_again = g->converses || g->shift.on || flags->prompts_file;
    return qn_tiles_new(&t->tiles, t->vision, reads_again ? USUAL_KEPT_ROW_BYTES : 0, err);
}

void generator_unload_tower(Generator *g) {
    qn_tiles_free(g->tower.tiles);
    qn_vision_close(g->tower.vision);
    g->tower.tiles = NULL;
    g->tower.vision = NULL;
}

/* Files */

/* If it succeeds, the list owns the bytes and the name. */
static QuernStatus append(Generator *g, PictureList *list, Bytes bytes, char *name,
                          QuernError *err) {
    if (!name || !buffer_room(&list->each, sizeof(Picture))) return FAIL_MEMORY(err);
    Picture *picture = (Picture *)(list->each.data + list->each.size);
    *picture = (Picture){.file = {bytes.bytes, bytes.size}, .name = name};
    TRY(qn_picture_check(picture->file, name, err));
    TRY(describe_tower(g, err));
    TRY(qn_picture_init(picture, picture->file, name, &g->tower.layout.tiling, err));
    list->each.size += sizeof(*picture);
    return QUERN_OK;
}

QuernStatus generator_add_picture(Generator *g, PictureList *list, const char *path,
                                  QuernError *err) {
    TextInput input;
    Bytes bytes = {0};
    TRY(input_open_raw(&input, path, err));
    char *name = strdup(input.name);
    QuernStatus status = input_read_bytes(&input, MAX_IMAGE_BYTES, &bytes.bytes, &bytes.size, err);
    input_close(&input);
    if (!status && !g->model) status = generator_protect(g, &input.id, 1, err);
    if (!status) status = append(g, list, bytes, name, err);
    if (!status) return QUERN_OK;
    free(bytes.bytes);
    free(name);
    return status;
}

/* llama.cpp parts several names with commas. */
static QuernStatus add_listed(Generator *g, const char *list, QuernError *err) {
    if (!strchr(list, ',') || !access(list, F_OK))
        return generator_add_picture(g, &g->pictures, list, err);
    for (Text name; next_word(&list, ',', &name);) {
        char path[PATH_MAX];
        if (!name.size || text_equal(name, TEXT("-")))
            return FAIL(err, QUERN_ERR_ARGUMENT, "--image: a name in a list cannot be empty or -");
        TRY(qn_path(path, err, "%.*s", (int)name.size, name.data));
        TRY(generator_add_picture(g, &g->pictures, path, err));
    }
    return QUERN_OK;
}

QuernStatus generator_read_pictures(Generator *g, QuernError *err) {
    if (flags->images.count && g->converses && !g->chat)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "--image: a conversation with pictures needs a chat template");
    if (!flags->images.count && !g->converses && !flags->prompts_file && option_typed("--mmproj"))
        report_warning("--mmproj: no effect without --image");
    for (size_t i = 0; i < flags->images.count; i++)
        TRY(add_listed(g, flags->images.items[i], err));
    return QUERN_OK;
}

json_t *message_with_pictures(json_t *text, size_t n_pictures) {
    if (!n_pictures) return json_pack("{ss so}", "role", "user", "content", text);
    json_t *parts = json_array();
    while (n_pictures--) list_add(&parts, json_pack("{ss}", "type", "image"));
    if (json_string_length(text))
        list_add(&parts, json_pack("{ss sO}", "type", "text", "text", text));
    json_decref(text);
    return json_pack("{ss so}", "role", "user", "content", parts);
}
