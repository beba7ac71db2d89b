/* quern-convert: a Hugging Face checkpoint or a PEFT adapter to GGUF. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/json_out.h"
#include "common/card.h"
#include "common/fetch.h"
#include "common/flags.h"
#include "common/outputs.h"
#include "convert/convert.h"
#include "export/export.h"
#include "model/source/checkpoint.h"
#include "model/source/peft.h"
#include "model/tower.h"
#include "recipe/recipe.h"

/* More than a tensor's record and padding take in a file, and than a shard's own keys. */
enum { TENSOR_OVERHEAD = 160, SHARD_HEADER = 256 };

static const char *pattern, *type_name, *base, *base_id;
static CardParams card;
static bool tower_only, head_only, no_head, vocab_only, dry_run, remote, fp8_as_q8, bare_first;
static int32_t max_tensors;
static size_t max_bytes;

typedef struct Conversion {
    const char *folder, *repo;   /* the second is that of --remote */
    Source *source, *base_model; /* the second is an adapter's */
    const Gguf *model;
    Gguf keys;     /* the card's */
    Buffer inputs; /* FileIds, besides the source's */
    const WeightType **types, **wanted;
    const Preset *preset;
    size_t *shard_tensors, n_shards; /* 0 for one file */
    char output[PATH_MAX];
} Conversion;

static int print_model_types(const char *unused) {
    (void)unused;
    const Family *family;
    for (size_t i = 0; (family = qn_family_at(i)); i++) {
        for (const ModelType *type = family->types; type->name; type++) {
            if (type->fits && !type->fits(NULL)) continue; /* another family lists it */
            Text name;
            for (int j = 0; (name = qn_spelling(type->name, j)).data; j++)
                printf("%.*s\n", (int)name.size, name.data);
        }
    }
    return EXIT_OK;
}

/* As in llama.cpp's converter, 0 is no limit. */
static QuernStatus parse_limit(void *target, const char *value, QuernError *err) {
    *(size_t *)target = 0;
    return strcmp(value, "0") ? parse_size(target, value, err) : QUERN_OK;
}

static const char *const type_names[] = {"auto", "f32", "f16", "bf16", "q8_0", NULL};

static const Option options[] = {
    {.names = "-o --output --outfile",
     .value = "FILE",
     OPT_STRING(&pattern),
     .complete = COMPLETE_GGUF,
     .help = "the GGUF file to write, a folder for it, or - for standard output; {ftype} in it "
             "becomes the type (default: DIR)"},
    {.names = "--type --outtype",
     .value = "TYPE",
     OPT_STRING(&type_name),
     .choices = type_names,
     .initial = "auto",
     .help = "the type of the matrices; auto keeps the checkpoint's, and quern-quantize has "
             "smaller ones"},
    {.names = "--fp8-as-q8",
     OPT_SET(&fp8_as_q8),
     .help = "store the matrices that are FP8 as q8_0"},
    {.names = "--vocab-only",
     OPT_SET(&vocab_only),
     .help = "write the keys and the tokenizer, and no tensors"},
    {.names = "--dry-run",
     OPT_SET(&dry_run),
     .help = "name the files, and check that they could be written"},
    {.names = "--print-supported-models",
     OPT_ACTION(print_model_types),
     .help = "list the values of model_type that convert"},
    {.names = "--no-nextn --no-mtp",
     OPT_SET(&no_head),
     .help = "leave out the multi-token-prediction head"},
    {.names = "--mtp", OPT_SET(&head_only), .help = "write only that head, as a side file for -md"},
    {.names = "--mmproj",
     OPT_SET(&tower_only),
     .help = "write the vision file of a model that sees, in place of its text model"},
    {.names = "--sentence-transformers-dense-modules",
     OPT_ACCEPTED,
     .help = "an embedder's Dense modules are always kept"},
    {.group = thread_options},
    {.heading = "The model card"},
    {.names = "--name --model-name",
     .value = "NAME",
     OPT_STRING(&card.name),
     .help = "store this as general.name"},
    {.names = "--metadata",
     .value = "FILE",
     OPT_STRING(&card.metadata),
     .complete = COMPLETE_FILE,
     .help = "a JSON object of general.* keys that replace the card's"},
    {.names = "--no-card",
     OPT_SET(&card.skip_card),
     .help = "take nothing from README.md or the folder's name"},
    {.heading = "Adapters"},
    {.names = "--base",
     .value = "PATH",
     OPT_STRING(&base),
     .complete = COMPLETE_GGUF,
     .help = "the base model: a folder with its config.json, or a GGUF file (default: the one that "
             "adapter_config.json names)"},
    {.names = "--base-model-id",
     .value = "REPO",
     OPT_STRING(&base_id),
     .help = "fetch the base model's settings from the hub"},
    {.heading = "Splitting"},
    {.names = "--split-max-tensors",
     .value = "N",
     OPT_INT(&max_tensors, 0, INT32_MAX),
     .help = "the most tensors in a shard"},
    {.names = "--split-max-size",
     .value = "SIZE",
     OPT_CALL(parse_limit, &max_bytes),
     .help = "the most bytes in a shard, such as 500M (powers of 1000) or 2GiB"},
    {.names = "--no-tensor-first-split",
     OPT_SET(&bare_first),
     .help = "put only the keys in the first shard"},
    {.heading = "In the place of DIR", .group = model_options},
    {.names = "--remote", OPT_SET(&remote), .help = "take DIR as -hf takes a repository"},
    {0},
};

