/* quern-quantize: a model with its weights in smaller types. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "base/output.h"
#include "common/card.h"
#include "format/gguf_layouts.h"
#include "model/adapter.h"
#include "model/head.h"
#include "model/source/checkpoint.h"
#include "model/source/override.h"
#include "model/source/peft.h"
#include "quantize/calibrate.h"
#include "quantize/sample.h"

/* Whether TYPE is among the operands. */
static bool has_type(void) {
    return !flags.recipe_in && !has_budget();
}

static void show_progress(void *arg, uint64_t done, uint64_t total) {
    (void)arg;
    progress_show(flags.dry_run ? "measuring" : "quantizing", (double)done, (double)total);
}

/* A folder gets the keys that quern-convert gives it, under those of --override-kv. */
static QuernStatus add_card(QuantizeJob *job, QuernError *err) {
    Gguf keys = {0};
    Buffer readme = {0};
    QuernStatus status = add_card_keys(&keys, job->source, NULL, &readme, err);
    if (readme.size) memcpy(new_input(job), readme.data, sizeof(FileId));
    free(readme.data);
    if (!status && option_given("--prune-layers")) /* its new keys follow these, as in a file */
        status = qn_source_override(job->source, &keys, err);
    if (!status) status = qn_gguf_copy_keys(&keys, &flags.keys, err);
    qn_gguf_close(&flags.keys);
    flags.keys = keys;
    return status;
}

static QuernStatus refuse_text_flags(QuernError *err) {
    static const char *const for_text[] = {"--calibrate",
                                           "--imatrix",
                                           "--lora",
                                           "--lora-scaled",
                                           "--prune-layers",
                                           "--no-mtp",
                                           "--token-embedding-type",
                                           "--output-tensor-type",
                                           "--leave-output-tensor"};
    for (size_t i = 0; i < COUNT(for_text); i++)
        if (option_given(for_text[i]))
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: does not apply to a vision file",
                        for_text[i]);
    return QUERN_OK;
}

/* Merging reports an adapter that does not open. */
static void warn_of_tower_pairs(QuernAdapter adapter, const Source *model) {
    Lora lora;
    if (!qn_adapter_open(&lora, adapter, model, NULL) && lacks_tower_pairs(lora.source))
        report_warning("%s: its changes to the vision tower are not merged, so the result is right "
                       "only for text",
                       adapter.path);
    qn_adapter_close(&lora);
}

/* Adapters name the layers of IN, so they come first. */
static QuernStatus open_source(QuantizeJob *job, QuernError *err) {
    size_t n_adapters;
    const QuernAdapter *adapters = flag_adapters(&n_adapters);
    const bool spoils_head = option_given("--rescale-norms");
    const unsigned head = flags.no_head || spoils_head ? 0 : SOURCE_HEAD;
    TRY(qn_source_open(&job->source, job->input, SOURCE_VOCAB | head, err));
    if (qn_is_vision_file(qn_source_gguf(job->source))) TRY(refuse_text_flags(err));
    if (flags.no_head && qn_source_has_mtp_layer(job->source))
        return FAIL(err, QUERN_ERR_ARGUMENT, "--no-mtp: is for a checkpoint; use --prune-layers %d",
                    qn_first_prediction_layer(qn_source_gguf(job->source)));
    const char *fault = qn_checkpoint_head_fault(job->source);
    if (spoils_head && !flags.no_head && qn_checkpoint_has_head(job->source))
        fault = "--rescale-norms would spoil it";
    if (fault) report_warning("the prediction head is left out: %s", fault);
    if (qn_source_dropped(job->source))
        report_warning("%s: its %zu tensors for images, sound or drafting are left out", job->input,
                       qn_source_dropped(job->source));
    TRY(add_card(job, err));
    for (size_t i = 0; i < n_adapters; i++) warn_of_tower_pairs(adapters[i], job->source);
    if (n_adapters) TRY(qn_source_merge(&job->source, adapters, n_adapters, err));
    if (option_given("--prune-layers") && qn_source_prune(&job->source, flags.pruned, err)) {
        qn_error_prefix(err, "--prune-layers");
        return err->status;
    }
    job->model = qn_source_gguf(job->source);
    return QUERN_OK;
}

