/* What sentence-transformers would do with a checkpoint's folder. */
#include "model/source/sentences.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "model/pooling.h"
#include "tokenizer/fields.h"

static QuernStatus refuse(const Folder *f, const char *file, const char *what, Text value,
                          QuernError *err) {
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s/%s: %s: '%.*s' is not supported", f->source->name,
                file, what, SHOWN(value));
}

/* Python's dotted names change from one release to the next, but not their last parts. */
static bool names_class(Text dotted, const char *name) {
    const char *dot = text_find_last(dotted, '.');
    const size_t start = dot ? (size_t)(dot + 1 - dotted.data) : 0;
    return text_equal((Text){dotted.data + start, dotted.size - start}, text_of(name));
}

static QuernStatus refuse_key(const Folder *f, const char *file, const char *key, QuernError *err) {
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s/%s: %.64s: the key is not supported",
                f->source->name, file, key);
}

bool qn_folder_mentions(const Folder *f, const char *file, const char *words) {
    char path[PATH_MAX];
    MappedFile text;
    if (qn_path(path, NULL, "%s/%s", f->source->name, file) || qn_file_map(&text, path, NULL))
        return false;
    const bool found = text.size && memmem(text.data, text.size, words, strlen(words));
    qn_file_unmap(&text);
    return found;
}

/* Modules */

static Text module_field(const Folder *f, size_t index, const char *name) {
    return field_text(json_array_get(f->modules, index), name);
}

bool qn_module_is(const Folder *f, size_t index, const char *name) {
    return names_class(module_field(f, index, "type"), name);
}

static QuernStatus module_file(const Folder *f, size_t index, char *file, QuernError *err) {
    const Text folder = module_field(f, index, "path");
    TRY(qn_path(file, err, "%s/config.json", folder.data));
    return qn_path_stays_inside(file) ? QUERN_OK : refuse(f, "modules.json", "path", folder, err);
}

QuernStatus qn_module_settings(Folder *f, size_t index, json_t **settings, QuernError *err) {
    char file[PATH_MAX];
    TRY(module_file(f, index, file, err));
    TRY(qn_source_json(f->source, file, settings, err));
    if (*settings) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s/%s: is missing, and modules.json names it",
                f->source->name, file);
}

/* Older files have a flag for each mode, and newer ones a name or a list of names. */
static Text pooling_mode(json_t *settings, size_t *count) {
    const json_t *named = json_object_get(settings, "pooling_mode"), *flag;
    *count = json_is_array(named) ? json_array_size(named) : named != NULL;
    if (named) return json_as_text(json_is_array(named) ? json_array_get(named, 0) : named);
    Text mode = TEXT("mean");
    const char *key;
    json_object_foreach(settings, key, flag) {
        if (!json_is_true(flag) || !text_starts(text_of(key), TEXT("pooling_mode_"))) continue;
        mode = text_of(key + TEXT("pooling_mode_").size);
        ++*count;
    }
    return mode;
}

static QuernStatus read_pooling(Folder *f, QuernError *err) {
    static const struct {
        const char *name;
        PoolingType type;
    } modes[] = {{"mean", POOLING_MEAN},
                 {"mean_tokens", POOLING_MEAN},
                 {"cls", POOLING_CLS},
                 {"cls_token", POOLING_CLS},
                 {"lasttoken", POOLING_LAST}};
    char file[PATH_MAX];
    TRY(module_file(f, 1, file, err));
    TRY(qn_module_settings(f, 1, &f->pooling, err));
    size_t count;
    const Text mode = pooling_mode(f->pooling, &count);
    if (count > 1)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s/%s: joins %zu kinds of pooling; quern does one",
                    f->source->name, file, count);
    for (size_t i = 0; i < COUNT(modes); i++) {
        f->found.pooling = modes[i].type;
        if (text_equal(mode, text_of(modes[i].name))) return QUERN_OK;
    }
    return refuse(f, file, "pooling_mode", mode, err);
}

/* It is the one file that holds an array. */
static QuernStatus load_modules(Folder *f, QuernError *err) {
    char path[PATH_MAX];
    struct stat info;
    MappedFile file;
    TRY(qn_path(path, err, "%s/modules.json", f->source->name));
    if (lstat(path, &info)) return QUERN_OK;
    TRY(qn_file_map(&file, path, err));
    QuernStatus status = qn_source_add_file(f->source, file.id, err);
    if (!status) status = qn_json_parse(&f->modules, file.data, file.size, path, err);
    qn_file_unmap(&file);
    if (status || json_is_array(f->modules)) return status;
    return FAIL(err, QUERN_ERR_FORMAT, "%s: holds a JSON object, not an array", path);
}