static bool is_folder(const char *path) {
    struct stat info;
    return !stat(path, &info) && S_ISDIR(info.st_mode);
}

static bool splits(void) {
    return max_tensors || max_bytes || bare_first;
}

static void show_progress(void *arg, uint64_t done, uint64_t total) {
    (void)arg;
    progress_show("converting", (double)done, (double)total);
}

static void report_fallbacks(const Gguf *model, const WeightType *const *types,
                             const WeightType *const *wanted) {
    size_t count = 0, first = 0;
    for (size_t i = 0; i < model->n_tensors; i++) {
        report_detail("%s: %s to %s", model->tensors[i].name, model->tensors[i].type->name,
                      types[i]->name);
        if (types[i] == wanted[i]) continue;
        if (!count) first = i;
        count++;
    }
    if (count)
        report_warning("rows do not fit %s in %zu of the tensors, which get %s; the first is %s",
                       wanted[first]->name, count, types[first]->name, model->tensors[first].name);
}

/* Lists the files, wherever their names are not just what -o says. */
static QuernStatus print_files(const Conversion *c, QuernError *err) {
    if (!c->n_shards && (dry_run || !pattern || is_folder(pattern))) print_path(c->output);
    for (size_t i = 0; i < c->n_shards; i++) {
        char path[PATH_MAX];
        TRY(qn_gguf_shard_path(path, c->output, i, c->n_shards, err));
        print_path(path);
    }
    return QUERN_OK;
}

static QuernStatus report_result(const Conversion *c, QuernError *err) {
    const Gguf *model = c->model;
    Text family;
    json_int_t weights = 0, bytes = 0;
    qn_gguf_text(qn_gguf_key(model, "general.architecture"), 0, &family);
    for (size_t i = 0; i < model->n_tensors; i++) {
        const int64_t count = model->tensors[i].dims[0] * tensor_rows(&model->tensors[i]);
        weights += count;
        bytes += (json_int_t)type_bytes(c->types[i], count);
    }
    char first[PATH_MAX];
    if (c->n_shards) TRY(qn_gguf_shard_path(first, c->output, 0, c->n_shards, err));
    const char *output = c->n_shards ? first : c->output;
    report_note("%s: %.*s, %s, %.1f million weights in %.1f MiB of tensors", output,
                (int)family.size, family.data, c->preset->name, (double)weights / 1e6,
                (double)bytes / 0x1p20);
    if (!cli.json) return print_files(c, err);
    const WeightType *type = qn_preset_namesake(c->preset);
    return print_json(json_pack("{so ss% ss sI sI sI sI}", "output", json_text(output),
                                "architecture", family.data, family.size, "type", type->name,
                                "n_tensors", (json_int_t)model->n_tensors, "n_params", weights,
                                "tensor_bytes", bytes, "n_files", (json_int_t)MAX(c->n_shards, 1)),
                      err);
}