static bool places_threads(void) {
    return option_given("--cpu-mask") || option_given("--cpu-range") ||
           option_given("--cpu-strict") || option_given("--numa");
}

/* Calibration's threads inherit the process's CPUs. */
static QuernStatus choose_cpus(QuantizeJob *job, QuernError *err) {
    set_priority();
    job->affinity.threads = thread_count();
    if (!places_threads()) return QUERN_OK;
    QuernModelParams model = {0};
    set_cpu_flags(&model, &(QuernContextParams){0});
    TRY(qn_affinity_init(&job->affinity, model.threads, ALL_CORES, model.cpus, err));
    if (job->affinity.narrowed) qn_os_set_affinity(&job->affinity.cpus);
    return QUERN_OK;
}

static QuernStatus open_rung(const QuantizeJob *job, Rung *rung, QuernError *err) {
    const size_t n = job->model->n_tensors + 1;
    rung->types = calloc(4 * n, sizeof(*rung->types));
    rung->errors = calloc(n, sizeof(*rung->errors));
    if (!rung->types || !rung->errors) return FAIL_MEMORY(err);
    rung->wanted = rung->types + n;
    rung->listed = rung->wanted + n;
    rung->fixed = rung->listed + n;
    rung->params = (ExportParams){
        .types = rung->types,
        .inputs = job->inputs,
        .keep_split = flags.keep_split,
        .threads = job->affinity.threads,
        .affinity = places_threads() ? &job->affinity : NULL,
        .importance = job->importance,
        .errors = reports_errors(job) ? rung->errors : NULL,
        .progress = show_progress,
    };
    return QUERN_OK;
}

static QuernStatus open_job(QuantizeJob *job, QuernError *err) {
    TRY(check_text_exists(job, err));
    TRY(open_source(job, err));
    job->stored = calloc(job->model->n_tensors + 1, sizeof(*job->stored));
    job->importance = calloc(job->model->n_tensors + 1, sizeof(*job->importance));
    if (!job->stored || !job->importance) return FAIL_MEMORY(err);
    for (size_t i = 0; i < job->model->n_tensors; i++)
        job->stored[i] = qn_source_original(job->source, &job->model->tensors[i])->type;
    EACH_RUNG(rung, job) TRY(open_rung(job, rung, err));
    if (flags.overrides_file) TRY(read_overrides(new_input(job), err));
    flags.recipe.has_imatrix = flags.imatrix != NULL;
    return open_calibration(job, err);
}

static void close_job(QuantizeJob *job) {
    for (int i = 0; i < job->n_rungs; i++) {
        qn_output_close(job->rungs[i].recipe_file);
        free(job->rungs[i].errors);
        free(job->rungs[i].types);
    }
    free(job->rungs);
    free(job->importance_values);
    free(job->importance);
    free(job->stored);
    qn_source_close(job->source);
}

/* A merged tensor is rounded again even if it keeps its type. */
static QuernStatus check_changes(const QuantizeJob *job, const Rung *rung, QuernError *err) {
    for (size_t i = 0; i < job->model->n_tensors; i++) {
        const GgufTensor *t = &job->model->tensors[i];
        if (rung->types[i] == t->type && job->stored[i] == t->type) continue;
        if (flags.allow_requantize || !job->stored[i]->unpack) continue;
        qn_error_set(err, QUERN_ERR_UNSUPPORTED, "%s: tensor %s is already quantized, as %s",
                     job->input, t->name, job->stored[i]->name);
        qn_error_hint(err, "start from the f16 or bf16 model, or pass --allow-requantize");
        return QUERN_ERR_UNSUPPORTED;
    }
    return QUERN_OK;
}

