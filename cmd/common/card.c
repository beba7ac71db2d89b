/* Facts are gathered in an object that has the form of a --metadata file. The card speaks first,
 * then config.json's name for the model, the folder's name, and last the tensors. */
#include "common/card.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "common/card_internal.h"
#include "common/input.h"

#define GENERAL "general."
#define HUB_URL "https://huggingface.co/"

enum { MAX_ITEMS = 4096, MAX_BYTES = 4 << 20, MAX_NAMES = 4 };

typedef enum FieldKind { ONE_TEXT, TEXTS, WORKS, WHOLE_NUMBER, REAL_NUMBER } FieldKind;

typedef struct CardField {
    const char *key; /* after "general." */
    FieldKind kind;
    const char *in_card[MAX_NAMES]; /* TEXTS take them all, and other kinds the first found */
} CardField;

static const CardField fields[] = {
    {"name", ONE_TEXT, {"name", "model_name"}},
    {"author", ONE_TEXT, {"author", "model_author", "model_creator"}},
    {"version", ONE_TEXT, {"version", "model_version"}},
    {"organization", ONE_TEXT, {"organization", "model_organization"}},
    {"finetune", ONE_TEXT, {"finetune", "model_finetune"}},
    {"basename", ONE_TEXT, {"basename", "model_basename", "model_type"}},
    {"description", ONE_TEXT, {"description", "model_description"}},
    {.key = "quantized_by"},
    {"size_label", ONE_TEXT, {"size_label", "model_size_label"}},
    {"license", ONE_TEXT, {"license"}},
    {"license.name", ONE_TEXT, {"license_name"}},
    {"license.link", ONE_TEXT, {"license_link"}},
    {.key = "url"},
    {.key = "doi"},
    {.key = "uuid"},
    {.key = "repo_url"},
    {"source.url", ONE_TEXT, {"url", "model_url"}},
    {"source.doi", ONE_TEXT, {"doi", "model_doi"}},
    {"source.uuid", ONE_TEXT, {"uuid", "model_uuid"}},
    {"source.repo_url", ONE_TEXT, {"repo_url", "model_repo_url"}},
    {"base_models", WORKS, {"base_model", "base_models", "base_model_sources"}},
    {"datasets", WORKS, {"datasets", "dataset", "dataset_sources"}},
    {"tags", TEXTS, {"tags", "pipeline_tag"}},
    {"languages", TEXTS, {"languages", "language"}},
    {.key = "sampling.sequence"},
    {"sampling.top_k", .kind = WHOLE_NUMBER},
    {"sampling.top_p", .kind = REAL_NUMBER},
    {"sampling.min_p", .kind = REAL_NUMBER},
    {"sampling.xtc_probability", .kind = REAL_NUMBER},
    {"sampling.xtc_threshold", .kind = REAL_NUMBER},
    {"sampling.temp", .kind = REAL_NUMBER},
    {"sampling.penalty_last_n", .kind = WHOLE_NUMBER},
    {"sampling.penalty_repeat", .kind = REAL_NUMBER},
    {"sampling.mirostat", .kind = WHOLE_NUMBER},
    {"sampling.mirostat_tau", .kind = REAL_NUMBER},
    {"sampling.mirostat_eta", .kind = REAL_NUMBER},
};

/* Of a base model or a dataset. */
static const char *const work_keys[] = {"name", "author", "version", "organization", "description",
                                        "url",  "doi",    "uuid",    "repo_url"};

typedef struct Card {
    json_t *facts;     /* by CardField.key */
    int64_t n_weights; /* as parse_model_id() takes it */
    size_t n_bytes;    /* taken so far, since aliases can repeat a long text many times */
    Buffer *inputs;
    QuernError *err;
} Card;

static void note_input(Card *c, const char *path) {
    FileId id;
    if (c->inputs && qn_file_id(&id, path)) buffer_add(c->inputs, &id, sizeof(id));
}

/* A fact that is known already stays. */
static QuernStatus offer(Card *c, json_t *object, const char *key, const char *text) {
    if (!*text || json_object_get(object, key)) return QUERN_OK;
    return json_object_set_new(object, key, json_string(text)) ? FAIL_MEMORY(c->err) : QUERN_OK;
}