static void choose_adapter_types(Conversion *c) {
    if (!c->preset) c->preset = qn_preset_named("f32");
    for (size_t i = 0; i < c->model->n_tensors; i++) {
        const WeightType *type = qn_preset_namesake(c->preset);
        /* Rows as short as a rank seldom fill a block, so that needs no warning. */
        if (c->model->tensors[i].dims[0] % type->block_values) type = qn_type(TYPE_F16);
        c->types[i] = c->wanted[i] = type;
    }
}

static QuernStatus choose_model_types(Conversion *c, QuernError *err) {
    const bool is_auto = !c->preset;
    bool has_fp8 = false;
    TRY(qn_choose_types(c->model, &(Recipe){.preset = c->preset}, c->types, c->wanted, err));
    for (size_t i = 0; i < c->model->n_tensors; i++) {
        const GgufTensor *t = &c->model->tensors[i];
        if (t->type->unpack) c->types[i] = c->wanted[i] = t->type; /* MXFP4 has nothing to gain */
        if (!qn_checkpoint_is_fp8(c->source, t)) continue;
        has_fp8 = true;
        if (is_auto) c->types[i] = c->wanted[i] = qn_type(TYPE_BF16);
        if (fp8_as_q8) c->wanted[i] = qn_type(TYPE_Q8_0);
        if (t->dims[0] % c->wanted[i]->block_values == 0) c->types[i] = c->wanted[i];
    }
    if (!is_auto) return QUERN_OK;
    int64_t file_type;
    qn_gguf_int(qn_gguf_key(c->model, "general.file_type"), 0, &file_type);
    c->preset = has_fp8 ? qn_preset_named(fp8_as_q8 ? "q8_0" : "bf16") : qn_preset((int)file_type);
    return QUERN_OK;
}

static QuernStatus choose_types(Conversion *c, QuernError *err) {
    c->types = calloc(2 * c->model->n_tensors + 1, sizeof(*c->types));
    if (!c->types) return FAIL_MEMORY(err);
    c->wanted = c->types + c->model->n_tensors;
    c->preset = strcmp(type_name, "auto") ? qn_preset_named(type_name) : NULL;
    if (c->base_model)
        choose_adapter_types(c);
    else
        TRY(choose_model_types(c, err));
    report_fallbacks(c->model, c->types, c->wanted);
    return QUERN_OK;
}

static QuernStatus choose_name(Conversion *c, QuernError *err) {
    if (!pattern && c->repo) {
        char name[PATH_MAX];
        TRY(qn_path(name, err, "%s-{ftype}.gguf", c->repo));
        for (char *slash; (slash = strchr(name, '/'));) *slash = '-';
        return fill_pattern(c->output, name, c->preset->name, err);
    }
    const char *folder = pattern ? pattern : option_given("-hf") ? "." : c->folder;
    if (vocab_only) return name_by_keys(c->output, folder, &c->keys, NULL, "vocab", err);
    return name_by_keys(c->output, folder, &c->keys, c->preset->name, c->base_model ? "LoRA" : NULL,
                        err);
}

/* -hf tells a head or a vision file from its model by the start of the name. */
static QuernStatus name_output(Conversion *c, QuernError *err) {
    if (pattern && (qn_is_stdout(pattern) || !is_folder(pattern)))
        return fill_pattern(c->output, pattern, c->preset->name, err);
    TRY(choose_name(c, err));
    if (!head_only && !tower_only) return QUERN_OK;
    char plain[PATH_MAX];
    memcpy(plain, c->output, PATH_MAX);
    const char *name = file_name_of(plain);
    return qn_path(c->output, err, "%.*s%s-%s", (int)(name - plain), plain,
                   head_only ? "mtp" : "mmproj", name);
}

