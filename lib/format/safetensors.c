/* A safetensors file is a u64 length, that many bytes of JSON, and the tensors' data. */
#include "format/safetensors.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/json.h"
#include "format/sniff.h"

static const struct {
    const char *dtype;
    TypeId id;
} usable_types[] = {{"F32", TYPE_F32}, {"F16", TYPE_F16}, {"BF16", TYPE_BF16}};

/* The bytes that follow a file's header. */
typedef struct Payload {
    const uint8_t *data;
    size_t size, file_size;
} Payload;

static bool read_size(const json_t *array, size_t i, int64_t *value) {
    return qn_json_int(json_array_get(array, i), value) && *value >= 0;
}

static QuernStatus read_shape(SafeTensor *t, const json_t *shape, size_t *n_values,
                              QuernError *err) {
    if (!json_is_array(shape) || json_array_size(shape) > SAFE_MAX_DIMS)
        return FAIL(err, QUERN_ERR_FORMAT, "tensor '%.200s' needs a shape of at most %d dimensions",
                    t->name, SAFE_MAX_DIMS);
    t->n_dims = (int)json_array_size(shape);
    *n_values = 1;
    for (int d = 0; d < t->n_dims; d++)
        if (!read_size(shape, d, &t->shape[d]) || !checked_mul(*n_values, t->shape[d], n_values))
            return FAIL(err, QUERN_ERR_FORMAT, "tensor '%.200s' has an impossible shape", t->name);
    return QUERN_OK;
}

static QuernStatus read_entry(SafeTensor *t, const json_t *entry, Payload payload,
                              QuernError *err) {
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t start, end;
    if (!dtype || json_array_size(offsets) != 2 || !read_size(offsets, 0, &start) ||
        !read_size(offsets, 1, &end) || end < start)
        return FAIL(err, QUERN_ERR_FORMAT, "tensor '%.200s' lacks a valid dtype or data_offsets",
                    t->name);
    if ((size_t)end > payload.size) {
        qn_error_set(err, QUERN_ERR_FORMAT,
                     "incomplete: it has %zu bytes, but tensor '%.200s' needs at least %zu",
                     payload.file_size, t->name, (size_t)(payload.file_size - payload.size + end));
        qn_error_hint(err, "download or copy it again");
        return QUERN_ERR_FORMAT;
    }
    t->data = payload.data + start;
    t->size = end - start;
    snprintf(t->dtype, sizeof(t->dtype), "%s", dtype);
    for (size_t i = 0; i < COUNT(usable_types); i++)
        if (!strcmp(dtype, usable_types[i].dtype)) t->type = qn_type(usable_types[i].id);

    size_t n_values, size;
    TRY(read_shape(t, json_object_get(entry, "shape"), &n_values, err));
    if (t->type && (!checked_mul(n_values, t->type->block_bytes, &size) || size != t->size))
        return FAIL(err, QUERN_ERR_FORMAT, "tensor '%.200s' has %zu bytes for %zu values of %s",
                    t->name, t->size, n_values, dtype);
    return QUERN_OK;
}

static QuernStatus add_tensors(Safetensors *set, json_t *header, const json_t *wanted,
                               Payload payload, QuernError *err) {
    const size_t capacity = set->n_tensors + json_object_size(header) + 1;
    SafeTensor *tensors = realloc(set->tensors, capacity * sizeof(*tensors));
    if (!tensors) return FAIL_MEMORY(err);
    set->tensors = tensors;

    const char *name;
    json_t *entry;
    json_object_foreach((json_t *)(wanted ? wanted : header), name, entry) {
        if (!strcmp(name, "__metadata__")) continue;
        if (!(entry = json_object_get(header, name)))
            return FAIL(err, QUERN_ERR_FORMAT, "lacks tensor '%.200s', which %s puts in it", name,
                        SAFE_INDEX_NAME);
        SafeTensor *t = &tensors[set->n_tensors];
        *t = (SafeTensor){.name = strdup(name)};
        if (!t->name) return FAIL_MEMORY(err);
        set->n_tensors++;
        TRY(read_entry(t, entry, payload, err));
    }
    return QUERN_OK;
}

