/* Reading and writing recipe files:
 * {"recipe_version": 1, "preset": "Q4_K_M", "tensors": {"blk.0.attn_q.weight": "q4_K", ...}} */
#include <stdlib.h>
#include <string.h>

#include "base/output.h"
#include "format/json.h"
#include "recipe/recipe.h"

enum { RECIPE_VERSION = 1 };

typedef struct RecipeReader {
    const Gguf *model;
    const WeightType **listed;
    const Preset *preset;
    size_t n_foreign;
} RecipeReader;

static void list_type(RecipeReader *r, const char *name, const WeightType *type) {
    const GgufTensor *ours = qn_gguf_tensor(r->model, name);
    if (ours)
        r->listed[ours - r->model->tensors] = type;
    else
        r->n_foreign++;
}

static QuernStatus read_gguf(RecipeReader *r, const char *path, QuernError *err) {
    Gguf other;
    int64_t id;
    TRY(qn_gguf_open(&other, path, err));
    for (size_t i = 0; i < other.n_tensors; i++) {
        const GgufTensor *t = &other.tensors[i];
        if (qn_tensor_role(t) != QUANT_NEVER) list_type(r, t->name, t->type);
    }
    if (qn_gguf_int(qn_gguf_key(&other, "general.file_type"), 0, &id) && id == (int)id)
        r->preset = qn_preset((int)id);
    qn_gguf_close(&other);
    return QUERN_OK;
}

/* Empty for anything but a string without zeros. */
static const char *word(const json_t *json) {
    const char *text = json_string_value(json);
    return text && strlen(text) == json_string_length(json) ? text : "";
}

static QuernStatus take_json(RecipeReader *r, const json_t *json, const char *path,
                             QuernError *err) {
    int64_t version;
    json_t *tensors = json_object_get(json, "tensors");
    const json_t *preset = json_object_get(json, "preset");
    if (!qn_json_int(json_object_get(json, "recipe_version"), &version))
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: is not a recipe: it has no number in recipe_version", path);
    if (version != RECIPE_VERSION)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: recipe_version is %lld, and quern reads %d",
                    path, (long long)version, RECIPE_VERSION);
    if (!json_is_object(tensors))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: 'tensors' is not an object", path);
    if (preset && !json_is_null(preset)) {
        r->preset = qn_preset_named(word(preset));
        if (!r->preset)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: there is no preset '%.200s'", path,
                        word(preset));
    }
    const char *name;
    const json_t *value;
    json_object_foreach(tensors, name, value) {
        const WeightType *type = qn_type_named(word(value));
        if (!type)
            return FAIL(err, QUERN_ERR_FORMAT, "%s: tensor %.200s: there is no type '%.200s'", path,
                        name, word(value));
        list_type(r, name, type);
    }
    return QUERN_OK;
}

static QuernStatus read_json(RecipeReader *r, Text text, const char *path, QuernError *err) {
    json_t *json;
    TRY(qn_json_parse(&json, text.data, text.size, path, err));
    const QuernStatus status = take_json(r, json, path, err);
    json_decref(json);
    return status;
}

QuernStatus qn_recipe_read(const char *path, Text json, const Gguf *model,
                           const WeightType **listed, const Preset **preset, size_t *n_foreign,
                           QuernError *err) {
    for (size_t i = 0; i < model->n_tensors; i++) listed[i] = NULL;
    RecipeReader r = {.model = model, .listed = listed};
    const QuernStatus status =
        json.data ? read_json(&r, json, path, err) : read_gguf(&r, path, err);
    *preset = r.preset;
    *n_foreign = r.n_foreign;
    return status;
}

QuernStatus qn_recipe_write(OutputFile *file, const Gguf *model, const WeightType *const *types,
                            const Preset *preset, QuernError *err) {
    json_t *tensors = json_object();
    for (size_t i = 0; tensors && i < model->n_tensors; i++) {
        const GgufTensor *t = &model->tensors[i];
        if (qn_tensor_role(t) == QUANT_NEVER) continue;
        if (!json_object_set_new(tensors, t->name, json_string(types[i]->name))) continue;
        json_decref(tensors);
        return FAIL(err, QUERN_ERR_FORMAT, "tensor %s: its name cannot be put in JSON", t->name);
    }
    json_t *json = json_pack("{si ss? so}", "recipe_version", RECIPE_VERSION, "preset",
                             preset ? preset->name : NULL, "tensors", tensors);
    char *text = json ? json_dumps(json, JSON_INDENT(2) | JSON_ENSURE_ASCII) : NULL;
    json_decref(json);
    if (!text) return FAIL_MEMORY(err);
    const size_t size = strlen(text);
    text[size] = '\n';
    const QuernStatus status = qn_output_write(file, text, size + 1, err);
    free(text);
    return status;
}