/* Paths on the trainer's machine, which trainers and peft put where a repository's name belongs */

static bool starts_with(const char *text, const char *start) {
    return text_starts(text_of(text), text_of(start));
}

static bool is_absolute(const char *text) {
    const bool has_drive = isalpha((uint8_t)text[0]) && text[1] == ':' && strspn(text + 2, "/\\");
    return has_drive || strspn(text, "/\\") || starts_with(text, "~/") ||
           starts_with(text, "file:");
}

static bool is_url(const char *id) {
    return starts_with(id, "https://") || starts_with(id, "http://") || starts_with(id, "ssh://");
}

static bool is_path(const char *id) {
    if (is_url(id)) return false;
    return is_absolute(id) || *id == '.' || strchr(id, '\\') || strchr(id, '/') != strrchr(id, '/');
}

/* peft's tag is "base_model:adapter:ID". */
static bool reveals_path(const char *text) {
    if (!starts_with(text, "base_model:")) return is_absolute(text);
    const char *id = strchr(text, ':') + 1;
    return is_path(id) || (strchr(id, ':') && !is_url(id) && is_path(strchr(id, ':') + 1));
}

/* The card */

/* A lone value stands for a list of one. */
static size_t count_items(const json_t *value) {
    return json_is_array(value) ? json_array_size(value) : value != NULL;
}

static json_t *item_of(json_t *value, size_t i) {
    return json_is_array(value) ? json_array_get(value, i) : value;
}

/* Gives "" for what is to be left out. */
static QuernStatus take_text(Card *c, const char *name, const json_t *value, const char **text) {
    if (value && !json_is_null(value) && !json_is_string(value))
        return FAIL(c->err, QUERN_ERR_FORMAT, "%s: needs text", name);
    c->n_bytes += json_string_length(value);
    if (c->n_bytes > MAX_BYTES)
        return FAIL(c->err, QUERN_ERR_FORMAT, "%s: the values pass %d bytes", name, MAX_BYTES);
    *text = json_string_value(value);
    if (!*text || reveals_path(*text)) *text = "";
    return QUERN_OK;
}

static QuernStatus describe_by_id(Card *c, json_t *work, const char *id) {
    if (is_url(id)) {
        TRY(offer(c, work, "repo_url", id));
        if (!starts_with(id, HUB_URL)) return QUERN_OK;
        id += strlen(HUB_URL);
        if (!strchr(id, '/')) return QUERN_OK;
    }
    if (is_path(id)) return QUERN_OK;
    ModelId parts;
    char url[sizeof(HUB_URL) + MODEL_ID_SIZE];
    TRY(parse_model_id(&parts, id, c->n_weights, c->err));
    TRY(offer(c, work, "name", parts.name));
    TRY(offer(c, work, "organization", parts.organization));
    TRY(offer(c, work, "version", parts.version));
    snprintf(url, sizeof(url), HUB_URL "%s", id);
    return offer(c, work, "repo_url", *parts.organization ? url : "");
}

static QuernStatus take_item(Card *c, const CardField *f, const char *name, const json_t *item,
                             json_t *list) {
    const char *text;
    if (f->kind != WORKS) {
        TRY(take_text(c, name, item, &text));
        return *text && json_array_append_new(list, json_string(text)) ? FAIL_MEMORY(c->err)
                                                                       : QUERN_OK;
    }
    json_auto_t *work = json_object();
    if (!work) return FAIL_MEMORY(c->err);
    for (size_t i = 0; json_is_object(item) && i < COUNT(work_keys); i++) {
        TRY(take_text(c, name, json_object_get(item, work_keys[i]), &text));
        TRY(offer(c, work, work_keys[i], text));
    }
    if (!json_is_object(item)) {
        TRY(take_text(c, name, item, &text));
        TRY(describe_by_id(c, work, text));
    }
    return json_object_size(work) && json_array_append(list, work) ? FAIL_MEMORY(c->err) : QUERN_OK;
}