/* A matrix and nothing else, in its usual folder. */
static QuernStatus read_dense(Folder *f, size_t index, json_t **settings, QuernError *err) {
    static const char *const ends[] = {"module_input_name", "module_output_name"};
    char file[PATH_MAX], usual[32];
    snprintf(usual, sizeof(usual), "%zu_Dense", index);
    const Text path = module_field(f, index, "path");
    if (!text_equal(path, text_of(usual))) return refuse(f, "modules.json", "path", path, err);
    TRY(module_file(f, index, file, err));
    TRY(qn_module_settings(f, index, settings, err));

    const Text curve = field_text(*settings, "activation_function");
    if (!names_class(curve, "Identity"))
        return refuse(f, file, "activation_function", curve.size ? curve : TEXT("Tanh"), err);
    if (field_flag(*settings, "bias", true)) return refuse(f, file, "bias", TEXT("true"), err);
    if (field_flag(*settings, "use_residual", false))
        return refuse_key(f, file, "use_residual", err);
    for (size_t i = 0; i < COUNT(ends); i++) {
        const Text name = field_text(*settings, ends[i]);
        if (name.size && !text_equal(name, TEXT("sentence_embedding")))
            return refuse(f, file, ends[i], name, err);
    }
    if (qn_config_get(*settings, "out_features")) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FORMAT, "%s/%s: out_features: a value is needed", f->source->name,
                file);
}

static bool takes_dense(const Family *family) {
    for (const Trait *const *trait = family->traits; *trait; trait++)
        if (*trait == &qn_dense_modules) return true;
    return false;
}

static QuernStatus read_modules(Folder *f, QuernError *err) {
    const size_t count = json_array_size(f->modules);
    size_t known = qn_module_is(f, 0, "Transformer");
    const bool pools = known && qn_module_is(f, known, "Pooling");
    known += pools;
    for (int i = 0; pools && takes_dense(f->family) && i < MAX_DENSE; i++)
        if (qn_module_is(f, known, "Dense")) TRY(read_dense(f, known++, &f->dense[i], err));
    f->found.unit_length = pools && qn_module_is(f, known, "Normalize");
    known += f->found.unit_length;
    if (known < count)
        return refuse(f, "modules.json", "type", module_field(f, known, "type"), err);

    const Text path = module_field(f, 0, "path");
    if (path.size && !text_equal(path, TEXT(".")))
        return refuse(f, "modules.json", "path", path, err);
    return pools ? read_pooling(f, err) : QUERN_OK;
}

/* Settings */

/* Early releases named the Transformer module's file after the model. */
static QuernStatus load_transformer(Folder *f, QuernError *err) {
    static const char *const names[] = {"sentence_bert_config.json", "sentence_roberta_config.json",
                                        "sentence_xlm-roberta_config.json"};
    for (size_t i = 0; !f->transformer && i < COUNT(names); i++) {
        f->transformer_file = names[i];
        TRY(qn_source_json(f->source, names[i], &f->transformer, err));
    }
    return QUERN_OK;
}

static json_t *tokenizer_overrides(const Folder *f) {
    json_t *older = qn_config_get(f->transformer, "tokenizer_args");
    return older ? older : qn_config_get(f->transformer, "processor_kwargs");
}

/* That file can override the model's and the tokenizer's own settings. */
static QuernStatus check_overrides(const Folder *f, QuernError *err) {
    static const char *const refused[] = {"config_args", "config_kwargs", "processing_kwargs",
                                          "tokenizer_name_or_path"};
    for (size_t i = 0; i < COUNT(refused); i++) {
        const json_t *value = json_object_get(f->transformer, refused[i]);
        const size_t harmless = json_object_get(value, "trust_remote_code") != NULL;
        if (json_object_size(value) > harmless || json_string_length(value))
            return refuse_key(f, f->transformer_file, refused[i], err);
    }
    const char *key;
    json_t *value;
    json_object_foreach(tokenizer_overrides(f), key, value) {
        const bool known = !strcmp(key, "model_max_length") || !strcmp(key, "use_fast") ||
                           !strcmp(key, "trust_remote_code");
        if (!known && !json_equal(value, json_object_get(f->tokenizer, key)))
            return refuse_key(f, f->transformer_file, key, err);
    }
    const Text task = field_text(f->transformer, "transformer_task");
    const bool ranks = f->found.n_labels && text_equal(task, TEXT("sequence-classification"));
    if (task.size && !ranks && !text_equal(task, TEXT("feature-extraction")))
        return refuse(f, f->transformer_file, "transformer_task", task, err);

    const json_t *kept = qn_config_get(f->model, "truncate_dim");
    if (kept &&
        json_number_value(kept) != json_number_value(qn_config_get(f->config, "hidden_size")))
        return refuse_key(f, "config_sentence_transformers.json", "truncate_dim", err);
    return QUERN_OK;
}