/* The most that a tensor adds to a file: its bytes, its record and their padding. */
static size_t room_for(const Conversion *c, size_t i) {
    const GgufTensor *t = &c->model->tensors[i];
    return type_bytes(c->types[i], t->dims[0] * tensor_rows(t)) + TENSOR_OVERHEAD;
}

/* A tensor that is larger than the limit gets a shard to itself. */
static QuernStatus plan_shards(Conversion *c, const ExportParams *params, QuernError *err) {
    size_t size; /* of the last shard; the first has the keys */
    TRY(qn_export_size(c->source, params, &size, err));
    for (size_t i = 0; i < c->model->n_tensors; i++) size -= room_for(c, i) - TENSOR_OVERHEAD;
    size += SHARD_HEADER;
    size_t *counts = c->shard_tensors = calloc(c->model->n_tensors + 2, sizeof(size_t)), last = 0;
    if (!counts) return FAIL_MEMORY(err);
    for (size_t i = 0; i < c->model->n_tensors; i++) {
        const bool is_full = (max_tensors && counts[last] == (size_t)max_tensors) ||
                             (max_bytes && size + room_for(c, i) > max_bytes);
        if (is_full || (bare_first && !i)) {
            last++;
            size = SHARD_HEADER;
        }
        counts[last]++;
        size += room_for(c, i);
    }
    c->n_shards = last ? last + 1 : 0;
    return QUERN_OK;
}

static QuernStatus convert(Conversion *c, QuernError *err) {
    c->model = qn_source_gguf(c->source);
    if (c->base_model) add_model_files(&c->inputs, c->base_model);
    if (!card.name && !card.metadata && !card.skip_card) card.name = c->repo;
    TRY(add_card_keys(&c->keys, c->source, &card, &c->inputs, err));
    TRY(choose_types(c, err));
    TRY(name_output(c, err));
    ExportParams params = {.types = c->types,
                           .preset = c->preset,
                           .keys = c->keys.keys,
                           .n_keys = c->keys.n_keys,
                           .inputs = (const FileId *)c->inputs.data,
                           .n_inputs = BUFFER_COUNT(c->inputs, FileId),
                           .threads = thread_count(),
                           .progress = show_progress};
    if (splits()) TRY(plan_shards(c, &params, err));
    params.shard_tensors = c->shard_tensors;
    params.n_shards = c->n_shards;
    TRY((dry_run ? qn_export_check : qn_export)(c->source, c->output, &params, err));
    progress_clear();
    return report_result(c, err);
}

/* Weights that the source does not read are still not to be replaced. */
static bool add_weights_file(void *inputs, const char *path, const char *name) {
    FileId id;
    if (strstr(name, ".safetensors") && qn_file_id(&id, path)) buffer_add(inputs, &id, sizeof(id));
    return true;
}

static int open_folder(Conversion *c) {
    QuernError err;
    struct stat info;
    if (!stat(c->folder, &info) && !S_ISDIR(info.st_mode)) {
        qn_error_set(&err, QUERN_ERR_ARGUMENT, "%s: not a folder", c->folder);
        qn_error_hint(&err, "name the folder with config.json; for a GGUF, use quern-quantize");
        return report_error(&err);
    }
    if (base || base_id || is_peft_folder(c->folder)) {
        if (head_only || tower_only)
            return report_usage("%s: does not apply to an adapter",
                                head_only ? "--mtp" : "--mmproj");
        if (vocab_only || fp8_as_q8)
            return report_usage("%s: does not apply to an adapter",
                                vocab_only ? "--vocab-only" : "--fp8-as-q8");
        const int status = open_adapter(&c->source, &c->base_model, c->folder, base, base_id);
        if (!status && lacks_tower_pairs(c->source))
            report_warning(
                "the changes to the vision tower are left out, so the adapter serves only text");
        return status;
    }
    if (vocab_only && !qn_visit_files(c->folder, 0, add_weights_file, &c->inputs))
        c->inputs.failed = true;
    unsigned flags = SOURCE_VOCAB;
    if (tower_only) flags |= SOURCE_VISION;
    if (!no_head) flags |= head_only ? SOURCE_HEAD_ONLY : SOURCE_HEAD;
    if ((vocab_only ? qn_source_settings : qn_source_open)(&c->source, c->folder, flags, &err))
        return report_error(&err);
    const char *fault = qn_checkpoint_head_fault(c->source);
    if (fault) report_warning("the prediction head is left out: %s", fault);
    return EXIT_OK;
}