static QuernStatus take_field(Card *c, const CardField *f, const json_t *front) {
    json_auto_t *list = json_array();
    if (!list) return FAIL_MEMORY(c->err);
    for (int i = 0; i < MAX_NAMES && f->in_card[i]; i++) {
        json_t *value = json_object_get(front, f->in_card[i]);
        if (count_items(value) > MAX_ITEMS)
            return FAIL(c->err, QUERN_ERR_FORMAT, "%s: has over %d entries", f->in_card[i],
                        MAX_ITEMS);
        for (size_t j = 0; j < count_items(value); j++)
            TRY(take_item(c, f, f->in_card[i], item_of(value, j), list));
        if (json_array_size(list) && f->kind != TEXTS) break;
    }
    if (!json_array_size(list)) return QUERN_OK;
    return json_object_set(c->facts, f->key, list) ? FAIL_MEMORY(c->err) : QUERN_OK;
}

static QuernStatus read_card(Card *c, const char *folder) {
    char path[PATH_MAX];
    FileId id;
    MappedFile file;
    json_auto_t *front = NULL;
    TRY(qn_path(path, c->err, "%s/README.md", folder));
    if (!qn_file_id(&id, path)) return QUERN_OK;
    note_input(c, path);
    TRY(qn_file_map(&file, path, c->err));
    QuernStatus status = parse_front_matter(&front, text_at(file.data, file.size), c->err);
    qn_file_unmap(&file);
    for (size_t i = 0; !status && i < COUNT(fields); i++) status = take_field(c, &fields[i], front);
    if (status) qn_error_prefix(c->err, path);
    if (status == QUERN_ERR_FORMAT)
        qn_error_hint(c->err, "mend the model card, or move it away to do without its keys");
    return status;
}

/* Names and sizes */

static QuernStatus read_id(Card *c, const char *id) {
    ModelId parts;
    TRY(parse_model_id(&parts, id, c->n_weights, c->err));
    TRY(offer(c, c->facts, "name", parts.name));
    TRY(offer(c, c->facts, "organization", parts.organization));
    TRY(offer(c, c->facts, "basename", parts.basename));
    TRY(offer(c, c->facts, "finetune", parts.finetune));
    TRY(offer(c, c->facts, "version", parts.version));
    return offer(c, c->facts, "size_label", parts.size_label);
}

static QuernStatus read_saved_name(Card *c, const char *folder) {
    json_auto_t *config = NULL;
    TRY(qn_json_load_optional(&config, folder, "config.json", c->err));
    const char *id = json_string_value(json_object_get(config, "_name_or_path"));
    return id && !is_path(id) && !is_url(id) ? read_id(c, id) : QUERN_OK;
}

/* In the hub's cache a folder is "models--OWNER--NAME/snapshots/COMMIT". */
static QuernStatus read_folder_name(Card *c, const char *folder) {
    char path[PATH_MAX];
    size_t length = strlen(folder);
    while (length > 1 && folder[length - 1] == '/') length--;
    TRY(qn_path(path, c->err, "%.*s", (int)length, folder));
    const char *last = file_name_of(path);
    if ((!strcmp(last, ".") || !strcmp(last, "..")) && !realpath(folder, path))
        return FAIL_ERRNO(c->err, "%s", folder);

    char *name = (char *)file_name_of(path);
    const Text parent = {path, name - path}, snapshots = TEXT("/snapshots/");
    if (!text_ends(parent, snapshots)) return read_id(c, name);
    path[parent.size - snapshots.size] = '\0';
    char *repo = (char *)file_name_of(path);
    if (!starts_with(repo, "models--")) return read_id(c, name);
    repo += strlen("models--");
    char *dashes = strstr(repo, "--");
    if (dashes) {
        *dashes = '/';
        memmove(dashes + 1, dashes + 2, strlen(dashes + 2) + 1);
    }
    return read_id(c, repo);
}

typedef struct WeightCount {
    int64_t total, with_one_expert, n_experts;
    bool is_adapter; /* then they are those of the matrices that it adapts */
} WeightCount;