QuernStatus qn_read_text_settings(Folder *f, QuernError *err) {
    const json_t *limit = qn_config_get(tokenizer_overrides(f), "model_max_length");
    if (!limit) limit = qn_config_get(f->transformer, "max_seq_length");
    if (!limit) limit = qn_config_get(f->tokenizer, "model_max_length");
    const double tokens = json_number_value(limit);
    if (limit && tokens < 1)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "%s: max_seq_length or model_max_length: not a positive number",
                    f->source->name);
    f->found.max_tokens = tokens < MAX_VOCAB ? (int)tokens : 0;
    f->found.lowercase = field_flag(f->transformer, "do_lower_case", false);
    return QUERN_OK;
}

Text qn_default_prompt(const Folder *f) {
    const Text name = field_text(f->model, "default_prompt_name");
    return field_text(json_object_get(f->model, "prompts"), name.data);
}

static QuernStatus check_prompt(const Folder *f, QuernError *err) {
    if (!qn_default_prompt(f).size) return QUERN_OK;
    refuse(f, "config_sentence_transformers.json", "default_prompt_name",
           field_text(f->model, "default_prompt_name"), err);
    qn_error_hint(err, "remove that key, and put the prompt before each text");
    return QUERN_ERR_UNSUPPORTED;
}

/* vLLM's keys say so; otherwise only the model's card does. */
static bool is_matryoshka(const Folder *f) {
    static const char *const words[] = {"Matryoshka", "matryoshka", "MRL"};
    const json_t *flag = qn_config_get(f->config, "is_matryoshka");
    if (flag) return json_is_true(flag);
    for (size_t i = 0; i < COUNT(words); i++)
        if (qn_folder_mentions(f, "README.md", words[i])) return true;
    return json_array_size(json_object_get(f->config, "matryoshka_dimensions"));
}

/* Classifiers */

/* llama.cpp counts a classifier's outputs by their names. */
QuernStatus qn_write_labels(const Folder *f, const Text *labels, int count, QuernError *err) {
    char name[KEY_SIZE];
    snprintf(name, sizeof(name), "%s.classifier.output_labels", f->family->name);
    return qn_gguf_set(&f->source->gguf, (GgufKey){name, GGUF_STRING, true, count, labels}, err);
}

static QuernStatus name_labels(const Folder *f, QuernError *err) {
    const int count = f->found.n_labels;
    Text *labels = calloc(count, sizeof(*labels));
    char(*numbers)[16] = calloc(count, sizeof(*numbers));
    for (int i = 0; labels && numbers && i < count; i++) {
        snprintf(numbers[i], sizeof(numbers[i]), "%d", i);
        labels[i] = field_text(json_object_get(f->config, "id2label"), numbers[i]);
        if (!labels[i].size) labels[i] = text_of(numbers[i]);
    }
    const QuernStatus status =
        labels && numbers ? qn_write_labels(f, labels, count, err) : FAIL_MEMORY(err);
    free(labels);
    free(numbers);
    return status;
}

/* Three generations of sentence-transformers have kept it in three places. */
QuernStatus qn_read_score_curve(Folder *f, QuernError *err) {
    Text curve = field_text(f->model, "activation_fn");
    const char *file = curve.size ? "config_sentence_transformers.json" : "config.json";
    if (!curve.size)
        curve = field_text(json_object_get(f->config, "sentence_transformers"), "activation_fn");
    if (!curve.size) curve = field_text(f->config, "sbert_ce_default_activation_function");
    f->found.sigmoid = curve.size ? names_class(curve, "Sigmoid") : f->found.n_labels == 1;
    if (!curve.size || f->found.sigmoid || names_class(curve, "Identity")) return QUERN_OK;
    return refuse(f, file, "activation_fn", curve, err);
}