static QuernStatus read_header(json_t **header, Payload *payload, const MappedFile *file,
                               const char *path, QuernError *err) {
    uint64_t length = 0;
    TRY(qn_refuse_other_kind(file->data, file->size, path, "a safetensors file", err));
    if (file->size <= sizeof(length))
        return FAIL(err, QUERN_ERR_FORMAT, "%s: incomplete: it has only %zu bytes", path,
                    file->size);
    memcpy(&length, file->data, sizeof(length));
    const uint8_t *text = file->data + sizeof(length);
    if (!length || length > JSON_MAX_BYTES || *text != '{')
        return FAIL(err, QUERN_ERR_FORMAT, "%s: is not a safetensors file", path);
    if (length > file->size - sizeof(length))
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: incomplete: it has %zu bytes, but its header needs %zu", path, file->size,
                    (size_t)length + sizeof(length));
    if (!text[length - 1])
        return FAIL(err, QUERN_ERR_FORMAT, "%s: incomplete: its header of %zu bytes ends in zeros",
                    path, (size_t)length);
    *payload = (Payload){text + length, file->size - sizeof(length) - length, file->size};
    return qn_json_parse(header, text, length, path, err);
}

static QuernStatus map_file(Safetensors *set, char *path, const char *folder, const char *name,
                            QuernError *err) {
    MappedFile *files = realloc(set->files, (set->n_files + 1) * sizeof(*files));
    if (!files) return FAIL_MEMORY(err);
    set->files = files;
    TRY(qn_path(path, err, "%s/%s", folder, name));
    TRY(qn_file_map(&files[set->n_files], path, err));
    set->n_files++;
    return QUERN_OK;
}

/* Takes the tensors that are keys of `wanted`, or all of them if that is NULL. */
static QuernStatus add_file(Safetensors *set, const char *folder, const char *name,
                            const json_t *wanted, QuernError *err) {
    char path[PATH_MAX];
    json_t *header;
    Payload payload;
    TRY(map_file(set, path, folder, name, err));
    TRY(read_header(&header, &payload, &set->files[set->n_files - 1], path, err));
    const QuernStatus status = add_tensors(set, header, wanted, payload, err);
    if (status) qn_error_prefix(err, path);
    json_decref(header);
    return status;
}

/* Turns the index's {tensor: file} into {file: {tensor: null}}, and reads each file. */
static QuernStatus add_shards(Safetensors *set, json_t *shards, json_t *map, const char *folder,
                              QuernError *err) {
    if (!json_object_size(map))
        return FAIL(err, QUERN_ERR_FORMAT, "%s/%s: has no weight_map", folder, SAFE_INDEX_NAME);
    const char *name;
    json_t *value;
    json_object_foreach(map, name, value) {
        const char *file = json_string_value(value);
        if (!file || !qn_path_stays_inside(file))
            return FAIL(err, QUERN_ERR_FORMAT, "%s/%s: tensor '%.200s' names no file in the folder",
                        folder, SAFE_INDEX_NAME, name);
        if (!json_object_get(shards, file)) json_object_set_new(shards, file, json_object());
        if (json_object_set_new(json_object_get(shards, file), name, json_null()))
            return FAIL_MEMORY(err);
    }
    json_object_foreach(shards, name, value) TRY(add_file(set, folder, name, value, err));
    return QUERN_OK;
}

static QuernStatus add_indexed(Safetensors *set, const char *folder, QuernError *err) {
    char path[PATH_MAX];
    json_t *index;
    TRY(map_file(set, path, folder, SAFE_INDEX_NAME, err));
    TRY(qn_json_parse(&index, set->files->data, set->files->size, path, err));
    json_t *shards = json_object();
    const QuernStatus status =
        add_shards(set, shards, json_object_get(index, "weight_map"), folder, err);
    json_decref(shards);
    json_decref(index);
    return status;
}

static bool folder_has(DIR *dir, const char *pattern) {
    rewinddir(dir);
    const struct dirent *entry;
    while ((entry = readdir(dir)) && fnmatch(pattern, entry->d_name, 0) != 0) continue;
    return entry != NULL;
}

static QuernStatus explain_absence(DIR *dir, const char *folder, QuernError *err) {
    static const struct {
        const char *pattern, *why, *hint;
    } cases[] = {
        {"*-of-*.safetensors", "has shards, but no model.safetensors.index.json",
         "download the index from where the shards came"},
        {"pytorch_model*.bin", "has only pytorch_model.bin weights, and quern reads safetensors",
         "load the model in transformers and call save_pretrained(), which writes safetensors"},
        {"adapter_model.*", "holds an adapter, not a whole model",
         "give its base as the model, and this folder with --lora or --base"},
        {"*.gguf", "holds GGUF files, not a checkpoint", "name one of the files"},
        {"*", "has no model.safetensors or model.safetensors.index.json", ""},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        if (!folder_has(dir, cases[i].pattern)) continue;
        qn_error_set(err, QUERN_ERR_FORMAT, "%s: %s", folder, cases[i].why);
        qn_error_hint(err, "%s", cases[i].hint);
        return QUERN_ERR_FORMAT;
    }
    return FAIL_ERRNO(err, "%s", folder);
}