static void mention_tower(const char *folder) {
    Source *tower;
    if (qn_source_settings(&tower, folder, SOURCE_VISION, NULL)) return;
    qn_source_close(tower);
    report_warning(
        "the model also sees: --mmproj writes its vision file, which needs a name of its own");
}

static int convert_folder(const char *folder, const char *repo) {
    QuernError err;
    Conversion c = {.folder = folder, .repo = repo};
    int status = open_folder(&c);
    if (!status && convert(&c, &err)) status = report_error(&err);
    if (!status && !tower_only && !head_only && !vocab_only) mention_tower(folder);
    free(c.shard_tensors);
    free(c.types);
    free(c.inputs.data);
    qn_gguf_close(&c.keys);
    qn_source_close(c.source);
    qn_source_close(c.base_model);
    return status;
}

static bool is_utf8(const char *text) {
    json_t *string = json_string(text);
    json_decref(string);
    return string != NULL;
}

/* Until the checkpoint is read, "auto" stands for its type. */
static int check_pattern(void) {
    QuernError err;
    char output[PATH_MAX];
    if (!pattern) return EXIT_OK;
    if (is_one_of(pattern, type_names))
        return report_usage("-o %s: takes a file, such as ./%s; --type chooses the type", pattern,
                            pattern);
    if (cli.json && qn_is_stdout(pattern))
        return report_usage("--json and -o -: both need standard output");
    if (splits() && names_stream(pattern))
        return report_usage("-o %s: shards need a file's name", pattern);
    if (is_folder(pattern)) return EXIT_OK;
    if (fill_pattern(output, pattern, type_name, &err)) return report_usage_error(&err);
    return check_output(output, &err) ? report_error(&err) : EXIT_OK;
}

/* Whatever can be refused is, before the weights are downloaded. */
static QuernStatus vet_folder(void *user, const char *folder, QuernError *err) {
    QuernVocab *vocab;
    Source *source;
    Gguf keys = {0};
    TRY(vet_checkpoint(user, folder, err));
    TRY(quern_vocab_open(&vocab, folder, err));
    quern_vocab_close(vocab);
    TRY(qn_source_settings(&source, folder, tower_only ? SOURCE_VISION : 0, err));
    const bool can_reread = card.metadata && !names_stream(card.metadata);
    const CardParams params = {.skip_card = card.skip_card,
                               .metadata = can_reread ? card.metadata : NULL};
    const QuernStatus status = add_card_keys(&keys, source, &params, NULL, err);
    qn_gguf_close(&keys);
    qn_source_close(source);
    return status;
}

static int run(int n_operands, char **operands) {
    const bool flag_given = option_given("-m") || option_given("-hf");
    if (n_operands && flag_given) return report_usage("DIR, -m and -hf: give only one of them");
    if (!n_operands && !flag_given) return report_usage("no checkpoint: give DIR or -hf REPO");
    if (remote && option_given("-m")) return report_usage("--remote: takes REPO, not -m");
    if (card.name && !is_utf8(card.name)) return report_usage("--name: not valid UTF-8");
    if (head_only && (no_head || vocab_only))
        return report_usage("--mtp and %s: give only one of them",
                            no_head ? "--no-mtp" : "--vocab-only");
    if (tower_only && (head_only || vocab_only))
        return report_usage("--mmproj and %s: give only one of them",
                            head_only ? "--mtp" : "--vocab-only");
    if (tower_only && splits())
        return report_usage(
            "--mmproj: llama.cpp reads a vision file only in one piece, so it is not split");
    if (base && base_id) return report_usage("--base and --base-model-id: give only one of them");
    int status = check_pattern();
    if (status) return status;
    if (n_operands && !remote) return convert_folder(operands[0], NULL);

    const HubParams hub = {.kind = HUB_CHECKPOINT, .vocab_only = vocab_only, .vet = vet_folder};
    if (!n_operands) {
        const char *folder;
        status = find_model_as(&folder, hub);
        return status ? status : convert_folder(folder, NULL);
    }
    char *fetched = NULL;
    status = fetch_model_as(&fetched, operands[0], hub);
    if (!status) status = convert_folder(fetched, operands[0]);
    free(fetched);
    return status;
}