static WeightCount count_weights(const Gguf *gguf) {
    WeightCount count = {0};
    for (size_t i = 0; i < gguf->n_tensors; i++) {
        const GgufTensor *t = &gguf->tensors[i];
        if (text_ends(text_of(t->name), TEXT(".lora_a"))) continue;
        const bool is_pair = i && text_ends(text_of(t->name), TEXT(".lora_b"));
        const int64_t size = (is_pair ? t[-1].dims[0] : t->dims[0]) * tensor_rows(t);
        count.is_adapter |= is_pair;
        count.total += size;
        count.with_one_expert += size / t->dims[2];
        if (t->dims[2] > 1) count.n_experts = t->dims[2];
    }
    return count;
}

/* "135M", "1.7B" or "8x7.2B". */
static QuernStatus label_size(Card *c, WeightCount count) {
    if (count.is_adapter || !count.total) return QUERN_OK;
    const char *unit = "KMBT";
    double size = (double)count.with_one_expert / 1000;
    for (; size > 1000 && unit[1]; unit++) size /= 1000;
    const int decimals = rint(size) >= 10 ? 0 : rint(size) >= 1 ? 1 : 2;
    char experts[24] = "", label[64];
    if (count.n_experts) snprintf(experts, sizeof(experts), "%dx", (int)count.n_experts);
    snprintf(label, sizeof(label), "%s%.*f%c", experts, decimals, size, *unit);
    return offer(c, c->facts, "size_label", label);
}

/* --metadata */

static bool is_work(json_t *work) {
    size_t n_known = 0;
    for (size_t i = 0; i < COUNT(work_keys); i++)
        n_known += json_is_string(json_object_get(work, work_keys[i]));
    return json_is_object(work) && n_known == json_object_size(work);
}

/* NULL if the value suits the field. */
static const char *unmet_need(const CardField *f, json_t *value) {
    const double number = json_number_value(value);
    if (f->kind == WHOLE_NUMBER || f->kind == REAL_NUMBER) {
        if (!json_is_number(value) || fabs(number) > INT32_MAX) return "a number";
        return f->kind == WHOLE_NUMBER && number != floor(number) ? "a whole number" : NULL;
    }
    for (size_t i = 0; !json_is_null(value) && i < count_items(value); i++) {
        if (f->kind != WORKS && !json_is_string(item_of(value, i))) return "text";
        if (f->kind == WORKS && !is_work(item_of(value, i)))
            return "objects with text under name, author, version, organization, description, url, "
                   "doi, uuid or repo_url";
    }
    return NULL;
}

static QuernStatus replace_fact(Card *c, const char *path, const char *key, json_t *value) {
    const CardField *f = starts_with(key, GENERAL) ? fields : fields + COUNT(fields);
    while (f < fields + COUNT(fields) && strcmp(f->key, key + strlen(GENERAL)) != 0) f++;
    if (f == fields + COUNT(fields)) {
        qn_error_set(c->err, QUERN_ERR_FORMAT, "%s: %.100s: not a key that --metadata sets", path,
                     key);
        qn_error_hint(c->err, "quern-gguf set can add any key afterwards");
        return QUERN_ERR_FORMAT;
    }
    const char *need = unmet_need(f, value);
    if (need) return FAIL(c->err, QUERN_ERR_FORMAT, "%s: %s: needs %s", path, key, need);
    return json_object_set(c->facts, f->key, value) ? FAIL_MEMORY(c->err) : QUERN_OK;
}

static QuernStatus read_metadata(Card *c, const char *path) {
    TextInput input = {0};
    char *text = NULL;
    size_t size;
    json_auto_t *json = NULL;
    QuernStatus status = input_open(&input, path, c->err);
    if (!status) status = input_read_settings(&input, MAX_BYTES, &text, &size, c->err);
    if (!status) status = qn_json_parse(&json, text, size, path, c->err);
    input_close(&input);
    free(text);
    TRY(status);
    if (!json_is_object(json)) return FAIL(c->err, QUERN_ERR_FORMAT, "%s: not a JSON object", path);
    note_input(c, path);
    const char *key;
    json_t *value;
    json_object_foreach(json, key, value) TRY(replace_fact(c, path, key, value));
    return QUERN_OK;
}