static QuernStatus add_weights(Safetensors *set, DIR *dir, const char *folder, QuernError *err) {
    const bool indexed = folder_has(dir, SAFE_INDEX_NAME);
    if (!indexed && !folder_has(dir, SAFE_SINGLE_NAME)) return explain_absence(dir, folder, err);
    if (folder_has(dir, "adapter_config.json") && folder_has(dir, "adapter_model.*")) {
        qn_error_set(err, QUERN_ERR_UNSUPPORTED,
                     "%s/adapter_config.json: transformers would add this adapter to the weights",
                     folder);
        qn_error_hint(err, "merge it first; if the weights include it already, remove that file");
        return QUERN_ERR_UNSUPPORTED;
    }
    return indexed ? add_indexed(set, folder, err)
                   : add_file(set, folder, SAFE_SINGLE_NAME, NULL, err);
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp(((const SafeTensor *)a)->name, ((const SafeTensor *)b)->name);
}

static QuernStatus finish(Safetensors *set, QuernStatus status) {
    if (status) qn_safetensors_close(set);
    if (set->n_tensors) qsort(set->tensors, set->n_tensors, sizeof(SafeTensor), compare_tensors);
    return status;
}

QuernStatus qn_safetensors_open(Safetensors *set, const char *folder, QuernError *err) {
    *set = (Safetensors){0};
    DIR *dir = opendir(folder);
    if (!dir) return FAIL_ERRNO(err, "%s", folder);
    const QuernStatus status = add_weights(set, dir, folder, err);
    closedir(dir);
    return finish(set, status);
}

QuernStatus qn_safetensors_open_file(Safetensors *set, const char *folder, const char *name,
                                     QuernError *err) {
    *set = (Safetensors){0};
    return finish(set, add_file(set, folder, name, NULL, err));
}

static QuernStatus add_module(Safetensors *set, const char *folder, const char *module,
                              QuernError *err) {
    char path[PATH_MAX];
    const size_t first = set->n_tensors;
    TRY(qn_path(path, err, "%s/" SAFE_SINGLE_NAME, module));
    TRY(add_file(set, folder, path, NULL, err));
    for (size_t i = first; i < set->n_tensors; i++) {
        char *name;
        if (asprintf(&name, "%s/%s", module, set->tensors[i].name) < 0) return FAIL_MEMORY(err);
        free(set->tensors[i].name);
        set->tensors[i].name = name;
    }
    return QUERN_OK;
}

QuernStatus qn_safetensors_add_module(Safetensors *set, const char *folder, const char *module,
                                      QuernError *err) {
    return finish(set, add_module(set, folder, module, err));
}

void qn_safetensors_close(Safetensors *set) {
    for (size_t i = 0; i < set->n_tensors; i++) free(set->tensors[i].name);
    for (size_t i = 0; i < set->n_files; i++) qn_file_unmap(&set->files[i]);
    free(set->tensors);
    free(set->files);
    *set = (Safetensors){0};
}

const SafeTensor *qn_safetensors_find(const Safetensors *set, const char *name) {
    const SafeTensor key = {.name = (char *)name};
    if (!set->n_tensors) return NULL;
    return bsearch(&key, set->tensors, set->n_tensors, sizeof(key), compare_tensors);
}

QuernStatus qn_safetensors_usable(const SafeTensor *tensor, QuernError *err) {
    if (tensor->type) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED,
                "tensor '%.200s': has the dtype %s; quern reads F32, F16 and BF16, and FP8 "
                "matrices that quantization_config declares",
                tensor->name, tensor->dtype);
}

bool qn_is_checkpoint_file(const char *name) {
    static const char *const patterns[] = {
        "README.md",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "spiece.model",
        "rwkv_vocab_v20230424.txt",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "vocab.txt",
        "merges.txt",
        "chat_template.j*",
        "preprocessor_config.json",
        "processor_config.json",
        "additional_chat_templates/*.jinja",
        "modules.json",
        "*_Pooling/config.json",
        "sentence_*_config.json",
        "config_sentence_transformers.json",
    };
    for (size_t i = 0; i < COUNT(patterns); i++)
        if (!fnmatch(patterns[i], name, FNM_PATHNAME)) return true;
    return false;
}