/* Finds whatever can be found wrong before the work. */
static QuernStatus plan(QuantizeJob *job, QuernError *err) {
    EACH_RUNG(rung, job) {
        TRY(plan_calibration(job, rung, err));
        TRY(check_changes(job, rung, err));
    }
    TRY(load_importance(job, err));
    EACH_RUNG(rung, job) {
        rung->params.keys = flags.keys.keys;
        rung->params.n_keys = flags.keys.n_keys;
        rung->params.n_inputs = job->n_inputs;
        TRY(open_recipe_file(job, rung, err));
    }
    return QUERN_OK;
}

static void list_targets(ExportTarget *targets, const Rung *rungs, int n_rungs, bool with_paths) {
    for (int i = 0; i < n_rungs; i++)
        targets[i] = (ExportTarget){with_paths ? rungs[i].output : NULL, &rungs[i].params};
}

QuernStatus check_export(const QuantizeJob *job, const Rung *rungs, int n_rungs, QuernError *err) {
    ExportTarget targets[MAX_RUNGS];
    list_targets(targets, rungs, n_rungs, job->checks_output);
    return qn_export_check_all(job->source, targets, n_rungs, err);
}

QuernStatus write_rungs(const QuantizeJob *job, Rung *rungs, int n_rungs, QuernError *err) {
    for (int i = 0; i < n_rungs; i++)
        TRY(qn_export_size(job->source, &rungs[i].params, &rungs[i].size, err));
    if (flags.dry_run) TRY(check_export(job, rungs, n_rungs, err));
    /* A recipe must fail before OUT is replaced, but be printed only after a success. */
    const bool printed = flags.recipe_out && qn_is_stdout(flags.recipe_out);
    for (int i = 0; i < n_rungs && !printed; i++) TRY(write_recipe(job, &rungs[i], err));
    if (!flags.dry_run || rungs[0].params.errors) {
        ExportTarget targets[MAX_RUNGS];
        list_targets(targets, rungs, n_rungs, !flags.dry_run);
        TRY(qn_export_all(job->source, targets, n_rungs, err));
    }
    progress_clear();
    for (int i = 0; i < n_rungs; i++) {
        if (printed) TRY(write_recipe(job, &rungs[i], err));
        if (rungs[i].recipe_file) TRY(qn_output_commit(rungs[i].recipe_file, err));
    }
    return QUERN_OK;
}

static QuernStatus quantize(QuantizeJob *job, QuernError *err) {
    TRY(open_job(job, err));
    TRY(plan(job, err));
    TRY(option_given("--calibrate") ? calibrate(job, err)
                                    : write_rungs(job, job->rungs, job->n_rungs, err));
    return report_job(job, err);
}

static int run_operands(int n_operands, char **operands) {
    QuantizeJob job = {0};
    QuernError err;
    int status = EXIT_OK;
    if (check_flags(&err) || check_calibration_flags(&err) ||
        take_operands(&job, n_operands, operands, has_type(), &err) || choose_cpus(&job, &err))
        status = err.status == QUERN_ERR_MEMORY ? report_error(&err) : report_usage_error(&err);
    else if (quantize(&job, &err))
        status = job.source && err.status == QUERN_ERR_ARGUMENT ? report_usage_error(&err)
                                                                : report_error(&err);
    close_calibration(status == EXIT_OK);
    close_job(&job);
    return status;
}

static int run(int n_operands, char **operands) {
    if (!option_given("-m") && !option_given("-hf"))
        return n_operands ? run_operands(n_operands, operands)
                          : report_usage("missing operand: give IN [OUT] TYPE");
    if (n_operands == MAX_OPERANDS)
        return report_usage("%s: -m or -hf names the input already", operands[0]);
    char *words[MAX_OPERANDS] = {0};
    for (int i = 0; i < n_operands; i++) words[i + 1] = operands[i];
    if (option_given("-hf") && !flags.dry_run && !names_output(n_operands + 1, words, has_type()))
        return report_usage("-hf: give OUT, which would otherwise be in the hub's cache");
    const char *input;
    const int status = find_model(&input, false);
    words[0] = (char *)input;
    return status ? status : run_operands(n_operands + 1, words);
}

