/* quern-convert-check: whether a GGUF file is faithful to its checkpoint, and where it is not. */
#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "common/card.h"
#include "common/corpus.h"
#include "common/flags.h"
#include "format/gguf_layouts.h"
#include "graph/devices.h"
#include "print.h"

static CheckParams params;
static StringList references;
static const char *hub_spec, *prompt, *prompt_file, *prompt_ids, *metadata, *tower_path;
static float max_nmse = -1;

static const Option options[] = {
    {.names = "-mm --mmproj",
     .value = "FILE",
     OPT_STRING(&tower_path),
     .complete = COMPLETE_GGUF,
     .help = "check this vision file too; it may also stand in the place of MODEL.gguf"},
    {.names = "--reference",
     .value = "FILE",
     OPT_LIST(&references),
     .complete = COMPLETE_FILE,
     .help = "compare with PyTorch's logits or hidden states: .npz, .npy or raw; may be repeated"},
    {.names = "--max-nmse",
     .value = "X",
     OPT_FLOAT(&max_nmse, 0, FLT_MAX),
     .help = "the limit for the logits (default: from what a fresh rounding loses)"},
    {.names = "--calibrated",
     OPT_SET(&params.calibrated),
     .help = "the file was rounded with error feedback, by a tool that left no key to say so"},
    {.names = "--base",
     .value = "PATH",
     OPT_STRING(&params.base),
     .complete = COMPLETE_GGUF,
     .help = "DIR is a PEFT adapter of this model; compare its keys and tensors"},
    {.names = "--vocab-only", OPT_SET(&params.vocab_only), .help = "compare only the tokenizers"},
    {.names = "--metadata",
     .value = "FILE",
     OPT_STRING(&metadata),
     .complete = COMPLETE_FILE,
     .help = "what quern-convert was given, if that changed the sampling defaults"},
    {.names = "-hf -hfr --hf-repo",
     .value = "REPO",
     OPT_STRING(&hub_spec),
     .help = "in the place of DIR, fetch the checkpoint from the Hugging Face hub"},
    {.names = "-m --model",
     .value = "FILE",
     OPT_STRING(&params.file),
     .complete = COMPLETE_GGUF,
     .help = "another way to give MODEL.gguf"},

    {.heading = "Prompt"},
    {.names = "-c --ctx-size",
     .value = "N",
     OPT_INT(&params.length, 1, MAX_CHECK_PROMPT),
     .help = "tokens of the built-in prompt (default: 512, or enough to cross every window)"},
    {.names = "-p --prompt", .value = "TEXT", OPT_STRING(&prompt), .help = "run this text instead"},
    {.names = "-f --file",
     .value = "FILE",
     OPT_STRING(&prompt_file),
     .complete = COMPLETE_FILE,
     .help = "run this file's text, plain or gzipped"},
    {.names = "--prompt-ids",
     .value = "IDS",
     OPT_STRING(&prompt_ids),
     .help = "run these token ids, such as 1,2,3"},

    {.heading = "Engine", .group = cpu_options},
    {.group = device_options},
    {0},
};

static void show_progress(void *arg, Stage stage, double done, double total) {
    (void)arg;
    progress_show(stage_names[stage], done, total);
}

/* The flags that are left out are the text model's. */
static QuernStatus check_tower(CheckResult *result, QuernError *err) {
    const CheckParams tower = {.checkpoint = params.checkpoint,
                               .file = tower_path,
                               .is_vision = true,
                               .max_nmse = -1,
                               .model = params.model,
                               .progress = show_progress};
    return qn_check(&tower, result, err);
}

static QuernStatus check_and_print(Results *results, QuernError *err) {
    static DeviceInfo device;
    params.model = engine_flags().model;
    /* The limits were set for the CPU's arithmetic, and few layers are loaded at a time. */
    if (!flag_device()) params.model.device = "cpu";
    TRY(settle_device(&params.model, &device, err));
    if (!params.model.gpu_layers) params.model.gpu_layers = INT32_MAX;

    Corpus corpus = {0};
    if (prompt_file) TRY(corpus_read(&corpus, prompt_file, err));
    params.text = prompt ? (Text){prompt, strlen(prompt)} : (Text){corpus.text, corpus.size};
    params.references = references.items;
    params.n_references = references.count;
    params.max_nmse = max_nmse;
    params.progress = show_progress;
    Gguf keys = {0};
    QuernStatus status = add_card_keys(
        &keys, NULL, &(CardParams){.skip_card = true, .metadata = metadata}, NULL, err);
    CheckParams with_keys = params;
    with_keys.keys = &keys;
    results->count = tower_path ? 2 : 1;
    if (!status) status = qn_check(&with_keys, &results->each[0], err);
    if (!status && tower_path) status = check_tower(&results->each[1], err);
    qn_gguf_close(&keys);
    free(corpus.text);
    if (status) return status;

    progress_clear();
    if (tower_path && references.count)
        report_warning("--reference: holds nothing of the tower, which is compared with the "
                       "checkpoint on quern's engine");
    if (cli.json) return print_json_report(results, err);
    print_text_report(results);
    return QUERN_OK;
}

