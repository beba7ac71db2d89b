/* quern-convert: a Hugging Face checkpoint to GGUF. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/json_out.h"
#include "common/fetch.h"
#include "common/flags.h"
#include "common/outputs.h"
#include "export/export.h"
#include "recipe/recipe.h"

static const char *pattern, *type_name, *model_name;
static char output[PATH_MAX]; /* the pattern, filled in */

static const char *const type_names[] = {"auto", "f32", "f16", "bf16", "q8_0", NULL};

static const Option options[] = {
    {.names = "-o --output --outfile",
     .value = "FILE",
     OPT_STRING(&pattern),
     .complete = COMPLETE_GGUF,
     .help = "the GGUF file to write, or - for standard output; {ftype} in it becomes the type"},
    {.names = "--type --outtype",
     .value = "TYPE",
     OPT_STRING(&type_name),
     .choices = type_names,
     .initial = "auto",
     .help = "the type of the matrices; auto keeps the checkpoint's, and quern-quantize has "
             "smaller ones"},
    {.names = "--name --model-name",
     .value = "NAME",
     OPT_STRING(&model_name),
     .help = "store this as general.name"},
    {.group = thread_options},
    {.heading = "In the place of DIR", .group = model_options},
    {0},
};

/* Fills in the fields that llama.cpp's converter knows. As there, they stand in the last part of
 * the path alone. */