static const Section sections[] = {
    {"Checkpoints",
     "A folder needs config.json, a tokenizer, and F32, F16, BF16 or FP8 weights in "
     "model.safetensors or in the shards that model.safetensors.index.json lists. FP8 weights are "
     "multiplied by their scales, and become bf16 unless a type is named. The experts of gpt-oss "
     "may be MXFP4, and then stay so. Of a model that also sees or hears, the text part is "
     "converted, unless --mmproj is given. Settings that config.json leaves out get the defaults "
     "of transformers.\n\n"
     "A model type, setting or tensor that quern cannot honour is refused by name, before anything "
     "is written. Norms, biases, routers and position embeddings are always stored as F32. Tied "
     "embeddings are stored once.\n\n"
     "A multi-token-prediction head is kept, as the block after the last, for quern-speculative "
     "and quern-server to draft with. With --mtp the file has only the head, the embeddings and "
     "the output, and a name that the tool chooses starts with mtp-."},
    {"Vision files",
     "A model that sees becomes two files. --mmproj writes the second: the tower, its projector, "
     "and the image processor's settings from processor_config.json or preprocessor_config.json. A "
     "name that the tool chooses starts with mmproj-. The patches' kernel and the positions stay "
     "F32. A processor's setting that quern cannot honour, such as do_pan_and_scan, is refused by "
     "name."},
    {"The model card",
     "The front matter of README.md gives the name, licence, tags, languages, base models and "
     "datasets, under the keys that llama.cpp's converter writes. What it leaves out comes from "
     "_name_or_path in config.json, and then from the folder's own name. Values that are local "
     "paths are left out.\n\n"
     "--metadata takes an object such as {\"general.author\": \"Ann\", \"general.tags\": "
     "[\"chat\"]}. A null removes a key of the card."},
    {"Adapters",
     "A folder with adapter_config.json and adapter_model.safetensors becomes a LoRA adapter, in "
     "f32 unless a type is named. Only the settings of its base model are needed. What is more "
     "than a plain LoRA, such as DoRA or modules_to_save, is refused by name."},
    {"Output", "The file depends on the folder's contents, its name and the options alone, not on "
               "threads or the CPU. With --json, standard output gets an object with output, "
               "architecture, type, n_tensors, n_params, tensor_bytes and n_files.\n\n"
               "In the file's name, {ftype}, {outtype} and {} become its type, such as bf16, and "
               "{FTYPE} and {OUTTYPE} the same in capitals. {{ and }} stand for braces. Given a "
               "folder, the tool names the file after the model, as in "
               "SmolLM2-135M-Instruct-BF16.gguf; a model from the hub goes to the current folder. "
               "Names that it chooses, those of shards too, are printed on standard output."},
    {0},
};

static const Example examples[] = {
    {"Convert a folder, keeping its precision.", "quern-convert SmolLM2-135M -o smol.gguf"},
    {"Fetch a checkpoint and store it in 8 bits.",
     "quern-convert -hf HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf --type q8_0"},
    {0},
};

static const Tool tool = {
    .name = "convert",
    .summary = "convert a Hugging Face checkpoint or adapter to GGUF",
    .usage = "[options] DIR [-o OUT.gguf]\n[options] -hf REPO [-o OUT.gguf]\n[options] ADAPTER_DIR "
             "[--base DIR] [-o OUT.gguf]",
    .description = "Writes a checkpoint's settings, tokenizer and weights as one GGUF file that "
                   "quern and llama.cpp can run. Weights stream through a few rows at a time, so a "
                   "model of any size converts in little memory.",
    .sections = sections,
    .examples = examples,
    .options = options,
    .max_operands = 1,
    .operand_files = COMPLETE_FOLDER,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