static int check(void) {
    static Results results;
    QuernError err;
    int status = EXIT_OK;
    if (check_and_print(&results, &err))
        status = report_error(&err);
    else if (first_fault(results.each, results.count).finding)
        status = EXIT_CHECK;
    else if (first_doubt(results.each, results.count).finding)
        status = EXIT_FAILED;
    for (size_t i = 0; i < results.count; i++) qn_check_free(&results.each[i]);
    return status;
}

static QuernStatus find_kind(const char *path, bool *is_vision, QuernError *err) {
    Gguf gguf;
    TRY(qn_gguf_open_keys(&gguf, path, err));
    *is_vision = qn_is_vision_file(&gguf);
    qn_gguf_close(&gguf);
    return QUERN_OK;
}

/* Tells the two kinds of file apart, before any work is done. Returns an exit status. */
static int sort_files(void) {
    QuernError err;
    bool is_vision = true;
    if (tower_path && find_kind(tower_path, &is_vision, &err)) return report_error(&err);
    if (!is_vision) return report_usage("--mmproj %s: is not a vision file", tower_path);
    if (tower_path && (params.base || params.vocab_only))
        return report_usage("--base and --vocab-only: each stands alone, and takes no --mmproj");
    if (!params.file) {
        params.file = tower_path;
        tower_path = NULL;
    }
    params.tower_apart = tower_path;
    if (find_kind(params.file, &params.is_vision, NULL) || !params.is_vision) return EXIT_OK;

    if (tower_path)
        return report_usage("%s: is a vision file, and --mmproj names another", params.file);
    if (references.count)
        return report_usage(
            "--reference: holds a text model's values, and cannot check a vision file");
    for (const char *const *flag =
             CHOICES("-c", "-p", "-f", "--prompt-ids", "--metadata", "--base", "--vocab-only");
         *flag; flag++)
        if (option_given(*flag)) return report_usage("%s: does not apply to a vision file", *flag);
    return EXIT_OK;
}

static int run(int n_operands, char **operands) {
    const int n_named = n_operands + !!hub_spec + !!params.file;
    const bool tower_alone = tower_path && n_named == 1 && !params.file;
    if (n_named != 2 && !tower_alone)
        return report_usage("give one checkpoint (DIR or -hf REPO) and one file (MODEL.gguf)");
    if (!!params.length + !!prompt + !!prompt_file + !!prompt_ids > 1)
        return report_usage("-c, -p, -f and --prompt-ids: give only one of them");
    if (params.length && references.count)
        return report_usage("-c and --reference: a reference is for a prompt of its own");
    const bool runs_model =
        params.length || prompt || prompt_file || prompt_ids || references.count || max_nmse >= 0;
    if (!!params.base + params.vocab_only + runs_model > 1)
        return report_usage("--base and --vocab-only: each stands alone, and runs no prompt");
    if (!params.file && !tower_alone) params.file = operands[n_operands - 1];

    QuernError err;
    int32_t *ids = NULL;
    char *fetched = NULL;
    int status = sort_files();
    if (!status && prompt_ids && parse_ids(prompt_ids, &ids, &params.n_tokens, &err))
        status = report_usage("--prompt-ids: %s", err.message);
    if (!status && hub_spec) status = fetch_model(&fetched, hub_spec, params.vocab_only);
    params.tokens = ids;
    params.checkpoint = hub_spec ? fetched : operands[0];
    if (!status) status = check();
    free(fetched);
    free(ids);
    return status;
}