static const Option options[] = {
    {.heading = "Types", .group = type_options},
    {.heading = "Importance", .group = importance_options},
    {.heading = "Changing the model", .group = editing_options},
    {.heading = "Calibration", .group = calibration_options},
    {.heading = "Output", .group = output_options},
    {.heading = "Threads", .group = thread_options},
    {.group = cpu_options},
    {.heading = "In the place of IN", .group = model_options},
    {0},
};

static const Section sections[] = {
    {"Types",
     "A TYPE names a mixture: most matrices get its base type, the sensitive ones get more bits, "
     "and norms and biases are copied. The choices are those of llama-quantize, whose numbers and "
     "short names (Q4_K for Q4_K_M) work too. COPY changes only the tensors that options name.\n\n"
     "Where a type's blocks do not divide a tensor's rows, a type with blocks of 32 stands in, or "
     "else f16. The report counts these fallbacks.\n\n"
     "A recipe is a JSON object with recipe_version (1), preset (a TYPE or null) and tensors, "
     "which maps names to types. The other options for types win over it."},
    {"Vision files",
     "A vision file takes the same types, and Q8_0 is the usual one. Its patches' kernel, its "
     "positions and Gemma's projection are copied, since llama.cpp needs them in floats. Options "
     "that need a text model, such as --imatrix and --calibrate, are refused. A checkpoint folder "
     "gives its text model; quern-convert --mmproj writes its vision file."},
    {"Ladders",
     "A list of types, such as Q4_K_M,Q6_K,Q8_0, writes a file for each, with its name for {type} "
     "in OUT and in --save-recipe. Each has the bytes that it would have alone. The model is read "
     "once, and a tensor is encoded once for all the types that agree on it. All outputs are "
     "checked before the work, and none appears until all are whole.\n\n"
     "With --calibrate the files are made one after the other, and each appears when it is done. "
     "They share one state, named after the first. --bpw and --size take lists too, which share "
     "one measurement; {type} is then 4.5bpw or 350M."},
    {"Changing the model",
     "--lora merges an adapter, a GGUF file or a PEFT folder, into the weights. The sums are made "
     "in f32 and rounded once, to the new type; with COPY that is the old one. Adapted embeddings "
     "are parted from an output that was tied to them.\n\n"
     "--prune-layers renumbers the layers that stay, and each keeps its settings. Adapters and the "
     "importance matrix go by the numbers of IN, and patterns and recipes by those of OUT. A "
     "choice "
     "that quern or llama.cpp would run wrongly is refused."},
    {"Importance",
     "An importance matrix says how much each column of each matrix matters, and lowers the loss "
     "at every size. Under four bits, use one; IQ1 needs one, or --calibrate. Both of llama.cpp's "
     "formats are read. One that lacks a layer's matrix, or was made for other shapes, is refused "
     "before the work starts. Tensors that no run reaches, such as a prediction block's, need no "
     "entry."},
    {"Calibration",
     "--calibrate runs the model on text, one op at a time, and rounds each matrix so that its "
     "errors cancel on such text and make up for those of the matrices before it. The types are "
     "those of TYPE with an importance matrix. Weights then move further than in plain rounding, "
     "so the report's errors grow although the model is closer; -v shows the errors in outputs. "
     "The file aims at the original's logits, and takes the original's adapters.\n\n"
     "The model writes that text itself, from --seed: prose, code, mathematics, other languages, "
     "and chat in its own template. For this a rounded copy of it has to fit in memory. TEXT adds "
     "the kinds of text that the model is for, and gives a third of the chunks, or as many as it "
     "has. An encoder cannot write, so it needs TEXT and takes it alone. The word after "
     "--calibrate is TEXT unless it is an option, a model or a TYPE. For an importance matrix from "
     "the file of --save-sample, pass --parse-special.\n\n"
     "--bpw and --size first measure how much each tensor matters, and then choose the types. "
     "Options for types win over them. --bpw counts the tensors, as the report does, and --size "
     "the whole file. With --dry-run they only choose, and --save-recipe keeps the choice.\n\n"
     "After an interruption the same command goes on from OUT.calibration, and gives the same "
     "bytes. State from another model, text or seed is discarded. The disk needs room for both "
     "the state and OUT, which is checked before the work, as is memory. The bytes of a "
     "calibrated file do not depend on the threads, but may on the CPU and the release of "
     "OpenBLAS."},
    {"Output",
     "OUT appears whole or not at all, and its bytes depend on neither the threads nor the CPU. A "
     "weight that is NaN, infinite or too large for its type is an error that gives its place. A "
     "dry run refuses whatever the real run would refuse before its work; name OUT to have that "
     "checked too.\n\n"
     "A line for each tensor and a summary go to standard output, unless -q is given; a dry run "
     "always gives the summary. A tensor's "
     "error is the norm of its weights' errors over the norm of its weights; the weighted error "
     "counts each by its importance.\n\n"
     "With --json each output has a line with input, output, type, dry_run, size (in bytes, as "
     "one file), bpw and tensors. Each tensor has name, shape, input_type, type, fallback_from, "
     "size, error and weighted_error; what does not apply is null."},
    {0},
};

