/* quern-convert: a Hugging Face checkpoint to GGUF. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/flags.h"
#include "common/json_out.h"
#include "model/export.h"
#include "model/recipe.h"

static const char *output, *type_name, *model_name;

static const Option options[] = {
    {.names = "-o --output --outfile",
     .value = "FILE",
     OPT_STRING(&output),
     .complete = COMPLETE_GGUF,
     .help = "the GGUF file to write, or - for standard output"},
    {.names = "--type --outtype",
     .value = "TYPE",
     OPT_STRING(&type_name),
     .choices = CHOICES("auto", "f32", "f16", "bf16", "q8_0"),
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
        if (types[i] != wanted[i] && !count++) first = i;
    }
    if (count)
        report_warning("rows do not fit %s in %zu of the tensors, which get %s; the first is %s",
                       wanted[first]->name, count, types[first]->name, model->tensors[first].name);
}

static QuernStatus report_result(const Gguf *model, const WeightType *const *types,
                                 const Preset *preset, QuernError *err) {
    Text family;
    int64_t file_type;
    json_int_t weights = 0, bytes = 0;
    qn_gguf_text(qn_gguf_key(model, "general.architecture"), 0, &family);
    qn_gguf_int(qn_gguf_key(model, "general.file_type"), 0, &file_type);
    if (!preset) preset = qn_preset((int)file_type);
    for (size_t i = 0; i < model->n_tensors; i++) {
        const int64_t count = model->tensors[i].dims[0] * tensor_rows(&model->tensors[i]);
        weights += count;
        bytes += (json_int_t)type_bytes(types[i], count);
    }
    report_note("%s: %.*s, %s, %.1f million weights in %.1f MiB of tensors", output,
                (int)family.size, family.data, preset->name, (double)weights / 1e6,
                (double)bytes / 0x1p20);
    if (!cli.json) return QUERN_OK;
    const WeightType *type = qn_type(strcmp(preset->name, "MXFP4_MOE") ? preset->base : TYPE_MXFP4);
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
    return report_result(model, types, recipe.preset, err);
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

static int run(int n_operands, char **operands) {
    const bool flag_given = option_given("-m") || option_given("-hf");
    if (n_operands && flag_given) return report_usage("DIR, -m and -hf: give only one of them");
    if (!n_operands && !flag_given) return report_usage("no checkpoint: give DIR or -hf REPO");
    if (!output) return report_usage("no output: give -o FILE");
    if (cli.json && !strcmp(output, "-"))
        return report_usage("--json and -o -: both need standard output");
    if (model_name && !is_utf8(model_name)) return report_usage("--name: not valid UTF-8");
    if (n_operands) return convert_folder(operands[0]);

    const char *folder;
    const int status = find_model(&folder, false);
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
     "n_tensors, n_params and tensor_bytes."},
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