static const Section sections[] = {
    {"Stages",
     "Every stage that can run does, and the last line gives the verdict. The exit status is 0 if "
     "the "
     "file is faithful and 3 if a stage fails. It is 1 if the check could not be made, or cannot "
     "tell a sound file from a damaged one, as when the types ruin the model. Notes are "
     "differences that are not held against the file.\n\n"
     "The limits are multiples of what a fresh rounding loses: the checkpoint, rounded to the "
     "file's types during the check. They are wider for a file whose keys say that it had an "
     "importance matrix or was calibrated.\n\n"
     "metadata: each setting against config.json, with defaults filled in on both sides, and the "
     "sampling defaults against generation_config.json.\n\n"
     "tokenizer: the tokens, merges, special ids, end tokens and chat templates, and the ids of "
     "texts in many languages, both as quern reads the file and as llama.cpp would.\n\n"
     "tensors: each one against its source, after the transforms that converting makes: as a "
     "whole, by its scale, block by block and value by value. Unless the file is calibrated, its "
     "values must also keep the order of the checkpoint's, as any rounding does.\n\n"
     "activations: the output of each layer, given the right input, so that a fault shows in its "
     "own layer.\n\n"
     "logits: the whole model at every position of a prompt that crosses its sliding windows. The "
     "verdict goes by KL divergence and by NMSE, the mean squared error over the variance of the "
     "right logits. Agreement on the likeliest 1 and 10 tokens is shown beside them. --max-nmse "
     "replaces this stage's limits, and raises the others of the last two stages that are lower. "
     "An "
     "encoder's vectors or scores stand for its logits."},
    {"Vision files",
     "A vision file (mmproj) has the same stages but for the tokenizer. Its metadata include the "
     "image processor's settings, and its layers run on one tile of a made-up picture. The last "
     "stage is rows: what the projector gives the text model, from the pixels on. No reference "
     "covers a tower, so it is always compared with the checkpoint on quern's engine.\n\n"
     "With --mmproj beside a text model, the verdict is that of both files, and the flags for "
     "prompts, references and limits apply to the text model. Without it, the verdict says that a "
     "checkpoint's tower was not checked."},
    {"References",
     "Without --reference, quern reads the checkpoint with its own converter and runs both sides "
     "on "
     "its own engine. That finds the faults of other converters and of quantizers, but it cannot "
     "reveal quern's own: a mistake in how quern converts or runs a model is on both sides "
     "alike.\n\n"
     "For that, give what PyTorch computes. scripts/dump-reference, in quern's sources, "
     "writes a suitable file. The file is then compared with the reference, and so is the "
     "checkpoint on quern's engine, whose limit does not depend on the file's types.\n\n"
     "An .npz file, compressed or not, holds the arrays tokens (or input_ids), logits and "
     "hidden_states. Logits are for the last positions, or all. Hidden states are as transformers "
     "gives them: each layer's input, then the last one's output after the final norm. An .npy "
     "file "
     "holds one of those arrays, known by its shape.\n\n"
     "Any other file is raw, as llama.cpp's conversion scripts write: float32 logits, or the final "
     "hidden states if it is named NAME-embeddings.bin. Where a reference NAME.bin or NAME.npy has "
     "no tokens, they come from -p, -f or --prompt-ids, or else from NAME-tokens.bin or "
     "NAME-tokens.npy beside it. Values that were computed in 16 bits are recognized, and get "
     "wider "
     "limits."},
    {"Output",
     "-q prints the verdict alone, and -v adds every tensor and layer. With --json there is one "
     "object. It has verdict, which is faithful, failed or unsure; ok, which is true for the "
     "first; "
     "first_failure and first_doubt, each with stage, name and detail, or null; method, which is "
     "plain, imatrix or calibrated; the logits' nmse, fresh_nmse, max_nmse, worst_nmse, "
     "worst_position, checkpoint_nmse, shift, kld_mean, fresh_kld, kld_limit, kld_max, same_top "
     "and top_10; and the lists stages, layers and tensors. A figure that is unknown or infinite "
     "is null. With --mmproj beside a text model, mmproj is such an object for the vision file."},
    {0},
};

static const Example examples[] = {
    {"Check anyone's file.", "quern-convert-check SmolLM2-135M smol-Q4_K_M.gguf"},
    {"Check it, and quern too, against what dump-reference saved.",
     "quern-convert-check SmolLM2-135M smol.gguf --reference smol.npz"},
    {"Use the output of llama.cpp's run-org-model.py.",
     "quern-convert-check SmolLM2-135M smol.gguf --reference data/pytorch-smol.bin"},
    {0},
};

static const Tool tool = {
    .name = "convert-check",
    .summary = "check that a GGUF file is faithful to its checkpoint",
    .usage =
        "[options] DIR MODEL.gguf [--mmproj FILE]\n[options] -hf REPO MODEL.gguf [--mmproj FILE]",
    .description = "Compares a GGUF file, whoever converted or quantized it, with its Hugging Face "
                   "checkpoint: metadata, tokenizer, tensors, activations and logits. It names the "
                   "first thing that is wrong. The models run a layer at a time, so they need not "
                   "fit in memory.",
    .sections = sections,
    .examples = examples,
    .options = options,
    .max_operands = 2,
    .operand_files = COMPLETE_GGUF,
    .run = run,
};

int main(int argc, char **argv) {
    return tool_main(&tool, argc, argv);
}