static QuernStatus name_output(const char *type, QuernError *err) {
    char lower[32] = "", upper[32] = "";
    for (size_t i = 0; type[i] && i + 1 < sizeof(lower); i++) {
        lower[i] = (char)tolower((uint8_t)type[i]);
        upper[i] = (char)toupper((uint8_t)type[i]);
    }
    const char *const fields[][2] = {
        {"{{", "{"},        {"}}", "}"},          {"{}", lower},      {"{0}", lower},
        {"{ftype}", lower}, {"{outtype}", lower}, {"{FTYPE}", upper}, {"{OUTTYPE}", upper},
    };
    const char *name = file_name_of(pattern);
    size_t length = 0;
    for (const char *at = pattern; *at;) {
        Text from = {at, 1}, to = from;
        if (at >= name && (*at == '{' || *at == '}')) {
            size_t i = 0;
            while (i < COUNT(fields) && !text_starts(text_of(at), text_of(fields[i][0]))) i++;
            if (i == COUNT(fields))
                return FAIL(
                    err, QUERN_ERR_ARGUMENT,
                    "-o: '%s' starts none of {ftype}, {FTYPE}, {outtype}, {OUTTYPE} and {}; "
                    "for a brace itself, write two",
                    at);
            from = text_of(fields[i][0]);
            to = text_of(fields[i][1]);
        }
        if (to.size >= sizeof(output) - length)
            return FAIL(err, QUERN_ERR_ARGUMENT, "-o: the name is too long");
        memcpy(output + length, to.data, to.size);
        length += to.size;
        at += from.size;
    }
    output[length] = '\0';
    return QUERN_OK;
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

static QuernStatus report_result(const Gguf *model, const WeightType *const *types,
                                 const Preset *preset, QuernError *err) {
    Text family;
    json_int_t weights = 0, bytes = 0;
    qn_gguf_text(qn_gguf_key(model, "general.architecture"), 0, &family);
    for (size_t i = 0; i < model->n_tensors; i++) {
        const int64_t count = model->tensors[i].dims[0] * tensor_rows(&model->tensors[i]);
        weights += count;
        bytes += (json_int_t)type_bytes(types[i], count);
    }
    report_note("%s: %.*s, %s, %.1f million weights in %.1f MiB of tensors", output,
                (int)family.size, family.data, preset->name, (double)weights / 1e6,
                (double)bytes / 0x1p20);
    if (!cli.json) return QUERN_OK;
    const WeightType *type = qn_preset_namesake(preset);
    return print_json(json_pack("{so ss% ss sI sI sI}", "output", json_text(output), "architecture",
                                family.data, family.size, "type", type->name, "n_tensors",
                                (json_int_t)model->n_tensors, "n_params", weights, "tensor_bytes",
                                bytes),
                      err);
}

/* `types` has room for two entries per tensor. */
static QuernStatus convert(const Source *source, const WeightType **types, QuernError *err) {
    const Gguf *model = qn_source_gguf(source);
    const WeightType **wanted = types + model->n_tensors;
    const Recipe recipe = {.preset = strcmp(type_name, "auto") ? qn_preset_named(type_name) : NULL};
    TRY(qn_choose_types(model, &recipe, types, wanted, err));
    for (size_t i = 0; i < model->n_tensors; i++) /* MXFP4 experts have nothing to gain */
        if (model->tensors[i].type->unpack) types[i] = wanted[i] = model->tensors[i].type;
    report_fallbacks(model, types, wanted);

    int64_t file_type;
    qn_gguf_int(qn_gguf_key(model, "general.file_type"), 0, &file_type);
    const Preset *preset = recipe.preset ? recipe.preset : qn_preset((int)file_type);
    TRY(name_output(preset->name, err));

    const Text name = {model_name, model_name ? strlen(model_name) : 0};
    const GgufKey key = {.name = "general.name", .type = GGUF_STRING, .count = 1, .data = &name};
    const ExportParams params = {.types = types,
                                 .preset = recipe.preset,
                                 .keys = &key,
                                 .n_keys = model_name != NULL,
                                 .threads = thread_count(),
                                 .progress = show_progress};
    TRY(qn_export(source, output, &params, err));
    progress_clear();
    return report_result(model, types, preset, err);
}

static int convert_folder(const char *folder) {
    QuernError err;
    struct stat info;
    if (!stat(folder, &info) && !S_ISDIR(info.st_mode)) {
        qn_error_set(&err, QUERN_ERR_ARGUMENT, "%s: not a folder", folder);
        qn_error_hint(&err, "name the folder with config.json; for a GGUF, use quern-quantize");
        return report_error(&err);
    }
    Source *source;
    if (qn_source_open(&source, folder, SOURCE_VOCAB, &err)) return report_error(&err);
    const WeightType **types = calloc(2 * qn_source_gguf(source)->n_tensors, sizeof(*types));
    const QuernStatus status = types ? convert(source, types, &err) : FAIL_MEMORY(&err);
    free(types);
    qn_source_close(source);
    return status ? report_error(&err) : EXIT_OK;
}

static bool is_utf8(const char *text) {
    json_t *string = json_string(text);
    json_decref(string);
    return string != NULL;
}

/* Until the checkpoint is read, "auto" stands for its type. */
static int check_pattern(void) {
    QuernError err;
    struct stat info;
    if (!pattern) return report_usage("no output: give -o FILE");
    if (is_one_of(pattern, type_names))
        return report_usage("-o %s: takes a file, such as ./%s; --type chooses the type", pattern,
                            pattern);
    if (cli.json && qn_is_stdout(pattern))
        return report_usage("--json and -o -: both need standard output");
    if (name_output(type_name, &err)) return report_usage_error(&err);
    if (!check_output(output, &err)) return EXIT_OK;
    if (!stat(output, &info) && S_ISDIR(info.st_mode))
        qn_error_hint(&err, "name the file too, as in -o '%s%smodel-{FTYPE}.gguf'", output,
                      text_ends(text_of(output), TEXT("/")) ? "" : "/");
    return report_error(&err);
}

static QuernStatus vet_with_tokenizer(void *user, const char *folder, QuernError *err) {
    QuernVocab *vocab;
    TRY(vet_checkpoint(user, folder, err));
    TRY(quern_vocab_open(&vocab, folder, err));
    quern_vocab_close(vocab);
    return QUERN_OK;
}

static int run(int n_operands, char **operands) {
    const bool flag_given = option_given("-m") || option_given("-hf");
    if (n_operands && flag_given) return report_usage("DIR, -m and -hf: give only one of them");
    if (!n_operands && !flag_given) return report_usage("no checkpoint: give DIR or -hf REPO");
    if (model_name && !is_utf8(model_name)) return report_usage("--name: not valid UTF-8");
    int status = check_pattern();
    if (status) return status;
    if (n_operands) return convert_folder(operands[0]);

    const char *folder;
    status = find_model_as(&folder, (HubParams){.kind = HUB_CHECKPOINT, .vet = vet_with_tokenizer});
    return status ? status : convert_folder(folder);
}

static const Section sections[] = {
    {"Checkpoints",
     "A folder needs config.json, a tokenizer, and F32, F16 or BF16 weights in model.safetensors "
     "or in the shards that model.safetensors.index.json lists. The experts of gpt-oss may be "
     "MXFP4, and then stay so. Of a model that also sees or hears, the text part is converted. "
     "Settings that config.json leaves "
     "out get the defaults of transformers.\n\n"
     "A model type, setting or tensor that quern cannot honour is refused by name, before anything "
     "is written. Norms, biases, routers and position embeddings are always stored as F32. Tied "
     "embeddings "
     "are stored once."},
    {"Output",
     "The file depends on the checkpoint's contents and the options alone, not on paths, threads "
     "or the CPU. With --json, standard output gets an object with output, architecture, type, "
     "n_tensors, n_params and tensor_bytes.\n\n"
     "In the file's name, {ftype}, {outtype} and {} become its type, such as bf16, and {FTYPE} and "
     "{OUTTYPE} the same in capitals. {{ and }} stand for braces."},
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
    .summary = "convert a Hugging Face checkpoint to GGUF",
    .usage = "[options] DIR -o OUT.gguf\n[options] -hf REPO -o OUT.gguf",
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