bool qn_is_classifier(const Folder *f) {
    const Text head = json_as_text(json_array_get(json_object_get(f->config, "architectures"), 0));
    return text_ends(head, TEXT("ForSequenceClassification"));
}

QuernStatus qn_read_classifier(Folder *f, QuernError *err) {
    int64_t count = (int64_t)json_object_size(json_object_get(f->config, "id2label"));
    if (!count && !qn_json_int(json_object_get(f->config, "num_labels"), &count)) count = 2;
    if (count < 1 || count > MAX_WIDTH)
        return FAIL(err, QUERN_ERR_FORMAT, "%s/config.json: %lld labels is not between 1 and %d",
                    f->source->name, (long long)count, MAX_WIDTH);
    f->found.n_labels = (int)count;
    TRY(qn_read_score_curve(f, err));
    return name_labels(f, err);
}

/* The whole folder */

QuernStatus qn_folder_open(Folder *f, json_t *config, Source *source, QuernError *err) {
    const ModelType *type;
    *f = (Folder){.source = source,
                  .config = config,
                  .found = {.skipped_token = -1, .yes_token = -1, .no_token = -1}};
    TRY(qn_family_of_config(&f->family, &type, config, err));
    TRY(load_modules(f, err));
    TRY(load_transformer(f, err));
    TRY(qn_source_json(source, "config_sentence_transformers.json", &f->model, err));
    return qn_source_json(source, "tokenizer_config.json", &f->tokenizer, err);
}

void qn_folder_close(Folder *f) {
    json_t *const files[] = {f->modules, f->pooling,  f->transformer, f->tokenizer,
                             f->model,   f->dense[0], f->dense[1]};
    for (size_t i = 0; i < COUNT(files); i++) json_decref(files[i]);
}

QuernStatus qn_write_summary(const Folder *f, QuernError *err) {
    const Embedding *e = &f->found;
    json_t *summary = json_pack("{si si sb sb sb sb sO* sO*}", "pooling", e->pooling, "n_labels",
                                e->n_labels, "unit_length", e->unit_length, "lowercase",
                                e->lowercase, "matryoshka", e->matryoshka, "headless", e->headless,
                                "dense_2", f->dense[0], "dense_3", f->dense[1]);
    if (json_object_set_new(f->config, "embedding", summary)) return FAIL_MEMORY(err);
    if (e->n_labels && json_object_set_new(summary, "sigmoid", json_boolean(e->sigmoid)))
        return FAIL_MEMORY(err);

    const struct {
        const char *name;
        int value; /* left out if negative */
    } numbers[] = {{"max_tokens", e->max_tokens ? e->max_tokens : -1},
                   {"skipped_token", e->skipped_token},
                   {"yes_token", e->yes_token},
                   {"no_token", e->no_token}};
    for (size_t i = 0; i < COUNT(numbers); i++)
        if (numbers[i].value >= 0 &&
            json_object_set_new(summary, numbers[i].name, json_integer(numbers[i].value)))
            return FAIL_MEMORY(err);
    return QUERN_OK;
}

static QuernStatus read_folder(Folder *f, QuernError *err) {
    if (qn_is_classifier(f)) TRY(qn_read_classifier(f, err));
    f->found.pooling = f->found.n_labels ? POOLING_RANK : POOLING_MEAN;
    TRY(read_modules(f, err));
    TRY(check_overrides(f, err));
    TRY(qn_read_text_settings(f, err));
    TRY(check_prompt(f, err));
    f->found.matryoshka = !f->found.n_labels && is_matryoshka(f);
    return qn_write_summary(f, err);
}

QuernStatus qn_embedding_gather(json_t *config, Source *source, QuernError *err) {
    Folder f;
    QuernStatus status = qn_folder_open(&f, config, source, err);
    if (!status) status = read_folder(&f, err);
    qn_folder_close(&f);
    return status;
}

QuernStatus qn_gather_pooled(json_t *config, Source *source, QuernError *err) {
    Folder f = {.source = source};
    json_object_del(config, "embedding");
    const QuernStatus status = load_modules(&f, err);
    const bool pools = qn_module_is(&f, 1, "Pooling");
    qn_folder_close(&f);
    return status || !pools ? status : qn_embedding_gather(config, source, err);
}