static const Example examples[] = {
    {"Make a 4-bit model.", "quern-quantize model-f16.gguf model-q4.gguf Q4_K_M"},
    {"Make three sizes in one pass.",
     "quern-quantize model-f16.gguf 'model-{type}.gguf' Q4_K_M,Q6_K,Q8_0"},
    {"Start from a checkpoint, and keep attention at 8 bits.",
     "quern-quantize --tensor-type attn=q8_0 SmolLM2-135M/ small.gguf Q4_K_M"},
    {"Use an importance matrix, and the mixture of another file.",
     "quern-quantize --imatrix imatrix.gguf --recipe published.gguf tuned-f16.gguf tuned.gguf"},
    {"Make a closer 4-bit model, with no text at hand.",
     "quern-quantize --calibrate model-f16.gguf model-q4.gguf Q4_K_M"},
    {"Make the best model that fits in 4 GiB, with some text of your own.",
     "quern-quantize --calibrate sample.txt --size 4GiB model-f16.gguf model-4g.gguf"},
    {"Find the size at once.",
     "quern-quantize --dry-run --no-errors --json model-f16.gguf Q5_K_M | jq .size"},
    {0},
};

static char description[sizeof(names.phrase) + 256];

static const Tool tool = {
    .name = "quantize",
    .summary = "make a smaller model file",
    .usage = "[options] IN [OUT] TYPE [THREADS]\n"
             "[options] IN [OUT-{type}] TYPE,TYPE... [THREADS]\n"
             "[options] --recipe FILE IN OUT [THREADS]\n"
             "[options] --calibrate [TEXT] --bpw X|--size BYTES IN OUT [THREADS]",
    .description = description,
    .sections = sections,
    .examples = examples,
    .options = options,
    .max_operands = MAX_OPERANDS,
    .operand_files = COMPLETE_GGUF,
    .operand_words = names.presets,
    .run = run,
};

int main(int argc, char **argv) {
    list_names();
    snprintf(description, sizeof(description),
             "IN is a GGUF file, split or not, or a Hugging Face checkpoint folder. OUT defaults "
             "to ggml-model-TYPE.gguf beside the input's weights, and - is standard output.\n\n"
             "TYPE is %s.",
             names.phrase);
    mark_bare_calibrate(argc, argv);
    const int status = tool_main(&tool, argc, argv);
    free_flags();
    return status;
}