/* Setting the keys */

/* Where a key holds one text, as the licence does, several are joined with commas. */
static QuernStatus set_texts(Gguf *keys, const char *name, json_t *value, bool as_list,
                             QuernError *err) {
    Buffer parts = {0};
    for (size_t i = 0; i < count_items(value); i++) {
        const Text text = text_of_json(item_of(value, i));
        if (as_list) buffer_add(&parts, &text, sizeof(text));
        if (!as_list && i) buffer_add(&parts, ",", 1);
        if (!as_list) buffer_add(&parts, text.data, text.size);
    }
    const Text joined = text_at(parts.data, parts.size);
    GgufKey key = {.name = name, .type = GGUF_STRING, .count = 1, .data = &joined};
    if (as_list) key = (GgufKey){name, GGUF_STRING, true, count_items(value), parts.data};
    QuernStatus status = parts.failed ? FAIL_MEMORY(err) : QUERN_OK;
    if (!status && parts.size) status = qn_gguf_set(keys, key, err);
    free(parts.data);
    return status;
}

/* "general.datasets" becomes "general.dataset.count", "general.dataset.0.name" and so on. */
static QuernStatus set_works(Gguf *keys, const char *plural, json_t *works, QuernError *err) {
    char name[128];
    const int stem = (int)strlen(plural) - 1;
    snprintf(name, sizeof(name), "%.*s.count", stem, plural);
    TRY(qn_gguf_set_u32(keys, name, (uint32_t)count_items(works), err));
    for (size_t i = 0; i < count_items(works); i++) {
        for (size_t j = 0; j < COUNT(work_keys); j++) {
            snprintf(name, sizeof(name), "%.*s.%zu.%s", stem, plural, i, work_keys[j]);
            TRY(set_texts(keys, name, json_object_get(item_of(works, i), work_keys[j]), false,
                          err));
        }
    }
    return QUERN_OK;
}

static QuernStatus set_field(Gguf *keys, const CardField *f, json_t *value, QuernError *err) {
    char name[64];
    if (!count_items(value) || json_is_null(value)) return QUERN_OK;
    snprintf(name, sizeof(name), GENERAL "%s", f->key);
    const double number = json_number_value(value);
    if (f->kind == REAL_NUMBER) return qn_gguf_set_f32(keys, name, (float)number, err);
    if (f->kind == WHOLE_NUMBER)
        return qn_gguf_set(keys, (GgufKey){name, GGUF_I32, .data = &(int32_t){(int32_t)number}},
                           err);
    if (f->kind == WORKS) return set_works(keys, name, value, err);
    return set_texts(keys, name, value, f->kind == TEXTS, err);
}

QuernStatus add_card_keys(Gguf *keys, const Source *source, const CardParams *params,
                          Buffer *inputs, QuernError *err) {
    const CardParams p = params ? *params : (CardParams){0};
    json_auto_t *facts = json_object();
    if (!facts) return FAIL_MEMORY(err);
    Card c = {.facts = facts, .inputs = inputs, .err = err};
    struct stat info;
    if (!p.skip_card && !stat(qn_source_name(source), &info) && S_ISDIR(info.st_mode)) {
        const WeightCount count = count_weights(qn_source_gguf(source));
        c.n_weights = count.is_adapter ? -count.total : count.total;
        TRY(read_card(&c, qn_source_name(source)));
        TRY(read_saved_name(&c, qn_source_name(source)));
        TRY(read_folder_name(&c, qn_source_name(source)));
        TRY(label_size(&c, count));
    }
    if (p.metadata) TRY(read_metadata(&c, p.metadata));
    if (p.name && json_object_set_new(facts, "name", json_string(p.name))) return FAIL_MEMORY(err);
    for (size_t i = 0; i < COUNT(fields); i++)
        TRY(set_field(keys, &fields[i], json_object_get(facts, fields[i].key), err));
    return inputs && inputs->failed ? FAIL_MEMORY(err) : QUERN_OK;
}
